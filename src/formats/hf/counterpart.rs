//! Finding the family, and the `config.json`, that computes what one of our models does.
//!
//! Each family's best attempt is read back as any checkpoint's config would be, and compared with the model. So
//! what is exported can't differ from it, and what can't be exported is refused by the settings that differ.

use anyhow::{Context, Result, bail, ensure};
use mila_core::ActivationFunction;
use mila_nn::{EmbeddingConfig, ModelConfig, json};
use serde_json::{Value, json};

use super::config::import;
use super::family::{ACTIVATIONS, Family};
use super::outline::Outline;

pub(crate) struct Counterpart {
    pub family: Family,
    pub config: Value,
    /// The same arithmetic, with exactly the tensors that the family stores.
    pub twin: ModelConfig,
}

/// A program that a model is exported to.
pub(crate) struct Reader {
    pub name: &'static str,
    /// Changes a family's config to what the program would compute from it. False if it would not load it.
    pub reads: fn(Family, &mut Value) -> bool,
    /// What to do about a setting that is in the way, by a part of the sentence that names it.
    pub advice: &'static [(&'static str, &'static str)],
}

pub(super) const TRANSFORMERS: Reader = Reader {
    name: "transformers",
    // Version 5 refuses a Llama whose heads do not divide its width, even with `head_dim`.
    reads: |family, config| {
        let sizes = config["hidden_size"].as_u64().zip(config["num_attention_heads"].as_u64());
        family != Family::Llama || sizes.is_some_and(|(width, heads)| width.is_multiple_of(heads))
    },
    advice: &[],
};

pub(super) const TRANSFORMERS_BUT_QWEN2: Reader = Reader {
    reads: |family, config| family != Family::Qwen2 && (TRANSFORMERS.reads)(family, config),
    ..TRANSFORMERS
};

/// Takes `preferred` if it fits, and otherwise the family with the fewest tensors to fill in.
pub(super) fn find(model: &ModelConfig, preferred: Option<Family>, reader: &Reader) -> Result<Counterpart> {
    let name = reader.name;
    ensure!(model.layers > 0, "{name} has no model without blocks, and `model.layers` is 0");
    let outline = Outline::of(model)?;
    let mut attempts = Vec::new();
    for family in Family::ALL {
        let mut config = attempt(family, model, &outline)?;
        let Some(Ok(twin)) = (reader.reads)(family, &mut config).then(|| import(&config)) else { continue };
        let found = outline.compare(&Outline::of(&twin.model)?);
        let other_types =
            found.differences.iter().filter(|difference| difference.0.ends_with(".type")).count();
        // Version 5 gives any Qwen2 the tokenizer of Qwen, so a model from elsewhere avoids it.
        let rank = (
            other_types,
            found.differences.len(),
            Some(family) != preferred,
            family == Family::Qwen2,
            found.fills,
        );
        attempts.push((rank, found.differences, Counterpart { family, config, twin: twin.model }));
    }
    let (_, differences, nearest) = attempts
        .into_iter()
        .min_by_key(|attempt| attempt.0)
        .with_context(|| format!("{name} has no model of these sizes"))?;
    if !differences.is_empty() {
        let sentences: Vec<_> = differences.into_iter().map(|difference| difference.1).collect();
        let advice = reader.advice.iter().filter(|row| sentences.iter().any(|said| said.contains(row.0)));
        bail!(
            "{name} has no architecture like this one; the nearest is {}, but {}{}",
            nearest.family.model_type(),
            sentences.join("; "),
            advice.map(|row| format!("; {}", row.1)).collect::<String>()
        );
    }
    Ok(nearest)
}

