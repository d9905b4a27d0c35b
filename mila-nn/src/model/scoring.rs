//! What every pass over a [`Batch`] shares: the fused head, the running totals and the position in the run.

use anyhow::{Context, Result};
use mila_core::ops::{
    AdapterGrads, HeadAdapter, HeadGrads, HeadOutput, HeadScalar, HeadSpec, HeadTeacher, Op,
};
use mila_core::{DType, Shape, Slot, Tensor};

use super::outputs::SavedForward;
use super::{Batch, Metrics};
use crate::layers::weights_for;
use crate::pass::Pass;
use crate::{Linear, Planner};

pub(super) const NOT_BUILT: &str = "Model: not built; call `build` with the largest [batch, sequence] first";

/// The fused head and cross-entropy, with running totals that stay on the device.
#[derive(Clone)]
pub(super) struct Scoring {
    pub op: Op<HeadSpec>,
    /// `[batch, sequence, rank]`: the features after the down-projection of the head's LoRA adapter.
    low_rank: Slot,
    low_rank_grad: Slot,
    pub pass: Pass,
    /// f64 `[1]`: the loss summed since the metrics were taken. It is `None` until the model is built.
    pub total: Option<Tensor>,
    /// f64 `[3]`: the loss, the KL and the agreements of the passes against a teacher, in a build that has one.
    pub totals_against: Option<Tensor>,
    /// The scored targets in both totals, and in `totals_against` alone.
    pub tokens: usize,
    pub tokens_against: usize,
    /// The number, within the run, of the next sequence. Dropout's masks depend on it.
    pub next_sequence: u64,
    /// The forward pass whose activations are in the workspace, if a backward pass from its outputs may follow.
    pub saved: Option<SavedForward>,
    pub metrics: Metrics,
}

/// What [`Scoring::run`] writes, apart from gradients.
pub(super) enum Written<'a> {
    /// It adds to [`Scoring::total`].
    TotalLoss,
    /// It adds to [`Scoring::totals_against`], and the loss is that of distillation.
    TotalsAgainst(HeadTeacher<'a>),
    /// `[batch, sequence]`
    LogProbs(&'a mut Tensor),
    /// Nothing: the call repeats an earlier one, with the same dropout mask, for its gradients.
    Nothing,
}

/// Asks [`Scoring::run`] for the head's backward pass too.
pub(super) struct Backward<'a> {
    pub of: HeadScalar<'a>,
    /// `[batch, sequence, width]`, overwritten.
    pub features_grad: &'a mut Tensor,
}

/// While this lives, the layers see a batch's document mask, positions, padding and place in the run.
pub(super) struct BatchContext(Pass);

impl Drop for BatchContext {
    /// Lets go of the batch's tensors, so that refilling them copies nothing.
    fn drop(&mut self) {
        let mut context = self.0.context();
        context.first_sequence = None;
        context.lengths = None;
        context.sequences = None;
        context.starts = None;
        context.positions = None;
    }
}

impl Scoring {
    pub fn new(head: HeadSpec) -> Self {
        Self {
            op: Op::new(head),
            low_rank: Slot::default(),
            low_rank_grad: Slot::default(),
            pass: Pass::default(),
            total: None,
            totals_against: None,
            tokens: 0,
            tokens_against: 0,
            next_sequence: 0,
            saved: None,
            metrics: Metrics::default(),
        }
    }

    pub fn plan(&mut self, features: Shape, head: &Linear, planner: &mut Planner) -> Result<()> {
        if let Some(adapter) = head.adapters().next() {
            let shape = features.with_width(adapter.rank());
            self.low_rank = planner.scratch(shape);
            self.low_rank_grad = planner.backward_scratch(shape);
        }
        self.pass = planner.pass.share();
        self.tokens = 0;
        self.tokens_against = 0;
        let teacher = planner.teacher.as_ref().map(|teacher| teacher.spec(planner, features.rows()));
        self.op.spec.teacher = teacher.transpose()?;
        let totals = self.op.spec.teacher.map(|_| Tensor::zeros([3], DType::F64, planner.device()));
        self.totals_against = totals.transpose()?;
        self.saved = None;
        self.total = Some(Tensor::zeros([1], DType::F64, planner.device())?);
        self.op.build(features, &mut planner.workspace)?;
        Ok(())
    }

