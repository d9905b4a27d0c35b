//! Telling one model's weights from another's.

use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::LanguageModel;
use crate::formats::folder::{self, OPTIMIZER};
use crate::io::files::{self, checksums};

impl LanguageModel {
    /// A hash of the files that hold the weights of `source`.
    pub(crate) fn weights_sha256(source: &Path) -> Result<String> {
        let found = Self::locate(source, |_| {})?;
        if found.is_file() {
            return checksums::sha256(&found).with_context(|| format!("can't read {}", found.display()));
        }
        let holder = folder::weights_holder(&found)?;
        let mut names = files::names_in(&holder)?;
        names.retain(|name| name.ends_with(".safetensors") && name != OPTIMIZER);
        if names.iter().any(|name| name == folder::WEIGHTS) {
            names = vec![folder::WEIGHTS.into()];
        }
        names.sort();
        let mut hash = Sha256::new();
        for file in names.iter().map(|name| holder.join(name)) {
            hash.update(checksums::sha256(&file).with_context(|| format!("can't read {}", file.display()))?);
        }
        Ok(format!("{:x}", hash.finalize()))
    }
}
