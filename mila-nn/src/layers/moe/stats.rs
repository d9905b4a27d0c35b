//! What a router has done.

use anyhow::Result;
use mila_core::Tensor;
use mila_core::ops::RouterSpec;

/// One router's training passes since its metrics were last taken. Padding counts for nothing.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RouterStats {
    /// The load-balancing loss's mean over sequences, unweighted: `top_k` when the load is even, and up to `experts`.
    pub balance_loss: f64,
    /// The z-loss's mean over sequences, unweighted.
    pub z_loss: f64,
    /// Each expert's share of all choices.
    pub load: Vec<f64>,
}

impl RouterStats {
    /// Reads a router's running totals into `self` without allocating, and clears them. Gives the weighted loss.
    ///
    /// `tally` holds the weighted loss, the number of sequences, the two losses' sums, and each expert's count.
    pub(crate) fn take(&mut self, tally: &mut Tensor) -> Result<f64> {
        self.load.resize(tally.shape().elements(), 0.0);
        tally.read(&mut self.load)?;
        tally.clear()?;
        let weighted = self.load[0];
        let sequences = self.load[1].max(1.0);
        self.balance_loss = self.load[2] / sequences;
        self.z_loss = self.load[3] / sequences;
        self.load.drain(..RouterSpec::TALLY_HEAD);
        let choices = self.load.iter().sum::<f64>().max(1.0);
        for count in &mut self.load {
            *count /= choices;
        }
        Ok(weighted)
    }
}
