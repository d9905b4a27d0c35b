//! Matmuls with a weight matrix.

use anyhow::Result;

use super::{ActivationSpec, Spec, map_width};
use crate::quantize::Integers;
use crate::{Gradient, Shape, Tensor, Weights};

/// How an operation multiplies by its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Math {
    /// The integers that the forward matmul rounds both operands to. With none, it is in floats.
    pub forward: Option<Integers>,
    /// The integers that the backward matmuls round both operands to.
    pub backward: Option<Integers>,
    /// Whether a backward pass may get packed weights, as frozen ones can be. A GPU needs room to unpack them.
    pub unpacks: bool,
}

/// `input * weight^T + bias`, with `weight` of `[outputs, inputs]`.
#[derive(Clone, Copy, Debug)]
pub struct LinearSpec {
    /// The input's width.
    pub inputs: usize,
    /// The output's width.
    pub outputs: usize,
    /// How it multiplies.
    pub math: Math,
}

/// What is fused with the matmul: it is done to the result while that is still in the processor's cache.
pub enum Epilogue<'a> {
    /// Nothing.
    None,
    /// Add a tensor of the output's shape.
    Residual(&'a Tensor),
    /// Write the activated output to this tensor, which is fitted already. The matmul's own output then serves only
    /// as [`Through::pre_activation`]: a back end may leave the bias out of it, and in evaluation not write it.
    Activate(ActivationSpec, &'a mut Tensor),
}

/// The activation that made a matmul's input, so that its backward pass can be fused with the matmul's.
#[derive(Clone, Copy)]
pub struct Through<'a> {
    pub activation: ActivationSpec,
    /// `[rows, fan * inputs]`
    pub pre_activation: &'a Tensor,
    /// The bias of the matmul that wrote `pre_activation`, if it did so with [`Epilogue::Activate`].
    pub bias: Option<&'a Tensor>,
}

/// Where a backward pass writes.
pub struct LinearGrads<'a> {
    /// `[outputs, inputs]`. A frozen weight has none, and its matmul is left out.
    pub weight: Option<&'a mut Tensor>,
    /// `[outputs]`
    pub bias: Option<&'a mut Tensor>,
    /// `[rows, inputs]`: the input's gradient. With `through`, it is the pre-activation's, and must be `Overwrite`.
    pub input: Gradient<'a>,
    pub through: Option<Through<'a>>,
}

/// The weights may be in any form that the device packs or holds.
pub trait LinearOp: Send {
    fn forward(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        bias: Option<&Tensor>,
        epilogue: Epilogue<'_>,
        output: &mut Tensor,
    ) -> Result<()>;

    fn backward(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        output_grad: &Tensor,
        grads: LinearGrads<'_>,
    ) -> Result<()>;
}

impl Spec for LinearSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.inputs, self.outputs)
    }

    fn flops(&self, input: Shape) -> f64 {
        2.0 * input.elements() as f64 * self.outputs as f64
    }
}
