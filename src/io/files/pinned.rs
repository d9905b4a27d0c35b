//! A large file that is read in parts, long after it was opened.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use positioned_io::{Cursor, ReadAt};

/// An open file, which any thread can read at any place. Replacing or deleting it changes nothing here, and writing
/// into it makes each later read fail. A memory map would hand out the new bytes, or end the process.
pub(crate) struct PinnedFile {
    path: PathBuf,
    file: File,
    len: u64,
    modified: Option<SystemTime>,
}

impl PinnedFile {
    pub fn open(path: &Path) -> Result<Self> {
        // A data set may have more shards than the 1,024 files that a process can hold open by default.
        static RAISE_LIMIT: Once = Once::new();
        RAISE_LIMIT.call_once(|| drop(rlimit::increase_nofile_limit(u64::MAX)));
        ensure!(path.metadata()?.is_file(), "it is not a file");
        let file = File::open(path)?;
        let found = file.metadata()?;
        Ok(Self { path: path.into(), file, len: found.len(), modified: found.modified().ok() })
    }

    /// The file's size in bytes when it was opened.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Fills `out` with the bytes from `offset` on, without allocating.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let read = self.file.read_exact_at(offset, out);
        let failed = || format!("can't read {}", self.path.display());
        let now = self.file.metadata().with_context(failed)?;
        ensure!(
            now.len() == self.len && now.modified().ok() == self.modified,
            "{} has changed since it was opened; once it is whole, load it again",
            self.path.display()
        );
        read.with_context(failed)
    }

    /// Its bytes in order, from the first.
    pub fn reader(&self) -> impl Read + '_ {
        BufReader::with_capacity(64 << 10, Cursor::new(&self.file))
    }

    /// Up to `count` bytes from `offset` on.
    pub fn read_up_to(&self, offset: u64, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len.saturating_sub(offset).min(count as u64) as usize];
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }
}
