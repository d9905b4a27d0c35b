//! Fine-tuning: what a config makes of another model, what it freezes, and merging adapters.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mila_core::quantize::Format;
use mila_nn::{
    Depth, LoadOptions, LoraConfig, Model, ModelConfig, ModuleExt, QuantizationProfile, Residency,
};

use crate::language_model::declare_held;
use crate::{Config, LanguageModel, TrainConfig, files, hf};

impl Config {
    /// The model that fine-tuning `init`, whose own config is `model`, trains: with this config's dropout,
    /// quantization profile and adapters, if it has any.
    pub(crate) fn tuned(&self, mut model: ModelConfig, init: &Path) -> Result<ModelConfig> {
        if self.model.dropout != 0.0 || self.model.block.dropout.is_some() {
            (model.dropout, model.block.dropout) = (self.model.dropout, self.model.block.dropout);
        }
        if !self.model.quantization.is_empty() {
            model.quantization = self.model.quantization.clone();
        }
        let settings = |lora: &LoraConfig| (lora.rank, lora.alpha, lora.dropout, lora.targets.clone());
        match (&mut model.lora, &self.model.lora) {
            (Some(own), Some(wanted)) => ensure!(
                settings(own) == settings(wanted),
                "its adapters have other settings than `model.lora`; change that back, or merge them with \
                 `mila export --format mila` and start a new run from the result"
            ),
            (own @ None, Some(wanted)) => {
                let name = if init.exists() { files::absolute(Path::new(""), init) } else { init.into() };
                own.insert(wanted.clone()).base.get_or_insert(name.display().to_string());
            }
            (_, None) => {}
        }
        Ok(model)
    }
}

impl TrainConfig {
    /// Applies `freeze` and then `unfreeze`. What is frozen needs no master, so it takes its storage format.
    pub(crate) fn freeze(&self, model: &Model) -> Result<()> {
        self.freeze.iter().try_for_each(|pattern| model.freeze(pattern)).context("`train.freeze`")?;
        self.unfreeze.iter().try_for_each(|pattern| model.unfreeze(pattern)).context("`train.unfreeze`")?;
        ensure!(
            model.trainable_count() > 0,
            "`train.freeze` leaves nothing to train; narrow it, or set `train.unfreeze`"
        );
        let mut frozen = model.named_parameters(Depth::All).into_iter().filter(|(_, slot)| slot.is_frozen());
        frozen.try_for_each(|(_, slot)| slot.adopt_float_storage())
    }
}

impl LanguageModel {
    pub(crate) fn has_adapters(&self) -> bool {
        self.model.named_children(Depth::All).iter().any(|(_, child)| child.kind() == "lora")
    }

    /// The model with each adapter added into its layer's weight, so that it runs as fast as one without.
    ///
    /// The sums are held as `weights` says. By default they are f32, as a format that was fine for the frozen
    /// weights may round the adapters' changes away.
    pub fn merged(&self, weights: Option<Format>) -> Result<Self> {
        let (dict, mut config) = (self.model.merged_state_dict()?, self.model.config().clone());
        if self.has_adapters() {
            (config.lora, config.quantization) = (None, QuantizationProfile::default());
            config.head.tied &= dict.source("head.weight").is_none();
        }
        let stored = dict.iter().map(|entry| entry.1.dtype()).filter(|dtype| dtype.is_float());
        let model = declare_held(config, weights, hf::common_dtype(stored), &self.device()?)?;
        model.load_state_dict(&dict, &LoadOptions::strict().residency(Residency::OnDisk))?;
        let mut merged = Self { model, ..self.clone() };
        if let Some(run) = &mut merged.run {
            // They may name adapters.
            (run.train.freeze, run.train.unfreeze) = Default::default();
        }
        Ok(merged)
    }
}
