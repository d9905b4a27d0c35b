//! Atomic writes. A file or folder is written under a hidden name, as a draft, and then renamed, so it is whole or
//! absent.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use super::names::{DRAFT_PREFIX, names_in};
use super::owned;

/// The drafts that this process is writing.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file or folder that is being written. Dropping it deletes it, unless it has been renamed.
struct Draft {
    path: PathBuf,
    /// A locked handle, which tells other processes that the draft is in use. `None` on systems that can't open a
    /// folder.
    handle: Option<File>,
}

/// How the names of the drafts of `target` start.
fn prefix(target: &Path) -> String {
    let name = target.file_name().unwrap_or_default();
    format!("{DRAFT_PREFIX}{:08x}-", crc32fast::hash(name.as_encoded_bytes()))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The nearest folder above `path` that exists. The others are made only once there is something to put in them.
fn existing_parent(path: &Path) -> &Path {
    parent(path).ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."))
}

impl Draft {
    fn new(folder: &Path, target: &Path, create: fn(&Path) -> io::Result<Option<File>>) -> Result<Self> {
        let mut unfinished = unfinished();
        let made = tempfile::Builder::new().prefix(&prefix(target)).make_in(folder, create)?;
        let (handle, path) = made.keep().map_err(io::Error::from)?;
        if let Some(handle) = &handle {
            // A file system without locks is no reason to refuse.
            let _ = handle.try_lock();
        }
        unfinished.push(path.clone());
        Ok(Self { path, handle })
    }

    fn of_file(
        folder: &Path,
        target: &Path,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Self> {
        let draft = Self::new(folder, target, |path| File::create_new(path).map(Some))?;
        let file = draft.handle.as_ref().context("the draft is not open")?;
        let mut buffer = BufWriter::with_capacity(1 << 16, file);
        write(&mut buffer)?;
        buffer.into_inner().map_err(io::Error::from)?.sync_all()?;
        Ok(draft)
    }

    fn of_folder(folder: &Path, target: &Path) -> Result<Self> {
        Self::new(folder, target, |path| fs::create_dir(path).map(|()| File::open(path).ok()))
    }

    fn rename(self, target: &Path) -> Result<()> {
        let unfinished = unfinished();
        fs::create_dir_all(parent(target))?;
        fs::rename(&self.path, target)?;
        drop(unfinished);
        sync_folder(parent(target));
        Ok(())
    }

    /// Moves the files of this folder into `target`. The one named `last` goes last.
    fn move_into(self, target: &Path, last: &str) -> Result<()> {
        let names = self.path.read_dir()?.map(|entry| Ok(entry?.file_name()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort_by_key(|name| name == last);
        let unfinished = unfinished();
        for name in names {
            fs::rename(self.path.join(&name), target.join(&name))?;
        }
        drop(unfinished);
        sync_folder(target);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let mut unfinished = unfinished();
        // What can't be deleted now is found by the next try.
        let _ = owned::remove_draft(&self.path);
        unfinished.retain(|path| *path != self.path);
    }
}

/// A draft in the temporary folder that is never renamed. Only its owner can read it.
pub(crate) struct TemporaryFile(Draft);

impl TemporaryFile {
    pub fn new() -> Result<(Self, File)> {
        let folder = std::env::temp_dir();
        let name = Path::new("temporary");
        remove_abandoned(&folder, &prefix(name));
        let draft = Draft::new(&folder, name, |path| {
            let mut options = File::options();
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
            options.write(true).create_new(true).open(path).map(Some)
        })?;
        let file = File::options().write(true).open(&draft.path)?;
        Ok((Self(draft), file))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }
}

/// Makes a rename in `folder` durable. Some systems can't sync a folder, and what was renamed is whole anyway.
pub(crate) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// Deletes the drafts in `folder` that start with `prefix`, unless a process is still writing them.
fn remove_abandoned(folder: &Path, prefix: &str) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if !entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
            continue;
        }
        let lock = File::open(entry.path()).map(|draft| draft.try_lock());
        if !matches!(lock, Ok(Err(TryLockError::WouldBlock))) {
            // A draft that can't be deleted only wastes space.
            let _ = owned::remove_draft(&entry.path());
        }
    }
}

/// Deletes the drafts that kills have left in `folder`.
pub(crate) fn remove_abandoned_drafts(folder: &Path) {
    remove_abandoned(folder, DRAFT_PREFIX);
}

/// Deletes the drafts of this process, and calls `end` before any thread can start or finish another.
#[cfg(unix)]
pub(crate) fn abandon_drafts(end: impl FnOnce()) {
    let unfinished = unfinished();
    for draft in unfinished.iter() {
        // Another thread may still be creating files in a draft folder. Renaming the folder first stops that.
        let moved = owned::set_aside(draft, "abandoned");
        let _ = owned::remove_draft(moved.as_ref().unwrap_or(draft));
    }
    end();
}

/// Refuses, with `advice`, a `folder` that holds anything. It need not exist.
pub(crate) fn expect_empty(folder: &Path, advice: &str) -> Result<()> {
    let names = match names_in(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        names => names.with_context(|| format!("can't create the folder {}", folder.display()))?,
    };
    ensure!(names.is_empty(), "{} is not empty, and mila overwrites nothing; {advice}", folder.display());
    Ok(())
}

/// Refuses a `file` that exists.
pub(crate) fn expect_absent(file: &Path) -> Result<()> {
    ensure!(
        file.symlink_metadata().is_err(),
        "{} exists, and mila overwrites nothing; delete it, or choose another name",
        file.display()
    );
    Ok(())
}

/// Refuses a new file or folder that could not be written, for work that takes long before it writes.
pub(crate) fn expect_writable(path: &Path) -> Result<()> {
    let folder = if path.is_dir() { path } else { existing_parent(path) };
    Draft::of_folder(folder, path).map(drop).with_context(|| format!("can't write {}", path.display()))
}

/// Writes a file so that a reader, or a crash, sees either its old contents or all of the new ones.
pub(crate) fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let written = Draft::of_file(parent(path), path, write).and_then(|draft| draft.rename(path));
    written.with_context(|| format!("can't write {}", path.display()))
}

