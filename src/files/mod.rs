//! Reading users' text, and writing files whole.

mod panics;
mod text;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub(crate) use panics::parse_guarded;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub(crate) use text::{NotText, TextReader, read_text, read_text_within};

/// Writes a file so that a reader, or a crash, sees either its old contents or all of the new ones.
pub(crate) fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let failed = || format!("can't write {}", path.display());

    // `tempfile` would create it readable by its owner alone.
    let mut draft =
        tempfile::Builder::new().make_in(folder, |name| File::create_new(name)).with_context(failed)?;
    let mut buffer = BufWriter::with_capacity(1 << 16, draft.as_file_mut());
    write(&mut buffer).with_context(failed)?;
    buffer.into_inner().map_err(io::Error::from).and_then(|file| file.sync_all()).with_context(failed)?;
    draft.persist(path).map_err(io::Error::from).with_context(failed)?;

    sync_folder(folder);
    Ok(())
}

/// Deletes what [`write_atomically`] left in `folder` when it was killed. Nobody may be writing there.
pub(crate) fn remove_drafts(folder: &Path) -> Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        let is_draft =
            entry.file_name().to_str().is_some_and(|name| name.len() == 10 && name.starts_with(".tmp"));
        if is_draft && entry.file_type()?.is_file() {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Makes a rename in `folder` durable. Some systems can't sync a folder, and what was renamed is whole anyway.
pub(crate) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("can't read {}", path.display()))
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_atomically(path, |out| Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?))
}

/// Makes `folder` if need be, and refuses one that holds anything, with `advice`.
pub(crate) fn create_empty_folder(folder: &Path, advice: &str) -> Result<()> {
    let entries = std::fs::create_dir_all(folder).and_then(|()| folder.read_dir());
    let empty =
        entries.with_context(|| format!("can't create the folder {}", folder.display()))?.next().is_none();
    ensure!(empty, "{} is not empty, and mila overwrites nothing; {advice}", folder.display());
    Ok(())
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (path, plain) = (folder.path().join("atomic"), folder.path().join("plain"));
        fs::write(&plain, "").unwrap();
        write_atomically(&path, |out| Ok(out.write_all(b"old")?)).unwrap();
        let interrupted = write_atomically(&path, |out| {
            out.write_all(b"new")?;
            anyhow::bail!("interrupted")
        });
        assert!(interrupted.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        assert_eq!(path.metadata().unwrap().permissions(), plain.metadata().unwrap().permissions());
    }
}
