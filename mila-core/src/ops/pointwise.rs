//! Functions of one element at a time.

use anyhow::Result;

use super::{Spec, map_width};
use crate::{ActivationFunction, Gradient, Random, Shape, Tensor};

/// `f(x)`; or, gated, `[gate | up]` gives `f(gate) * up` at half the width.
#[derive(Clone, Copy, Debug)]
pub struct ActivationSpec {
    /// The function `f`.
    pub function: ActivationFunction,
    /// Whether the input holds a gate and what it gates.
    pub gated: bool,
}

impl ActivationSpec {
    /// The input's columns for each column of the output.
    pub fn fan(&self) -> usize {
        1 + usize::from(self.gated)
    }
}

/// Nothing is saved: `backward` computes the derivative from the input.
pub trait ActivationOp: Send {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()>;
    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()>;
}

impl Spec for ActivationSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        let width = input.width() / self.fan();
        map_width(input, width * self.fan(), width)
    }
}

/// Zeroes elements at random and scales the rest by `1 / (1 - rate)`.
#[derive(Clone, Copy, Debug)]
pub struct DropoutSpec {
    /// The chance of being zeroed.
    pub rate: f64,
}

/// The mask is a function of the counter alone, so the same call is the forward and the backward pass.
pub trait DropoutOp: Send {
    /// Element `i` is zeroed if `random.uniform(first + i) < rate`.
    fn apply(&mut self, input: &Tensor, random: Random, first: u64, output: Gradient<'_>) -> Result<()>;
}

impl Spec for DropoutSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        Ok(input)
    }
}
