//! Fused linear cross-entropy: the head and the log-softmax, over chunks of rows.

use anyhow::{Context, Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{HeadAdapter, HeadGrads, HeadOp, HeadOutput, HeadScalar, HeadSpec};
use mila_core::{DType, Shape, Slot, Tensor, Weights};

use super::adapter::Factors;
use super::class_targets;
use super::divergence::{Comparison, Divergence, EVEN, even_parts};
use super::operand::Operand;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

/// The logits of a chunk: enough rows that adding to the weights' gradient once a chunk costs little.
const CHUNK_LOGITS: usize = 1 << 28;

kernels! {
    struct Kernels in "cross_entropy.cu" {
        cross_entropy(Out, In, In, Out, Out, i32, f32, f32, i32, usize);
        add_losses(In, Out, usize);
    }
}

pub struct Head {
    gpu: Gpu,
    spec: HeadSpec,
    kernels: Kernels,
    operand: Operand,
    /// The rows whose logits exist at once.
    chunk: usize,
    /// `[chunk, padded vocab]`: the logits, and then their gradient.
    logits: Slot,
    /// f32 `[rows]`: each row's cross-entropy.
    losses: Slot,
    divergence: Option<Divergence>,
}

impl Head {
    pub fn new(gpu: Gpu, spec: &HeadSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        ensure!(spec.vocab < 1 << 30, "a vocabulary of {} is too large for CUDA", spec.vocab);
        let rows = input.rows();
        let stride = spec.vocab.next_multiple_of(EVEN);
        let chunks = rows.div_ceil((CHUNK_LOGITS / stride).max(1));
        let chunk = rows.div_ceil(chunks).next_multiple_of(EVEN).min(rows);
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::CrossEntropy, &[])?)?,
            operand: Operand::shared(&gpu, workspace, spec.vocab * spec.width)?,
            logits: workspace.scratch(gpu.dtype, [chunk, stride]),
            losses: workspace.scratch(DType::F32, [rows]),
            divergence: spec
                .teacher
                .map(|teacher| Divergence::new(&gpu, spec, teacher, rows, chunk, workspace))
                .transpose()?,
            spec: *spec,
            chunk,
            gpu,
        })
    }
}

impl HeadOp for Head {
    fn run(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        targets: &Tensor,
        output: HeadOutput<'_>,
        grads: Option<HeadGrads<'_>>,
        mut adapter: Option<HeadAdapter<'_>>,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let HeadSpec { width, vocab, soft_cap, .. } = self.spec;
        let rows = input.shape().rows();
        let turn = self.gpu.turn()?;
        let input = gpu.matrix(gpu.read(input, rows * width)?, rows, width);
        let targets = class_targets(gpu, targets, rows, vocab)?;
        let mut total = None;
        let mut log_probs = None;
        let mut comparison = None;
        match output {
            HeadOutput::TotalLoss(tensor) => total = Some(gpu.write_as(DType::F64, tensor, 1)?),
            HeadOutput::LogProbs(tensor) => log_probs = Some(gpu.write_as(DType::F32, tensor, rows)?),
            HeadOutput::TotalsAgainst(teacher, totals) => {
                let divergence = self.divergence.as_mut().context("the head was not built for a teacher")?;
                let scale = grads.as_ref().map(|grads| grads.of.uniform()).transpose()?;
                comparison = Some(divergence.begin(gpu, teacher, targets, rows, scale, totals)?);
            }
            HeadOutput::Nothing => {}
        }
        let losses = fresh(&self.losses, rows)?;
        let table = weight;
        let mut weight = self.operand.get(gpu, table, vocab, width)?;
        let mut scale = 0.0;
        let mut row_weights = None;
        match grads.as_ref().map(|grads| grads.of) {
            Some(HeadScalar::ScaledLoss(factor)) => scale = factor as f32,
            Some(HeadScalar::WeightedLogProbs(tensor)) => {
                row_weights = Some(gpu.read_as(DType::F32, tensor, rows)?)
            }
            None => {}
        }
        let open = |grads: HeadGrads<'_>| -> Result<_> {
            Ok((
                gpu.matrix(gpu.write(grads.input, rows * width)?, rows, width),
                grads.weight.map(|grad| gpu.grad(grad, vocab, width)).transpose()?,
            ))
        };
        let grads = grads.map(open).transpose()?;
        let stride = vocab.next_multiple_of(EVEN);

        for first in (0..rows).step_by(self.chunk) {
            let chunk = first..rows.min(first + self.chunk);
            let input = input.row_block(chunk.clone());
            if let Some(comparison) = &mut comparison {
                comparison.teach(gpu, &turn, chunk.clone())?;
                // The teacher's weight may have been converted into the buffer that held the head's.
                weight = self.operand.get(gpu, table, vocab, width)?;
            }
            let logits = gpu.matrix(fresh(&self.logits, chunk.len() * stride)?, chunk.len(), stride);
            for ids in even_parts(vocab) {
                turn.multiply(input, weight.row_block(ids.clone()).transposed(), logits.columns(ids), false)?;
            }
            let factors = adapter.as_ref().map(|&HeadAdapter { input, weight, .. }| {
                Factors::new(gpu, &mut self.operand, input, weight, rows, vocab, weight.shape().width())
            });
            let factors = factors.transpose()?;
            if let Some(factors) = &factors {
                factors.add_to(gpu, chunk.clone(), logits.columns(0..vocab))?;
            }
            if let Some(comparison) = &comparison {
                comparison.run(&turn, chunk.clone(), logits.start(), stride)?;
            } else {
                // Targets, weights, losses and log-probabilities all have four bytes for each row.
                let offset = (first * size_of::<f32>()) as u64;
                let arguments = (
                    logits.start(),
                    In(targets.0 + offset),
                    row_weights.map_or(In::default(), |weights| In(weights.0 + offset)),
                    Out(losses.0 + offset),
                    log_probs.map_or(Out::default(), |log_probs| Out(log_probs.0 + offset)),
                    grads.is_some().into(),
                    scale,
                    soft_cap.unwrap_or(0.0) as f32,
                    vocab as i32,
                    stride,
                );
                let threads = vocab.div_ceil(4 * self.kernels.lanes).next_multiple_of(WARP).min(512);
                self.kernels.cross_entropy.launch(&turn, Grid::blocks(chunk.len(), threads), arguments)?;
            }
            if let Some((factors, grads)) = factors.zip(adapter.as_mut().and_then(|own| own.grads.as_mut())) {
                factors.backward(gpu, chunk.clone(), logits.columns(0..vocab), grads)?;
            }
            if adapter.is_some() {
                // The adapter's weight may have been converted into the buffer that held the head's.
                weight = self.operand.get(gpu, table, vocab, width)?;
            }
            let Some((input_grad, weight_grad)) = grads else { continue };
            for (index, ids) in even_parts(vocab).enumerate() {
                let grad = logits.columns(ids.clone());
                turn.multiply(
                    grad,
                    weight.row_block(ids.clone()),
                    input_grad.row_block(chunk.clone()),
                    index > 0,
                )?;
                if let Some(weight_grad) = weight_grad {
                    turn.multiply(grad.transposed(), input, weight_grad.row_block(ids), true)?;
                }
            }
        }
        let own = total.map(|total| (losses.into(), total));
        for (terms, total) in own.into_iter().chain(comparison.iter().flat_map(Comparison::sums)) {
            self.kernels.add_losses.launch(&turn, Grid::teams(1, rows, 8), (terms, total, rows))?;
        }
        Ok(())
    }
}
