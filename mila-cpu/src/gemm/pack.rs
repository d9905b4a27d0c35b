//! Packing: copying blocks of A and B into the order in which the microkernel reads them.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use mila_core::Element;

use super::prefetch::CACHE_LINE;
use super::{MR, Rhs};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::{Simd, math, prefetch_l2};

/// The stride of packed rows of `len` elements. It is an odd number of cache lines, or the rows would crowd into a
/// few cache sets.
pub const fn row_stride(len: usize) -> usize {
    (len.div_ceil(16) | 1) * 16
}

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
                    prefetch_row_ahead(from, row);
                    math::put(s, to.row(row), from.row(row), false);
                }
                return;
            }
            let source = from.transposed();
            assert!(source.is_row_major());
            let (start, stride, _) = source.raw();
            let (target, target_stride) = to.raw();
            if rows < 8 || cols < 8 {
                for col in 0..cols {
                    source.row(col).iter().enumerate().for_each(|(row, &value)| to.row(row)[col] = value);
                }
                return;
            }
            // The last block of each side overlaps the one before it.
            let starts = |length: usize| (0..length).step_by(8).map(move |start| start.min(length - 8));
            for col in starts(cols) {
                (col..col + 8).for_each(|line| prefetch_row_ahead(source, line));
                for row in starts(rows) {
                    // SAFETY: the 8 x 8 block is within both matrices, whose borrows exclude an overlap.
                    unsafe {
                        let block = start.add(col * stride + row);
                        s.transpose(block, stride, target.add(row * target_stride + col), target_stride);
                    }
                }
            }
        },
    );
}

/// How many rows ahead a copy prefetches. Rows lie far apart, so the hardware's prefetcher would not find them.
const ROWS_AHEAD: usize = 8;

/// Prefetches the row that is `ROWS_AHEAD` after `row` of a row-major matrix, even if that is past its end.
#[inline(always)]
pub fn prefetch_row_ahead<T: Element>(matrix: Matrix<'_, T>, row: usize) {
    let start = matrix.raw().0.wrapping_add((row + ROWS_AHEAD) * matrix.raw().1);
    for line in (0..matrix.cols() * size_of::<T>()).step_by(CACHE_LINE) {
        prefetch_l2(start.wrapping_byte_add(line));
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
            prefetch_row_ahead(from, row);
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

/// Packs a transposed `[rows, depth]` block of A into `to`, as panels of `[depth, MR]`.
#[inline(never)]
pub fn a_panels<S: Simd>(s: S, block: Matrix<'_, S::T>, to: &mut [S::T]) {
    s.run(
        #[inline(always)]
        || split_into_panels(s, block.transposed(), MR, to),
    );
}

/// Packs a block of B into `to`, as panels of floats of `[depth, NR]`. What lies past the last column is unspecified.
#[inline(never)]
pub fn b_panels<S: Simd>(
    s: S,
    b: Rhs<'_, S::T>,
    cols: &Range<usize>,
    depth: &Range<usize>,
    to: &mut [S::T],
    spare: &mut [u8],
) {
    let panel_len = depth.len() * S::NR;
    match b {
        Rhs::Dense(b) if b.is_row_major() => s.run(
            #[inline(always)]
            || split_into_panels(s, b.block(depth.clone(), cols.clone()), S::NR, to),
        ),
        Rhs::Dense(b) => transpose_into_panels(s, b.block(depth.clone(), cols.clone()), 0, depth.len(), to),
        Rhs::Packed(b, matrix) => {
            for (first, to) in cols.clone().step_by(S::NR).zip(to.chunks_mut(panel_len)) {
                b.widen(s, matrix, first, depth, to);
            }
        }
        Rhs::PackedRows(..) | Rhs::QuantizedRows(..) => {
            // Here the depth runs across the stored panels, and the columns along them.
            let (stored, words) =
                spare.split_at_mut(cols.len().next_multiple_of(32) * S::NR * size_of::<S::T>());
            let stored = cast_slice_mut(stored);
            for first in (depth.start / S::NR * S::NR..depth.end).step_by(S::NR) {
                match b {
                    Rhs::PackedRows(b, matrix) => b.widen(s, matrix, first, cols, stored),
                    Rhs::QuantizedRows(b, matrix) => super::quantized::unpack_floats(
                        s,
                        b.panels(matrix),
                        first / S::NR,
                        cols,
                        (stored, cast_slice_mut(words)),
                    ),
                    _ => unreachable!("it is one of those two"),
                }
                let own = depth.start.max(first)..depth.end.min(first + S::NR);
                let block = Matrix::new(stored, cols.len(), S::NR)
                    .transposed()
                    .row_block(own.start - first..own.end - first);
                transpose_into_panels(s, block, own.start - depth.start, depth.len(), to);
            }
        }
        Rhs::Quantized(..) => unreachable!("quantized weights are multiplied as integers"),
    }
}

/// Copies a transposed matrix to the rows from `first` of panels of `[depth, NR]`.
fn transpose_into_panels<S: Simd>(s: S, from: Matrix<'_, S::T>, first: usize, depth: usize, to: &mut [S::T]) {
    for (cols, to) in pieces(0..from.cols(), S::NR).zip(to.chunks_mut(depth * S::NR)) {
        let mut panel = MatrixMut::new(to, depth, S::NR);
        copy(s, from.columns(cols.clone()), panel.block(first..first + from.rows(), 0..cols.len()));
    }
}

/// Writes the transpose of `from`, whose rows are a multiple of 8, to rows that are `stride` apart in `to`.
#[inline(never)]
pub fn transpose_words<S: Simd>(s: S, from: Matrix<'_, i32>, to: &mut [i32], stride: usize) {
    let (start, from_stride, _) = from.raw();
    assert!(from.is_row_major() && from.rows().is_multiple_of(8) && from.rows() <= stride);
    assert!(from.cols() * stride <= to.len());
    let whole = from.cols() / 8 * 8;
    s.run(
        #[inline(always)]
        || {
            for row in (0..from.rows()).step_by(8) {
                for col in (0..whole).step_by(8) {
                    // SAFETY: the 8 x 8 block is within both, as checked.
                    unsafe {
                        let to = to.as_mut_ptr().add(col * stride + row);
                        s.transpose_words(start.add(row * from_stride + col), from_stride, to, stride);
                    }
                }
            }
        },
    );
    for col in whole..from.cols() {
        for row in 0..from.rows() {
            to[col * stride + row] = from.row(row)[col];
        }
    }
}
