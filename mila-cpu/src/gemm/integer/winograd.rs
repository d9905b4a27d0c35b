//! Winograd's inner product, which trades half of the multiplications for additions. On integers it is exact, so it
//! changes no bit. With the two halves of a line's words as `a0`, `a1` and `b0`, `b1`:
//!
//! ```text
//! a0 . b0 + a1 . b1 = (a0 + b1) . (a1 + b0) - a0 . a1 - b0 . b1
//! ```
//!
//! The last two terms belong to one line each. They are its *correction*, which is worked out once, while packing.

use crate::gemm::MAX_NR_VECTORS;
use crate::simd::{MAX_LANES, Simd};

/// The rows of its microkernel, which needs more registers for operands than the plain one.
pub const ROWS: usize = 4;

/// Whether it is the faster way for a KC block of `pairs`, with magnitudes up to `largest`. Without a fused dot
/// product, both ways take as many instructions, but more ports can add than multiply.
pub fn suits<S: Simd>(s: S, pairs: usize, largest: usize) -> bool {
    S::HAS_SPARE_ADDERS
        && !s.has_fused_dot()
        && pairs.is_multiple_of(2 * S::LANES)
        && 2 * largest <= i16::MAX as usize
}

/// Writes the negated correction of each row of `words`, which is `[rows, stride]` with `pairs` in a row.
#[inline(never)]
pub fn correct_rows<S: Simd>(s: S, words: &[i32], stride: usize, pairs: usize, corrections: &mut [i32]) {
    s.run(
        #[inline(always)]
        || {
            for (row, correction) in words.chunks_exact(stride).zip(corrections) {
                let (first, second) = row[..pairs].split_at(pairs / 2);
                let mut sums = s.splat_word(0);
                let mut lanes = [0; MAX_LANES];
                // SAFETY: the chunks and `lanes` are a vector long, and this dot product is not the fused one.
                unsafe {
                    for (first, second) in first.chunks_exact(S::LANES).zip(second.chunks_exact(S::LANES)) {
                        sums = s.dot_pairs::<false>(
                            sums,
                            s.read_words(first.as_ptr()),
                            s.read_words(second.as_ptr()),
                        );
                    }
                    s.write_words(lanes.as_mut_ptr(), sums);
                }
                *correction = lanes[..S::LANES].iter().fold(0, |total: i32, &lane| total.wrapping_sub(lane));
            }
        },
    );
}

/// Writes the negated correction of each column of `words`, which is panels of `[pairs, NR]` that are `stride` apart.
#[inline(never)]
#[allow(clippy::needless_range_loop)]
pub fn correct_columns<S: Simd>(s: S, words: &[i32], stride: usize, pairs: usize, corrections: &mut [i32]) {
    s.run(
        #[inline(always)]
        || {
            for (panel, corrections) in words.chunks_exact(stride).zip(corrections.chunks_exact_mut(S::NR)) {
                let (first, second) = panel[..pairs * S::NR].split_at(pairs / 2 * S::NR);
                let mut sums = [s.splat_word(0); MAX_NR_VECTORS];
                // SAFETY: the chunks are NR long, and this dot product is not the fused one.
                unsafe {
                    for (first, second) in first.chunks_exact(S::NR).zip(second.chunks_exact(S::NR)) {
                        for v in 0..S::NR_VECTORS {
                            let [first, second] =
                                [first.as_ptr().add(v * S::LANES), second.as_ptr().add(v * S::LANES)];
                            sums[v] =
                                s.dot_pairs::<false>(sums[v], s.read_words(first), s.read_words(second));
                        }
                    }
                    for v in 0..S::NR_VECTORS {
                        s.write_words(corrections.as_mut_ptr().add(v * S::LANES), sums[v]);
                    }
                }
                corrections.iter_mut().for_each(|sum| *sum = sum.wrapping_neg());
            }
        },
    );
}
