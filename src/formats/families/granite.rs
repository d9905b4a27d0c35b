//! Granite: a Llama with constant scales on the embeddings, the attention scores, the residual branches and the logits.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::{Gguf, MetadataTable};
use super::shared::outline::Outline;
use super::shared::settings::Settings;
use super::shared::{llama_like, window};

pub(super) const FAMILY: Family = Family {
    model_type: "granite",
    class: "GraniteForCausalLM",
    defaults: || defaults_with(json!({})),
    import,
    export,
    gguf: Some(GGUF),
    ..llama_like::FAMILY
};

pub(super) const GGUF: Gguf = Gguf {
    architecture: "granite",
    floats: &[llama_like::GGUF_FLOATS, GGUF_SCALES],
    recover,
    ..llama_like::GGUF
};

const GGUF_SCALES: MetadataTable = &[
    ("embedding_scale", "embedding_multiplier"),
    ("attention.scale", "attention_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];

pub(super) fn defaults_with(mut own: Value) -> Value {
    for (_, key) in GGUF_SCALES {
        own[key] = 1.into();
    }
    llama_like::defaults_with(own)
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = import_scaled(settings)?;
    model["block"]["mlp"]["bias"] = settings.flag("mlp_bias")?.into();
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = export_scaled(model, outline)?;
    config["mlp_bias"] = outline.any("block.mlp.bias").into();
    Ok(config)
}

/// What Granite shares with its mixture of experts.
pub(super) fn import_scaled(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import(settings)?;
    llama_like::import_attention_bias(settings, &mut model)?;
    model["embedding_scale"] = settings.positive("embedding_multiplier")?.into();
    model["block"]["attention"]["scale"] = settings.positive("attention_multiplier")?.into();
    model["block"]["residual_scale"] = settings.positive("residual_multiplier")?.into();
    model["head"]["scale"] = settings.positive("logits_scaling")?.recip().into();
    window::expect_none(settings, &model)?;
    Ok(model)
}

pub(super) fn export_scaled(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    llama_like::export_attention_bias(outline, &mut config);
    config["embedding_multiplier"] = model.embedding_scale.into();
    config["logits_scaling"] = model.head.scale.recip().into();
    config["attention_multiplier"] = outline.first_or("block.attention.scale", 1);
    config["residual_multiplier"] = outline.first_or("block.residual_scale", 1);
    Ok(config)
}

/// Without a scale of its own, llama.cpp's attention has the usual one.
fn recover(metadata: &Settings, config: &mut Value) -> Result<()> {
    const HAS_ROPE: &str = "rope.scaling.finetuned";
    let has_rope = metadata.get(HAS_ROPE).is_none_or(|has_rope| has_rope == true);
    metadata.require(HAS_ROPE, has_rope, "that turns RoPE off, which Granite has in all layers")?;
    if metadata.get("attention.scale").is_none() {
        config["attention_multiplier"] = config["head_dim"].as_f64().map(|size| size.sqrt().recip()).into();
    }
    Ok(())
}
