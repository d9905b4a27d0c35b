//! A mixture of experts: choosing them, and running them.

use anyhow::Result;

use super::{ActivationSpec, Math, Spec, map_sequences, map_width};
use crate::{Gradient, Shape, Tensor, Weights};

/// Each token's experts and their weights: `[.., top_k]` each.
pub struct Routing<T> {
    /// The experts' i32 indices, best first. A tie goes to the lower index.
    pub choices: T,
    /// The weight of each choice.
    pub gates: T,
}

/// Softmax over `[batch, sequence, experts]`, then the `top_k` best.
#[derive(Clone, Copy, Debug)]
pub struct RouterSpec {
    pub experts: usize,
    pub top_k: usize,
    /// Whether a token's gates are rescaled to sum to 1.
    pub normalize: bool,
}

/// The router's auxiliary losses, each taken for one sequence at a time:
/// balance is `experts * sum(choices per token * mean probability)`, and z is `mean(logsumexp^2)`.
#[derive(Clone, Copy)]
pub struct AuxLoss<'a> {
    /// i32 `[batch]`: the tokens of each sequence that are not padding. All, if absent.
    pub lengths: Option<&'a Tensor>,
    /// The weight of one sequence's balance loss in the whole loss.
    pub balance: f64,
    /// The weight of one sequence's z-loss.
    pub z: f64,
}

/// The losses are counted apart from the choice, as only training needs them.
pub trait RouterOp: Send {
    fn forward(&mut self, logits: &Tensor, routing: Routing<&mut Tensor>) -> Result<()>;

    /// Adds to the f64 `totals`: the weighted loss, the count of sequences, their balance losses, their
    /// z-losses, and then each expert's tokens.
    fn tally(
        &mut self,
        logits: &Tensor,
        choices: &Tensor,
        aux: AuxLoss<'_>,
        totals: &mut Tensor,
    ) -> Result<()>;

    /// Overwrites `logits_grad` with the gradient through the gates plus that of `aux`.
    fn backward(
        &mut self,
        logits: &Tensor,
        routing: Routing<&Tensor>,
        gates_grad: &Tensor,
        aux: AuxLoss<'_>,
        logits_grad: &mut Tensor,
    ) -> Result<()>;
}

impl RouterSpec {
    /// The entries of a tally that come before the experts' tokens.
    pub const TALLY_HEAD: usize = 4;
}

impl Spec for RouterSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_sequences(input, self.experts, self.top_k)
    }
}

/// Stacked MLPs: `up` is `[experts, fan * hidden, width]` and `down` is `[experts, width, hidden]`.
#[derive(Clone, Copy, Debug)]
pub struct ExpertsSpec {
    pub experts: usize,
    pub top_k: usize,
    pub width: usize,
    pub hidden: usize,
    pub activation: ActivationSpec,
    pub math: Math,
}

/// Where a backward pass writes. `gates` is overwritten, and a frozen stack has no gradient.
pub struct ExpertGrads<'a> {
    pub up: Option<&'a mut Tensor>,
    pub down: Option<&'a mut Tensor>,
    pub gates: &'a mut Tensor,
    pub input: Gradient<'a>,
}

/// Sorts the tokens by expert, drops none, and sums each token's results by its gates.
pub trait ExpertsOp: Send {
    /// `weights` holds the two stacks, `[up, down]`.
    fn forward(
        &mut self,
        input: &Tensor,
        routing: Routing<&Tensor>,
        weights: [&Weights; 2],
        residual: Option<&Tensor>,
        output: &mut Tensor,
    ) -> Result<()>;

    /// Uses the order and the activations that `forward` saved.
    fn backward(
        &mut self,
        gates: &Tensor,
        weights: [&Weights; 2],
        output_grad: &Tensor,
        grads: ExpertGrads<'_>,
    ) -> Result<()>;
}

impl Spec for ExpertsSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.width, self.width)
    }

    fn flops(&self, input: Shape) -> f64 {
        2.0 * input.elements() as f64 * (self.top_k * (self.activation.fan() + 1) * self.hidden) as f64
    }
}
