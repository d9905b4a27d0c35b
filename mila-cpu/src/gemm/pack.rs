//! Copying blocks into the order in which the tile reads them.

use super::kernel::Panels;
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::{Simd, math};

/// `to = from`, where `from` is row-major or the transpose of a row-major matrix.
#[inline(never)]
pub fn copy<S: Simd>(s: S, from: Matrix<'_, S::T>, mut to: MatrixMut<'_, S::T>) {
    let (rows, cols) = (to.rows(), to.cols());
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
            let ((start, stride, _), (target, target_stride)) = (source.raw(), to.raw());
            let (whole_rows, whole_cols) = (rows / 8 * 8, cols / 8 * 8);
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

/// Packs `block`, which is `[depth, cols]`, into `buffer`.
pub fn panels<'a, S: Simd>(s: S, block: Matrix<'_, S::T>, buffer: &'a mut [S::T]) -> Panels<'a, S::T> {
    let (depth, cols) = (block.rows(), block.cols());
    // A row-major block goes a few rows at a time, so that it is read along its rows.
    let band = if block.is_row_major() { 32 } else { depth };
    for rows in pieces(0..depth, band) {
        for (columns, panel) in pieces(0..cols, S::PANEL).zip(buffer.chunks_exact_mut(depth * S::PANEL)) {
            let mut panel = MatrixMut::new(panel, depth, S::PANEL);
            copy(s, block.block(rows.clone(), columns.clone()), panel.block(rows.clone(), 0..columns.len()));
        }
    }
    Panels::packed::<S>(buffer, depth, cols, depth * S::PANEL)
}