    /// Moves the run past `batch`, and gives the number of its first sequence.
    pub fn take_sequence_numbers(&mut self, batch: &Batch) -> u64 {
        let first = self.next_sequence;
        self.next_sequence += batch.ids().shape()[0] as u64;
        first
    }

    /// Shows `batch` to the layers. The routers leave out its padding and average their losses over `sequences`. If
    /// that is `None`, they count every token and average over the batch.
    pub fn enter(&self, batch: &Batch, first_sequence: u64, sequences: Option<usize>) -> BatchContext {
        let mut context = self.pass.context();
        context.first_sequence = Some(first_sequence);
        context.lengths = sequences.map(|_| batch.lengths.clone());
        context.sequences = sequences;
        context.starts = batch.document_starts().cloned();
        context.positions = batch.positions().cloned();
        BatchContext(self.pass.share())
    }

    /// Runs the fused head, with its LoRA adapter if it has one, on `features` of `[batch, sequence, width]`. With
    /// `backward`, it also adds to the gradients of the head's parameters.
    pub fn run(
        &mut self,
        head: &mut Linear,
        features: &Tensor,
        targets: &Tensor,
        written: Written<'_>,
        mut backward: Option<Backward<'_>>,
    ) -> Result<()> {
        let repeats = matches!(written, Written::Nothing);
        let output = match written {
            Written::TotalLoss => HeadOutput::TotalLoss(self.total.as_mut().context(NOT_BUILT)?),
            Written::TotalsAgainst(teacher) => {
                HeadOutput::TotalsAgainst(teacher, self.totals_against.as_mut().context(NOT_BUILT)?)
            }
            Written::LogProbs(log_probs) => HeadOutput::LogProbs(log_probs),
            Written::Nothing => HeadOutput::Nothing,
        };
        let table = head.weight().clone();
        let weight = weights_for(&self.op, &table)?;
        let with_grads = backward.is_some();
        let mut table_grad = if with_grads { table.grad_unless_frozen()? } else { None };
        let grads = backward.as_mut().map(|backward| HeadGrads {
            of: backward.of,
            weight: table_grad.as_deref_mut(),
            input: backward.features_grad,
        });
        let Some(adapter) = head.adapters_mut().next() else {
            return self.op.ready(features)?.0.run(features, &weight, targets, output, grads, None);
        };

        let shape = features.shape().with_width(adapter.rank());
        let lora_b = adapter.b.clone();
        let mut low_rank = self.low_rank.fresh(shape)?;
        if repeats {
            self.pass.repeat(|| adapter.narrow(features, &mut low_rank))?;
        } else {
            adapter.narrow(features, &mut low_rank)?;
        }
        let mut low_rank_grad = if with_grads { Some(self.low_rank_grad.fresh(shape)?) } else { None };
        let mut lora_b_grad = if with_grads { lora_b.grad_unless_frozen()? } else { None };
        let lora_grads =
            low_rank_grad.as_mut().map(|input| AdapterGrads { weight: lora_b_grad.as_deref_mut(), input });
        let lora = HeadAdapter { input: &low_rank, weight: &lora_b.dense()?, grads: lora_grads };
        self.op.ready(features)?.0.run(features, &weight, targets, output, grads, Some(lora))?;
        if let Some((low_rank_grad, backward)) = low_rank_grad.zip(backward) {
            adapter.narrow_backward(features, low_rank_grad, backward.features_grad)?;
        }
        Ok(())
    }
}
