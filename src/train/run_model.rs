//! The model files at the top of a run's folder. They are copies of its latest checkpoint, but a user may have
//! changed them or put others there, and those are never overwritten.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mila_nn::{Module, ModuleExt};
use serde::de::IgnoredAny;
use sha2::{Digest, Sha256};

use crate::formats::folder::{self, WEIGHTS};
use crate::formats::serialize_safetensors;
use crate::io::files::{self, checksums, owned};
use crate::tokenizer::files::{TOKENIZER, TextFiles};

pub(super) struct RunModel {
    run: PathBuf,
    /// The checkpoint that the files are copies of.
    source: Option<PathBuf>,
    /// The SHA-256 of the weights that mila would write for `source`, if the folder has any weights.
    weights_sha256: String,
    /// Whether an attempt that never finished a checkpoint has left its tokenizer, which may not be this run's.
    has_stale_text: bool,
}

/// Moves `file` out of the way, and says so.
pub(super) fn set_aside(file: &Path, note: &mut dyn FnMut(&str)) -> Result<()> {
    let aside = owned::set_aside(file, "old")?;
    note(&format!(
        "{} is not what the run would write there, so it is kept as {}",
        file.display(),
        aside.display()
    ));
    Ok(())
}

impl RunModel {
    /// For a run that starts, or that has just read `model` from the checkpoint `latest`.
    pub fn new(run: &Path, latest: Option<&Path>, model: &dyn Module) -> Result<Self> {
        let mut hash = Sha256::new();
        if run.join(WEIGHTS).exists() {
            serialize_safetensors(&model.stored_state_dict()?, &mut hash)?;
        }
        Ok(Self {
            run: run.into(),
            source: latest.map(PathBuf::from),
            weights_sha256: format!("{:x}", hash.finalize()),
            has_stale_text: latest.is_none() && run.join(TOKENIZER).exists(),
        })
    }

    /// Copies the tokenizer and what goes with it from `checkpoint`.
    pub fn copy_text(&self, checkpoint: &Path, note: &mut dyn FnMut(&str)) -> Result<()> {
        for name in TextFiles::names() {
            let file = self.run.join(name);
            let new = fs::read(checkpoint.join(name)).ok();
            let found = fs::read(&file).ok();
            if found == new {
                continue;
            }
            let copied = self.source.as_ref().and_then(|source| fs::read(source.join(name)).ok());
            if let Some(found) = found.filter(|found| Some(found) != copied.as_ref()) {
                let is_damaged =
                    name.ends_with(".json") && serde_json::from_slice::<IgnoredAny>(&found).is_err();
                if !is_damaged && !self.has_stale_text {
                    continue;
                }
                set_aside(&file, note)?;
            }
            if let Some(new) = new {
                files::write_atomically(&file, |out| Ok(out.write_all(&new)?))?;
            }
        }
        Ok(())
    }

    /// Follows a new checkpoint, which is whole in `draft` and is about to become `checkpoint`. The weights of an
    /// earlier stop go, as they must not stand for the run beside it.
    pub fn follow(&mut self, draft: &Path, checkpoint: &Path, note: &mut dyn FnMut(&str)) -> Result<()> {
        self.copy_text(draft, note)?;
        self.source = Some(checkpoint.into());
        self.has_stale_text = false;
        let weights = self.run.join(WEIGHTS);
        owned::remove_copy(&weights, &self.weights_sha256)?;
        if weights.exists() {
            set_aside(&weights, note)?;
        }
        Ok(())
    }

    /// Writes the weights of a run that has stopped, and whose latest checkpoint holds `model`.
    pub fn write_weights(&self, model: &dyn Module, note: &mut dyn FnMut(&str)) -> Result<()> {
        let weights = self.run.join(WEIGHTS);
        if checksums::has_sha256(&weights, &self.weights_sha256) {
            return Ok(());
        }
        if weights.exists() {
            set_aside(&weights, note)?;
        }
        folder::write_weights(&self.run, model)
    }
}
