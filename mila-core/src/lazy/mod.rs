//! Tensors whose values are computed when they are asked for.
//!
//! Building makes a graph of nodes, and `gradients` extends it by the table in `rules`. Realizing cuts a graph into
//! kernels (`schedule`, `kernel`), turns each group of elementwise steps into one map (`fusion`), and runs them in a
//! planned workspace (`realize`). A traced layer records its graph instead (`tape`), and keeps the kernels (`program`).

mod apply;
mod elementwise;
mod functions;
mod fusion;
mod gradients;
mod kernel;
mod layout;
mod matmul;
mod node;
mod program;
mod realize;
mod reduce;
mod rules;
mod schedule;
mod select;
mod tape;
mod tokens;
mod windows;

/// What traced layers are built on.
#[doc(hidden)]
pub mod tracing {
    pub use super::program::{Direction, Host, Program};
    pub use super::tape::{Call, Sink, Tape, backpropagate, emit, is_recording, suspended};
    pub use super::tokens::Outline;
}

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, ensure};
pub use elementwise::Term;
use ndarray::{ArrayBase, ArrayD, Data, Dimension};
pub use node::live_buffers;
use node::{Blueprint, Kind, Node, Tracking};
pub use realize::{Counters, counters, realize_many};
pub use windows::Window;

use crate::ops::{Action, ArraySpec};
use crate::{DType, Device, Element, Shape, Tensor, with_element};

/// A tensor that is computed when its value is asked for. Shapes are checked at once.
///
/// A clone is another handle to the same value, and dropping the last handle frees it. An axis may be negative,
/// to count from the end.
///
/// [`gradients`](Self::gradients) differentiates one.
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
        Self(Node::ready(tensor, Tracking::Off))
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

    /// i32 `0, 1, .., length - 1`.
    pub fn arange(length: usize, device: &Device) -> Result<Self> {
        ensure!(length <= i32::MAX as usize, "an axis of {length} is too long for i32 indices");
        Ok(Blueprint::new(Kind::Array(ArraySpec::Range), [length].into(), DType::I32, device).make([]))
    }

    /// The same number everywhere. It takes no memory unless it is realized.
    pub fn full(value: f64, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Self {
        let rounded = with_element!(dtype, T => T::from_f64(value).into_f64());
        Blueprint::new(Kind::Elementwise(Action::Constant(rounded)), shape.into(), dtype, device).make([])
    }

    /// A node on this one's device.
    fn derive(&self, kind: Kind, shape: Shape, dtype: DType, inputs: &[&Self]) -> Self {
        Blueprint::new(kind, shape, dtype, self.device()).make(inputs.iter().copied())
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

    /// The size of one axis.
    pub fn size(&self, axis: isize) -> Result<usize> {
        Ok(self.shape()[self.axis(axis)?])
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
