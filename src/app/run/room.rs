//! Refusing a job that would not fit in memory, before it starts.

use anyhow::Result;
use mila_core::Device;
use mila_core::memory::Need;
use mila_nn::{Component, Model, ModelConfig};

use crate::app::config::Config;
use crate::io::show::show_bytes;
use crate::tokenizer::TokenizerConfig;
use crate::train::{Footprint, TrainConfig};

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
