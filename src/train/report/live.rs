//! Keeping a run's page, samples and events up to date while it trains.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};

use super::events::Events;
use super::run::{Run, SAMPLES, Sample};
use super::{PAGE, ReportConfig, page};
use crate::io::files;
use crate::io::progress::Progress;

/// None of its failures ends a run: the first of each kind becomes a note. Dropping it updates the page a last time.
pub(crate) struct Reporter {
    folder: PathBuf,
    config: ReportConfig,
    /// What has been read and written so far. After a failure, the next update starts afresh.
    state: Option<(Run, Option<Events>)>,
    updated: Instant,
    warned: bool,
}

impl Reporter {
    /// For a run whose log ends at `step`.
    pub fn start(
        folder: &Path,
        config: &ReportConfig,
        step: u64,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Self {
        let mut reporter = Self {
            folder: folder.into(),
            config: config.clone(),
            state: None,
            updated: Instant::now(),
            warned: false,
        };
        let outcome = reporter.rewind_samples(step);
        if let Err(error) = outcome {
            reporter.stop_sampling(error, observe);
        }
        let outcome = reporter.rewind_events(step).and_then(|()| reporter.update(true));
        reporter.warn(outcome, observe);
        reporter
    }

    /// Drops the samples after `step`, which a resumed run writes again, and any line that a kill cut short.
    fn rewind_samples(&self, step: u64) -> Result<()> {
        let path = self.folder.join(SAMPLES);
        if !path.exists() {
            return Ok(());
        }
        let all = fs::read(&path)?;
        const OPENING: &[u8] = br#"{"step":"#;
        let is_sample = |line: &[u8]| serde_json::from_slice::<Sample>(line).is_ok();
        let was_cut = !all.ends_with(b"\n") && all.iter().zip(OPENING).all(|(found, ours)| found == ours);
        ensure!(
            was_cut || all.split(|&byte| byte == b'\n').any(is_sample),
            "mila did not write {}; move it",
            path.display()
        );
        let is_kept = |line: &&[u8]| {
            line.ends_with(b"\n")
                && serde_json::from_slice::<Sample>(line).is_ok_and(|sample| sample.step <= step)
        };
        let mut kept = all.split_inclusive(|&byte| byte == b'\n').filter(is_kept);
        files::write_atomically(&path, |out| Ok(kept.try_for_each(|line| out.write_all(line))?))
    }

    /// An earlier part of the run, or `mila report`, may have written events whether or not this part does.
    fn rewind_events(&self, step: u64) -> Result<()> {
        if Events::exist(&self.folder)
            && let Some(mut events) = Events::open(&self.folder)?
        {
            events.rewind(step)?;
        }
        Ok(())
    }

    fn stop_sampling(&mut self, cause: Error, observe: &mut dyn FnMut(Progress<'_>)) {
        if std::mem::take(&mut self.config.sample_tokens) > 0 {
            observe(Progress::Note(&format!("warning: there will be no more samples: {cause:#}")));
        }
    }

    /// Writes the page if `report.every_s` have passed. Otherwise it allocates nothing.
    pub fn update_if_due(&mut self, observe: &mut dyn FnMut(Progress<'_>)) {
        if self.config.every_s > 0 && self.updated.elapsed().as_secs() >= self.config.every_s {
            let outcome = self.update(true);
            self.warn(outcome, observe);
        }
    }

    /// Stores each prompt and continuation that `take` gives, unless samples are off.
    pub fn add_samples(
        &mut self,
        step: u64,
        take: impl FnOnce(&ReportConfig) -> Result<Vec<(String, String)>>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) {
        if self.config.sample_tokens > 0
            && let Err(error) = take(&self.config).and_then(|samples| self.write_samples(step, samples))
        {
            self.stop_sampling(error, observe);
        }
    }

    fn write_samples(&self, step: u64, samples: Vec<(String, String)>) -> Result<()> {
        if samples.is_empty() {
            return Ok(());
        }
        let path = self.folder.join(SAMPLES);
        let mut lines = String::new();
        for (prompt, text) in samples {
            lines += &(serde_json::to_string(&Sample { step, prompt, text })? + "\n");
        }
        let written = File::options()
            .append(true)
            .create(true)
            .open(&path)
            .and_then(|mut file| file.write_all(lines.as_bytes()));
        written.with_context(|| format!("can't write {}", path.display()))
    }

    fn update(&mut self, training: bool) -> Result<()> {
        self.updated = Instant::now();
        let (mut run, mut events) = match self.state.take() {
            Some(state) => state,
            None => (
                Run::open(&self.folder)?,
                self.config.tensorboard.then(|| Events::open(&self.folder)).transpose()?.flatten(),
            ),
        };
        match &mut events {
            Some(events) => {
                run.catch_up(|entry| events.add(entry))?;
                events.flush()?;
            }
            None => run.catch_up(|_| Ok(()))?,
        }
        let (run, _) = self.state.insert((run, events));
        let reload_s = (training && self.config.every_s > 0).then_some(self.config.every_s.max(30));
        page::write(std::slice::from_ref(run), reload_s, &self.folder.join(PAGE))
    }

    fn warn(&mut self, outcome: Result<()>, observe: &mut dyn FnMut(Progress<'_>)) {
        if let Err(error) = outcome
            && !std::mem::replace(&mut self.warned, true)
        {
            observe(Progress::Note(&format!("warning: {PAGE} is not up to date: {error:#}")));
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        // The run may be ending because the disk is full, which it reports itself.
        let _ = self.update(false);
    }
}
