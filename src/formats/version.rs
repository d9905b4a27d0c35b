//! The versions of what is stored. `docs/formats.md` says when they rise.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::io::files::owned::MARK;

/// The version of a model folder, and so of every file in a run and its checkpoints.
pub(crate) const FOLDER: u32 = 1;
/// The version of a folder of prepared tokens, and of its `.marks` files.
pub(crate) const TOKENS: u32 = 1;

/// Refuses a version after `latest`.
pub(crate) fn expect_up_to(found: f64, latest: u32) -> Result<()> {
    ensure!(
        found <= latest.into(),
        "it has format version {found}, and this mila reads up to {latest}; upgrade mila"
    );
    Ok(())
}

/// Refuses a JSON file whose `format_version` is after `latest`. Call it before any other check, as a later format may have other keys.
pub(crate) fn expect_known(file: &Value, latest: u32) -> Result<()> {
    if let Some(found) = file[MARK].as_f64() {
        expect_up_to(found, latest)?;
    }
    Ok(())
}
