//! Granite MoE: a Granite whose MLP is a mixture of experts.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::granite;
use super::shared::family::Family;
use super::shared::gguf::Gguf;
use super::shared::llama_like;
use super::shared::names::{NameTable, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::Settings;

pub(super) const FAMILY: Family = Family {
    model_type: "granitemoe",
    class: "GraniteMoeForCausalLM",
    defaults,
    import,
    export,
    carried: &["attention_dropout", "output_router_logits", "router_aux_loss_coef"],
    tensors: TensorNames { modules: &[EXPERTS, llama_like::MODULES], ..llama_like::TENSORS },
    gguf: Some(Gguf { architecture: "granitemoe", ..granite::GGUF }),
    ..llama_like::FAMILY
};

/// Each as `save_pretrained` writes it, and then as transformers 5 has it in memory.
const EXPERTS: NameTable = &[
    ("mlp.router", &["block_sparse_moe.router.layer"]),
    ("mlp.router", &["block_sparse_moe.router"]),
    ("mlp.experts.up", &["block_sparse_moe.input_linear.weight"]),
    ("mlp.experts.up", &["block_sparse_moe.experts.gate_up_proj"]),
    ("mlp.experts.down", &["block_sparse_moe.output_linear.weight"]),
    ("mlp.experts.down", &["block_sparse_moe.experts.down_proj"]),
];

fn defaults() -> Value {
    granite::defaults_with(
        json!({ "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001 }),
    )
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = granite::import_scaled(settings)?;
    llama_like::import_experts(settings, &mut model, true)?;
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = granite::export_scaled(model, outline)?;
    llama_like::export_experts(outline, &mut config);
    Ok(config)
}
