//! How the ranks agree to stop. A rank whose objective fails tells the others, so that rank 0 can save before all end.

use anyhow::{Result, bail};

use super::{Ranks, Totals};

/// The most values in one of an objective's sums.
const MOST_VALUES: usize = 16;
/// A message holds whether its sender is summing, the fields of a [`Status`], and then the values.
const HEADER: usize = 5;

/// What holds for one rank, or for any rank.
#[derive(Clone, Copy, Default)]
pub(crate) struct Status {
    pub failed: bool,
    pub interrupted: bool,
    pub stopped_by_callback: bool,
    /// Whether a validation covered other data than the run's others.
    pub covers_other_data: bool,
}

/// Carries the ranks' statuses, and an objective's own sums. Both kinds of message have one size, so a rank that
/// fails before a sum is still understood by those that are waiting in it.
#[derive(Default)]
pub(crate) struct StatusExchange {
    totals: Totals,
    /// Whether a sum has met another rank's status, which then does not come again.
    sum_failed: bool,
}

impl StatusExchange {
    /// The sum of every rank's `values`.
    pub fn sum<const N: usize>(&mut self, ranks: &Ranks, values: [f64; N]) -> Result<[f64; N]> {
        const { assert!(N <= MOST_VALUES, "a sum over the ranks has at most 16 values") };
        if !self.sum_failed {
            let mut message = [0.0; HEADER + MOST_VALUES];
            message[0] = 1.0;
            message[HEADER..][..N].copy_from_slice(&values);
            let sums = self.totals.sum(ranks, message)?;
            if sums[0] == ranks.count() as f64 {
                return Ok(std::array::from_fn(|index| sums[HEADER + index]));
            }
        }
        self.sum_failed = true;
        bail!("another rank has failed, or did not make this call of `sum_over_ranks`")
    }

    /// What holds for any rank, given what does for this one.
    pub fn agree(&mut self, ranks: &Ranks, own: Status) -> Result<Status> {
        if std::mem::take(&mut self.sum_failed) {
            return Ok(Status { failed: true, ..own });
        }
        let header = [false, own.failed, own.interrupted, own.stopped_by_callback, own.covers_other_data];
        let sums = self.totals.sum(ranks, header.map(f64::from).into_iter().chain([0.0; MOST_VALUES]))?;
        let [summing, failed, interrupted, stopped_by_callback, covers_other_data] =
            std::array::from_fn(|index| sums[index] > 0.0);
        Ok(Status { failed: failed || summing, interrupted, stopped_by_callback, covers_other_data })
    }
}
