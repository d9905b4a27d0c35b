//! What a router has done.

use anyhow::Result;
use mila_core::Tensor;
use mila_core::ops::RouterSpec;

/// One router's training passes since its figures were last taken. Padding counts for nothing.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RouterStats {
    /// The mean over sequences, unweighted: `top_k` when the load is even, and up to `experts`.
    pub balance_loss: f64,
    /// The mean over sequences, unweighted.
    pub z_loss: f64,
    /// Each expert's share of all choices.
    pub load: Vec<f64>,
}

impl RouterStats {
    /// Takes the figures of `tally` and clears it, reusing this one's memory. Gives the weighted loss.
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
        self.load.iter_mut().for_each(|count| *count /= choices);
        Ok(weighted)
    }
}
