//! A stack of matmuls for inference: the weights are dequantized together, and the groups are one batched GEMM.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{GroupedLinearOp, GroupedLinearSpec};
use mila_core::{Shape, Tensor, Weights};

use super::operand::Operand;
use crate::gpu::Gpu;

pub struct GroupedLinear {
    gpu: Gpu,
    spec: GroupedLinearSpec,
    operand: Operand,
}

impl GroupedLinear {
    pub fn new(gpu: Gpu, spec: &GroupedLinearSpec, _: Shape, workspace: &mut Workspace) -> Result<Self> {
        Ok(Self { operand: Operand::shared(&gpu, workspace, 0)?, spec: *spec, gpu })
    }
}

impl GroupedLinearOp for GroupedLinear {
    fn forward(&mut self, input: &Tensor, weight: &Weights, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let GroupedLinearSpec { groups, inputs, outputs, .. } = self.spec;
        let rows = input.shape()[1];
        let all_rows = groups * rows;
        let turn = gpu.turn()?;
        let input = gpu.matrix(gpu.read(input, all_rows * inputs)?, rows, inputs).stack(groups);
        let output = gpu.matrix(gpu.write(output, all_rows * outputs)?, rows, outputs).stack(groups);
        let weight =
            self.operand.get(gpu, weight, groups * outputs, inputs)?.row_block(0..outputs).stack(groups);
        turn.multiply(input, weight.transposed(), output, false)
    }
}
