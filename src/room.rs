//! Refusing a job that would not fit in memory, before it starts.

use anyhow::Result;
use mila_core::Device;
use mila_core::memory::{Need, total};
use mila_nn::{Component, Depth, Model, ModelConfig, ModuleExt, Parameter};

use crate::show::show_bytes;
use crate::{Config, Footprint, LanguageModel, TokenizerConfig, TrainConfig};

impl Footprint {
    /// Fails unless training fits. `processes` is how many are about to take that much of the host's memory.
    pub(crate) fn expect_room(&self, processes: usize, device: &Device) -> Result<()> {
        let bytes = self.train_bytes.saturating_add(self.batch_bytes);
        let fix = if self.batch_bytes > self.train_bytes {
            format!(
                "{} of it holds the tokens of one step, so lower `train.accumulate`",
                show_bytes(self.batch_bytes)
            )
        } else {
            format!(
                "{} of it is for activations, so lower `train.batch` and raise `train.accumulate`, set \
                 `train.recompute`, shorten `train.sequence` (with `data.too_long` for longer records), or take a \
                 smaller model",
                show_bytes(self.workspace_bytes)
            )
        };
        Need::new(bytes).in_each_of(processes).expect_on(device, "training", fix)
    }
}

impl Config {
    /// The least that training can take, whatever the data turns out to be. `given` is the config of a model that
    /// exists already, and `share` has this rank's batches.
    pub(crate) fn least_footprint(
        &self,
        given: Option<&ModelConfig>,
        share: &TrainConfig,
        device: &Device,
    ) -> Result<Footprint> {
        let has_every_byte = matches!(self.tokenizer, TokenizerConfig::Byte {} | TokenizerConfig::Bpe { .. });
        let least =
            Self { train: TrainConfig { sequence: share.sequence.max(1), ..share.clone() }, ..self.clone() };
        let config =
            given.cloned().unwrap_or_else(|| least.sized_model(if has_every_byte { 256 } else { 1 }));
        let model = Model::declare(config, device)?;
        least.train.freeze(&model)?;
        Footprint::of(&model, &least.train)
    }
}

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
