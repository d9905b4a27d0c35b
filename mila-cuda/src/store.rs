//! What is kept on disk between runs: compiled kernels, and the self-check's verdicts on them.
//!
//! All of it can be made again, so a folder that can't be written, or a damaged file, only costs time.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::Result;
use mila_core::backend::cache_folder;
use sha2::{Digest, Sha256};

/// A file that is named after all that its contents depend on, and that ends with their SHA-256.
pub struct Entry(Option<PathBuf>);

impl Entry {
    /// The sources of all kernels are part of every key.
    pub fn new(name: &str, key: &str) -> Self {
        static SOURCES: LazyLock<Sha256> = LazyLock::new(|| {
            let files = mila_kernels::SOURCES.iter().chain(mila_kernels::HEADERS);
            files.fold(Sha256::new_with_prefix(env!("CARGO_PKG_VERSION")), |hash, file| {
                hash.chain_update(file.text)
            })
        });
        let hash = format!("{:x}", SOURCES.clone().chain_update(key).finalize());
        Self(cache_folder().ok().map(|folder| folder.join("cuda").join(format!("{name}-{}", &hash[..24]))))
    }

    pub fn path(&self) -> Option<&PathBuf> {
        self.0.as_ref()
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let mut bytes = fs::read(self.path()?).ok()?;
        let sum = bytes.split_off(bytes.len().checked_sub(Sha256::output_size())?);
        (Sha256::digest(&bytes)[..] == sum).then_some(bytes)
    }

    pub fn write(&self, bytes: &[u8]) {
        let Some((path, folder)) = self.path().and_then(|path| Some((path, path.parent()?))) else { return };
        let write = || -> Result<()> {
            fs::create_dir_all(folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(bytes)?;
            draft.write_all(&Sha256::digest(bytes))?;
            draft.persist(path)?;
            Ok(())
        };
        let _ = write();
    }
}
