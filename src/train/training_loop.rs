//! The training loop, for any objective.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context, Error, Result};
use mila_core::custom::catch;

use super::metrics::{MetricTable, NamedMetrics, StepReport, VALIDATION_PREFIX};
use super::non_finite;
use super::objective::{AsModule, Objective};
use super::options::TrainOptions;
use super::ranks::{Buckets, Totals};
use super::report::Reporter;
use super::session::Session;
use super::step::{Division, MicroBatch, Step, TrainingBuild, ValidationPass};
use crate::formats::folder::{self, Best};
use crate::io::progress::Progress;
use crate::io::signals::Signals;

/// A run that has ended, or has stopped where it was asked to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The run folder. Of several ranks, only the first is sure to know it.
    pub folder: PathBuf,
    /// The checkpoint with the lowest validation loss, if one was kept.
    pub best: Option<PathBuf>,
    /// Whether a signal or [`TrainOptions::interrupt`] stopped it early. There is then no `val_loss`.
    pub interrupted: bool,
    /// The steps done in all.
    pub steps: u64,
    /// The validation loss of the weights that were saved, if the objective validates.
    pub val_loss: Option<f64>,
    /// The seconds of training in all.
    pub elapsed_s: f64,
    /// The signal that this process caught, if any.
    pub(crate) signal: Option<u8>,
}

/// Whoever follows a run of a module `M`.
pub(crate) trait Observer<M> {
    fn progress(&mut self, progress: Progress<'_>);

    /// The first step follows. `from` steps are done, and this call stops at step `to`.
    fn start(&mut self, _folder: &Path, _from: u64, _to: u64) {}

    /// A step is done and logged. `Break` on any rank ends the run there.
    fn step(&mut self, report: &StepReport, module: &M) -> ControlFlow<()>;
}

/// Why a run does not take its next step.
#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Interrupt,
    Callback,
}

struct TrainingLoop<'a, O: Objective + ?Sized> {
    objective: &'a mut O,
    session: Session,
    options: &'a TrainOptions,
    observer: &'a mut dyn Observer<O::Module>,
    build: TrainingBuild,
    /// Whether the module is built for training. Validation and samples build it for evaluation.
    is_built: bool,
    /// The position in the run of the current micro-batch's first example, which decides dropout's masks.
    position: Arc<AtomicU64>,
    /// Among several ranks, from the first step on.
    buckets: Option<Buckets>,
    totals: Totals,
    step_metrics: MetricTable,
    validation_metrics: MetricTable,
    report: StepReport,
}

/// Takes the steps of `session`, and saves the result.
pub(crate) fn run<O: Objective + ?Sized>(
    objective: &mut O,
    session: Session,
    options: &TrainOptions,
    observer: &mut dyn Observer<O::Module>,
) -> Result<Outcome> {
    let share = session.spec.train.share_of(&options.ranks)?;
    let position = Arc::new(AtomicU64::new(0));
    let settings = share.build(&session.spec.device)?.seed(share.seed).dropout_position(position.clone());
    let training_loop = TrainingLoop {
        objective,
        session,
        options,
        observer,
        build: TrainingBuild { batch: share.batch, micro_batches: share.accumulate, settings },
        is_built: false,
        position,
        buckets: None,
        totals: Totals::default(),
        step_metrics: MetricTable::new(""),
        validation_metrics: MetricTable::new(VALIDATION_PREFIX),
        report: StepReport::default(),
    };
    training_loop.run()
}

fn is_due(step: u64, every: u64) -> bool {
    every > 0 && step.is_multiple_of(every)
}

