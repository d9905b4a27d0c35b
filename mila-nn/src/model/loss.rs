//! The model's passes from ids and targets to a loss.

use anyhow::{Context, Result};
use mila_core::ops::{AdapterGrads, HeadAdapter, HeadGrads, HeadSpec, Op};
use mila_core::{DType, Random, Shape, Slot, Tensor};

use super::{Batch, Counts, Model};
use crate::layers::weights_for;
use crate::pass::Pass;
use crate::{Linear, Planner, RouterStats};

/// What the batches since the last reading came to.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// The mean cross-entropy over the scored targets, and nothing else; 0 if there were none.
    pub loss: f64,
    /// The scored targets.
    pub tokens: usize,
    /// The routers' weighted losses, which training adds to `loss`, summed over the calls.
    pub aux_loss: f64,
    /// One for each MoE layer, in order.
    pub routers: Vec<RouterStats>,
}

/// The fused head and cross-entropy, with running totals that stay on the device.
#[derive(Clone)]
pub(super) struct Scoring {
    pub op: Op<HeadSpec>,
    /// `[.., rank]`: what the head's adapter narrows the features to, and its gradient.
    narrowed: [Slot; 2],
    pass: Pass,
    /// The summed loss, once built.
    total: Option<Tensor>,
    tokens: usize,
    /// The number, within the run, of the next sequence.
    next_sequence: u64,
    metrics: Metrics,
}

impl Scoring {
    pub fn new(head: HeadSpec) -> Self {
        Self {
            op: Op::new(head),
            narrowed: Default::default(),
            pass: Pass::default(),
            total: None,
            tokens: 0,
            next_sequence: 0,
            metrics: Metrics::default(),
        }
    }

    pub fn plan(&mut self, features: Shape, head: &Linear, planner: &mut Planner) -> Result<()> {
        if let Some(shape) = head.adapters().next().map(|adapter| features.with_width(adapter.rank())) {
            self.narrowed = [planner.scratch(shape), planner.backward_scratch(shape)];
        }
        self.pass = planner.pass.share();
        self.tokens = 0;
        self.total = Some(Tensor::zeros([1], DType::F64, planner.device())?);
        self.op.build(features, &mut planner.workspace).map(drop)
    }

    /// Adds to the total. With a scale, it also adds to the head's gradients and writes that of the features.
    fn run(
        &mut self,
        head: &mut Linear,
        features: &Tensor,
        targets: &Tensor,
        mut wanted: Option<(f64, &mut Tensor)>,
    ) -> Result<()> {
        let table = head.weight().clone();
        let total = self.total.as_mut().context(NOT_BUILT)?;
        let weight = weights_for(&self.op, &table)?;
        let training = wanted.is_some();
        let mut table_grad = if training { table.grad_unless_frozen()? } else { None };
        let grads = wanted.as_mut().map(|(scale, input)| HeadGrads {
            scale: *scale,
            weight: table_grad.as_deref_mut(),
            input,
        });
        let Some(adapter) = head.adapters_mut().next() else {
            return self.op.ready(features)?.0.loss(features, &weight, targets, total, grads, None);
        };

        let shape = features.shape().with_width(adapter.rank());
        let factor = adapter.b.clone();
        let mut narrowed = self.narrowed[0].fresh(shape)?;
        adapter.narrow(features, &mut narrowed)?;
        let mut narrowed_grad = training.then(|| self.narrowed[1].fresh(shape)).transpose()?;
        let mut factor_grad = if training { factor.grad_unless_frozen()? } else { None };
        let own =
            narrowed_grad.as_mut().map(|input| AdapterGrads { weight: factor_grad.as_deref_mut(), input });
        let own = HeadAdapter { input: &narrowed, weight: &factor.dense()?, grads: own };
        self.op.ready(features)?.0.loss(features, &weight, targets, total, grads, Some(own))?;
        let back = narrowed_grad.zip(wanted);
        back.map_or(Ok(()), |(grad, (_, features_grad))| adapter.narrow_back(features, grad, features_grad))
    }
}

