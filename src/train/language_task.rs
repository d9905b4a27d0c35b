//! A language model together with the batches that it trains and validates on.

use std::fmt;

use anyhow::{Context, Result, ensure};
use mila_nn::{Batch, Build, Counts, Metrics, Model, ModuleExt, Plan};

use super::step::{MicroBatch, Step, TrainingBuild, ValidationPass};
use crate::data::{Fit, HostBatch, Order, Tokens};
use crate::infer::eval_set::{BATCH_TOKENS, EvalSet};
use crate::model::{LanguageModel, SequenceLimits, Teacher};

/// The most tokens that the final validation covers.
pub(super) const FINAL_EVAL_TOKENS: usize = 1 << 20;

/// The tokens of a run, in the order in which it takes them.
pub(crate) struct TokenData {
    pub order: Order,
    /// The validation split, and the sequences that it makes unless it holds preference pairs.
    pub held_out: Tokens,
    pub validation: Option<EvalSet>,
    pub fit: Fit,
    pub limits: SequenceLimits,
    /// The largest id of both splits.
    pub largest_id: u32,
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
    reopen: Reopen,
}

/// Gives the model as it was before the run's first step.
pub(crate) type Reopen = Box<dyn Fn() -> Result<Model>>;

impl LanguageTask {
    pub(crate) fn new(model: LanguageModel, data: TokenData, reopen: Reopen) -> Self {
        Self { model, data, batches: Vec::new(), staging: HostBatch::new(0, 0), loaded_step: 0, reopen }
    }

    pub(crate) fn data(&self) -> &TokenData {
        &self.data
    }

    /// The model as it was before the run's first step, opened or initialized again.
    pub(crate) fn initial_model(&self) -> Result<Model> {
        (self.reopen)()
    }

    /// Refuses a `teacher` that can't take this task's batches.
    pub(crate) fn expect_to_suit(&self, teacher: &Teacher) -> Result<()> {
        let TokenData { sequence, largest_id, limits, .. } = self.data;
        let config = teacher.model().config();
        let context = config.context;
        ensure!(
            sequence <= context,
            "its context is {context}, and `train.sequence` is {sequence}; set that to {context} or less"
        );
        ensure!((largest_id as usize) < config.vocab, "the data holds id {largest_id}, which it lacks");
        let can_pack =
            teacher.limits()?.can_pack || !limits.can_pack || matches!(self.data.order, Order::Stream { .. });
        ensure!(can_pack, "it has a hand-written layer, which can't keep the student's packed records apart");
        Ok(())
    }

    /// The model that is trained. In a resumed run it has the checkpoint's weights.
    pub fn model(&mut self) -> &mut LanguageModel {
        &mut self.model
    }

    /// Builds the model for training, and allocates the micro-batches.
    pub fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        self.build_with(build, |model, shape| model.build(build.for_input(shape)))?;
        Ok(())
    }

    /// Like [`build`](Self::build), where `build_model` builds the model for the largest batch, whose shape it also gives.
    pub(crate) fn build_with(
        &mut self,
        build: &TrainingBuild,
        build_model: impl FnOnce(&mut Model, [usize; 2]) -> Result<Plan>,
    ) -> Result<(Plan, [usize; 2])> {
        let shape @ [rows, length] = self.data.order.shape(build.batch(), self.data.sequence);
        let plan = build_model(&mut self.model.model, shape)?;
        if self.batches.is_empty() {
            self.staging = HostBatch::new(rows, length);
            for _ in 0..build.micro_batches() {
                self.batches.push(Batch::with_capacity(rows, length, &plan.device)?);
            }
        }
        Ok((plan, shape))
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
        if !matches!(self.data.order, Order::Stream { .. }) {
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
        self.validate_built(
            pass,
            &mut score,
            |_, model, shape| model.build(Build::evaluation(shape)),
            |score, model, batch, pass| score(model, batch, pass),
        )
    }

    /// [`validate_with`](Self::validate_with), where `build` builds the model for the largest batch. Both calls get `state`.
    pub(crate) fn validate_built<T>(
        &mut self,
        pass: &mut ValidationPass<'_>,
        state: &mut T,
        build: impl FnOnce(&mut T, &mut Model, [usize; 2]) -> Result<Plan>,
        score: impl Fn(&mut T, &mut Model, &Batch, &mut ValidationPass<'_>) -> Result<()>,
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
        let mut batches = start.as_ref().unwrap_or(split).batches(limit, BATCH_TOKENS);
        let model = &mut self.model.model;
        let mut batch = batches.new_batch(&build(state, model, batches.shape)?.device)?;
        let total = batches.positions_before(batches.count());
        for index in (pass.ranks().rank()..batches.count()).step_by(pass.ranks().count()) {
            pass.progress(batches.positions_before(index), total);
            batches.fill(index, &mut batch)?;
            score(state, model, &batch, pass)?;
        }
        pass.progress(total, total);
        Ok(())
    }
}

impl fmt::Debug for LanguageTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageTask").field("model", &self.model).finish_non_exhaustive()
    }
}
