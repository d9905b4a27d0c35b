//! LayerNorm and RMSNorm.

use anyhow::Result;

use super::{Spec, map_width};
use crate::{Gradient, Shape, Tensor};

/// Normalises `groups` runs of `width` columns, from column `offset` of rows that are `stride` wide.
/// Other columns are left alone. A plain norm has one group; QK-norm has one for each head.
#[derive(Clone, Copy, Debug)]
pub struct NormSpec {
    /// LayerNorm subtracts the mean; RMSNorm does not.
    pub centred: bool,
    pub epsilon: f64,
    pub width: usize,
    pub groups: usize,
    pub offset: usize,
    pub stride: usize,
}

/// A gain and a bias of `[width]`, or their gradients.
pub struct Affine<T> {
    pub gain: Option<T>,
    pub bias: Option<T>,
}

/// Nothing is saved: `backward` takes the statistics again from the input.
pub trait NormOp: Send {
    fn forward(&mut self, input: &Tensor, affine: Affine<&Tensor>, output: &mut Tensor) -> Result<()>;

    fn backward(
        &mut self,
        input: &Tensor,
        gain: Option<&Tensor>,
        output_grad: &Tensor,
        grads: Affine<&mut Tensor>,
        input_grad: Gradient<'_>,
    ) -> Result<()>;

    /// Like `backward`, and `sum` becomes `addend` plus the input's gradient.
    fn backward_onto(
        &mut self,
        input: &Tensor,
        gain: Option<&Tensor>,
        output_grad: &Tensor,
        grads: Affine<&mut Tensor>,
        addend: &Tensor,
        sum: &mut Tensor,
    ) -> Result<()> {
        sum.copy_from(addend)?;
        self.backward(input, gain, output_grad, grads, Gradient::Add(sum))
    }
}

impl Spec for NormSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.stride, self.stride)
    }
}
