//! GPT-NeoX and Pythia: LayerNorm, RoPE on a share of each head, an MLP without a gate, and parallel residuals.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::{self, Gguf, RopePairs};
use super::shared::names::{NameTable, Storage, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::{LARGEST, MOST_HEADS, MOST_LAYERS, Settings, WIDEST_HEAD};
use super::shared::{activation, llama_like, rope, window};

pub(super) const FAMILY: Family = Family {
    model_type: "gpt_neox",
    class: "GPTNeoXForCausalLM",
    aliases: &[("rotary_pct", rope::SHARE), ("rotary_emb_base", "rope_theta")],
    defaults,
    import,
    export,
    tensors: TensorNames {
        prefix: "gpt_neox.",
        blocks: "layers",
        embedding: "embed_in.weight",
        heads: &["embed_out.weight", "lm_head.weight"],
        modules: &[MODULES],
        storage: Storage::InterleavedHeads,
        // The causal mask, and RoPE's frequencies.
        ignored: &[".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"],
    },
    gguf: Some(Gguf {
        architecture: "gptneox",
        restrict: restrict_to_llama_cpp,
        integers: &[llama_like::GGUF_INTEGERS],
        floats: &[&[("attention.layer_norm_epsilon", "layer_norm_eps"), ("rope.freq_base", "rope_theta")]],
        describe: |config| json!({ "use_parallel_residual": config["use_parallel_residual"] }),
        recover: |metadata, config| {
            config["use_parallel_residual"] = metadata.flag("use_parallel_residual")?.into();
            Ok(())
        },
        tensors: &[gguf::FUSED_TENSORS, gguf::TENSORS],
        rope_pairs: RopePairs::Halves,
        needs_head: true,
    }),
    ..llama_like::FAMILY
};

const MODULES: NameTable = &[
    ("norm", &["final_layer_norm"]),
    ("attention_norm", &["input_layernorm"]),
    ("attention.qkv", &["attention.query_key_value"]),
    ("attention.out", &["attention.dense"]),
    ("mlp_norm", &["post_attention_layernorm"]),
    ("mlp.up", &["mlp.dense_h_to_4h"]),
    ("mlp.down", &["mlp.dense_4h_to_h"]),
];

fn defaults() -> Value {
    json!({
        "vocab_size": 50432, "hidden_size": 6144, "num_hidden_layers": 44, "num_attention_heads": 64,
        "intermediate_size": 24576, "hidden_act": "gelu", "max_position_embeddings": 2048, "layer_norm_eps": 1e-5,
        "use_parallel_residual": true, "attention_bias": true, "rope_theta": 1e4, rope::SHARE: 0.25,
    })
}

fn import(settings: &Settings) -> Result<Value> {
    let width = settings.size("hidden_size", LARGEST / 4)?;
    let heads = settings.size("num_attention_heads", MOST_HEADS)?;
    let reason = format!("it must divide `hidden_size`, {width}, into heads of at most {WIDEST_HEAD}");
    settings.require(
        "num_attention_heads",
        width.is_multiple_of(heads) && width / heads <= WIDEST_HEAD,
        &reason,
    )?;
    let mut model = json!({
        "vocab": settings.size("vocab_size", LARGEST)?,
        "context": settings.size("max_position_embeddings", LARGEST)?,
        "width": width,
        "layers": settings.size("num_hidden_layers", MOST_LAYERS)?,
        "dropout": settings.rate("hidden_dropout")?,
        "embedding": "embedding",
        "block": {
            "norm": { "type": "layer_norm", "epsilon": settings.positive("layer_norm_eps")? },
            "attention": { "heads": heads, "rope": rope::import_partial(settings, width / heads)? },
            "mlp": {
                "hidden": settings.size("intermediate_size", LARGEST)?,
                "activation": activation::import(settings, "hidden_act")?,
            },
            "parallel": settings.flag("use_parallel_residual")?,
        },
    });
    llama_like::import_attention_bias(settings, &mut model)?;
    window::expect_none(settings, &model)?;
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let heads = outline.first("block.attention.heads").and_then(Value::as_u64).unwrap_or(1);
    let mut config = json!({
        "max_position_embeddings": model.context,
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": heads,
        "intermediate_size": outline.first_or("block.mlp.hidden", 1),
        "hidden_act": activation::export(outline)?,
        "layer_norm_eps": outline.first_or("block.norm.epsilon", 1e-5),
        "use_parallel_residual": outline.any("block.parallel"),
        "hidden_dropout": model.dropout,
        rope::SHARE: rope::export_share(outline),
    });
    llama_like::export_attention_bias(outline, &mut config);
    rope::export(&rope::first(outline), &mut config);
    // transformers reads these two names, and other programs the usual ones.
    config["rotary_pct"] = config[rope::SHARE].clone();
    config["rotary_emb_base"] = config["rope_theta"].clone();
    Ok(config)
}

/// The architecture stands for the exact GELU of its published models, which llama.cpp approximates within 0.0005.
fn restrict_to_llama_cpp(config: &mut Value) -> bool {
    llama_like::restrict_to_linear_rope_scaling(config);
    config["hidden_act"] = "gelu".into();
    config["attention_bias"] = true.into();
    true
}
