//! Reading and writing a tensor from the host.

use anyhow::{Result, ensure};
use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use ndarray::ArrayD;

use super::Tensor;
use crate::{DType, Element, with_element};

/// Reading and writing from the host.
impl Tensor {
    /// The elements in place. It fails for another dtype, or for memory that is not the host's.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect::<T>(self.shape.elements())?;
        Ok(cast_slice(self.as_bytes()?))
    }

    /// Like [`as_slice`](Self::as_slice), to write to. Elements that were never written start as zeros.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        let written = self.buffer.written() / size_of::<T>();
        let values = self.as_output_slice()?;
        if let Some(unwritten) = values.get_mut(written..) {
            unwritten.fill(T::zeroed());
        }
        Ok(values)
    }

    /// Like `as_mut_slice`, for a kernel that writes every element: unwritten ones are not cleared first.
    #[doc(hidden)]
    pub fn as_output_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect::<T>(self.shape.elements())?;
        Ok(cast_slice_mut(self.as_output_bytes()?))
    }

    #[doc(hidden)]
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.expect_host()?;
        self.expect_written()?;
        // SAFETY: this is initialised host memory of at least that size. Writing takes `&mut` of the
        // only holder, and a workspace lends no window while a tensor holds one that overlaps it.
        Ok(unsafe { std::slice::from_raw_parts(self.buffer.address(), self.bytes()) })
    }

    /// Like [`as_output_slice`](Self::as_output_slice), of any dtype.
    #[doc(hidden)]
    pub fn as_output_bytes(&mut self) -> Result<&mut [u8]> {
        self.expect_host()?;
        self.make_exclusive()?;
        self.buffer.mark_written(self.bytes());
        // SAFETY: as in `as_bytes`, and this is now the only holder.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.buffer.address(), self.bytes()) })
    }

    fn expect<T: Element>(&self, elements: usize) -> Result<()> {
        ensure!(self.dtype == T::DTYPE, "expected a tensor of {}, got one of {}", T::DTYPE, self.dtype);
        ensure!(
            self.shape.elements() == elements,
            "{elements} values do not match a tensor of shape {}",
            self.shape
        );
        Ok(())
    }

    fn expect_host(&self) -> Result<()> {
        let device = self.device();
        ensure!(device.backend().is_host(), "a tensor on {device} has no host slice; copy it with `to_vec`");
        Ok(())
    }

    /// Replaces the elements with `values`, which are as many and of the same type.
    pub fn write<T: Element>(&mut self, values: &[T]) -> Result<()> {
        self.expect::<T>(values.len())?;
        self.device().clone().backend().upload(cast_slice(values), self)?;
        if T::DTYPE == DType::I32 && !self.device().backend().is_host() {
            let indices = cast_slice::<T, i32>(values).iter().copied();
            self.bounds = indices.clone().min().zip(indices.max()).map(Into::into);
        }
        Ok(())
    }

    /// Copies the elements into `values`, which are as many and of the same type, waiting for the device.
    pub fn read<T: Element>(&self, values: &mut [T]) -> Result<()> {
        self.expect::<T>(values.len())?;
        self.expect_written()?;
        self.device().backend().download(self, cast_slice_mut(values))
    }

    /// Lets `fill` write every element: in place on the host, through a copy elsewhere.
    #[doc(hidden)]
    pub fn write_with<T: Element>(&mut self, fill: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
        if self.device().backend().is_host() {
            return fill(self.as_mut_slice()?);
        }
        let mut values = vec![T::zeroed(); self.shape.elements()];
        fill(&mut values)?;
        self.write(&values)
    }

    /// Shows the elements to `look`: in place on the host, through a copy elsewhere.
    #[doc(hidden)]
    pub fn read_with<T: Element, R>(&self, look: impl FnOnce(&[T]) -> Result<R>) -> Result<R> {
        if self.device().backend().is_host() {
            return look(self.as_slice()?);
        }
        let mut values = vec![Zeroable::zeroed(); self.shape.elements()];
        self.read(&mut values)?;
        look(&values)
    }

    /// The elements, converted to `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        with_element!(self.dtype, S => self.read_with(|values: &[S]| {
            Ok(values.iter().map(|value| T::from_f64(value.into_f64())).collect())
        }))
    }

    /// The elements as an `ndarray` array, converted to `T`.
    pub fn to_array<T: Element>(&self) -> Result<ArrayD<T>> {
        Ok(ArrayD::from_shape_vec(&*self.shape, self.to_vec()?)?)
    }
}
