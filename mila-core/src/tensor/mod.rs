//! Dense arrays on a device.

mod gradient;
mod host;
mod in_place;

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, ensure};
pub use gradient::Gradient;
use ndarray::{ArrayBase, Data, Dimension};

use crate::buffer::{Buffer, Hold, Stamp};
use crate::workspace::Loan;
use crate::{DType, Device, Element, Shape, with_element};

/// A dense, row-major array on a device.
///
/// A clone shares the memory until either side is written to, so it is a cheap snapshot. A tensor
/// keeps the capacity that it was made with: an operation fits its output into it without allocating.
///
/// It has only the arithmetic that layers need in place. For more, make it a [`LazyTensor`](crate::lazy::LazyTensor).
///
/// ```
/// use mila::{DType, Tensor};
///
/// let device = mila::default_device()?;
/// let mut x = Tensor::from_slice(&[1f32, 2.0, 3.0, 4.0], [2, 2], &device)?;
/// let before = x.clone();
/// x.scale(10.0)?;
/// assert_eq!(x.to_vec::<f32>()?, [10.0, 20.0, 30.0, 40.0]);
/// assert_eq!(before.to(&device, DType::BF16)?.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
///
/// x.fit([1, 2])?; // within the capacity, so nothing moves
/// assert_eq!(x.to_vec::<f32>()?, [10.0, 20.0]);
/// assert!(x.fit([3, 2]).is_err());
/// # Ok::<(), mila::Error>(())
/// ```
pub struct Tensor {
    shape: Shape,
    dtype: DType,
    buffer: Hold,
    /// The least and the greatest of i32 values that the host sent to another device, until they change.
    bounds: Option<[i32; 2]>,
    /// The workspace buffer that gets this tensor's value when it is dropped. A clone has none.
    loan: Option<Loan>,
}

impl Clone for Tensor {
    fn clone(&self) -> Self {
        Self { buffer: self.buffer.clone(), loan: None, ..*self }
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        self.set_loan(None);
    }
}

/// Making tensors.
impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Self> {
        let shape = shape.into();
        let buffer = Buffer::new(device, shape.elements().saturating_mul(dtype.bytes()))?;
        Ok(Self { shape, dtype, buffer: Hold::new(Arc::new(buffer)), bounds: None, loan: None })
    }

    /// A tensor with a copy of `values`, which are in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: impl Into<Shape>, device: &Device) -> Result<Self> {
        let mut tensor = Self::zeros(shape, T::DTYPE, device)?;
        tensor.write(values)?;
        Ok(tensor)
    }

    /// A tensor whose element at row-major index `i` is `value(i)`, rounded to `dtype`.
    pub fn from_fn(
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
        mut value: impl FnMut(usize) -> f64,
    ) -> Result<Self> {
        let mut tensor = Self::zeros(shape, dtype, device)?;
        with_element!(dtype, T => tensor.write_with(|values: &mut [T]| {
            for (i, element) in values.iter_mut().enumerate() {
                *element = T::from_f64(value(i));
            }
            Ok(())
        }))?;
        Ok(tensor)
    }

    /// A tensor with a copy of an `ndarray` array of any layout.
    pub fn from_array<T: Element>(
        array: &ArrayBase<impl Data<Elem = T>, impl Dimension>,
        device: &Device,
    ) -> Result<Self> {
        let values: Vec<T> = array.iter().copied().collect();
        Self::from_slice(&values, Shape::try_from(array.shape())?, device)
    }

    /// The same values on `device` as `dtype`. It is a clone if nothing has to change.
    pub fn to(&self, device: &Device, dtype: DType) -> Result<Self> {
        if dtype == self.dtype && device == self.device() {
            return Ok(self.clone());
        }
        let mut result = Self::zeros(self.shape, dtype, device)?;
        with_element!(self.dtype, S => self.read_with(|source: &[S]| {
            if dtype == self.dtype {
                return result.write(source);
            }
            with_element!(dtype, T => result.write_with(|target: &mut [T]| {
                for (to, from) in target.iter_mut().zip(source) {
                    *to = T::from_f64(from.into_f64());
                }
                Ok(())
            }))
        }))?;
        Ok(result)
    }

    pub(crate) fn over(buffer: Arc<Buffer>, dtype: DType, shape: Shape) -> Result<Self> {
        let mut tensor =
            Self { shape: [0].into(), dtype, buffer: Hold::new(buffer), bounds: None, loan: None };
        tensor.fit(shape)?;
        Ok(tensor)
    }
}

