//! Checkpoints: model folders that also hold what a run needs to carry on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use mila_core::Device;
use mila_nn::{ModuleExt, Optimizer, StateDict};
use serde::{Deserialize, Serialize};

use super::origin::Origin;
use crate::files::{self, checksums, owned};
use crate::store::folder::{self, Best, PROGRESS};
use crate::{Config, LanguageModel, read_safetensors, write_safetensors};

pub(super) const OPTIMIZER: &str = "optimizer.safetensors";

/// How far a run is. The data's position, the schedule and dropout all follow from the step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub step: u64,
    pub elapsed_s: f64,
    /// Of the training tokens.
    pub data_sha256: String,
    pub validation_sha256: String,
    pub best: Option<Best>,
    /// Whether the run began with a mila that has examples. A run keeps the defaults that it began with.
    #[serde(default)]
    pub began_with_examples: bool,
    /// The steps before the first epoch of examples, if the data is examples.
    #[serde(default)]
    pub examples_from: Option<u64>,
    /// The length that examples are packed to, where that is less than the sequence.
    #[serde(default)]
    pub packed_to: Option<usize>,
    /// What the run began from. Released runs did not record it.
    #[serde(default)]
    pub origin: Option<Origin>,
    /// The steps of the older checkpoints that this one replaces.
    #[serde(default)]
    pub replaces: Vec<u64>,
}

impl Progress {
    pub fn began_as_released(&self) -> bool {
        !self.began_with_examples
    }
}

/// Fills the empty `folder` with a checkpoint.
pub(super) fn write(
    folder: &Path,
    config: &Config,
    model: &LanguageModel,
    optimizer: &Optimizer,
    progress: &Progress,
) -> Result<()> {
    folder::write_config(folder, config)?;
    model.text.write(folder)?;
    // The masters, whatever the storage format.
    write_safetensors(folder.join(folder::WEIGHTS), &model.model.state_dict()?)?;
    write_safetensors(folder.join(OPTIMIZER), &optimizer.state_dict()?)?;
    files::write_json(&folder.join(PROGRESS), progress)?;
    checksums::write(folder, PROGRESS)
}

/// The latest checkpoint that passes its checksums. It warns of later ones, and fails if all are damaged.
pub(super) fn latest_sound(run: &Path, note: &mut dyn FnMut(&str)) -> Result<Option<PathBuf>> {
    let mut faults = Vec::new();
    for checkpoint in folder::checkpoints(run)?.into_iter().rev() {
        let Err(fault) = checksums::verify(&checkpoint, PROGRESS) else {
            for fault in faults {
                note(&format!("warning: {fault}; falling back to {}", checkpoint.display()));
            }
            return Ok(Some(checkpoint));
        };
        faults.push(format!("the checkpoint {} is damaged: {fault:#}", checkpoint.display()));
    }
    if let Some(fault) = faults.first() {
        bail!("{fault}; no earlier one is sound, so restore it, or start a new run with another `--out`");
    }
    Ok(None)
}

/// Renames the checkpoints after `sound`, which the run is about to write again. They stay, for the user to see to.
pub(super) fn set_damaged_aside(run: &Path, sound: &Path) -> Result<()> {
    for damaged in folder::checkpoints(run)?.iter().rev().take_while(|&checkpoint| checkpoint != sound) {
        owned::set_aside(damaged, "damaged")?;
    }
    Ok(())
}

/// What a checkpoint holds beside its model: the progress and the optimizer's state.
pub(super) fn read(checkpoint: &Path, device: &Device) -> Result<(Progress, StateDict)> {
    Ok((files::read_json(&checkpoint.join(PROGRESS))?, read_safetensors(checkpoint.join(OPTIMIZER), device)?))
}

/// Which checkpoints a run keeps: the latest few, the best, and never fewer than it found when it was resumed.
#[derive(Default)]
pub(super) struct Retention {
    found: usize,
}

/// The steps of the checkpoints in `run` that nobody else has written in, oldest first.
fn own_steps(run: &Path) -> Result<Vec<u64>> {
    let mut steps = folder::checkpoint_steps(run)?;
    steps.retain(|&step| owned::is_untouched_checkpoint(&folder::checkpoint_path(run, step)));
    Ok(steps)
}

impl Retention {
    /// For a run that carries on from `progress`. A kill may have left checkpoints that were replaced already.
    pub fn of(run: &Path, progress: &Progress) -> Result<Self> {
        Ok(Self { found: own_steps(run)?.iter().filter(|step| !progress.replaces.contains(step)).count() })
    }

    /// The steps of the checkpoints that a new one replaces, with which the run has `keep` recent ones.
    pub fn replaced(&self, run: &Path, keep: usize, best: Option<Best>) -> Result<Vec<u64>> {
        let mut steps = own_steps(run)?;
        let most = (steps.len() + 1).saturating_sub(self.found);
        steps.truncate((steps.len() + 1).saturating_sub(keep));
        steps.retain(|&step| best.is_none_or(|best| best.step != step));
        steps.truncate(most);
        Ok(steps)
    }
}

/// Deletes the checkpoints that the saved `progress` replaces.
pub(super) fn prune(run: &Path, progress: &Progress) -> Result<()> {
    let newer = folder::checkpoint_path(run, progress.step);
    let remove = |&step: &u64| owned::remove_checkpoint(&folder::checkpoint_path(run, step), &newer);
    progress.replaces.iter().try_for_each(remove).with_context(|| format!("can't prune {}", run.display()))
}
