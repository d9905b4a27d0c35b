//! The operands of a product, as its tiles read them.

use mila_core::Element;

use super::TILE_ROWS;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

/// A left-hand side as the tile reads it.
#[derive(Clone, Copy)]
pub struct Tiles<'a, T> {
    /// The first tile; or, of a matrix that is read in place, all of them.
    pub(super) first: Matrix<'a, T>,
    /// From one tile to the next.
    pub(super) stride: usize,
    pub(super) rows: usize,
}

impl<'a, T: Element> Tiles<'a, T> {
    /// Whole tiles of `[depth, TILE_ROWS]`, one after another.
    pub fn packed(values: &'a [T], rows: usize, depth: usize) -> Self {
        assert!(rows.next_multiple_of(TILE_ROWS) * depth <= values.len());
        Self { first: Matrix::new(values, depth, TILE_ROWS).transposed(), stride: depth * TILE_ROWS, rows }
    }
}

impl<'a, T: Element> From<Matrix<'a, T>> for Tiles<'a, T> {
    #[inline(always)]
    fn from(matrix: Matrix<'a, T>) -> Self {
        Self { first: matrix, stride: TILE_ROWS * matrix.raw().1, rows: matrix.rows() }
    }
}

/// A right-hand side as the tile reads it: panels of `S::PANEL` columns, whose rows are contiguous.
#[derive(Clone, Copy)]
pub struct Panels<'a, W> {
    /// The first panel.
    pub(super) first: Matrix<'a, W>,
    /// From one panel to the next.
    pub(super) stride: usize,
    /// From the first panel to that of the first column.
    pub(super) skipped: usize,
    pub(super) cols: usize,
}

impl<'a, W: Element> Panels<'a, W> {
    /// A row-major matrix, read where it is.
    #[inline(always)]
    pub fn in_place<S: Simd>(matrix: Matrix<'a, W>) -> Self {
        assert!(matrix.is_row_major());
        Self { first: matrix, stride: S::PANEL, skipped: 0, cols: matrix.cols() }
    }

    /// Panels of `depth` rows that start `stride` apart in `values`.
    #[inline(always)]
    pub fn packed<S: Simd>(values: &'a [W], depth: usize, cols: usize, stride: usize) -> Self {
        assert!(cols.saturating_sub(1) / S::PANEL * stride + depth * S::PANEL <= values.len());
        Self { first: Matrix::new(values, depth, S::PANEL), stride, skipped: 0, cols }
    }

    /// Some columns, from the start of a panel.
    #[inline(always)]
    pub fn columns<S: Simd>(self, cols: std::ops::Range<usize>) -> Self {
        assert!(cols.start.is_multiple_of(S::PANEL) && cols.end <= self.cols);
        Self { skipped: self.skipped + cols.start / S::PANEL * self.stride, cols: cols.len(), ..self }
    }
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub enum Addend<'a, T> {
    Zero,
    /// What the output holds.
    Output,
    /// A row-major matrix of the output's shape: a residual, or a repeated bias.
    Matrix(Matrix<'a, T>),
}

impl<T: Element> Addend<'_, T> {
    pub fn output_if(add: bool) -> Self {
        if add { Self::Output } else { Self::Zero }
    }

    /// Its first element, if it has any, and its row stride, for the output `c`.
    #[inline(always)]
    pub fn raw(self, c: &mut MatrixMut<'_, T>) -> (Option<*const T>, usize) {
        match self {
            Self::Zero => (None, 0),
            Self::Output => (Some(c.raw().0.cast_const()), c.raw().1),
            Self::Matrix(matrix) => {
                assert!(matrix.rows() == c.rows() && matrix.cols() == c.cols() && matrix.is_row_major());
                (Some(matrix.raw().0), matrix.raw().1)
            }
        }
    }

    #[inline(always)]
    pub fn block(self, rows: std::ops::Range<usize>, cols: std::ops::Range<usize>) -> Self {
        match self {
            Self::Matrix(matrix) => Self::Matrix(matrix.block(rows, cols)),
            other => other,
        }
    }
}
