//! What the trainer hands to an objective's methods.
//!
//! The examples of a run are numbered from 0 in the order in which it takes them: step N has the `size` positions
//! from `(N - 1) * size`. The ranks divide those, and each divides its own into micro-batches.

use std::cell::Cell;
use std::ops::{Range, RangeInclusive};

use anyhow::{Result, ensure};
use mila_core::{Random, Shape};
use mila_nn::{Build, Counts, RouterStats, StateDict};

use super::metrics::MetricTable;
use super::ranks::status::StatusExchange;
use super::ranks::{Buckets, Ranks, Totals};
use crate::data::permute;
use crate::io::progress::Progress;

/// What an objective builds its module for.
#[derive(Debug)]
pub struct TrainingBuild {
    pub(super) batch: usize,
    pub(super) micro_batches: usize,
    /// Has all but the input's shape.
    pub(super) settings: Build,
    pub(super) was_used: Cell<bool>,
}

impl TrainingBuild {
    /// The most examples in a micro-batch: `train.batch`, or fewer where ranks divide the step.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// The micro-batches that this rank has in each step.
    pub fn micro_batches(&self) -> usize {
        self.micro_batches
    }

    /// A build for inputs up to `shape`, with the run's precision and activation checkpointing. Its dropout follows
    /// the run's seed and each example's position, so neither a resume nor the number of ranks changes a mask.
    pub fn for_input(&self, shape: impl Into<Shape>) -> Build {
        self.was_used.set(true);
        self.settings.clone().with_input(shape)
    }
}

/// A run before its first step, as [`Objective::prepare`](crate::Objective::prepare) sees it.
pub struct Preparation<'a> {
    pub(super) build: &'a TrainingBuild,
    pub(super) steps: RangeInclusive<u64>,
    pub(super) step_size: u64,
    pub(super) saved: Option<StateDict>,
    pub(super) ranks: &'a Ranks,
    pub(super) exchange: &'a mut StatusExchange,
    pub(super) observe: &'a mut dyn FnMut(Progress<'_>),
}

impl<'a> Preparation<'a> {
    /// What the steps will be built for.
    pub fn build(&self) -> &'a TrainingBuild {
        self.build
    }

    /// The numbers of the steps that the whole run has yet to take. They start from 1 unless it is resumed.
    pub fn steps(&self) -> RangeInclusive<u64> {
        self.steps.clone()
    }

    /// The examples of a step, over all ranks.
    pub fn step_size(&self) -> u64 {
        self.step_size
    }

    /// What [`Objective::state`](crate::Objective::state) gave the checkpoint that the run resumes from, if anything.
    pub fn saved_state(&self) -> Option<&StateDict> {
        self.saved.as_ref()
    }

    /// The ranks, to divide the work.
    pub fn ranks(&self) -> &Ranks {
        self.ranks
    }

    /// Replaces `values` with the sum of every rank's. All ranks must make the same calls, with as many values.
    pub fn sum_over_ranks(&mut self, values: &mut [f64]) -> Result<()> {
        // This fails, where the next call would hang, if another rank has failed.
        let [count] = self.exchange.sum(self.ranks, [values.len() as f64])?;
        if count > 0.0 {
            let mut totals = Totals::default();
            let sums = totals.sum(self.ranks, values.iter().copied())?;
            values.copy_from_slice(sums);
        }
        Ok(())
    }

    /// Tells the progress display that `done` of the `total` parts of a `task` are done.
    pub fn progress(&mut self, task: &str, done: u64, total: u64) {
        (self.observe)(Progress::Working { task, done, total });
    }
}

/// Which examples a step has, and which of them are this rank's.
#[derive(Clone)]
pub(super) struct Division {
    pub number: u64,
    pub whole: Range<u64>,
    pub own: Range<u64>,
    /// The most in a micro-batch.
    pub batch: usize,
    pub seed: u64,
}

impl Division {
    pub fn micro_batches(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let end = self.own.end;
        let batch = self.batch;
        self.own.clone().step_by(batch).map(move |start| start..end.min(start + batch as u64))
    }
}

/// A step that is about to run, as [`Objective::load`](crate::Objective::load) sees it.
pub struct Step<'a> {
    pub(super) division: &'a Division,
    pub(super) ranks: &'a Ranks,
    pub(super) exchange: &'a mut StatusExchange,
    pub(super) logged_counts: &'a mut Option<Counts>,
}

impl Step<'_> {
    /// Its number, from 1.
    pub fn number(&self) -> u64 {
        self.division.number
    }

    /// The positions in the run of its `train.batch * train.accumulate` examples, over all ranks.
    pub fn examples(&self) -> Range<u64> {
        self.division.whole.clone()
    }

    /// The positions of the examples in each of this rank's micro-batches.
    pub fn micro_batches(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        self.division.micro_batches()
    }

    /// The sum of every rank's `values`, up to 16, such as the counts that a mean is over. All ranks must make the same calls.
    pub fn sum_over_ranks<const N: usize>(&mut self, values: [f64; N]) -> Result<[f64; N]> {
        self.exchange.sum(self.ranks, values)
    }

    /// Logs the `tokens` and `targets` of the whole step, from which the page gives the tokens a second.
    pub fn log_counts(&mut self, whole: Counts) {
        *self.logged_counts = Some(whole);
    }
}

