//! Dense arrays on a device.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use ndarray::{ArrayBase, ArrayD, Data, Dimension};

use crate::buffer::Buffer;
use crate::{DType, Device, Element, Shape, with_element};

/// A dense, row-major array on a device.
///
/// A clone shares the memory until either side is written to, so it is a cheap snapshot. A tensor
/// keeps the capacity that it was made with: an operation fits its output into it without allocating.
#[derive(Clone)]
pub struct Tensor {
    shape: Shape,
    dtype: DType,
    buffer: Arc<Buffer>,
    /// The least and the greatest of i32 values that the host sent to another device, until they change.
    bounds: Option<[i32; 2]>,
}

/// Making tensors.
impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Self> {
        let shape = shape.into();
        let buffer = Buffer::new(device, shape.elements().saturating_mul(dtype.bytes()))?;
        Ok(Self { shape, dtype, buffer: Arc::new(buffer), bounds: None })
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
            values.iter_mut().enumerate().for_each(|(i, slot)| *slot = T::from_f64(value(i)));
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
                target.iter_mut().zip(source).for_each(|(to, from)| *to = T::from_f64(from.into_f64()));
                Ok(())
            }))
        }))?;
        Ok(result)
    }

    pub(crate) fn over(buffer: Arc<Buffer>, dtype: DType, shape: Shape) -> Result<Self> {
        let mut tensor = Self { shape: [0].into(), dtype, buffer, bounds: None };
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

    /// The bytes that the tensor was made with.
    pub(crate) fn capacity(&self) -> usize {
        self.buffer.bytes
    }

    /// Whether no other tensor, and no workspace, has a share in its memory.
    pub(crate) fn owns_its_memory(&self) -> bool {
        !self.buffer.is_window() && self.buffer.holders() == 1
    }

    /// The same for all tensors that share memory.
    pub(crate) fn buffer_id(&self) -> usize {
        Arc::as_ptr(&self.buffer).addr()
    }

    /// Takes another shape within the tensor's capacity. No element moves.
    pub fn fit(&mut self, shape: impl Into<Shape>) -> Result<()> {
        let (shape, capacity) = (shape.into(), self.capacity() / self.dtype.bytes());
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

    fn expect<T: Element>(&self, elements: usize) -> Result<()> {
        ensure!(self.dtype == T::DTYPE, "expected a tensor of {}, got one of {}", T::DTYPE, self.dtype);
        ensure!(
            self.shape.elements() == elements,
            "{elements} values do not match a tensor of shape {}",
            self.shape
        );
        Ok(())
    }
}

/// Reading and writing from the host.
impl Tensor {
    /// The elements in place. It fails for another dtype, or for memory that is not the host's.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect::<T>(self.shape.elements())?;
        Ok(cast_slice(self.as_bytes()?))
    }

    /// Like [`as_slice`](Self::as_slice), to write to.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect::<T>(self.shape.elements())?;
        Ok(cast_slice_mut(self.as_mut_bytes()?))
    }

    #[doc(hidden)]
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.expect_host()?;
        // SAFETY: this is initialised host memory of at least that size. Writing takes `&mut` of the
        // only holder, and a workspace never lends overlapping windows at once.
        Ok(unsafe { std::slice::from_raw_parts(self.buffer.address(), self.bytes()) })
    }

    #[doc(hidden)]
    pub fn as_mut_bytes(&mut self) -> Result<&mut [u8]> {
        self.expect_host()?;
        self.make_exclusive()?;
        // SAFETY: as in `as_bytes`, and this is now the only holder.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.buffer.address(), self.bytes()) })
    }

    /// The first byte, in the device's address space, for another library to read.
    pub fn address(&self) -> u64 {
        self.buffer.address() as u64
    }

    /// Like [`address`](Self::address), to write to. It moves to memory of its own first, if a clone shares it.
    pub fn address_mut(&mut self) -> Result<u64> {
        self.bounds = None;
        self.make_exclusive().map(|()| self.address())
    }

    /// Lets a device refuse a bad index at once, without reading anything back.
    #[doc(hidden)]
    pub fn bounds(&self) -> Option<[i32; 2]> {
        self.bounds
    }

    fn expect_host(&self) -> Result<()> {
        let device = self.device();
        ensure!(device.backend().is_host(), "a tensor on {device} has no host slice; copy it with `to_vec`");
        Ok(())
    }

    fn make_exclusive(&mut self) -> Result<()> {
        if self.buffer.holders() > 1 {
            let mut own = Self { buffer: Arc::new(Buffer::new(self.device(), self.buffer.bytes)?), ..*self };
            self.device().backend().copy(self, &mut own)?;
            *self = own;
        }
        Ok(())
    }

    /// Replaces the elements with `values`.
    pub fn write<T: Element>(&mut self, values: &[T]) -> Result<()> {
        self.expect::<T>(values.len())?;
        self.device().clone().backend().upload(cast_slice(values), self)?;
        if T::DTYPE == DType::I32 && !self.device().backend().is_host() {
            let indices = cast_slice::<T, i32>(values).iter().copied();
            self.bounds = indices.clone().min().zip(indices.max()).map(Into::into);
        }
        Ok(())
    }

    /// Copies the elements into `values`, waiting for the device.
    pub fn read<T: Element>(&self, values: &mut [T]) -> Result<()> {
        self.expect::<T>(values.len())?;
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

/// Arithmetic in place, on the device, without allocating.
impl Tensor {
    /// Sets every element to zero.
    pub fn clear(&mut self) -> Result<()> {
        self.device().clone().backend().fill(self, 0)
    }

    /// Takes the shape and the values of `source`.
    pub fn copy_from(&mut self, source: &Tensor) -> Result<()> {
        self.fit(source.shape)?;
        self.expect_like(source)?;
        source.device().backend().copy(source, self)
    }

    /// A row in place, for a caller that has this tensor to itself.
    fn row(&self, row: usize) -> Result<Self> {
        let (width, bytes) = (self.shape.width(), self.shape.width() * self.dtype.bytes());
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
        self.device().backend().copy(self, &mut grown).map(|()| *self = grown)
    }

    /// `self *= factor`.
    pub fn scale(&mut self, factor: f64) -> Result<()> {
        if factor == 1.0 { Ok(()) } else { self.device().clone().backend().blend(self, factor, None) }
    }

    /// `self += factor * source`.
    pub fn add_scaled(&mut self, source: &Tensor, factor: f64) -> Result<()> {
        Gradient::Add(self).put_scaled(source, factor)
    }

    fn expect_like(&self, other: &Tensor) -> Result<()> {
        let alike = (self.shape, self.dtype) == (other.shape, other.dtype);
        ensure!(
            alike && self.device().shares_memory_with(other.device()),
            "{self:?} does not match {other:?}"
        );
        Ok(())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {} on {})", self.dtype, self.shape, self.device())
    }
}

