//! The destination of an input's gradient.

use anyhow::Result;

use super::Tensor;
use crate::Shape;

/// Where a backward pass puts its input's gradient, and how.
///
/// The caller picks a variant. A layer serves both through [`accumulator`](Self::accumulator), [`open`](Self::open) or
/// [`put_scaled`](Self::put_scaled).
///
/// ```
/// use mila::{Gradient, Tensor};
///
/// let device = mila::default_device()?;
/// let slope = Tensor::from_slice(&[1f32, 2.0], [2], &device)?;
/// let mut total = Tensor::from_slice(&[9f32, 9.0], [2], &device)?;
/// Gradient::Overwrite(&mut total).put_scaled(&slope, 1.0)?;
/// Gradient::Add(&mut total).put_scaled(&slope, 0.5)?;
/// assert_eq!(total.to_vec::<f32>()?, [1.5, 3.0]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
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
            Self::Overwrite(tensor) => {
                tensor.fit(shape)?;
                Ok((tensor, false))
            }
            Self::Add(tensor) => {
                tensor.expect_shape("an input gradient", shape)?;
                tensor.expect_written()?;
                Ok((tensor, true))
            }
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

    /// Writes or adds `factor * source`, as the variant says.
    pub fn put_scaled(self, source: &Tensor, factor: f64) -> Result<()> {
        let (tensor, add) = self.open(source.shape)?;
        tensor.expect_like(source)?;
        source.expect_written()?;
        source.device().backend().blend(tensor, if add { 1.0 } else { 0.0 }, Some((source, factor)))
    }
}
