//! Checkpoints: model folders that also hold what a run needs to carry on.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use mila_core::Device;
use mila_nn::{ModuleExt, Optimizer, StateDict};
use serde::{Deserialize, Serialize};

use crate::store::folder;
use crate::{Config, LanguageModel, files, read_safetensors, write_safetensors};

const OPTIMIZER: &str = "optimizer.safetensors";
const PROGRESS: &str = "progress.json";

/// How far a run is. The data's position, the schedule and dropout all follow from the step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Progress {
    pub step: u64,
    pub elapsed_s: f64,
    /// Of the training tokens.
    pub data_sha256: String,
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
    let draft = all.join("incomplete");
    let write = || -> Result<()> {
        if draft.exists() {
            fs::remove_dir_all(&draft)?;
        }
        fs::create_dir_all(&draft)?;
        folder::describe(&draft, config, &model.text)?;
        // The masters, whatever the storage format.
        write_safetensors(draft.join(folder::WEIGHTS), &model.model.state_dict()?)?;
        write_safetensors(draft.join(OPTIMIZER), &optimizer.state_dict()?)?;
        files::write_json(&draft.join(PROGRESS), progress)?;
        fs::rename(&draft, &target)?;
        files::sync_folder(&all);
        for old in folder::checkpoints(run)?.iter().rev().skip(config.train.keep_checkpoints) {
            // Renamed first, so that a half-deleted one is never taken for whole.
            fs::rename(old, &draft)?;
            fs::remove_dir_all(&draft)?;
        }
        Ok(())
    };
    write()
        .with_context(|| format!("can't save the checkpoint {}; earlier ones are unharmed", target.display()))
}

/// What a checkpoint holds beside its model: the progress and the optimizer's state.
pub(super) fn read(checkpoint: &Path, device: &Device) -> Result<(Progress, StateDict)> {
    Ok((files::read_json(&checkpoint.join(PROGRESS))?, read_safetensors(checkpoint.join(OPTIMIZER), device)?))
}
