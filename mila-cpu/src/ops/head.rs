//! The head and cross-entropy, fused over chunks of rows.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{HeadAdapter, HeadGrads, HeadOp, HeadSpec, Math};
use mila_core::{DType, Element, Shape, Slot, Tensor, Weights};
use num_traits::Zero;

use super::Unpacker;
use super::gradients::Gradients;
use super::loss::class_targets;
use crate::engine::{Engine, RowBlocks, rows_per_task};
use crate::gemm::{Addend, Gemm, Stack};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::{Simd, math};

pub struct Head<S> {
    engine: Engine<S>,
    spec: HeadSpec,
    chunk: usize,
    /// `[chunk, vocab]`: the logits, and then their gradient.
    logits: Slot,
    /// `[chunk]`
    losses: Slot,
    gradients: Gradients,
    unpacker: Unpacker,
}

impl<S: Simd> Head<S> {
    pub fn new(engine: Engine<S>, spec: &HeadSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        // Each chunk reads the weights twice and rewrites their gradient, so it must be tall enough to hide that.
        // Few logits go as one chunk, which leaves each thread the rows that it had.
        let tallest = ((32 << 20) / spec.vocab).clamp(64, 512).max((256 << 10) / spec.vocab);
        let chunk = input.rows().div_ceil(input.rows().div_ceil(tallest));
        let logits = workspace.scratch(S::T::DTYPE, [chunk, Self::stride(spec)]);
        let gradients = Gradients::new([chunk, spec.vocab, spec.width], workspace);
        let unpacker = Unpacker::in_row_blocks([spec.vocab, spec.width], spec.math.unpacks, workspace);
        Ok(Self {
            engine,
            spec: *spec,
            chunk,
            logits,
            gradients,
            losses: workspace.scratch(DType::F64, [chunk]),
            unpacker,
        })
    }

    /// Rows start on a cache line, whatever the vocabulary.
    fn stride(spec: &HeadSpec) -> usize {
        spec.vocab.next_multiple_of(16)
    }

    /// Writes each row's loss, and turns its logits into the gradient of `scale` times that loss.
    fn cross_entropy(
        &self,
        logits: MatrixMut<'_, S::T>,
        targets: &[i32],
        scale: S::T,
        losses: MatrixMut<'_, f64>,
    ) {
        let s = self.engine.simd;
        let grain = rows_per_task(self.spec.vocab);
        self.engine.split(
            &mut (RowBlocks(logits, grain), RowBlocks(losses, grain)),
            #[inline(always)]
            |((rows, mut logits), (_, mut losses))| {
                for (within, &target) in targets[rows].iter().enumerate() {
                    let row = logits.row(within);
                    let loss = &mut losses.row(within)[0];
                    if let Ok(target) = usize::try_from(target) {
                        if let Some(cap) = self.spec.soft_cap {
                            *loss = super::soft_cap::cross_entropy(s, row, target, scale, cap);
                            continue;
                        }
                        let wanted = row[target].into_f64();
                        *loss = math::softmax(s, row, scale) - wanted;
                        row[target] += -scale;
                    } else {
                        *loss = 0.0;
                        row.fill(S::T::zero());
                    }
                }
            },
        );
    }
}

impl<S: Simd> HeadOp for Head<S> {
    fn loss(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        targets: &Tensor,
        total: &mut Tensor,
        mut grads: Option<HeadGrads<'_>>,
        mut adapter: Option<HeadAdapter<'_>>,
    ) -> Result<()> {
        let HeadSpec { width, vocab, math: Math { forward, backward, .. }, .. } = self.spec;
        let rows = input.shape().rows();
        let input = Matrix::sized(input, rows, width)?;
        let targets = class_targets(targets, rows, vocab)?;
        let transposed = Stack::new::<S>(weight, 1, vocab, width)?.transposed(0);
        let scale = S::T::from_f64(grads.as_ref().map_or(1.0, |grads| grads.scale));
        let total = &mut MatrixMut::<f64>::sized(total, 1, 1)?.into_row(0)[0];
        for chunk in pieces(0..rows, self.chunk) {
            let mut logits = self.logits.fresh([chunk.len(), Self::stride(&self.spec)])?;
            let mut losses = self.losses.fresh([chunk.len(), 1])?;
            let (mut logits, _) = MatrixMut::of(&mut logits)?.split_columns(vocab);
            let a = input.row_block(chunk.clone());
            self.engine.gemm(
                Gemm { a, b: transposed, addend: Addend::Zero, math: forward },
                logits.reborrow(),
                None,
            );
            if let Some(HeadAdapter { input, weight, .. }) = adapter {
                let input = Matrix::sized(input, rows, weight.shape().width())?;
                self.engine.add_adapter(input.row_block(chunk.clone()), weight, logits.reborrow())?;
            }
            self.cross_entropy(
                logits.reborrow(),
                &targets[chunk.clone()],
                scale,
                MatrixMut::of(&mut losses)?,
            );
            losses.as_slice::<f64>()?.iter().for_each(|loss| *total += loss);
            let Some(grads) = &mut grads else { continue };
            let engine = &self.engine;
            let grad = logits.view();
            let mut input_grad = MatrixMut::sized(grads.input, rows, width)?;
            self.unpacker.backward(engine, grad, (weight, width), (backward, false), |gemm, _| {
                engine.gemm(gemm, input_grad.row_block(chunk.clone()), None);
            })?;
            if let Some(weight_grad) = &mut grads.weight {
                self.gradients.of_weight(engine, (grad, a), backward, weight_grad)?;
            }
            if let Some(HeadAdapter { input, weight, grads: Some(grads) }) = &mut adapter {
                engine.adapter_gradients((Matrix::of(input)?, chunk.start), weight, grad, grads)?;
            }
        }
        Ok(())
    }
}
