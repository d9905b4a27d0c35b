//! A model's head: fused with its loss, or with a soft cap on logits that are given out.

use anyhow::Result;

use super::{AdapterGrads, Math, Spec, map_width};
use crate::{Shape, Tensor, Weights};

/// The head's product and cross-entropy in one, over chunks of rows, so that all logits never exist.
#[derive(Clone, Copy, Debug)]
pub struct HeadSpec {
    pub width: usize,
    pub vocab: usize,
    /// Each logit `z` counts as `soft_cap * tanh(z / soft_cap)`.
    pub soft_cap: Option<f64>,
    pub math: Math,
}

/// The gradients of `scale` times the summed loss, made in the pass that makes the loss.
pub struct HeadGrads<'a> {
    /// One over the targets of the whole step.
    pub scale: f64,
    /// `[vocab, width]`, added to, unless the weight is frozen.
    pub weight: Option<&'a mut Tensor>,
    /// `[rows, width]`, overwritten.
    pub input: &'a mut Tensor,
}

/// A low-rank adapter on the head, which adds `input * weight^T` to the logits.
pub struct HeadAdapter<'a> {
    /// `[rows, rank]`
    pub input: &'a Tensor,
    /// `[vocab, rank]`
    pub weight: &'a Tensor,
    /// Given whenever the head's own are.
    pub grads: Option<AdapterGrads<'a>>,
}

/// The forward and the backward pass are one call, so that the logits are made once.
pub trait HeadOp: Send {
    /// Adds each row's loss to the f64 scalar `total`. A row whose target is negative counts for nothing.
    fn loss(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        targets: &Tensor,
        total: &mut Tensor,
        grads: Option<HeadGrads<'_>>,
        adapter: Option<HeadAdapter<'_>>,
    ) -> Result<()>;
}

impl Spec for HeadSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.width, 1)
    }

    fn flops(&self, input: Shape) -> f64 {
        2.0 * input.elements() as f64 * self.vocab as f64
    }
}

/// The soft cap of a head whose logits are given out: `z` becomes `cap * tanh(z / cap)`. It is built for the
/// head's input.
#[derive(Clone, Copy, Debug)]
pub struct SoftCapSpec {
    pub width: usize,
    pub vocab: usize,
    pub cap: f64,
    /// As in [`Math`].
    pub unpacks: bool,
}

/// Nothing is saved: room for all logits would dwarf a build that only ever runs the fused loss.
pub trait SoftCapOp: Send {
    /// Caps the logits in place.
    fn forward(&mut self, logits: &mut Tensor) -> Result<()>;

    /// The backward pass of cap and head together, which makes the logits again a chunk of rows at a time.
    /// It adds to `weight_grad` and overwrites `input_grad`.
    fn backward(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        logits_grad: &Tensor,
        weight_grad: Option<&mut Tensor>,
        input_grad: &mut Tensor,
    ) -> Result<()>;
}

impl Spec for SoftCapSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.width, self.vocab)
    }
}
