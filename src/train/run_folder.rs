//! The folder of a run, held by one process at a time, and its log.

use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{StepReport, TrainOptions};
use crate::files;
use crate::store::folder::{self, TextFiles};

pub(super) struct RunFolder {
    pub path: PathBuf,
    /// Locked for as long as this lives.
    log: File,
    line: Vec<u8>,
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // Closing is not enough: a child process that another thread is starting holds a copy of the handle.
        let _ = self.log.unlock();
    }
}

/// `runs/1`, `runs/2`, ...: one after the highest, so that the latest run sorts last.
fn fresh_folder() -> Result<PathBuf> {
    let runs = Path::new("runs");
    let failed = || "can't create a folder under runs/; choose one with `--out`";
    let entries = fs::create_dir_all(runs).and_then(|()| runs.read_dir()).with_context(failed)?;
    let numbers = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok());
    let mut number = u64::from(numbers.max().unwrap_or(0));
    loop {
        number += 1;
        let folder = runs.join(number.to_string());
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return made.map(|()| folder).with_context(failed),
        }
    }
}

impl RunFolder {
    /// The run that `--resume` carries on, if one has been started.
    pub fn existing(options: &TrainOptions) -> Result<Option<Self>> {
        match &options.out {
            None if options.resume => bail!("`--resume` needs `--out`, the folder of the run to carry on"),
            Some(out) if options.resume && folder::is_run(out) => {
                // A later format is refused. A config that is damaged is only written again.
                if files::read_json::<Value>(&out.join(folder::CONFIG)).is_ok() {
                    folder::read_raw_config(out)?;
                }
                let run = Self::lock(out.clone())?;
                ensure!(
                    !out.join(folder::WEIGHTS).exists() || !folder::checkpoints(out)?.is_empty(),
                    "{} has trained weights but no checkpoint to carry on from; start a new run with `--init`",
                    out.display()
                );
                Ok(Some(run))
            }
            Some(out) if out.read_dir().is_ok_and(|mut entries| entries.next().is_some()) => {
                Self::create(options).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Starts a run in a new or empty folder.
    pub fn create(options: &TrainOptions) -> Result<Self> {
        let path = options.out.clone().map_or_else(fresh_folder, Ok)?;
        let resumable = folder::is_run(&path);
        files::create_empty_folder(
            &path,
            if resumable {
                "add `--resume` to carry that run on, or choose another `--out`"
            } else {
                "choose another `--out`"
            },
        )?;
        Self::lock(path)
    }

    fn lock(path: PathBuf) -> Result<Self> {
        let log = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path.join(folder::METRICS));
        let log = log.with_context(|| format!("can't write in {}", path.display()))?;
        // A file system without locks is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = log.try_lock() {
            bail!(
                "another process is training in {}; wait for it, or choose another `--out`",
                path.display()
            );
        }
        Ok(Self { path, log, line: Vec::with_capacity(1 << 16) })
    }

    /// Drops the lines after `step`, which a resumed run writes again, and the drafts that a kill has left.
    pub fn rewind(&mut self, step: u64) -> Result<()> {
        #[derive(Deserialize)]
        struct Line {
            step: u64,
        }
        files::remove_drafts(&self.path)?;
        if folder::checkpoints(&self.path)?.is_empty() {
            // The run starts afresh, perhaps with another tokenizer than that of a failed attempt.
            TextFiles::remove(&self.path)?;
        }
        let (mut lines, mut read, mut kept) = (BufReader::new(&self.log), 0, 0);
        loop {
            self.line.clear();
            read += lines.read_until(b'\n', &mut self.line)? as u64;
            match serde_json::from_slice::<Line>(&self.line) {
                _ if !self.line.ends_with(b"\n") => break,
                Ok(line) if line.step > step => break,
                Ok(_) => kept = read,
                // A damaged line costs none of the others.
                Err(_) => {}
            }
        }
        self.log.set_len(kept)?;
        Ok(self.log.seek(SeekFrom::Start(kept)).map(drop)?)
    }

    pub fn log(&mut self, report: &StepReport) -> Result<()> {
        self.line.clear();
        serde_json::to_writer(&mut self.line, report)?;
        self.line.push(b'\n');
        self.log
            .write_all(&self.line)
            .with_context(|| format!("can't write {}", self.path.join(folder::METRICS).display()))
    }

    /// Puts the log on the disk, so that no checkpoint is ahead of it.
    pub fn sync_log(&self) -> Result<()> {
        self.log
            .sync_data()
            .with_context(|| format!("can't write {}", self.path.join(folder::METRICS).display()))
    }

    /// Deletes the weights of an earlier stop, which must not stand for the run beside a later checkpoint.
    pub fn remove_weights(&self) -> Result<()> {
        let weights = self.path.join(folder::WEIGHTS);
        if weights.exists() { fs::remove_file(&weights) } else { Ok(()) }
            .with_context(|| format!("can't remove {}", weights.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_free_once_its_run_has_ended_whoever_has_a_copy_of_the_handle() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let run = RunFolder::lock(folder.path().into())?;
        let _inherited = run.log.try_clone()?;
        assert!(RunFolder::lock(folder.path().into()).is_err());
        drop(run);
        RunFolder::lock(folder.path().into()).map(drop)
    }
}
