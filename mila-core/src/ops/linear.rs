//! Products with a weight matrix.

use anyhow::Result;

use super::{ActivationSpec, Spec, map_width};
use crate::quantize::Integers;
use crate::{Gradient, Shape, Tensor, Weights};

/// How an operation multiplies by its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Math {
    /// The integers that a forward product rounds both operands to. With none, it is in floats.
    pub forward: Option<Integers>,
    /// The same, for the products of a backward pass.
    pub backward: Option<Integers>,
    /// Whether a backward pass may get packed weights, as frozen ones can be, and needs room to unpack them.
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

/// What is done to the product while it is still in the cache.
pub enum Epilogue<'a> {
    /// Nothing.
    None,
    /// Add a tensor of the output's shape.
    Residual(&'a Tensor),
    /// Also write the activated output to this tensor, which is fitted already.
    Activate(ActivationSpec, &'a mut Tensor),
}

/// Where a backward pass writes.
pub struct LinearGrads<'a> {
    /// `[outputs, inputs]`. A frozen weight has none, and its product is left out.
    pub weight: Option<&'a mut Tensor>,
    /// `[outputs]`
    pub bias: Option<&'a mut Tensor>,
    /// The input's gradient, or with `through` that of the tensor there, which must be overwritten.
    pub input: Gradient<'a>,
    /// The activation that made the input, and what it was given: carry the gradient through it too.
    pub through: Option<(ActivationSpec, &'a Tensor)>,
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
