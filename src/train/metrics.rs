//! A step's metrics: what an objective logs, and its means over the micro-batches and the ranks.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use mila_nn::{Counts, RouterStats};
use serde::{Serialize, Serializer};

use super::ranks::{Ranks, Totals};

/// One line of `metrics.jsonl`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's number, from 1.
    pub step: u64,
    /// The objective's loss, before the update. For next-token loss, the mean cross-entropy over the step's targets.
    pub loss: f64,
    /// The optimizer's learning rate.
    pub lr: f64,
    /// The norm of all gradients, before clipping.
    pub grad_norm: f64,
    /// The seconds of training so far, validation and earlier calls included.
    pub elapsed_s: f64,
    /// With examples, the tokens of the step that are not padding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<usize>,
    /// With examples, the tokens that the loss covers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub targets: Option<usize>,
    /// The validation loss after the update, where it was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    /// The routers' balance loss, as the mean over the MoE layers and without its weight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balance_loss: Option<f64>,
    /// The routers' z-loss, as the mean over the MoE layers and without its weight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub z_loss: Option<f64>,
    /// For each MoE layer, each expert's share of the choices.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expert_load: Vec<Vec<f32>>,
    /// The step of the best checkpoint so far, which a resume restores, for early stopping. It is not in the log, and
    /// needs a `train.checkpoint_every` above 0.
    #[serde(skip)]
    pub best_step: Option<u64>,
    /// What else the objective logged. In the log, each is a key beside `loss`.
    #[serde(flatten)]
    pub metrics: NamedMetrics,
}

/// The keys of a [`StepReport`] that an objective can't log as metrics.
pub(super) const RESERVED: [&str; 9] =
    ["step", "lr", "grad_norm", "elapsed_s", "tokens", "targets", "balance_loss", "z_loss", "expert_load"];
/// What the names of a validation's metrics start with.
pub(super) const VALIDATION_PREFIX: &str = "val_";
pub(super) const MOST_METRICS: usize = 32;
const LONGEST_NAME: usize = 48;

/// An objective's own metrics of one step. Those of a validation have `val_` before their names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamedMetrics(pub(super) Vec<(Arc<str>, f64)>);

impl NamedMetrics {
    /// The metric `name`, if this step logged it.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// Each name and value, in the order in which they were logged.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (&**name, *value))
    }
}

impl Serialize for NamedMetrics {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// One rank's mean of one metric.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    /// Padded with zeros, and all zeros in a free row.
    name: [u8; LONGEST_NAME],
    mean: f64,
    count: f64,
}

impl Row {
    fn name(&self) -> &str {
        let len = self.name.iter().position(|&byte| byte == 0).unwrap_or(LONGEST_NAME);
        std::str::from_utf8(&self.name[..len]).unwrap_or_default()
    }
}

/// What a rank sends. Its size is fixed, so the ranks need not log the same metrics, or in the same order.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Message {
    rows: [Row; MOST_METRICS],
    router_values: u64,
}

/// The metrics that have been logged since they were last taken. Once it has seen each name, it allocates nothing.
pub(super) struct MetricTable {
    /// What goes before each name in the log.
    prefix: &'static str,
    own: Message,
    all: Vec<Message>,
    /// Every name so far, with the prefix.
    names: Vec<Arc<str>>,
    /// The routers' summed balance loss and z-loss, and then each expert's load, as this rank's part of the step's.
    routers: Vec<f64>,
    /// The experts of each router.
    experts: Vec<usize>,
    router_totals: Totals,
}

