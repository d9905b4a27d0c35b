//! Tensors whose values are computed when they are asked for.
//!
//! Building makes a graph of nodes. Realizing cuts it into kernels (`schedule`), turns each group of
//! elementwise steps into one program (`program`), and runs them in a planned workspace (`realize`).

mod apply;
mod elementwise;
mod layout;
mod node;
mod program;
mod realize;
mod reduce;
mod schedule;
mod select;

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, ensure};
pub use elementwise::Term;
use ndarray::{ArrayBase, ArrayD, Data, Dimension};
pub use node::live_buffers;
use node::{Kind, Node};
pub use realize::{Counters, counters, realize_many};

use crate::{DType, Device, Element, Shape, Tensor};

/// A tensor that is computed when its value is asked for. Shapes are checked at once. There is no autograd.
///
/// A clone is another handle to the same value, and dropping the last handle frees it. An axis may be negative,
/// to count from the end.
///
/// A step that can fail gives a `Result`, the operators `+ - * / %` too. [`Term`] says how types are promoted.
///
/// ```
/// use mila::lazy::LazyTensor;
///
/// let x = LazyTensor::from_slice(&[1f32, 2.0, 6.0, 4.0, 4.0, 1.0], [2, 3], &mila::default_device()?)?;
/// let centred = (&x - x.mean(-1)?.unsqueeze(-1)?)?;
/// let (size, top) = ((&centred * &centred)?.sum(-1)?, centred.argmax(-1)?);
/// assert!(size.buffer().is_none()); // nothing has run
///
/// mila::lazy::realize_many([&size, &top])?; // `centred` is computed once
/// assert_eq!(size.to_vec::<f32>()?, [14.0, 6.0]);
/// assert_eq!(top.to_vec::<i32>()?, [2, 0]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct LazyTensor(Arc<Node>);

/// It shares the tensor's memory, and never changes the tensor.
impl From<Tensor> for LazyTensor {
    fn from(tensor: Tensor) -> Self {
        Self(Node::ready(tensor))
    }
}

/// Making one on a chosen device.
impl LazyTensor {
    /// A copy of `values`, which are in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: impl Into<Shape>, device: &Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), shape, T::DTYPE, device)
    }

    /// A copy of little-endian elements, which need not be aligned.
    pub fn from_bytes(bytes: &[u8], shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Self> {
        let shape = shape.into();
        let given = bytes.len();
        ensure!(
            shape.elements().checked_mul(dtype.bytes()) == Some(given),
            "{shape} has {} elements of {dtype}, but {} ({given} bytes) were given",
            shape.elements(),
            given as f64 / dtype.bytes() as f64
        );
        let mut tensor = Tensor::zeros(shape, dtype, device)?;
        device.backend().upload(bytes, &mut tensor)?;
        Ok(tensor.into())
    }

    /// A copy of an `ndarray` array of any layout.
    pub fn from_array<T: Element>(
        array: &ArrayBase<impl Data<Elem = T>, impl Dimension>,
        device: &Device,
    ) -> Result<Self> {
        Tensor::from_array(array, device).map(Self::from)
    }

    /// A node on this one's device.
    fn derive(&self, kind: Kind, shape: Shape, dtype: DType, inputs: &[&Self]) -> Self {
        let inputs = inputs.iter().map(|input| input.0.clone()).collect();
        Self(Node::pending(kind, shape, dtype, self.device(), inputs))
    }

    fn expect_beside(&self, other: &Self) -> Result<()> {
        let together = self.device().shares_memory_with(other.device());
        ensure!(
            together,
            "{self:?} and {other:?} are on different devices; realize one and move it with `to`"
        );
        Ok(())
    }
}

/// What is known without computing.
impl LazyTensor {
    /// The dimensions.
    pub fn shape(&self) -> Shape {
        self.0.shape
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// Where it is computed and held.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its memory, if it has been computed.
    pub fn buffer(&self) -> Option<Tensor> {
        self.0.value()
    }

    /// The index of `axis` in the shape. A negative one counts from the end.
    fn axis(&self, axis: isize) -> Result<usize> {
        let rank = self.shape().len();
        let place = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
        place
            .filter(|&place| place < rank)
            .ok_or_else(|| anyhow::anyhow!("{} has no axis {axis}", self.shape()))
    }
}

/// Asking for the value.
impl LazyTensor {
    /// Computes the value, unless that has been done, and keeps it.
    pub fn realize(&self) -> Result<Tensor> {
        realize_many([self])?;
        self.0.computed()
    }

    /// The elements, converted to `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.realize()?.to_vec()
    }

    /// The elements as an `ndarray` array, converted to `T`.
    pub fn to_array<T: Element>(&self) -> Result<ArrayD<T>> {
        self.realize()?.to_array()
    }

    /// The elements as they are held: little-endian, in row-major order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let tensor = self.realize()?;
        tensor.expect_written()?;
        let mut bytes = vec![0; tensor.bytes()];
        self.device().backend().download(&tensor, &mut bytes)?;
        Ok(bytes)
    }

    /// The only element, converted to `T`.
    pub fn item<T: Element>(&self) -> Result<T> {
        ensure!(self.shape().elements() == 1, "`item` needs one element, and {self:?} has more or none");
        Ok(self.to_vec()?[0])
    }
}

impl fmt::Debug for LazyTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LazyTensor({} {} on {})", self.dtype(), self.shape(), self.device())
    }
}
