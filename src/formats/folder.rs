//! A model folder of mila's own: a run, or one of its checkpoints.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mila_core::Device;
use mila_nn::{ModelConfig, Module, ModuleExt, StateDict, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::tensor_file::{read_safetensors, write_safetensors};
use super::version;
pub(crate) use crate::io::files::owned::CONFIG;
use crate::io::files::{self, checksums, owned};
use crate::io::secrets::hide_secrets;
use crate::tokenizer::files::SOURCE_CONFIG;

pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const OPTIMIZER: &str = "optimizer.safetensors";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const PROGRESS: &str = "progress.json";
pub(crate) const METRICS: &str = "metrics.jsonl";

/// Which files of a hub model to fetch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    Config,
    Everything,
}

/// The model in a folder of any format. The weights have our names, and are not read yet.
pub(crate) struct Contents {
    pub model: ModelConfig,
    pub weights: StateDict,
    /// transformers' `model_type` of the model that it began as, if any.
    pub origin: Option<String>,
    /// The config of the run that made it, as it is written, if mila made it.
    pub run: Option<Value>,
    /// How training here differs from training where the model came from.
    pub training_notes: Vec<String>,
    /// What mila leaves out of the model.
    pub notes: Vec<String>,
}

pub(crate) fn read(folder: &Path, device: &Device) -> Result<Contents> {
    let run = read_raw_config(folder)?;
    ensure!(
        run.get("model").is_some(),
        "its {CONFIG} has no `model`, so it holds no language model; a program reads the weights of another module \
         with `read_safetensors`"
    );
    // The other sections may name an objective that only the program that trained it has.
    #[derive(Deserialize)]
    struct Sections {
        model: ModelConfig,
    }
    let in_config = || format!("in {}", folder.join(CONFIG).display());
    let Sections { model } = json::parse(&run).with_context(in_config)?;
    model.blocks().with_context(in_config)?;
    let weights = weights_holder(folder)?.join(WEIGHTS);
    ensure!(weights.exists(), "{} has no {WEIGHTS} and no checkpoint yet", folder.display());
    let weights = read_safetensors(weights, device)?;
    let source: Value = files::read_json(&folder.join(SOURCE_CONFIG)).unwrap_or_default();
    let origin = source["model_type"].as_str().map(String::from);
    Ok(Contents { model, weights, origin, run: Some(run), training_notes: Vec::new(), notes: Vec::new() })
}

/// The config as it is written, which may name components that this program lacks. A later format is refused.
pub(crate) fn read_raw_config(folder: &Path) -> Result<Value> {
    let path = folder.join(CONFIG);
    let config = files::read_json(&folder.join(CONFIG))?;
    version::expect_known(&config, version::FOLDER).with_context(|| format!("in {}", path.display()))?;
    Ok(config)
}

/// Whether mila has trained in `folder`. Other programs write a `config.json` and a `metrics.jsonl` too, and a user
/// may keep a copy of a run's config beside other files.
pub(crate) fn is_run(folder: &Path) -> bool {
    // A run marks its folder before it makes its log.
    let was_just_begun = || files::names_in(folder).is_ok_and(|names| names == [CONFIG]);
    // A user may have deleted the log, or copied only the checkpoints.
    (owned::is_marked(folder) && (folder.join(METRICS).is_file() || was_just_begun()))
        || checkpoints(folder).is_ok_and(|all| !all.is_empty())
}

/// Writes the config, which marks `folder` as mila's.
pub(crate) fn write_config(folder: &Path, config: &Value) -> Result<()> {
    let mut sections = config.as_object().cloned().unwrap_or_default();
    sections.shift_insert(0, owned::MARK.into(), version::FOLDER.into());
    let mut config = Value::Object(sections);
    // Folders are shared, and a resumed run takes its config from the caller.
    hide_secrets(&mut config);
    files::write_json(&folder.join(CONFIG), &config)
}

/// Writes the weights as inference holds them.
pub(crate) fn write_weights(folder: &Path, model: &dyn Module) -> Result<()> {
    write_safetensors(folder.join(WEIGHTS), &model.stored_state_dict()?)
}

pub(crate) fn checkpoint_path(run: &Path, step: u64) -> PathBuf {
    run.join(CHECKPOINTS).join(format!("step-{step:08}"))
}

/// The steps of a run's checkpoints, oldest first. A folder counts only under the name that mila gives it, and with
/// either mila's `format_version` or the checksums, so that damage to one of them does not hide it.
pub(crate) fn checkpoint_steps(run: &Path) -> Result<Vec<u64>> {
    let folder = run.join(CHECKPOINTS);
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut steps = Vec::new();
    for name in files::names_in(&folder).with_context(|| format!("can't list {}", folder.display()))? {
        let Some(step) = name.strip_prefix("step-").and_then(|step| step.parse().ok()) else { continue };
        let path = checkpoint_path(run, step);
        let has_checksums = [checksums::SUMS, PROGRESS].iter().all(|file| path.join(file).exists());
        if path.ends_with(&name) && (has_checksums || owned::is_marked(&path)) {
            steps.push(step);
        }
    }
    steps.sort();
    Ok(steps)
}

/// The folders of a run's checkpoints, oldest first.
pub(crate) fn checkpoints(run: &Path) -> Result<Vec<PathBuf>> {
    Ok(checkpoint_steps(run)?.into_iter().map(|step| checkpoint_path(run, step)).collect())
}

/// The checkpoint that has validated best so far.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Best {
    pub step: u64,
    pub val_loss: Option<f64>,
    /// The metric that picked it, unless that is the loss.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
}

/// The best of a run's checkpoints, according to the latest `progress.json` that can be read.
pub(crate) fn best(run: &Path) -> Option<Best> {
    let read = |checkpoint: &PathBuf| files::read_json::<Value>(&checkpoint.join(PROGRESS)).ok();
    let best = Best::deserialize(&checkpoints(run).ok()?.iter().rev().find_map(read)?["best"]).ok()?;
    checkpoint_path(run, best.step).exists().then_some(best)
}

/// The folder that holds a model's weights: its own, or for a run that is still training, its latest checkpoint.
pub(crate) fn weights_holder(folder: &Path) -> Result<PathBuf> {
    let latest = if folder.join(WEIGHTS).exists() { None } else { checkpoints(folder)?.pop() };
    Ok(latest.unwrap_or(folder.into()))
}
