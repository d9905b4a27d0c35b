//! Where files that can be made again are kept.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// `MILA_CACHE`, or `mila` in the platform's cache folder. It may not exist yet.
pub fn cache_folder() -> Result<PathBuf> {
    match std::env::var_os("MILA_CACHE").filter(|folder| !folder.is_empty()) {
        Some(folder) => Ok(folder.into()),
        None => Ok(dirs::cache_dir().context("found no cache folder; set MILA_CACHE to one")?.join("mila")),
    }
}
