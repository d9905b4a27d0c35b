//! The decoder that most families vary: RMSNorm before each sublayer, grouped-query attention (GQA) with RoPE, a gated
//! MLP, and no biases. A family starts from the constants and functions here, and changes what differs.

use anyhow::Result;
use mila_core::ActivationFunction;
use mila_nn::{EmbeddingConfig, ModelConfig, json};
use serde_json::{Value, json};

use super::family::{ATTENTION_DROPOUT, Family};
use super::gguf::{self, Gguf, MetadataTable, RopePairs};
use super::names::{NameTable, Storage, TensorNames};
use super::outline::Outline;
use super::settings::{LARGEST, MOST_EXPERTS, MOST_HEADS, MOST_LAYERS, Settings, WIDEST_HEAD, WIDEST_MLP};
use super::{activation, rope, window};

/// The base of `Family { model_type, class, ..llama_like::FAMILY }`.
pub(crate) const FAMILY: Family = Family {
    model_type: "",
    class: "",
    aliases: &[],
    defaults: || defaults_with(json!({})),
    import: |settings| {
        let model = import(settings)?;
        window::expect_none(settings, &model)?;
        Ok(model)
    },
    export,
    transformers_loads: |_| true,
    ignored_in_training: &[("attention_dropout", ATTENTION_DROPOUT)],
    carried: &["attention_dropout"],
    overflows_f16: false,
    tensors: TENSORS,
    tokenizer_class: None,
    imposed_tokenizer: None,
    gguf: None,
};

pub(crate) const TENSORS: TensorNames = TensorNames {
    prefix: "model.",
    blocks: "layers",
    embedding: "embed_tokens.weight",
    heads: &["lm_head.weight"],
    modules: &[MODULES],
    storage: Storage::Plain,
    ignored: &["rotary_emb.inv_freq"],
};