/// Where a backward pass puts its input's gradient, and how.
#[derive(Debug)]
pub enum Gradient<'a> {
    /// Fit the tensor to the input's shape and replace its contents.
    Overwrite(&'a mut Tensor),
    /// Add to the tensor, which has the input's shape.
    Add(&'a mut Tensor),
}

impl<'a> Gradient<'a> {
    /// The tensor at `shape`, and whether to add to it.
    pub fn open(self, shape: Shape) -> Result<(&'a mut Tensor, bool)> {
        match self {
            Self::Overwrite(tensor) => tensor.fit(shape).map(|()| (tensor, false)),
            Self::Add(tensor) => tensor.expect_shape("an input gradient", shape).map(|()| (tensor, true)),
        }
    }

    /// The tensor at `shape`, ready to be added to: it is cleared if it was to be overwritten.
    pub fn accumulator(self, shape: Shape) -> Result<&'a mut Tensor> {
        let (tensor, add) = self.open(shape)?;
        if !add {
            tensor.clear()?;
        }
        Ok(tensor)
    }

    /// The same destination, for a call that must not consume this one.
    pub fn reborrow(&mut self) -> Gradient<'_> {
        match self {
            Self::Overwrite(tensor) => Gradient::Overwrite(tensor),
            Self::Add(tensor) => Gradient::Add(tensor),
        }
    }

    /// The tensor itself.
    pub fn into_tensor(self) -> &'a mut Tensor {
        let (Self::Overwrite(tensor) | Self::Add(tensor)) = self;
        tensor
    }

    /// Delivers `factor * source`.
    pub fn put_scaled(self, source: &Tensor, factor: f64) -> Result<()> {
        let (tensor, add) = self.open(source.shape)?;
        tensor.expect_like(source)?;
        source.device().backend().blend(tensor, if add { 1.0 } else { 0.0 }, Some((source, factor)))
    }
}
