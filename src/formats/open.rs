//! Reading a model that [`locate`](super::locate::locate) has found, whatever its format.

use std::path::Path;

use anyhow::{Context, Result};
use mila_core::Device;

use super::folder::{self, CONFIG, Contents};
use super::locate::base_of;
use super::{families, gguf, hf, peft};
use crate::tokenizer::files::TextFiles;

pub(crate) fn read(path: &Path, device: &Device) -> Result<Contents> {
    if gguf::is_gguf(path) {
        gguf::read(path, device)
    } else if peft::is_adapter(path) {
        let base = base_of(path, &mut |_| {})?;
        peft::read(
            path,
            read(&base, device).with_context(|| {
                format!("in its base model, {}, which `base_model_name_or_path` names", base.display())
            })?,
            device,
        )
    } else if hf::is_config(&path.join(CONFIG)) {
        hf::read(path, device)
    } else {
        folder::read(path, device)
    }
}

/// The model's tokenizer, and what came with it.
pub(crate) fn read_text(path: &Path) -> Result<TextFiles> {
    if gguf::is_gguf(path) {
        gguf::read_text(path)
    } else if peft::is_adapter(path) {
        peft::read_text(path, read_text(&base_of(path, &mut |_| {})?)?)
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
