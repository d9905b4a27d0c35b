//! The learning rate over a run.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits;
use crate::number_or_auto::NumberOrAuto;

/// What the rate does after the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScheduleKind {
    /// It stays at the peak.
    Constant,
    /// It follows half a cosine down to the final rate.
    #[default]
    Cosine,
    /// It falls in a line to the final rate.
    Linear,
    /// It stays at the peak, and falls in a line over the last part of the run: warmup-stable-decay (WSD).
    FlatThenDecay,
}

/// A linear warm-up to the optimizer's rate, and a decay from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Schedule {
    /// The shape of the decay. In JSON the key is `type`.
    #[serde(rename = "type")]
    pub kind: ScheduleKind,
    /// The step at which the peak is reached, which may be beyond the run's end. `"auto"`, in Rust
    /// `Schedule::AUTO_WARMUP`, is a tenth of the run, up to `max_warmup`.
    #[serde(with = "NumberOrAuto::<{ Schedule::AUTO_WARMUP }>")]
    #[schemars(with = "NumberOrAuto<0>")]
    pub warmup: u64,
    /// The most steps that a warm-up of `"auto"` takes.
    pub max_warmup: u64,
    /// The rate at the last step, or the peak if that is lower. By default a tenth of the peak.
    pub final_lr: Option<f64>,
    /// For `flat_then_decay`, the share of all steps that the decay takes.
    pub decay: f64,
}

impl Default for Schedule {
    fn default() -> Self {
        Self { kind: ScheduleKind::default(), warmup: 0, max_warmup: 100, final_lr: None, decay: 0.2 }
    }
}

impl Schedule {
    /// The value of [`warmup`](Self::warmup) that JSON spells `"auto"`.
    pub const AUTO_WARMUP: u64 = u64::MAX;

    /// The step at which a run of `steps` reaches its peak.
    pub fn warmup_steps(&self, steps: u64) -> u64 {
        if self.warmup == Self::AUTO_WARMUP { (steps / 10).min(self.max_warmup) } else { self.warmup }
    }

    /// Refuses numbers that are out of range.
    pub fn check(&self) -> Result<()> {
        ensure!((0.0..=1.0).contains(&self.decay), "`decay` must be from 0 to 1, got {}", self.decay);
        limits::non_negative(&[("final_lr", self.final_lr.unwrap_or(0.0))])
    }

    /// The share of the `peak` rate to use at `step`, counted from 1, of `steps`.
    pub fn factor(&self, step: u64, steps: u64, peak: f64) -> f64 {
        let step = step as f64;
        let warmup = self.warmup_steps(steps) as f64;
        let steps = steps as f64;
        if step < warmup {
            return step / warmup;
        }
        let flat = if self.kind == ScheduleKind::FlatThenDecay { steps * (1.0 - self.decay) } else { 0.0 };
        let start = warmup.max(flat).max(1.0);
        let progress = if step > start {
            ((step - start) / (steps - start).max(f64::MIN_POSITIVE)).min(1.0)
        } else {
            0.0
        };
        let left = match self.kind {
            ScheduleKind::Constant => 1.0,
            ScheduleKind::Cosine => (1.0 + (progress * std::f64::consts::PI).cos()) / 2.0,
            ScheduleKind::Linear | ScheduleKind::FlatThenDecay => 1.0 - progress,
        };
        let last = self.final_lr.filter(|_| peak > 0.0).map_or(0.1, |rate| (rate / peak).min(1.0));
        left + last * (1.0 - left)
    }
}

#[cfg(test)]
mod tests {
    use super::ScheduleKind::*;
    use super::*;

    #[test]
    fn rates_follow_their_definitions() {
        // The kind, the warm-up, and then (step, rate) in a run of 110 steps from 2.0 down to 0.5.
        type Case = (ScheduleKind, u64, &'static [(u64, f64)]);
        let table: [Case; 7] = [
            (Constant, 0, &[(1, 2.0), (110, 2.0)]),
            (Constant, 10, &[(1, 0.2), (5, 1.0), (10, 2.0), (110, 2.0)]),
            (Cosine, 10, &[(10, 2.0), (35, 1.780_330_085_889_910_6), (60, 1.25), (110, 0.5)]),
            (Linear, 10, &[(10, 2.0), (35, 1.625), (110, 0.5)]),
            (FlatThenDecay, 10, &[(10, 2.0), (88, 2.0), (99, 1.25), (110, 0.5)]),
            (Constant, Schedule::AUTO_WARMUP, &[(1, 2.0 / 11.0), (11, 2.0)]),
            (Cosine, 220, &[(11, 0.1), (110, 1.0)]),
        ];
        for (kind, warmup, points) in table {
            let schedule = Schedule { kind, warmup, final_lr: Some(0.5), ..Schedule::default() };
            for &(step, rate) in points {
                assert!((2.0 * schedule.factor(step, 110, 2.0) - rate).abs() < 1e-12, "{kind:?} at {step}");
            }
        }
        assert_eq!(Schedule::default().factor(1, 1, 2.0), 1.0);
    }

    #[test]
    fn the_rate_never_passes_its_peak() {
        for kind in [Constant, Cosine, Linear, FlatThenDecay] {
            let schedule = Schedule { kind, warmup: 5, final_lr: Some(1e-4), ..Schedule::default() };
            assert!((1..=50).all(|step| schedule.factor(step, 50, 1e-5) <= 1.0), "{kind:?}");
        }
    }
}
