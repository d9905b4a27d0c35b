//! What llama.cpp computes for each family, and the settings that tell it so.

use anyhow::{Context, Result, ensure};
use mila_core::{Device, Tensor};
use mila_nn::{AttentionConfig, RopeConfig, RopeScaling, StateDict};
use serde_json::{Value, json};

use super::container::Metadata;
use crate::formats::hf::{Counterpart, Family, Reader};

/// The sizes of llama.cpp's fixed tables.
const MOST_LAYERS: usize = 512;
const MOST_EXPERTS: u64 = 512;

/// Our name for the tensor by which llama.cpp divides RoPE's frequencies.
pub(super) const ROPE_DIVISORS: &str = "rope_divisors";

pub(super) const LLAMA_CPP: Reader = Reader {
    name: "llama.cpp",
    reads,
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

/// An architecture in llama.cpp is fixed code, which has no key for these settings.
fn reads(family: Family, config: &mut Value) -> bool {
    let fixed = match family {
        Family::Gpt2 => json!({
            "activation_function": "gelu_new", "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
        }),
        _ => json!({
            "hidden_act": "silu", "sliding_window": null, "use_sliding_window": false, "layer_types": null,
        }),
    };
    for (key, value) in fixed.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    if matches!(family, Family::Qwen2 | Family::Qwen3) {
        config["attention_bias"] = false.into();
        if config["rope_scaling"]["rope_type"] == "llama3" {
            config["rope_scaling"] = Value::Null;
        }
    }
    if config["num_local_experts"].as_u64() > Some(MOST_EXPERTS) {
        config["num_local_experts"] = MOST_EXPERTS.into();
    }
    let size = |key: &str| config[key].as_u64().unwrap_or(0);
    family != Family::Qwen2 || size("num_attention_heads") * size("head_dim") == size("hidden_size")
}

/// GGUF's keys, each with transformers' names for it. Those that a family's config lacks are left out.
type Keys = &'static [(&'static str, &'static [&'static str])];

const COUNTS: Keys = &[
    ("vocab_size", &["vocab_size"]),
    ("context_length", &["max_position_embeddings", "n_positions"]),
    ("embedding_length", &["hidden_size", "n_embd"]),
    ("block_count", &["num_hidden_layers", "n_layer"]),
    ("feed_forward_length", &["intermediate_size", "n_inner"]),
    ("attention.head_count", &["num_attention_heads", "n_head"]),
    ("attention.head_count_kv", &["num_key_value_heads"]),
    ("attention.key_length", &["head_dim"]),
    ("attention.value_length", &["head_dim"]),
    ("rope.dimension_count", &["head_dim"]),
    ("expert_count", &["num_local_experts"]),
    ("expert_used_count", &["num_experts_per_tok"]),
];

const REALS: Keys = &[
    ("attention.layer_norm_epsilon", &["layer_norm_epsilon"]),
    ("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]),
    ("rope.freq_base", &["rope_theta"]),
    ("embedding_scale", &["embedding_multiplier"]),
    ("attention.scale", &["attention_multiplier"]),
    ("residual_scale", &["residual_multiplier"]),
    ("logit_scale", &["logits_scaling"]),
];

/// One of llama.cpp's architectures, with the attention that all its layers have.
pub(super) struct Architecture {
    pub name: &'static str,
    /// Whether queries, keys and values stay one matrix, and the MLP has no gate.
    pub is_gpt2: bool,
    /// Whether its RoPE pairs neighbours, where ours pairs the two halves of a head.
    pub pairs_neighbours: bool,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    rope: Option<RopeConfig>,
}

impl Architecture {
    pub fn of(Counterpart { family, twin, .. }: &Counterpart) -> Result<Self> {
        ensure!(
            twin.layers <= MOST_LAYERS,
            "llama.cpp has no model of more than {MOST_LAYERS} blocks, and `model.layers` is {}",
            twin.layers
        );
        let (name, pairs_neighbours) = match family {
            Family::Llama | Family::Mistral | Family::Mixtral => ("llama", true),
            Family::GraniteMoe => (family.model_type(), true),
            Family::Gpt2 | Family::Qwen2 | Family::Qwen3 => (family.model_type(), false),
        };
        let mut attention: AttentionConfig =
            twin.block.attention.as_ref().context("the model has no attention")?.settings()?;
        attention.width = twin.width;
        let spec = attention.spec()?;
        Ok(Self {
            name,
            is_gpt2: *family == Family::Gpt2,
            pairs_neighbours,
            heads: spec.heads,
            kv_heads: spec.kv_heads,
            head_size: spec.head_size,
            rope: attention.rope,
        })
    }

    pub fn describe(&self, counterpart: &Counterpart, metadata: &mut Metadata) {
        let key = |key: &str| format!("{}.{key}", self.name);
        let find = |names: &[&str]| names.iter().find_map(|name| counterpart.config[name].as_f64());
        for (own, names) in COUNTS {
            find(names).inspect(|&count| metadata.put(&key(own), count as u32));
        }
        for (own, names) in REALS {
            find(names).inspect(|&real| metadata.put(&key(own), real as f32));
        }
        if let Some(RopeConfig { scaling: Some(RopeScaling::Linear { factor }), .. }) = self.rope {
            metadata.put(&key("rope.scaling.type"), "linear");
            metadata.put(&key("rope.scaling.factor"), factor as f32);
        }
    }

    /// Any scaling that is not linear takes a tensor.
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
