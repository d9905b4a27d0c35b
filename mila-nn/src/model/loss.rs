//! The next-token loss: the model's passes from ids and targets to a mean cross-entropy and its gradients.

use anyhow::{Context, Result};
use mila_core::Random;
use mila_core::ops::HeadScalar;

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
            self.score(batch, step.sequences, Some(1.0 / step.targets as f64), &mut |_| Ok(()))?;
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
        self.score(batch, step.sequences, Some(1.0 / step.targets as f64), blocks_left)
    }

    /// Adds a batch's loss to the metrics, without gradients.
    pub fn evaluate(&mut self, batch: &Batch) -> Result<()> {
        self.score(batch, batch.nonempty_sequences(), None, &mut |_| Ok(()))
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

    /// Makes dropout draw the masks that a run with `seed` draws once it has seen `sequences` sequences. Call it after
    /// `build`.
    pub fn seek_dropout(&mut self, seed: u64, sequences: u64) {
        self.scoring.pass.context().random = Random::new(seed);
        self.scoring.next_sequence = sequences;
    }

    /// Adds the batch's loss to the metrics. With `scale`, it also adds the gradients of `scale` times the summed
    /// loss. The routers' losses are averaged over `sequences`.
    fn score(
        &mut self,
        batch: &Batch,
        sequences: usize,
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
        let Some(scale) = scale else {
            self.scoring.run(&mut self.head, &features, batch.targets(), Written::TotalLoss, None)?;
            self.scoring.tokens += batch.scored;
            return Ok(());
        };
        let mut grad = self.buffers.grad.fresh(features.shape())?;
        let backward = Backward { of: HeadScalar::ScaledLoss(scale), features_grad: &mut grad };
        self.scoring.run(&mut self.head, &features, batch.targets(), Written::TotalLoss, Some(backward))?;
        self.scoring.tokens += batch.scored;
        self.features_backward(batch.ids(), grad, blocks_left)
    }
}