/// Where the family can't follow the model, any valid value does: the comparison will name the setting.
fn attempt(family: Family, model: &ModelConfig, outline: &Outline) -> Result<Value> {
    let or = |key: &str, otherwise: Value| outline.first(key).cloned().unwrap_or(otherwise);
    let function: ActivationFunction = json::parse(&or("block.mlp.activation", "gelu".into()))?;
    let activation = ACTIVATIONS.iter().find(|pair| pair.1 == function).map_or("gelu", |pair| pair.0);
    let hidden = or("block.mlp.hidden", 1.into());
    let epsilon = or("block.norm.epsilon", 1e-5.into());
    let heads = outline.first("block.attention.heads").and_then(Value::as_u64).unwrap_or(1);
    let mut config = json!({
        "architectures": [family.class()], "model_type": family.model_type(),
        "vocab_size": model.vocab, "tie_word_embeddings": model.head.tied,
    });
    let mut put = |settings: Value| json::merge(&mut config, &settings);
    if family == Family::Gpt2 {
        let scales: Vec<_> = outline.each("block.attention.scale").collect();
        put(json!({
            "n_positions": model.context, "n_embd": model.width, "n_layer": model.layers, "n_inner": hidden,
            "n_head": if (model.width as u64).is_multiple_of(heads) { heads } else { 1 },
            "activation_function": activation, "layer_norm_epsilon": epsilon,
            "scale_attn_weights": scales[0] != 1.0,
            "scale_attn_by_inverse_layer_idx": scales.iter().any(|scale| *scale != scales[0]),
            "embd_pdrop": model.dropout, "resid_pdrop": model.blocks()?[0].dropout, "attn_pdrop": 0.0,
        }));
        return Ok(config);
    }

    let rope = or("block.attention.rope", json!({ "theta": 1e4 }));
    let embedding = model.embedding.settings::<EmbeddingConfig>().unwrap_or_default();
    put(json!({
        "max_position_embeddings": model.context, "hidden_size": model.width, "num_hidden_layers": model.layers,
        "num_attention_heads": heads, "num_key_value_heads": or("block.attention.kv_heads", heads.into()),
        "head_dim": or("block.attention.head_size", 2.into()), "intermediate_size": hidden,
        "hidden_act": activation, "rms_norm_eps": epsilon, "pad_token_id": embedding.padding,
        // Both versions read this spelling; version 4 would ignore `rope_parameters`.
        "rope_theta": rope["theta"], "rope_scaling": rope_scaling(&rope["scaling"]),
    }));
    if family.reads_attention_bias() {
        put(
            json!({ "attention_bias": outline.any("block.attention.bias") || outline.any("block.attention.output_bias") }),
        );
    }
    if family.has_experts() {
        let count = |key: &str| outline.first(key).and_then(Value::as_u64).unwrap_or(0).max(2);
        put(
            json!({ "num_local_experts": count("block.mlp.experts"), "num_experts_per_tok": count("block.mlp.top_k") }),
        );
    }
    let window = outline.first("block.attention.window");
    put(match family {
        Family::Mistral | Family::Mixtral => json!({ "sliding_window": window }),
        Family::Qwen2 | Family::Qwen3 => {
            let full: Vec<bool> = outline.each("block.attention.window").map(Value::is_null).collect();
            let types: Vec<_> =
                full.iter().map(|&full| if full { "full_attention" } else { "sliding_attention" }).collect();
            match full.iter().position(|&full| !full) {
                None => json!({ "use_sliding_window": false }),
                Some(first) => json!({
                    "use_sliding_window": true, "sliding_window": window, "layer_types": types, "max_window_layers": first,
                }),
            }
        }
        Family::GraniteMoe => json!({
            "embedding_multiplier": model.embedding_scale, "logits_scaling": model.head.scale.recip(),
            "attention_multiplier": or("block.attention.scale", 1.into()),
            "residual_multiplier": or("block.residual_scale", 1.into()),
        }),
        _ => json!({ "mlp_bias": outline.any("block.mlp.bias") }),
    });
    Ok(config)
}

fn rope_scaling(ours: &Value) -> Value {
    let rename = |(key, value): (&String, &Value)| {
        let key = match key.as_str() {
            "type" => "rope_type",
            "original_context" => "original_max_position_embeddings",
            same => same,
        };
        (key.to_owned(), value.clone())
    };
    ours.as_object().map_or(Value::Null, |scaling| scaling.iter().map(rename).collect())
}
