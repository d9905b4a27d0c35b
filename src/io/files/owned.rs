//! The only code that deletes. It deletes what mila has marked as its own, and only if nothing is lost by that.
//!
//! | What | Its mark | Why nothing is lost |
//! |---|---|---|
//! | a draft | its name | it was never finished |
//! | a checkpoint | `format_version`, and checksums that list all that it holds | a newer one has replaced it |
//! | a copy | the SHA-256 of its bytes | the original is still there |
//! | an entry of a cache | its name, which is a hash | it can be made again |
//! | a link in the hub's cache | it leads nowhere | it holds nothing |
//!
//! Anything else that is in the way is set aside under another name.
#![allow(clippy::disallowed_methods, reason = "this is where the other modules delete")]

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::checksums;
use super::names::{DRAFT_PREFIX, is_draft};

/// The file of a model folder that holds its settings, and the [`MARK`].
pub(crate) const CONFIG: &str = "config.json";
/// The key of `config.json` that marks a folder as mila's.
pub(crate) const MARK: &str = "format_version";

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Deletes a file, a link or a whole folder, if it is there.
fn remove(path: &Path) -> Result<()> {
    let removed = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("can't delete {}", path.display())),
    }
}

/// Whether mila wrote the `config.json` in `folder`. Other programs have a `format_version` too.
pub(crate) fn is_marked(folder: &Path) -> bool {
    let file = folder.join(CONFIG);
    // Opening a pipe would wait for its writer.
    let config: Value =
        if file.is_file() { super::read_json(&file).unwrap_or_default() } else { Value::Null };
    // A run of anything but a language model has `module` in place of `model`.
    let has_model = config["model"].is_object() || config["module"].is_object();
    config[MARK].is_number() && has_model && config["train"].is_object()
}

pub(super) fn remove_draft(path: &Path) -> Result<()> {
    ensure!(is_draft(path), "{} is not a draft of mila's, so it stays", path.display());
    remove(path)
}

/// Whether `folder` is a checkpoint that holds only what mila wrote, as mila wrote it.
pub(crate) fn is_untouched_checkpoint(folder: &Path) -> bool {
    !folder.is_symlink() && is_marked(folder) && checksums::is_untouched(folder)
}

/// Deletes the checkpoint `old`, unless someone else has written in it. `newer` is the save that replaces it.
pub(crate) fn remove_checkpoint(old: &Path, newer: &Path) -> Result<()> {
    let is_replaced = old.parent() == newer.parent() && old < newer && is_marked(newer);
    ensure!(is_replaced, "{} does not replace {}, so that stays", newer.display(), old.display());
    if !is_untouched_checkpoint(old) {
        return Ok(());
    }
    // Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
    let draft = old.with_file_name(format!("{DRAFT_PREFIX}{}", name(old)));
    fs::rename(old, &draft).with_context(|| format!("can't delete {}", old.display()))?;
    remove(&draft)
}

/// Deletes `file` if its bytes have the SHA-256 of an original that is kept elsewhere.
pub(crate) fn remove_copy(file: &Path, original_sha256: &str) -> Result<()> {
    if checksums::has_sha256(file, original_sha256) {
        remove(file)?;
    }
    Ok(())
}

/// Deletes an entry of a cache.
pub(crate) fn remove_cached(entry: &Path) -> Result<()> {
    let stem = name(entry).split('.').next().unwrap_or_default();
    let is_hash = stem.len() >= 32 && stem.bytes().all(|digit| digit.is_ascii_hexdigit());
    ensure!(is_hash, "{} is not an entry of the cache, so it stays", entry.display());
    remove(entry)
}

/// Deletes `path` if it is a link to nothing.
#[cfg(feature = "hub")]
pub(crate) fn remove_dangling_link(path: &Path) -> Result<()> {
    if path.is_symlink() && !path.exists() {
        remove(path)?;
    }
    Ok(())
}

/// Renames `path` to `PATH.suffix`, or to `PATH.suffix-2` and so on if that is taken. It gives the new path.
pub(crate) fn set_aside(path: &Path, suffix: &str) -> Result<PathBuf> {
    let mut aside = path.with_file_name(format!("{}.{suffix}", name(path)));
    let mut number = 1;
    while aside.symlink_metadata().is_ok() {
        number += 1;
        aside.set_file_name(format!("{}.{suffix}-{number}", name(path)));
    }
    fs::rename(path, &aside).with_context(|| format!("can't set {} aside", path.display()))?;
    Ok(aside)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checkpoint(run: &Path, step: u64) -> PathBuf {
        let folder = run.join(format!("step-{step:08}"));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("config.json"), r#"{"format_version": 1, "model": {}, "train": {}}"#).unwrap();
        fs::write(folder.join(checksums::SUMS), checksums::list(&folder, "config.json").unwrap()).unwrap();
        folder
    }

    #[test]
    fn what_lacks_its_mark_stays() {
        let folder = tempfile::tempdir().unwrap();
        let newer = checkpoint(folder.path(), 9);
        for name in ["notes.txt", ".tmpA1b2C3", "step-00000001", "0123456789abcdef.txt"] {
            let theirs = folder.path().join(name);
            fs::write(&theirs, "theirs").unwrap();
            assert!(remove_draft(&theirs).is_err() && remove_cached(&theirs).is_err());
            remove_copy(&theirs, &"0".repeat(64)).unwrap();
            drop(remove_checkpoint(&theirs, &newer));
            assert_eq!(fs::read(&theirs).unwrap(), b"theirs");
        }
    }

    #[test]
    fn a_checkpoint_goes_only_for_a_newer_one() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = [1, 2].map(|step| checkpoint(folder.path(), step));
        for newer in [&first, &second, &folder.path().join("step-00000003")] {
            assert!(remove_checkpoint(&second, newer).is_err() && second.exists());
        }
        remove_checkpoint(&first, &second).unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn nothing_that_was_set_aside_is_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.json");
        for contents in ["1", "2", "3"] {
            fs::write(&path, contents).unwrap();
            set_aside(&path, "old").unwrap();
        }
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(["a.json.old", "a.json.old-2", "a.json.old-3"].map(read), ["1", "2", "3"]);
    }
}
