//! The training loop.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Result;
use mila_nn::{Batch, Counts, ModuleExt, Optimizer};

use super::checkpoint::Progress;
use super::course::Course;
use super::run_folder::RunFolder;
use super::{Event, Opening, StepReport, TrainOptions, Trained, figures, non_finite};
use crate::data::{Order, Sequences};
use crate::ranks::{Buckets, Totals};
use crate::report::Reporter;
use crate::store::folder::{self, Best};
use crate::{Config, LanguageModel, TrainConfig};

/// The most tokens that the last validation covers.
const FINAL_EVAL_TOKENS: usize = 1 << 20;

/// What a [`Trainer`] is made of. Its own fields say what each is.
pub(super) struct Parts {
    pub config: Config,
    pub share: TrainConfig,
    pub options: TrainOptions,
    pub model: LanguageModel,
    pub optimizer: Optimizer,
    pub course: Course,
    pub run: Option<RunFolder>,
    pub progress: Progress,
    pub saved: bool,
    pub on_chats: bool,
}

pub(super) struct Trainer {
    config: Config,
    /// `config.train`, with this rank's batches.
    share: TrainConfig,
    options: TrainOptions,
    /// Among several ranks, from the first step on.
    buckets: Option<Buckets>,
    totals: Totals,
    model: LanguageModel,
    optimizer: Optimizer,
    course: Course,
    on_chats: bool,
    /// On rank 0.
    run: Option<RunFolder>,
    progress: Progress,
    /// Whether there is a checkpoint of the current step.
    saved: bool,
    /// Whether the model is built for training; validation builds it for evaluation.
    built: bool,
    batches: Vec<Batch>,
    sequences: Sequences,
    report: StepReport,
}

fn is_due(step: u64, every: u64) -> bool {
    every > 0 && step.is_multiple_of(every)
}

impl Trainer {
    pub fn new(parts: Parts) -> Result<Self> {
        let Parts { config, share, options, model, optimizer, course, run, progress, saved, on_chats } =
            parts;
        let train = &share;
        let device = model.device()?;
        let batches = (0..train.accumulate)
            .map(|_| Batch::with_capacity(train.batch, train.sequence, &device))
            .collect::<Result<_>>()?;
        let sequences = Sequences::new(train.batch, train.sequence);
        Ok(Self {
            config,
            share,
            options,
            buckets: None,
            totals: Totals::default(),
            model,
            optimizer,
            course,
            on_chats,
            run,
            progress,
            saved,
            built: false,
            batches,
            sequences,
            report: StepReport::default(),
        })
    }

