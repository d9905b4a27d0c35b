//! The trainer, as a program with an objective of its own uses it.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mila_core::Device;
use mila_nn::{Depth, InitSpec, LoadOptions, Module, ModuleExt, json};
use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::config::TrainConfig;
use super::metrics::StepReport;
use super::objective::{AsModule, Objective};
use super::options::TrainOptions;
use super::registry::ObjectiveConfig;
use super::report::ReportConfig;
use super::resume;
use super::sample::Opening;
use super::session::{Common, RunSpec, Session, StartingPoint};
use super::training_loop::{self, Observer, Outcome};
use crate::formats::{folder, read_safetensors, serialize_safetensors};
use crate::io::progress::Progress;

/// Trains any [`Objective`]. It owns gradient accumulation, clipping, the learning-rate schedule, validation,
/// checkpoints, resuming, ranks, signals, the log and the page.
///
/// [`train`](crate::train) runs the same loop on a language model that a config describes. Use this for any other
/// module or data. Here a linear layer learns `y = 3x`:
///
/// ```
/// use std::ops::ControlFlow;
///
/// use mila::nn::{Linear, LinearConfig, OptimizerConfig};
/// use mila::{MicroBatch, Objective, Result, TrainConfig, TrainOptions, Trainer, TrainingBuild, prelude::*};
///
/// struct Regression {
///     linear: Linear,
///     inputs: Vec<f32>,
///     device: Device,
/// }
///
/// impl Objective for Regression {
///     type Module = Linear;
///
///     fn module(&mut self) -> &mut Linear {
///         &mut self.linear
///     }
///
///     fn build(&mut self, build: &TrainingBuild) -> Result<()> {
///         self.linear.build(build.for_input([build.batch(), 1]))?;
///         Ok(())
///     }
///
///     fn backpropagate(&mut self, micro: &mut MicroBatch) -> Result<()> {
///         let xs: Vec<f32> = micro.shuffled(self.inputs.len()).map(|index| self.inputs[index]).collect();
///         let column = |values: &[f32]| Tensor::from_slice(values, [xs.len(), 1], &self.device);
///         let x = column(&xs)?;
///         let mut y = column(&xs)?;
///         self.linear.forward(&x, &mut y)?;
///
///         let errors: Vec<f32> = y.to_vec::<f32>()?.iter().zip(&xs).map(|(y, x)| y - 3.0 * x).collect();
///         let squares: f32 = errors.iter().map(|error| error * error).sum();
///         micro.log("loss", f64::from(squares) / xs.len() as f64, xs.len())?;
///
///         let mut y_grad = column(&errors)?;
///         y_grad.scale(2.0 / xs.len() as f64 * micro.share())?;
///         self.linear.backward(&x, &y_grad, Gradient::Overwrite(&mut y))
///     }
/// }
///
/// let device = mila::default_device()?;
/// let linear = Linear::new(LinearConfig::new(1, 1), &device)?;
/// let mut objective = Regression { linear, inputs: vec![-1.0, 0.5, 1.0, 2.0], device };
///
/// let mut train = TrainConfig::default();
/// train.optimizer = OptimizerConfig::adamw(0.1);
/// let mut options = TrainOptions::default();
/// # let folder = tempfile::tempdir()?;
/// options.out = Some(folder.path().join("run"));
///
/// let outcome = Trainer::new(&mut objective, &train, &options)
///     .on_step(|report, _| if report.loss < 1e-3 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
///     .run()?;
/// assert!(outcome.steps < train.steps && outcome.folder.join("report.html").exists());
/// # Ok::<(), mila::Error>(())
/// ```
#[must_use = "a trainer does nothing until it is run"]
pub struct Trainer<'a, O: Objective + ?Sized> {
    objective: &'a mut O,
    train: TrainConfig,
    options: TrainOptions,
    report: ReportConfig,
    settings: Option<serde_json::Result<Value>>,
    callbacks: Callbacks<'a, O::Module>,
}

type OnStep<'a, M> = Box<dyn FnMut(&StepReport, &M) -> ControlFlow<()> + 'a>;

