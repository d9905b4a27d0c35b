//! AVX2 with FMA: 8 lanes, 16 registers.
//!
//! Every `unsafe` block here calls intrinsics, which the token or the vector in hand proves to exist.
//! Pointers are valid by the caller's promise, and masks cover only lanes within the slice.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Floats, Simd, Vector, operators};

#[derive(Clone, Copy)]
pub struct Avx2 {
    pub(super) vnni: bool,
}

#[derive(Clone, Copy)]
pub struct F32x8(pub(super) __m256);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        (found && is_x86_feature_detected!("f16c"))
            .then(|| Self { vnni: is_x86_feature_detected!("avxvnni") })
    }

    #[inline(always)]
    fn first_lanes(self, count: usize) -> __m256i {
        unsafe {
            _mm256_cmpgt_epi32(
                _mm256_set1_epi32(count.min(8) as i32),
                _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
            )
        }
    }
}

operators!(F32x8: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Vector<f32> for F32x8 {
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Self(unsafe { _mm256_max_ps(floor.0, self.0) })
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(unsafe { _mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0) })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(unsafe { _mm256_sqrt_ps(self.0) })
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe { _mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, bound.0)) })
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

impl Floats for Avx2 {
    type T = f32;
    type V = F32x8;
    const LANES: usize = 8;

    #[inline(always)]
    fn splat(self, value: f32) -> F32x8 {
        F32x8(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> F32x8 {
        F32x8(unsafe { _mm256_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, vector: F32x8) {
        unsafe { _mm256_storeu_ps(to, vector.0) }
    }

    #[inline(always)]
    fn load_part(self, from: &[f32], fill: f32) -> F32x8 {
        F32x8(unsafe {
            let mask = self.first_lanes(from.len());
            _mm256_blendv_ps(
                _mm256_set1_ps(fill),
                _mm256_maskload_ps(from.as_ptr(), mask),
                _mm256_castsi256_ps(mask),
            )
        })
    }

    #[inline(always)]
    fn store_part(self, to: &mut [f32], vector: F32x8) {
        unsafe { _mm256_maskstore_ps(to.as_mut_ptr(), self.first_lanes(to.len()), vector.0) }
    }
}

impl Simd for Avx2 {
    const NR_VECTORS: usize = 2;
    const MAY_HAVE_SPARE_ADDERS: bool = true;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> F32x8 {
        F32x8(unsafe {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        })
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> F32x8 {
        F32x8(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }

    #[inline(always)]
    unsafe fn transpose(self, from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        unsafe {
            for half in [0, 4] {
                // Rows i and i + 4 share a register, which leaves a 4 x 4 transpose within each of its halves.
                let mut rows = [_mm256_setzero_ps(); 4];
                for (i, row) in rows.iter_mut().enumerate() {
                    *row = _mm256_loadu2_m128(
                        from.add((i + 4) * from_stride + half),
                        from.add(i * from_stride + half),
                    );
                }
                let low = [_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])];
                let high = [_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])];
                for (col, [top, bottom]) in [(half, low), (half + 2, high)] {
                    _mm256_storeu_ps(to.add(col * to_stride), _mm256_shuffle_ps::<0x44>(top, bottom));
                    _mm256_storeu_ps(to.add((col + 1) * to_stride), _mm256_shuffle_ps::<0xee>(top, bottom));
                }
            }
        }
    }
}
