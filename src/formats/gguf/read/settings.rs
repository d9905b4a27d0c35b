//! From a file's metadata to transformers' `config.json`, which its family then imports like any other.

use anyhow::{Context, Result, bail, ensure};
use mila_nn::{RopeConfig, StateDict, json};
use serde_json::{Map, Value, json};

use super::header::decimal;
use crate::formats::families;
use crate::formats::families::shared::family::Family;
use crate::formats::families::shared::gguf::Gguf;
use crate::formats::families::shared::rope;
use crate::formats::families::shared::settings::{LARGEST, MOST_HEADS, MOST_LAYERS, Settings, WIDEST_HEAD};
use crate::formats::gguf::names::{EMBEDDING, HEAD};
use crate::formats::gguf::{LONG_ROPE_DIVISORS, ROPE_DIVISORS};
use crate::formats::hf::config::{Imported, import};

pub(super) struct Recovered {
    pub gguf: &'static Gguf,
    /// The `config.json`.
    pub config: Value,
    pub imported: Imported,
    /// The blocks in the file, of which the last may be no layers of the model.
    pub blocks: usize,
}

/// Keys that change what llama.cpp computes in a way that mila lacks, each with its harmless value.
fn refuse_what_mila_lacks(own: &Settings) -> Result<()> {
    for (key, harmless, reason) in [
        ("attention.causal", json!(true), "mila's attention is always causal"),
        ("pooling_type", json!(0), "this is an embedding model, and mila runs those that write text"),
        ("attention.clamp_kqv", json!(0.0), "mila does not clamp queries, keys and values"),
        ("attention.max_alibi_bias", json!(0.0), "mila has no ALiBi"),
        ("attn_logit_softcapping", json!(0.0), "mila has no soft cap on attention's scores"),
        ("expert_shared_feed_forward_length", json!(0), "no family that mila reads has a shared expert"),
    ] {
        own.require(key, own.get(key).is_none_or(|value| *value == harmless), reason)?;
    }
    Ok(())
}

/// The first family of the file's architecture that has experts if the file does.
fn family_of(metadata: &Value) -> Result<(&'static Family, &'static Gguf)> {
    let general = Settings::new(metadata)?;
    if let Some(count) = metadata["split.count"].as_u64().filter(|&count| count > 1) {
        bail!("it is one of {count} parts; join them with `llama-gguf-split --merge FIRST_PART WHOLE.gguf`");
    }
    let is_adapter = metadata["general.type"] == "adapter";
    ensure!(!is_adapter, "it is a LoRA adapter for llama.cpp; give the adapter in PEFT's format");
    let name = general.text("general.architecture")?;
    ensure!(name != "clip", "it is a vision tower; give the model's other file, which is not named mmproj");
    let all = || families::ALL.iter().filter_map(|&family| Some((family, family.gguf.as_ref()?)));
    let has_experts = metadata[format!("{name}.expert_count")].as_u64() > Some(0);
    let own = all().filter(|(_, gguf)| gguf.architecture == name);
    own.min_by_key(|(family, _)| family.tensors.has_experts() != has_experts).ok_or_else(|| {
        let mut known = Vec::from_iter(all().map(|(_, gguf)| gguf.architecture));
        known.sort_unstable();
        known.dedup();
        general.refuse("general.architecture", &format!("mila reads {}", known.join(", ")))
    })
}

