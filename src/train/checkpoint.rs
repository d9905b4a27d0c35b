//! Checkpoints: model folders that also hold what a run needs to carry on.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use mila_core::Device;
use mila_nn::{ModuleExt, Optimizer, StateDict};
use serde::{Deserialize, Serialize};

use super::checksums;
use crate::store::folder::{self, Best, PROGRESS};
use crate::{Config, LanguageModel, files, read_safetensors, write_safetensors};

const OPTIMIZER: &str = "optimizer.safetensors";
/// A checkpoint's name while it is being written or deleted.
const DRAFT: &str = "incomplete";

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
}

impl Progress {
    pub fn began_as_released(&self) -> bool {
        !self.began_with_examples
    }
}

fn remove_if_there(folder: &Path) -> Result<()> {
    Ok(if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }?)
}

/// Writes a checkpoint under another name and renames it, so that it is whole or absent, and prunes old ones.
pub(super) fn save(
    run: &Path,
    config: &Config,
    model: &LanguageModel,
    optimizer: &Optimizer,
    progress: &Progress,
) -> Result<()> {
    let (all, target) = (run.join(folder::CHECKPOINTS), folder::checkpoint_path(run, progress.step));
    let draft = all.join(DRAFT);
    let write = || -> Result<()> {
        remove_if_there(&draft)?;
        fs::create_dir_all(&draft)?;
        folder::describe(&draft, config, &model.text)?;
        // The masters, whatever the storage format.
        write_safetensors(draft.join(folder::WEIGHTS), &model.model.state_dict()?)?;
        write_safetensors(draft.join(OPTIMIZER), &optimizer.state_dict()?)?;
        files::write_json(&draft.join(PROGRESS), progress)?;
        checksums::write(&draft, PROGRESS)?;
        fs::rename(&draft, &target)?;
        [&all, run].into_iter().for_each(files::sync_folder);
        Ok(())
    };
    // On a full disk, the draft is what can be spared.
    write().inspect_err(|_| drop(remove_if_there(&draft))).with_context(|| {
        format!(
            "can't save the checkpoint {}; earlier ones are unharmed, and `--resume` carries on from them",
            target.display()
        )
    })?;
    prune(run, config, progress)
}

/// Deletes all but the latest few checkpoints and the best.
pub(super) fn prune(run: &Path, config: &Config, progress: &Progress) -> Result<()> {
    let draft = run.join(folder::CHECKPOINTS).join(DRAFT);
    let best = progress.best.map(|best| folder::checkpoint_path(run, best.step));
    let delete = || -> Result<()> {
        remove_if_there(&draft)?;
        let all = folder::checkpoints(run)?;
        for old in
            all.iter().rev().skip(config.train.keep_checkpoints).filter(|&old| Some(old) != best.as_ref())
        {
            // Renamed first, so that a half-deleted one is never taken for whole.
            fs::rename(old, &draft)?;
            fs::remove_dir_all(&draft)?;
        }
        Ok(())
    };
    delete().with_context(|| format!("can't delete old checkpoints in {}", run.display()))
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
        let aside = damaged.with_extension("damaged");
        remove_if_there(&aside)
            .and_then(|()| Ok(fs::rename(damaged, aside)?))
            .with_context(|| format!("can't set {} aside", damaged.display()))?;
    }
    Ok(())
}

/// What a checkpoint holds beside its model: the progress and the optimizer's state.
pub(super) fn read(checkpoint: &Path, device: &Device) -> Result<(Progress, StateDict)> {
    Ok((files::read_json(&checkpoint.join(PROGRESS))?, read_safetensors(checkpoint.join(OPTIMIZER), device)?))
}
