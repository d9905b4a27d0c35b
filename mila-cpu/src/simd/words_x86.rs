//! Integer vectors on AVX2 and AVX-512, which differ in little but their names.
//!
//! Every `unsafe` block here calls intrinsics, which the token proves to exist, on pointers that are valid by
//! the caller's promise.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx2::{Avx2, F32x8};
use super::avx512::{Avx512, F32x16};
use super::{Floats, Simd, Words};

macro_rules! words {
    ($token:ident, $floats:ident, $words:ty, $vnni:literal,
     [$splat:ident $add:ident $and:ident $or:ident $shift32:ident $shift16:ident $high:ident],
     [$madd:ident $fused:ident $to_floats:ident $round:ident $widen:ident $cast:ident],
     [$madd8:ident $fused8:ident $add16:ident $xor:ident $down32:ident $in_order:ident $shifted:ident], $pair_neighbours:expr) => {
        impl Words<$floats> for $token {
            type W = $words;

            #[inline(always)]
            fn has_fused_dot(self) -> bool {
                self.vnni
            }

            #[inline(always)]
            unsafe fn run_fused<R>(self, kernel: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $vnni)]
                fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
                unsafe { enabled(kernel) }
            }

            #[inline(always)]
            fn splat_word(self, word: i32) -> $words {
                unsafe { $splat(word) }
            }

            #[inline(always)]
            unsafe fn read_words(self, from: *const i32) -> $words {
                unsafe { from.cast::<$words>().read_unaligned() }
            }

            #[inline(always)]
            unsafe fn write_words(self, to: *mut i32, words: $words) {
                unsafe { to.cast::<$words>().write_unaligned(words) }
            }

            #[inline(always)]
            unsafe fn dot_pairs<const FUSED: bool>(self, sum: $words, a: $words, b: $words) -> $words {
                unsafe { $in_order(if FUSED { $fused(sum, a, b) } else { $add(sum, $madd(a, b)) }) }
            }

            #[inline(always)]
            unsafe fn dot_quads<const FUSED: bool>(
                self,
                dot: $words,
                codes: $words,
                bytes: $words,
            ) -> $words {
                unsafe {
                    $in_order(if FUSED {
                        $fused8(dot, codes, bytes)
                    } else {
                        $add16(dot, $madd8(codes, bytes))
                    })
                }
            }

            /// A fused dot product is all in its low half, so its high half is weighed with zero.
            #[inline(always)]
            unsafe fn read_quad_weights<const FUSED: bool>(self, from: *const i8) -> $words {
                unsafe {
                    let lanes = $widen(read_bytes(from, Self::LANES));
                    self.pair_lanes(lanes, if FUSED { $splat(0) } else { lanes })
                }
            }

            #[inline(always)]
            unsafe fn weigh_quads<const FUSED: bool>(
                self,
                sum: $words,
                dot: $words,
                multipliers: $words,
                shift: i32,
            ) -> $words {
                unsafe { self.dot_pairs::<FUSED>(sum, dot, $shifted(multipliers, shift)) }
            }

            #[inline(always)]
            fn nibbles(self, words: $words, high: bool) -> $words {
                unsafe { $and(if high { $down32::<4>(words) } else { words }, $splat(0x0f0f_0f0f)) }
            }

            #[inline(always)]
            fn quad_lanes(self, [a, b, c, d]: [$words; 4]) -> $words {
                unsafe {
                    let even = $and(self.pair_lanes(a, c), $splat(0x00ff_00ff));
                    $or(even, $shift16(self.pair_lanes(b, d), _mm_cvtsi32_si128(8)))
                }
            }

            #[inline(always)]
            fn add_words(self, a: $words, b: $words) -> $words {
                unsafe { $add(a, b) }
            }

            #[inline(always)]
            fn add_pairs(self, a: $words, b: $words) -> $words {
                unsafe { $add16(a, b) }
            }

            #[inline(always)]
            fn xor(self, a: $words, b: $words) -> $words {
                unsafe { $xor(a, b) }
            }

            #[inline(always)]
            fn to_floats(self, words: $words) -> $floats {
                $floats(unsafe { $to_floats(words) })
            }

            #[inline(always)]
            fn bf16_halves(self, words: $words) -> [$floats; 2] {
                unsafe {
                    [$floats($cast($shift32::<16>(words))), $floats($cast($and(words, $splat(-1 << 16))))]
                }
            }

            #[inline(always)]
            fn rounded(self, floats: $floats) -> $words {
                unsafe { $round(floats.0) }
            }

            #[inline(always)]
            fn pair_lanes(self, low: $words, high: $words) -> $words {
                unsafe { $or($and(low, $splat(0xffff)), $shift32::<16>(high)) }
            }

            #[inline(always)]
            fn pair_neighbours(self, first: $words, second: $words) -> $words {
                unsafe { $pair_neighbours(first, second) }
            }

            /// Each multiplier is shifted left by `CELL`. `expand` moves a code to the top of 16 bits, so the high
            /// half of their product is then exactly `code * multiplier`.
            #[inline(always)]
            unsafe fn read_multipliers<const CELL: usize>(self, from: *const i8) -> $words {
                unsafe {
                    let lanes = $widen(read_bytes(from, Self::LANES));
                    $shift16(self.pair_lanes(lanes, lanes), _mm_cvtsi32_si128(CELL as i32))
                }
            }

            #[inline(always)]
            fn expand<const CELL: usize>(self, codes: $words, index: usize, multipliers: $words) -> $words {
                unsafe {
                    let at_top = $shift16(codes, _mm_cvtsi32_si128((16 - CELL * (index + 1)) as i32));
                    let top_bits = $splat((((0xffff_u32 << (16 - CELL)) & 0xffff) * 0x1_0001) as i32);
                    $high(if index == 0 { at_top } else { $and(at_top, top_bits) }, multipliers)
                }
            }

            #[inline(always)]
            unsafe fn transpose_words(
                self,
                from: *const i32,
                from_stride: usize,
                to: *mut i32,
                to_stride: usize,
            ) {
                unsafe { self.transpose(from.cast(), from_stride, to.cast(), to_stride) }
            }
        }
    };
}