struct Callbacks<'a, M> {
    on_step: Vec<OnStep<'a, M>>,
    on_note: Box<dyn FnMut(&str) + 'a>,
}

impl<M> Observer<M> for Callbacks<'_, M> {
    fn progress(&mut self, progress: Progress<'_>) {
        if let Progress::Note(text) = progress {
            (self.on_note)(text);
        }
    }

    fn step(&mut self, report: &StepReport, module: &M) -> ControlFlow<()> {
        let mut flow = ControlFlow::Continue(());
        for callback in &mut self.on_step {
            if callback(report, module).is_break() {
                flow = ControlFlow::Break(());
            }
        }
        flow
    }
}

impl<'a, O: Objective + ?Sized> Trainer<'a, O> {
    /// A step takes `train.batch * train.accumulate` examples. The keys about tokens, which are `sequence`,
    /// `mask_documents` and `eval_tokens`, are left to the objective.
    pub fn new(objective: &'a mut O, train: &TrainConfig, options: &TrainOptions) -> Self {
        // A closed stderr must not end the run.
        let on_note = Box::new(|text: &str| drop(writeln!(std::io::stderr(), "{text}")));
        Self {
            objective,
            train: train.clone(),
            options: options.clone(),
            report: ReportConfig::default(),
            settings: None,
            callbacks: Callbacks { on_step: Vec::new(), on_note },
        }
    }

    /// Adds a callback, which sees each step once it is logged, and the module. `Break`, on any rank, has the run save
    /// and stop there.
    pub fn on_step(mut self, callback: impl FnMut(&StepReport, &O::Module) -> ControlFlow<()> + 'a) -> Self {
        self.callbacks.on_step.push(Box::new(callback));
        self
    }

    /// Takes the notes for people, such as that a checkpoint is damaged, which otherwise go to stderr.
    pub fn on_note(mut self, callback: impl FnMut(&str) + 'a) -> Self {
        self.callbacks.on_note = Box::new(callback);
        self
    }

    /// How often the page is written, and whether TensorBoard's events are too.
    pub fn report(mut self, report: ReportConfig) -> Self {
        self.report = report;
        self
    }

    /// What else decides the run, such as the loss's own settings or a hash of the data. It is saved as
    /// `train.objective` in `config.json`, and a resume with other settings is refused.
    pub fn settings(mut self, settings: &impl Serialize) -> Self {
        self.settings = Some(serde_json::to_value(settings));
        self
    }

    /// Trains, and leaves the module with the weights that were saved. Parameters that have no values yet are
    /// initialized from `train.seed`, and a resumed run loads them all from its checkpoint.
    pub fn run(mut self) -> Result<Outcome> {
        let ranks = self.options.ranks.clone();
        // Rank 0 takes the folder and checks the checkpoint, which the others then read.
        let session = ranks.leader_first(|| self.begin())?;
        training_loop::run(self.objective, session, &self.options, &mut self.callbacks)
    }

    fn begin(&mut self) -> Result<Session> {
        self.check()?;
        let device = device_of(self.objective.module().as_module())?;
        self.train.build(&device)?;
        let start = StartingPoint::find(&self.options, &mut self.callbacks.on_note)?;
        let before = start.checkpoint.as_deref().map(saved_train_section).transpose()?;
        if let Some((train, _)) = &before {
            self.train.keep_warmup_of(train);
        }
        self.settle_steps()?;
        let config = self.config()?;
        if let Some((train, settings)) = before {
            let before = json!({"train": train_section(&train, settings)});
            resume::expect_same(&before, &config, &["train"], &mut self.callbacks.on_note)?;
        }

        let mut state = start.state()?.unwrap_or_default();
        let examples = json!(self.objective.dataset_size());
        if let Some(before) = state.setup.insert("dataset_size".into(), examples.clone()) {
            ensure!(
                before == examples,
                "can't resume: the objective's `dataset_size` was {before} and is now {examples}; restore the data, or \
                 start a new run"
            );
        }

        let module = self.objective.module().as_module();
        self.train.freeze(module)?;
        match &start.checkpoint {
            Some(checkpoint) => {
                let weights = read_safetensors(checkpoint.join(folder::WEIGHTS), &device)?;
                module.load_state_dict(&weights, &LoadOptions::strict()).context(
                    "can't resume: the module is not that of the checkpoint; change it back, or start a new run",
                )?;
            }
            None => module.init_weights(&InitSpec::new(self.train.seed))?,
        }
        module.prefetch_weights()?;
        module.clear_gradients()?;

        let mut hash = Sha256::new();
        if self.options.ranks.count() > 1 {
            serialize_safetensors(&module.state_dict()?, &mut hash)?;
        }
        let common = Common {
            what: "their first weights",
            value: format!("{:x}", hash.finalize()),
            advice: "make the module with `declare`, so that the trainer initializes it, or load the same weights",
        };
        let opening = Opening { ids: Vec::new(), on_examples: false, seed: self.train.seed };
        let spec = RunSpec {
            score_data: None,
            train: self.train.clone(),
            report: self.report.clone(),
            config,
            device,
            opening,
            common,
        };
        Session::begin(start, spec, state, module, &self.options, &mut self.callbacks.on_note)
    }

