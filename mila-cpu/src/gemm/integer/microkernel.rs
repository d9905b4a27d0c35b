//! The macrokernel and the microkernels of the integer GEMM.

use std::hint::black_box;

use super::winograd;
use crate::gemm::output::Output;
use crate::gemm::prefetch::{Stream, Upcoming};
use crate::gemm::{Addend, MAX_NR_VECTORS, MR};
use crate::matrix::MatrixMut;
use crate::simd::{Simd, with_best_dot};

/// A rounded block, with room for whole microtiles. The words of A are `[rows, line_words]`. Those of B are panels of
/// `[pairs, NR]`, which start `NR * line_words` apart.
#[derive(Clone, Copy)]
pub struct Rounded<'a, T> {
    pub words: &'a [i32],
    pub line_words: usize,
    /// `[lines]`
    pub scales: &'a [T],
    /// `[lines]`, for Winograd's inner product.
    pub corrections: &'a [i32],
}

#[derive(Clone, Copy)]
pub struct Operands<'a, T> {
    pub a: Rounded<'a, T>,
    pub b: Rounded<'a, T>,
    pub pairs: usize,
    /// Whether the blocks have corrections.
    pub is_winograd: bool,
}

/// `c = addend + row scale * column scale * sum`, on this thread.
#[inline(never)]
pub fn multiply<S: Simd>(
    s: S,
    operands: Operands<'_, S::T>,
    c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
    upcoming: &mut Upcoming,
) {
    let Operands { a, b, pairs, is_winograd } = operands;
    let height = if is_winograd { winograd::ROWS } else { MR };
    for (block, lines) in [(a, c.rows().next_multiple_of(height)), (b, c.cols().next_multiple_of(S::NR))] {
        assert!(pairs <= block.line_words && lines * block.line_words <= block.words.len());
        assert!(lines <= block.scales.len() && lines <= block.corrections.len());
    }
    // SAFETY: the operands cover the output, as checked.
    unsafe {
        if const { S::HAS_SPARE_ADDERS } && is_winograd {
            return s.run(
                #[inline(always)]
                || macrokernel::<S, { winograd::ROWS }, false>(s, operands, c, addend, upcoming),
            );
        }
        with_best_dot!(s, macrokernel::<MR>(s, operands, c, addend, upcoming))
    }
}

/// Goes down each panel of B, which stays in L1 meanwhile. `ROWS` says which microkernel to take.
///
/// # Safety
/// The operands must cover whole microtiles of `c`, and `FUSED` is as for `dot_pairs`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn macrokernel<S: Simd, const ROWS: usize, const FUSED: bool>(
    s: S,
    operands: Operands<'_, S::T>,
    c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
    upcoming: &mut Upcoming,
) {
    let Operands { a, b, pairs, .. } = operands;
    let rows = c.rows();
    let cols = c.cols();
    let steps = if ROWS == MR { pairs } else { pairs / 2 };
    let mut stream = upcoming.stream(steps * rows.div_ceil(ROWS) * cols.div_ceil(S::NR));
    let output = Output::new(s, c, addend);
    for col in (0..cols).step_by(S::NR) {
        for first in (0..rows).step_by(ROWS) {
            upcoming.source.advance();
            output.prefetch::<ROWS>(first, col);
            // SAFETY: the caller's promise.
            unsafe {
                let left = std::array::from_fn(|row| a.words.as_ptr().add((first + row) * a.line_words));
                let right = b.words.as_ptr().add(col * b.line_words);
                let sums: [_; ROWS] = if ROWS == MR {
                    plain_sums::<S, ROWS, FUSED>(s, left, right, pairs, &mut stream)
                } else {
                    let corrections = [a.corrections.as_ptr().add(first), b.corrections.as_ptr().add(col)];
                    winograd_sums(s, left, right, corrections, pairs / 2, &mut stream)
                };
                let mut values = [[s.zero(); MAX_NR_VECTORS]; ROWS];
                for row in 0..ROWS {
                    let row_scale = s.splat(*a.scales.get_unchecked(first + row));
                    for v in 0..S::NR_VECTORS {
                        let column_scales = s.read(b.scales.as_ptr().add(col + v * S::LANES));
                        values[row][v] = s.to_floats(sums[row][v]) * column_scales * row_scale;
                    }
                }
                output.write(first, col, values);
            }
        }
    }
}

/// A row of a panel.
///
/// # Safety
/// `from` must be valid for NR words.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn read_row<S: Simd>(s: S, from: *const i32) -> [S::W; MAX_NR_VECTORS] {
    let mut row = [s.splat_word(0); MAX_NR_VECTORS];
    for v in 0..S::NR_VECTORS {
        // SAFETY: the caller's promise.
        row[v] = unsafe { s.read_words(from.add(v * S::LANES)) };
    }
    row
}

/// The i32 sums of one microtile.
///
/// # Safety
/// The rows and the panel must have these `pairs`, and `FUSED` is as for `dot_pairs`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn plain_sums<S: Simd, const ROWS: usize, const FUSED: bool>(
    s: S,
    rows: [*const i32; ROWS],
    panel: *const i32,
    pairs: usize,
    stream: &mut Stream,
) -> [[S::W; MAX_NR_VECTORS]; ROWS] {
    // Hidden from the compiler, the rows keep a register each, and are not worked out again at every step.
    let rows = black_box(rows);
    let mut sums = [[s.splat_word(0); MAX_NR_VECTORS]; ROWS];
    // Unrolled, this loop would need more registers than AVX2 has.
    for pair in 0..pairs {
        stream.advance();
        // SAFETY: the caller's promise.
        unsafe {
            let columns = read_row(s, panel.add(pair * S::NR));
            for row in 0..ROWS {
                let factors = s.splat_word(*rows[row].add(pair));
                for v in 0..S::NR_VECTORS {
                    sums[row][v] = s.dot_pairs::<FUSED>(sums[row][v], factors, columns[v]);
                }
            }
        }
    }
    sums
}

/// The same sums by Winograd's inner product. They wrap around on the way, and end as they should.
///
/// # Safety
/// The rows and the panel must have twice `half` pairs, and `corrections` must be theirs.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn winograd_sums<S: Simd, const ROWS: usize>(
    s: S,
    rows: [*const i32; ROWS],
    panel: *const i32,
    corrections: [*const i32; 2],
    half: usize,
    stream: &mut Stream,
) -> [[S::W; MAX_NR_VECTORS]; ROWS] {
    let mut sums = [[s.splat_word(0); MAX_NR_VECTORS]; ROWS];
    // SAFETY: the caller's promise, and this dot product is not the fused one.
    unsafe {
        let of_columns = read_row(s, corrections[1]);
        for row in 0..ROWS {
            for v in 0..S::NR_VECTORS {
                sums[row][v] = s.add_words(s.splat_word(*corrections[0].add(row)), of_columns[v]);
            }
        }
        let [first_halves, second_halves] = black_box([rows, rows.map(|row| row.add(half))]);
        for pair in 0..half {
            stream.advance();
            let b0 = read_row(s, panel.add(pair * S::NR));
            let b1 = read_row(s, panel.add((half + pair) * S::NR));
            for row in 0..ROWS {
                let a0 = s.splat_word(*first_halves[row].add(pair));
                let a1 = s.splat_word(*second_halves[row].add(pair));
                for v in 0..S::NR_VECTORS {
                    sums[row][v] =
                        s.dot_pairs::<false>(sums[row][v], s.add_pairs(a0, b1[v]), s.add_pairs(a1, b0[v]));
                }
            }
        }
    }
    sums
}
