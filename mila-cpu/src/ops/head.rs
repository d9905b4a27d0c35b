//! Fused linear cross-entropy: the head and the log-softmax, over chunks of rows.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{HeadAdapter, HeadGrads, HeadOp, HeadOutput, HeadScalar, HeadSpec, Math};
use mila_core::{DType, Element, Shape, Slot, Tensor, Weights};
use num_traits::{One, Zero};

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
    /// The rows whose logits exist at once.
    chunk: usize,
    /// `[chunk, vocab]`: the logits, and then their gradient.
    logits: Slot,
    /// f64 `[chunk]`: each row's cross-entropy.
    losses: Slot,
    gradients: Gradients,
    unpacker: Unpacker,
}

/// The factor on each row's cross-entropy in the scalar that is differentiated.
#[derive(Clone, Copy)]
enum RowScales<'a, T> {
    Uniform(T),
    /// A weight for each row's log-probability, which is its cross-entropy negated.
    NegatedWeights(&'a [T]),
}

impl<S: Simd> Head<S> {
    pub fn new(engine: Engine<S>, spec: &HeadSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        // Each chunk reads the weights twice and rewrites their gradient, so it must be tall enough to hide that.
        // Small logits go as one chunk, so that each thread keeps the rows that are already in its cache.
        let tallest = ((32 << 20) / spec.vocab).clamp(64, 512).max((256 << 10) / spec.vocab);
        let chunk = input.rows().div_ceil(input.rows().div_ceil(tallest));
        let logits = workspace.scratch(S::T::DTYPE, [chunk, Self::stride(spec)]);
        let gradients = Gradients::new(chunk, spec.vocab, spec.width, workspace);
        let unpacker = Unpacker::in_row_blocks(spec.vocab, spec.width, spec.math.unpacks, workspace);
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

    /// Writes each row's loss, and turns its logits into the gradient of its scale times that loss. `logits` and
    /// `losses` hold the rows from `first_row` on, and `targets` and `scales` cover all rows.
    fn cross_entropy(
        &self,
        logits: MatrixMut<'_, S::T>,
        first_row: usize,
        targets: &[i32],
        scales: RowScales<'_, S::T>,
        losses: MatrixMut<'_, f64>,
    ) {
        let s = self.engine.simd;
        let grain = rows_per_task(self.spec.vocab);
        self.engine.split(
            &mut (RowBlocks(logits, grain), RowBlocks(losses, grain)),
            #[inline(always)]
            |((rows, mut logits), (_, mut losses))| {
                let rows = first_row + rows.start..first_row + rows.end;
                for (within, &target) in targets[rows.clone()].iter().enumerate() {
                    let row = logits.row(within);
                    let loss = &mut losses.row(within)[0];
                    if let Ok(target) = usize::try_from(target) {
                        let scale = match scales {
                            RowScales::Uniform(scale) => scale,
                            RowScales::NegatedWeights(weights) => -weights[rows.start + within],
                        };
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
    fn run(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        targets: &Tensor,
        mut output: HeadOutput<'_>,
        mut grads: Option<HeadGrads<'_>>,
        mut adapter: Option<HeadAdapter<'_>>,
    ) -> Result<()> {
        let HeadSpec { width, vocab, math: Math { forward, backward, .. }, .. } = self.spec;
        let rows = input.shape().rows();
        let input = Matrix::sized(input, rows, width)?;
        let targets = class_targets(targets, rows, vocab)?;
        let transposed = Stack::new::<S>(weight, 1, vocab, width)?.transposed(0);
        let scales = match grads.as_ref().map(|grads| grads.of) {
            None => RowScales::Uniform(S::T::one()),
            Some(HeadScalar::ScaledLoss(scale)) => RowScales::Uniform(S::T::from_f64(scale)),
            Some(HeadScalar::WeightedLogProbs(weights)) => {
                RowScales::NegatedWeights(Matrix::sized(weights, 1, rows)?.row(0))
            }
        };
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
            self.cross_entropy(logits.reborrow(), chunk.start, targets, scales, MatrixMut::of(&mut losses)?);
            let losses = losses.as_slice::<f64>()?;
            match &mut output {
                HeadOutput::TotalLoss(total) => {
                    let total = &mut MatrixMut::<f64>::sized(total, 1, 1)?.into_row(0)[0];
                    for loss in losses {
                        *total += loss;
                    }
                }
                HeadOutput::LogProbs(log_probs) => {
                    let log_probs = MatrixMut::<S::T>::sized(log_probs, 1, rows)?.into_row(0);
                    for (log_prob, loss) in log_probs[chunk.clone()].iter_mut().zip(losses) {
                        // Subtracting gives an unscored row 0, where negating would give it -0.
                        *log_prob = S::T::from_f64(0.0 - loss);
                    }
                }
                HeadOutput::Nothing => {}
            }
            let Some(grads) = &mut grads else { continue };
            let engine = &self.engine;
            let grad = logits.view();
            let mut input_grad = MatrixMut::sized(grads.input, rows, width)?;
            self.unpacker.backward(engine, grad, weight, width, backward, false, |gemm, _| {
                engine.gemm(gemm, input_grad.row_block(chunk.clone()), None);
            })?;
            if let Some(weight_grad) = &mut grads.weight {
                self.gradients.of_weight(engine, grad, a, backward, weight_grad)?;
            }
            if let Some(HeadAdapter { input, weight, grads: Some(grads) }) = &mut adapter {
                engine.adapter_gradients(Matrix::of(input)?, chunk.start, weight, grad, grads)?;
            }
        }
        Ok(())
    }
}
