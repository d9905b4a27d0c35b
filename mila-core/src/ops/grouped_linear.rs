//! Matmuls with a stack of weight matrices, for inference.

use anyhow::{Result, ensure};

use super::{Math, Spec, map_width};
use crate::{Shape, Tensor, Weights};

/// For each group, `input * weight^T`: `[groups, rows, inputs]` and `[groups, outputs, inputs]` give
/// `[groups, rows, outputs]`.
#[derive(Clone, Copy, Debug)]
pub struct GroupedLinearSpec {
    pub groups: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub math: Math,
}

/// The weights may be in any form that the device packs or holds.
pub trait GroupedLinearOp: Send {
    fn forward(&mut self, input: &Tensor, weight: &Weights, output: &mut Tensor) -> Result<()>;
}

impl Spec for GroupedLinearSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        let groups = self.groups;
        ensure!(input.len() == 3 && input[0] == groups, "expected {groups} groups of rows, got {input}");
        map_width(input, self.inputs, self.outputs)
    }

    fn flops(&self, input: Shape) -> f64 {
        2.0 * input.elements() as f64 * self.outputs as f64
    }
}
