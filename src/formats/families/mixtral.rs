//! Mixtral: a Mistral whose MLP is a mixture of experts.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::{ATTENTION_DROPOUT, Family};
use super::shared::gguf::Gguf;
use super::shared::names::{NameTable, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::Settings;
use super::shared::{llama_like, window};

pub(super) const FAMILY: Family = Family {
    model_type: "mixtral",
    class: "MixtralForCausalLM",
    aliases: &[("num_experts", "num_local_experts")],
    defaults,
    import,
    export,
    ignored_in_training: &[
        ("attention_dropout", ATTENTION_DROPOUT),
        ("router_jitter_noise", "noise on the router's input"),
    ],
    carried: &["attention_dropout", "output_router_logits", "router_aux_loss_coef", "router_jitter_noise"],
    tensors: TensorNames { modules: &[EXPERTS, llama_like::MODULES], ..llama_like::TENSORS },
    gguf: Some(Gguf { architecture: "llama", ..llama_like::GGUF }),
    ..llama_like::FAMILY
};

/// Each as `save_pretrained` writes it, and then as transformers 5 has it in memory.
const EXPERTS: NameTable = &[
    ("mlp.router", &["block_sparse_moe.gate"]),
    ("mlp.router", &["mlp.gate"]),
    (
        "mlp.experts.up",
        &["block_sparse_moe.experts.{expert}.w1.weight", "block_sparse_moe.experts.{expert}.w3.weight"],
    ),
    ("mlp.experts.up", &["mlp.experts.gate_up_proj"]),
    ("mlp.experts.down", &["block_sparse_moe.experts.{expert}.w2.weight"]),
    ("mlp.experts.down", &["mlp.experts.down_proj"]),
];

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001,
    }))
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import(settings)?;
    llama_like::import_experts(settings, &mut model, true)?;
    window::import_for_all_layers(settings, &mut model)?;
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    llama_like::export_experts(outline, &mut config);
    window::export_for_all_layers(outline, &mut config);
    Ok(config)
}
