//! Softmax over the last dimension.

use anyhow::Result;

use super::{Spec, map_width};
use crate::{Gradient, Shape, Tensor};

/// Each row becomes `p = exp(x) / sum(exp(x))`, or its logarithm.
#[derive(Clone, Copy, Debug)]
pub struct SoftmaxSpec {
    /// Whether the output is `ln p`.
    pub log: bool,
}

/// Nothing is saved: `backward` works `p` out again from the input.
pub trait SoftmaxOp: Send {
    /// An input of minus infinity gives `p = 0`.
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()>;
    /// With `g` as `output_grad`, the gradient is `p * (g - sum(p * g))`, or for the logarithm `g - p * sum(g)`.
    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()>;
}

impl Spec for SoftmaxSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, input.width(), input.width())
    }
}
