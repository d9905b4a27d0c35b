//! Strided views of matrices. Making or narrowing one checks its bounds, so kernels need not.

use std::marker::PhantomData;
use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::{Element, Tensor};

/// A view to read from, with its elements at `row * row_stride + col * col_stride`.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    start: *const T,
    rows: usize,
    cols: usize,
    row_stride: usize,
    col_stride: usize,
    borrow: PhantomData<&'a [T]>,
}

// SAFETY: it stands for a shared borrow of its elements.
unsafe impl<T: Sync> Send for Matrix<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Matrix<'_, T> {}

fn expect_elements(tensor: &Tensor, rows: usize, cols: usize) -> Result<()> {
    ensure!(tensor.shape().elements() == rows * cols, "expected {rows} x {cols} elements, got {tensor:?}");
    Ok(())
}

impl<'a, T: Element> Matrix<'a, T> {
    /// The first `rows * cols` values, row-major.
    #[inline(always)]
    pub fn new(values: &'a [T], rows: usize, cols: usize) -> Self {
        assert!(rows * cols <= values.len());
        Self { start: values.as_ptr(), rows, cols, row_stride: cols, col_stride: 1, borrow: PhantomData }
    }

    /// Rows that start `stride` values apart.
    pub fn strided(values: &'a [T], rows: usize, cols: usize, stride: usize) -> Self {
        assert!(rows == 0 || (rows - 1) * stride + cols <= values.len());
        Self { start: values.as_ptr(), rows, cols, row_stride: stride, col_stride: 1, borrow: PhantomData }
    }

    /// The same row, `rows` times.
    pub fn repeat(row: &'a [T], rows: usize) -> Self {
        Self { rows, row_stride: 0, ..Self::new(row, 1, row.len()) }
    }

    /// A tensor as rows of its last dimension.
    pub fn of(tensor: &'a Tensor) -> Result<Self> {
        Self::sized(tensor, tensor.shape().rows(), tensor.shape().width())
    }

    /// A tensor that must have exactly this many elements.
    pub fn sized(tensor: &'a Tensor, rows: usize, cols: usize) -> Result<Self> {
        expect_elements(tensor, rows, cols)?;
        Ok(Self::new(tensor.as_slice()?, rows, cols))
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The first element, the row stride and the column stride.
    #[inline(always)]
    pub fn raw(&self) -> (*const T, usize, usize) {
        (self.start, self.row_stride, self.col_stride)
    }

    /// Whether each row is contiguous.
    #[inline(always)]
    pub fn is_row_major(&self) -> bool {
        self.col_stride == 1
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
            ..self
        }
    }

    #[inline(always)]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(
            rows.start <= rows.end
                && rows.end <= self.rows
                && cols.start <= cols.end
                && cols.end <= self.cols
        );
        let start = self.start.wrapping_add(rows.start * self.row_stride + cols.start * self.col_stride);
        Self { start, rows: rows.len(), cols: cols.len(), ..self }
    }

    #[inline(always)]
    pub fn row_block(self, rows: Range<usize>) -> Self {
        self.block(rows, 0..self.cols)
    }

    #[inline(always)]
    pub fn columns(self, cols: Range<usize>) -> Self {
        self.block(0..self.rows, cols)
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        assert!(row < self.rows && self.is_row_major());
        // SAFETY: a contiguous row within the borrowed elements.
        unsafe { std::slice::from_raw_parts(self.start.add(row * self.row_stride), self.cols) }
    }
}

/// A row-major view to write to.
pub struct MatrixMut<'a, T> {
    view: Matrix<'a, T>,
    borrow: PhantomData<&'a mut [T]>,
}

impl<'a, T: Element> MatrixMut<'a, T> {
    /// The first `rows * cols` values, row-major.
    #[inline(always)]
    pub fn new(values: &'a mut [T], rows: usize, cols: usize) -> Self {
        assert!(rows * cols <= values.len());
        let start = values.as_mut_ptr().cast_const();
        Self::over(Matrix { start, rows, cols, row_stride: cols, col_stride: 1, borrow: PhantomData })
    }

    #[inline(always)]
    fn over(view: Matrix<'a, T>) -> Self {
        Self { view, borrow: PhantomData }
    }

    /// A tensor as rows of its last dimension.
    pub fn of(tensor: &'a mut Tensor) -> Result<Self> {
        let shape = tensor.shape();
        Self::sized(tensor, shape.rows(), shape.width())
    }

    /// A tensor that must have exactly this many elements.
    pub fn sized(tensor: &'a mut Tensor, rows: usize, cols: usize) -> Result<Self> {
        expect_elements(tensor, rows, cols)?;
        Ok(Self::new(tensor.as_output_slice()?, rows, cols))
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.view.rows
    }

    #[inline(always)]
    pub fn cols(&self) -> usize {
        self.view.cols
    }

    #[inline(always)]
    pub fn view(&self) -> Matrix<'_, T> {
        self.view
    }

    /// The first element and the row stride.
    #[inline(always)]
    pub fn raw(&mut self) -> (*mut T, usize) {
        (self.view.start.cast_mut(), self.view.row_stride)
    }

    #[inline(always)]
    pub fn block(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatrixMut<'_, T> {
        MatrixMut::over(self.view.block(rows, cols))
    }

    #[inline(always)]
    pub fn row_block(&mut self, rows: Range<usize>) -> MatrixMut<'_, T> {
        MatrixMut::over(self.view.row_block(rows))
    }

    #[inline(always)]
    pub fn reborrow(&mut self) -> MatrixMut<'_, T> {
        MatrixMut::over(self.view)
    }

    /// The columns before `at`, and the rest.
    pub fn split_columns(self, at: usize) -> (Self, Self) {
        (Self::over(self.view.columns(0..at)), Self::over(self.view.columns(at..self.view.cols)))
    }

    /// A block for one task of many that share this view.
    ///
    /// # Safety
    /// Nothing else may use those elements while the block lives.
    #[inline(always)]
    pub unsafe fn claim(&self, rows: Range<usize>, cols: Range<usize>) -> MatrixMut<'_, T> {
        MatrixMut::over(self.view.block(rows, cols))
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        self.reborrow().into_row(row)
    }

    #[inline(always)]
    pub fn into_row(mut self, row: usize) -> &'a mut [T] {
        assert!(row < self.rows());
        let (start, stride) = self.raw();
        // SAFETY: a row within the exclusively borrowed elements.
        unsafe { std::slice::from_raw_parts_mut(start.add(row * stride), self.cols()) }
    }

    #[inline(always)]
    pub fn copy_row(&mut self, from: usize, to: usize) {
        let from = self.view.row(from).as_ptr();
        let to = self.row(to);
        // SAFETY: both are rows of this view, which is borrowed exclusively.
        unsafe { to.as_mut_ptr().copy_from(from, to.len()) };
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        for row in 0..self.rows() {
            self.row(row).fill(T::zeroed());
        }
    }
}

/// `range` in pieces of `size`; the last may be shorter.
#[inline(always)]
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// The `index`th piece of `0..len` in pieces of `size`, which is empty past the end.
#[inline(always)]
pub fn piece(index: usize, size: usize, len: usize) -> Range<usize> {
    len.min(index * size)..len.min((index + 1) * size)
}
