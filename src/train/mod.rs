//! Training a model from a config.

mod checkpoint;
mod checksums;
mod figures;
mod memory;
mod non_finite;
mod resume;
mod run_folder;
mod setup;
mod trainer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
pub(crate) use memory::expect_to_fit;
use mila_core::Device;
use serde::Serialize;

use crate::{Config, Download, LanguageModel, Ranks};

/// What a run needs beside its config.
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

/// What a run tells its caller as it goes.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that a person would want to know, such as a download or a skipped file.
    Note(&'a str),
    /// A part of the model to fine-tune has arrived from the hub.
    Download(Download<'a>),
    /// A pass over much data has come this far.
    #[non_exhaustive]
    Preparing {
        /// What the pass does, such as `tokenizing`.
        task: &'a str,
        /// The bytes of the files that it has read.
        done: u64,
        /// Those of all. The last report of a pass has `done` equal to this.
        total: u64,
    },
    /// Everything is loaded.
    #[non_exhaustive]
    Start {
        /// The run folder.
        folder: &'a Path,
        /// The resolved config.
        config: &'a Config,
        /// The model's parameters, less any that are frozen.
        parameters: usize,
        /// The steps that were done before.
        from: u64,
        /// The step at which this call stops.
        to: u64,
    },
    /// A step is done.
    Step(&'a StepReport),
}

/// One line of `metrics.jsonl`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// From 1.
    pub step: u64,
    /// The mean cross-entropy over the step's targets, before its update.
    pub loss: f64,
    /// The optimizer's learning rate.
    pub lr: f64,
    /// Before clipping.
    pub grad_norm: f64,
    /// The seconds of training so far, validation and earlier calls included.
    pub elapsed_s: f64,
    /// After the update, where it was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    /// The mean over the MoE layers, unweighted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balance_loss: Option<f64>,
    /// The mean over the MoE layers, unweighted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub z_loss: Option<f64>,
    /// For each MoE layer, each expert's share of the choices.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expert_load: Vec<Vec<f32>>,
}

/// A run that has ended, or has stopped where it was asked to.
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
    /// The loss over the validation split, up to its first 2^20 targets, if there is one.
    pub val_loss: Option<f64>,
    /// The seconds of training in all.
    pub elapsed_s: f64,
    /// The first tokens of the training data: a prompt that the model surely knows.
    pub(crate) opening: Vec<u32>,
    /// Whether it learnt to answer prompts, and not to go on with text.
    pub(crate) answers: bool,
}

/// Trains as `config` says, writes the run folder, and tells `observe` of each step.
///
/// The same config gives the same bits, at any thread count and however often the run is resumed.
pub fn train(
    config: &Config,
    options: &TrainOptions,
    device: &Device,
    mut observe: impl FnMut(Event<'_>),
) -> Result<Trained> {
    // Rank 0 takes the folder and fills the caches, which the others then read.
    options.ranks.leader_first(|| setup::prepare(config, options, device, &mut observe))?.run(&mut observe)
}
