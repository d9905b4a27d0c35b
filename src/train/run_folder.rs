//! The folder of a run, held by one process at a time, and its log.

use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mila_nn::Module;
use serde::Deserialize;
use serde_json::Value;

use super::checkpoint::{self, Contents, Retention, RunState};
use super::metrics::StepReport;
use super::options::TrainOptions;
use super::run_model::{RunModel, set_aside};
use crate::formats::folder;
use crate::io::files::{self, owned};

/// The folder of a run, held by this process. Nothing in it has been changed yet.
pub(super) struct Claim {
    pub path: PathBuf,
    /// Locked for as long as this lives.
    log: File,
}

impl Drop for Claim {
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

/// Whether the log in `run` is empty, or starts as those of mila do.
fn has_own_log(run: &Path) -> bool {
    const OPENING: &[u8] = br#"{"step":1,"loss":"#;
    let mut found = Vec::new();
    // A log that is absent or can't be read is left to `Claim::lock`.
    let _ = File::open(run.join(folder::METRICS))
        .and_then(|log| log.take(OPENING.len() as u64).read_to_end(&mut found));
    OPENING.starts_with(&found)
}

fn expect_empty(path: &Path) -> Result<()> {
    let advice = if folder::is_run(path) {
        "add `--resume` to carry that run on, or choose another `--out`"
    } else {
        "choose another `--out`"
    };
    files::expect_empty(path, advice)
}

impl Claim {
    /// The run that `--resume` carries on, if one has been started. Any other folder must be empty.
    pub fn existing(options: &TrainOptions) -> Result<Option<Self>> {
        let Some(out) = &options.out else {
            ensure!(!options.resume, "`--resume` needs `--out`, the folder of the run to carry on");
            return Ok(None);
        };
        if !options.resume || !folder::is_run(out) {
            return expect_empty(out).map(|()| None);
        }
        // A later format is refused. A config that is damaged is only written again.
        if files::read_json::<Value>(&out.join(folder::CONFIG)).is_ok() {
            folder::read_raw_config(out)?;
        }
        if folder::checkpoints(out)?.is_empty() {
            ensure!(
                !out.join(folder::WEIGHTS).exists(),
                "{} has trained weights but no checkpoint to carry on from; start a new run with `--init`",
                out.display()
            );
            ensure!(
                has_own_log(out),
                "{} has no checkpoint, and mila did not write its {}; choose another `--out`",
                out.display(),
                folder::METRICS
            );
        }
        Self::lock(out.clone()).map(Some)
    }

    /// Marks a new or empty folder as that of a run of `config`.
    pub fn create(options: &TrainOptions, config: &Value) -> Result<Self> {
        let path = options.out.clone().map_or_else(fresh_folder, Ok)?;
        fs::create_dir_all(&path).with_context(|| format!("can't create the folder {}", path.display()))?;
        expect_empty(&path)?;
        folder::write_config(&path, config)?;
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
        Ok(Self { path, log })
    }

    /// Drops the lines of the log after `step`, which a resumed run writes again.
    fn rewind_log(&mut self, step: u64) -> Result<()> {
        #[derive(Deserialize)]
        struct Line {
            step: u64,
        }
        let mut lines = BufReader::new(&self.log);
        let mut line = Vec::new();
        let mut read = 0;
        let mut kept = 0;
        loop {
            line.clear();
            read += lines.read_until(b'\n', &mut line)? as u64;
            match serde_json::from_slice::<Line>(&line) {
                _ if !line.ends_with(b"\n") => break,
                Ok(line) if line.step > step => break,
                Ok(_) => kept = read,
                // A damaged line costs none of the others.
                Err(_) => {}
            }
        }
        self.log.set_len(kept)?;
        self.log.seek(SeekFrom::Start(kept))?;
        Ok(())
    }

    /// Takes the folder back to `state`. `model` has just been read from the checkpoint `latest`, if there is one.
    pub fn begin(
        mut self,
        latest: Option<&Path>,
        config: &Value,
        model: &dyn Module,
        state: &RunState,
        note: &mut dyn FnMut(&str),
    ) -> Result<RunFolder> {
        files::remove_abandoned_drafts(&self.path);
        files::remove_abandoned_drafts(&self.path.join(folder::CHECKPOINTS));
        let run_model = RunModel::new(&self.path, latest, model)?;
        if let Some(latest) = latest {
            checkpoint::set_damaged_aside(&self.path, latest)?;
            run_model.copy_text(latest, note)?;
        }
        self.rewind_log(state.step)?;
        let config_file = self.path.join(folder::CONFIG);
        if config_file.exists() && !owned::is_marked(&self.path) {
            set_aside(&config_file, note)?;
        }
        folder::write_config(&self.path, config)?;
        let retention = Retention::of(&self.path, state)?;
        Ok(RunFolder { claim: self, model: run_model, retention, line: Vec::with_capacity(1 << 16) })
    }
}

/// The folder of a run that is training.
pub(super) struct RunFolder {
    claim: Claim,
    pub model: RunModel,
    retention: Retention,
    line: Vec<u8>,
}

impl RunFolder {
    pub fn path(&self) -> &Path {
        &self.claim.path
    }

    fn log_failed(&self) -> String {
        format!("can't write {}", self.path().join(folder::METRICS).display())
    }

    pub fn log(&mut self, report: &StepReport) -> Result<()> {
        self.line.clear();
        serde_json::to_writer(&mut self.line, report)?;
        self.line.push(b'\n');
        self.claim.log.write_all(&self.line).with_context(|| self.log_failed())
    }

    /// Writes a checkpoint, which is whole or absent, and only then deletes those that it replaces.
    /// The run keeps its latest `keep`.
    pub fn save(
        &mut self,
        contents: &Contents<'_>,
        keep: usize,
        state: &mut RunState,
        note: &mut dyn FnMut(&str),
    ) -> Result<()> {
        // No checkpoint is ever ahead of the log.
        self.claim.log.sync_data().with_context(|| self.log_failed())?;
        let run = &self.claim.path;
        let target = folder::checkpoint_path(run, state.step);
        if target.symlink_metadata().is_ok() {
            set_aside(&target, note)?;
        }
        state.replaces = self.retention.replaced(run, keep, state)?;
        let written = files::write_new_folder(&target, folder::CONFIG, |draft| {
            checkpoint::write(draft, contents, state)?;
            self.model.follow(draft, &target, note)
        });
        written.with_context(|| {
            format!(
                "can't save the checkpoint {}; earlier ones are unharmed, and `--resume` carries on from them",
                target.display()
            )
        })?;
        files::sync_folder(run);
        checkpoint::prune(run, state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_free_once_its_run_has_ended_whoever_has_a_copy_of_the_handle() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let run = Claim::lock(folder.path().into())?;
        let _inherited = run.log.try_clone()?;
        assert!(Claim::lock(folder.path().into()).is_err());
        drop(run);
        Claim::lock(folder.path().into())?;
        Ok(())
    }
}
