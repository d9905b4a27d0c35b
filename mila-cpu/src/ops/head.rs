//! Fused linear cross-entropy: the head and the log-softmax, over chunks of rows.

use anyhow::{Context, Result};
use mila_core::backend::Workspace;
use mila_core::ops::{
    HeadAdapter, HeadGrads, HeadOp, HeadOutput, HeadScalar, HeadSpec, HeadTeacher, TeacherSpec,
};
use mila_core::{DType, Element, Shape, Slot, Tensor, Weights};
use num_traits::{One, Zero};

use super::divergence::{Divergence, ROW_TOTALS};
use super::gradients::Gradients;
use super::loss::class_targets;
use crate::engine::{Engine, RowBlocks, rows_per_task};
use crate::gemm::Stack;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, math};

pub struct Head<S> {
    engine: Engine<S>,
    spec: HeadSpec,
    /// The rows whose logits exist at once.
    chunk: usize,
    /// `[chunk, vocab]`: the logits, and then their gradient.
    logits: Slot,
    /// `[chunk, teacher's vocab]`, and `[chunk, teacher's width]` for its input.
    teacher_logits: Slot,
    teacher_gathered: Slot,
    /// f64 `[chunk]`: each row's cross-entropy. Beside a teacher, it is `[chunk, ROW_TOTALS]`.
    losses: Slot,
    /// i32 `[rows]`: the rows that have a target. Only they go through the matmuls.
    scored: Slot,
    /// `[chunk, width]`: a chunk's rows of the input, and their gradient, where they are not consecutive.
    gathered: Slot,
    gathered_grad: Slot,
    gradients: Gradients,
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
        let mut for_teacher = |width: fn(TeacherSpec) -> usize| {
            let slot = spec.teacher.map(|teacher| workspace.scratch(S::T::DTYPE, [chunk, width(teacher)]));
            slot.unwrap_or_default()
        };
        Ok(Self {
            teacher_logits: for_teacher(|teacher| teacher.vocab),
            teacher_gathered: for_teacher(|teacher| teacher.width),
            engine,
            spec: *spec,
            chunk,
            logits,
            gradients,
            losses: workspace
                .scratch(DType::F64, [chunk, if spec.teacher.is_some() { ROW_TOTALS } else { 1 }]),
            scored: workspace.scratch(DType::I32, [input.rows()]),
            gathered: workspace.scratch(S::T::DTYPE, [chunk, spec.width]),
            gathered_grad: workspace.backward_scratch(S::T::DTYPE, [chunk, spec.width]),
        })
    }

    /// Rows start on a cache line, whatever the vocabulary.
    fn stride(spec: &HeadSpec) -> usize {
        spec.vocab.next_multiple_of(16)
    }

    /// Writes each row's loss, and turns its logits into the gradient of its scale times that loss. `logits` and
    /// `losses` hold the rows of `chunk`, and `targets` and `scales` cover all rows.
    fn cross_entropy(
        &self,
        logits: MatrixMut<'_, S::T>,
        chunk: &[i32],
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
                for (within, &index) in chunk[rows].iter().enumerate() {
                    let row = logits.row(within);
                    let loss = &mut losses.row(within)[0];
                    if let Ok(target) = usize::try_from(targets[index as usize]) {
                        let scale = match scales {
                            RowScales::Uniform(scale) => scale,
                            RowScales::NegatedWeights(weights) => -weights[index as usize],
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

    /// Like [`cross_entropy`](Self::cross_entropy), for the loss of distillation, whose terms it adds to `totals`. With
    /// no `scale`, the logits need not become a gradient.
    fn distill(
        &self,
        logits: MatrixMut<'_, S::T>,
        chunk: &[i32],
        targets: &[i32],
        teacher: HeadTeacher<'_>,
        scale: Option<f64>,
        totals: &mut Tensor,
    ) -> Result<()> {
        let spec = self.spec.teacher.context("the head was not built for a teacher")?;
        let input = Matrix::<S::T>::sized(teacher.input, targets.len(), spec.width)?;
        let mut gathered = self.teacher_gathered.fresh([chunk.len(), spec.width])?;
        self.engine.rows(MatrixMut::of(&mut gathered)?, |row, to| {
            to.copy_from_slice(input.row(chunk[row] as usize))
        });
        let mut taught = self.teacher_logits.fresh([chunk.len(), spec.vocab])?;
        let weight = Stack::new::<S>(teacher.weight, 1, spec.vocab, spec.width)?;
        self.engine.gemm(
            weight.forward(0, Matrix::of(&gathered)?, spec.math),
            MatrixMut::of(&mut taught)?,
            None,
        );

        let divergence = Divergence {
            soft_cap: self.spec.soft_cap,
            teacher: spec,
            temperature: teacher.temperature,
            label_weight: teacher.label_weight,
            scale,
        };
        let mut terms = self.losses.fresh([chunk.len(), ROW_TOTALS])?;
        let s = self.engine.simd;
        let grain = rows_per_task(self.spec.vocab);
        let both = (RowBlocks(logits, grain), RowBlocks(MatrixMut::of(&mut taught)?, grain));
        self.engine.split(
            &mut (both, RowBlocks(MatrixMut::<f64>::of(&mut terms)?, grain)),
            #[inline(always)]
            |(((rows, mut logits), (_, mut taught)), (_, mut terms))| {
                for (within, &index) in chunk[rows].iter().enumerate() {
                    if let Ok(target) = usize::try_from(targets[index as usize]) {
                        let row = divergence.of_row(s, logits.row(within), taught.row(within), target);
                        terms.row(within).copy_from_slice(&row);
                    } else {
                        terms.row(within).fill(0.0);
                        logits.row(within).fill(S::T::zero());
                    }
                }
            },
        );
        let totals = MatrixMut::<f64>::sized(totals, 1, ROW_TOTALS)?.into_row(0);
        for row in terms.as_slice::<f64>()?.chunks_exact(ROW_TOTALS) {
            for (total, term) in totals.iter_mut().zip(row) {
                *total += term;
            }
        }
        Ok(())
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
        let HeadSpec { width, vocab, math, .. } = self.spec;
        let rows = input.shape().rows();
        let input = Matrix::sized(input, rows, width)?;
        let targets = class_targets(targets, rows, vocab)?;
        let weight = Stack::new::<S>(weight, 1, vocab, width)?;
        let engine = &self.engine;
        let scales = match grads.as_ref().map(|grads| grads.of) {
            None => RowScales::Uniform(S::T::one()),
            Some(HeadScalar::ScaledLoss(scale)) => RowScales::Uniform(S::T::from_f64(scale)),
            Some(HeadScalar::WeightedLogProbs(weights)) => {
                RowScales::NegatedWeights(Matrix::sized(weights, 1, rows)?.row(0))
            }
        };

        let mut scored = self.scored.fresh([rows])?;
        let scored = scored.as_output_slice::<i32>()?;
        // An adapter's own matmuls take consecutive rows.
        let is_scored = |&row: &usize| targets[row] >= 0 || adapter.is_some();
        let count = (0..rows).filter(is_scored).zip(&mut *scored).map(|(row, to)| *to = row as i32).count();
        if count < rows {
            if let HeadOutput::LogProbs(log_probs) = &mut output {
                MatrixMut::<S::T>::sized(log_probs, 1, rows)?.clear();
            }
            if let Some(grads) = &mut grads {
                MatrixMut::<S::T>::sized(grads.input, rows, width)?.clear();
            }
        }

        for chunk in scored[..count].chunks(count.div_ceil(count.div_ceil(self.chunk).max(1)).max(1)) {
            let span = chunk[0] as usize..chunk[chunk.len() - 1] as usize + 1;
            let is_consecutive = span.len() == chunk.len();
            let mut gathered = self.gathered.fresh([chunk.len(), width])?;
            let a = if is_consecutive {
                input.row_block(span.clone())
            } else {
                engine.rows(MatrixMut::of(&mut gathered)?, |row, to| {
                    to.copy_from_slice(input.row(chunk[row] as usize))
                });
                Matrix::of(&gathered)?
            };
            let mut logits = self.logits.fresh([chunk.len(), Self::stride(&self.spec)])?;
            let (mut logits, _) = MatrixMut::of(&mut logits)?.split_columns(vocab);
            engine.gemm(weight.forward(0, a, math), logits.reborrow(), None);
            if let Some(HeadAdapter { input, weight, .. }) = adapter {
                let input = Matrix::sized(input, rows, weight.shape().width())?;
                engine.add_adapter(input.row_block(span.clone()), weight, logits.reborrow())?;
            }
            if let HeadOutput::TotalsAgainst(teacher, totals) = &mut output {
                let scale = grads.as_ref().map(|grads| grads.of.uniform()).transpose()?;
                self.distill(logits.reborrow(), chunk, targets, *teacher, scale, totals)?;
            } else {
                let mut losses = self.losses.fresh([chunk.len(), 1])?;
                self.cross_entropy(logits.reborrow(), chunk, targets, scales, MatrixMut::of(&mut losses)?);
                write_losses::<S::T>(&mut output, rows, chunk, losses.as_slice()?)?;
            }

            let Some(grads) = &mut grads else { continue };
            let grad = logits.view();
            let mut input_grad = MatrixMut::sized(grads.input, rows, width)?;
            let gemm = weight.backward(0, grad, math);
            if is_consecutive {
                engine.gemm(gemm, input_grad.row_block(span.clone()), None);
            } else {
                let mut gathered_grad = self.gathered_grad.fresh([chunk.len(), width])?;
                let mut gathered_grad = MatrixMut::of(&mut gathered_grad)?;
                engine.gemm(gemm, gathered_grad.reborrow(), None);
                for (within, &row) in chunk.iter().enumerate() {
                    input_grad.row(row as usize).copy_from_slice(gathered_grad.row(within));
                }
            }
            if let Some(weight_grad) = &mut grads.weight {
                self.gradients.of_weight(engine, grad, a, math.backward, weight_grad)?;
            }
            if let Some(HeadAdapter { input, weight, grads: Some(grads) }) = &mut adapter {
                engine.adapter_gradients(Matrix::of(input)?, span.start, weight, grad, grads)?;
            }
        }
        Ok(())
    }
}

/// Writes the `losses` of the rows of `chunk`, out of `rows`.
fn write_losses<T: Element>(
    output: &mut HeadOutput<'_>,
    rows: usize,
    chunk: &[i32],
    losses: &[f64],
) -> Result<()> {
    match output {
        HeadOutput::TotalLoss(total) => {
            let total = &mut MatrixMut::<f64>::sized(total, 1, 1)?.into_row(0)[0];
            for loss in losses {
                *total += loss;
            }
        }
        HeadOutput::LogProbs(log_probs) => {
            let log_probs = MatrixMut::<T>::sized(log_probs, 1, rows)?.into_row(0);
            for (&row, loss) in chunk.iter().zip(losses) {
                // Subtracting gives an unscored row 0, where negating would give it -0.
                log_probs[row as usize] = T::from_f64(0.0 - loss);
            }
        }
        HeadOutput::TotalsAgainst(..) | HeadOutput::Nothing => {}
    }
    Ok(())
}