pub(crate) const MODULES: NameTable = &[
    ("norm", &["norm"]),
    ("attention_norm", &["input_layernorm"]),
    ("attention.qkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ("attention.q_norm", &["self_attn.q_norm"]),
    ("attention.k_norm", &["self_attn.k_norm"]),
    ("attention.out", &["self_attn.o_proj"]),
    ("mlp_norm", &["post_attention_layernorm"]),
    ("mlp.up", &["mlp.gate_proj", "mlp.up_proj"]),
    ("mlp.down", &["mlp.down_proj"]),
];

/// The base of `Gguf { architecture, ..llama_like::GGUF }`.
pub(crate) const GGUF: Gguf = Gguf {
    architecture: "",
    restrict: |config| {
        restrict_to_llama_cpp(config);
        true
    },
    integers: &[GGUF_INTEGERS],
    floats: &[GGUF_FLOATS],
    describe: |_| Value::Null,
    recover: |_, _| Ok(()),
    tensors: &[gguf::TENSORS],
    rope_pairs: RopePairs::Neighbours,
    needs_head: false,
};

pub(crate) const GGUF_INTEGERS: MetadataTable = &[
    ("vocab_size", "vocab_size"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.value_length", "head_dim"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
];

pub(crate) const GGUF_FLOATS: MetadataTable =
    &[("attention.layer_norm_rms_epsilon", "rms_norm_eps"), ("rope.freq_base", "rope_theta")];

/// The usual defaults, with a family's `own` in their place.
pub(crate) fn defaults_with(own: Value) -> Value {
    let mut defaults = json!({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "hidden_act": "silu", "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6, "rope_theta": 1e4,
    });
    json::merge(&mut defaults, &own);
    defaults
}

/// Where a family's `config.json` has the settings that not all spell alike.
pub(crate) struct Spelling {
    pub epsilon: &'static str,
    /// `None` if it is always SiLU.
    pub activation: Option<&'static str>,
    /// Our `rope` section, for heads of a size.
    pub rope: fn(&Settings, usize) -> Result<Value>,
}

pub(crate) const SPELLING: Spelling =
    Spelling { epsilon: "rms_norm_eps", activation: Some("hidden_act"), rope: rope::import };

/// Our `model` section for the plain decoder. The caller adds or refuses a sliding window, with [`window`].
pub(crate) fn import(settings: &Settings) -> Result<Value> {
    import_as(&SPELLING, settings)
}

pub(crate) fn import_as(spelling: &Spelling, settings: &Settings) -> Result<Value> {
    let activation = spelling.activation.map(|key| activation::import(settings, key)).transpose()?;
    let vocab = settings.size("vocab_size", LARGEST)?;
    let width = settings.size("hidden_size", LARGEST)?;
    Ok(json!({
        "vocab": vocab,
        "context": settings.size("max_position_embeddings", LARGEST)?,
        "width": width,
        "layers": settings.size("num_hidden_layers", MOST_LAYERS)?,
        "bias": false,
        "embedding": { "type": "embedding", "padding": import_padding(settings, vocab)? },
        "block": {
            "norm": { "type": "rms_norm", "epsilon": settings.positive(spelling.epsilon)? },
            "attention": import_attention(spelling, settings, width)?,
            "mlp": {
                "hidden": settings.size("intermediate_size", WIDEST_MLP)?,
                "activation": activation.unwrap_or(ActivationFunction::Silu),
                "gated": true,
                "bias": false,
            },
        },
    }))
}

/// As in Python, a negative id counts from the end.
fn import_padding(settings: &Settings, vocab: usize) -> Result<Option<i64>> {
    if settings.get("pad_token_id").is_none() {
        return Ok(None);
    }
    let id = settings.whole("pad_token_id", -(vocab as i64), vocab - 1)?;
    Ok(Some(id.rem_euclid(vocab as i64)))
}

fn import_attention(spelling: &Spelling, settings: &Settings, width: usize) -> Result<Value> {
    let heads = settings.size("num_attention_heads", MOST_HEADS)?;
    let kv_heads = settings.optional_size("num_key_value_heads", MOST_HEADS)?.unwrap_or(heads);
    let divides = format!("it must divide `num_attention_heads`, {heads}");
    settings.require("num_key_value_heads", heads.is_multiple_of(kv_heads), &divides)?;
    let head_size = settings.optional_size("head_dim", WIDEST_HEAD)?.unwrap_or(width / heads);
    let fits = head_size.is_multiple_of(2)
        && (2..=WIDEST_HEAD).contains(&head_size)
        && 3 * heads * head_size <= LARGEST;
    settings.require("head_dim", fits, &format!("RoPE can't turn {heads} heads of {head_size} values"))?;
    Ok(json!({
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "rope": (spelling.rope)(settings, head_size)?,
        "qk_norm": null,
        "bias": false,
        "output_bias": false,
    }))
}

/// The keys of `config.json` that [`import`] reads.
pub(crate) fn export(model: &ModelConfig, outline: &Outline) -> Result<Value> {
    export_as(&SPELLING, model, outline)
}

pub(crate) fn export_as(spelling: &Spelling, model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let attention = outline.only("attention", "attention");
    let heads = attention.first("block.attention.heads").and_then(Value::as_u64).unwrap_or(1);
    let embedding = model.embedding.settings::<EmbeddingConfig>().unwrap_or_default();
    let mut config = json!({
        "max_position_embeddings": model.context,
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": attention.first_or("block.attention.kv_heads", heads),
        "head_dim": attention.first_or("block.attention.head_size", 2),
        "intermediate_size": outline.first_or("block.mlp.hidden", 1),
        spelling.epsilon: outline.first_or("block.norm.epsilon", 1e-5),
        "pad_token_id": embedding.padding,
    });
    if let Some(key) = spelling.activation {
        config[key] = activation::export(outline)?.into();
    }
    rope::export(&rope::first(outline), &mut config);
    Ok(config)
}

/// For a family in which `attention_bias` gives all four projections a bias.
pub(crate) fn import_attention_bias(settings: &Settings, model: &mut Value) -> Result<()> {
    let bias = settings.flag("attention_bias")?;
    model["block"]["attention"]["bias"] = bias.into();
    model["block"]["attention"]["output_bias"] = bias.into();
    Ok(())
}

pub(crate) fn export_attention_bias(outline: &Outline, config: &mut Value) {
    let bias = outline.any("block.attention.bias") || outline.any("block.attention.output_bias");
    config["attention_bias"] = bias.into();
}

/// Adds an RMSNorm on queries and keys, like the model's other norms.
pub(crate) fn add_qk_norm(model: &mut Value) {
    model["block"]["attention"]["qk_norm"] = json!({ "epsilon": model["block"]["norm"]["epsilon"] });
}

/// Replaces the MLP with a mixture of such MLPs. `normalize` says whether the chosen gates sum to 1.
pub(crate) fn import_experts(settings: &Settings, model: &mut Value, normalize: bool) -> Result<()> {
    let experts = settings.size("num_local_experts", MOST_EXPERTS)?;
    let top_k = settings.size("num_experts_per_tok", experts)?;
    let reason = "mila needs 2 or more, as one normalised gate is a constant";
    settings.require("num_experts_per_tok", top_k > 1 || !normalize, reason)?;
    let balance_loss =
        if settings.flag("output_router_logits")? { settings.rate("router_aux_loss_coef")? } else { 0.0 };
    let mlp = &mut model["block"]["mlp"];
    *mlp = json!({
        "type": "moe", "experts": experts, "top_k": top_k, "hidden": mlp["hidden"], "activation": mlp["activation"],
        "normalize": normalize, "balance_loss": balance_loss,
    });
    Ok(())
}

pub(crate) fn export_experts(outline: &Outline, config: &mut Value) {
    let count = |key: &str| outline.first(key).and_then(Value::as_u64).unwrap_or(0).max(2);
    config["num_local_experts"] = count("block.mlp.experts").into();
    config["num_experts_per_tok"] = count("block.mlp.top_k").into();
}

/// A size in an exported config.
fn size(config: &Value, key: &str) -> u64 {
    config[key].as_u64().unwrap_or(0)
}

/// transformers 5 refuses some families if the heads do not divide the width, even with `head_dim`.
pub(crate) fn heads_divide_width(config: &Value) -> bool {
    size(config, "hidden_size").is_multiple_of(size(config, "num_attention_heads"))
}

/// For an architecture in which llama.cpp takes the heads to fill the width, whatever `head_dim` says.
pub(crate) fn heads_fill_width(config: &Value) -> bool {
    size(config, "num_attention_heads") * size(config, "head_dim") == size(config, "hidden_size")
}

/// In these architectures llama.cpp always computes SwiGLU, and attends to the whole context.
pub(crate) fn restrict_to_llama_cpp(config: &mut Value) {
    config["hidden_act"] = "silu".into();
    config["sliding_window"] = Value::Null;
    config["use_sliding_window"] = false.into();
    config["layer_types"] = Value::Null;
    if config["num_local_experts"].as_u64() > Some(gguf::MOST_EXPERTS) {
        config["num_local_experts"] = gguf::MOST_EXPERTS.into();
    }
}

/// For an architecture in which llama.cpp reads no `rope_freqs` tensor, which `llama3` scaling needs.
pub(crate) fn restrict_to_linear_rope_scaling(config: &mut Value) {
    if config["rope_scaling"]["rope_type"] == "llama3" {
        config["rope_scaling"] = Value::Null;
    }
}
