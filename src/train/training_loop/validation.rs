//! Validating, picking the best checkpoint, and taking samples.

use anyhow::{Context, Result};
use mila_core::custom::catch;
use mila_nn::json;

use super::TrainingLoop;
use crate::formats::folder::Best;
use crate::io::progress::Progress;
use crate::train::config::TrainConfig;
use crate::train::metrics::{NamedMetrics, VALIDATION_PREFIX};
use crate::train::non_finite;
use crate::train::objective::{AsModule, Objective};
use crate::train::ranks::status::Status;
use crate::train::report::Reporter;
use crate::train::score_config::BestBy;
use crate::train::step::ValidationPass;

/// What a validation came to over all ranks.
pub(super) struct Validated {
    pub loss: Option<f64>,
    metrics: NamedMetrics,
    /// Whether it covered the same data as the other validations of the run.
    is_comparable: bool,
}

impl Validated {
    /// What a run remembers of it, if it is the best.
    fn as_best(&self, step: u64, best_by: Option<&BestBy>) -> Result<Best> {
        let Some(name) = best_by.map(BestBy::metric) else {
            let loss =
                self.loss.context("`train.early_stop` needs a validation loss; set `data.validation`")?;
            return Ok(Best { step, val_loss: Some(loss), score: None });
        };
        let score =
            if name == "loss" { self.loss } else { self.metrics.get(&format!("{VALIDATION_PREFIX}{name}")) };
        let score = score.with_context(|| {
            let others = self.metrics.iter().map(|(name, _)| &name[VALIDATION_PREFIX.len()..]);
            let known = Vec::from_iter(self.loss.map(|_| "loss").into_iter().chain(others));
            format!("`train.best`: {}", json::unknown("validation metric", name, &known))
        })?;
        Ok(Best { step, val_loss: self.loss, score: Some(score) })
    }
}

impl<O: Objective + ?Sized> TrainingLoop<'_, O> {
    /// Adds a validation to the step's report. It says whether that is the best yet, in a run that keeps checkpoints on
    /// its way.
    pub(super) fn validate_step(&mut self) -> Result<bool> {
        let step = self.session.state.step;
        let mut validated = self.validate(step == self.session.spec.train.steps)?;
        self.report.val_loss = validated.loss;
        self.report.metrics.0.extend(validated.metrics.0.iter().cloned());
        if validated.loss.is_some_and(|loss| !loss.is_finite()) {
            return Err(non_finite::stop(step, "validation loss", self.objective.module().as_module()));
        }

        let train = &self.session.spec.train;
        let best_by = train.best_by();
        if train.checkpoint_every == 0
            || (validated.loss.is_none() && best_by.is_none() && train.early_stop == 0)
        {
            return Ok(false);
        }
        if !validated.is_comparable && train.eval_every > 0 {
            validated = self.validate(false)?;
        }
        // Every rank has the same metrics, so all fail alike.
        let now = validated.as_best(step, best_by.as_ref()).inspect_err(|_| self.objective_failed = true)?;
        let costs =
            |best: Best| (best.score.zip(best_by.as_ref()).map(|(score, by)| by.cost(score)), best.val_loss);
        let is_best = now.score.is_none_or(f64::is_finite)
            && self.session.state.best.is_none_or(|best| costs(now) < costs(best));
        if is_best {
            self.session.state.best = Some(now);
        }
        Ok(is_best)
    }

    /// Whether the validations since the best checkpoint have come to `train.early_stop`.
    pub(super) fn has_stopped_improving(&self) -> bool {
        let TrainConfig { early_stop, eval_every, .. } = self.session.spec.train;
        let state = &self.session.state;
        early_stop > 0
            && state.best.is_some_and(|best| state.step / eval_every - best.step / eval_every >= early_stop)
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
