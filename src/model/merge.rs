//! Merging LoRA adapters into the weights that they adapt.

use anyhow::{Result, ensure};
use mila_core::quantize::{Format, Layout};
use mila_nn::{Depth, LoadOptions, ModuleExt, QuantizationProfile, Residency};
use serde_json::json;

use super::LanguageModel;
use super::open::{declare_held, unblock};
use crate::formats::mapping::pieces::common_dtype;

impl LanguageModel {
    pub(crate) fn has_adapters(&self) -> bool {
        self.model.named_children(Depth::All).iter().any(|(_, child)| child.kind() == "lora")
    }

    /// The layout of most of the layers' quantized weights, if there are adapters over any. The token embedding and a
    /// few others may have more bits.
    pub(super) fn layout_under_adapters(&self) -> Option<Layout> {
        let mut layers = self.model.named_parameters(Depth::All);
        layers.retain(|(name, _)| name.starts_with("blocks."));
        let quantized = Vec::from_iter(
            layers.iter().filter_map(|(_, own)| Some((own.code_layout()?, own.spec().shape.elements()))),
        );
        let held = |layout: &Layout| -> usize {
            quantized.iter().filter(|other| other.0.bits == layout.bits).map(|other| other.1).sum()
        };
        quantized.iter().map(|own| own.0).max_by_key(held).filter(|_| self.has_adapters())
    }

    /// Refuses to round merged adapters to `weights` if that would undo them. Weights that were trained over as
    /// integers lie on the grid of that format, so every change of under half a step would be rounded back.
    ///
    /// GGUF's blocks of fewer bits have a part of the same grid. Weights between two of its points are then ties, which
    /// the smallest change decides, and so turns into half a step.
    pub(crate) fn expect_tuning_to_survive(&self, weights: Option<Format>) -> Result<()> {
        let wanted = weights.and_then(Format::integers).map(|integers| integers.bits());
        let Some((bits, base)) = wanted.zip(self.layout_under_adapters()) else { return Ok(()) };
        let [held, harm] = match base.blocks {
            Some(_) => [format!("{}-bit blocks", base.bits), "spoil".into()],
            None => [format!("int{} weights", base.bits), "undo".into()],
        };
        ensure!(
            bits > base.bits || (bits < base.bits && base.blocks.is_none()),
            "the adapters were trained over {held}, so rounding their sum to int{bits} again would {harm} the \
             tuning; use `mila quantize` or `--weights {}`, or use the run itself, which keeps the adapters beside those weights",
            if base.bits < 8 { "int8" } else { "bf16" }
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
