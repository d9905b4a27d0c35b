//! Gemma 3: norms on both sides of each sublayer, QK-norm, scaled embeddings, and *local* layers, which have a sliding
//! window and a RoPE of their own.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::{Gguf, RopePairs};
use super::shared::llama_like::Spelling;
use super::shared::names::{NameTable, Storage, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::{LARGEST, Settings};
use super::shared::window::SLIDING;
use super::shared::{layers, llama_like, rope, window};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    defaults,
    import,
    export,
    transformers_loads: llama_like::heads_divide_width,
    overflows_f16: true,
    tensors: TensorNames {
        modules: &[MODULES, llama_like::MODULES],
        storage: Storage::GainsLessOne,
        ..llama_like::TENSORS
    },
    gguf: Some(Gguf {
        architecture: "gemma3",
        restrict: restrict_to_llama_cpp,
        floats: &[
            llama_like::GGUF_FLOATS,
            &[("rope.freq_base_swa", LOCAL_THETA), ("final_logit_softcapping", "final_logit_softcapping")],
        ],
        describe,
        recover,
        rope_pairs: RopePairs::Halves,
        ..llama_like::GGUF
    }),
    ..llama_like::FAMILY
};

const MODULES: NameTable = &[
    ("attention_post_norm", &["post_attention_layernorm"]),
    ("mlp_norm", &["pre_feedforward_layernorm"]),
    ("mlp_post_norm", &["post_feedforward_layernorm"]),
];

const SPELLING: Spelling =
    Spelling { activation: Some("hidden_activation"), rope: import_global_rope, ..llama_like::SPELLING };
const LOCAL_THETA: &str = "rope_local_base_freq";
/// Unless a model says otherwise, the last of this many layers is global.
const PERIOD: usize = 6;

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0, "tie_word_embeddings": true,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": PERIOD,
        "rope_theta": 1e6, LOCAL_THETA: 1e4,
    }))
}

/// The part of `rope_parameters` for one type of layer.
fn rope_section(settings: &Settings, layer_type: &str) -> Result<Option<Settings>> {
    let Some(all) = settings.section("rope_parameters")? else { return Ok(None) };
    for (key, _) in all.values() {
        all.require(key, [layers::FULL_ATTENTION, SLIDING].contains(&&**key), "that is no type of layer")?;
    }
    all.section(layer_type)
}

/// transformers 4's `rope_scaling` is that of the global layers.
fn import_global_rope(settings: &Settings, _: usize) -> Result<Value> {
    let section = rope_section(settings, layers::FULL_ATTENTION)?;
    let mut own = rope::import_whole(settings, section.as_ref(), "rope_theta")?;
    if let Some(older) = settings.section("rope_scaling")? {
        own["scaling"] = rope::import_whole(settings, Some(&older), "rope_theta")?["scaling"].take();
    }
    Ok(own)
}

