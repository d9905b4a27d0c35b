//! OLMo 2: a Llama with its norms after each sublayer, and QK-norm across all heads.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::{Gguf, RopePairs};
use super::shared::names::{NameTable, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::Settings;
use super::shared::{llama_like, window};

pub(super) const FAMILY: Family = Family {
    model_type: "olmo2",
    class: "Olmo2ForCausalLM",
    defaults: || {
        llama_like::defaults_with(json!({ "vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1 }))
    },
    import,
    export,
    tensors: TensorNames { modules: &[MODULES, llama_like::MODULES], ..llama_like::TENSORS },
    gguf: Some(Gguf {
        architecture: "olmo2",
        restrict: restrict_to_llama_cpp,
        recover: |metadata, _| {
            const WINDOW: &str = "attention.sliding_window";
            metadata.require(WINDOW, metadata.get(WINDOW).is_none(), "that makes it OLMo 3, which mila lacks")
        },
        rope_pairs: RopePairs::Halves,
        needs_head: true,
        ..llama_like::GGUF
    }),
    ..llama_like::FAMILY
};

const MODULES: NameTable = &[
    ("attention_post_norm", &["post_attention_layernorm"]),
    ("mlp_post_norm", &["post_feedforward_layernorm"]),
];

fn import(settings: &Settings) -> Result<Value> {
    let mut model = llama_like::import(settings)?;
    llama_like::import_attention_bias(settings, &mut model)?;
    llama_like::add_qk_norm(&mut model);
    model["block"]["attention"]["qk_norm_across_heads"] = true.into();
    model["block"]["norm_placement"] = "after".into();
    window::expect_none(settings, &model)?;
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    llama_like::export_attention_bias(outline, &mut config);
    Ok(config)
}

fn restrict_to_llama_cpp(config: &mut Value) -> bool {
    llama_like::restrict_to_llama_cpp(config);
    llama_like::restrict_to_linear_rope_scaling(config);
    config["attention_bias"] = false.into();
    llama_like::heads_fill_width(config)
}