/// Writes a file that must be new, and makes the folders above it. After a failure, nothing of either is left.
pub(crate) fn write_new_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let failed = || format!("can't write {}", path.display());
    let folder = existing_parent(path);
    remove_abandoned(folder, &prefix(path));
    let draft = Draft::of_file(folder, path, write).with_context(failed)?;
    expect_absent(path)?;
    draft.rename(path).with_context(failed)
}

/// Fills a `folder` that must be new or empty: `write` gets a draft to write its files in. After a failure, nothing
/// of them is left. `last` names the file by which readers know such a folder, which arrives after the others.
pub(crate) fn write_new_folder<T>(
    folder: &Path,
    last: &str,
    write: impl FnOnce(&Path) -> Result<T>,
) -> Result<T> {
    const ADVICE: &str = "choose another folder";
    let failed = || format!("can't create the folder {}", folder.display());
    expect_empty(folder, ADVICE)?;
    // A folder that exists may be a mount point or someone's working folder, so it is filled and not replaced.
    let exists = folder.exists();
    let outside = existing_parent(folder);
    for place in [outside, folder] {
        remove_abandoned(place, &prefix(folder));
    }
    let draft = Draft::of_folder(if exists { folder } else { outside }, folder).with_context(failed)?;
    let written = write(&draft.path)?;
    expect_empty(folder, ADVICE)?;
    if exists { draft.move_into(folder, last) } else { draft.rename(folder) }.with_context(failed)?;
    Ok(written)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    fn count(folder: &Path) -> usize {
        fs::read_dir(folder).unwrap().count()
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("atomic");
        let plain = folder.path().join("plain");
        fs::write(&plain, "").unwrap();
        write_atomically(&path, |out| Ok(out.write_all(b"old")?)).unwrap();
        let interrupted = write_atomically(&path, |out| {
            out.write_all(b"new")?;
            bail!("interrupted")
        });
        assert!(interrupted.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(count(folder.path()), 2);
        assert_eq!(path.metadata().unwrap().permissions(), plain.metadata().unwrap().permissions());
    }

    #[test]
    fn a_new_folder_is_whole_or_absent() {
        for name in ["", "new", "deep/and/new"] {
            let root = tempfile::tempdir().unwrap();
            let folder = root.path().join(name);
            let failed: Result<()> = write_new_folder(&folder, "a", |draft| {
                fs::write(draft.join("a"), "half")?;
                bail!("the disk is full")
            });
            assert!(failed.is_err());
            assert_eq!(count(root.path()), 0);
            write_new_folder(&folder, "a", |draft| Ok(fs::write(draft.join("a"), "whole")?)).unwrap();
            assert_eq!(fs::read(folder.join("a")).unwrap(), b"whole");
            assert_eq!([count(root.path()), count(&folder)], [1, 1]);
        }
    }

    #[test]
    fn what_arrives_during_a_write_is_not_overwritten() {
        let root = tempfile::tempdir().unwrap();
        let file = root.path().join("a");
        let filled = write_new_folder(root.path(), "a", |draft| {
            fs::write(draft.join("a"), "ours")?;
            Ok(fs::write(&file, "theirs")?)
        });
        assert!(filled.is_err() && write_new_file(&file, |out| Ok(out.write_all(b"ours")?)).is_err());
        assert_eq!(fs::read(&file).unwrap(), b"theirs");
        assert_eq!(count(root.path()), 1);
    }

    #[test]
    fn only_drafts_that_nobody_writes_are_deleted() {
        let root = tempfile::tempdir().unwrap();
        let target = root.path().join("out");
        let live = Draft::of_file(root.path(), &target, |_| Ok(())).unwrap();
        fs::create_dir(root.path().join(prefix(&target) + "killed")).unwrap();
        remove_abandoned_drafts(root.path());
        assert!(live.path.exists() && count(root.path()) == 1);
    }
}