impl<O: Objective + ?Sized> TrainingLoop<'_, O> {
    fn run(mut self) -> Result<Outcome> {
        let train = self.session.spec.train.clone();
        let from = self.session.state.step;
        let to = self.options.stop_after.map_or(train.steps, |stop| stop.clamp(from, train.steps));
        self.session.expect_ranks_to_agree(&self.options.ranks, to)?;
        let own_folder = self.session.folder.as_ref().map(|folder| folder.path());
        let path = own_folder.or(self.options.out.as_deref()).map(PathBuf::from).unwrap_or_default();
        let signals = self.catch_signals();
        self.observer.start(&path, from, to);

        let spec = &self.session.spec;
        let mut reporter =
            self.options.ranks.leads().then(|| {
                Reporter::start(&path, &spec.report, from, &mut |note| self.observer.progress(note))
            });
        let started = Instant::now();
        let earlier_s = self.session.state.elapsed_s;
        let mut flow = ControlFlow::Continue(());
        let mut stop = None;
        while self.session.state.step < to {
            stop = self.agree_on_stop(flow)?;
            if stop.is_some() {
                break;
            }
            self.step()?;
            let step = self.session.state.step;
            let mut is_best = false;
            if step == train.steps || is_due(step, train.eval_every) {
                is_best = self.validate_step()?;
                self.sample(reporter.as_mut());
            }
            if let Some(reporter) = &mut reporter {
                reporter.update_if_due(&mut |note| self.observer.progress(note));
            }
            self.session.state.elapsed_s = earlier_s + started.elapsed().as_secs_f64();
            self.report.elapsed_s = self.session.state.elapsed_s;
            if let Some(folder) = &mut self.session.folder {
                folder.log(&self.report)?;
            }
            flow = self.observer.step(&self.report, self.objective.module());
            if is_best || is_due(step, train.checkpoint_every) {
                self.save()?;
            }
        }
        self.save()?;
        if let Some(folder) = &self.session.folder {
            let note = &mut |text: &str| self.observer.progress(Progress::Note(text));
            folder.model.write_weights(self.objective.module().as_module(), note)?;
        }

        // This validation is not logged, so that a stop leaves the log as an unbroken run would write it.
        let interrupted = stop == Some(Stop::Interrupt);
        let state = self.session.state.clone();
        let mut val_loss = self.report.val_loss.filter(|_| !interrupted);
        if val_loss.is_none() && !interrupted {
            val_loss = self.validate(state.step == train.steps)?.loss;
        }
        let best = state.best.map(|best| folder::checkpoint_path(&path, best.step));
        Ok(Outcome {
            best: best.filter(|best| best.exists()),
            folder: path,
            interrupted,
            steps: state.step,
            val_loss,
            elapsed_s: state.elapsed_s,
            signal: signals.received(),
        })
    }

    /// Until now there was nothing to save, so a signal could simply end the process.
    fn catch_signals(&mut self) -> Signals {
        let signals = Signals::default();
        let announce = self.options.ranks.leads().then_some("stopping after this step, to save");
        if self.options.catch_signals
            && let Err(error) = signals.catch(&self.options.interrupt, announce)
        {
            self.observer.progress(Progress::Note(&format!("warning: Ctrl-C will not save: {error:#}")));
        }
        signals
    }

    /// All ranks stop if any one is asked to.
    fn agree_on_stop(&mut self, flow: ControlFlow<()>) -> Result<Option<Stop>> {
        let own = [self.options.interrupt.load(Relaxed), flow.is_break()];
        let asked = self.totals.sum(&self.options.ranks, own.map(f64::from))?;
        let mut reasons = [Stop::Interrupt, Stop::Callback].into_iter().zip(asked);
        Ok(reasons.find(|(_, ranks)| **ranks > 0.0).map(|(reason, _)| reason))
    }

    /// One update. In the steady state it allocates nothing.
    fn step(&mut self) -> Result<()> {
        if !self.is_built {
            catch(|| self.objective.build(&self.build))?;
            self.is_built = true;
            if self.buckets.is_none() {
                let module = self.objective.module();
                let has_blocks = module.as_language_model().is_some();
                let device = &self.session.spec.device;
                self.buckets = Buckets::new(module.as_module(), has_blocks, device, &self.options.ranks)?;
            }
        }
        let step = self.session.state.step + 1;
        if let Err(error) = catch(|| self.accumulate_gradients(step)) {
            return Err(self.save_before(error));
        }
        if let Some(buckets) = &mut self.buckets {
            buckets.finish()?;
        }

        let ranks = &self.options.ranks;
        let report = &mut self.report;
        let module = self.objective.module().as_module();
        report.val_loss = None;
        report.metrics.0.clear();
        report.loss = self.step_metrics.take(ranks, &mut report.metrics)?.context(
            "the objective logged no loss; call `micro.log(\"loss\", mean, count)` in its `backpropagate`",
        )?;
        self.step_metrics.take_routers(ranks, &mut self.totals, report)?;
        if !report.loss.is_finite() {
            return Err(non_finite::stop(step, "loss", module));
        }

        let train = &self.session.spec.train;
        let factor = train.schedule.factor(step, train.steps, train.optimizer.lr());
        // The device itself holds the update back if the gradients' norm is not finite.
        self.session.optimizer.step_scaled(factor)?;
        report.step = step;
        report.lr = factor * train.optimizer.lr();
        report.grad_norm = self.session.optimizer.grad_norm()?;
        if !report.grad_norm.is_finite() {
            return Err(non_finite::stop(step, "gradient", module));
        }
        self.session.state.step = step;
        self.session.is_saved = false;
        Ok(())
    }

    /// Has the objective load this rank's micro-batches of step `number`, and add their gradients.
    fn accumulate_gradients(&mut self, number: u64) -> Result<()> {
        let train = &self.session.spec.train;
        let ranks = &self.options.ranks;
        let first = (number - 1) * train.sequences();
        let own = ranks.share(train.sequences());
        let division = &Division {
            number,
            whole: first..first + train.sequences(),
            own: first + own.start..first + own.end,
            batch: self.build.batch,
            seed: train.seed,
        };

        let mut counts = None;
        let totals = &mut self.totals;
        self.objective.load(&mut Step { division, ranks, totals, logged_counts: &mut counts })?;
        self.report.tokens = counts.map(|counts| counts.tokens);
        self.report.targets = counts.map(|counts| counts.targets);

        for (index, examples) in division.micro_batches().enumerate() {
            self.position.store(examples.start, Relaxed);
            let metrics = &mut self.step_metrics;
            let buckets = self.buckets.as_mut();
            self.objective.backpropagate(&mut MicroBatch { division, index, examples, metrics, buckets })?;
        }
        Ok(())
    }

    /// Saves the steps that are done, so that an objective's `error` loses none of them.
    fn save_before(&mut self, error: Error) -> Error {
        let step = self.session.state.step;
        if step == 0 {
            return error;
        }
        match self.save() {
            Ok(()) => error.context(format!("stopped after step {step}, from which `--resume` carries on")),
            Err(unsaved) => error.context(format!("step {step} could not be saved ({unsaved:#})")),
        }
    }

    /// Adds a validation to the step's report. It says whether the loss is the lowest yet, in a run that keeps
    /// checkpoints on its way.
    fn validate_step(&mut self) -> Result<bool> {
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

    fn validate(&mut self, is_final: bool) -> Result<Validated> {
        self.is_built = false;
        let ranks = &self.options.ranks;
        let mut pass = ValidationPass {
            is_final,
            is_comparable: true,
            ranks,
            metrics: &mut self.validation_metrics,
            observe: &mut |progress| self.observer.progress(progress),
        };
        catch(|| self.objective.validate(&mut pass))?;
        let is_comparable = pass.is_comparable;
        let mut metrics = NamedMetrics::default();
        let loss = self.validation_metrics.take(ranks, &mut metrics)?;
        Ok(Validated { loss, metrics, is_comparable })
    }

    /// Adds samples of a language model to the page. It follows a validation, after which the module is built again.
    fn sample(&mut self, reporter: Option<&mut Reporter>) {
        let (Some(reporter), Some(model)) = (reporter, self.objective.module().as_language_model()) else {
            return;
        };
        let opening = &self.session.spec.opening;
        let observe = &mut |note: Progress<'_>| self.observer.progress(note);
        reporter.add_samples(self.session.state.step, |report| opening.page_samples(model, report), observe);
    }

    fn save(&mut self) -> Result<()> {
        let note = &mut |text: &str| self.observer.progress(Progress::Note(text));
        self.session.save(self.objective.module(), note)
    }
}

/// What a validation came to over all ranks.
struct Validated {
    loss: Option<f64>,
    metrics: NamedMetrics,
    /// Whether it covered the same data as the other validations of the run.
    is_comparable: bool,
}
