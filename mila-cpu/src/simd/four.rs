//! Four vectors as one, which unrolls a loop by four.
//!
//! A function such as `exp` is one long chain of instructions that each wait for the last, and the processor does
//! not look far enough ahead to overlap it with the next vector's. On a `Four`, four chains are interleaved.

use std::ops::{Add, Div, Mul, Sub};

use super::{Floats, Real, Simd, Vector};

/// An instruction set whose vector is four of `S`'s. It loads and stores only whole vectors.
#[derive(Clone, Copy)]
pub struct Four<S>(pub S);

#[derive(Clone, Copy)]
pub struct Vectors<V>(pub [V; 4]);

macro_rules! each {
    (|$i:ident| $part:expr) => {
        Vectors([
            {
                let $i = 0;
                $part
            },
            {
                let $i = 1;
                $part
            },
            {
                let $i = 2;
                $part
            },
            {
                let $i = 3;
                $part
            },
        ])
    };
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<V: Copy + $operator<Output = V>> $operator for Vectors<V> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(|i| self.0[i].$method(other.0[i]))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl<T: Real, V: Vector<T>> Vector<T> for Vectors<V> {
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        each!(|i| self.0[i].mul_add(factor.0[i], addend.0[i]))
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        each!(|i| self.0[i].at_least(floor.0[i]))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        each!(|i| self.0[i].abs())
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        each!(|i| self.0[i].sqrt())
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        each!(|i| self.0[i].if_below(bound.0[i], then.0[i], otherwise.0[i]))
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        each!(|i| self.0[i].low_bits_to_exponent())
    }

    #[inline(always)]
    fn sum(self) -> T {
        ((self.0[0] + self.0[1]) + (self.0[2] + self.0[3])).sum()
    }

    #[inline(always)]
    fn largest(self) -> T {
        self.0[0].at_least(self.0[1]).at_least(self.0[2].at_least(self.0[3])).largest()
    }
}

impl<S: Simd> Floats for Four<S> {
    type T = S::T;
    type V = Vectors<S::V>;
    const LANES: usize = 4 * S::LANES;

    #[inline(always)]
    fn splat(self, value: S::T) -> Self::V {
        Vectors([self.0.splat(value); 4])
    }

    #[inline(always)]
    unsafe fn read(self, from: *const S::T) -> Self::V {
        // SAFETY: the caller's promise covers all four.
        unsafe { each!(|i| self.0.read(from.add(i * S::LANES))) }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut S::T, vectors: Self::V) {
        // SAFETY: as above.
        unsafe { each!(|i| self.0.write(to.add(i * S::LANES), vectors.0[i])) };
    }

    fn load_part(self, _: &[S::T], _: S::T) -> Self::V {
        unreachable!("the rest of a row goes a vector at a time")
    }

    fn store_part(self, _: &mut [S::T], _: Self::V) {
        unreachable!("the rest of a row goes a vector at a time")
    }

    #[inline(always)]
    fn each_lane(self, vectors: Self::V, function: fn(f64) -> f64) -> Self::V {
        each!(|i| self.0.each_lane(vectors.0[i], function))
    }
}

/// Runs `$body` for each vector, at `$at`, of a row of `$len` values: with `$s` as a [`Four`] while four are left.
/// Each of the `$sums` is a vector that the body adds to, and is a number afterwards.
macro_rules! across {
    ($s:ident, $at:ident in $len:expr, $(sums $($sum:ident),+;)? $body:block) => {
        let len = $len;
        let step = $crate::simd::lanes_of($crate::simd::Four($s));
        $($(let mut $sum = $crate::simd::Floats::zero($crate::simd::Four($s));)+)?
        for $at in (0..len / step).map(|index| index * step) {
            let $s = $crate::simd::Four($s);
            $body
        }
        $($(let mut $sum = ($sum.0[0] + $sum.0[1]) + ($sum.0[2] + $sum.0[3]);)+)?
        for $at in (len / step * step..len).step_by(step / 4) $body
        $($(let $sum = $sum.sum();)+)?
    };
}
pub(crate) use across;

#[inline(always)]
pub fn lanes_of<F: Floats>(_: F) -> usize {
    F::LANES
}
