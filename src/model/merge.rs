//! Merging LoRA adapters into the weights that they adapt.

use anyhow::{Result, ensure};
use mila_core::quantize::Format;
use mila_nn::{Depth, LoadOptions, ModuleExt, QuantizationProfile, Residency};
use serde_json::json;

use super::LanguageModel;
use super::open::{declare_held, unblock};
use crate::formats::mapping::pieces::common_dtype;

impl LanguageModel {
    pub(crate) fn has_adapters(&self) -> bool {
        self.model.named_children(Depth::All).iter().any(|(_, child)| child.kind() == "lora")
    }

    /// Refuses to round merged adapters to `weights` if that would undo them. Weights that were trained over as
    /// integers lie on the grid of that format, so every change of under half a step would be rounded back.
    pub(crate) fn expect_tuning_to_survive(&self, weights: Option<Format>) -> Result<()> {
        let bits = weights.and_then(Format::integers).map(|integers| integers.bits());
        let Some(bits) = bits.filter(|_| self.has_adapters()) else { return Ok(()) };
        // Most weights decide, as the token embedding and a few others may have more bits.
        let parameters = self.model.named_parameters(Depth::All);
        let layers = || parameters.iter().filter(|(name, _)| name.starts_with("blocks.")).map(|(_, own)| own);
        let held = |bits: &u32| -> usize {
            let own = layers().filter(|own| own.code_layout().is_some_and(|layout| layout.bits == *bits));
            own.map(|own| own.spec().shape.elements()).sum()
        };
        ensure!(
            layers().filter_map(|own| Some(own.code_layout()?.bits)).max_by_key(held) != Some(bits),
            "the adapters were trained over int{bits} weights, so rounding their sum to int{bits} again would undo the \
             tuning; use `--weights {}`, or use the run itself, which keeps the adapters beside those weights",
            if bits < 8 { "int8" } else { "bf16" }
        );
        Ok(())
    }

    /// The model with each adapter added into its layer's weight, so that it runs as fast as one without.
    ///
    /// The sums are held as `weights` says. By default they are f32, as a format that was fine for the frozen
    /// weights may round the adapters' changes away.
    pub fn merged(&self, weights: Option<Format>) -> Result<Self> {
        self.expect_tuning_to_survive(weights)?;
        let mut dict = self.model.merged_state_dict()?;
        let mut config = self.model.config().clone();
        if self.has_adapters() {
            config.lora = None;
            config.quantization = QuantizationProfile::default();
            config.head.tied &= dict.source("head.weight").is_none();
        }
        unblock(&mut dict, weights);
        let stored = dict.iter().map(|entry| entry.1.dtype()).filter(|dtype| dtype.is_float());
        let model = declare_held(config, weights, common_dtype(stored), &self.device()?)?;
        model.load_state_dict(&dict, &LoadOptions::strict().residency(Residency::OnDisk))?;
        let mut merged = Self { model, ..self.clone() };
        if let Some(train) = merged.run.as_mut().and_then(|run| run.get_mut("train")?.as_object_mut()) {
            // These patterns may name adapters, which are gone now.
            train.insert("freeze".into(), json!([]));
            train.insert("unfreeze".into(), json!([]));
        }
        Ok(merged)
    }
}
