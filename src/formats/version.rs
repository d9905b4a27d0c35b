//! The versions of what is stored. `docs/formats.md` says when they rise.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::io::files::owned::MARK;

/// Of a model folder, and so of every file in a run and its checkpoints.
pub(crate) const FOLDER: u32 = 1;
/// Of a prepared folder, and of the marks beside its ids.
pub(crate) const TOKENS: u32 = 1;

/// Refuses a version after `latest`.
pub(crate) fn expect_up_to(found: f64, latest: u32) -> Result<()> {
    ensure!(
        found <= latest.into(),
        "it has format version {found}, and this mila reads up to {latest}; upgrade mila"
    );
    Ok(())
}

/// The same for a JSON file. It comes before any other check, as a later format may have other keys.
pub(crate) fn expect_known(file: &Value, latest: u32) -> Result<()> {
    file[MARK].as_f64().map_or(Ok(()), |found| expect_up_to(found, latest))
}