    fn check(&self) -> Result<()> {
        self.train.check()?;
        self.train.share_of(&self.options.ranks)?;
        self.report.check()?;
        ensure!(
            self.options.init.is_none(),
            "a `Trainer` starts from the weights that its objective's module has; load them there, and leave \
             `init` unset"
        );
        ensure!(
            self.train.objective == ObjectiveConfig::default(),
            "a `Trainer` trains the objective that it is given, but `train.objective` names `{}`; leave that out, or \
             call `mila::train`",
            self.train.objective.kind()
        );
        ensure!(
            self.train.score.is_none(),
            "`train.score` is for `mila::train`; log the score in the objective's `validate`, and name it in `train.best`"
        );
        Ok(())
    }

    fn settle_steps(&mut self) -> Result<()> {
        self.train.prefer_changed_steps();
        let examples = self.objective.dataset_size();
        ensure!(
            examples.is_some() || self.train.epochs.is_none(),
            "`train.epochs` needs the objective's `dataset_size`; give it one, or set `train.steps`"
        );
        ensure!(examples != Some(0), "the objective's data set is empty");
        self.train.settle_steps(examples.unwrap_or(0) as f64 / self.train.sequences() as f64);
        Ok(())
    }

    /// What is saved as `config.json`.
    fn config(&mut self) -> Result<Value> {
        let settings = self.settings.take().transpose().context("can't save the objective's settings")?;
        let train = train_section(&self.train, settings);
        let module = self.objective.module();
        if let Some(model) = module.as_language_model() {
            return Ok(json!({"model": model.model().config(), "train": train, "report": self.report}));
        }
        self.report.sample_tokens = 0;
        let module = module.as_module();
        let module = json!({"type": module.kind(), "parameters": module.parameter_count()});
        Ok(json!({"module": module, "train": train, "report": self.report}))
    }
}

fn device_of(module: &dyn Module) -> Result<Device> {
    let parameters = module.named_parameters(Depth::All);
    let (_, first) = parameters.first().context("the objective's module has no parameters to train")?;
    Ok(first.spec().device)
}

/// The keys of `train` that the trainer reads, with the objective's own `settings`.
fn train_section(train: &TrainConfig, settings: Option<Value>) -> Value {
    let mut section = json!(train);
    if let Some(keys) = section.as_object_mut() {
        keys.retain(|key, _| {
            !["objective", "sequence", "mask_documents", "eval_tokens", "score"].contains(&key.as_str())
        });
        keys.extend(settings.map(|settings| ("objective".into(), settings)));
    }
    section
}

/// Reads back what [`train_section`] gave a checkpoint.
fn saved_train_section(checkpoint: &Path) -> Result<(TrainConfig, Option<Value>)> {
    let mut section = folder::read_raw_config(checkpoint)?["train"].take();
    let settings = section.as_object_mut().and_then(|keys| keys.shift_remove("objective"));
    let train = json::parse(&section).with_context(|| format!("in `train` of {}", checkpoint.display()))?;
    Ok((train, settings))
}
