//! Reading users' files, writing files whole, and deleting only mila's own.

pub(crate) mod checksums;
mod draft;
mod names;
pub(crate) mod owned;
mod panics;
mod pinned;
mod text;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
#[cfg(unix)]
pub(crate) use draft::abandon_drafts;
pub(crate) use draft::{
    TemporaryFile, expect_absent, expect_empty, expect_writable, remove_abandoned_drafts, sync_folder,
    write_atomically, write_new_file, write_new_folder,
};
pub(crate) use names::names_in;
pub(crate) use panics::parse_guarded;
pub(crate) use pinned::PinnedFile;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub(crate) use text::{NotText, TextReader, read_text, read_text_within};

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("can't read {}", path.display()))
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_atomically(path, |out| Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?))
}

/// Whether `name` is one part of a path or of a URL, and means itself in both.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(plain)
}

/// `path` as seen from the folder `base`, in a form that no longer depends on the current folder.
pub(crate) fn absolute(base: &Path, path: &Path) -> PathBuf {
    let joined = base.join(path);
    std::path::absolute(&joined).unwrap_or(joined)
}
