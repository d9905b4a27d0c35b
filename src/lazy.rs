//! Tensors that are computed when their value is asked for, to probe a model or to write a
//! [layer](crate::nn::Formula) without writing a kernel. They have [gradients](LazyTensor::gradients).
//!
//! The functions here make tensors on the [`default_device`]. [`LazyTensor`]'s constructors take any device, and a
//! [`Tensor`](crate::Tensor) converts with `into`.
//!
//! ```
//! let x = mila::lazy::from_slice(&[1f32, -2.0, 3.0, -4.0], [2, 2])?;
//! let y = ((&x * 2.0)? + 1.0)?.maximum(0)?.sum(-1)?; // checks the shapes, and runs nothing
//! assert_eq!(y.to_vec::<f32>()?, [3.0, 7.0]);
//! # Ok::<(), mila::Error>(())
//! ```

use anyhow::Result;
pub use mila_core::lazy::{Counters, LazyTensor, Term, Window, counters, live_buffers, realize_many};
use mila_core::{DType, Element, Shape};
use ndarray::{ArrayBase, Data, Dimension};

use crate::device::default_device;

/// A copy of `values`, which are in row-major order.
pub fn from_slice<T: Element>(values: &[T], shape: impl Into<Shape>) -> Result<LazyTensor> {
    LazyTensor::from_slice(values, shape, &default_device()?)
}

/// A copy of little-endian elements, which need not be aligned.
pub fn from_bytes(bytes: &[u8], shape: impl Into<Shape>, dtype: DType) -> Result<LazyTensor> {
    LazyTensor::from_bytes(bytes, shape, dtype, &default_device()?)
}

/// A copy of an `ndarray` array of any layout.
pub fn from_array<T: Element>(array: &ArrayBase<impl Data<Elem = T>, impl Dimension>) -> Result<LazyTensor> {
    LazyTensor::from_array(array, &default_device()?)
}
