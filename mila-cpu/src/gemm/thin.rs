//! GEMMs with one side of only a few lines, as a low-rank adapter has them. The usual microkernel would leave lanes
//! idle, and pack an operand only to read it once. These read the large operand in place, along its rows.

use std::ops::Range;

use mila_core::Element;

use super::prefetch::CACHE_LINE;
use super::{Addend, BPanels, Gemm, MAX_NR_VECTORS, MR, Rhs, SCRATCH_BYTES, multiply, pack};
use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut, piece, pieces};
use crate::simd::{Simd, Vector, prefetch_l2};

/// The most lines of the thin side, the *rank*.
const MAX_RANK: usize = 32;
/// The lines of the thin side in a microtile.
const RANKS: usize = 4;
/// The large operand's rows must be a multiple of this long, and at least twice this. It is the largest NR.
const UNIT: usize = 64;
/// The rows of a task of `project` or `expand`.
const TASK_ROWS: usize = 4 * MR;
/// The most columns of a task of `gather`, and the rows that it adds at once. Both are in L1 meanwhile.
const TASK_COLS: usize = 6 * UNIT;
const BLOCK_ROWS: usize = 8;

type RowTask<'a, T> = dyn Fn(Range<usize>, Matrix<'_, T>, MatrixMut<'_, T>) + Sync + 'a;

/// Whether a matrix of `[rank, width]` is the thin operand or result of one of these GEMMs.
pub fn is_thin<T>(rank: usize, width: usize) -> bool {
    let bytes = rank * pack::row_stride(width) * size_of::<T>();
    (1..=MAX_RANK).contains(&rank)
        && width >= 2 * UNIT
        && width.is_multiple_of(UNIT)
        && bytes <= SCRATCH_BYTES
}

impl<S: Simd> Engine<S> {
    /// Like [`gemm`](Self::gemm), but faster if one side is thin. The sums may then have another order, which
    /// depends neither on the threads nor on the rows of a row-major A.
    pub fn thin_gemm(&self, gemm: Gemm<'_, S::T>, c: MatrixMut<'_, S::T>) {
        let Gemm { a, b: Rhs::Dense(b), addend, math: None } = gemm else { return self.gemm(gemm, c, None) };
        let are_both_tall = !a.is_row_major() && b.is_row_major();
        match addend {
            Addend::Zero if a.is_row_major() && is_thin::<S::T>(c.cols(), a.cols()) => self.project(a, b, c),
            Addend::Output if a.is_row_major() && is_thin::<S::T>(b.rows(), b.cols()) => self.expand(a, b, c),
            Addend::Output if are_both_tall && is_thin::<S::T>(c.rows(), c.cols()) => {
                self.gather(a.transposed(), b, c, false)
            }
            Addend::Output if are_both_tall && is_thin::<S::T>(c.cols(), c.rows()) => {
                self.gather(b, a.transposed(), c, true)
            }
            _ => self.gemm(gemm, c, None),
        }
    }

    /// `c = wide * thin`, with `thin` of `[width, rank]`.
    fn project(&self, wide: Matrix<'_, S::T>, thin: Matrix<'_, S::T>, c: MatrixMut<'_, S::T>) {
        self.by_rows(thin.transposed(), c, &|rows, lines, c| {
            project_rows(self.simd, wide.row_block(rows), lines, c)
        });
    }

    /// `c += thin * lines`, with `lines` of `[rank, width]`.
    fn expand(&self, thin: Matrix<'_, S::T>, lines: Matrix<'_, S::T>, c: MatrixMut<'_, S::T>) {
        self.by_rows(lines, c, &|rows, lines, mut c| {
            let thin = thin.row_block(rows);
            for rows in pieces(0..c.rows(), MR) {
                let b = BPanels::in_place::<S>(lines);
                multiply(self.simd, thin.row_block(rows.clone()), b, c.row_block(rows), Addend::Output);
            }
        });
    }

