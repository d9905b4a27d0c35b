//! LFM2: a Llama with QK-norm, in which most layers have a gated short convolution in attention's place.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::{self, Gguf, RopePairs};
use super::shared::llama_like::Spelling;
use super::shared::names::{NameTable, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::{LARGEST, MOST_HEADS, Settings, WIDEST_MLP};
use super::shared::{layers, llama_like};

pub(super) const FAMILY: Family = Family {
    model_type: "lfm2",
    class: "Lfm2ForCausalLM",
    aliases: &[("tie_embedding", "tie_word_embeddings")],
    defaults,
    import,
    export,
    ignored_in_training: &[],
    tensors: TensorNames { modules: &[MODULES, llama_like::MODULES], ..llama_like::TENSORS },
    gguf: Some(Gguf {
        architecture: "lfm2",
        restrict: restrict_to_llama_cpp,
        integers: &[llama_like::GGUF_INTEGERS, &[("shortconv.l_cache", "conv_L_cache")]],
        floats: &[&[("attention.layer_norm_rms_epsilon", "norm_eps"), ("rope.freq_base", "rope_theta")]],
        describe,
        recover,
        tensors: &[GGUF_TENSORS, gguf::TENSORS],
        rope_pairs: RopePairs::Halves,
        ..llama_like::GGUF
    }),
    ..llama_like::FAMILY
};

const MODULES: NameTable = &[
    ("norm", &["embedding_norm"]),
    ("attention_norm", &["operator_norm"]),
    ("attention.q_norm", &["self_attn.q_layernorm"]),
    ("attention.k_norm", &["self_attn.k_layernorm"]),
    ("attention.out", &["self_attn.out_proj"]),
    ("attention.in_proj", &["conv.in_proj"]),
    ("attention.conv", &["conv.conv"]),
    ("attention.out_proj", &["conv.out_proj"]),
    ("mlp_norm", &["ffn_norm"]),
    ("mlp.up", &["feed_forward.w1", "feed_forward.w3"]),
    ("mlp.down", &["feed_forward.w2"]),
];

const GGUF_TENSORS: NameTable = &[
    ("norm", &["token_embd_norm"]),
    ("attention.in_proj", &["shortconv.in_proj"]),
    ("attention.conv", &["shortconv.conv"]),
    ("attention.out_proj", &["shortconv.out_proj"]),
];

const SPELLING: Spelling = Spelling { epsilon: "norm_eps", activation: None, ..llama_like::SPELLING };
const CONV: &str = "conv";
/// In GGUF this has a number for each layer, which is 0 for a convolution.
const KV_HEADS: &str = "attention.head_count_kv";

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8,
        "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6, "pad_token_id": 0,
        "tie_word_embeddings": true, "conv_L_cache": 3, "block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": true,
    }))
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import_as(&SPELLING, settings)?;
    llama_like::add_qk_norm(&mut model);
    model["block"]["mlp"]["hidden"] = hidden_width(settings)?.into();

    let convolving = match layers::of_type(settings, &model, &[CONV, "linear_attention"])? {
        Some(listed) => listed,
        None => {
            let attending = settings.numbers("full_attn_idxs", LARGEST)?;
            let convolves = |layer: &usize| attending.as_ref().is_some_and(|listed| !listed.contains(layer));
            (0..layers::size(&model, "layers")).filter(convolves).collect()
        }
    };
    let conv = json!({
        "type": "short_conv", "kernel": settings.whole("conv_L_cache", 2, 64)?, "bias": settings.flag("conv_bias")?,
    });
    layers::add_override(&mut model, &convolving, json!({ "attention": conv }));
    Ok(model)
}

/// The config may state the width that an MLP without a gate would have.
fn hidden_width(settings: &Settings) -> Result<usize> {
    let key = if settings.get("block_ff_dim").is_some() { "block_ff_dim" } else { "intermediate_size" };
    let mut hidden = settings.size(key, WIDEST_MLP)?;
    if settings.flag("block_auto_adjust_ff_dim")? {
        hidden = 2 * hidden / 3;
        if settings.get("block_ffn_dim_multiplier").is_some() {
            let scaled = (settings.positive("block_ffn_dim_multiplier")? * hidden as f64).min(LARGEST as f64);
            hidden = (scaled as usize).next_multiple_of(settings.size("block_multiple_of", LARGEST)?);
        }
    }
    let reason = format!("`block_auto_adjust_ff_dim` makes that {hidden}");
    settings.require(key, (1..=WIDEST_MLP).contains(&hidden), &reason)?;
    Ok(hidden)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export_as(&SPELLING, model, outline)?;
    let convolving = outline.only("attention", "short_conv");
    config["block_auto_adjust_ff_dim"] = false.into();
    config["conv_L_cache"] = convolving.first_or("block.attention.kernel", 3);
    config["conv_bias"] = convolving.any("block.attention.bias").into();
    config["layer_types"] = layers::types_with_mixer(outline, "short_conv", CONV);
    Ok(config)
}

fn restrict_to_llama_cpp(config: &mut Value) -> bool {
    llama_like::restrict_to_linear_rope_scaling(config);
    config["conv_bias"] = false.into();
    llama_like::heads_fill_width(config)
}

fn describe(config: &Value) -> Value {
    let kv_heads = |is_conv: bool| if is_conv { 0.into() } else { config["num_key_value_heads"].clone() };
    json!({ KV_HEADS: Value::from_iter(layers::are_other(config).map(kv_heads)) })
}

fn recover(metadata: &Settings, config: &mut Value) -> Result<()> {
    const WINDOW: &str = "attention.sliding_window";
    metadata.require(WINDOW, metadata.get(WINDOW).is_none_or(|size| size == 0), "LFM2 has no window")?;
    config["block_auto_adjust_ff_dim"] = false.into();
    if metadata.get(KV_HEADS).is_some_and(Value::is_array) {
        let kv_heads = metadata.numbers(KV_HEADS, MOST_HEADS)?.unwrap_or_default();
        config["num_key_value_heads"] = kv_heads.iter().copied().find(|&heads| heads > 0).into();
        config["layer_types"] = layers::types(kv_heads.into_iter().map(|heads| heads == 0), CONV);
    }
    Ok(())
}
