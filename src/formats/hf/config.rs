//! From transformers' `config.json` to our `model` section: the steps that all families have in common.

use std::path::Path;

use anyhow::{Context, Result};
use mila_core::DType;
use mila_nn::{ModelConfig, json};
use serde_json::{Value, json};

use crate::formats::families;
use crate::formats::families::shared::family::Family;
use crate::formats::families::shared::settings::Settings;
use crate::io::files;

pub(super) const DTYPES: [(&str, DType); 4] =
    [("float32", DType::F32), ("bfloat16", DType::BF16), ("float16", DType::F16), ("float64", DType::F64)];

/// A `config.json` in our terms.
pub(crate) struct Imported {
    pub family: &'static Family,
    pub model: ModelConfig,
    /// The dtype that the config states. Where the weights are at hand, their own dtype counts instead.
    pub dtype: DType,
    /// How training in mila differs from training in transformers.
    pub training_notes: Vec<String>,
    /// What mila leaves out of the model.
    pub notes: Vec<String>,
}

/// The key under which [`unwrapped`] keeps the `model_type` of what was around a text model.
pub(crate) const WRAPPER: &str = "wrapper_type";

/// The config of the text model, if `config` has one beside a vision tower, and otherwise `config` itself.
pub(crate) fn unwrapped(config: &Value) -> Value {
    if !(config["text_config"].is_object() && config["vision_config"].is_object()) {
        return config.clone();
    }
    let mut text = config["text_config"].clone();
    let shared = [
        "tie_word_embeddings",
        "bos_token_id",
        "eos_token_id",
        "dtype",
        "torch_dtype",
        "quantization_config",
        "quantization",
    ];
    for key in shared.into_iter().filter(|key| !config[key].is_null()) {
        text[key] = config[key].clone();
    }
    text[WRAPPER] = config["model_type"].clone();
    text
}

/// Whether a JSON file is transformers' config rather than ours. One that can't be read is neither.
pub(crate) fn is_config(path: &Path) -> bool {
    let keys = ["model_type", "architectures", "transformers_version"];
    files::read_json::<Value>(path).is_ok_and(|config| keys.iter().any(|key| config.get(key).is_some()))
}

pub(crate) fn read_config(path: &Path) -> Result<Imported> {
    let text = files::read_text(path)?;
    json::from_text(&text).and_then(|value| import(&value)).with_context(|| path.display().to_string())
}

/// A setting that changes the arithmetic is either honoured or refused by name.
pub(crate) fn import(config: &Value) -> Result<Imported> {
    let config = &unwrapped(config);
    let mut settings = Settings::new(config)?;
    let family = families::named(settings.text("model_type")?)?;
    for (alias, key) in family.aliases {
        settings.resolve_alias(alias, key)?;
    }
    settings.fill_in(&(family.defaults)());
    refuse_what_mila_lacks(&settings)?;

    let mut model = (family.import)(&settings)?;
    model["head"]["tied"] = settings.flag("tie_word_embeddings")?.into();
    let stated = ["dtype", "torch_dtype"].into_iter().find_map(|key| settings.get(key));
    let dtype = DTYPES.iter().find(|pair| stated.is_some_and(|name| name == pair.0));
    let model: ModelConfig = json::parse(&model)?;
    let mut notes = Vec::new();
    if let Some(wrapper) = config[WRAPPER].as_str() {
        notes.push(format!(
            "this is the {} text model of a {wrapper} checkpoint, without its vision tower",
            family.model_type
        ));
    }
    if let Some(stated) =
        config["max_position_embeddings"].as_u64().filter(|&stated| stated > model.context as u64)
    {
        notes.push(format!(
            "the context is {} tokens, not {stated}: past that LongRoPE changes to other frequencies, which mila lacks",
            model.context
        ));
    }
    let training_notes = training_notes(family, &settings)?;
    Ok(Imported { family, model, dtype: dtype.map_or(DType::F32, |pair| pair.1), training_notes, notes })
}

fn refuse_what_mila_lacks(settings: &Settings) -> Result<()> {
    let quantized = "mila reads f32, f16 and bf16 weights, so use the model that this one was quantized from";
    for (key, harmless, reason) in [
        ("quantization_config", json!({}), quantized),
        ("quantization", json!({}), quantized),
        ("add_cross_attention", json!(false), "mila has no cross-attention"),
        ("is_causal", json!(true), "mila's attention is always causal"),
        ("per_layer_config", json!({}), "mila reads no settings for single layers"),
        ("attention_chunk_size", Value::Null, "mila has no chunked attention"),
        ("rope_interleaved", json!(false), "mila pairs element i of a head with i + size / 2"),
    ] {
        settings.require(key, settings.get(key).is_none_or(|value| *value == harmless), reason)?;
    }
    Ok(())
}

fn training_notes(family: &Family, settings: &Settings) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    for (key, lacking) in family.ignored_in_training {
        let rate = settings.rate(key)?;
        if rate > 0.0 {
            notes.push(format!("the model sets `{key}` to {rate}, but mila trains without {lacking}"));
        }
    }
    if family.tensors.has_experts() && settings.flag("output_router_logits")? {
        let rule = "mila averages it over layers and sequences, where transformers pools their tokens";
        notes.push(format!("`output_router_logits` turns the balance loss on; {rule}"));
    }
    Ok(notes)
}
