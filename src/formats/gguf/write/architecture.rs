//! A model as one of llama.cpp's architectures, and the metadata that describes it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mila_core::{DType, Device, Tensor};
use mila_nn::{AttentionConfig, RopeConfig, RopeScaling};
use serde_json::{Value, json};

use super::container::Metadata;
use super::tensors::Planned;
use crate::formats::families::shared::gguf::Gguf;
use crate::formats::gguf::{LONG_ROPE_DIVISORS, ROPE_DIVISORS};
use crate::formats::hf::target::{Runtime, Target};

/// llama.cpp's limit, the size of a fixed table.
const MOST_LAYERS: usize = 512;

pub(super) const LLAMA_CPP: Runtime = Runtime {
    name: "llama.cpp",
    restrict: |family, config| family.gguf.as_ref().is_some_and(|gguf| (gguf.restrict)(config)),
    advice: &[
        (
            "`model.block.attention.window`",
            "llama.cpp would attend to the whole context, so train without the window, as `llama-small` does, or \
             lower the context in the model's config.json to the window's size",
        ),
        (
            r#"is "gelu", not "gelu_tanh""#,
            "the two are within 0.0005, and to accept that, set the activation in the model's config.json to \
             `gelu_tanh`, or in transformers' to `gelu_new`",
        ),
    ],
};

/// One of llama.cpp's architectures, with the attention that its layers have unless they say otherwise.
pub(super) struct Architecture {
    pub gguf: &'static Gguf,
    head_size: usize,
    rope: Option<RopeConfig>,
}

impl Architecture {
    pub fn of(target: &Target) -> Result<Self> {
        let Target { family, model, .. } = target;
        ensure!(
            model.layers <= MOST_LAYERS,
            "llama.cpp has no model of more than {MOST_LAYERS} blocks, and `model.layers` is {}",
            model.layers
        );
        let gguf = family.gguf.as_ref().with_context(|| format!("llama.cpp has no {}", family.model_type))?;
        let mut attention: AttentionConfig =
            model.block.attention.as_ref().context("the model has no attention")?.settings()?;
        attention.width = model.width;
        let spec = attention.spec()?;
        ensure!(
            attention.rope.is_none() || spec.head_size.is_multiple_of(2),
            "llama.cpp has no RoPE on heads of an odd size, and `model.block.attention.head_size` is {}",
            spec.head_size
        );
        Ok(Self { gguf, head_size: spec.head_size, rope: attention.rope })
    }

    pub fn name(&self) -> &'static str {
        self.gguf.architecture
    }

    /// Writes the hyperparameters, which it takes from the target's `config.json`.
    pub fn describe(&self, config: &Value, metadata: &mut Metadata) {
        let mut all = json!({});
        for (name, source) in self.gguf.integers.iter().copied().flatten() {
            all[name] = config[source].as_u64().into();
        }
        for (name, source) in self.gguf.floats.iter().copied().flatten() {
            all[name] = config[source].as_f64().into();
        }
        if let Some(rope) = &self.rope {
            all["rope.dimension_count"] = rope.size.unwrap_or(self.head_size).into();
            if let Some(RopeScaling::Linear { factor }) = rope.scaling {
                all["rope.scaling.type"] = "linear".into();
                all["rope.scaling.factor"] = factor.into();
            }
        }
        for (name, value) in (self.gguf.describe)(config).as_object().into_iter().flatten() {
            all[name] = value.clone();
        }
        for (name, value) in all.as_object().into_iter().flatten() {
            metadata.put_json(&format!("{}.{name}", self.name()), value);
        }
    }

    /// The tensors that express any RoPE scaling that is not linear.
    pub fn rope_divisors(&self, config: &Value, device: &Device) -> Result<Vec<Planned>> {
        let vector = |name: &str, divisors: Vec<f64>| {
            let tensor = Tensor::from_fn([divisors.len()], DType::F32, device, |at| divisors[at])?;
            Ok(Planned::vector(name, Arc::new(tensor)))
        };
        match &self.rope {
            Some(RopeConfig { scaling: Some(RopeScaling::PerPair { .. }), .. }) => {
                let listed =
                    |(name, key)| vector(name, serde_json::from_value(config["rope_scaling"][key].clone())?);
                LONG_ROPE_DIVISORS.into_iter().map(listed).collect()
            }
            Some(rope @ RopeConfig { scaling: Some(RopeScaling::Llama3 { .. }), .. }) => {
                let mut plain = rope.clone();
                plain.scaling = None;
                let pairs =
                    plain.frequencies(self.head_size)?.into_iter().zip(rope.frequencies(self.head_size)?);
                Ok(vec![vector(ROPE_DIVISORS, pairs.map(|(plain, scaled)| plain / scaled).collect())?])
            }
            _ => Ok(Vec::new()),
        }
    }
}
