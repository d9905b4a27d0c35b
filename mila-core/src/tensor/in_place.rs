//! Changing a tensor where it is, on its device.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{Gradient, Tensor};

/// Arithmetic in place, on the device, without allocating.
impl Tensor {
    /// Sets every element to zero.
    pub fn clear(&mut self) -> Result<()> {
        self.device().clone().backend().fill(self, 0)
    }

    /// Takes the shape and the values of `source`, which has the same dtype and device.
    pub fn copy_from(&mut self, source: &Tensor) -> Result<()> {
        // A refusal leaves the shape as it was.
        if self.dtype == source.dtype && self.device().shares_memory_with(source.device()) {
            self.fit(source.shape)?;
        }
        self.expect_like(source)?;
        source.expect_written()?;
        source.device().backend().copy(source, self)
    }

    /// A view of one row, which shares this tensor's memory. The caller must be this tensor's only holder.
    fn row(&self, row: usize) -> Result<Self> {
        ensure!(
            row < self.shape.rows(),
            "{self:?} has no row {row}; a state must keep a row for each sequence"
        );
        self.expect_written()?;
        let width = self.shape.width();
        let bytes = self.shape.width() * self.dtype.bytes();
        Self::over(Arc::new(self.buffer.window(row * bytes, bytes)), self.dtype, [width].into())
    }

    /// Copies one row over another.
    pub(crate) fn copy_row(&mut self, from: usize, to: usize) -> Result<()> {
        assert_ne!(from, to);
        self.make_exclusive()?;
        self.device().backend().copy(&self.row(from)?, &mut self.row(to)?)
    }

    pub(crate) fn clear_row(&mut self, row: usize) -> Result<()> {
        self.make_exclusive()?;
        self.row(row)?.clear()
    }

    /// Moves a matrix to new memory, with rows of zeros after its own. This one allocates.
    pub(crate) fn grow_rows(&mut self, rows: usize) -> Result<()> {
        let mut grown = Self::zeros([rows, self.shape.width()], self.dtype, self.device())?;
        self.device().backend().copy(self, &mut grown)?;
        *self = grown;
        Ok(())
    }

    /// `self *= factor`, in a type that the device computes in: on the CPU, f32 or f64.
    pub fn scale(&mut self, factor: f64) -> Result<()> {
        if factor == 1.0 {
            return Ok(());
        }
        self.expect_written()?;
        self.device().clone().backend().blend(self, factor, None)
    }

    /// `self += factor * source`, for a source of the same shape and dtype. The dtypes are those of `scale`.
    pub fn add_scaled(&mut self, source: &Tensor, factor: f64) -> Result<()> {
        Gradient::Add(self).put_scaled(source, factor)
    }

    pub(super) fn expect_like(&self, other: &Tensor) -> Result<()> {
        let alike = (self.shape, self.dtype) == (other.shape, other.dtype);
        ensure!(
            alike && self.device().shares_memory_with(other.device()),
            "{self:?} does not match {other:?}"
        );
        Ok(())
    }
}
