//! GPT-2: learned positions, LayerNorm, an MLP without a gate, and biases everywhere.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::{ATTENTION_DROPOUT, Family};
use super::shared::gguf::{self, Gguf, RopePairs};
use super::shared::names::{NameTable, Storage, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::{LARGEST, MOST_HEADS, MOST_LAYERS, Settings};
use super::shared::{activation, window};
use crate::tokenizer::TokenizerClass;

pub(super) const FAMILY: Family = Family {
    model_type: "gpt2",
    class: "GPT2LMHeadModel",
    aliases: &[
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ],
    defaults,
    import,
    export,
    transformers_loads: |_| true,
    ignored_in_training: &[("attn_pdrop", ATTENTION_DROPOUT)],
    carried: &["attn_pdrop"],
    overflows_f16: false,
    tensors: TensorNames {
        prefix: "transformer.",
        blocks: "h",
        embedding: "wte.weight",
        heads: &["lm_head.weight"],
        modules: &[MODULES],
        storage: Storage::Conv1d,
        // The causal mask.
        ignored: &[".attn.bias", ".attn.masked_bias"],
    },
    tokenizer_class: Some(TokenizerClass::Gpt2),
    imposed_tokenizer: None,
    gguf: Some(Gguf {
        architecture: "gpt2",
        restrict: restrict_to_llama_cpp,
        integers: &[&[
            ("vocab_size", "vocab_size"),
            ("context_length", "n_positions"),
            ("embedding_length", "n_embd"),
            ("block_count", "n_layer"),
            ("feed_forward_length", "n_inner"),
            ("attention.head_count", "n_head"),
        ]],
        floats: &[&[("attention.layer_norm_epsilon", "layer_norm_epsilon")]],
        describe: |_| Value::Null,
        recover: |_, _| Ok(()),
        tensors: &[GGUF_TENSORS, gguf::FUSED_TENSORS, gguf::TENSORS],
        rope_pairs: RopePairs::Halves,
        needs_head: false,
    }),
};

const MODULES: NameTable = &[
    ("embedding.wpe", &["wpe.weight"]),
    ("norm", &["ln_f"]),
    ("attention_norm", &["ln_1"]),
    ("attention.qkv", &["attn.c_attn"]),
    ("attention.out", &["attn.c_proj"]),
    ("mlp_norm", &["ln_2"]),
    ("mlp.up", &["mlp.c_fc"]),
    ("mlp.down", &["mlp.c_proj"]),
];

const GGUF_TENSORS: NameTable =
    &[("embedding.wte", &["token_embd.weight"]), ("embedding.wpe", &["position_embd.weight"])];

fn defaults() -> Value {
    json!({
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true,
        "embd_pdrop": 0.1, "resid_pdrop": 0.1, "attn_pdrop": 0.1, "scale_attn_weights": true,
    })
}

fn import(settings: &Settings) -> Result<Value> {
    let width = settings.size("n_embd", LARGEST / 4)?;
    let heads = settings.size("n_head", MOST_HEADS)?;
    settings.require("n_head", width.is_multiple_of(heads), &format!("it must divide `n_embd`, {width}"))?;
    let layers = settings.size("n_layer", MOST_LAYERS)?;
    let scale =
        if settings.flag("scale_attn_weights")? { ((width / heads) as f64).sqrt().recip() } else { 1.0 };
    let mut overrides = Vec::new();
    if settings.flag("scale_attn_by_inverse_layer_idx")? {
        for layer in 1..layers {
            overrides
                .push(json!({ "layers": [layer], "attention": { "scale": scale / (layer + 1) as f64 } }));
        }
    }
    let model = json!({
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
                "activation": activation::import(settings, "activation_function")?,
            },
            "dropout": settings.rate("resid_pdrop")?,
        },
        "overrides": overrides,
    });
    window::expect_none(settings, &model)?;
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let heads = outline.first("block.attention.heads").and_then(Value::as_u64).unwrap_or(1);
    let scales: Vec<_> = outline.each("block.attention.scale").collect();
    Ok(json!({
        "n_positions": model.context,
        "n_embd": model.width,
        "n_layer": model.layers,
        "n_inner": outline.first_or("block.mlp.hidden", 1),
        "n_head": if (model.width as u64).is_multiple_of(heads) { heads } else { 1 },
        "activation_function": activation::export(outline)?,
        "layer_norm_epsilon": outline.first_or("block.norm.epsilon", 1e-5),
        "scale_attn_weights": scales[0] != 1.0,
        "scale_attn_by_inverse_layer_idx": scales.iter().any(|scale| *scale != scales[0]),
        "embd_pdrop": model.dropout,
        "resid_pdrop": model.blocks()?[0].dropout,
        "attn_pdrop": 0.0,
    }))
}

fn restrict_to_llama_cpp(config: &mut Value) -> bool {
    config["activation_function"] = "gelu_new".into();
    config["scale_attn_weights"] = true.into();
    config["scale_attn_by_inverse_layer_idx"] = false.into();
    true
}
