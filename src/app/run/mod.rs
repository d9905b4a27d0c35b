//! Training the language model that a config describes.

mod fit;
mod origin;
mod resume;
mod room;
mod setup;
mod state;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mila_core::Device;
use mila_nn::ModuleExt;

use super::config::Config;
use super::event::{Event, relay};
use crate::io::progress::Progress;
use crate::model::LanguageModel;
use crate::train::report::ReportConfig;
use crate::train::sample::Opening;
use crate::train::training_loop::{self, Observer};
use crate::train::{StepReport, TrainOptions};

/// A run that has ended, or has stopped where it was asked to.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trained {
    /// The model as it was saved.
    pub model: LanguageModel,
    /// The run folder. Of several ranks, only the first is sure to know it.
    pub folder: PathBuf,
    /// The checkpoint that validated best, if one was kept.
    pub best: Option<PathBuf>,
    /// Whether [`TrainOptions::interrupt`] stopped it early. There is then no `val_loss`.
    pub interrupted: bool,
    /// Whether `train.early_stop` ended it.
    pub stopped_early: bool,
    /// The steps done in all.
    pub steps: u64,
    /// The loss over the validation split, if there is one: over up to 2^20 tokens of it at the run's end, and over
    /// `train.eval_tokens` at an earlier stop.
    pub val_loss: Option<f64>,
    /// The seconds of training in all.
    pub elapsed_s: f64,
    /// The config, with all that it left open settled.
    pub(crate) config: Config,
    pub(crate) opening: Opening,
    /// The signal that this process caught, if any.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "the command's exit status names it"))]
    pub(crate) signal: Option<u8>,
    /// Whether it learnt to chat.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "the command suggests what to do next"))]
    pub(crate) on_chats: bool,
}

/// Trains as `config` says, writes the run folder, and tells `observe` of each step.
///
/// The loss is that of `train.objective`. To stop the run from `observe`, set [`TrainOptions::interrupt`]. For another
/// kind of module or of data, use a [`Trainer`](crate::Trainer).
///
/// The same config gives the same bits, at any thread count and however often the run is resumed. Bad input is
/// refused before any folder is made.
///
/// This run stops halfway, and is then carried on:
///
/// ```
/// use mila::{Config, DataSource, Event, TrainOptions};
///
/// let folder = tempfile::tempdir()?;
/// let text = folder.path().join("notes.txt");
/// std::fs::write(&text, "the cat sat on the mat. ".repeat(20))?;
/// let mut config = Config::from_json(
///     r#"{"model": {"width": 16, "layers": 1}, "train": {"steps": 4, "batch": 2, "sequence": 8}}"#,
/// )?;
/// config.data.train = vec![DataSource::Path(text)];
///
/// let device = mila::default_device()?;
/// let mut options = TrainOptions::default();
/// options.out = Some(folder.path().join("run"));
/// options.stop_after = Some(2);
/// mila::train(&config, &options, &device, |_| {})?;
///
/// options.resume = true;
/// options.stop_after = None;
/// let mut steps = Vec::new();
/// let trained = mila::train(&config, &options, &device, |event| {
///     if let Event::Step(report) = event {
///         steps.push(report.step);
///     }
/// })?;
/// assert_eq!(steps, [3, 4]);
/// assert!(trained.val_loss.is_some() && trained.folder.join("model.safetensors").exists());
/// # Ok::<(), mila::Error>(())
/// ```
pub fn train(
    config: &Config,
    options: &TrainOptions,
    device: &Device,
    mut observe: impl FnMut(Event<'_>),
) -> Result<Trained> {
    // Rank 0 takes the folder and fills the caches, which the others then read.
    let ready =
        options.ranks.leader_first(|| setup::prepare(config, options, device, &mut relay(&mut observe)))?;
    let setup::Ready { mut objective, session, config, opening, epochs, on_chats } = ready;
    let trainable = objective.module().model().trainable_count();
    let mut events = Events { observe, config: &config, trainable, epochs };
    let outcome = training_loop::run(&mut *objective, session, options, &mut events)?;
    Ok(Trained {
        model: objective.module().clone(),
        folder: outcome.folder,
        best: outcome.best,
        interrupted: outcome.interrupted,
        stopped_early: outcome.stopped_early,
        steps: outcome.steps,
        val_loss: outcome.val_loss,
        elapsed_s: outcome.elapsed_s,
        config,
        opening,
        signal: outcome.signal,
        on_chats,
    })
}

/// Tells the caller of [`train`] what the training loop does.
struct Events<'a, F> {
    observe: F,
    config: &'a Config,
    trainable: usize,
    epochs: f64,
}

impl<F: FnMut(Event<'_>)> Observer<LanguageModel> for Events<'_, F> {
    fn progress(&mut self, progress: Progress<'_>) {
        relay(&mut self.observe)(progress);
    }

    fn start(&mut self, folder: &Path, from: u64, to: u64) {
        let Self { config, trainable, epochs, .. } = *self;
        (self.observe)(Event::Start { folder, config, trainable, epochs, from, to });
    }

    fn step(&mut self, report: &StepReport, _: &LanguageModel) -> ControlFlow<()> {
        (self.observe)(Event::Step(report));
        ControlFlow::Continue(())
    }
}

impl Trained {
    /// The run's `report.prompts`, or else a prompt from the training data, each with up to `max_tokens` that the model
    /// adds to it at `report.temperature`. The model needs a tokenizer.
    pub fn sample(&mut self, max_tokens: usize) -> Result<String> {
        self.sample_as(&ReportConfig { sample_tokens: max_tokens, ..self.config.report.clone() })
    }

    pub(crate) fn sample_as(&mut self, report: &ReportConfig) -> Result<String> {
        let tokenizer =
            self.model.tokenizer().context("the model has no tokenizer, so it writes no text")?.clone();
        let samples = self.opening.continue_with(&mut self.model, report, !self.opening.on_examples)?;
        let texts = samples.into_iter().map(|(prompt, new)| tokenizer.decode(&[prompt, new.ids].concat()));
        Ok(Vec::from_iter(texts).join("\n\n"))
    }
}
