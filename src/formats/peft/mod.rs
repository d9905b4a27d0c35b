//! LoRA adapters in the format of Hugging Face's PEFT, in and out.

mod factors;
mod read;
mod saved;
mod settings;
mod write;

use std::path::{Path, PathBuf};

use anyhow::Result;
pub(crate) use read::{read, read_text};
use settings::Adapter;

use super::folder::{ADAPTER_CONFIG, CONFIG};
use super::hf;

/// What PEFT puts before the name of each of the base model's modules.
const PREFIX: &str = "base_model.model.";

/// Whether `folder` holds an adapter and no whole model. A folder with both is refused when it is read.
pub(crate) fn is_adapter(folder: &Path) -> bool {
    folder.join(ADAPTER_CONFIG).exists() && !(folder.join(CONFIG).exists() && hf::has_weights(folder))
}

/// The name of the base model: a path that exists, or else what the config says, with any revision.
///
/// A relative path counts from where the adapter was trained. That is tried as the present folder, and then as the
/// adapter's own and each one above it.
pub(crate) fn base_name(folder: &Path) -> Result<PathBuf> {
    let adapter = Adapter::read(folder)?;
    let name = Path::new(&adapter.base);
    let folder = std::path::absolute(folder).unwrap_or(folder.into());
    let mut places = [Path::new("")].into_iter().chain(folder.ancestors()).map(|place| place.join(name));
    Ok(places.find(|place| place.exists() && !is_adapter(place)).unwrap_or_else(|| match &adapter.revision {
        Some(revision) => format!("{}@{revision}", adapter.base).into(),
        None => name.into(),
    }))
}
