//! A model folder of mila's own: a run, or one of its checkpoints.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mila_core::Device;
use mila_nn::{Model, ModelConfig, ModuleExt, StateDict};
use serde::{Deserialize, Serialize};

use super::{read_safetensors, write_safetensors};
use crate::config::FORMAT_VERSION;
use crate::{Config, Tokenizer, files};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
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

/// Everything about a model's text: its tokenizer, and what came with that.
#[derive(Clone, Debug, Default)]
pub(crate) struct TextFiles {
    pub tokenizer: Option<Tokenizer>,
    /// The ids that end a reply.
    pub end_tokens: Vec<u32>,
    pub companions: Vec<(&'static str, String)>,
}

/// transformers' `eos_token_id`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct EndTokens {
    #[serde(default)]
    eos_token_id: Option<OneOrMany>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be an id or a list of ids")]
enum OneOrMany {
    One(i64),
    Many(Vec<i64>),
}

impl EndTokens {
    fn read(path: &Path) -> Result<Vec<u32>> {
        let ids = match if path.exists() { files::read_json::<Self>(path)?.eos_token_id } else { None } {
            None => Vec::new(),
            Some(OneOrMany::One(id)) => vec![id],
            Some(OneOrMany::Many(ids)) => ids,
        };
        Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
    }
}

impl TextFiles {
    pub fn of(tokenizer: Option<Tokenizer>) -> Self {
        Self {
            end_tokens: tokenizer.iter().filter_map(Tokenizer::end_token).collect(),
            tokenizer,
            companions: Vec::new(),
        }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let mut text =
            Self::of(folder.join(TOKENIZER).exists().then(|| Tokenizer::load(folder)).transpose()?);
        for file in [CONFIG, GENERATION] {
            let declared = EndTokens::read(&folder.join(file))?;
            if !declared.is_empty() {
                text.end_tokens = declared;
            }
        }
        for name in COMPANIONS.into_iter().filter(|name| folder.join(name).exists()) {
            text.companions.push((name, files::read_text(&folder.join(name))?));
        }
        Ok(text)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        self.tokenizer.as_ref().map_or(Ok(()), |tokenizer| tokenizer.save(folder.join(TOKENIZER)))?;
        if !self.end_tokens.is_empty() {
            let eos_token_id = Some(OneOrMany::Many(self.end_tokens.iter().map(|&id| id.into()).collect()));
            files::write_json(&folder.join(GENERATION), &EndTokens { eos_token_id })?;
        }
        let write = |(name, text): &(&str, String)| {
            files::write_atomically(&folder.join(name), |out| Ok(out.write_all(text.as_bytes())?))
        };
        self.companions.iter().try_for_each(write)
    }

    /// Deletes whatever `write` may have left in `folder`.
    pub fn remove(folder: &Path) -> Result<()> {
        let paths = [TOKENIZER, GENERATION].into_iter().chain(COMPANIONS).map(|name| folder.join(name));
        paths.filter(|path| path.exists()).try_for_each(|path| {
            fs::remove_file(&path).with_context(|| format!("can't remove {}", path.display()))
        })
    }
}

pub(crate) fn read(folder: &Path, device: &Device) -> Result<Contents> {
    let run = Config::load(folder.join(CONFIG), &[])?;
    let weights = read_safetensors(weights_path(folder)?, device)?;
    Ok(Contents { model: run.model.clone(), weights, run: Some(run), notes: Vec::new() })
}

/// Writes all but the weights.
pub(crate) fn describe(folder: &Path, config: &Config, text: &TextFiles) -> Result<()> {
    files::write_json(
        &folder.join(CONFIG),
        &Config { format_version: Some(FORMAT_VERSION), ..config.clone() },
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

/// The weights of a folder: its own, or while it is still training, those of its latest checkpoint.
fn weights_path(folder: &Path) -> Result<PathBuf> {
    let holder =
        if folder.join(WEIGHTS).exists() { Some(folder.to_owned()) } else { checkpoints(folder)?.pop() };
    Ok(holder
        .with_context(|| format!("{} has no {WEIGHTS} and no checkpoint yet", folder.display()))?
        .join(WEIGHTS))
}
