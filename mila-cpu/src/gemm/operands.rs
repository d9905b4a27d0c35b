//! The operands of a GEMM, as the microkernel reads them.

use mila_core::Element;

use super::MR;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

/// A block of A, as panels of `MR` rows. It is either packed or read in place.
#[derive(Clone, Copy)]
pub struct APanels<'a, T> {
    /// The first panel; or, of a matrix that is read in place, all of them.
    pub(super) first: Matrix<'a, T>,
    /// The elements from one panel to the next.
    pub(super) stride: usize,
    pub(super) rows: usize,
}

impl<'a, T: Element> APanels<'a, T> {
    /// Whole panels of `[depth, MR]`, one after another.
    pub fn packed(values: &'a [T], rows: usize, depth: usize) -> Self {
        assert!(rows.next_multiple_of(MR) * depth <= values.len());
        Self { first: Matrix::new(values, depth, MR).transposed(), stride: depth * MR, rows }
    }
}

impl<'a, T: Element> From<Matrix<'a, T>> for APanels<'a, T> {
    #[inline(always)]
    fn from(matrix: Matrix<'a, T>) -> Self {
        Self { first: matrix, stride: MR * matrix.raw().1, rows: matrix.rows() }
    }
}

/// A block of B, as panels of NR columns. Each row of a panel is contiguous.
#[derive(Clone, Copy)]
pub struct BPanels<'a, W> {
    /// The first panel.
    pub(super) first: Matrix<'a, W>,
    /// The elements from one panel to the next.
    pub(super) stride: usize,
    pub(super) cols: usize,
}

impl<'a, W: Element> BPanels<'a, W> {
    /// A row-major matrix, read where it is.
    #[inline(always)]
    pub fn in_place<S: Simd>(matrix: Matrix<'a, W>) -> Self {
        assert!(matrix.is_row_major());
        Self { first: matrix, stride: S::NR, cols: matrix.cols() }
    }

    /// Whole panels of `[depth, NR]`, one after another.
    #[inline(always)]
    pub fn packed<S: Simd>(values: &'a [W], depth: usize, cols: usize) -> Self {
        assert!(cols.next_multiple_of(S::NR) * depth <= values.len());
        Self { first: Matrix::new(values, depth, S::NR), stride: depth * S::NR, cols }
    }
}

/// What `A * B` is added to.
#[derive(Clone, Copy)]
pub enum Addend<'a, T> {
    Zero,
    /// The output's own values, which is BLAS's `beta = 1`.
    Output,
    /// A row-major matrix of the output's shape: a residual, or a repeated bias.
    Matrix(Matrix<'a, T>),
}

impl<T: Element> Addend<'_, T> {
    pub fn output_if(add: bool) -> Self {
        if add { Self::Output } else { Self::Zero }
    }

    /// The addend's first element, unless it is `Zero`, and its row stride. `c` is the output.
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
