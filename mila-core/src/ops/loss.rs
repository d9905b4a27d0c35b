//! Losses on a whole tensor of predictions. A model's head has a fused loss instead, in `head.rs`.

use anyhow::Result;

use super::{Spec, map_width};
use crate::{Gradient, Shape, Tensor};

/// A mean loss of predictions `[.., width]` against targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LossSpec {
    /// `(input - target)^2`, averaged over all elements. The targets are like the input.
    SquaredError,
    /// `-ln softmax(row)[target]`, with one i32 target a row, averaged over those that are not negative. With
    /// none the loss and the gradient are 0. A target of `width` or more is an error.
    CrossEntropy,
}

/// Nothing is saved, so `backward` needs no `forward` before it. Callers check the targets' shape and dtype.
pub trait LossOp: Send {
    /// Writes the mean, summed in a fixed order, to the one element of `output`.
    fn forward(&mut self, input: &Tensor, targets: &Tensor, output: &mut Tensor) -> Result<()>;
    /// Writes or adds the mean's gradient to `input_grad`.
    fn backward(&mut self, input: &Tensor, targets: &Tensor, input_grad: Gradient<'_>) -> Result<()>;
}

impl Spec for LossSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, input.width(), 1)?;
        Ok([1].into())
    }
}