/// A part of a step that is in memory at once, as [`Objective::backpropagate`](crate::Objective::backpropagate)
/// sees it.
pub struct MicroBatch<'a> {
    pub(super) division: &'a Division,
    pub(super) index: usize,
    pub(super) examples: Range<u64>,
    pub(super) metrics: &'a mut MetricTable,
    pub(super) buckets: Option<&'a mut Buckets>,
}

impl MicroBatch<'_> {
    /// The number of its step, from 1.
    pub fn step(&self) -> u64 {
        self.division.number
    }

    /// Which of this rank's micro-batches of the step it is, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Whether it is the last of them.
    pub fn is_last(&self) -> bool {
        self.examples.end == self.division.own.end
    }

    /// The positions of its examples in the run, which count on from step to step.
    pub fn examples(&self) -> Range<u64> {
        self.examples.clone()
    }

    /// The indices of its examples in a data set of `len`, which each epoch shuffles anew by `train.seed`. An empty
    /// data set gives none.
    pub fn shuffled(&self, len: usize) -> impl Iterator<Item = usize> + use<> {
        let len = len as u64;
        let random = Random::new(self.division.seed).fork_named("shuffled");
        let positions = if len == 0 { 0..0 } else { self.examples() };
        positions.map(move |position| permute(position % len, len, random.fork(position / len)) as usize)
    }

    /// Its fraction of the step's examples. Scale the gradient of its mean loss by this, and the step's gradient is
    /// that of the mean over all examples, however they are divided.
    pub fn share(&self) -> f64 {
        let len = |range: &Range<u64>| (range.end - range.start) as f64;
        len(&self.examples) / len(&self.division.whole)
    }

    /// Logs the `mean` of a metric over `count` things, such as examples or tokens. The log, the page and the
    /// callbacks get its mean over all micro-batches and ranks.
    ///
    /// A run has up to 32 metrics. A name has up to 48 letters, digits and `_./-`, and is not that of another field
    /// of [`StepReport`](crate::StepReport), and does not start with `val_`.
    pub fn log(&mut self, name: &str, mean: f64, count: usize) -> Result<()> {
        self.metrics.log(name, mean, count)
    }

    /// Logs the losses and the load of MoE routers, as [`Model::take_metrics`](crate::nn::Model::take_metrics) gives
    /// them after the last micro-batch. They cover `own` of the step's `whole`.
    pub fn log_routers(&mut self, routers: &[RouterStats], own: Counts, whole: Counts) {
        self.metrics.log_routers(routers, own, whole);
    }

    /// Lets the all-reduce of a language model's gradients overlap the backward pass. It says that this micro-batch
    /// will add only to the gradients of the embedding and of the first `blocks` blocks, as
    /// [`Model::backpropagate_micro_batch`](crate::nn::Model::backpropagate_micro_batch) reports.
    pub fn blocks_left(&mut self, blocks: usize) -> Result<()> {
        let is_last = self.is_last();
        match &mut self.buckets {
            Some(buckets) if is_last => buckets.blocks_left(blocks),
            _ => Ok(()),
        }
    }
}

/// One validation, as [`Objective::validate`](crate::Objective::validate) sees it.
pub struct ValidationPass<'a> {
    pub(super) is_final: bool,
    pub(super) is_comparable: bool,
    pub(super) ranks: &'a Ranks,
    pub(super) metrics: &'a mut MetricTable,
    pub(super) observe: &'a mut dyn FnMut(Progress<'_>),
}

impl ValidationPass<'_> {
    /// Whether it follows the run's last step, and so may take longer.
    pub fn is_final(&self) -> bool {
        self.is_final
    }

    /// Says that the final validation covers other data than those before it. To pick the best checkpoint, the trainer
    /// then asks for an ordinary one too.
    pub fn covers_other_data(&mut self) -> Result<()> {
        ensure!(self.is_final, "only the final validation may cover other data than the others");
        self.is_comparable = false;
        Ok(())
    }

    /// This rank's part of `len` held-out examples.
    pub fn examples(&self, len: usize) -> Range<usize> {
        let own = self.ranks.share(len as u64);
        own.start as usize..own.end as usize
    }

    /// The ranks, to divide the data in another way.
    pub fn ranks(&self) -> &Ranks {
        self.ranks
    }

    /// Like [`MicroBatch::log`]. In the log, the name has `val_` before it.
    pub fn log(&mut self, name: &str, mean: f64, count: usize) -> Result<()> {
        self.metrics.log(name, mean, count)
    }

    /// Tells the progress display that `done` of `total` tokens are scored.
    pub fn progress(&mut self, done: u64, total: u64) {
        (self.observe)(Progress::Evaluating { done, total });
    }

    /// Like [`progress`](Self::progress), for a `task` whose parts are not tokens.
    pub(super) fn working(&mut self, task: &str, done: u64, total: u64) {
        (self.observe)(Progress::Working { task, done, total });
    }
}