    pub fn run(mut self, observe: &mut dyn FnMut(Event<'_>)) -> Result<Trained> {
        let train = self.config.train.clone();
        let from = self.progress.step;
        let to = self.options.stop_after.map_or(train.steps, |stop| stop.clamp(from, train.steps));
        self.expect_ranks_to_agree(to)?;
        let trainable = self.model.model.trainable_count();
        let path = self.run.as_ref().map(RunFolder::path).or(self.options.out.as_deref());
        let path = path.map(PathBuf::from).unwrap_or_default();
        let epochs =
            train.epochs.unwrap_or(train.steps as f64 / self.course.order.steps_per_epoch(train.sequences()));
        observe(Event::Start { folder: &path, config: &self.config, trainable, epochs, from, to });

        let opening = Opening { ids: self.course.order.opening()?, on_examples: self.is_on_examples() };
        let mut reporter =
            self.run.is_some().then(|| Reporter::start(&path, &self.config, from, &opening, observe));
        let started = Instant::now();
        let earlier = self.progress.elapsed_s;
        while self.progress.step < to && self.step(observe)? {
            let step = self.progress.step;
            self.report.val_loss = match step {
                _ if step == train.steps || is_due(step, train.eval_every) => self.validate(observe)?,
                _ => None,
            };
            if self.report.val_loss.is_some_and(|loss| !loss.is_finite()) {
                return Err(non_finite::stop(step, "validation loss", &self.model.model));
            }
            let is_best = self.mark_if_best(observe)?;
            self.built &=
                !reporter.as_mut().is_some_and(|reporter| reporter.step(&mut self.model, step, observe));
            self.progress.elapsed_s = earlier + started.elapsed().as_secs_f64();
            self.report.elapsed_s = self.progress.elapsed_s;
            self.run.as_mut().map_or(Ok(()), |run| run.log(&self.report))?;
            observe(Event::Step(&self.report));
            if is_best || is_due(step, train.checkpoint_every) {
                self.save(observe)?;
            }
        }
        self.save(observe)?;
        if let Some(run) = &self.run {
            run.model.write_weights(&self.model.model, &mut |text| observe(Event::Note(text)))?;
        }

        // A stop leaves the log as an unbroken run would write it.
        let interrupted = self.progress.step < to;
        let val_loss = match () {
            _ if interrupted => None,
            _ if self.report.val_loss.is_some() => self.report.val_loss,
            _ => self.validate(observe)?,
        };
        let best = self.progress.best.map(|best| folder::checkpoint_path(&path, best.step));
        Ok(Trained {
            model: self.model,
            folder: path,
            best: best.filter(|best| best.exists()),
            interrupted,
            steps: self.progress.step,
            val_loss,
            elapsed_s: self.progress.elapsed_s,
            opening,
            on_chats: self.on_chats,
        })
    }

    fn is_on_examples(&self) -> bool {
        matches!(self.course.order, Order::Examples { .. })
    }

    /// Each rank updates its own copy of the weights, so they stay equal only if all do the same.
    fn expect_ranks_to_agree(&self, to: u64) -> Result<()> {
        let Progress { step, data_sha256, validation_sha256, .. } = &self.progress;
        let device = self.model.device()?;
        let kind = if device.backend().is_host() { device.backend().flavour() } else { "a card" };
        let ranks = &self.options.ranks;
        ranks.expect_same(
            "their kind of device",
            kind,
            "give all the same `--device`, and on CPUs the same MILA_ISA",
        )?;
        ranks.expect_same("their checkpoint", step, "put `--out` on a file system that all can read")?;
        ranks.expect_same(
            "their data",
            format!("{data_sha256} {validation_sha256}"),
            "give all the same files",
        )?;
        ranks.expect_same(
            "their config",
            serde_json::json!([self.config, to]),
            "give all the same command and config",
        )
    }

    /// One update, unless the run has been interrupted. In the steady state it allocates nothing.
    fn step(&mut self, observe: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        if !std::mem::replace(&mut self.built, true) {
            let device = self.model.device()?;
            self.model.model.build(self.share.build(&device)?)?;
            if self.buckets.is_none() {
                self.buckets = Buckets::new(&self.model.model, &device, &self.options.ranks)?;
            }
        }
        if let Err(error) = self.fill_batches() {
            self.save(observe)?;
            let step = self.progress.step;
            return Err(error.context(format!("stopped after step {step}, from which `--resume` carries on")));
        }
        let on_examples = self.is_on_examples();
        let train = &self.config.train;
        let model = &mut self.model.model;
        let step = self.progress.step + 1;
        let own = Counts::of(&self.batches);
        let stop = self.options.interrupt.load(Relaxed);
        let ranks = &self.options.ranks;
        let Some(whole) = figures::open_step(own, stop, ranks, &mut self.totals)? else { return Ok(false) };
        let start_sums =
            &mut |left| self.buckets.as_mut().map_or(Ok(()), |buckets| buckets.blocks_left(left));
        let last = self.batches.len() - 1;
        for (index, batch) in self.batches.iter_mut().enumerate() {
            batch.set_step_counts(whole);
            model.backpropagate_micro_batch(batch, &mut |left| {
                if index == last { start_sums(left) } else { Ok(()) }
            })?;
        }
        self.buckets.as_mut().map_or(Ok(()), Buckets::finish)?;

        let report = &mut self.report;
        figures::close_step(report, model.take_metrics()?, (own, whole), ranks, &mut self.totals)?;
        report.tokens = on_examples.then_some(whole.tokens);
        report.targets = on_examples.then_some(whole.targets);
        if !report.loss.is_finite() {
            return Err(non_finite::stop(step, "loss", model));
        }
        // The device itself holds the update back if the gradients' norm is not finite.
        let factor = train.schedule.factor(step, train.steps, train.optimizer.lr());
        self.optimizer.step_scaled(factor)?;
        report.step = step;
        report.lr = factor * train.optimizer.lr();
        report.grad_norm = self.optimizer.grad_norm()?;
        if !report.grad_norm.is_finite() {
            return Err(non_finite::stop(step, "gradient", model));
        }
        self.progress.step = step;
        self.saved = false;
        Ok(true)
    }

    /// Loads this rank's sequences of the next step, and puts dropout where they are in the run.
    fn fill_batches(&mut self) -> Result<()> {
        let step = self.progress.step;
        let step_size = self.config.train.sequences();
        let mut share = self.options.ranks.share(step_size);
        self.model.model.seek_dropout(self.config.train.seed, step * step_size + share.start);
        for batch in &mut self.batches {
            let part = share.start..share.end.min(share.start + self.share.batch as u64);
            share.start = part.end;
            self.course.order.fill(&mut self.sequences, batch, step, step_size, part)?;
        }
        Ok(())
    }

    /// Whether this step's validation loss is the lowest yet, in a run that keeps checkpoints on its way.
    fn mark_if_best(&mut self, observe: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        let train = &self.config.train;
        let step = self.progress.step;
        let (Some(mut val_loss), Some(split)) = (self.report.val_loss, &self.course.validation) else {
            return Ok(false);
        };
        if train.checkpoint_every == 0 {
            return Ok(false);
        }
        // The last validation covers other tokens than those before it, so it can't be compared with them.
        if step == train.steps
            && train.eval_every > 0
            && !split.is_within(train.eval_tokens.min(FINAL_EVAL_TOKENS))
        {
            val_loss =
                split.evaluate(&mut self.model.model, train.eval_tokens, &self.options.ranks, observe)?.loss;
            self.built = false;
        }
        let is_best = self.progress.best.is_none_or(|best| val_loss < best.val_loss);
        if is_best {
            self.progress.best = Some(Best { step, val_loss });
        }
        Ok(is_best)
    }

    /// The loss over a spread of `train.eval_tokens`, or at the run's end over far more.
    fn validate(&mut self, observe: &mut dyn FnMut(Event<'_>)) -> Result<Option<f64>> {
        let Some(split) = &self.course.validation else { return Ok(None) };
        self.built = false;
        let model = &mut self.model.model;
        let ranks = &self.options.ranks;
        let result = match self.progress.step == self.config.train.steps {
            true => split.evaluate_start(model, FINAL_EVAL_TOKENS, ranks, observe)?,
            false => split.evaluate(model, self.config.train.eval_tokens, ranks, observe)?,
        };
        Ok(Some(result.loss))
    }

    fn save(&mut self, observe: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let saved = std::mem::replace(&mut self.saved, true);
        let Some(run) = self.run.as_mut().filter(|_| !saved) else { return Ok(()) };
        // A finite gradient can still overflow a weight, and such a checkpoint would push a good one out.
        if non_finite::any_weight(&self.model.model)? {
            return Err(non_finite::stop(self.progress.step, "update", &self.model.model));
        }
        let note = &mut |text: &str| observe(Event::Note(text));
        run.save(&self.config, &self.model, &self.optimizer, &mut self.progress, note)
    }
}