/// Shape and type.
impl Tensor {
    /// The dimensions.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> &Device {
        &self.buffer.device
    }

    /// The bytes that the elements take.
    pub fn bytes(&self) -> usize {
        self.shape.elements() * self.dtype.bytes()
    }

    /// Takes another shape within the tensor's capacity. No element moves.
    pub fn fit(&mut self, shape: impl Into<Shape>) -> Result<()> {
        let shape = shape.into();
        let capacity = self.capacity() / self.dtype.bytes();
        ensure!(
            shape.elements() <= capacity,
            "{shape} does not fit in a tensor made for {capacity} elements; make it, or build, for the largest shape"
        );
        self.bounds = self.bounds.filter(|_| shape.elements() == self.shape.elements());
        self.shape = shape;
        Ok(())
    }

    /// Fails, calling this tensor `role`, unless it has `shape`.
    pub fn expect_shape(&self, role: &str, shape: impl Into<Shape>) -> Result<()> {
        let shape = shape.into();
        ensure!(self.shape == shape, "expected {role} of shape {shape}, got {}", self.shape);
        Ok(())
    }
}

/// Its memory.
impl Tensor {
    /// The first byte, in the device's address space, for another library to read: on a GPU, a `CUdeviceptr`.
    ///
    /// It holds until the tensor is written to or dropped. On a GPU, put the work on
    /// [`Context::stream`](crate::custom::Context::stream).
    pub fn address(&self) -> u64 {
        self.buffer.address() as u64
    }

    /// Like [`address`](Self::address), to write to. It moves to memory of its own first, if a clone shares it.
    /// Elements that were never written start as zeros.
    pub fn address_mut(&mut self) -> Result<u64> {
        self.make_exclusive()?;
        let written = self.buffer.written();
        if let Some(rest) = self.bytes().checked_sub(written).filter(|&rest| rest > 0) {
            let window = Arc::new(self.buffer.window(written, rest));
            Self::over(window, self.dtype, [rest / self.dtype.bytes()].into())?.clear()?;
        }
        self.output_address()
    }

    /// Like `address_mut`, for a kernel that writes every element: unwritten ones are not cleared first.
    #[doc(hidden)]
    pub fn output_address(&mut self) -> Result<u64> {
        self.bounds = None;
        self.make_exclusive()?;
        self.buffer.mark_written(self.bytes());
        Ok(self.address())
    }

    /// The least and greatest i32 that the host wrote, so that a GPU can refuse a bad index without reading it back.
    #[doc(hidden)]
    pub fn bounds(&self) -> Option<[i32; 2]> {
        self.bounds
    }

    /// Names its present contents.
    #[doc(hidden)]
    pub fn stamp(&self) -> Stamp {
        self.buffer.stamp()
    }

    /// The bytes that the tensor was made with.
    pub(crate) fn capacity(&self) -> usize {
        self.buffer.bytes
    }

    /// Whether no other tensor, and no workspace, has a share in its memory.
    pub(crate) fn owns_its_memory(&self) -> bool {
        !self.buffer.is_window && self.buffer.holders() == 1
    }

    /// An id that all tensors which share a buffer have in common.
    pub(crate) fn buffer_id(&self) -> usize {
        std::ptr::from_ref::<Buffer>(&self.buffer).addr()
    }

    pub(crate) fn is_only_holder_of(&self, buffer: &Buffer) -> bool {
        std::ptr::eq(&*self.buffer, buffer) && buffer.holders() == 1
    }

    /// Fails for a tensor of the workspace that has not been written since it was lent.
    #[doc(hidden)]
    #[inline]
    pub fn expect_written(&self) -> Result<()> {
        ensure!(
            self.bytes() <= self.buffer.written(),
            "{self:?} is read before it was written; write all of a layer's output, of its input's gradient and of a \
             `Slot`'s tensor. Fill a `Slot`'s tensor with `copy_from`, and wrap a child that assigns to it in `Named`"
        );
        Ok(())
    }

    /// Unties the tensor from its workspace buffer. Call it before handing the tensor to code that may replace it.
    #[doc(hidden)]
    #[inline]
    pub fn take_loan(&mut self) -> Option<Loan> {
        self.loan.take()
    }

    /// Ties the tensor to a workspace buffer, which keeps its value when it is dropped. Any earlier loan ends now.
    #[doc(hidden)]
    #[inline]
    pub fn set_loan(&mut self, loan: Option<Loan>) {
        if let Some(earlier) = std::mem::replace(&mut self.loan, loan) {
            earlier.end(self);
        }
    }

    /// Comes before every write. It moves to a copy of its own if a clone shares its memory.
    fn make_exclusive(&mut self) -> Result<()> {
        if self.buffer.holders() > 1 {
            let buffer = Arc::new(Buffer::new(self.device(), self.capacity())?);
            let mut copy = Self::over(buffer, self.dtype, self.shape)?;
            let mut written = self.clone();
            written.fit([self.bytes().min(self.buffer.written()) / self.dtype.bytes()])?;
            self.device().backend().copy(&written, &mut copy)?;
            std::mem::swap(&mut self.buffer, &mut copy.buffer);
        }
        self.buffer.count_write();
        Ok(())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {} on {})", self.dtype, self.shape, self.device())
    }
}