/// Reads 8 or 16 bytes.
#[inline(always)]
unsafe fn read_bytes(from: *const i8, count: usize) -> __m128i {
    unsafe { if count == 8 { _mm_loadl_epi64(from.cast()) } else { _mm_loadu_si128(from.cast()) } }
}

// Packing works within 128 bits, so it leaves the two vectors' quarters interleaved.

#[inline(always)]
unsafe fn pair_neighbours_256(first: __m256i, second: __m256i) -> __m256i {
    unsafe { _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(first, second)) }
}

#[inline(always)]
unsafe fn pair_neighbours_512(first: __m512i, second: __m512i) -> __m512i {
    unsafe {
        _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packs_epi32(first, second))
    }
}

/// Shifts both halves of each word left.
#[inline(always)]
unsafe fn shifted_256(words: __m256i, shift: i32) -> __m256i {
    unsafe { _mm256_sll_epi16(words, _mm_cvtsi32_si128(shift)) }
}

/// The compiler would turn this into a shift by one count, which at this width holds up the multipliers.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn shifted_512(words: __m512i, shift: i32) -> __m512i {
    let counts = _mm512_set1_epi16(shift as i16);
    let shifted;
    unsafe {
        asm!("vpsllvw {}, {}, {}", lateout(zmm_reg) shifted, in(zmm_reg) words, in(zmm_reg) counts, options(pure, nomem, nostack))
    };
    shifted
}

// These give a sum back as it is. The compiler can't see through them, or it would regroup a kernel's integer sums
// into trees, whose branches do not fit in the registers.

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn in_order_256(mut sum: __m256i) -> __m256i {
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn in_order_512(mut sum: __m512i) -> __m512i {
    unsafe { asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

// These three are inline assembly. With the intrinsics, the compiler would widen a loop's multipliers only to narrow
// them again, and would split a chain of dot products into twice the instructions.

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn high_512(a: __m512i, b: __m512i) -> __m512i {
    let high;
    unsafe {
        asm!("vpmulhw {}, {}, {}", lateout(zmm_reg) high, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack))
    };
    high
}

#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
unsafe fn dot_512(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack))
    };
    sum
}

#[inline]
#[target_feature(enable = "avx2,avxvnni")]
unsafe fn dot_256(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    unsafe {
        asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack))
    };
    sum
}

words!(
    Avx2, F32x8, __m256i, "avxvnni,avx2,fma,f16c",
    [_mm256_set1_epi32 _mm256_add_epi32 _mm256_and_si256 _mm256_or_si256 _mm256_slli_epi32 _mm256_sll_epi16 _mm256_mulhi_epi16],
    [_mm256_madd_epi16 dot_256 _mm256_cvtepi32_ps _mm256_cvtps_epi32 _mm256_cvtepi8_epi32 _mm256_castsi256_ps],
    [_mm256_maddubs_epi16 _mm256_dpbusd_avx_epi32 _mm256_add_epi16 _mm256_xor_si256 _mm256_srli_epi32 in_order_256 shifted_256],
    pair_neighbours_256
);

words!(
    Avx512, F32x16, __m512i, "avx512vnni,avx512f,avx512bw,avx2,fma,f16c",
    [_mm512_set1_epi32 _mm512_add_epi32 _mm512_and_si512 _mm512_or_si512 _mm512_slli_epi32 _mm512_sll_epi16 high_512],
    [_mm512_madd_epi16 dot_512 _mm512_cvtepi32_ps _mm512_cvtps_epi32 _mm512_cvtepi8_epi32 _mm512_castsi512_ps],
    [_mm512_maddubs_epi16 _mm512_dpbusd_epi32 _mm512_add_epi16 _mm512_xor_si512 _mm512_srli_epi32 in_order_512 shifted_512],
    pair_neighbours_512
);
