//! Granite MoE: a Llama with a mixture of experts, and constant scales on the embeddings, the attention scores, the
//! residual branches and the logits.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::{Gguf, MetadataTable};
use super::shared::names::{ExpertNames, Experts, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::Settings;
use super::shared::{llama_like, window};

pub(super) const FAMILY: Family = Family {
    model_type: "granitemoe",
    class: "GraniteMoeForCausalLM",
    defaults,
    import,
    export,
    carried: &["attention_dropout", "output_router_logits", "router_aux_loss_coef"],
    tensors: TensorNames { experts: Some(EXPERTS), ..llama_like::TENSORS },
    gguf: Some(Gguf {
        architecture: "granitemoe",
        floats: &[llama_like::GGUF_FLOATS, GGUF_SCALES],
        ..llama_like::GGUF
    }),
    ..llama_like::FAMILY
};

const EXPERTS: Experts = Experts {
    saved: ExpertNames {
        router: "block_sparse_moe.router.layer.weight",
        up: &["block_sparse_moe.input_linear.weight"],
        down: &["block_sparse_moe.output_linear.weight"],
    },
    fused: ExpertNames {
        router: "block_sparse_moe.router.weight",
        up: &["block_sparse_moe.experts.gate_up_proj"],
        down: &["block_sparse_moe.experts.down_proj"],
    },
};

const GGUF_SCALES: MetadataTable = &[
    ("embedding_scale", "embedding_multiplier"),
    ("attention.scale", "attention_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001,
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
    }))
}

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import(settings)?;
    llama_like::import_attention_bias(settings, &mut model)?;
    llama_like::import_experts(settings, &mut model)?;
    model["embedding_scale"] = settings.positive("embedding_multiplier")?.into();
    model["block"]["attention"]["scale"] = settings.positive("attention_multiplier")?.into();
    model["block"]["residual_scale"] = settings.positive("residual_multiplier")?.into();
    model["head"]["scale"] = settings.positive("logits_scaling")?.recip().into();
    window::expect_none(settings, &model)?;
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    llama_like::export_attention_bias(outline, &mut config);
    llama_like::export_experts(outline, &mut config);
    config["embedding_multiplier"] = model.embedding_scale.into();
    config["logits_scaling"] = model.head.scale.recip().into();
    config["attention_multiplier"] = outline.first_or("block.attention.scale", 1);
    config["residual_multiplier"] = outline.first_or("block.residual_scale", 1);
    Ok(config)
}
