//! The training loop.

use std::time::Instant;

use anyhow::{Result, bail};
use mila_nn::{Batch, Depth, ModuleExt, Optimizer};

use super::checkpoint::{self, Progress};
use super::run_folder::RunFolder;
use super::{Event, StepReport, Trained};
use crate::data::{Corpus, Windows};
use crate::report::Reporter;
use crate::store::folder;
use crate::{Config, LanguageModel, eval};

/// The most targets that the last validation covers.
const FINAL_EVAL_TOKENS: usize = 1 << 20;

pub(super) struct Trainer {
    config: Config,
    model: LanguageModel,
    optimizer: Optimizer,
    corpus: Corpus,
    windows: Windows,
    run: RunFolder,
    progress: Progress,
    /// Whether there is a checkpoint of the current step.
    saved: bool,
    /// Whether the model is built for training; validation builds it for evaluation.
    built: bool,
    batches: Vec<Batch>,
    /// One batch on the host.
    ids: Vec<i32>,
    targets: Vec<i32>,
    report: StepReport,
}

fn is_due(step: u64, every: u64) -> bool {
    every > 0 && step.is_multiple_of(every)
}

impl Trainer {
    pub fn new(
        config: Config,
        model: LanguageModel,
        optimizer: Optimizer,
        (corpus, windows): (Corpus, Windows),
        run: RunFolder,
        (progress, saved): (Progress, bool),
    ) -> Result<Self> {
        let (train, device) = (&config.train, model.device()?);
        let batches = (0..train.accumulate)
            .map(|_| Batch::with_capacity(train.batch, train.sequence, &device))
            .collect::<Result<_>>()?;
        let ids = vec![0; train.batch * train.sequence];
        let (targets, report) = (ids.clone(), StepReport::default());
        Ok(Self {
            config,
            model,
            optimizer,
            corpus,
            windows,
            run,
            progress,
            saved,
            built: false,
            batches,
            ids,
            targets,
            report,
        })
    }

    pub fn run(mut self, stop_after: Option<u64>, observe: &mut dyn FnMut(Event<'_>)) -> Result<Trained> {
        let (train, from) = (self.config.train.clone(), self.progress.step);
        let to = stop_after.map_or(train.steps, |stop| stop.clamp(from, train.steps));
        let parameters = self.model.model.trainable_count();
        observe(Event::Start { folder: &self.run.path, config: &self.config, parameters, from, to });
        let weights = self.run.path.join(folder::WEIGHTS);
        if self.saved && from < to && weights.exists() {
            // They are about to be older than the checkpoints, one of which holds them too.
            std::fs::remove_file(weights)?;
        }

        let mut opening = vec![0; (train.sequence / 8).clamp(1, 8)];
        self.corpus.train.copy_to(0, &mut opening);
        let opening: Vec<_> = opening.into_iter().map(i32::cast_unsigned).collect();
        let mut reporter = Reporter::start(&self.run.path, &self.config, from, &opening, observe);
        let (started, earlier) = (Instant::now(), self.progress.elapsed_s);
        while self.progress.step < to {
            self.step()?;
            let step = self.progress.step;
            self.report.val_loss = match step {
                _ if step == train.steps => self.validate(None)?,
                _ if is_due(step, train.eval_every) => self.validate(Some(train.eval_tokens))?,
                _ => None,
            };
            self.built &= !reporter.step(&mut self.model, step, observe);
            self.progress.elapsed_s = earlier + started.elapsed().as_secs_f64();
            self.report.elapsed_s = self.progress.elapsed_s;
            self.run.log(&self.report)?;
            observe(Event::Step(&self.report));
            if is_due(step, train.checkpoint_every) {
                self.save()?;
            }
        }
        self.save()?;
        folder::write_weights(&self.run.path, &self.model.model)?;

        // A stop leaves the log as an unbroken run would write it.
        let val_loss =
            if from < to && to == train.steps { self.report.val_loss } else { self.validate(None)? };
        Ok(Trained {
            model: self.model,
            folder: self.run.path,
            steps: to,
            val_loss,
            elapsed_s: self.progress.elapsed_s,
            opening,
        })
    }

    /// One update. In the steady state it allocates nothing.
    fn step(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.built, true) {
            self.model.model.build(self.config.train.build(&self.model.device()?)?)?;
        }
        let (train, model, step) = (&self.config.train, &mut self.model.model, self.progress.step + 1);
        let mut sequence = self.progress.step * train.sequences();
        model.seek(train.seed, sequence);
        for batch in &mut self.batches {
            for (ids, targets) in
                self.ids.chunks_exact_mut(train.sequence).zip(self.targets.chunks_exact_mut(train.sequence))
            {
                let start = self.windows.start(sequence);
                self.corpus.train.copy_to(start, ids);
                self.corpus.train.copy_to(start + 1, targets);
                sequence += 1;
            }
            batch.fill(&self.ids, &self.targets, train.sequence)?;
        }
        model.backpropagate(&self.batches)?;
        let factor = train.schedule.factor(step, train.steps, train.optimizer.lr());
        self.optimizer.step_scaled(factor)?;

        let (report, metrics) = (&mut self.report, model.take_metrics()?);
        (report.step, report.loss, report.lr) = (step, metrics.loss, factor * train.optimizer.lr());
        report.grad_norm = self.optimizer.grad_norm()?;
        let routers = &metrics.routers;
        let mean = |sum: f64| (!routers.is_empty()).then(|| sum / routers.len() as f64);
        report.balance_loss = mean(routers.iter().map(|router| router.balance_loss).sum());
        report.z_loss = mean(routers.iter().map(|router| router.z_loss).sum());
        report.expert_load.resize_with(routers.len(), Vec::new);
        for (load, router) in report.expert_load.iter_mut().zip(routers) {
            load.clear();
            load.extend(router.load.iter().map(|&share| share as f32));
        }
        if !(report.loss.is_finite() && report.grad_norm.is_finite()) {
            bail!(
                "step {step} has a non-finite {}; lower `train.optimizer.lr`. Earlier checkpoints are unharmed",
                self.first_non_finite()?
            );
        }
        (self.progress.step, self.saved) = (step, false);
        Ok(())
    }

    fn first_non_finite(&self) -> Result<String> {
        for (name, parameter) in self.model.model.named_parameters(Depth::All) {
            if !parameter.is_frozen()
                && parameter.grad_mut()?.to_vec::<f32>()?.iter().any(|value| !value.is_finite())
            {
                return Ok(format!("gradient, first in `{name}`"));
            }
        }
        Ok("loss or gradient norm".into())
    }

    /// The loss over a spread of `limit` tokens, or with none over the start of the split.
    fn validate(&mut self, limit: Option<usize>) -> Result<Option<f64>> {
        let split = &self.corpus.validation;
        if split.len() < 2 {
            return Ok(None);
        }
        let tokens = split
            .slice(0..if limit.is_some() { split.len() } else { split.len().min(FINAL_EVAL_TOKENS + 1) });
        self.built = false;
        Ok(Some(
            eval::evaluate(
                &mut self.model.model,
                &tokens,
                self.config.train.sequence,
                limit.unwrap_or(usize::MAX),
            )?
            .loss,
        ))
    }

    fn save(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.saved, true) {
            self.run.sync_log()?;
            checkpoint::save(&self.run.path, &self.config, &self.model, &self.optimizer, &self.progress)?;
        }
        Ok(())
    }
}
