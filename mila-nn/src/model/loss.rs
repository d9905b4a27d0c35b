//! The next-token loss: the model's passes from ids and targets to a mean cross-entropy and its gradients.

use anyhow::{Context, Result};
use mila_core::Random;
use mila_core::ops::{HeadScalar, HeadTeacher};

use super::scoring::{Backward, NOT_BUILT, Scoring, Written};
use super::{Batch, Counts, Model};
use crate::RouterStats;

/// The losses and the MoE statistics of the batches since [`Model::take_metrics`] was last called.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// The mean cross-entropy over the scored targets, and nothing else; 0 if there were none.
    pub loss: f64,
    /// The number of scored targets that `loss` is the mean over.
    pub tokens: usize,
    /// The mean of `KL(teacher, model)` at the [`Teaching`](crate::Teaching)'s temperature, over the targets that had one.
    pub kl: f64,
    /// The share of those targets at which both models have the same likeliest token.
    pub top1_agreement: f64,
    /// The MoE routers' weighted auxiliary losses, which training adds to `loss`, summed over the calls.
    pub aux_loss: f64,
    /// The statistics of each MoE layer's router, in order.
    pub routers: Vec<RouterStats>,
}

impl Model {
    /// One step's forward and backward passes: adds the gradient of the mean loss over all targets of all
    /// `batches`. However the sequences are divided among the batches, the gradient is the same.
    pub fn backpropagate(&mut self, batches: &[Batch]) -> Result<()> {
        let step = Counts::of(batches);
        for batch in batches {
            self.score(batch, step.sequences, None, Some(1.0 / step.targets as f64), &mut |_| Ok(()))?;
        }
        Ok(())
    }

    /// Like [`backpropagate`](Self::backpropagate) for one micro-batch of a step: the mean is over the targets of
    /// [`Batch::step_counts`].
    ///
    /// After each block's backward pass, `blocks_left` is told how many blocks are still to come. From then on only
    /// the gradients of those blocks' parameters and of the embedding's change, so an all-reduce of the rest can start.
    pub fn backpropagate_micro_batch(
        &mut self,
        batch: &Batch,
        blocks_left: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let step = batch.step_counts();
        self.score(batch, step.sequences, None, Some(1.0 / step.targets as f64), blocks_left)
    }

    /// Adds a batch's loss to the metrics, without gradients.
    pub fn evaluate(&mut self, batch: &Batch) -> Result<()> {
        self.score(batch, batch.nonempty_sequences(), None, None, &mut |_| Ok(()))
    }

    /// Reads the metrics, which waits for the device, and starts them afresh.
    pub fn take_metrics(&mut self) -> Result<&Metrics> {
        let Scoring { pass, total, totals_against, tokens, tokens_against, metrics, .. } = &mut self.scoring;
        let total = total.as_mut().context(NOT_BUILT)?;
        let mut sum = [0.0];
        total.read(&mut sum)?;
        total.clear()?;
        let mut against = [0.0; 3];
        if let Some(totals) = totals_against {
            totals.read(&mut against)?;
            totals.clear()?;
        }
        let [loss_against, kl, agreements] = against;
        let taught = std::mem::take(tokens_against).max(1) as f64;
        metrics.tokens = std::mem::take(tokens);
        metrics.loss = (sum[0] + loss_against) / metrics.tokens.max(1) as f64;
        metrics.kl = kl / taught;
        metrics.top1_agreement = agreements / taught;
        metrics.aux_loss = 0.0;
        let tallies = &mut pass.context().tallies;
        metrics.routers.resize_with(tallies.len(), RouterStats::default);
        for (stats, tally) in metrics.routers.iter_mut().zip(tallies) {
            metrics.aux_loss += stats.take(tally)?;
        }
        Ok(metrics)
    }

    /// Makes dropout draw the masks that a run with `seed` draws once it has seen `sequences` sequences. Call it after
    /// `build`.
    pub fn seek_dropout(&mut self, seed: u64, sequences: u64) {
        self.scoring.pass.context().random = Random::new(seed);
        self.scoring.next_sequence = sequences;
    }

    /// Adds the batch's loss to the metrics. With `scale`, it also adds the gradients of `scale` times the summed
    /// loss. The routers' losses are averaged over `sequences`.
    pub(super) fn score(
        &mut self,
        batch: &Batch,
        sequences: usize,
        teacher: Option<HeadTeacher<'_>>,
        scale: Option<f64>,
        blocks_left: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let first_sequence = self.scoring.take_sequence_numbers(batch);
        self.scoring.saved = None;
        if batch.scored == 0 {
            return Ok(());
        }
        let _context = self.scoring.enter(batch, first_sequence, Some(sequences));
        let features = self.features(batch.ids(), None)?;
        let mut grad = scale.map(|_| self.buffers.grad.fresh(features.shape())).transpose()?;
        let backward = scale
            .zip(grad.as_mut())
            .map(|(scale, features_grad)| Backward { of: HeadScalar::ScaledLoss(scale), features_grad });
        let written = teacher.map_or(Written::TotalLoss, Written::TotalsAgainst);
        self.scoring.run(&mut self.head, &features, batch.targets(), written, backward)?;
        self.scoring.tokens += batch.scored;
        if teacher.is_some() {
            self.scoring.tokens_against += batch.scored;
        }
        match grad {
            Some(grad) => self.features_backward(batch.ids(), grad, blocks_left),
            None => Ok(()),
        }
    }
}
