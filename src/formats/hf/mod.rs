//! Hugging Face checkpoints, in and out. A family is a mapping onto our config and names, not another model.

pub(super) mod checkpoint;
mod config;
mod counterpart;
mod export;
mod exported_text;
mod family;
mod names;
mod outline;
mod peft;
mod pieces;
mod settings;

use std::path::Path;

use anyhow::{Context, Result};
pub(crate) use config::Imported;
#[cfg(feature = "hub")]
pub(super) use config::import as import_config;
pub(crate) use counterpart::{Counterpart, Reader};
pub(crate) use family::Family;
use mila_core::Device;
use mila_nn::json;
pub(crate) use pieces::common_dtype;
use serde_json::Value;

use crate::formats::folder::{CONFIG, Contents};
use crate::io::files;
use crate::tokenizer::files::{SOURCE_CONFIG, TextFiles, VOCAB_FILES};
use crate::tokenizer::{Tokenizer, TokenizerClass};

/// Whether a JSON file is transformers' config rather than ours. One that can't be read is neither.
pub(crate) fn is_config(path: &Path) -> bool {
    let marks = ["model_type", "architectures", "transformers_version"];
    files::read_json::<Value>(path).is_ok_and(|config| marks.iter().any(|mark| config.get(mark).is_some()))
}

pub(crate) fn read_config(path: &Path) -> Result<Imported> {
    let text = files::read_text(path)?;
    json::from_text(&text)
        .and_then(|value| config::import(&value))
        .with_context(|| path.display().to_string())
}

pub(crate) fn has_weights(folder: &Path) -> bool {
    checkpoint::FILES.iter().any(|name| folder.join(name).exists())
}

/// The model in a Hugging Face folder, under our names. Of the weights, only the headers are read.
pub(crate) fn read(folder: &Path, device: &Device) -> Result<Contents> {
    let Imported { family, mut model, notes, .. } = read_config(&folder.join(CONFIG))?;
    let weights = checkpoint::translate(checkpoint::read(folder, device)?, family, &mut model, device)?;
    Ok(Contents { model, weights, run: None, notes })
}

/// The folder's tokenizer and what came with it. Its config comes along too, for export.
pub(crate) fn read_text(folder: &Path) -> Result<TextFiles> {
    let mut text = TextFiles::read(folder)?;
    let config = files::read_text(&folder.join(CONFIG))?;
    if text.tokenizer.is_none()
        && let Some(tokenizer) = tokenizer_of_vocab_files(&text, &config)?
    {
        text = TextFiles::beside(folder, Some(tokenizer))?;
    }
    text.set_companion(SOURCE_CONFIG, config);
    Ok(text)
}

/// The tokenizer of a `vocab.json` and a `merges.txt`, if we know the rules of its class.
fn tokenizer_of_vocab_files(text: &TextFiles, config: &str) -> Result<Option<Tokenizer>> {
    let [Some(vocab), Some(merges), added] = VOCAB_FILES.map(|name| text.companion(name)) else {
        return Ok(None);
    };
    let settings = Value::from(text.tokenizer_settings()?);
    let config: Value = serde_json::from_str(config).unwrap_or_default();
    let names = [&settings["tokenizer_class"], &config["tokenizer_class"], &config["model_type"]];
    let class = names.into_iter().find_map(Value::as_str).and_then(TokenizerClass::named);
    let adds_tokens = settings["add_bos_token"] == true || settings["add_eos_token"] == true;
    let Some(class) = class.filter(|_| !adds_tokens) else { return Ok(None) };
    let added = added.filter(|_| settings["added_tokens_decoder"].is_null());
    let tokenizer =
        Tokenizer::from_vocab_files(class, vocab, merges, added, settings["add_prefix_space"] == true);
    tokenizer.map(Some).context("its vocab.json and merges.txt are no tokenizer; copy them again")
}
