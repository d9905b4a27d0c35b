//! Reading a model that [`locate`](super::locate::locate) has found, whatever its format.

use std::path::Path;

use anyhow::{Context, Result};
use mila_core::Device;

use super::folder::{self, CONFIG, Contents};
use super::locate::Located;
use super::{families, gguf, hf, peft};
use crate::tokenizer::files::TextFiles;

pub(crate) fn read(found: &Located, device: &Device) -> Result<Contents> {
    let Some(base) = &found.base else { return read_whole(&found.path, device) };
    let base = read_whole(base, device).with_context(|| {
        format!("in its base model, {}, which `base_model_name_or_path` names", base.display())
    })?;
    peft::read(&found.path, base, device)
}

/// The model's tokenizer, and what came with it.
pub(crate) fn read_text(found: &Located) -> Result<TextFiles> {
    match &found.base {
        Some(base) => peft::read_text(&found.path, read_text_of_whole(base)?),
        None => read_text_of_whole(&found.path),
    }
}

/// A model that is no adapter.
fn read_whole(path: &Path, device: &Device) -> Result<Contents> {
    if gguf::is_gguf(path) {
        gguf::read(path, device)
    } else if hf::is_config(&path.join(CONFIG)) {
        hf::read(path, device)
    } else {
        folder::read(path, device)
    }
}

fn read_text_of_whole(path: &Path) -> Result<TextFiles> {
    if gguf::is_gguf(path) {
        gguf::read_text(path)
    } else if hf::is_config(&path.join(CONFIG)) {
        hf::read_text(path)
    } else {
        // This refuses a folder of a later format.
        folder::read_raw_config(path)?;
        TextFiles::read(path)
    }
}

/// Whether a model of this [`origin`](Contents::origin) must not compute in f16.
pub(crate) fn overflows_f16(origin: Option<&str>) -> bool {
    origin.is_some_and(|name| families::named(name).is_ok_and(|family| family.overflows_f16))
}
