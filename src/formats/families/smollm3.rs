//! SmolLM3: a Llama in which chosen layers have no positions, and may have a sliding window.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::Gguf;
use super::shared::outline::Outline;
use super::shared::settings::{LARGEST, Settings};
use super::shared::{layers, llama_like, window};

pub(super) const FAMILY: Family = Family {
    model_type: "smollm3",
    class: "SmolLM3ForCausalLM",
    defaults,
    import,
    export,
    gguf: Some(Gguf {
        architecture: "smollm3",
        restrict: restrict_to_llama_cpp,
        describe: |config| {
            let layers = config["num_hidden_layers"].as_u64().unwrap_or(0);
            json!({ ROPE_PATTERN: Value::from_iter((1..=layers).map(|count| !count.is_multiple_of(4))) })
        },
        recover: |metadata, config| {
            config[HAS_ROPE] = metadata.numbers(ROPE_PATTERN, 1)?.into();
            Ok(())
        },
        ..llama_like::GGUF
    }),
    ..llama_like::FAMILY
};

/// Despite its name, this list has a 1 for each layer that has RoPE.
const HAS_ROPE: &str = "no_rope_layers";
/// The same in GGUF.
const ROPE_PATTERN: &str = "attention.rope_pattern";

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "pad_token_id": 128004,
        "no_rope_layer_interval": 4, "tie_word_embeddings": true,
    }))
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import(settings)?;
    llama_like::import_attention_bias(settings, &mut model)?;
    model["block"]["mlp"]["bias"] = settings.flag("mlp_bias")?.into();
    let without_rope = layers_without_rope(settings, &model)?;
    layers::add_override(&mut model, &without_rope, json!({ "attention": { "rope": false } }));
    window::import_by_layer(settings, &mut model, layers_without_rope)?;
    Ok(model)
}

fn layers_without_rope(settings: &Settings, model: &Value) -> Result<Vec<usize>> {
    let layers = layers::size(model, "layers");
    let Some(has_rope) = settings.numbers(HAS_ROPE, 1)? else {
        let period = settings.size("no_rope_layer_interval", LARGEST)?;
        return Ok((period - 1..layers).step_by(period).collect());
    };
    settings.require(HAS_ROPE, has_rope.len() >= layers, &format!("there are {layers} layers"))?;
    Ok((0..layers).filter(|&layer| has_rope[layer] == 0).collect())
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    llama_like::export_attention_bias(outline, &mut config);
    config["mlp_bias"] = outline.any("block.mlp.bias").into();
    config[HAS_ROPE] = outline.each("block.attention.rope").map(|rope| u8::from(!rope.is_null())).collect();
    window::export_by_layer(outline, &mut config);
    Ok(config)
}

/// llama.cpp leaves RoPE out of every fourth layer, and has no biases.
fn restrict_to_llama_cpp(config: &mut Value) -> bool {
    llama_like::restrict_to_llama_cpp(config);
    llama_like::restrict_to_linear_rope_scaling(config);
    config[HAS_ROPE] = Value::Null;
    config["attention_bias"] = false.into();
    config["mlp_bias"] = false.into();
    true
}
