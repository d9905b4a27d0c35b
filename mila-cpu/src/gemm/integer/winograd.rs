//! Winograd's inner product, which trades half of the multiplications for additions. On integers it is exact, so it
//! changes no bit. With neighbouring words of a row as `a0`, `a1`, and of a column as `b0`, `b1`:
//!
//! ```text
//! a0 . b0 + a1 . b1 = (a0 + b1) . (a1 + b0) - a0 . a1 - b0 . b1
//! ```
//!
//! The last two terms belong to one line each. They are its *correction*, which is worked out once, while packing.
//!
//! Without a fused dot product, both sides take as many instructions, and more ports can add than multiply. With one,
//! the right side takes three instructions for two. Every other row then takes the left side, which keeps two
//! multipliers and two adders busy at once.

use std::hint::black_box;

use super::microkernel::read_row;
use crate::gemm::MAX_NR_VECTORS;
use crate::gemm::prefetch::Stream;
use crate::processor::PROCESSOR;
use crate::simd::{MAX_LANES, Simd};

/// The rows of a microtile, which needs more registers for operands than the plain one.
pub const ROWS: usize = 4;
/// The same with 32 registers.
pub const TALL_ROWS: usize = 5;

/// Whether it is the faster way for a KC block of `pairs`, with magnitudes up to `largest`.
pub fn suits<S: Simd>(s: S, pairs: usize, largest: usize) -> bool {
    let has_spare_adders = PROCESSOR.has_four_integer_adders || S::LANES == 8 && !s.has_fused_dot();
    S::MAY_HAVE_SPARE_ADDERS
        && has_spare_adders
        && pairs.is_multiple_of(S::LANES)
        && 2 * largest <= i16::MAX as usize
}

/// Writes the negated correction of each row of `words`, which is `[rows, stride]` with `pairs` and a spare word in a
/// row.
#[inline(never)]
pub fn correct_rows<S: Simd>(s: S, words: &[i32], stride: usize, pairs: usize, corrections: &mut [i32]) {
    s.run(
        #[inline(always)]
        || {
            for (row, correction) in words.chunks_exact(stride).zip(corrections) {
                let mut sums = s.splat_word(0);
                let mut lanes = [0; MAX_LANES];
                // SAFETY: the chunks and `lanes` are a vector long, and this dot product is not the fused one.
                unsafe {
                    for (own, next) in row.chunks_exact(S::LANES).zip(row[1..=pairs].chunks_exact(S::LANES)) {
                        sums = s.dot_pairs::<false>(
                            sums,
                            s.read_words(own.as_ptr()),
                            s.read_words(next.as_ptr()),
                        );
                    }
                    s.write_words(lanes.as_mut_ptr(), sums);
                }
                // An odd lane has the products of words that are not partners.
                let even = lanes[..S::LANES].as_chunks::<2>().0.iter();
                *correction = even.fold(0, |total: i32, &[lane, _]| total.wrapping_sub(lane));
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
                let mut sums = [s.splat_word(0); MAX_NR_VECTORS];
                // SAFETY: a chunk is two rows of NR, and this dot product is not the fused one.
                unsafe {
                    for rows in panel[..pairs * S::NR].chunks_exact(2 * S::NR) {
                        let b0 = read_row(s, rows.as_ptr());
                        let b1 = read_row(s, rows.as_ptr().add(S::NR));
                        for v in 0..S::NR_VECTORS {
                            sums[v] = s.dot_pairs::<false>(sums[v], b0[v], b1[v]);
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

/// The i32 sums of one microtile. They wrap around on the way, and end as they should.
///
/// # Safety
/// The rows and the panel must have these `pairs`, `corrections` must be theirs, and `FUSED` is as for `dot_pairs`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub unsafe fn sums<S: Simd, const HEIGHT: usize, const FUSED: bool>(
    s: S,
    rows: [*const i32; HEIGHT],
    panel: *const i32,
    corrections: [*const i32; 2],
    pairs: usize,
    stream: &mut Stream,
) -> [[S::W; MAX_NR_VECTORS]; HEIGHT] {
    let is_plain = |row: usize| FUSED && row % 2 == 1;
    let mut sums = [[s.splat_word(0); MAX_NR_VECTORS]; HEIGHT];
    // SAFETY: the caller's promise.
    unsafe {
        let of_columns = read_row(s, corrections[1]);
        for row in 0..HEIGHT {
            for v in 0..S::NR_VECTORS {
                if !is_plain(row) {
                    sums[row][v] = s.add_words(s.splat_word(*corrections[0].add(row)), of_columns[v]);
                }
            }
        }
        let rows = black_box(rows);
        for step in 0..pairs / 2 {
            stream.advance();
            let b0 = read_row(s, panel.add(2 * step * S::NR));
            let b1 = read_row(s, panel.add((2 * step + 1) * S::NR));
            let operands = (step, b0, b1);
            // The compiler would not unroll a loop over the rows, and would keep their sums in memory.
            add_step::<S, FUSED>(s, rows[0], operands, is_plain(0), &mut sums[0]);
            add_step::<S, FUSED>(s, rows[1], operands, is_plain(1), &mut sums[1]);
            add_step::<S, FUSED>(s, rows[2], operands, is_plain(2), &mut sums[2]);
            add_step::<S, FUSED>(s, rows[3], operands, is_plain(3), &mut sums[3]);
            if HEIGHT == TALL_ROWS {
                add_step::<S, FUSED>(s, rows[HEIGHT - 1], operands, is_plain(4), &mut sums[HEIGHT - 1]);
            }
        }
    }
    sums
}

/// Adds the products of two neighbouring words of `row`, at `step`, with those of the columns.
///
/// # Safety
/// The row must have that step, and `FUSED` is as for `dot_pairs`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_step<S: Simd, const FUSED: bool>(
    s: S,
    row: *const i32,
    (step, b0, b1): (usize, [S::W; MAX_NR_VECTORS], [S::W; MAX_NR_VECTORS]),
    is_plain: bool,
    sums: &mut [S::W; MAX_NR_VECTORS],
) {
    // SAFETY: the caller's promise.
    unsafe {
        let a0 = s.splat_word(*row.add(2 * step));
        let a1 = s.splat_word(*row.add(2 * step + 1));
        for v in 0..S::NR_VECTORS {
            sums[v] = if is_plain {
                s.dot_pairs::<FUSED>(sums[v], a0, b0[v])
            } else {
                s.dot_pairs::<FUSED>(sums[v], s.add_pairs(a0, b1[v]), s.add_pairs(a1, b0[v]))
            };
        }
        if is_plain {
            for v in 0..S::NR_VECTORS {
                sums[v] = s.dot_pairs::<FUSED>(sums[v], a1, b1[v]);
            }
        }
    }
}
