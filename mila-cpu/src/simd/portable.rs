//! Plain arrays: the fallback in f32, and the only form in f64.

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};

use super::{Real, Simd, Vector};

const LANES: usize = 4;

#[derive(Clone, Copy)]
pub struct Portable<T>(PhantomData<T>);

impl<T> Portable<T> {
    pub fn new() -> Self {
        Self(PhantomData)
    }
}

#[derive(Clone, Copy)]
pub struct Lanes<T>([T; LANES]);

#[inline(always)]
fn each<T>(lane: impl Fn(usize) -> T) -> Lanes<T> {
    Lanes([lane(0), lane(1), lane(2), lane(3)])
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: Real> $operator for Lanes<T> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each(|i| self.0[i].$method(other.0[i]))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl<T: Real> Vector<T> for Lanes<T> {
    /// Not fused: without the instruction, a fused one is a slow library call.
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        self.if_below(floor, floor, self)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        each(|i| self.0[i].abs())
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        each(|i| self.0[i].sqrt())
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        each(|i| if self.0[i] < bound.0[i] { then.0[i] } else { otherwise.0[i] })
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        each(|i| T::from_f64(f32::from_bits((self.0[i].into_f64() as f32).to_bits() << 23).into()))
    }

    #[inline(always)]
    fn sum(self) -> T {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    fn largest(self) -> T {
        self.0[0].max(self.0[2]).max(self.0[1].max(self.0[3]))
    }
}

impl<T: Real> Simd for Portable<T> {
    type T = T;
    type V = Lanes<T>;
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(self, value: T) -> Lanes<T> {
        Lanes([value; LANES])
    }

    #[inline(always)]
    unsafe fn read(self, from: *const T) -> Lanes<T> {
        // SAFETY: the caller's promise; an array is aligned like its element.
        Lanes(unsafe { from.cast::<[T; LANES]>().read() })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut T, vector: Lanes<T>) {
        // SAFETY: as in `read`.
        unsafe { to.cast::<[T; LANES]>().write(vector.0) }
    }
}
