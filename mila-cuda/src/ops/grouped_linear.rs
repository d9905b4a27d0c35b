//! A stack of matmuls for inference: the weights are dequantized together, and each group is one cuBLAS GEMM.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{GroupedLinearOp, GroupedLinearSpec};
use mila_core::{Shape, Tensor, Weights};

use super::Elementwise;
use crate::gpu::Gpu;

pub struct GroupedLinear {
    gpu: Gpu,
    spec: GroupedLinearSpec,
    elementwise: Elementwise,
}

impl GroupedLinear {
    pub fn new(gpu: Gpu, spec: &GroupedLinearSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { elementwise: Elementwise::new(&gpu)?, spec: *spec, gpu })
    }
}

impl GroupedLinearOp for GroupedLinear {
    fn forward(&mut self, input: &Tensor, weight: &Weights, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let GroupedLinearSpec { groups, inputs, outputs, .. } = self.spec;
        let rows = input.shape()[1];
        let all_rows = groups * rows;
        let turn = gpu.turn()?;
        let input = gpu.matrix(gpu.read(input, all_rows * inputs)?, all_rows, inputs);
        let output = gpu.matrix(gpu.write(output, all_rows * outputs)?, all_rows, outputs);
        let weight = self.elementwise.operand(gpu, weight, groups * outputs, inputs)?;
        for group in 0..groups {
            let own = group * rows..(group + 1) * rows;
            let weight = weight.row_block(group * outputs..(group + 1) * outputs).transposed();
            turn.multiply(input.row_block(own.clone()), weight, output.row_block(own), false)?;
        }
        Ok(())
    }
}
