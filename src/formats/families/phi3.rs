//! Phi-3 and Phi-4: a Mistral with fused projections, RoPE on a share of each head, and LongRoPE.
//!
//! LongRoPE changes every frequency once a sequence passes the original context, so that all its keys must be computed
//! again. mila has the short frequencies, and so ends the context there.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::{self, Gguf, RopePairs};
use super::shared::llama_like::Spelling;
use super::shared::names::{NameTable, TensorNames};
use super::shared::outline::Outline;
use super::shared::rope::ORIGINAL_CONTEXT;
use super::shared::settings::{LARGEST, Settings};
use super::shared::{llama_like, rope, window};

pub(super) const FAMILY: Family = Family {
    model_type: "phi3",
    class: "Phi3ForCausalLM",
    defaults,
    import,
    export,
    transformers_loads: |config| config["rope_scaling"].is_null() || llama_like::heads_fill_width(config),
    tensors: TensorNames { modules: &[MODULES, llama_like::MODULES], ..llama_like::TENSORS },
    gguf: Some(Gguf {
        architecture: "phi3",
        restrict: |config| {
            llama_like::restrict_to_llama_cpp(config);
            llama_like::heads_fill_width(config)
        },
        integers: &[llama_like::GGUF_INTEGERS, &[("rope.scaling.original_context_length", ORIGINAL_CONTEXT)]],
        describe,
        recover,
        tensors: &[gguf::FUSED_TENSORS, gguf::TENSORS],
        rope_pairs: RopePairs::Halves,
        ..llama_like::GGUF
    }),
    ..llama_like::FAMILY
};

const MODULES: NameTable = &[("attention.qkv", &["self_attn.qkv_proj"]), ("mlp.up", &["mlp.gate_up_proj"])];

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
        ORIGINAL_CONTEXT: 4096, "rms_norm_eps": 1e-5, "pad_token_id": 32000,
    }))
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import_as(&Spelling { rope: import_rope, ..llama_like::SPELLING }, settings)?;
    if !model["block"]["attention"]["rope"]["scaling"].is_null() {
        let longest = settings.size("max_position_embeddings", LARGEST)?;
        model["context"] = settings.size(ORIGINAL_CONTEXT, LARGEST)?.min(longest).into();
    }
    model["block"]["dropout"] = settings.rate("resid_pdrop")?.into();
    window::import_for_all_layers(settings, &mut model)?;
    Ok(model)
}

fn import_rope(settings: &Settings, head_size: usize) -> Result<Value> {
    let section = rope::section(settings)?;
    let size = rope::size(settings, section.as_ref(), head_size)?;
    let mut own = json!({ "theta": rope::theta(settings, section.as_ref(), "rope_theta")?, "size": size });
    if let Some(section) = &section
        && let Some(key) = rope::type_key(section)
    {
        match section.text(key)? {
            "default" => {}
            "longrope" | "su" | "yarn" => {
                let factors = short_factors(section, size.unwrap_or(head_size) / 2)?;
                own["scaling"] = json!({ "type": "per_pair", "factors": factors, "magnitude": magnitude(settings, section)? });
            }
            _ => return Err(section.refuse(key, "this family has default and longrope")),
        }
    }
    Ok(own)
}

fn short_factors(section: &Settings, pairs: usize) -> Result<&Vec<Value>> {
    let is_factor = |factor: &Value| factor.as_f64().is_some_and(|factor| factor.is_normal() && factor > 0.0);
    let factors = section.get("short_factor").and_then(Value::as_array);
    factors
        .filter(|factors| factors.len() == pairs && factors.iter().all(is_factor))
        .ok_or_else(|| section.refuse("short_factor", &format!("expected {pairs} numbers above 0")))
}

/// What LongRoPE multiplies queries and keys by.
fn magnitude(settings: &Settings, section: &Settings) -> Result<f64> {
    if section.get("attention_factor").is_some() {
        return section.positive("attention_factor");
    }
    let original = settings.whole(ORIGINAL_CONTEXT, 2, LARGEST)? as f64;
    let stretch = match section.get("factor") {
        Some(_) => section.positive("factor")?,
        None => settings.size("max_position_embeddings", LARGEST)? as f64 / original,
    };
    Ok((1.0 + stretch.max(1.0).ln() / original.ln()).sqrt())
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    let scaling = &rope::first(outline)["scaling"];
    config["rope_scaling"] = match scaling["factors"].as_array() {
        Some(factors) => json!({
            "rope_type": "longrope", "short_factor": factors, "long_factor": factors,
            "attention_factor": scaling["magnitude"], "factor": 1.0,
        }),
        None => Value::Null,
    };
    config[ORIGINAL_CONTEXT] = model.context.into();
    config[rope::SHARE] = rope::export_share(outline).into();
    config["resid_pdrop"] = model.blocks()?[0].dropout.into();
    window::export_for_all_layers(outline, &mut config);
    Ok(config)
}

/// llama.cpp requires the window's key, and takes 0 for none.
fn describe(config: &Value) -> Value {
    let magnitude = || {
        let settings = Settings::new(config).ok()?;
        magnitude(&settings, &rope::section(&settings).ok()??).ok()
    };
    json!({ "attention.sliding_window": 0, "rope.scaling.attn_factor": magnitude() })
}

fn recover(metadata: &Settings, config: &mut Value) -> Result<()> {
    config["sliding_window"] =
        metadata.get("attention.sliding_window").filter(|&size| size != 0).cloned().into();
    if config["rope_scaling"]["rope_type"] == "longrope" {
        config["rope_scaling"]["attention_factor"] =
            metadata.get("rope.scaling.attn_factor").cloned().unwrap_or(1.into());
    }
    Ok(())
}
