//! The training loop, for any objective.

mod update;
mod validation;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use mila_core::custom::catch;
use mila_core::quantize::Format;
use mila_nn::{Build, Counts};

use super::metrics::{MetricTable, StepReport, VALIDATION_PREFIX};
use super::objective::{AsModule, Objective};
use super::options::TrainOptions;
use super::ranks::Buckets;
use super::ranks::status::{Status, StatusExchange};
use super::report::Reporter;
use super::session::Session;
use super::statistics::Statistics;
use super::step::{Preparation, TrainingBuild};
use crate::formats::folder;
use crate::io::progress::Progress;
use crate::io::signals::Signals;

/// A run that has ended, or has stopped where it was asked to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The run folder. Of several ranks, only the first is sure to know it.
    pub folder: PathBuf,
    /// The checkpoint that validated best, if one was kept.
    pub best: Option<PathBuf>,
    /// Whether a signal or [`TrainOptions::interrupt`] stopped it early. There is then no `val_loss`.
    pub interrupted: bool,
    /// Whether `train.early_stop` ended it.
    pub stopped_early: bool,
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
    statistics: Statistics,
    exchange: StatusExchange,
    /// Whether the ranks have agreed that the objective failed. The weights are then still those of the last step.
    objective_failed: bool,
    callback_panic: Option<Error>,
    /// What the objective has logged of the current step.
    logged_counts: Option<Counts>,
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
    let position = Arc::new(AtomicU64::new(Build::NOT_IN_A_STEP));
    let auto_math = session.state.auto_math.and_then(Format::integers);
    let settings = share
        .build_with(&session.spec.device, auto_math)?
        .seed(share.seed)
        .dropout_position(position.clone());
    let training_loop = TrainingLoop {
        objective,
        session,
        options,
        observer,
        build: TrainingBuild {
            batch: share.batch,
            micro_batches: share.accumulate,
            settings,
            was_used: false.into(),
        },
        is_built: false,
        position,
        buckets: None,
        statistics: Statistics::default(),
        exchange: StatusExchange::default(),
        objective_failed: false,
        callback_panic: None,
        logged_counts: None,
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
        self.prepare()?;
        let signals = self.catch_signals();
        self.observer.start(&path, from, to);

        let spec = &self.session.spec;
        let mut reporter =
            self.options.ranks.leads().then(|| {
                Reporter::start(&path, &spec.report, from, &mut |note| self.observer.progress(note))
            });
        let stop = match self.take_steps(to, reporter.as_mut()) {
            Ok(stop) => stop,
            Err(error) if self.objective_failed => return Err(self.save_before(error)),
            Err(error) => return Err(error),
        };
        self.save()?;
        if let Some(folder) = &self.session.folder {
            let note = &mut |text: &str| self.observer.progress(Progress::Note(text));
            folder.model.write_weights(self.objective.module().as_module(), note)?;
        }

        // This validation is not logged, so that a stop leaves the log as an unbroken run would write it.
        let interrupted = stop.interrupted;
        let state = self.session.state.clone();
        let mut val_loss = self.report.val_loss.filter(|_| !interrupted);
        if val_loss.is_none() && !interrupted {
            val_loss = self.validate(state.step == train.steps)?.loss;
        }
        if let Some(panic) = self.callback_panic.take() {
            return Err(panic);
        }
        let best = state.best.map(|best| folder::checkpoint_path(&path, best.step));
        Ok(Outcome {
            best: best.filter(|best| best.exists()),
            folder: path,
            interrupted,
            stopped_early: state.step < train.steps && self.has_stopped_improving(),
            steps: state.step,
            val_loss,
            elapsed_s: state.elapsed_s,
            signal: signals.received(),
        })
    }

    /// Has the objective do what comes before the steps, which counts as time of training.
    fn prepare(&mut self) -> Result<()> {
        let started = Instant::now();
        let train = &self.session.spec.train;
        let mut preparation = Preparation {
            build: &self.build,
            steps: self.session.state.step + 1..=train.steps,
            step_size: train.sequences(),
            saved: self.session.objective_state.take(),
            ranks: &self.options.ranks,
            exchange: &mut self.exchange,
            observe: &mut |progress| self.observer.progress(progress),
        };
        let outcome = catch(|| self.objective.prepare(&mut preparation));
        self.agree(outcome, Status::default())?;
        self.build.was_used.set(false);
        if self.session.state.step < self.session.spec.train.steps {
            self.session.state.elapsed_s += started.elapsed().as_secs_f64();
        }
        Ok(())
    }

    /// Steps, validates, logs and saves up to step `to`, or until any rank is asked to stop. It says which request did.
    fn take_steps(&mut self, to: u64, mut reporter: Option<&mut Reporter>) -> Result<Status> {
        let train = self.session.spec.train.clone();
        let started = Instant::now();
        let earlier_s = self.session.state.elapsed_s;
        let first_step = self.session.state.step + 1;
        let mut stopped_by_callback = false;
        while self.session.state.step < to && !self.has_stopped_improving() {
            let division = self.divide_next_step();
            let loaded = catch(|| self.load(&division));
            let interrupted = self.options.interrupt.load(Relaxed);
            let any = self.agree(loaded, Status { interrupted, stopped_by_callback, ..Status::default() })?;
            if any.interrupted || any.stopped_by_callback {
                return Ok(any);
            }
            self.statistics.remember()?;
            if let Err(error) = self.update(&division) {
                return self.statistics.restore().and(Err(error));
            }
            self.statistics.average(&self.options.ranks)?;

            let step = division.number;
            let mut is_best = Ok(false);
            if step == train.steps || is_due(step, train.eval_every) {
                is_best = self.validate_step();
                match is_best {
                    Ok(_) => self.sample(reporter.as_deref_mut()),
                    // The step itself is sound, so it is logged, and then saved.
                    Err(_) if self.objective_failed => {}
                    Err(error) => return Err(error),
                }
            }
            if let Some(reporter) = &mut reporter {
                reporter.update_if_due(&mut |note| self.observer.progress(note));
            }
            self.session.state.elapsed_s = earlier_s + started.elapsed().as_secs_f64();
            self.report.elapsed_s = self.session.state.elapsed_s;
            if let Some(folder) = &mut self.session.folder {
                folder.log(&self.report)?;
            }
            let is_best = is_best?;
            self.report.best_step = self.session.state.best.map(|best| best.step);
            if self.report.grad_norm == 0.0 && step == first_step {
                let warning = format!(
                    "warning: every gradient of step {step} is 0; does the objective run a backward pass?"
                );
                self.observer.progress(Progress::Note(&warning));
            }

            stopped_by_callback = self.call_back().is_break();
            if is_best || is_due(step, train.checkpoint_every) {
                self.save()?;
            }
        }
        Ok(Status::default())
    }

    /// Shows the step to the observer. A panic there stops the run as `Break` would, and is returned once it is saved.
    fn call_back(&mut self) -> ControlFlow<()> {
        catch(|| Ok(self.observer.step(&self.report, self.objective.module()))).unwrap_or_else(|panic| {
            let step = self.report.step;
            self.callback_panic =
                Some(panic.context(format!("a callback stopped the run at step {step}, which is saved")));
            ControlFlow::Break(())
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

    /// Tells the other ranks of the `outcome` of the objective's code here, and of `own`. It gives what holds for any
    /// rank, and fails on all if the objective has failed on any.
    fn agree(&mut self, outcome: Result<()>, own: Status) -> Result<Status> {
        let any = self.exchange.agree(&self.options.ranks, Status { failed: outcome.is_err(), ..own });
        self.objective_failed = any.as_ref().is_ok_and(|any| any.failed);
        outcome?;
        ensure!(!self.objective_failed, "the objective failed on another rank, whose error says why");
        any
    }

    /// Saves the steps that are done, so that the objective's `error` loses none of them.
    fn save_before(&mut self, error: Error) -> Error {
        let step = self.session.state.step;
        if step == 0 {
            return error;
        }
        let saved = self.save();
        // A launcher ends all ranks as soon as one exits, so the others wait for rank 0.
        let _ = self.options.ranks.barrier();
        match saved {
            Ok(()) if !self.options.ranks.leads() => error,
            Ok(()) => error.context(format!("stopped after step {step}, from which `--resume` carries on")),
            Err(unsaved) => error.context(format!("step {step} could not be saved ({unsaved:#})")),
        }
    }

    fn save(&mut self) -> Result<()> {
        let note = &mut |text: &str| self.observer.progress(Progress::Note(text));
        self.session.save(self.objective, note)
    }
}
