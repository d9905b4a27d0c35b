//! Copying blocks into the order in which the tile reads them.

use super::operands::Tiles;
use super::{ROW_ROOM, TILE_ROWS};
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

/// How many rows ahead a copy asks for memory. Rows lie far apart, so the hardware would not guess.
const ROWS_AHEAD: usize = 8;

/// Asks for a row of a row-major matrix, which may be past its end.
#[inline(always)]
pub fn fetch_ahead<S: Simd>(s: S, matrix: Matrix<'_, S::T>, row: usize) {
    let start = matrix.raw().0.wrapping_add((row + ROWS_AHEAD) * matrix.raw().1);
    for line in (0..matrix.cols() * size_of::<S::T>()).step_by(64) {
        s.prefetch_far(start.wrapping_byte_add(line));
    }
}

/// Deals the columns of a row-major matrix into slabs of `[rows, width]`.
#[inline(always)]
fn deal<S: Simd>(s: S, from: Matrix<'_, S::T>, width: usize, buffer: &mut [S::T]) {
    let rows = from.rows();
    let whole = from.cols() / width;
    assert!(from.cols().next_multiple_of(width) * rows <= buffer.len());
    // A few rows at a time, so that each slab gets whole cache lines.
    for band in pieces(0..rows, 8) {
        band.clone().for_each(|row| fetch_ahead(s, from, row));
        for slab in 0..whole {
            for row in band.clone() {
                // SAFETY: these columns are within the row, and their place within the buffer, as checked.
                unsafe {
                    let source = from.raw().0.add(row * from.raw().1 + slab * width);
                    source
                        .copy_to_nonoverlapping(buffer.as_mut_ptr().add((slab * rows + row) * width), width);
                }
            }
        }
        for row in band.filter(|_| whole * width < from.cols()) {
            let rest = &from.row(row)[whole * width..];
            math::put(s, &mut buffer[(whole * rows + row) * width..][..rest.len()], rest, false);
        }
    }
}

/// Packs `band`, which is `[rows, depth]`, into `buffer`.
#[inline(never)]
pub fn tiles<'a, S: Simd>(s: S, band: Matrix<'_, S::T>, buffer: &'a mut [S::T]) -> Tiles<'a, S::T> {
    let rows = band.rows();
    let depth = band.cols();
    s.run(
        #[inline(always)]
        || {
            if !band.is_row_major() {
                return deal(s, band.transposed(), TILE_ROWS, buffer);
            }
            for row in 0..rows {
                fetch_ahead(s, band, row);
                math::put(s, &mut buffer[row * ROW_ROOM..][..depth], band.row(row), false);
            }
        },
    );
    if band.is_row_major() {
        Matrix::new(buffer, rows, ROW_ROOM).columns(0..depth).into()
    } else {
        Tiles::packed(buffer, rows, depth)
    }
}

/// Packs `block`, which is `[depth, cols]`, into `buffer`.
#[inline(never)]
pub fn panels<S: Simd>(s: S, block: Matrix<'_, S::T>, buffer: &mut [S::T]) {
    let depth = block.rows();
    let cols = block.cols();
    if block.is_row_major() {
        s.run(
            #[inline(always)]
            || deal(s, block, S::PANEL, buffer),
        );
    } else {
        for columns in pieces(0..cols, 8) {
            columns.clone().for_each(|col| fetch_ahead(s, block.transposed(), col));
            let panel = &mut buffer[columns.start / S::PANEL * depth * S::PANEL..];
            let first = columns.start % S::PANEL;
            copy(
                s,
                block.columns(columns.clone()),
                MatrixMut::new(panel, depth, S::PANEL).block(0..depth, first..first + columns.len()),
            );
        }
    }
}
