//! AVX-512: 16 lanes, 32 registers.
//!
//! Every `unsafe` block here calls intrinsics, which the token or the vector in hand proves to exist.
//! Pointers are valid by the caller's promise, and masks cover only lanes within the slice.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Floats, Simd, Vector, operators};

#[derive(Clone, Copy)]
pub struct Avx512 {
    half: super::avx2::Avx2,
    pub(super) vnni: bool,
}

#[derive(Clone, Copy)]
pub struct F32x16(pub(super) __m512);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        let half = super::avx2::Avx2::detect().filter(|_| found)?;
        Some(Self { half, vnni: is_x86_feature_detected!("avx512vnni") })
    }
}

operators!(F32x16: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Vector<f32> for F32x16 {
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Self(unsafe { _mm512_max_ps(floor.0, self.0) })
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(unsafe { _mm512_abs_ps(self.0) })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(unsafe { _mm512_sqrt_ps(self.0) })
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, bound.0), otherwise.0, then.0)
        })
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { _mm512_reduce_add_ps(self.0) }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe { _mm512_reduce_max_ps(self.0) }
    }
}

impl Floats for Avx512 {
    type T = f32;
    type V = F32x16;
    const LANES: usize = 16;

    #[inline(always)]
    fn splat(self, value: f32) -> F32x16 {
        F32x16(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> F32x16 {
        F32x16(unsafe { _mm512_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, vector: F32x16) {
        unsafe { _mm512_storeu_ps(to, vector.0) }
    }

    #[inline(always)]
    fn load_part(self, from: &[f32], fill: f32) -> F32x16 {
        F32x16(unsafe { _mm512_mask_loadu_ps(_mm512_set1_ps(fill), first_lanes(from.len()), from.as_ptr()) })
    }

    #[inline(always)]
    fn store_part(self, to: &mut [f32], vector: F32x16) {
        unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr(), first_lanes(to.len()), vector.0) }
    }
}

impl Simd for Avx512 {
    const NR_VECTORS: usize = 4;
    const MAY_HAVE_SPARE_ADDERS: bool = true;
    const STREAMS: usize = 1;
    const PREFETCH_BYTES: usize = 6144;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx2,fma,f16c")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> F32x16 {
        F32x16(unsafe {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(
                from.cast(),
            ))))
        })
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> F32x16 {
        F32x16(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }

    #[inline(always)]
    unsafe fn transpose(self, from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        unsafe { self.half.transpose(from, from_stride, to, to_stride) }
    }
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count.min(16)) - 1) as __mmask16
}
