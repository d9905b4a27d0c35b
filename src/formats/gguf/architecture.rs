//! A model as one of llama.cpp's architectures, and the metadata that describes it.

use anyhow::{Context, Result, ensure};
use mila_core::{Device, Tensor};
use mila_nn::{AttentionConfig, RopeConfig, RopeScaling, StateDict};
use serde_json::Value;

use super::container::Metadata;
use crate::formats::families::shared::gguf::Gguf;
use crate::formats::hf::target::{Runtime, Target};

/// llama.cpp's limit, the size of a fixed table.
const MOST_LAYERS: usize = 512;

/// Our name for the tensor by which llama.cpp divides RoPE's frequencies.
pub(super) const ROPE_DIVISORS: &str = "rope_divisors";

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

/// One of llama.cpp's architectures, with the attention that all its layers have.
pub(super) struct Architecture {
    pub gguf: &'static Gguf,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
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
        Ok(Self {
            gguf,
            heads: spec.heads,
            kv_heads: spec.kv_heads,
            head_size: spec.head_size,
            rope: attention.rope,
        })
    }

    pub fn name(&self) -> &'static str {
        self.gguf.architecture
    }

    /// Writes the hyperparameters, which it takes from the target's `config.json`.
    pub fn describe(&self, config: &Value, metadata: &mut Metadata) {
        let key = |key: &str| format!("{}.{key}", self.name());
        for (name, source) in self.gguf.integers.iter().copied().flatten() {
            if let Some(value) = config[source].as_f64() {
                metadata.put(&key(name), value as u32);
            }
        }
        for (name, source) in self.gguf.floats.iter().copied().flatten() {
            if let Some(value) = config[source].as_f64() {
                metadata.put(&key(name), value as f32);
            }
        }
        if let Some(RopeConfig { scaling: Some(RopeScaling::Linear { factor }), .. }) = self.rope {
            metadata.put(&key("rope.scaling.type"), "linear");
            metadata.put(&key("rope.scaling.factor"), factor as f32);
        }
    }

    /// Adds the tensor that expresses any RoPE scaling that is not linear.
    pub fn add_rope_divisors(&self, weights: &mut StateDict, device: &Device) -> Result<()> {
        let uneven = |rope: &&RopeConfig| !matches!(rope.scaling, None | Some(RopeScaling::Linear { .. }));
        let Some(rope) = self.rope.as_ref().filter(uneven) else { return Ok(()) };
        let mut plain = rope.clone();
        plain.scaling = None;
        let pairs = plain.frequencies(self.head_size)?.into_iter().zip(rope.frequencies(self.head_size)?);
        let divisors: Vec<_> = pairs.map(|(plain, scaled)| (plain / scaled) as f32).collect();
        weights.insert(ROPE_DIVISORS, Tensor::from_slice(&divisors, [divisors.len()], device)?);
        Ok(())
    }
}
