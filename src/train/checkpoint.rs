//! Checkpoints: model folders that also hold what a run needs to carry on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use mila_core::Device;
use mila_core::quantize::Format;
use mila_nn::{Module, ModuleExt, Optimizer, StateDict};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::formats::folder::{self, Best, OPTIMIZER, PROGRESS};
use crate::formats::{read_safetensors, write_safetensors};
use crate::io::files::{self, checksums, owned};
use crate::tokenizer::files::TextFiles;

/// What the objective keeps, if anything.
const OBJECTIVE: &str = "objective.safetensors";

/// How far a run is: its `progress.json`. The data's position, the schedule and dropout all follow from the step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunState {
    pub step: u64,
    pub elapsed_s: f64,
    pub best: Option<Best>,
    /// The settings by which `best` was picked, unless that was by the loss.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub best_by: Value,
    /// The steps of the checkpoints that were the best by an earlier measure. They are never replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_bests: Vec<u64>,
    /// The steps of the older checkpoints that this one replaces.
    #[serde(default)]
    pub replaces: Vec<u64>,
    /// The integer math of `train.precision: "auto"`, if the processor that the run began on had any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auto_math: Option<Format>,
    /// What the code that set the run up needs to resume it, such as hashes of its data.
    #[serde(flatten)]
    pub setup: Map<String, Value>,
}

impl RunState {
    /// Has the next validation pick the best checkpoint, as the present one can't be compared with later ones.
    pub fn choose_best_anew(&mut self, why: &str, note: &mut dyn FnMut(&str)) {
        if let Some(Best { step, .. }) = self.best.take() {
            self.former_bests.push(step);
            note(&format!(
                "{why}, so the best is chosen anew; the checkpoint of step {step}, which was the best, stays"
            ));
        }
    }
}

/// What a checkpoint holds beside the run's state.
pub(super) struct Contents<'a> {
    pub config: &'a Value,
    pub module: &'a dyn Module,
    /// The tokenizer of a language model, and what goes with it.
    pub text: Option<&'a TextFiles>,
    pub optimizer: &'a Optimizer,
    pub objective: &'a StateDict,
}

/// Fills the empty `folder` with a checkpoint.
pub(super) fn write(folder: &Path, contents: &Contents<'_>, state: &RunState) -> Result<()> {
    folder::write_config(folder, contents.config)?;
    if let Some(text) = contents.text {
        text.write(folder)?;
    }
    // The master weights, whatever the storage format.
    write_safetensors(folder.join(folder::WEIGHTS), &contents.module.state_dict()?)?;
    write_safetensors(folder.join(OPTIMIZER), &contents.optimizer.state_dict()?)?;
    if !contents.objective.is_empty() {
        write_safetensors(folder.join(OBJECTIVE), contents.objective)?;
    }
    files::write_json(&folder.join(PROGRESS), state)?;
    let sums = checksums::list(folder, PROGRESS)?;
    files::write_atomically(&folder.join(checksums::SUMS), |out| Ok(out.write_all(sums.as_bytes())?))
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

pub(super) fn read_state(checkpoint: &Path) -> Result<RunState> {
    files::read_json(&checkpoint.join(PROGRESS))
}

pub(super) fn read_optimizer(checkpoint: &Path, device: &Device) -> Result<StateDict> {
    read_safetensors(checkpoint.join(OPTIMIZER), device)
}

pub(super) fn read_objective(checkpoint: &Path, device: &Device) -> Result<Option<StateDict>> {
    let file = checkpoint.join(OBJECTIVE);
    file.exists().then(|| read_safetensors(file, device)).transpose()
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
    /// For a run that carries on from `state`. A kill may have left checkpoints that were replaced already.
    pub fn of(run: &Path, state: &RunState) -> Result<Self> {
        Ok(Self { found: own_steps(run)?.iter().filter(|step| !state.replaces.contains(step)).count() })
    }

    /// The steps of the checkpoints that a new one replaces, with which the run has `keep` recent ones.
    pub fn replaced(&self, run: &Path, keep: usize, state: &RunState) -> Result<Vec<u64>> {
        let mut steps = own_steps(run)?;
        let most = (steps.len() + 1).saturating_sub(self.found);
        steps.truncate((steps.len() + 1).saturating_sub(keep));
        steps.retain(|&step| {
            state.best.is_none_or(|best| best.step != step) && !state.former_bests.contains(&step)
        });
        steps.truncate(most);
        Ok(steps)
    }
}

/// Deletes the checkpoints that the saved `state` replaces.
pub(super) fn prune(run: &Path, state: &RunState) -> Result<()> {
    let newer = folder::checkpoint_path(run, state.step);
    for &step in &state.replaces {
        owned::remove_checkpoint(&folder::checkpoint_path(run, step), &newer)
            .with_context(|| format!("can't prune {}", run.display()))?;
    }
    Ok(())
}
