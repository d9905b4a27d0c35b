//! Qwen3: a Llama with QK-norm, and a sliding window in chosen layers.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::{Gguf, RopePairs};
use super::shared::outline::Outline;
use super::shared::settings::Settings;
use super::shared::{llama_like, window};
use crate::tokenizer::TokenizerClass;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    defaults,
    import,
    export,
    tokenizer_class: Some(TokenizerClass::Qwen2),
    gguf: Some(Gguf {
        architecture: "qwen3",
        restrict: restrict_to_llama_cpp,
        rope_pairs: RopePairs::Halves,
        ..llama_like::GGUF
    }),
    ..llama_like::FAMILY
};

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
        "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
    }))
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import(settings)?;
    llama_like::import_attention_bias(settings, &mut model)?;
    llama_like::add_qk_norm(&mut model);
    window::import_by_layer(settings, &mut model, window::late_layers)?;
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    llama_like::export_attention_bias(outline, &mut config);
    window::export_late_layers(outline, &mut config);
    Ok(config)
}

pub(super) fn restrict_to_llama_cpp(config: &mut Value) -> bool {
    llama_like::restrict_to_llama_cpp(config);
    llama_like::restrict_to_linear_rope_scaling(config);
    // llama.cpp has no bias on the output projection.
    config["attention_bias"] = false.into();
    true
}