const NOT_BUILT: &str = "Model: not built; call `build` with the largest [batch, sequence] first";

impl Model {
    /// One step's forward and backward passes: adds the gradient of the mean loss over all targets of all
    /// `batches`. However the sequences are divided among the batches, the gradient is the same.
    pub fn backpropagate(&mut self, batches: &[Batch]) -> Result<()> {
        let step = Counts::of(batches);
        for batch in batches {
            self.score(batch, step.sequences, Some(1.0 / step.targets as f64), &mut |_| Ok(()))?;
        }
        Ok(())
    }

    /// Like [`backpropagate`](Self::backpropagate) for one micro-batch of a step: the mean is over the targets of
    /// [`Batch::step_counts`].
    ///
    /// After each block's backward pass, `blocks_left` is told how many blocks are still to come. This call then adds
    /// no more to a gradient, unless one of those blocks, or the embedding, holds its parameter.
    pub fn backpropagate_micro_batch(
        &mut self,
        batch: &Batch,
        blocks_left: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let step = batch.step_counts();
        self.score(batch, step.sequences, Some(1.0 / step.targets as f64), blocks_left)
    }

    /// Adds a batch's loss to the metrics, without gradients.
    pub fn evaluate(&mut self, batch: &Batch) -> Result<()> {
        self.score(batch, batch.scored_sequences(), None, &mut |_| Ok(()))
    }

    /// Reads the metrics, which waits for the device, and starts them afresh.
    pub fn take_metrics(&mut self) -> Result<&Metrics> {
        let Scoring { pass, total, tokens, metrics, .. } = &mut self.scoring;
        let total = total.as_mut().context(NOT_BUILT)?;
        let mut sum = [0.0];
        total.read(&mut sum)?;
        total.clear()?;
        metrics.tokens = std::mem::take(tokens);
        metrics.loss = sum[0] / metrics.tokens.max(1) as f64;
        metrics.aux_loss = 0.0;
        let tallies = &mut pass.context().tallies;
        metrics.routers.resize_with(tallies.len(), RouterStats::default);
        for (stats, tally) in metrics.routers.iter_mut().zip(tallies) {
            metrics.aux_loss += stats.take(tally)?;
        }
        Ok(metrics)
    }

    /// Puts dropout where a run with `seed` is after `sequences` sequences. Call it after `build`.
    pub fn seek_dropout(&mut self, seed: u64, sequences: u64) {
        self.scoring.pass.context().random = Random::new(seed);
        self.scoring.next_sequence = sequences;
    }

    /// With `scale`, also adds the gradients of that times the summed loss.
    fn score(
        &mut self,
        batch: &Batch,
        sequences: usize,
        scale: Option<f64>,
        left: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let tell = |scoring: &Scoring, batch: Option<&Batch>| {
            let mut context = scoring.pass.context();
            context.first_sequence = batch.map(|_| scoring.next_sequence);
            (context.lengths, context.sequences) =
                batch.map(|batch| (batch.lengths.clone(), sequences)).unzip();
            context.starts = batch.and_then(Batch::starts).cloned();
            context.positions = batch.and_then(Batch::positions).cloned();
        };
        tell(&self.scoring, Some(batch));
        let outcome = if batch.scored == 0 { Ok(()) } else { self.run_scored(batch, scale, left) };
        tell(&self.scoring, None);
        self.scoring.next_sequence += batch.ids.shape()[0] as u64;
        outcome
    }

    fn run_scored(
        &mut self,
        batch: &Batch,
        scale: Option<f64>,
        left: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let features = self.features(&batch.ids, None)?;
        let mut grad = scale.map(|_| self.buffers.grad.fresh(features.shape())).transpose()?;
        self.scoring.run(&mut self.head, &features, &batch.targets, scale.zip(grad.as_mut()))?;
        self.scoring.tokens += batch.scored;
        grad.map_or(Ok(()), |grad| self.features_backward(&batch.ids, grad, left))
    }
}
