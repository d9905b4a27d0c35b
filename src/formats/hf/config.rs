//! From transformers' `config.json` to our `model` section. What changes the arithmetic is honoured or refused.

use anyhow::Result;
use mila_core::{ActivationFunction, DType};
use mila_nn::{ModelConfig, json};
use serde_json::{Value, json};

use super::family::{ACTIVATIONS, Family};
use super::settings::{LARGEST, Settings};

/// Far above any real model's, and low enough that a damaged config can't exhaust the memory.
const MOST_LAYERS: usize = 1024;
const MOST_EXPERTS: usize = 1024;
const MOST_HEADS: usize = 4096;
const WIDEST_HEAD: usize = 4096;
const WIDEST_MLP: usize = LARGEST / 2;

pub(super) const DTYPES: [(&str, DType); 4] =
    [("float32", DType::F32), ("bfloat16", DType::BF16), ("float16", DType::F16), ("float64", DType::F64)];

/// What a `config.json` comes to.
pub(crate) struct Imported {
    pub family: Family,
    pub model: ModelConfig,
    /// What it says that the weights are stored as. The weights themselves have the last word.
    pub dtype: DType,
    /// How training here differs from training there.
    pub notes: Vec<String>,
}

pub(crate) fn import(config: &Value) -> Result<Imported> {
    let (family, settings) = Settings::of(config)?;
    refuse_what_mila_lacks(&settings)?;
    let mut model = if family == Family::Gpt2 { gpt2(&settings)? } else { llama_like(family, &settings)? };
    model["head"]["tied"] = settings.flag("tie_word_embeddings")?.into();
    let mut model: ModelConfig = json::parse(&model)?;
    apply_windows(family, &settings, &mut model)?;
    let stated = ["dtype", "torch_dtype"].into_iter().find_map(|key| settings.get(key));
    let dtype = DTYPES.iter().find(|pair| stated.is_some_and(|name| name == pair.0));
    Ok(Imported {
        family,
        model,
        dtype: dtype.map_or(DType::F32, |pair| pair.1),
        notes: notes(family, &settings)?,
    })
}

fn refuse_what_mila_lacks(settings: &Settings) -> Result<()> {
    let quantized = "mila reads f32, f16 and bf16 weights, so use the model that this one was quantized from";
    for (key, harmless, reason) in [
        ("quantization_config", json!({}), quantized),
        ("quantization", json!({}), quantized),
        ("add_cross_attention", json!(false), "mila has no cross-attention"),
        ("is_causal", json!(true), "mila's attention is always causal"),
        ("per_layer_config", json!({}), "mila reads no settings for single layers"),
        ("attention_chunk_size", Value::Null, "mila has no chunked attention"),
        ("rope_interleaved", json!(false), "mila pairs element i of a head with i + size / 2"),
    ] {
        settings.require(key, settings.get(key).is_none_or(|value| *value == harmless), reason)?;
    }
    Ok(())
}

fn notes(family: Family, settings: &Settings) -> Result<Vec<String>> {
    let dropout = if family == Family::Gpt2 { "attn_pdrop" } else { "attention_dropout" };
    let mut notes = Vec::new();
    for (key, applies, lacking) in [
        (dropout, true, "dropout on attention's probabilities"),
        ("router_jitter_noise", family == Family::Mixtral, "noise on the router's input"),
    ] {
        if applies && settings.rate(key)? > 0.0 {
            notes.push(format!(
                "the model sets `{key}` to {}, but mila trains without {lacking}",
                settings.rate(key)?
            ));
        }
    }
    if family.has_experts() && settings.flag("output_router_logits")? {
        let rule = "mila averages it over layers and sequences, where transformers pools their tokens";
        notes.push(format!("`output_router_logits` turns the balance loss on; {rule}"));
    }
    Ok(notes)
}

fn activation(settings: &Settings, key: &str) -> Result<ActivationFunction> {
    let name = settings.text(key)?;
    let known = ACTIVATIONS.iter().find(|pair| pair.0 == name).map(|pair| pair.1);
    known.ok_or_else(|| {
        settings.refuse(key, &format!("mila has {}", ACTIVATIONS.map(|pair| pair.0).join(", ")))
    })
}

