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

/// Which random draw decides each element of a dropout mask.
#[derive(Clone, Copy, Debug)]
pub struct MaskDraws {
    pub random: Random,
    /// The counter of the first element.
    pub first: u64,
    /// The elements of each sequence, at least 1.
    pub sequence_len: usize,
    /// The counters that are skipped after each sequence, so that a mask does not depend on its batch's width.
    pub gap: u64,
}

impl MaskDraws {
    /// The counter of element `index`.
    pub fn counter(&self, index: usize) -> u64 {
        let skipped = self.gap.wrapping_mul((index / self.sequence_len) as u64);
        self.first.wrapping_add(index as u64).wrapping_add(skipped)
    }
}

/// The mask is a function of the counter alone, so the same call is the forward and the backward pass.
pub trait DropoutOp: Send {
    /// Element `i` is zeroed if `draws.random.uniform(draws.counter(i)) < rate`.
    fn apply(&mut self, input: &Tensor, draws: MaskDraws, output: Gradient<'_>) -> Result<()>;
}

impl Spec for DropoutSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        Ok(input)
    }
}
