//! One step: the objective's gradients over all micro-batches and ranks, and the optimizer's update.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use mila_core::custom::catch;
use mila_nn::Build;

use super::TrainingLoop;
use crate::train::non_finite;
use crate::train::objective::{AsModule, Objective};
use crate::train::ranks::Buckets;
use crate::train::ranks::status::Status;
use crate::train::statistics::Statistics;
use crate::train::step::{Division, MicroBatch, Step};

impl<O: Objective + ?Sized> TrainingLoop<'_, O> {
    /// Which examples the next step has.
    pub(super) fn divide_next_step(&self) -> Division {
        let train = &self.session.spec.train;
        let first = self.session.state.step * train.sequences();
        let own = self.options.ranks.share(train.sequences());
        Division {
            number: self.session.state.step + 1,
            whole: first..first + train.sequences(),
            own: first + own.start..first + own.end,
            batch: self.build.batch,
            seed: train.seed,
        }
    }

    /// Has the objective build its module, unless it is built, and load this rank's micro-batches.
    pub(super) fn load(&mut self, division: &Division) -> Result<()> {
        if !self.is_built {
            self.objective.build(&self.build)?;
            ensure!(
                self.build.was_used.take(),
                "the objective's `build` must build its module with `build.for_input(shape)`, which carries the run's \
                 precision, activation checkpointing and dropout"
            );
            self.statistics = Statistics::of(self.objective.module().as_module())?;
            self.is_built = true;
        }
        self.logged_counts = None;
        self.objective.load(&mut Step {
            division,
            ranks: &self.options.ranks,
            exchange: &mut self.exchange,
            logged_counts: &mut self.logged_counts,
        })
    }

    /// Takes the step that is loaded, and fills in its report. In the steady state it allocates nothing.
    pub(super) fn update(&mut self, division: &Division) -> Result<()> {
        self.accumulate_gradients(division)?;
        // Every rank has the same metrics, so all fail alike.
        self.take_metrics().inspect_err(|_| self.objective_failed = true)?;
        let step = division.number;
        let module = self.objective.module().as_module();
        if !self.report.loss.is_finite() {
            return Err(non_finite::stop(step, "loss", module));
        }

        let train = &self.session.spec.train;
        let factor = train.schedule.factor(step, train.steps, train.optimizer.lr());
        // The device itself holds the update back if the gradients' norm is not finite.
        self.session.optimizer.step_scaled(factor)?;
        self.report.step = step;
        self.report.lr = factor * train.optimizer.lr();
        self.report.grad_norm = self.session.optimizer.grad_norm()?;
        if !self.report.grad_norm.is_finite() {
            return Err(non_finite::stop(step, "gradient", module));
        }
        self.session.state.step = step;
        self.session.is_saved = false;
        Ok(())
    }

    fn accumulate_gradients(&mut self, division: &Division) -> Result<()> {
        if self.buckets.is_none() {
            let module = self.objective.module();
            let has_blocks = module.as_language_model().is_some();
            let device = &self.session.spec.device;
            self.buckets = Buckets::new(module.as_module(), has_blocks, device, &self.options.ranks)?;
        }
        let outcome = catch(|| {
            for (index, examples) in division.micro_batches().enumerate() {
                self.position.store(examples.start, Relaxed);
                let metrics = &mut self.step_metrics;
                let buckets = self.buckets.as_mut();
                self.objective.backpropagate(&mut MicroBatch {
                    division,
                    index,
                    examples,
                    metrics,
                    buckets,
                })?;
            }
            Ok(())
        });
        self.position.store(Build::NOT_IN_A_STEP, Relaxed);
        // A rank that has failed joins the all-reduce too, as the others are waiting in it.
        if let Some(buckets) = &mut self.buckets
            && let Err(error) = buckets.finish()
        {
            return outcome.and(Err(error));
        }
        self.agree(outcome, Status::default())?;
        Ok(())
    }

    fn take_metrics(&mut self) -> Result<()> {
        let ranks = &self.options.ranks;
        let report = &mut self.report;
        report.tokens = self.logged_counts.map(|counts| counts.tokens);
        report.targets = self.logged_counts.map(|counts| counts.targets);
        report.val_loss = None;
        report.metrics.0.clear();
        report.loss = self.step_metrics.take(ranks, &mut report.metrics)?.context(
            "the objective logged no loss; call `micro.log(\"loss\", mean, count)` in its `backpropagate`",
        )?;
        self.step_metrics.take_routers(ranks, report)
    }
}
