//! Hugging Face checkpoints, in and out. A family is a mapping onto our config and names, not another model.

mod checkpoint;
mod config;
mod counterpart;
mod export;
mod family;
#[cfg(feature = "hub")]
mod hub;
mod names;
mod outline;
mod peft;
mod pieces;
mod settings;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub(crate) use config::Imported;
pub(crate) use counterpart::{Counterpart, Reader};
pub use export::Exported;
pub(crate) use family::Family;
use mila_core::Device;
use mila_nn::json;
pub(crate) use pieces::common_dtype;
use serde_json::Value;

use crate::locate::Wanted;
use crate::store::folder::{CONFIG, Contents, SOURCE_CONFIG, TextFiles};
use crate::{Event, files};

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
    text.set_companion(SOURCE_CONFIG, files::read_text(&folder.join(CONFIG))?);
    Ok(text)
}

/// The folder of a hub model, in the cache.
#[cfg(feature = "hub")]
pub(crate) fn fetch(name: &str, wanted: Wanted, observe: &mut dyn FnMut(Event<'_>)) -> Result<PathBuf> {
    hub::fetch(name, wanted, observe)
}

#[cfg(not(feature = "hub"))]
pub(crate) fn fetch(name: &str, _: Wanted, _: &mut dyn FnMut(Event<'_>)) -> Result<PathBuf> {
    anyhow::bail!("mila was built without its `hub` feature, and there is no folder {name}")
}