fn too_many(name: &str) -> String {
    format!(
        "`{name}` is one more than the {MOST_METRICS} metrics that a run can have, `loss` included; log fewer names"
    )
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_./-".contains(&byte);
    ensure!(
        (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(is_plain),
        "{name:?} can't name a metric; use up to {LONGEST_NAME} letters, digits and `_./-`"
    );
    ensure!(!RESERVED.contains(&name), "the trainer logs `{name}` itself; give the metric another name");
    ensure!(
        !name.starts_with(VALIDATION_PREFIX),
        "`{name}` can't name a metric, as the trainer puts `{VALIDATION_PREFIX}` before those of a validation; \
         leave that out"
    );
    Ok(())
}

impl MetricTable {
    pub fn new(prefix: &'static str) -> Self {
        Self {
            prefix,
            own: Message::zeroed(),
            all: Vec::new(),
            names: Vec::new(),
            routers: Vec::new(),
            experts: Vec::new(),
            router_totals: Totals::default(),
        }
    }

    pub fn log(&mut self, name: &str, mean: f64, count: usize) -> Result<()> {
        check_name(name)?;
        let row = self.own.rows.iter_mut().find(|row| row.name() == name || row.name().is_empty());
        let row = row.with_context(|| too_many(name))?;
        row.name[..name.len()].copy_from_slice(name.as_bytes());
        // The mean of nothing may be 0 / 0.
        if count > 0 {
            row.count += count as f64;
            row.mean += (mean - row.mean) * (count as f64 / row.count);
        }
        Ok(())
    }

    /// Whether this rank has logged `name` since the last [`take`](Self::take).
    pub fn has(&self, name: &str) -> bool {
        self.own.rows.iter().any(|row| row.name() == name)
    }

    pub fn log_routers(&mut self, routers: &[RouterStats], own: Counts, whole: Counts) {
        self.experts.clear();
        self.routers.clear();
        if routers.is_empty() {
            return;
        }
        let sequences = own.sequences as f64 / whole.sequences.max(1) as f64;
        let tokens = own.tokens as f64 / whole.tokens.max(1) as f64;
        self.routers.push(routers.iter().map(|router| router.balance_loss).sum::<f64>() * sequences);
        self.routers.push(routers.iter().map(|router| router.z_loss).sum::<f64>() * sequences);
        for router in routers {
            self.experts.push(router.load.len());
            self.routers.extend(router.load.iter().map(|share| share * tokens));
        }
    }

    /// Takes the means over all ranks, and starts afresh. It gives `loss`, and adds the others to `named`.
    ///
    /// A metric that covers nothing is left out. So is such a loss in validation, while a step's is 0.
    pub fn take(&mut self, ranks: &Ranks, named: &mut NamedMetrics) -> Result<Option<f64>> {
        self.own.router_values = self.routers.len() as u64;
        self.all.resize(ranks.count(), Message::zeroed());
        ranks.gather_into(bytemuck::bytes_of(&self.own), bytemuck::cast_slice_mut(&mut self.all))?;
        ensure!(
            self.all.iter().all(|message| message.router_values == self.own.router_values),
            "some ranks logged their routers and some did not; call `log_routers` on all"
        );
        self.own = Message::zeroed();

        let mut loss = None;
        let rows = || self.all.iter().flat_map(|message| &message.rows).filter(|row| row.name[0] != 0);
        for (index, first) in rows().enumerate() {
            if rows().take(index).any(|earlier| earlier.name == first.name) {
                continue;
            }
            let same = || rows().filter(|row| row.name == first.name);
            let count: f64 = same().map(|row| row.count).sum();
            let mean = same().map(|row| row.mean * (row.count / count.max(1.0))).sum();
            if first.name() == "loss" {
                loss = (count > 0.0 || self.prefix.is_empty()).then_some(mean);
            } else if count > 0.0 {
                named.0.push((intern(&mut self.names, self.prefix, first.name())?, mean));
            }
        }
        Ok(loss)
    }

    /// Follows [`take`](Self::take), and writes the routers' losses and the experts' load over all ranks.
    pub fn take_routers(&mut self, ranks: &Ranks, report: &mut StepReport) -> Result<()> {
        report.balance_loss = None;
        report.z_loss = None;
        report.expert_load.resize_with(self.experts.len(), Vec::new);
        if self.experts.is_empty() {
            return Ok(());
        }
        let sums = self.router_totals.sum(ranks, self.routers.drain(..))?;
        let layers = self.experts.len() as f64;
        report.balance_loss = Some(sums[0] / layers);
        report.z_loss = Some(sums[1] / layers);
        let mut shares = sums[2..].iter().map(|&share| share as f32);
        for (load, experts) in report.expert_load.iter_mut().zip(self.experts.drain(..)) {
            load.clear();
            load.extend(shares.by_ref().take(experts));
        }
        Ok(())
    }
}

/// `prefix` and then `name`, allocated only the first time.
fn intern(names: &mut Vec<Arc<str>>, prefix: &str, name: &str) -> Result<Arc<str>> {
    if let Some(known) = names.iter().find(|known| known[prefix.len()..] == *name) {
        return Ok(known.clone());
    }
    ensure!(names.len() + 1 < MOST_METRICS, too_many(name));
    let new: Arc<str> = format!("{prefix}{name}").into();
    names.push(new.clone());
    Ok(new)
}
