//! Logit soft-capping, `cap * tanh(z / cap)`, for logits that go to the caller.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{SoftCapOp, SoftCapSpec};
use mila_core::{Shape, Slot, Tensor, Weights};

use super::operand::Operand;
use crate::compile::Variant;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, kernels};

/// The rows whose logits `backward` holds at once.
const CHUNK: usize = 512;

kernels! {
    struct Kernels in "cross_entropy.cu" {
        soft_cap(Out, In, f32, usize);
    }
}

pub struct SoftCap {
    gpu: Gpu,
    spec: SoftCapSpec,
    kernels: Kernels,
    operand: Operand,
    /// `[CHUNK, vocab]`: the raw logits, and then their gradient.
    logits: Slot,
}

impl SoftCap {
    pub fn new(gpu: Gpu, spec: &SoftCapSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        Ok(Self {
            kernels: Kernels::load(&gpu, Variant::Plain)?,
            operand: Operand::shared(&gpu, workspace, spec.vocab * spec.width)?,
            logits: workspace.backward_scratch(gpu.dtype, [CHUNK.min(input.rows()), spec.vocab]),
            spec: *spec,
            gpu,
        })
    }
}

impl SoftCapOp for SoftCap {
    fn forward(&mut self, logits: &mut Tensor) -> Result<()> {
        let count = logits.shape().elements();
        let arguments = (self.gpu.write(logits, count)?, In::default(), self.spec.cap as f32, count);
        self.kernels.soft_cap.launch(&self.gpu.turn()?, Grid::threads(count), arguments)
    }

    fn backward(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        logits_grad: &Tensor,
        weight_grad: Option<&mut Tensor>,
        input_grad: &mut Tensor,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let SoftCapSpec { width, vocab, cap, .. } = self.spec;
        let rows = input.shape().rows();
        let turn = gpu.turn()?;
        let weight = self.operand.get(gpu, weight, vocab, width)?;
        let input = gpu.matrix(gpu.read(input, rows * width)?, rows, width);
        let incoming = gpu.matrix(gpu.read(logits_grad, rows * vocab)?, rows, vocab);
        let input_grad = gpu.matrix(gpu.write(input_grad, rows * width)?, rows, width);
        let weight_grad = weight_grad.map(|grad| gpu.grad(grad, vocab, width)).transpose()?;
        for first in (0..rows).step_by(CHUNK) {
            let chunk = first..rows.min(first + CHUNK);
            let input = input.row_block(chunk.clone());
            let count = chunk.len() * vocab;
            let logits = gpu.matrix(fresh(&self.logits, count)?, chunk.len(), vocab);
            turn.multiply(input, weight.transposed(), logits, false)?;
            let arguments =
                (logits.start(), incoming.row_block(chunk.clone()).start().into(), cap as f32, count);
            self.kernels.soft_cap.launch(&turn, Grid::threads(count), arguments)?;
            turn.multiply(logits, weight, input_grad.row_block(chunk), false)?;
            if let Some(weight_grad) = weight_grad {
                turn.multiply(logits.transposed(), input, weight_grad, true)?;
            }
        }
        Ok(())
    }
}