fn import(settings: &Settings) -> Result<Value> {
    let is_capped = settings.get("attn_logit_softcapping").is_some();
    settings.require("attn_logit_softcapping", !is_capped, "mila has no soft cap on attention's scores")?;
    let sees_ahead = settings.flag("use_bidirectional_attention")?;
    settings.require("use_bidirectional_attention", !sees_ahead, "mila's attention is always causal")?;

    let mut model = llama_like::import_as(&SPELLING, settings)?;
    llama_like::import_attention_bias(settings, &mut model)?;
    llama_like::add_qk_norm(&mut model);
    model["embedding_scale"] = (layers::size(&model, "width") as f64).sqrt().into();
    model["block"]["norm_placement"] = "both".into();
    model["block"]["attention"]["scale"] = settings.positive("query_pre_attn_scalar")?.sqrt().recip().into();
    if settings.get("final_logit_softcapping").is_some() {
        model["head"]["soft_cap"] = settings.positive("final_logit_softcapping")?.into();
    }

    let local = match layers::of_type(settings, &model, &[SLIDING])? {
        Some(listed) => listed,
        None => layers::all_but_every(settings.size("sliding_window_pattern", LARGEST)?, &model),
    };
    if !local.is_empty() {
        let local_rope =
            rope::import_whole(settings, rope_section(settings, SLIDING)?.as_ref(), LOCAL_THETA)?;
        layers::add_override(&mut model, &local, json!({ "attention": { "rope": local_rope } }));
        window::add_override(&mut model, &local, settings.size("sliding_window", window::WIDEST)?);
    }
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export_as(&SPELLING, model, outline)?;
    llama_like::export_attention_bias(outline, &mut config);
    if config["hidden_activation"] == "gelu_new" {
        config["hidden_activation"] = "gelu_pytorch_tanh".into();
    }
    let scale = outline.first("block.attention.scale").and_then(Value::as_f64).unwrap_or(1.0);
    config["query_pre_attn_scalar"] = (scale.powi(-2).round() as u64).max(1).into();
    config["final_logit_softcapping"] = model.head.soft_cap.into();

    // Where the window covers the whole context, only their RoPE tells the local layers from the global ones.
    let ropes = Vec::from_iter(outline.each("block.attention.rope"));
    let are_local =
        Vec::from_iter(outline.each("block.attention.window").zip(&ropes).map(|(window, &rope)| {
            match outline.first("block.attention.window") {
                Some(_) => !window.is_null(),
                None => rope == ropes[0] && ropes.iter().any(|&other| other != rope),
            }
        }));
    let rope_of = |is_local: bool| {
        let own = ropes.iter().zip(&are_local).find(|(rope, own)| **own == is_local && !rope.is_null());
        own.map_or_else(|| rope::first(outline), |(&rope, _)| rope.clone())
    };
    rope::export(&rope_of(false), &mut config);
    config[LOCAL_THETA] = rope_of(true)["theta"].clone();
    let mut local = Value::Null;
    rope::export(&rope_of(true), &mut local);
    if are_local.contains(&true) && !local["rope_scaling"].is_null() {
        config["rope_parameters"] =
            json!({ layers::FULL_ATTENTION: { "rope_type": "default" }, SLIDING: local["rope_scaling"] });
    }
    config["sliding_window"] = outline.first_or("block.attention.window", model.context);
    config["layer_types"] = layers::types(are_local.into_iter(), SLIDING);
    Ok(config)
}

/// llama.cpp divides scores by the root of this. It knows the largest Gemma 3, which differs, by its 62 layers.
fn query_scalar_in_llama_cpp(config: &Value) -> Value {
    let size = |key: &str| config[key].as_u64().unwrap_or(1).max(1);
    match size("num_hidden_layers") {
        62 => (size("hidden_size") / size("num_attention_heads")).into(),
        _ => config["head_dim"].clone(),
    }
}

fn restrict_to_llama_cpp(config: &mut Value) -> bool {
    llama_like::restrict_to_linear_rope_scaling(config);
    config["rope_parameters"] = Value::Null;
    config["hidden_activation"] = "gelu_pytorch_tanh".into();
    config["query_pre_attn_scalar"] = query_scalar_in_llama_cpp(config);
    config["attention_bias"] = false.into();
    true
}

fn describe(config: &Value) -> Value {
    let are_local = Vec::from_iter(layers::are_other(config));
    if !are_local.contains(&true) {
        return Value::Null;
    }
    let is_usual = are_local
        .iter()
        .zip(1..)
        .all(|(&is_local, count): (_, usize)| is_local != count.is_multiple_of(PERIOD));
    json!({
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": (!is_usual).then_some(are_local),
    })
}

fn recover(metadata: &Settings, config: &mut Value) -> Result<()> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let reason = "that is Ollama's own variant of Gemma 3, with other settings and tensors; take a file that was made for llama.cpp";
    metadata.require("rope.freq_base", metadata.get("rope.freq_base").is_some(), reason)?;
    config["query_pre_attn_scalar"] = query_scalar_in_llama_cpp(config);
    if config["final_logit_softcapping"] == 0.0 {
        config["final_logit_softcapping"] = Value::Null;
    }
    let Some(window) = metadata.get("attention.sliding_window").filter(|&size| size != 0) else {
        config["sliding_window_pattern"] = 1.into();
        return Ok(());
    };
    config["sliding_window"] = window.clone();
    if metadata.get(PATTERN).is_some_and(Value::is_number) {
        config["sliding_window_pattern"] = metadata.size(PATTERN, LARGEST)?.into();
    } else if let Some(are_local) = metadata.numbers(PATTERN, 1)? {
        config["layer_types"] = layers::types(are_local.into_iter().map(|is_local| is_local == 1), SLIDING);
    }
    Ok(())
}
