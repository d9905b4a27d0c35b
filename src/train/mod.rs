//! Training a model from a config.

mod checkpoint;
mod course;
mod figures;
mod non_finite;
mod origin;
mod resume;
mod run_folder;
mod run_model;
mod sample;
mod setup;
mod trainer;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use mila_core::Device;
pub(crate) use sample::Opening;
use serde::Serialize;

use crate::{Config, Event, LanguageModel, Ranks};

/// What [`train`] needs beside a config.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// The run folder. By default, a fresh one under `runs/`.
    pub out: Option<PathBuf>,
    /// A model to fine-tune. The architecture, the weights and the tokenizer are then its own.
    pub init: Option<PathBuf>,
    /// Whether to carry on from the latest checkpoint in `out`, or from the start if there is none.
    pub resume: bool,
    /// A step at which to save and stop. The schedule stays that of the whole run.
    pub stop_after: Option<u64>,
    /// Once this is set, from any thread, the run finishes its step, saves and stops.
    pub interrupt: Arc<AtomicBool>,
    /// The processes that divide each step's sequences. Each makes the same call.
    pub ranks: Ranks,
}

/// One line of `metrics.jsonl`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's number, from 1.
    pub step: u64,
    /// The mean cross-entropy over the step's targets, before its update.
    pub loss: f64,
    /// The optimizer's learning rate.
    pub lr: f64,
    /// The norm of all gradients, before clipping.
    pub grad_norm: f64,
    /// The seconds of training so far, validation and earlier calls included.
    pub elapsed_s: f64,
    /// With examples, the tokens of the step that are not padding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<usize>,
    /// With examples, those of them that the loss covers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub targets: Option<usize>,
    /// The validation loss after the update, where it was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    /// The routers' balance loss, as the mean over the MoE layers and without its weight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balance_loss: Option<f64>,
    /// The routers' z-loss, in the same way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub z_loss: Option<f64>,
    /// For each MoE layer, each expert's share of the choices.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expert_load: Vec<Vec<f32>>,
}

/// A run that has ended, or has stopped where it was asked to.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trained {
    /// The model as it was saved.
    pub model: LanguageModel,
    /// The run folder. Of several ranks, only the first is sure to know it.
    pub folder: PathBuf,
    /// The checkpoint with the lowest validation loss, if one was kept.
    pub best: Option<PathBuf>,
    /// Whether [`TrainOptions::interrupt`] stopped it early. There is then no `val_loss`.
    pub interrupted: bool,
    /// The steps done in all.
    pub steps: u64,
    /// The loss over the validation split, if there is one: over up to 2^20 tokens of it at the run's end, and over
    /// `train.eval_tokens` at an earlier stop.
    pub val_loss: Option<f64>,
    /// The seconds of training in all.
    pub elapsed_s: f64,
    pub(crate) opening: Opening,
    /// Whether it learnt to chat.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "the command suggests what to do next"))]
    pub(crate) on_chats: bool,
}

/// Trains as `config` says, writes the run folder, and tells `observe` of each step.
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
/// let (device, mut options) = (mila::default_device()?, TrainOptions::default());
/// options.out = Some(folder.path().join("run"));
/// options.stop_after = Some(2);
/// mila::train(&config, &options, &device, |_| {})?;
///
/// (options.resume, options.stop_after) = (true, None);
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
    options.ranks.leader_first(|| setup::prepare(config, options, device, &mut observe))?.run(&mut observe)
}
