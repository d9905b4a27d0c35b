//! Llama, and the many models that share its `model_type`, such as SmolLM2. Its projections may have biases.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::Value;

use super::shared::family::Family;
use super::shared::gguf::Gguf;
use super::shared::outline::Outline;
use super::shared::settings::Settings;
use super::shared::{llama_like, window};

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    import,
    export,
    transformers_loads: llama_like::heads_divide_width,
    gguf: Some(Gguf { architecture: "llama", ..llama_like::GGUF }),
    ..llama_like::FAMILY
};

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import(settings)?;
    llama_like::import_attention_bias(settings, &mut model)?;
    model["block"]["mlp"]["bias"] = settings.flag("mlp_bias")?.into();
    window::expect_none(settings, &model)?;
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    llama_like::export_attention_bias(outline, &mut config);
    config["mlp_bias"] = outline.any("block.mlp.bias").into();
    Ok(config)
}
