//! Reading a run folder, a few more lines at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::series::Series;
use crate::formats::folder::{METRICS, read_raw_config};
use crate::io::secrets::hide_secrets;
use crate::train::metrics::{MOST_METRICS, RESERVED, VALIDATION_PREFIX};

pub(super) const SAMPLES: &str = "samples.jsonl";

/// What can be drawn over the steps.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Metric {
    Loss,
    ValLoss,
    LearningRate,
    GradNorm,
    Speed,
    Balance,
    RouterZ,
    /// The largest share of any expert, over the even share.
    Busiest,
    /// An objective's own, under its key in the log.
    Named(String),
}

impl Metric {
    pub fn is_validation(&self) -> bool {
        match self {
            Self::Named(name) => name.starts_with(VALIDATION_PREFIX),
            other => *other == Self::ValLoss,
        }
    }
}

/// A line of the log.
#[derive(Default, Deserialize)]
struct Line {
    step: u64,
    elapsed_s: f64,
    loss: Option<f64>,
    lr: Option<f64>,
    grad_norm: Option<f64>,
    tokens: Option<f64>,
    val_loss: Option<f64>,
    balance_loss: Option<f64>,
    z_loss: Option<f64>,
    #[serde(default)]
    expert_load: Vec<Vec<f64>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// A line of `samples.jsonl`.
#[derive(Serialize, Deserialize)]
pub(super) struct Sample {
    pub step: u64,
    pub prompt: String,
    pub text: String,
}

/// A step's metrics or its samples, with the run's seconds so far.
pub(super) enum Entry<'a> {
    Step(u64, f64, &'a [(Metric, f64)]),
    Samples(&'a [Sample], f64),
}

/// Where a run stands, as [`write_report`](crate::write_report) found it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RunSummary {
    /// Its folder, as it was given.
    pub run: String,
    /// The steps done.
    pub steps: u64,
    /// The steps of the whole run.
    pub planned_steps: u64,
    /// The training loss of the last step.
    pub loss: Option<f64>,
    /// The last validation loss.
    pub val_loss: Option<f64>,
    /// The lowest validation loss.
    pub best_val_loss: Option<f64>,
    /// The tokens a second, over the steps that do not also validate.
    pub tokens_per_s: Option<f64>,
    /// The seconds of training.
    pub elapsed_s: f64,
}

/// A file of JSON lines that may be growing, and how much of it has been read.
#[derive(Default)]
struct Tail {
    bytes: u64,
    lines: usize,
}

impl Tail {
    /// A last line without its end is still being written, and is left for the next call.
    fn read<T: DeserializeOwned>(
        &mut self,
        path: &Path,
        mut each: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let unreadable = || format!("can't read {}", path.display());
        let mut file = BufReader::new(File::open(path).with_context(unreadable)?);
        let mut line = Vec::new();
        file.seek(SeekFrom::Start(self.bytes)).with_context(unreadable)?;
        while file.read_until(b'\n', &mut line).with_context(unreadable)? > 0 && line.ends_with(b"\n") {
            if !line.trim_ascii().is_empty() {
                let damaged = || format!("line {} of {} is damaged", self.lines + 1, path.display());
                each(serde_json::from_slice(&line).with_context(damaged)?)?;
            }
            self.bytes += line.len() as u64;
            self.lines += 1;
            line.clear();
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Run {
    pub folder: PathBuf,
    /// As it is written, less the secrets of its URLs. It may name components that this program lacks.
    pub config: Value,
    series: BTreeMap<Metric, Series>,
    /// The objective's own metrics, without `val_`, in the order in which the log first has them.
    pub names: Vec<String>,
    last: Line,
    val_loss: Option<f64>,
    /// For each MoE layer, each expert's share of the choices, averaged over about the last twenty steps.
    pub expert_load: Vec<Vec<f64>>,
    /// Of the latest step that has any, and a spread of earlier ones.
    pub samples: Vec<Sample>,
    tails: [Tail; 2],
}

impl Run {
    /// Reads only the config.
    pub fn open(folder: &Path) -> Result<Self> {
        let shown = folder.display();
        ensure!(folder.is_dir(), "there is no folder {shown}; give the `--out` of a run");
        ensure!(folder.join(METRICS).is_file(), "{shown} is not a run: it has no {METRICS}");
        let mut config = read_raw_config(folder)?;
        // A run that mila 0.1.0 wrote has its URLs whole.
        hide_secrets(&mut config);
        Ok(Self { folder: folder.into(), config, ..Self::default() })
    }

    /// Whether the sample's prompt is blank or the user's own, or the user lets the page quote the data.
    fn may_show(&self, sample: &Sample) -> bool {
        let report = &self.config["report"];
        let is_given =
            report["prompts"].as_array().is_some_and(|all| all.iter().any(|own| *own == *sample.prompt));
        sample.prompt.trim().is_empty() || is_given || report["quote_data"] == true
    }

    pub fn series(&self, metric: &Metric) -> Option<&Series> {
        self.series.get(metric)
    }

    /// Reads what has been written since the last call, and tells `observe` of it.
    pub fn catch_up(&mut self, mut observe: impl FnMut(Entry<'_>) -> Result<()>) -> Result<()> {
        let mut tails = std::mem::take(&mut self.tails);
        let [log, samples] = [METRICS, SAMPLES].map(|name| self.folder.join(name));
        let mut new = Vec::new();
        let mut read = || {
            if samples.exists() {
                tails[1].read(&samples, |sample: Sample| {
                    new.extend(self.may_show(&sample).then_some(sample));
                    Ok(())
                })?;
            }
            // Each step's samples follow its line, so that readers see the steps rise.
            let mut waiting = new.chunk_by(|a, b| a.step == b.step).peekable();
            tails[0].read(&log, |line: Line| {
                let step = line.step;
                let seconds = line.elapsed_s;
                let metrics = self.take_in(line);
                observe(Entry::Step(step, seconds, &metrics))?;
                while let Some(samples) = waiting.next_if(|samples| samples[0].step <= step) {
                    observe(Entry::Samples(samples, seconds))?;
                }
                Ok(())
            })?;
            for samples in waiting {
                observe(Entry::Samples(samples, self.last.elapsed_s))?;
            }
            Ok(())
        };
        let outcome = read();
        self.tails = tails;
        self.samples.append(&mut new);
        thin(&mut self.samples);
        outcome
    }

    fn take_in(&mut self, line: Line) -> Vec<(Metric, f64)> {
        let size = |key: &str| self.config["train"][key].as_f64().unwrap_or(f64::NAN);
        let tokens = line.tokens.unwrap_or(size("batch") * size("sequence") * size("accumulate"))
            * line.step.saturating_sub(self.last.step) as f64;
        let seconds = line.elapsed_s - self.last.elapsed_s;
        let loads =
            line.expert_load.iter().flat_map(|layer| layer.iter().map(|share| share * layer.len() as f64));
        let metrics = [
            (Metric::Loss, line.loss),
            (Metric::ValLoss, line.val_loss),
            (Metric::LearningRate, line.lr),
            (Metric::GradNorm, line.grad_norm),
            (Metric::Speed, (line.val_loss.is_none() && seconds > 0.0).then_some(tokens / seconds)),
            (Metric::Balance, line.balance_loss),
            (Metric::RouterZ, line.z_loss),
            (Metric::Busiest, loads.reduce(f64::max)),
        ];
        let known =
            |(metric, value): (Metric, Option<f64>)| Some((metric, value.filter(|value| value.is_finite())?));
        let mut metrics: Vec<_> = metrics.into_iter().filter_map(known).collect();
        for (key, value) in &line.others {
            if let Some(value) = value.as_f64().filter(|_| self.admit(key)) {
                metrics.push((Metric::Named(key.clone()), value));
            }
        }
        for (metric, value) in &metrics {
            // A speed counts by its time, so that a mean is all the tokens over all the seconds.
            let weight = if matches!(metric, Metric::Speed) { seconds } else { 1.0 };
            self.series.entry(metric.clone()).or_default().add(line.step, *value, weight);
        }

        if !self.expert_load.iter().map(Vec::len).eq(line.expert_load.iter().map(Vec::len)) {
            self.expert_load.clone_from(&line.expert_load);
        }
        for (mean, share) in self.expert_load.iter_mut().flatten().zip(line.expert_load.iter().flatten()) {
            *mean += (share - *mean) / line.step.clamp(1, 20) as f64;
        }
        self.val_loss = line.val_loss.or(self.val_loss);
        self.last = line;
        metrics
    }

    /// Whether the log's `key` is drawn as a metric of the objective's. Training and validation have only so many.
    fn admit(&mut self, key: &str) -> bool {
        let name = key.strip_prefix(VALIDATION_PREFIX).unwrap_or(key);
        if self.names.iter().any(|known| known == name) {
            return true;
        }
        let is_new = !RESERVED.contains(&key) && self.names.len() < 2 * MOST_METRICS;
        if is_new {
            self.names.push(name.into());
        }
        is_new
    }

    pub fn summary(&self) -> RunSummary {
        RunSummary {
            run: self.folder.display().to_string(),
            steps: self.last.step,
            planned_steps: self.config["train"]["steps"].as_u64().unwrap_or(self.last.step),
            loss: self.last.loss,
            val_loss: self.val_loss,
            best_val_loss: self
                .series(&Metric::ValLoss)
                .and_then(|series| series.bins.iter().map(|bin| bin.low).reduce(f64::min)),
            tokens_per_s: self.series(&Metric::Speed).and_then(Series::mean),
            elapsed_s: self.last.elapsed_s,
        }
    }
}

/// Keeps the samples of a dozen steps: the first, the last, and between them those that lie furthest apart.
fn thin(samples: &mut Vec<Sample>) {
    const STEPS: usize = 12;
    let mut steps: Vec<u64> = samples.iter().map(|sample| sample.step).collect();
    steps.dedup();
    while let Some(at) = (1..steps.len().saturating_sub(1))
        .filter(|_| steps.len() > STEPS)
        .min_by_key(|&at| steps[at + 1].abs_diff(steps[at - 1]))
    {
        steps.remove(at);
    }
    samples.retain(|sample| steps.contains(&sample.step));
}
