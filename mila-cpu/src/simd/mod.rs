//! One portable layer over the instruction sets.
//!
//! A [`Simd`] value is a token that only detection hands out, and a [`Vector`] can only be made with a
//! token. Holding either proves that the instructions exist, so their methods are safe. Code gets those
//! instructions only if it is inlined into [`Simd::run`]: hence `#[inline(always)]` on every helper.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod four;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod prefetch;
mod words;
#[cfg(target_arch = "x86_64")]
mod words_x86;

use std::iter::StepBy;
use std::ops::{Add, Div, Mul, Range, Sub};

pub(crate) use four::across;
pub use four::{Four, lanes_of};
use half::{bf16, f16};
use mila_core::Element;
pub use mila_core::custom::Real;
use num_traits::Zero;
pub use portable::Portable;
pub use prefetch::{prefetch, prefetch_l2, prefetch_to_write};
pub use words::Words;
pub(crate) use words::with_best_dot;

use crate::Isa;

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// A SIMD register of floats.
pub trait Vector<T>:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `self * factor + addend`
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of the two; NaN if `self` is.
    fn at_least(self, floor: Self) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    /// `then` where `self < bound`, else `otherwise`.
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self;
    /// Moves the low 9 bits of an f32 into its sign and exponent, and clears the rest.
    fn low_bits_to_exponent(self) -> Self;
    /// The sum of the lanes.
    fn sum(self) -> T;
    /// The largest lane.
    fn largest(self) -> T;
}

/// What makes, loads and stores one kind of vector.
pub trait Floats: Copy {
    type T: Real;
    type V: Vector<Self::T>;
    const LANES: usize;

    /// `value` in every lane.
    fn splat(self, value: Self::T) -> Self::V;

    /// # Safety
    /// `from` must be valid for `LANES` reads.
    unsafe fn read(self, from: *const Self::T) -> Self::V;

    /// # Safety
    /// `to` must be valid for `LANES` writes.
    unsafe fn write(self, to: *mut Self::T, vector: Self::V);

    /// Fewer than `LANES` values, followed by `fill`.
    #[inline(always)]
    fn load_part(self, from: &[Self::T], fill: Self::T) -> Self::V {
        let mut lanes = [fill; MAX_LANES];
        lanes[..from.len()].copy_from_slice(from);
        // SAFETY: the array is at least a vector long.
        unsafe { self.read(lanes.as_ptr()) }
    }

    /// Stores the first lanes into `to`, which is shorter than a vector.
    #[inline(always)]
    fn store_part(self, to: &mut [Self::T], vector: Self::V) {
        to.copy_from_slice(&self.lanes(vector)[..to.len()]);
    }

    #[inline(always)]
    fn constant(self, value: f64) -> Self::V {
        self.splat(Self::T::from_f64(value))
    }

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.constant(0.0)
    }

    /// The start of each vector of a row of `len` values; the last may be partial.
    #[inline(always)]
    fn steps(self, len: usize) -> StepBy<Range<usize>> {
        (0..len).step_by(Self::LANES)
    }

    /// The vector at `at`, with `fill` in the lanes past the row's end.
    #[inline(always)]
    fn load_or(self, row: &[Self::T], at: usize, fill: Self::T) -> Self::V {
        match row.get(at..at + Self::LANES) {
            // SAFETY: that slice is a vector long.
            Some(whole) => unsafe { self.read(whole.as_ptr()) },
            None => self.load_part(&row[at..], fill),
        }
    }

    /// The vector at `at`, with zeros past the row's end.
    #[inline(always)]
    fn load(self, row: &[Self::T], at: usize) -> Self::V {
        self.load_or(row, at, Self::T::zero())
    }

    /// Stores the lanes that fall within the row.
    #[inline(always)]
    fn store(self, row: &mut [Self::T], at: usize, vector: Self::V) {
        match row.get_mut(at..at + Self::LANES) {
            // SAFETY: that slice is a vector long.
            Some(whole) => unsafe { self.write(whole.as_mut_ptr(), vector) },
            None => self.store_part(&mut row[at..], vector),
        }
    }

    /// Stores `vector`, or with `add` adds it to what is there.
    #[inline(always)]
    fn put(self, row: &mut [Self::T], at: usize, vector: Self::V, add: bool) {
        self.store(row, at, if add { vector + self.load(row, at) } else { vector });
    }

    /// The vector as an array, followed by zeros.
    #[inline(always)]
    fn lanes(self, vector: Self::V) -> [Self::T; MAX_LANES] {
        let mut lanes = [Self::T::zero(); MAX_LANES];
        // SAFETY: the array is at least a vector long.
        unsafe { self.write(lanes.as_mut_ptr(), vector) };
        lanes
    }

    /// `0, 1, 2, ..`
    #[inline(always)]
    fn lane_numbers(self) -> Self::V {
        self.load(&std::array::from_fn::<_, MAX_LANES, _>(|lane| Self::T::from_f64(lane as f64)), 0)
    }

    /// Every second lane of two vectors, from the first.
    #[inline(always)]
    fn even_lanes(self, pair: [Self::V; 2]) -> Self::V {
        let [low, high] = [self.lanes(pair[0]), self.lanes(pair[1])];
        let mut even = [Self::T::zero(); MAX_LANES];
        for lane in 0..Self::LANES / 2 {
            even[lane] = low[2 * lane];
            even[Self::LANES / 2 + lane] = high[2 * lane];
        }
        self.load(&even, 0)
    }

    /// Applies a scalar function to each lane.
    #[inline(always)]
    fn each_lane(self, vector: Self::V, function: fn(f64) -> f64) -> Self::V {
        let mut lanes = self.lanes(vector);
        for lane in &mut lanes[..Self::LANES] {
            *lane = Self::T::from_f64(function(lane.into_f64()));
        }
        self.load(&lanes, 0)
    }
}

