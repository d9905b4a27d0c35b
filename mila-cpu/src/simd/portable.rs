//! Plain arrays: the fallback in f32, and the only form in f64.

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};

use super::{Floats, Real, Simd, Vector, Words};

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

impl<T: Real> Floats for Portable<T> {
    type T = T;
    type V = Lanes<T>;
    const LANES: usize = LANES;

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

impl<T: Real> Simd for Portable<T> {
    const NR_VECTORS: usize = 2;
    const STREAMS: usize = 1;
    const IS_TUNED: bool = false;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

fn halves(word: i32) -> [i32; 2] {
    [word << 16 >> 16, word >> 16]
}

fn paired(low: i32, high: i32) -> i32 {
    low & 0xffff | high << 16
}

impl<T: Real> Words<Lanes<T>> for Portable<T> {
    type W = Lanes<i32>;
    const MAY_FUSE: bool = false;

    #[inline(always)]
    fn splat_word(self, word: i32) -> Self::W {
        Lanes([word; LANES])
    }

    #[inline(always)]
    unsafe fn read_words(self, from: *const i32) -> Self::W {
        // SAFETY: as in `read`.
        Lanes(unsafe { from.cast::<[i32; LANES]>().read() })
    }

    #[inline(always)]
    unsafe fn write_words(self, to: *mut i32, words: Self::W) {
        // SAFETY: as in `read`.
        unsafe { to.cast::<[i32; LANES]>().write(words.0) }
    }

    #[inline(always)]
    unsafe fn dot_pairs<const FUSED: bool>(self, sum: Self::W, a: Self::W, b: Self::W) -> Self::W {
        each(|i| {
            let [a, b] = [halves(a.0[i]), halves(b.0[i])];
            sum.0[i].wrapping_add(a[0] * b[0]).wrapping_add(a[1] * b[1])
        })
    }

    #[inline(always)]
    unsafe fn dot_quads<const FUSED: bool>(self, dot: Self::W, codes: Self::W, bytes: Self::W) -> Self::W {
        each(|i| {
            let product =
                |byte: usize| (codes.0[i] >> (8 * byte) & 0xff) * (bytes.0[i] << (24 - 8 * byte) >> 24);
            let [low, high] = halves(dot.0[i]);
            paired(low + product(0) + product(1), high + product(2) + product(3))
        })
    }

    #[inline(always)]
    unsafe fn read_quad_weights<const FUSED: bool>(self, from: *const i8) -> Self::W {
        // SAFETY: the caller's promise.
        unsafe { self.read_multipliers::<4>(from) }
    }

    #[inline(always)]
    unsafe fn weigh_quads<const FUSED: bool>(
        self,
        sum: Self::W,
        dot: Self::W,
        multipliers: Self::W,
        shift: i32,
    ) -> Self::W {
        let dots = dot.0.map(|dot| halves(dot)[0] + halves(dot)[1]);
        each(|i| sum.0[i].wrapping_add(dots[i].wrapping_mul(multipliers.0[i].wrapping_shl(shift as u32))))
    }

    #[inline(always)]
    fn nibbles(self, words: Self::W, high: bool) -> Self::W {
        each(|i| words.0[i] >> (4 * u32::from(high)) & 0x0f0f_0f0f)
    }

    #[inline(always)]
    fn quad_lanes(self, [a, b, c, d]: [Self::W; 4]) -> Self::W {
        each(|i| i32::from_le_bytes([a.0[i] as u8, b.0[i] as u8, c.0[i] as u8, d.0[i] as u8]))
    }

    #[inline(always)]
    fn add_words(self, a: Self::W, b: Self::W) -> Self::W {
        each(|i| a.0[i].wrapping_add(b.0[i]))
    }

    #[inline(always)]
    fn add_pairs(self, a: Self::W, b: Self::W) -> Self::W {
        each(|i| paired(a.0[i].wrapping_add(b.0[i]), (a.0[i] >> 16) + (b.0[i] >> 16)))
    }

    #[inline(always)]
    fn xor(self, a: Self::W, b: Self::W) -> Self::W {
        each(|i| a.0[i] ^ b.0[i])
    }

    #[inline(always)]
    fn to_floats(self, words: Self::W) -> Lanes<T> {
        each(|i| T::from_f64(words.0[i].into()))
    }

    #[inline(always)]
    fn bf16_halves(self, words: Self::W) -> [Lanes<T>; 2] {
        [16, 0]
            .map(|shift| each(|i| T::from_f64(f32::from_bits((words.0[i] as u32) << shift & !0xffff).into())))
    }

    #[inline(always)]
    fn rounded(self, floats: Lanes<T>) -> Self::W {
        each(|i| floats.0[i].into_f64().round_ties_even() as i32)
    }

    #[inline(always)]
    fn pair_lanes(self, low: Self::W, high: Self::W) -> Self::W {
        each(|i| paired(low.0[i], high.0[i]))
    }

    #[inline(always)]
    fn pair_neighbours(self, Lanes(a): Self::W, Lanes(b): Self::W) -> Self::W {
        Lanes([paired(a[0], a[1]), paired(a[2], a[3]), paired(b[0], b[1]), paired(b[2], b[3])])
    }

    #[inline(always)]
    unsafe fn read_multipliers<const CELL: usize>(self, from: *const i8) -> Self::W {
        // SAFETY: the caller's promise.
        Lanes(unsafe { from.cast::<[i8; LANES]>().read() }.map(i32::from))
    }

    #[inline(always)]
    fn expand<const CELL: usize>(self, codes: Self::W, index: usize, multipliers: Self::W) -> Self::W {
        each(|i| {
            let [low, high] = halves(codes.0[i]).map(|half| half << (32 - CELL * (index + 1)) >> (32 - CELL));
            paired(low * multipliers.0[i], high * multipliers.0[i])
        })
    }
}