    /// Runs `task` on blocks of rows of `c`, with a row-major form of `lines`, which is `[rank, width]`.
    fn by_rows(&self, lines: Matrix<'_, S::T>, c: MatrixMut<'_, S::T>, task: &RowTask<'_, S::T>) {
        let (rank, width) = (lines.rows(), lines.cols());
        self.pool.run(c.rows().div_ceil(TASK_ROWS), &|index, mut scratch| {
            let rows = piece(index, TASK_ROWS, c.rows());
            // SAFETY: each task has its own rows.
            let c = unsafe { c.claim(rows.clone(), 0..c.cols()) };
            if lines.is_row_major() {
                return task(rows, lines, c);
            }
            let stride = pack::row_stride(width);
            let (mut copy, _) =
                MatrixMut::new(scratch.take(rank * stride), rank, stride).split_columns(width);
            if !scratch.still_holds(0) {
                pack::copy(self.simd, lines, copy.reborrow());
            }
            task(rows, copy.view(), c);
        });
    }

    /// Adds `thin^T * wide` to `c`, or to its transpose. The operands are `[rows, rank]` and `[rows, width]`.
    fn gather(
        &self,
        thin: Matrix<'_, S::T>,
        wide: Matrix<'_, S::T>,
        c: MatrixMut<'_, S::T>,
        is_transposed: bool,
    ) {
        let (rank, width) = (thin.cols(), wide.cols());
        assert!(thin.rows() == wide.rows() && thin.is_row_major() && wide.is_row_major());
        let units = width / UNIT;
        let tasks = width.div_ceil(TASK_COLS).next_multiple_of(self.pool.threads()).min(units);
        self.pool.run(tasks, &|task, mut scratch| {
            let cols = task * units / tasks * UNIT..(task + 1) * units / tasks * UNIT;
            let ranks = rank.next_multiple_of(RANKS);
            let sums = scratch.take::<S::T>(ranks * cols.len());
            bytemuck::fill_zeroes(sums);
            gather_columns(self.simd, thin, wide.columns(cols.clone()), sums);
            let (own_rows, own_cols) =
                if is_transposed { (cols.clone(), 0..rank) } else { (0..rank, cols.clone()) };
            // SAFETY: each task has its own columns of the product.
            let mut c = unsafe { c.claim(own_rows, own_cols) };
            let (line_stride, step) = if is_transposed { (1, cols.len()) } else { (cols.len(), 1) };
            for line in 0..c.rows() {
                for (to, &sum) in c.row(line).iter_mut().zip(sums[line * line_stride..].iter().step_by(step))
                {
                    *to += sum;
                }
            }
        });
    }
}

/// The start of each of `N` rows from `first`. Past the last row, they are that row again.
#[inline(always)]
fn row_starts<T: Element, const N: usize>(matrix: Matrix<'_, T>, first: usize) -> [*const T; N] {
    std::array::from_fn(|row| matrix.row((first + row).min(matrix.rows() - 1)).as_ptr())
}

