//! Hugging Face checkpoints, in and out. What differs from one model family to the next is in `families/`.

pub(super) mod checkpoint;
pub(super) mod config;
mod export;
mod exported_text;
pub(super) mod names;
pub(super) mod target;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use config::Imported;
pub(crate) use config::{is_config, read_config};
use mila_core::Device;
use serde_json::Value;

use crate::formats::families;
use crate::formats::folder::{ADAPTER_CONFIG, CONFIG, Contents};
use crate::io::files;
use crate::tokenizer::files::{SOURCE_CONFIG, TextFiles, VOCAB_FILES};
use crate::tokenizer::{Tokenizer, TokenizerClass};

pub(crate) fn has_weights(folder: &Path) -> bool {
    checkpoint::FILES.iter().any(|name| folder.join(name).exists())
}

/// The model in a Hugging Face folder, under our names. Of the weights, only the headers are read.
pub(crate) fn read(folder: &Path, device: &Device) -> Result<Contents> {
    ensure!(
        !folder.join(ADAPTER_CONFIG).exists(),
        "it has a PEFT adapter beside a whole model's weights, which may or may not include it; move {ADAPTER_CONFIG} \
         and the adapter's weights to a folder of their own, and give whichever folder you mean"
    );
    let Imported { family, mut model, training_notes, notes, .. } = read_config(&folder.join(CONFIG))?;
    let weights = checkpoint::translate(checkpoint::read(folder, device)?, family, &mut model, device)?;
    Ok(Contents { model, weights, origin: Some(family.model_type.into()), run: None, training_notes, notes })
}

/// The folder's tokenizer and what came with it. Its config comes along too, for export.
pub(crate) fn read_text(folder: &Path) -> Result<TextFiles> {
    let mut text = TextFiles::read(folder)?;
    let config = format!("{:#}\n", config::unwrapped(&files::read_json(&folder.join(CONFIG))?));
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
    let class = match settings["tokenizer_class"].as_str().or(config["tokenizer_class"].as_str()) {
        Some(name) => TokenizerClass::named(name),
        None => config["model_type"].as_str().and_then(|name| families::named(name).ok()?.tokenizer_class),
    };
    let adds_tokens = settings["add_bos_token"] == true || settings["add_eos_token"] == true;
    let Some(class) = class.filter(|_| !adds_tokens) else { return Ok(None) };
    let added = added.filter(|_| settings["added_tokens_decoder"].is_null());
    let tokenizer =
        Tokenizer::from_vocab_files(class, vocab, merges, added, settings["add_prefix_space"] == true);
    tokenizer.map(Some).context("its vocab.json and merges.txt are no tokenizer; copy them again")
}