pub(super) fn recover(metadata: &Value, tensors: &StateDict) -> Result<Recovered> {
    let (family, gguf) = family_of(metadata)?;
    let prefix = format!("{}.", gguf.architecture);
    let own = metadata.as_object().into_iter().flatten();
    let own = own.filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.into(), value.clone())));
    let own = Settings::new(&Map::from_iter(own).into())?.within(gguf.architecture);
    refuse_what_mila_lacks(&own)?;
    own.size("context_length", LARGEST)?;
    let blocks = own.size("block_count", MOST_LAYERS)?;
    let usual_head = own.size("embedding_length", LARGEST)? / own.size("attention.head_count", MOST_HEADS)?;
    let head_size = own.optional_size("attention.key_length", WIDEST_HEAD)?.unwrap_or(usual_head);
    let rotated = own.optional_size("rope.dimension_count", WIDEST_HEAD)?.unwrap_or(head_size);

    // Where llama.cpp's defaults are not the family's, they are written out.
    let has = |end: &str| tensors.names().any(|name| name.ends_with(end));
    let mut config = json!({
        "model_type": family.model_type, "tie_word_embeddings": tensors.source(HEAD).is_none(),
        "attention_bias": has(".attn_output.bias"), "mlp_bias": has(".ffn_down.bias"),
        "num_key_value_heads": null, "pad_token_id": null, "sliding_window": null, "rope_theta": 1e4,
        "head_dim": head_size, rope::SHARE: rope::share(rotated as u64, head_size.max(1) as u64),
        "rope_scaling": rope_scaling(&own, tensors)?,
    });
    for (key, theirs) in gguf.integers.iter().chain(gguf.floats).copied().flatten() {
        if let Some(value) = own.get(key) {
            config[theirs] = value.clone();
        }
    }
    let embedding = tensors.source(EMBEDDING);
    config["vocab_size"] =
        embedding.with_context(|| format!("it has no `{EMBEDDING}`, so it holds no model"))?.shape()[0]
            .into();
    config["head_dim"] = head_size.into();
    (gguf.recover)(&own, &mut config)?;

    let read = |config: &Value| import(config).context("in its metadata, under transformers' names");
    let mut imported = read(&config)?;
    if let Some(divisors) = floats(tensors, ROPE_DIVISORS)? {
        ensure!(
            config["rope_scaling"].is_null(),
            "it scales RoPE twice, by `{ROPE_DIVISORS}` and by its metadata"
        );
        if let Some(scaling) = as_llama3(&divisors, &config["rope_theta"]) {
            config["rope_scaling"] = scaling;
            imported = read(&config)?;
        } else {
            let mut model = json!(imported.model);
            let scaling = json!({ "type": "per_pair", "factors": divisors, "magnitude": 1 });
            model["block"]["attention"]["rope"]["scaling"] = scaling;
            imported.model = json::parse(&model)?;
        }
    }
    Ok(Recovered { gguf, config, imported, blocks })
}

/// The values of a vector with one for each of RoPE's pairs, if the file has it.
fn floats(tensors: &StateDict, name: &str) -> Result<Option<Vec<f64>>> {
    let Some(source) = tensors.source(name) else { return Ok(None) };
    ensure!(
        source.shape().elements() <= WIDEST_HEAD,
        "`{name}` is {}, so the file is damaged",
        source.shape()
    );
    Ok(Some(source.read()?.to_vec::<f32>()?.into_iter().map(decimal).collect()))
}

/// transformers' `rope_scaling`, unless that is a tensor of divisors.
fn rope_scaling(own: &Settings, tensors: &StateDict) -> Result<Value> {
    const TYPE: &str = "rope.scaling.type";
    let mut long = Value::Null;
    for (name, key) in LONG_ROPE_DIVISORS {
        if let Some(factors) = floats(tensors, name)? {
            long["rope_type"] = "longrope".into();
            long[key] = factors.into();
        }
    }
    let factor = own.get("rope.scaling.factor").or(own.get("rope.scale_linear"));
    match own.get(TYPE).map_or(Ok("linear"), |_| own.text(TYPE))? {
        _ if !long.is_null() => Ok(long),
        "none" => Ok(Value::Null),
        "linear" => {
            let factor = factor.filter(|factor| !matches!(factor.as_f64(), Some(0.0 | 1.0)));
            Ok(factor.map(|factor| json!({ "rope_type": "linear", "factor": factor })).into())
        }
        _ => Err(own.refuse(TYPE, "mila has none and linear; take a file with the model's original context")),
    }
}

/// The `rope_scaling` of the published Llama 3 models, if that gives `divisors`. transformers has no other way to
/// state them.
fn as_llama3(divisors: &[f64], theta: &Value) -> Option<Value> {
    const ORIGINAL: usize = 8192;
    let factor = *divisors.last()?;
    let frequencies = |scaling: Value| {
        let rope: RopeConfig = json::parse(&json!({ "theta": theta, "scaling": scaling })).ok()?;
        rope.frequencies(2 * divisors.len()).ok()
    };
    let ours = json!({ "type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_context": ORIGINAL });
    let mut config = Value::Null;
    rope::export(&json!({ "scaling": ours }), &mut config);
    let pairs = frequencies(Value::Null)?.into_iter().zip(frequencies(ours)?).zip(divisors);
    let fits =
        pairs.into_iter().all(|((plain, scaled), divisor)| (plain / scaled / divisor - 1.0).abs() < 1e-5);
    fits.then(|| config["rope_scaling"].take())
}
