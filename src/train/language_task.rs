//! A language model together with the batches that it trains and validates on.

use std::fmt;

use anyhow::{Context, Result};
use mila_nn::{Batch, Counts, Metrics, Model, ModuleExt};

use super::step::{MicroBatch, Step, TrainingBuild, ValidationPass};
use crate::data::{HostBatch, Order};
use crate::infer::eval::{EvalSet, Shard};
use crate::model::LanguageModel;

/// The most tokens that the final validation covers.
const FINAL_EVAL_TOKENS: usize = 1 << 20;

/// The tokens of a run, in the order in which it takes them.
pub(crate) struct TokenData {
    pub order: Order,
    pub validation: Option<EvalSet>,
    /// The tokens of the longest sequence.
    pub sequence: usize,
    /// About the tokens that a validation before the final one covers.
    pub eval_tokens: usize,
}

/// The model and the data that a config describes, ready to train: all of an [`Objective`](crate::Objective) but the
/// loss. An objective that was [registered](crate::register_objective) is made from one, and hands its calls on to
/// the methods of the same names here.
pub struct LanguageTask {
    model: LanguageModel,
    data: TokenData,
    /// This rank's micro-batches of the current step, and the host memory that stages them.
    batches: Vec<Batch>,
    staging: HostBatch,
    /// The number of the step that `batches` hold, or 0.
    loaded_step: u64,
}

impl LanguageTask {
    pub(crate) fn new(model: LanguageModel, data: TokenData) -> Self {
        Self { model, data, batches: Vec::new(), staging: HostBatch::new(0, 0), loaded_step: 0 }
    }

    /// The model that is trained. In a resumed run it has the checkpoint's weights.
    pub fn model(&mut self) -> &mut LanguageModel {
        &mut self.model
    }

    /// Builds the model for training, and allocates the micro-batches.
    pub fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        let sequence = self.data.sequence;
        let device = self.model.model.build(build.for_input([build.batch(), sequence]))?.device;
        if self.batches.is_empty() {
            self.staging = HostBatch::new(build.batch(), sequence);
            for _ in 0..build.micro_batches() {
                self.batches.push(Batch::with_capacity(build.batch(), sequence, &device)?);
            }
        }
        Ok(())
    }

    /// Fills this rank's micro-batches, and gives each the [counts of the whole step](Batch::step_counts).
    pub fn load(&mut self, step: &mut Step<'_>) -> Result<()> {
        let whole = step.examples();
        let size = whole.end - whole.start;
        for (batch, examples) in self.batches.iter_mut().zip(step.micro_batches()) {
            let within_step = examples.start - whole.start..examples.end - whole.start;
            self.data.order.fill(&mut self.staging, batch, step.number() - 1, size, within_step)?;
        }

        let own = Counts::of(&self.batches);
        let sums = step.sum_over_ranks([own.targets, own.sequences, own.tokens].map(|count| count as f64))?;
        let [targets, sequences, tokens] = sums.map(|sum| sum as usize);
        let counts = Counts { targets, sequences, tokens };
        for batch in &mut self.batches {
            batch.set_step_counts(counts);
        }
        // Every step of a stream has the same counts.
        if matches!(self.data.order, Order::Examples { .. }) {
            step.log_counts(counts);
        }
        self.loaded_step = step.number();
        Ok(())
    }

    /// The network, and the batch that [`load`](Self::load) filled for `micro`.
    pub fn micro_batch(&mut self, micro: &MicroBatch<'_>) -> Result<(&mut Model, &Batch)> {
        let batch = self.batches.get(micro.index()).filter(|_| self.loaded_step == micro.step());
        let batch = batch.context(
            "the task has no batch for this step; call its `build` and its `load` from those of the objective",
        )?;
        Ok((&mut self.model.model, batch))
    }

    /// [`Model::take_metrics`], for after the last micro-batch. It also logs the losses and the load of MoE routers.
    pub fn take_metrics(&mut self, micro: &mut MicroBatch<'_>) -> Result<&Metrics> {
        let whole = self.micro_batch(micro)?.1.step_counts();
        let metrics = self.model.model.take_metrics()?;
        micro.log_routers(&metrics.routers, Counts::of(&self.batches), whole);
        Ok(metrics)
    }

    /// Logs the cross-entropy of the validation split as `loss`, if there is such a split.
    pub fn validate(&mut self, pass: &mut ValidationPass<'_>) -> Result<()> {
        if self.data.validation.is_none() {
            return Ok(());
        }
        self.validate_with(pass, |model, batch, _| model.evaluate(batch))?;
        let metrics = self.model.model.take_metrics()?;
        pass.log("loss", metrics.loss, metrics.tokens)
    }

    /// Builds the model for evaluation, and calls `score` on each of this rank's validation batches. They are spread
    /// over the split and cover `train.eval_tokens`, or in the final validation up to 2^20 tokens.
    pub fn validate_with(
        &mut self,
        pass: &mut ValidationPass<'_>,
        mut score: impl FnMut(&mut Model, &Batch, &mut ValidationPass<'_>) -> Result<()>,
    ) -> Result<()> {
        let Some(split) = &self.data.validation else { return Ok(()) };
        let mut limit = self.data.eval_tokens;
        let mut start = None;
        if pass.is_final() {
            if !split.is_within(limit.min(FINAL_EVAL_TOKENS)) {
                pass.covers_other_data()?;
            }
            start = split.start(FINAL_EVAL_TOKENS);
            limit = if start.is_some() { usize::MAX } else { FINAL_EVAL_TOKENS };
        }
        let shard = Shard { index: pass.ranks().rank(), count: pass.ranks().count() };
        let total = start.as_ref().unwrap_or(split).for_each_batch(
            &mut self.model.model,
            limit,
            shard,
            &mut |model, batch, covered| {
                pass.progress(covered.done, covered.total);
                score(model, batch, pass)
            },
        )?;
        pass.progress(total, total);
        Ok(())
    }
}

impl fmt::Debug for LanguageTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageTask").field("model", &self.model).finish_non_exhaustive()
    }
}
