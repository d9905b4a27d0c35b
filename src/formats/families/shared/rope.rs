//! RoPE's base frequency, its scaling and its share of a head, in `config.json`.

use anyhow::Result;
use serde_json::{Value, json};

use super::outline::Outline;
use super::settings::{LARGEST, Settings};

pub(crate) const SHARE: &str = "partial_rotary_factor";
pub(crate) const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// transformers 4 writes `rope_theta` and `rope_scaling`; 5 has both within `rope_parameters`.
pub(crate) fn section(settings: &Settings) -> Result<Option<Settings>> {
    Ok(settings.section("rope_scaling")?.or(settings.section("rope_parameters")?))
}

/// The settings that give `key`: the section's win.
pub(crate) fn holder<'a>(settings: &'a Settings, section: Option<&'a Settings>, key: &str) -> &'a Settings {
    section.filter(|section| section.get(key).is_some()).unwrap_or(settings)
}

/// The key by which `section` names its scaling.
pub(crate) fn type_key(section: &Settings) -> Option<&'static str> {
    ["rope_type", "type"].into_iter().find(|key| section.get(key).is_some())
}

/// Our `rope` section, for a family that turns the whole of each head.
pub(crate) fn import(settings: &Settings, _head_size: usize) -> Result<Value> {
    import_whole(settings, section(settings)?.as_ref(), "rope_theta")
}

/// Our `rope` section from one `section`. Without a `rope_theta` of its own, that is `theta_key` of `settings`.
pub(crate) fn import_whole(
    settings: &Settings,
    section: Option<&Settings>,
    theta_key: &str,
) -> Result<Value> {
    for place in [settings].into_iter().chain(section) {
        let is_whole = place.get(SHARE).is_none_or(|share| share.as_f64() == Some(1.0));
        place.require(SHARE, is_whole, "this family turns the whole of each head")?;
    }
    Ok(json!({ "theta": theta(settings, section, theta_key)?, "scaling": scaling(settings, section)? }))
}

/// Our `rope` section, for a family that turns a share of each head.
pub(crate) fn import_partial(settings: &Settings, head_size: usize) -> Result<Value> {
    let section = section(settings)?;
    let section = section.as_ref();
    Ok(json!({
        "theta": theta(settings, section, "rope_theta")?,
        "size": size(settings, section, head_size)?,
        "scaling": scaling(settings, section)?,
    }))
}

pub(crate) fn theta(settings: &Settings, section: Option<&Settings>, key: &str) -> Result<f64> {
    match section.filter(|section| section.get("rope_theta").is_some()) {
        Some(section) => section.positive("rope_theta"),
        None => settings.positive(key),
    }
}

/// The values of a head that are turned, unless that is all.
pub(crate) fn size(
    settings: &Settings,
    section: Option<&Settings>,
    head_size: usize,
) -> Result<Option<usize>> {
    let place = holder(settings, section, SHARE);
    let share = if place.get(SHARE).is_some() { place.positive(SHARE)? } else { 1.0 };
    let size = (head_size as f64 * share) as usize;
    let reason = format!("that is {size} of a head's {head_size} values, and RoPE turns pairs within a head");
    place.require(SHARE, size.is_multiple_of(2) && (2..=head_size).contains(&size), &reason)?;
    Ok((size < head_size).then_some(size))
}

fn scaling(settings: &Settings, section: Option<&Settings>) -> Result<Value> {
    let Some(section) = section else { return Ok(Value::Null) };
    for (key, value) in section.values() {
        section.require(key, !value.is_object(), "this family has one RoPE for all layers")?;
    }
    let Some(key) = type_key(section) else { return Ok(Value::Null) };
    Ok(match section.text(key)? {
        "default" => Value::Null,
        "linear" => json!({ "type": "linear", "factor": section.positive("factor")? }),
        "llama3" => {
            let original = (settings.optional_size(ORIGINAL_CONTEXT, LARGEST)?)
                .or(section.optional_size(ORIGINAL_CONTEXT, LARGEST)?);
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
    })
}

/// The RoPE of the model's first layer that has one.
pub(crate) fn first(outline: &Outline) -> Value {
    outline.first_or("block.attention.rope", json!({ "theta": 1e4 }))
}

/// Writes transformers 4's spelling, which 5 reads too. Version 4 would ignore `rope_parameters`.
pub(crate) fn export(rope: &Value, config: &mut Value) {
    config["rope_theta"] = rope["theta"].clone();
    config["rope_scaling"] = Value::Null;
    for (key, value) in rope["scaling"].as_object().into_iter().flatten() {
        let key = match key.as_str() {
            "type" if value == "per_pair" => return,
            "type" => "rope_type",
            "original_context" => ORIGINAL_CONTEXT,
            same => same,
        };
        config["rope_scaling"][key] = value.clone();
    }
}

/// The share of a head that is `size` values. transformers rounds their product down.
pub(crate) fn share(size: u64, head_size: u64) -> f64 {
    let [size, head_size] = [size as f64, head_size as f64];
    if size / head_size * head_size < size { (size + 0.5) / head_size } else { size / head_size }
}

/// The share of each head that the model's first RoPE turns.
pub(crate) fn export_share(outline: &Outline) -> f64 {
    let head_size = outline.first("block.attention.head_size").and_then(Value::as_u64).unwrap_or(2);
    share(first(outline)["size"].as_u64().unwrap_or(head_size), head_size)
}