fn gpt2(settings: &Settings) -> Result<Value> {
    let width = settings.size("n_embd", LARGEST / 4)?;
    let heads = settings.size("n_head", MOST_HEADS)?;
    settings.require("n_head", width.is_multiple_of(heads), &format!("it must divide `n_embd`, {width}"))?;
    let layers = settings.size("n_layer", MOST_LAYERS)?;
    let scale =
        if settings.flag("scale_attn_weights")? { ((width / heads) as f64).sqrt().recip() } else { 1.0 };
    let shrinking = if settings.flag("scale_attn_by_inverse_layer_idx")? { 1..layers } else { 0..0 };
    let shrink = |layer| json!({ "layers": [layer], "attention": { "scale": scale / (layer + 1) as f64 } });
    Ok(json!({
        "vocab": settings.size("vocab_size", LARGEST)?,
        "context": settings.size("n_positions", LARGEST)?,
        "width": width,
        "layers": layers,
        "dropout": settings.rate("embd_pdrop")?,
        "embedding": "lpe",
        "block": {
            "norm": { "type": "layer_norm", "epsilon": settings.positive("layer_norm_epsilon")? },
            "attention": { "heads": heads, "scale": scale },
            "mlp": {
                "hidden": settings.optional_size("n_inner", LARGEST)?.unwrap_or(4 * width),
                "activation": activation(settings, "activation_function")?,
            },
            "dropout": settings.rate("resid_pdrop")?,
        },
        "overrides": shrinking.map(shrink).collect::<Vec<_>>(),
    }))
}

fn llama_like(family: Family, settings: &Settings) -> Result<Value> {
    let vocab = settings.size("vocab_size", LARGEST)?;
    let width = settings.size("hidden_size", LARGEST)?;
    // As in Python, a negative id counts from the end.
    let padding =
        settings.get("pad_token_id").map(|_| settings.whole("pad_token_id", -(vocab as i64), vocab - 1));
    let norm = json!({ "type": "rms_norm", "epsilon": settings.positive("rms_norm_eps")? });
    let mut model = json!({
        "vocab": vocab,
        "context": settings.size("max_position_embeddings", LARGEST)?,
        "width": width,
        "layers": settings.size("num_hidden_layers", MOST_LAYERS)?,
        "bias": false,
        "embedding": { "type": "embedding", "padding": padding.transpose()?.map(|id| id.rem_euclid(vocab as i64)) },
        "block": { "norm": norm, "attention": attention(family, settings, width)?, "mlp": mlp(family, settings)? },
    });
    if family == Family::GraniteMoe {
        model["embedding_scale"] = settings.positive("embedding_multiplier")?.into();
        model["block"]["attention"]["scale"] = settings.positive("attention_multiplier")?.into();
        model["block"]["residual_scale"] = settings.positive("residual_multiplier")?.into();
        model["head"]["scale"] = settings.positive("logits_scaling")?.recip().into();
    }
    Ok(model)
}

fn attention(family: Family, settings: &Settings, width: usize) -> Result<Value> {
    let heads = settings.size("num_attention_heads", MOST_HEADS)?;
    let kv_heads = settings.optional_size("num_key_value_heads", MOST_HEADS)?.unwrap_or(heads);
    let divides = format!("it must divide `num_attention_heads`, {heads}");
    settings.require("num_key_value_heads", heads.is_multiple_of(kv_heads), &divides)?;
    let head_size = settings.optional_size("head_dim", WIDEST_HEAD)?.unwrap_or(width / heads);
    let fits = head_size.is_multiple_of(2)
        && (2..=WIDEST_HEAD).contains(&head_size)
        && 3 * heads * head_size <= LARGEST;
    settings.require("head_dim", fits, &format!("RoPE can't turn {heads} heads of {head_size} values"))?;
    let bias = family.reads_attention_bias() && settings.flag("attention_bias")?;
    let qk_norm = json!({ "epsilon": settings.positive("rms_norm_eps")? });
    Ok(json!({
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "rope": rope(settings)?,
        "qk_norm": (family == Family::Qwen3).then_some(qk_norm),
        "bias": bias || family == Family::Qwen2,
        "output_bias": bias,
    }))
}

