//! A model folder of mila's own: a run, or one of its checkpoints.

mod text;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mila_core::Device;
use mila_nn::{Model, ModelConfig, ModuleExt, StateDict};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub(crate) use text::TextFiles;

use super::{read_safetensors, version, write_safetensors};
use crate::{Config, files};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const PROGRESS: &str = "progress.json";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const GENERATION: &str = "generation_config.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The `config.json` of the Hugging Face model that this one began as.
pub(crate) const SOURCE_CONFIG: &str = "source_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// What transformers keeps beside a tokenizer. They are carried along as they are, for export.
pub(crate) const COMPANIONS: [&str; 4] = [TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, SOURCE_CONFIG];

/// The model in a folder of any format. The weights have our names, and are not read yet.
pub(crate) struct Contents {
    pub model: ModelConfig,
    pub weights: StateDict,
    pub run: Option<Config>,
    /// How training here differs from training where the model came from.
    pub notes: Vec<String>,
}

pub(crate) fn read(folder: &Path, device: &Device) -> Result<Contents> {
    let run = Config::load(folder.join(CONFIG), &[])?;
    let weights = read_safetensors(weights_path(folder)?, device)?;
    Ok(Contents { model: run.model.clone(), weights, run: Some(run), notes: Vec::new() })
}

/// The config as it is written, which may name components that this program lacks. A later format is refused.
pub(crate) fn read_raw_config(folder: &Path) -> Result<Value> {
    let (path, config) = (folder.join(CONFIG), files::read_json(&folder.join(CONFIG))?);
    version::expect_known(&config, version::FOLDER).with_context(|| format!("in {}", path.display()))?;
    Ok(config)
}

/// Whether mila has trained in `folder`. Other programs write a `config.json` and a `metrics.jsonl` too.
pub(crate) fn is_run(folder: &Path) -> bool {
    let (config, log) = (folder.join(CONFIG), folder.join(METRICS));
    let has_our_config =
        || files::read_json::<Value>(&config).is_ok_and(|config| config.get(version::KEY).is_some());
    // A run makes its log first, and has its config before it logs a line.
    let was_just_begun = || {
        let mut line = Vec::new();
        let read = File::open(&log).and_then(|log| BufReader::new(log).read_until(b'\n', &mut line));
        !config.exists() && read.is_ok() && !line.ends_with(b"\n")
    };
    // A user may have deleted the log, or copied only the checkpoints.
    (log.is_file() && (has_our_config() || was_just_begun()))
        || checkpoints(folder).is_ok_and(|all| !all.is_empty())
}

/// Writes all but the weights.
pub(crate) fn describe(folder: &Path, config: &Config, text: &TextFiles) -> Result<()> {
    files::write_json(
        &folder.join(CONFIG),
        &Config { format_version: Some(version::FOLDER), ..config.clone() },
    )?;
    text.write(folder)
}

/// As inference holds them.
pub(crate) fn write_weights(folder: &Path, model: &Model) -> Result<()> {
    write_safetensors(folder.join(WEIGHTS), &model.stored_state_dict()?)
}

pub(crate) fn checkpoint_path(run: &Path, step: u64) -> PathBuf {
    run.join(CHECKPOINTS).join(format!("step-{step:08}"))
}

/// A run's whole checkpoints, oldest first. One that was being written has another name.
pub(crate) fn checkpoints(run: &Path) -> Result<Vec<PathBuf>> {
    let folder = run.join(CHECKPOINTS);
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(&folder).with_context(|| format!("can't list {}", folder.display()))? {
        let entry = entry?;
        let step =
            entry.file_name().to_str().and_then(|name| name.strip_prefix("step-")?.parse::<u64>().ok());
        found.extend(step.map(|step| (step, entry.path())));
    }
    found.sort();
    Ok(found.into_iter().map(|(_, path)| path).collect())
}

/// The checkpoint with the lowest validation loss so far.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Best {
    pub step: u64,
    pub val_loss: f64,
}

/// The best of a run's checkpoints, as the latest that can be read names it.
pub(crate) fn best(run: &Path) -> Option<Best> {
    let read = |checkpoint: &PathBuf| files::read_json::<Value>(&checkpoint.join(PROGRESS)).ok();
    let best = Best::deserialize(&checkpoints(run).ok()?.iter().rev().find_map(read)?["best"]).ok()?;
    checkpoint_path(run, best.step).exists().then_some(best)
}

/// The weights of a folder: its own, or while it is still training, those of its latest checkpoint.
fn weights_path(folder: &Path) -> Result<PathBuf> {
    let holder =
        if folder.join(WEIGHTS).exists() { Some(folder.to_owned()) } else { checkpoints(folder)?.pop() };
    Ok(holder
        .with_context(|| format!("{} has no {WEIGHTS} and no checkpoint yet", folder.display()))?
        .join(WEIGHTS))
}
