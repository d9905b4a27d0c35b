//! Qwen3 MoE: a Qwen3 with a mixture of experts in chosen layers, and one sliding window in all.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::qwen3;
use super::shared::family::Family;
use super::shared::gguf::{Gguf, RopePairs};
use super::shared::names::{NameTable, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::{LARGEST, Settings, WIDEST_MLP};
use super::shared::{layers, llama_like, window};
use crate::tokenizer::TokenizerClass;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    class: "Qwen3MoeForCausalLM",
    aliases: &[("num_experts", "num_local_experts")],
    defaults,
    import,
    export,
    carried: &["attention_dropout", "output_router_logits", "router_aux_loss_coef"],
    tensors: TensorNames { modules: &[EXPERTS, llama_like::MODULES], ..llama_like::TENSORS },
    tokenizer_class: Some(TokenizerClass::Qwen2),
    gguf: Some(Gguf {
        architecture: "qwen3moe",
        restrict: restrict_to_llama_cpp,
        integers: &[llama_like::GGUF_INTEGERS, &[("expert_feed_forward_length", "moe_intermediate_size")]],
        recover: |_, config| {
            config["norm_topk_prob"] = true.into();
            Ok(())
        },
        rope_pairs: RopePairs::Halves,
        ..llama_like::GGUF
    }),
    ..llama_like::FAMILY
};

/// Each as `save_pretrained` writes it, and then as transformers 5 has it in memory.
const EXPERTS: NameTable = &[
    ("mlp.router", &["mlp.gate"]),
    ("mlp.experts.up", &["mlp.experts.{expert}.gate_proj.weight", "mlp.experts.{expert}.up_proj.weight"]),
    ("mlp.experts.up", &["mlp.experts.gate_up_proj"]),
    ("mlp.experts.down", &["mlp.experts.{expert}.down_proj.weight"]),
    ("mlp.experts.down", &["mlp.experts.down_proj"]),
];

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
        "decoder_sparse_step": 1, "moe_intermediate_size": 768, "num_experts_per_tok": 8, "num_local_experts": 128,
        "router_aux_loss_coef": 0.001,
    }))
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import(settings)?;
    llama_like::import_attention_bias(settings, &mut model)?;
    llama_like::add_qk_norm(&mut model);

    let mut mlp = model["block"]["mlp"].clone();
    mlp["type"] = "mlp".into();
    llama_like::import_experts(settings, &mut model, settings.flag("norm_topk_prob")?)?;
    model["block"]["mlp"]["hidden"] = settings.size("moe_intermediate_size", WIDEST_MLP)?.into();
    let period = settings.size("decoder_sparse_step", LARGEST)?;
    let listed = settings.numbers("mlp_only_layers", LARGEST)?.unwrap_or_default();
    let is_dense = |layer: &usize| listed.contains(layer) || !(layer + 1).is_multiple_of(period);
    let dense = Vec::from_iter((0..layers::size(&model, "layers")).filter(is_dense));
    layers::add_override(&mut model, &dense, json!({ "mlp": mlp }));

    if settings.flag("use_sliding_window")? {
        window::import_for_all_layers(settings, &mut model)?;
    }
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    llama_like::export_attention_bias(outline, &mut config);
    llama_like::export_experts(outline, &mut config);
    let hidden = |kind: &str| {
        outline.only("mlp", kind).first_or("block.mlp.hidden", config["intermediate_size"].clone())
    };
    let [dense, expert] = ["mlp", "moe"].map(hidden);
    config["intermediate_size"] = dense;
    config["moe_intermediate_size"] = expert;
    config["norm_topk_prob"] = outline.any("block.mlp.normalize").into();
    if config["norm_topk_prob"] == false {
        config["num_experts_per_tok"] = outline.first_or("block.mlp.top_k", 2);
    }
    // transformers 4 knows only this name.
    config["num_experts"] = config["num_local_experts"].clone();
    let kinds = outline.each("block.mlp.type").zip(0..);
    config["mlp_only_layers"] = kinds.filter(|(kind, _)| *kind != "moe").map(|(_, layer)| layer).collect();
    window::export_for_all_layers(outline, &mut config);
    config["use_sliding_window"] = (!config["sliding_window"].is_null()).into();
    Ok(config)
}

/// llama.cpp has experts in every layer, and normalizes their gates.
fn restrict_to_llama_cpp(config: &mut Value) -> bool {
    qwen3::restrict_to_llama_cpp(config);
    config["num_experts"] = config["num_local_experts"].clone();
    config["mlp_only_layers"] = json!([]);
    config["norm_topk_prob"] = true.into();
    true
}
