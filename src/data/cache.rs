//! The cache of tokenized data. Each entry is named by a hash of everything that its tokens depend on.
//!
//! `KEY/` is a prepared folder, `KEY.link` names the one that a tokenizer's config led to, and `KEY.lock` is held
//! while the data with that hash is being prepared.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::shards::{MANIFEST, Shards};
use crate::io::files::{self, owned};

const KEY_DIGITS: usize = 32;
/// What has not been used for this long is deleted when something new is prepared.
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// A part of every key. Raise it whenever the same data would give other tokens or other files.
const REVISION: &str = "4";

fn key(data: &str, tokenizer: &str) -> String {
    let hash = Sha256::digest([env!("CARGO_PKG_VERSION"), REVISION, data, tokenizer].join("\n"));
    format!("{hash:x}")[..KEY_DIGITS].into()
}

fn touch(path: &Path) {
    // A cache that can only be read is still of use.
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
}

/// The cache entries of one data set, one for each tokenizer. A `tokenizer` argument is that tokenizer's identity
/// string.
pub(super) struct Cache {
    folder: PathBuf,
    /// The hash of the data, from `Plan::digest`.
    data: String,
}

impl Cache {
    pub fn new(root: &Path, data: String) -> Self {
        Self { folder: root.join("tokens"), data }
    }

    fn entry(&self, tokenizer: &str) -> PathBuf {
        self.folder.join(key(&self.data, tokenizer))
    }

    fn failed(&self) -> String {
        format!(
            "can't keep tokens in {}; make room, or set MILA_CACHE to another folder",
            self.folder.display()
        )
    }

    /// Opens the entry for `tokenizer`. A damaged entry is an error, and an unfinished one counts as absent.
    pub fn find(&self, tokenizer: &str) -> Result<Option<Shards>> {
        let own = self.entry(tokenizer);
        let link = self.entry(tokenizer).with_extension("link");
        let linked = fs::read_to_string(&link).ok().filter(|name| files::is_plain_name(name));
        let entry = linked.map_or(own, |name| self.folder.join(name));
        touch(&entry);
        touch(&link);
        entry.join(MANIFEST).exists().then(|| Shards::open(&entry)).transpose()
    }

    /// Waits until no other process is preparing this data. The lock is held until the returned file is dropped.
    pub fn lock(&self, note: &mut dyn FnMut(&str)) -> Result<File> {
        let mut lock = || -> Result<File> {
            fs::create_dir_all(&self.folder)?;
            let file = File::create(self.entry("").with_extension("lock"))?;
            // Where a file system has no locks, there is nothing to wait for.
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                note("waiting for another process that is preparing the same data");
                file.lock()?;
            }
            Ok(file)
        };
        lock().with_context(|| self.failed())
    }

    /// Deletes old entries and any entry for `tokenizer`, and returns the path to write. The caller must hold the
    /// lock.
    pub fn make_room(&self, tokenizer: &str) -> Result<PathBuf> {
        self.prune();
        let entry = self.entry(tokenizer);
        owned::remove_cached(&entry).with_context(|| self.failed())?;
        Ok(entry)
    }

    /// Makes a look-up of `asked`, such as a BPE's config, find the entry of `made`, the tokenizer trained from it.
    pub fn link(&self, asked: &str, made: &str) -> Result<()> {
        let name = key(&self.data, made);
        files::write_atomically(&self.entry(asked).with_extension("link"), |out| {
            Ok(out.write_all(name.as_bytes())?)
        })
    }

    fn prune(&self) {
        files::remove_abandoned_drafts(&self.folder);
        for entry in self.folder.read_dir().into_iter().flatten().flatten() {
            let path = entry.path();
            let age = entry.metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok());
            let is_entry = match path.extension() {
                Some(extension) => extension == "link" || extension == "lock",
                None => path.join(MANIFEST).exists(),
            };
            if is_entry && age.is_some_and(|age| age > KEPT_FOR) {
                // This fails for a path that is not named by a hash, which is then left alone.
                let _ = owned::remove_cached(&path);
            }
        }
    }
}
