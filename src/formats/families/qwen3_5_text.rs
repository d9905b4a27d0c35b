//! Qwen3.5: Gated DeltaNet in most layers. The rest have attention with QK-norm, an output gate, and RoPE on a share of
//! each head. Its multimodal RoPE is the plain one for text.

use anyhow::Result;
use mila_nn::ModelConfig;
use serde_json::{Value, json};

use super::shared::family::Family;
use super::shared::gguf::{self, Gguf, MetadataTable, RopePairs};
use super::shared::llama_like::Spelling;
use super::shared::names::{NameTable, Storage, TensorNames};
use super::shared::outline::Outline;
use super::shared::settings::{LARGEST, MOST_HEADS, MOST_LAYERS, Settings};
use super::shared::{layers, llama_like, rope};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    class: "Qwen3_5ForCausalLM",
    defaults,
    import,
    export,
    tensors: TensorNames {
        modules: &[MODULES, llama_like::MODULES],
        storage: Storage::GainsLessOne,
        // The layers for multi-token prediction, which transformers skips too.
        ignored: &["mtp."],
        ..llama_like::TENSORS
    },
    gguf: Some(Gguf {
        architecture: "qwen35",
        restrict: restrict_to_llama_cpp,
        integers: &[llama_like::GGUF_INTEGERS, GGUF_INTEGERS],
        describe,
        recover,
        tensors: &[GGUF_TENSORS, gguf::TENSORS],
        rope_pairs: RopePairs::Halves,
        ..llama_like::GGUF
    }),
    ..llama_like::FAMILY
};

const MODULES: NameTable = &[
    (
        "attention.in_proj",
        &[
            "linear_attn.in_proj_qkv",
            "linear_attn.in_proj_z",
            "linear_attn.in_proj_b",
            "linear_attn.in_proj_a",
        ],
    ),
    ("attention.conv", &["linear_attn.conv1d"]),
    ("attention.a_log", &["linear_attn.A_log"]),
    ("attention.dt_bias", &["linear_attn.dt_bias"]),
    ("attention.norm", &["linear_attn.norm"]),
    ("attention.out_proj", &["linear_attn.out_proj"]),
];

const GGUF_TENSORS: NameTable = &[
    ("attention.in_proj", &["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"]),
    ("attention.in_proj", &["attn_qkv_gate", "attn_qkv_gate", "ssm_beta_alpha", "ssm_beta_alpha"]),
    ("attention.in_proj", &["attn_qkv_gate", "attn_qkv_gate", "ssm_beta", "ssm_alpha"]),
    ("attention.in_proj", &["attn_qkv", "attn_gate", "ssm_beta_alpha", "ssm_beta_alpha"]),
    ("attention.conv", &["ssm_conv1d"]),
    ("attention.a_log", &["ssm_a"]),
    ("attention.dt_bias", &["ssm_dt.bias"]),
    ("attention.norm", &["ssm_norm"]),
    ("attention.out_proj", &["ssm_out"]),
    ("mlp_norm", &["post_attention_norm"]),
];

const GGUF_INTEGERS: MetadataTable = &[
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
    ("full_attention_interval", "full_attention_interval"),
];

/// Each of Gated DeltaNet's settings, its key in `config.json`, and its limits.
const DELTA_NET: [(&str, &str, i64, usize); 5] = [
    ("heads", "linear_num_value_heads", 1, MOST_HEADS),
    ("key_heads", "linear_num_key_heads", 1, MOST_HEADS),
    ("head_size", "linear_value_head_dim", 1, 1024),
    ("key_size", "linear_key_head_dim", 1, 1024),
    ("kernel", "linear_conv_kernel_dim", 2, 64),
];

const LINEAR: &str = "linear_attention";

