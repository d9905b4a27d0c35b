//! RoPE's base frequency and its scaling, in `config.json`.

use anyhow::Result;
use serde_json::{Value, json};

use super::outline::Outline;
use super::settings::{LARGEST, Settings};

/// Our `rope` section. transformers 4 writes `rope_theta` and `rope_scaling`; 5 has both within `rope_parameters`.
pub(crate) fn import(settings: &Settings) -> Result<Value> {
    let section = settings.section("rope_scaling")?.or(settings.section("rope_parameters")?);
    let inner = section.as_ref().unwrap_or(settings);
    for place in [settings, inner] {
        let whole = place.get("partial_rotary_factor").is_none_or(|share| share.as_f64() == Some(1.0));
        place.require("partial_rotary_factor", whole, "mila turns the whole of each head")?;
    }
    let theta = if inner.get("rope_theta").is_some() { inner } else { settings }.positive("rope_theta")?;
    let Some(section) = section else { return Ok(json!({ "theta": theta })) };
    for (key, value) in section.values() {
        section.require(key, !value.is_object(), "mila has one RoPE for all layers")?;
    }
    let key = ["rope_type", "type"].into_iter().find(|key| section.get(key).is_some());
    let Some(key) = key else { return Ok(json!({ "theta": theta, "scaling": null })) };
    let scaling = match section.text(key)? {
        "default" => Value::Null,
        "linear" => json!({ "type": "linear", "factor": section.positive("factor")? }),
        "llama3" => {
            const ORIGINAL: &str = "original_max_position_embeddings";
            let original =
                settings.optional_size(ORIGINAL, LARGEST)?.or(section.optional_size(ORIGINAL, LARGEST)?);
            let low = section.positive("low_freq_factor")?;
            let high = section.positive("high_freq_factor")?;
            section.require("high_freq_factor", high >= low, "it must not be below `low_freq_factor`")?;
            json!({
                "type": "llama3", "factor": section.positive("factor")?,
                "low_freq_factor": low, "high_freq_factor": high,
                "original_context": original.unwrap_or(settings.size("max_position_embeddings", LARGEST)?),
            })
        }
        _ => return Err(section.refuse(key, "mila has default, linear and llama3")),
    };
    Ok(json!({ "theta": theta, "scaling": scaling }))
}

/// Writes transformers 4's spelling, which 5 reads too. Version 4 would ignore `rope_parameters`.
pub(crate) fn export(outline: &Outline, config: &mut Value) {
    let rope = outline.first_or("block.attention.rope", json!({ "theta": 1e4 }));
    config["rope_theta"] = rope["theta"].clone();
    config["rope_scaling"] = Value::Null;
    for (key, value) in rope["scaling"].as_object().into_iter().flatten() {
        let key = match key.as_str() {
            "type" => "rope_type",
            "original_context" => "original_max_position_embeddings",
            same => same,
        };
        config["rope_scaling"][key] = value.clone();
    }
}
