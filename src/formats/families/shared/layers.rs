//! Settings that differ from layer to layer.

use anyhow::Result;
use serde_json::{Value, json};

use super::outline::Outline;
use super::settings::Settings;

pub(crate) const FULL_ATTENTION: &str = "full_attention";

/// A size that the family has already written to our `model` section.
pub(crate) fn size(model: &Value, key: &str) -> usize {
    model[key].as_u64().unwrap_or(0) as usize
}

/// The layers that `layer_types` gives one of the names `other` instead of full attention, if the config has that key.
pub(crate) fn of_type(settings: &Settings, model: &Value, other: &[&str]) -> Result<Option<Vec<usize>>> {
    let Some(types) = settings.get("layer_types") else { return Ok(None) };
    let layers = size(model, "layers");
    let is_other = |kind: &Value| other.iter().any(|name| kind == name);
    let is_known = |kind: &Value| kind == FULL_ATTENTION || is_other(kind);
    let is_valid = types.as_array().is_some_and(|types| types.len() == layers && types.iter().all(is_known));
    let reason = format!("mila reads {FULL_ATTENTION} or {} for each of the {layers} layers", other[0]);
    settings.require("layer_types", is_valid, &reason)?;
    Ok(Some((0..layers).filter(|&layer| is_other(&types[layer])).collect()))
}

/// All layers but the last of every `period`.
pub(crate) fn all_but_every(period: usize, model: &Value) -> Vec<usize> {
    (0..size(model, "layers")).filter(|layer| !(layer + 1).is_multiple_of(period)).collect()
}

/// `layer_types`, with `name` for each layer that `is_other`.
pub(crate) fn types(is_other: impl Iterator<Item = bool>, name: &str) -> Value {
    is_other.map(|is_other| if is_other { name } else { FULL_ATTENTION }).collect()
}

/// `layer_types`, with `name` for each layer that has a mixer of our type `kind` in attention's place.
pub(crate) fn types_with_mixer(outline: &Outline, kind: &str, name: &str) -> Value {
    types(outline.each("block.attention.type").map(|own| own == kind), name)
}

/// For each layer of an exported config, whether it has anything but full attention.
pub(crate) fn are_other(config: &Value) -> impl Iterator<Item = bool> {
    config["layer_types"].as_array().into_iter().flatten().map(|kind| kind != FULL_ATTENTION)
}

/// Lays `change`, which has keys of a block, over `layers` of our `model` section.
pub(crate) fn add_override(model: &mut Value, layers: &[usize], mut change: Value) {
    if layers.is_empty() {
        return;
    }
    change["layers"] = json!(layers);
    let mut overrides = model["overrides"].as_array().cloned().unwrap_or_default();
    overrides.push(change);
    model["overrides"] = overrides.into();
}