/// `c = wide * lines^T`, as dot products of rows.
#[inline(never)]
#[allow(clippy::needless_range_loop)]
fn project_rows<S: Simd>(s: S, wide: Matrix<'_, S::T>, lines: Matrix<'_, S::T>, mut c: MatrixMut<'_, S::T>) {
    assert!((wide.rows(), wide.cols(), lines.rows()) == (c.rows(), lines.cols(), c.cols()));
    assert!(wide.cols().is_multiple_of(S::LANES));
    s.run(
        #[inline(always)]
        || {
            // As many sums as the usual microkernel has.
            let height = const { MR * S::NR_VECTORS / RANKS };
            for rows in pieces(0..wide.rows(), height) {
                let left: [_; MR] = row_starts(wide, rows.start);
                for ranks in pieces(0..lines.rows(), RANKS) {
                    let right: [_; RANKS] = row_starts(lines, ranks.start);
                    let ahead = height * wide.raw().1;
                    let mut sums = [[s.zero(); RANKS]; MR];
                    for at in (0..wide.cols() / S::LANES).map(|step| step * S::LANES) {
                        let mut values = [s.zero(); MR];
                        for row in 0..height {
                            prefetch_l2(left[row].wrapping_add(at + ahead));
                            // SAFETY: the rows are whole vectors long, as checked.
                            values[row] = unsafe { s.read(left[row].add(at)) };
                        }
                        for rank in 0..RANKS {
                            // SAFETY: as above.
                            let weights = unsafe { s.read(right[rank].add(at)) };
                            for row in 0..height {
                                sums[row][rank] = values[row].mul_add(weights, sums[row][rank]);
                            }
                        }
                    }
                    // A copy, so that the loop above can keep the sums in registers.
                    for (row, sums) in rows.clone().zip(std::hint::black_box(&{ sums })) {
                        for (to, sum) in c.row(row)[ranks.clone()].iter_mut().zip(sums) {
                            *to = sum.sum();
                        }
                    }
                }
            }
        },
    );
}

/// Adds `thin^T * wide` to `sums`, whose rows are as long as those of `wide`, and a multiple of [`RANKS`].
#[inline(never)]
fn gather_columns<S: Simd>(s: S, thin: Matrix<'_, S::T>, wide: Matrix<'_, S::T>, sums: &mut [S::T]) {
    let width = wide.cols();
    assert!(width.is_multiple_of(S::NR) && sums.len() == thin.cols().next_multiple_of(RANKS) * width);
    s.run(
        #[inline(always)]
        || {
            for rows in pieces(0..wide.rows(), BLOCK_ROWS) {
                for (index, sums) in sums.chunks_exact_mut(RANKS * width).enumerate() {
                    let ranks = std::array::from_fn(|rank| (index * RANKS + rank).min(thin.cols() - 1));
                    for col in (0..width).step_by(S::NR) {
                        // SAFETY: these rows, ranks and columns are within the operands, as checked.
                        unsafe {
                            gather_microtile(s, thin, wide, rows.clone(), ranks, col, sums.as_mut_ptr())
                        };
                    }
                }
            }
        },
    );
}

/// # Safety
/// The operands must be row-major and have `rows`, `ranks` and NR columns from `col`. `sums` must be `[RANKS, width]`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn gather_microtile<S: Simd>(
    s: S,
    thin: Matrix<'_, S::T>,
    wide: Matrix<'_, S::T>,
    rows: Range<usize>,
    ranks: [usize; RANKS],
    col: usize,
    sums: *mut S::T,
) {
    let place = |rank: usize, v: usize| sums.wrapping_add(rank * wide.cols() + col + v * S::LANES);
    let mut tile = [[s.zero(); MAX_NR_VECTORS]; RANKS];
    // SAFETY: the caller's promise.
    unsafe {
        for rank in 0..RANKS {
            for v in 0..S::NR_VECTORS {
                tile[rank][v] = s.read(place(rank, v));
            }
        }
        for row in rows {
            let values = wide.raw().0.add(row * wide.raw().1 + col);
            for line in (0..S::NR).step_by(CACHE_LINE / size_of::<S::T>()) {
                prefetch_l2(values.wrapping_add(2 * BLOCK_ROWS * wide.raw().1 + line));
            }
            for rank in 0..RANKS {
                let factor = s.splat(*thin.raw().0.add(row * thin.raw().1 + ranks[rank]));
                for v in 0..S::NR_VECTORS {
                    tile[rank][v] = factor.mul_add(s.read(values.add(v * S::LANES)), tile[rank][v]);
                }
            }
        }
        for rank in 0..RANKS {
            for v in 0..S::NR_VECTORS {
                s.write(place(rank, v), tile[rank][v]);
            }
        }
    }
}
