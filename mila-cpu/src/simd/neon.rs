//! NEON: 4 lanes, 32 registers.
//!
//! Every `unsafe` block here calls intrinsics, which the token or the vector in hand proves to exist.
//! Pointers are valid by the caller's promise, and masks cover only lanes within the slice.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use half::bf16;

use super::{Floats, Simd, Vector, Words, operators};

#[derive(Clone, Copy)]
pub struct Neon {
    /// Whether the processor has `sdot`.
    pub(super) has_dot: bool,
}

#[derive(Clone, Copy)]
pub struct F32x4(float32x4_t);

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon")
            .then(|| Self { has_dot: is_aarch64_feature_detected!("dotprod") })
    }
}

operators!(F32x4: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl Vector<f32> for F32x4 {
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { vfmaq_f32(addend.0, self.0, factor.0) })
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Self(unsafe { vmaxq_f32(self.0, floor.0) })
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(unsafe { vabsq_f32(self.0) })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(unsafe { vsqrtq_f32(self.0) })
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe { vbslq_f32(vcltq_f32(self.0, bound.0), then.0, otherwise.0) })
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { vaddvq_f32(self.0) }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe { vmaxvq_f32(self.0) }
    }
}

impl Floats for Neon {
    type T = f32;
    type V = F32x4;
    const LANES: usize = 4;

    #[inline(always)]
    fn splat(self, value: f32) -> F32x4 {
        F32x4(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> F32x4 {
        F32x4(unsafe { vld1q_f32(from) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, vector: F32x4) {
        unsafe { vst1q_f32(to, vector.0) }
    }
}

impl Simd for Neon {
    const NR_VECTORS: usize = 4;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> F32x4 {
        F32x4(unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))) })
    }
}

/// `sdot`, whose intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
unsafe fn signed_dot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sum
}

impl Words<F32x4> for Neon {
    type W = int32x4_t;

    #[inline(always)]
    fn has_fused_dot(self) -> bool {
        self.has_dot
    }

    #[inline(always)]
    unsafe fn run_fused<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn splat_word(self, word: i32) -> Self::W {
        unsafe { vdupq_n_s32(word) }
    }

    #[inline(always)]
    unsafe fn read_words(self, from: *const i32) -> Self::W {
        unsafe { vld1q_s32(from) }
    }

    #[inline(always)]
    unsafe fn write_words(self, to: *mut i32, words: Self::W) {
        unsafe { vst1q_s32(to, words) }
    }

    #[inline(always)]
    unsafe fn dot_pairs<const FUSED: bool>(self, sum: Self::W, a: Self::W, b: Self::W) -> Self::W {
        // Narrowing separates the halves. For operands that the microkernel reuses, it is done once.
        unsafe {
            let low = vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b));
            vmlal_s16(low, vshrn_n_s32::<16>(a), vshrn_n_s32::<16>(b))
        }
    }

    #[inline(always)]
    unsafe fn dot_quads<const FUSED: bool>(self, dot: Self::W, codes: Self::W, bytes: Self::W) -> Self::W {
        unsafe {
            if FUSED {
                return signed_dot(dot, codes, bytes);
            }
            let codes = vreinterpretq_s8_s32(codes);
            let bytes = vreinterpretq_s8_s32(bytes);
            let pairs =
                vpaddq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(bytes)), vmull_high_s8(codes, bytes));
            vreinterpretq_s32_s16(vaddq_s16(vreinterpretq_s16_s32(dot), pairs))
        }
    }

    #[inline(always)]
    unsafe fn read_quad_weights<const FUSED: bool>(self, from: *const i8) -> Self::W {
        unsafe { vshrq_n_s32::<16>(self.read_multipliers::<4>(from)) }
    }

    #[inline(always)]
    unsafe fn weigh_quads<const FUSED: bool>(
        self,
        sum: Self::W,
        dot: Self::W,
        multipliers: Self::W,
        shift: i32,
    ) -> Self::W {
        unsafe {
            let dot = if FUSED { dot } else { vpaddlq_s16(vreinterpretq_s16_s32(dot)) };
            vmlaq_s32(sum, dot, vshlq_s32(multipliers, vdupq_n_s32(shift)))
        }
    }

    #[inline(always)]
    fn nibbles(self, words: Self::W, high: bool) -> Self::W {
        unsafe {
            let bytes = vreinterpretq_u8_s32(words);
            vreinterpretq_s32_u8(if high {
                vshrq_n_u8::<4>(bytes)
            } else {
                vandq_u8(bytes, vdupq_n_u8(0x0f))
            })
        }
    }

    #[inline(always)]
    fn quad_lanes(self, [a, b, c, d]: [Self::W; 4]) -> Self::W {
        unsafe { vsliq_n_s32::<24>(vsliq_n_s32::<16>(vsliq_n_s32::<8>(a, b), c), d) }
    }

    #[inline(always)]
    fn add_words(self, a: Self::W, b: Self::W) -> Self::W {
        unsafe { vaddq_s32(a, b) }
    }

    #[inline(always)]
    fn add_pairs(self, a: Self::W, b: Self::W) -> Self::W {
        unsafe { vreinterpretq_s32_s16(vaddq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b))) }
    }

    #[inline(always)]
    fn xor(self, a: Self::W, b: Self::W) -> Self::W {
        unsafe { veorq_s32(a, b) }
    }

    #[inline(always)]
    fn to_floats(self, words: Self::W) -> F32x4 {
        F32x4(unsafe { vcvtq_f32_s32(words) })
    }

    #[inline(always)]
    fn bf16_halves(self, words: Self::W) -> [F32x4; 2] {
        unsafe {
            let halves = [vshlq_n_s32::<16>(words), vandq_s32(words, vdupq_n_s32(-1 << 16))];
            [F32x4(vreinterpretq_f32_s32(halves[0])), F32x4(vreinterpretq_f32_s32(halves[1]))]
        }
    }

    #[inline(always)]
    fn rounded(self, floats: F32x4) -> Self::W {
        unsafe { vcvtnq_s32_f32(floats.0) }
    }

    #[inline(always)]
    fn pair_lanes(self, low: Self::W, high: Self::W) -> Self::W {
        unsafe { vsliq_n_s32::<16>(low, high) }
    }

    #[inline(always)]
    fn pair_neighbours(self, first: Self::W, second: Self::W) -> Self::W {
        unsafe { vreinterpretq_s32_s16(vcombine_s16(vmovn_s32(first), vmovn_s32(second))) }
    }

    #[inline(always)]
    unsafe fn read_multipliers<const CELL: usize>(self, from: *const i8) -> Self::W {
        unsafe {
            let bytes = vreinterpret_s8_s32(vdup_n_s32(from.cast::<i32>().read_unaligned()));
            vreinterpretq_s32_s16(vmovl_s8(vzip1_s8(bytes, bytes)))
        }
    }

    #[inline(always)]
    fn expand<const CELL: usize>(self, codes: Self::W, index: usize, multipliers: Self::W) -> Self::W {
        unsafe {
            let at_top =
                vshlq_s16(vreinterpretq_s16_s32(codes), vdupq_n_s16((16 - CELL * (index + 1)) as i16));
            let code = vshlq_s16(at_top, vdupq_n_s16(CELL as i16 - 16));
            vreinterpretq_s32_s16(vmulq_s16(code, vreinterpretq_s16_s32(multipliers)))
        }
    }
}
