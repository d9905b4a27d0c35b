//! The second matmul of a LoRA adapter, on cuBLAS.

use std::ops::Range;

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{AdapterGrads, AdapterOp, AdapterSpec};
use mila_core::{Shape, Tensor, Weights};

use super::operand::Operand;
use crate::blas::Matrix;
use crate::gpu::Gpu;

pub struct Adapter {
    gpu: Gpu,
    spec: AdapterSpec,
    operand: Operand,
}

impl Adapter {
    pub fn new(gpu: Gpu, spec: &AdapterSpec, _: Shape, workspace: &mut Workspace) -> Result<Self> {
        let operand = Operand::shared(&gpu, workspace, spec.columns.len() * spec.rank)?;
        Ok(Self { gpu, spec: spec.clone(), operand })
    }
}

/// An adapter's two operands, `[rows, rank]` and `[columns, rank]`. The second lasts until other weights are converted.
pub struct Factors {
    input: Matrix,
    weight: Matrix,
    rows: usize,
    columns: usize,
    rank: usize,
}

impl Factors {
    pub fn new(
        gpu: &Gpu,
        operand: &mut Operand,
        input: &Tensor,
        weight: &Tensor,
        rows: usize,
        columns: usize,
        rank: usize,
    ) -> Result<Self> {
        let weight = operand.get(gpu, &Weights::Dense(weight.clone()), columns, rank)?;
        Ok(Self { input: gpu.matrix(gpu.read(input, rows * rank)?, rows, rank), weight, rows, columns, rank })
    }

    /// `output += input[chunk] * weight^T`
    pub fn add_to(&self, gpu: &Gpu, chunk: Range<usize>, output: Matrix) -> Result<()> {
        gpu.turn()?.multiply(self.input.row_block(chunk), self.weight.transposed(), output, true)
    }

    /// The backward pass of `add_to`: overwrites these rows of the input's gradient, and adds to the weight's.
    pub fn backward(
        &self,
        gpu: &Gpu,
        chunk: Range<usize>,
        output_grad: Matrix,
        grads: &mut AdapterGrads<'_>,
    ) -> Result<()> {
        let turn = gpu.turn()?;
        let Self { rows, columns, rank, .. } = *self;
        let input_grad = gpu.matrix(gpu.write(grads.input, rows * rank)?, rows, rank);
        turn.multiply(output_grad, self.weight, input_grad.row_block(chunk.clone()), false)?;
        if let Some(weight_grad) = &mut grads.weight {
            let weight_grad = gpu.grad(weight_grad, columns, rank)?;
            turn.multiply(output_grad.transposed(), self.input.row_block(chunk), weight_grad, true)?;
        }
        Ok(())
    }
}

impl AdapterOp for Adapter {
    fn forward(&mut self, input: &Tensor, weight: &Tensor, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let AdapterSpec { rank, outputs, columns } = self.spec.clone();
        let rows = input.shape().rows();
        // The lock keeps other threads from reusing the conversion buffer while it holds this weight.
        let _turn = gpu.turn()?;
        let output = gpu.matrix(gpu.write(output, rows * outputs)?, rows, outputs);
        let factors = Factors::new(gpu, &mut self.operand, input, weight, rows, columns.len(), rank)?;
        factors.add_to(gpu, 0..rows, output.columns(columns))
    }

    fn backward(
        &mut self,
        input: &Tensor,
        weight: &Tensor,
        output_grad: &Tensor,
        mut grads: AdapterGrads<'_>,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let AdapterSpec { rank, outputs, columns } = self.spec.clone();
        let rows = input.shape().rows();
        let _turn = gpu.turn()?;
        let grad = gpu.matrix(gpu.read(output_grad, rows * outputs)?, rows, outputs);
        let factors = Factors::new(gpu, &mut self.operand, input, weight, rows, columns.len(), rank)?;
        factors.backward(gpu, 0..rows, grad.columns(columns), &mut grads)
    }
}
