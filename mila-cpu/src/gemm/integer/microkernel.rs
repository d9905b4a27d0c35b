//! The macrokernel and the microkernels of the integer GEMM.

use std::hint::black_box;

use super::winograd;
use crate::gemm::output::Output;
use crate::gemm::prefetch::{Stream, Upcoming};
use crate::gemm::task::ROW_UNIT;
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
    for (block, lines) in [(a, c.rows().next_multiple_of(ROW_UNIT)), (b, c.cols().next_multiple_of(S::NR))] {
        assert!(pairs <= block.line_words && lines * block.line_words <= block.words.len());
        assert!(lines <= block.scales.len() && lines <= block.corrections.len());
    }
    // SAFETY: the operands cover the output, as checked.
    unsafe {
        if const { S::MAY_HAVE_SPARE_ADDERS } && is_winograd {
            return with_best_dot!(s, macrokernel::<true>(s, operands, c, addend, upcoming));
        }
        with_best_dot!(s, macrokernel::<false>(s, operands, c, addend, upcoming))
    }
}

/// Goes down each panel of B, which stays in the cache meanwhile.
///
/// # Safety
/// The operands must cover `c`, up to a multiple of [`ROW_UNIT`] rows. `FUSED` is as for `dot_pairs`.
#[inline(always)]
unsafe fn macrokernel<S: Simd, const WINOGRAD: bool, const FUSED: bool>(
    s: S,
    operands: Operands<'_, S::T>,
    c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
    upcoming: &mut Upcoming,
) {
    use winograd::{ROWS, TALL_ROWS};
    let rows = c.rows();
    let cols = c.cols();
    let has_tall_tiles = const { WINOGRAD && FUSED && S::NR_VECTORS == 4 };
    let (tiles, steps) = match (WINOGRAD, has_tall_tiles) {
        (false, _) => (rows.div_ceil(MR), operands.pairs),
        (true, false) => (rows.div_ceil(ROWS), operands.pairs / 2),
        (true, true) => (rows.div_ceil(TALL_ROWS), operands.pairs / 2),
    };
    // A tall tile has one more row, so this many cover the rows with none to spare.
    let tall_tiles = rows.saturating_sub(tiles * ROWS);
    let mut stream = upcoming.stream(steps * tiles * cols.div_ceil(S::NR));
    let output = Output::new(s, c, addend);
    for col in (0..cols).step_by(S::NR) {
        let mut first = 0;
        for tile in 0..tiles {
            upcoming.source.advance();
            let stream = &mut stream;
            // SAFETY: the caller's promise.
            first += unsafe {
                if !WINOGRAD {
                    microkernel::<S, MR, false, FUSED>(s, &operands, &output, first, col, stream)
                } else if has_tall_tiles && tile < tall_tiles {
                    microkernel::<S, TALL_ROWS, true, FUSED>(s, &operands, &output, first, col, stream)
                } else {
                    microkernel::<S, ROWS, true, FUSED>(s, &operands, &output, first, col, stream)
                }
            };
        }
    }
}

/// Writes the microtile at row `first` and column `col`, and returns its height.
///
/// # Safety
/// The operands must cover the microtile, and `FUSED` is as for `dot_pairs`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn microkernel<S: Simd, const ROWS: usize, const WINOGRAD: bool, const FUSED: bool>(
    s: S,
    &Operands { a, b, pairs, .. }: &Operands<'_, S::T>,
    output: &Output<'_, S>,
    first: usize,
    col: usize,
    stream: &mut Stream,
) -> usize {
    output.prefetch::<ROWS>(first, col);
    // SAFETY: the caller's promise.
    unsafe {
        let left = std::array::from_fn(|row| a.words.as_ptr().add((first + row) * a.line_words));
        let right = b.words.as_ptr().add(col * b.line_words);
        let sums = if WINOGRAD {
            let corrections = [a.corrections.as_ptr().add(first), b.corrections.as_ptr().add(col)];
            winograd::sums::<S, ROWS, FUSED>(s, left, right, corrections, pairs, stream)
        } else {
            plain_sums::<S, ROWS, FUSED>(s, left, right, pairs, stream)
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
    ROWS
}

/// A row of a panel.
///
/// # Safety
/// `from` must be valid for NR words.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub unsafe fn read_row<S: Simd>(s: S, from: *const i32) -> [S::W; MAX_NR_VECTORS] {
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