fn defaults() -> Value {
    llama_like::defaults_with(json!({
        "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, rope::SHARE: 0.25, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    }))
}

fn import(settings: &Settings) -> Result<Value> {
    let spelling = Spelling { rope: rope::import_partial, ..llama_like::SPELLING };
    let mut model = llama_like::import_as(&spelling, settings)?;
    llama_like::import_attention_bias(settings, &mut model)?;
    llama_like::add_qk_norm(&mut model);
    model["block"]["attention"]["output_gate"] = true.into();

    let recurrent = match layers::of_type(settings, &model, &[LINEAR])? {
        Some(listed) => listed,
        None => layers::all_but_every(settings.size("full_attention_interval", LARGEST)?, &model),
    };
    let is_silu = model["block"]["mlp"]["activation"] == "silu";
    settings.require("hidden_act", is_silu || recurrent.is_empty(), "mila's Gated DeltaNet has SiLU")?;
    let mut delta_net = json!({ "type": "gated_delta_net", "epsilon": model["block"]["norm"]["epsilon"] });
    for (ours, theirs, least, most) in DELTA_NET {
        delta_net[ours] = settings.whole(theirs, least, most)?.into();
    }
    let [heads, key_heads] = ["heads", "key_heads"].map(|key| layers::size(&delta_net, key));
    let reason = format!("it must divide `linear_num_value_heads`, {heads}");
    settings.require("linear_num_key_heads", heads.is_multiple_of(key_heads), &reason)?;
    layers::add_override(&mut model, &recurrent, json!({ "attention": delta_net }));
    Ok(model)
}

fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let mut config = llama_like::export(model, outline)?;
    let attending = outline.only("attention", "attention");
    let recurrent = outline.only("attention", "gated_delta_net");
    llama_like::export_attention_bias(&attending, &mut config);
    config[rope::SHARE] = rope::export_share(&attending).into();
    for (ours, theirs, ..) in DELTA_NET {
        config[theirs] = recurrent.first_or(&format!("block.attention.{ours}"), 2);
    }
    if recurrent.first("block.attention.type").is_some() {
        config["hidden_act"] = "silu".into();
    }
    config["layer_types"] = layers::types_with_mixer(outline, "gated_delta_net", LINEAR);
    Ok(config)
}

/// llama.cpp's keys and values have one size. It normalizes queries and keys with the norms' epsilon, where transformers
/// and mila always have 1e-6.
fn restrict_to_llama_cpp(config: &mut Value) -> bool {
    llama_like::restrict_to_linear_rope_scaling(config);
    config["hidden_act"] = "silu".into();
    config["attention_bias"] = false.into();
    config["rms_norm_eps"] = 1e-6.into();
    config["linear_key_head_dim"] = config["linear_value_head_dim"].clone();
    true
}

fn describe(config: &Value) -> Value {
    let size = |key: &str| config[key].as_u64().unwrap_or(0);
    let pairs = (size("head_dim") as f64 * config[rope::SHARE].as_f64().unwrap_or(1.0)) as u64 / 2;
    let are_recurrent = Vec::from_iter(layers::are_other(config));
    json!({
        "ssm.inner_size": size("linear_num_value_heads") * size("linear_value_head_dim"),
        // Older versions of llama.cpp read only this.
        "full_attention_interval": 1 + are_recurrent.iter().take_while(|&&is_recurrent| is_recurrent).count(),
        "attention.recurrent_layers": are_recurrent,
        // The pairs take turns among the three axes on which text has its position.
        "rope.dimension_sections": [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0],
    })
}

fn recover(metadata: &Settings, config: &mut Value) -> Result<()> {
    config["linear_value_head_dim"] = config["linear_key_head_dim"].clone();
    // A file counts the layers for multi-token prediction among its blocks.
    let blocks = metadata.size("block_count", MOST_LAYERS)?;
    let extra =
        metadata.get("nextn_predict_layers").map(|_| metadata.whole("nextn_predict_layers", 0, blocks - 1));
    let layers = blocks - extra.transpose()?.unwrap_or(0) as usize;
    config["num_hidden_layers"] = layers.into();
    if let Some(are_recurrent) = metadata.numbers("attention.recurrent_layers", 1)? {
        config["layer_types"] =
            layers::types(are_recurrent.into_iter().take(layers).map(|flag| flag == 1), LINEAR);
    }
    Ok(())
}
