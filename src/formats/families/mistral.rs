//! Mistral: a Llama without biases, with one sliding window in all layers.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::Gguf;
use super::shared::outline::Outline;
use super::shared::settings::Settings;
use super::shared::{llama_like, window};

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    defaults,
    import,
    export,
    gguf: Some(Gguf { architecture: "llama", ..llama_like::GGUF }),
    ..llama_like::FAMILY
};

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }))
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import(settings)?;
    window::import_for_all_layers(settings, &mut model)?;
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    window::export_for_all_layers(outline, &mut config);
    Ok(config)
}
