//! Refusing to run or export a model that would not fit in memory, before it is read.

use anyhow::Result;
use mila_core::memory::{Need, total};
use mila_nn::{Depth, ModuleExt, Parameter};

use super::LanguageModel;

impl LanguageModel {
    fn sizes(&self, size: impl Fn(&Parameter) -> usize) -> Vec<usize> {
        self.model.named_parameters(Depth::All).iter().map(|(_, parameter)| size(parameter)).collect()
    }

    /// Fails unless there is room for `bytes` of activations, and for the weights that are still in their files.
    pub(crate) fn expect_room_to_run(&self, bytes: usize, what: &str, fix: &str) -> Result<()> {
        let weights = total(self.sizes(Parameter::evicted_bytes));
        let fix =
            if weights > bytes { "hold the weights in fewer bits, or take a smaller model" } else { fix };
        Need::new(bytes.saturating_add(weights)).expect_on(&self.device()?, what, fix)
    }

    /// Weights that are still in their files pass through memory a tensor at a time, so the largest must fit.
    pub(crate) fn expect_room_to_export(&self) -> Result<()> {
        let dense =
            |parameter: &Parameter| if parameter.evicted_bytes() > 0 { parameter.spec().bytes() } else { 0 };
        let largest = self.sizes(dense).into_iter().max().unwrap_or(0);
        Need::new(largest).expect_on(
            &self.device()?,
            "exporting the largest tensor",
            "use a machine with more memory",
        )
    }
}
