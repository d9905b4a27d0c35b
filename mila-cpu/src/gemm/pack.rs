//! Packing: copying blocks of A and B into the order in which the microkernel reads them.

use super::operands::APanels;
use super::{MR, PACKED_A_STRIDE};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::{Simd, math};

/// `to = from`, where `from` is row-major or the transpose of a row-major matrix.
#[inline(never)]
pub fn copy<S: Simd>(s: S, from: Matrix<'_, S::T>, mut to: MatrixMut<'_, S::T>) {
    let rows = to.rows();
    let cols = to.cols();
    assert!(from.rows() == rows && from.cols() == cols);
    s.run(
        #[inline(always)]
        || {
            if from.is_row_major() {
                for row in 0..rows {
                    math::put(s, to.row(row), from.row(row), false);
                }
                return;
            }
            let source = from.transposed();
            assert!(source.is_row_major());
            let (start, stride, _) = source.raw();
            let (target, target_stride) = to.raw();
            let whole_rows = rows / 8 * 8;
            let whole_cols = cols / 8 * 8;
            for col in (0..whole_cols).step_by(8) {
                for row in (0..whole_rows).step_by(8) {
                    // SAFETY: the 8 x 8 block is within both matrices, whose borrows exclude an overlap.
                    unsafe {
                        let block = start.add(col * stride + row);
                        s.transpose(block, stride, target.add(row * target_stride + col), target_stride);
                    }
                }
            }
            for col in 0..cols {
                for row in if col < whole_cols { whole_rows } else { 0 }..rows {
                    to.row(row)[col] = source.row(col)[row];
                }
            }
        },
    );
}

/// How many rows ahead a copy prefetches. Rows lie far apart, so the hardware's prefetcher would not find them.
const ROWS_AHEAD: usize = 8;

/// Prefetches the row that is `ROWS_AHEAD` after `row` of a row-major matrix, even if that is past its end.
#[inline(always)]
pub fn prefetch_row_ahead<S: Simd>(s: S, matrix: Matrix<'_, S::T>, row: usize) {
    let start = matrix.raw().0.wrapping_add((row + ROWS_AHEAD) * matrix.raw().1);
    for line in (0..matrix.cols() * size_of::<S::T>()).step_by(64) {
        s.prefetch_l2(start.wrapping_byte_add(line));
    }
}

/// Packs the columns of a row-major matrix into panels of `[rows, width]`.
#[inline(always)]
fn split_into_panels<S: Simd>(s: S, from: Matrix<'_, S::T>, width: usize, buffer: &mut [S::T]) {
    let rows = from.rows();
    let whole = from.cols() / width;
    assert!(from.cols().next_multiple_of(width) * rows <= buffer.len());
    // A few rows at a time, so that each panel gets whole cache lines.
    for block in pieces(0..rows, 8) {
        for row in block.clone() {
            prefetch_row_ahead(s, from, row);
        }
        for panel in 0..whole {
            for row in block.clone() {
                // SAFETY: these columns are within the row, and their place within the buffer, as checked.
                unsafe {
                    let source = from.raw().0.add(row * from.raw().1 + panel * width);
                    source
                        .copy_to_nonoverlapping(buffer.as_mut_ptr().add((panel * rows + row) * width), width);
                }
            }
        }
        for row in block.filter(|_| whole * width < from.cols()) {
            let rest = &from.row(row)[whole * width..];
            math::put(s, &mut buffer[(whole * rows + row) * width..][..rest.len()], rest, false);
        }
    }
}

/// Packs a `[rows, depth]` block of A into `buffer`. A row-major block stays row-major, with a stride of
/// `PACKED_A_STRIDE`. A transposed one becomes panels of `[depth, MR]`. So neither needs a transpose.
#[inline(never)]
pub fn a_panels<'a, S: Simd>(s: S, block: Matrix<'_, S::T>, buffer: &'a mut [S::T]) -> APanels<'a, S::T> {
    let rows = block.rows();
    let depth = block.cols();
    s.run(
        #[inline(always)]
        || {
            if !block.is_row_major() {
                return split_into_panels(s, block.transposed(), MR, buffer);
            }
            for row in 0..rows {
                prefetch_row_ahead(s, block, row);
                math::put(s, &mut buffer[row * PACKED_A_STRIDE..][..depth], block.row(row), false);
            }
        },
    );
    if block.is_row_major() {
        Matrix::new(buffer, rows, PACKED_A_STRIDE).columns(0..depth).into()
    } else {
        APanels::packed(buffer, rows, depth)
    }
}

/// Packs a `[depth, cols]` block of B into `buffer`, as panels of `[depth, NR]`.
#[inline(never)]
pub fn b_panels<S: Simd>(s: S, block: Matrix<'_, S::T>, buffer: &mut [S::T]) {
    let depth = block.rows();
    let cols = block.cols();
    if block.is_row_major() {
        s.run(
            #[inline(always)]
            || split_into_panels(s, block, S::NR, buffer),
        );
    } else {
        for columns in pieces(0..cols, 8) {
            for col in columns.clone() {
                prefetch_row_ahead(s, block.transposed(), col);
            }
            let panel = &mut buffer[columns.start / S::NR * depth * S::NR..];
            let first = columns.start % S::NR;
            copy(
                s,
                block.columns(columns.clone()),
                MatrixMut::new(panel, depth, S::NR).block(0..depth, first..first + columns.len()),
            );
        }
    }
}