/// Version 4 writes `rope_theta` and `rope_scaling`; version 5 has both within `rope_parameters`.
fn rope(settings: &Settings) -> Result<Value> {
    let section = settings.section("rope_scaling")?.or(settings.section("rope_parameters")?);
    let inner = section.as_ref().unwrap_or(settings);
    for place in [settings, inner] {
        let whole = place.get("partial_rotary_factor").is_none_or(|share| share.as_f64() == Some(1.0));
        place.require("partial_rotary_factor", whole, "mila turns the whole of each head")?;
    }
    let theta = if inner.get("rope_theta").is_some() { inner } else { settings }.positive("rope_theta")?;
    let Some(section) = section else { return Ok(json!({ "theta": theta })) };
    for (key, value) in section.values() {
        section.require(key, !value.is_object(), "mila has one RoPE for all layers")?;
    }
    let key = ["rope_type", "type"].into_iter().find(|key| section.get(key).is_some());
    let scaling = match key.map_or(Ok("default"), |key| section.text(key))? {
        "default" => Value::Null,
        "linear" => json!({ "type": "linear", "factor": section.positive("factor")? }),
        "llama3" => {
            const ORIGINAL: &str = "original_max_position_embeddings";
            let original =
                settings.optional_size(ORIGINAL, LARGEST)?.or(section.optional_size(ORIGINAL, LARGEST)?);
            let low = section.positive("low_freq_factor")?;
            let high = section.positive("high_freq_factor")?;
            section.require("high_freq_factor", high >= low, "it must not be below `low_freq_factor`")?;
            json!({
                "type": "llama3", "factor": section.positive("factor")?,
                "low_freq_factor": low, "high_freq_factor": high,
                "original_context": original.unwrap_or(settings.size("max_position_embeddings", LARGEST)?),
            })
        }
        _ => return Err(section.refuse(key.unwrap_or_default(), "mila has default, linear and llama3")),
    };
    Ok(json!({ "theta": theta, "scaling": scaling }))
}

fn mlp(family: Family, settings: &Settings) -> Result<Value> {
    let hidden = settings.size("intermediate_size", WIDEST_MLP)?;
    let activation = activation(settings, "hidden_act")?;
    if !family.has_experts() {
        let bias = family == Family::Llama && settings.flag("mlp_bias")?;
        return Ok(json!({ "hidden": hidden, "activation": activation, "gated": true, "bias": bias }));
    }
    let experts = settings.size("num_local_experts", MOST_EXPERTS)?;
    let top_k = settings.size("num_experts_per_tok", experts)?;
    settings.require(
        "num_experts_per_tok",
        top_k > 1,
        "mila needs 2 or more, as one normalised gate is a constant",
    )?;
    let balanced = settings.flag("output_router_logits")?;
    Ok(json!({
        "type": "moe", "experts": experts, "top_k": top_k, "hidden": hidden, "activation": activation,
        "normalize": true, "balance_loss": if balanced { settings.rate("router_aux_loss_coef")? } else { 0.0 },
    }))
}

/// Gives a sliding window to the layers that have one. A window that covers the whole context is none.
fn apply_windows(family: Family, settings: &Settings, model: &mut ModelConfig) -> Result<()> {
    let by_layer = matches!(family, Family::Qwen2 | Family::Qwen3);
    let window = match by_layer && !settings.flag("use_sliding_window")? {
        true => None,
        false => settings.optional_size("sliding_window", u32::MAX as usize)?,
    };
    let sliding: Vec<usize> = match settings.get("layer_types") {
        Some(types) => {
            let known = |kind: &Value| kind == "full_attention" || (by_layer && kind == "sliding_attention");
            let types =
                types.as_array().filter(|types| types.len() == model.layers && types.iter().all(known));
            let types = types.filter(|_| by_layer || window.is_none()).ok_or_else(|| {
                settings.refuse(
                    "layer_types",
                    "mila reads full_attention, and in Qwen sliding_attention, for each layer",
                )
            })?;
            let sliding: Vec<_> =
                (0..model.layers).filter(|&layer| types[layer] == "sliding_attention").collect();
            let stated = sliding.is_empty() || window.is_some();
            settings.require(
                "layer_types",
                stated,
                "that needs `use_sliding_window` and `sliding_window`",
            )?;
            sliding
        }
        None if by_layer && window.is_some() => {
            (settings.whole("max_window_layers", 0, LARGEST)? as usize..model.layers).collect()
        }
        None => (0..model.layers).collect(),
    };
    let Some(window) = window.filter(|&window| window < model.context && !sliding.is_empty()) else {
        return Ok(());
    };
    let has_window = by_layer || matches!(family, Family::Mistral | Family::Mixtral);
    let reason = "transformers applies that to this family's cache but not to its mask; remove the key";
    settings.require("sliding_window", has_window, reason)?;
    model.overrides.push(json::parse(&json!({ "layers": sliding, "attention": { "window": window } }))?);
    Ok(())
}
