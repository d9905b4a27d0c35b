//! Validating, picking the best checkpoint, and taking samples.

use anyhow::{Context, Result};
use mila_core::custom::catch;

use super::TrainingLoop;
use crate::formats::folder::Best;
use crate::io::progress::Progress;
use crate::train::metrics::NamedMetrics;
use crate::train::non_finite;
use crate::train::objective::{AsModule, Objective};
use crate::train::ranks::status::Status;
use crate::train::report::Reporter;
use crate::train::step::ValidationPass;

/// What a validation came to over all ranks.
pub(super) struct Validated {
    pub loss: Option<f64>,
    metrics: NamedMetrics,
    /// Whether it covered the same data as the other validations of the run.
    is_comparable: bool,
}

impl<O: Objective + ?Sized> TrainingLoop<'_, O> {
    /// Adds a validation to the step's report. It says whether the loss is the lowest yet, in a run that keeps
    /// checkpoints on its way.
    pub(super) fn validate_step(&mut self) -> Result<bool> {
        let step = self.session.state.step;
        let validated = self.validate(step == self.session.spec.train.steps)?;
        self.report.val_loss = validated.loss;
        self.report.metrics.0.extend(validated.metrics.0);
        let Some(mut val_loss) = validated.loss else { return Ok(false) };
        if !val_loss.is_finite() {
            return Err(non_finite::stop(step, "validation loss", self.objective.module().as_module()));
        }

        let train = &self.session.spec.train;
        if train.checkpoint_every == 0 {
            return Ok(false);
        }
        if !validated.is_comparable && train.eval_every > 0 {
            val_loss = self.validate(false)?.loss.unwrap_or(val_loss);
        }
        let is_best = self.session.state.best.is_none_or(|best| val_loss < best.val_loss);
        if is_best {
            self.session.state.best = Some(Best { step, val_loss });
        }
        Ok(is_best)
    }

    pub(super) fn validate(&mut self, is_final: bool) -> Result<Validated> {
        self.is_built = false;
        let ranks = &self.options.ranks;
        let mut pass = ValidationPass {
            is_final,
            is_comparable: true,
            ranks,
            metrics: &mut self.validation_metrics,
            observe: &mut |progress| self.observer.progress(progress),
        };
        let outcome = catch(|| self.objective.validate(&mut pass)).context("in validation");
        let own = Status { covers_other_data: !pass.is_comparable, ..Status::default() };
        let is_comparable = !self.agree(outcome, own)?.covers_other_data;
        let mut metrics = NamedMetrics::default();
        let loss = self
            .validation_metrics
            .take(ranks, &mut metrics)
            .inspect_err(|_| self.objective_failed = true)?;
        Ok(Validated { loss, metrics, is_comparable })
    }

    /// Adds samples of a language model to the page. It follows a validation, after which the module is built again.
    pub(super) fn sample(&mut self, reporter: Option<&mut Reporter>) {
        let (Some(reporter), Some(model)) = (reporter, self.objective.module().as_language_model()) else {
            return;
        };
        let opening = &self.session.spec.opening;
        let observe = &mut |note: Progress<'_>| self.observer.progress(note);
        reporter.add_samples(self.session.state.step, |report| opening.page_samples(model, report), observe);
    }
}