/// An instruction set.
pub trait Simd: Floats + Words<Self::V> + Send + Sync + 'static {
    /// The vectors across the GEMM microkernel, chosen so that `MR` rows of accumulators fit in the registers.
    const NR_VECTORS: usize;
    /// The columns of the microkernel, and of a packed panel of B.
    const NR: usize = Self::LANES * Self::NR_VECTORS;
    /// The panels that decoding reads side by side. A narrow panel alone keeps too few reads in flight.
    const STREAMS: usize = 3;
    /// How far ahead decoding prefetches in each stream. With several streams, prefetching far ahead gets in the way.
    const PREFETCH_BYTES: usize = 1024;

    /// Whether some of its processors add more vectors of integers in a cycle than they multiply.
    const MAY_HAVE_SPARE_ADDERS: bool = false;
    /// Whether kernels are worth compiling in copies that only make them faster.
    const IS_TUNED: bool = true;

    /// Calls `kernel` with this instruction set enabled.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// # Safety
    /// As `read`.
    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> Self::V {
        // SAFETY: the caller's promise.
        self.widen(unsafe { std::slice::from_raw_parts(from, Self::LANES) })
    }

    /// # Safety
    /// As `read`.
    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> Self::V {
        // SAFETY: the caller's promise.
        self.widen(unsafe { std::slice::from_raw_parts(from, Self::LANES) })
    }

    /// Transposes an 8 x 8 block.
    ///
    /// # Safety
    /// Both blocks must be valid, with their rows that far apart, and must not overlap.
    #[inline(always)]
    unsafe fn transpose(self, from: *const Self::T, from_stride: usize, to: *mut Self::T, to_stride: usize) {
        for row in 0..8 {
            for col in 0..8 {
                // SAFETY: within both blocks.
                unsafe { *to.add(col * to_stride + row) = *from.add(row * from_stride + col) };
            }
        }
    }

    /// Converts up to `LANES` values of any type, one at a time. The other lanes are zero.
    #[inline(always)]
    fn widen<W: Element>(self, from: &[W]) -> Self::V {
        let mut lanes = [Self::T::zero(); MAX_LANES];
        for (lane, value) in lanes.iter_mut().zip(from) {
            *lane = Self::T::from_f64(value.into_f64());
        }
        self.load(&lanes, 0)
    }
}

/// The f32 token of any instruction set that this build knows.
#[derive(Clone, Copy)]
pub enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable(Portable<f32>),
}

impl Token {
    pub fn detect(isa: Isa) -> Option<Self> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => neon::Neon::detect().map(Self::Neon),
            Isa::Portable => Some(Self::Portable(Portable::new())),
            _ => None,
        }
    }

    /// Every instruction set of this machine, and again without the fused dot product where it has one.
    #[cfg(test)]
    pub fn all_variants() -> Vec<Self> {
        let without_fused_dot = |token: Self| match token {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(mut simd) => std::mem::take(&mut simd.vnni).then_some(Self::Avx512(simd)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(mut simd) => std::mem::take(&mut simd.vnni).then_some(Self::Avx2(simd)),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(mut simd) => std::mem::take(&mut simd.has_dot).then_some(Self::Neon(simd)),
            Self::Portable(_) => None,
        };
        let tokens = Isa::available().into_iter().filter_map(Self::detect);
        tokens.flat_map(|token| [Some(token), without_fused_dot(token)]).flatten().collect()
    }
}

/// Evaluates `$body` with `$simd` bound to the token's own type.
macro_rules! with_simd {
    ($token:expr, $simd:ident => $body:expr) => {
        match $token {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Token::Neon($simd) => $body,
            $crate::simd::Token::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// Implements the four operators of a vector with an intrinsic each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector proves that its instructions exist.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operators;
