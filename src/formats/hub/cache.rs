//! One repository in the standard cache, which Python's libraries share:
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION            holds a commit
//!                     blobs/ETAG               a file's contents, or ETAG.incomplete while they arrive
//!                     snapshots/COMMIT/FILE    a link to a blob
//!                     .no_exist/COMMIT/FILE    the hub has no such file
//! ```

use std::cell::RefCell;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::client::{Client, Remote, is_hash};
use super::variables;
use crate::io::files::{self, owned};
use crate::io::http::{Retries, Transient};
use crate::io::progress::{Download, Progress};

/// Makes the folder that is to hold `path`.
fn with_parent(path: PathBuf) -> Result<PathBuf> {
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder)
        .with_context(|| format!("can't create {}; set HF_HUB_CACHE to another folder", folder.display()))?;
    Ok(path)
}

pub(super) struct Repository {
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(name: &str) -> Result<Self> {
        let cache = variables::cache().context("found no cache folder; set HF_HOME to one")?;
        let own = format!("models--{}", name.replace('/', "--"));
        Ok(Self { folder: cache.join(&own), locks: cache.join(".locks").join(own) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The commit that `revision` named when it was last fetched.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let named =
            || Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().to_owned());
        if is_hash(revision) { Some(revision.into()) } else { named().filter(|commit| is_hash(commit)) }
    }

    pub fn remember(&self, revision: &str, commit: &str) -> Result<()> {
        // A cache that is up to date may be read-only.
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = with_parent(self.folder.join("refs").join(revision))?;
        files::write_atomically(&path, |out| Ok(out.write_all(commit.as_bytes())?))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Whether the cache has `file`, or a record that the hub has no such file.
    pub fn knows(&self, commit: &str, file: &str) -> bool {
        self.snapshot(commit).join(file).exists() || self.marker(commit, file).exists()
    }

    /// Records that the hub has no such file. That only saves a request, so a read-only cache does without it.
    pub fn mark_lacking(&self, commit: &str, file: &str) {
        if let Ok(marker) = with_parent(self.marker(commit, file)) {
            let _ = File::create_new(marker);
        }
    }

    /// Puts `file` in the snapshot, downloading what the blobs do not hold already.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        remote: &Remote,
        client: &Client,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<()> {
        let blob = with_parent(self.folder.join("blobs").join(&remote.etag))?;
        let link = with_parent(self.snapshot(commit).join(file))?;
        let lock = File::create(with_parent(self.locks.join(format!("{}.lock", remote.etag)))?)?;
        // Some network file systems have no locks; there the checks below still refuse a spoilt file.
        let _ = lock.lock();
        if !blob.metadata().is_ok_and(|blob| blob.len() == remote.size) {
            let observe = RefCell::new(observe);
            let mut furthest = 0;
            let mut note = |text: &str| observe.borrow_mut()(Progress::Note(text));
            let downloaded = Retries::ALL.run(&mut note, |came_further| {
                download(&blob, remote, client, &mut |done| {
                    *came_further |= done > furthest;
                    furthest = furthest.max(done);
                    observe.borrow_mut()(Progress::Download(Download { file, done, total: remote.size }));
                })
            });
            if let Err(error) = &downloaded
                && error.is::<Transient>()
            {
                bail!("can't download {file}: {error:#}; run the command again to carry on");
            }
            downloaded.with_context(|| format!("can't download {file}"))?;
        }
        if !link.exists() {
            // It may be a link to a blob that was deleted.
            owned::remove_dangling_link(&link)?;
            #[cfg(unix)]
            let _ = std::os::unix::fs::symlink(Path::new("../../blobs").join(&remote.etag), &link);
        }
        if !link.exists() {
            fs::hard_link(&blob, &link).or_else(|_| fs::rename(&blob, &link))?;
        }
        Ok(())
    }
}

/// Resumes from what an earlier try left, and gives `blob` its name only when it is whole.
fn download(blob: &Path, remote: &Remote, client: &Client, report: &mut dyn FnMut(u64)) -> Result<()> {
    let partial = blob.with_extension("incomplete");
    let mut out = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&partial)?;
    let kept = Some(out.metadata()?.len()).filter(|&kept| kept < remote.size).unwrap_or(0);
    let (mut done, body) = client.open(remote, kept)?;
    out.set_len(done)?;
    let mut hash = Sha256::new();
    io::copy(&mut out, &mut hash)?;
    ensure!(out.stream_position()? == done, "another program is writing {}", partial.display());

    let mut body = body.take(remote.size - done);
    let mut block = vec![0; 1 << 18];
    while done < remote.size {
        report(done);
        let cause = match body.read(&mut block) {
            Ok(0) => "the hub closed the connection".into(),
            Err(error) => error.to_string(),
            Ok(count) => {
                out.write_all(&block[..count])
                    .with_context(|| format!("can't write {}", partial.display()))?;
                hash.update(&block[..count]);
                done += count as u64;
                continue;
            }
        };
        bail!(Transient::broken(format!(
            "the download was cut after {done} of {} bytes ({cause})",
            remote.size
        )));
    }
    // The ETag of a large file is its SHA-256.
    if remote.etag.len() == 64 && format!("{:x}", hash.finalize()) != remote.etag {
        owned::remove_cached(&partial)?;
        bail!("what arrived does not have the SHA-256 that the hub states; run the command again");
    }
    out.sync_all()?;
    fs::rename(&partial, blob)?;
    report(done);
    Ok(())
}
