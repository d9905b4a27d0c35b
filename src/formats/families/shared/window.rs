//! The ways in which `config.json` asks for sliding-window attention. A window that covers the whole context is none.

use anyhow::Result;
use serde_json::{Value, json};

use super::outline::Outline;
use super::settings::{LARGEST, Settings};

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
const KNOWN_TYPES: &str = "mila reads full_attention, and in Qwen sliding_attention, for each layer";
const WIDEST: usize = u32::MAX as usize;

/// For a family with no window, refuses a config that asks for one.
pub(crate) fn expect_none(settings: &Settings, model: &Value) -> Result<()> {
    let window = window_of_all_layers(settings, model)?;
    let reason = "transformers applies that to this family's cache but not to its mask; remove the key";
    settings.require("sliding_window", window.is_none_or(|window| window >= size(model, "context")), reason)
}

/// For a family in which `sliding_window` applies to every layer.
pub(crate) fn import_for_all_layers(settings: &Settings, model: &mut Value) -> Result<()> {
    if let Some(window) = window_of_all_layers(settings, model)? {
        let layers: Vec<_> = (0..size(model, "layers")).collect();
        add_override(model, &layers, window);
    }
    Ok(())
}

pub(crate) fn export_for_all_layers(outline: &Outline, config: &mut Value) {
    config["sliding_window"] = outline.first_or("block.attention.window", Value::Null);
}

/// For a family in which `use_sliding_window` turns the window on: in the layers that `layer_types` lists, or else in
/// those from `max_window_layers` on.
pub(crate) fn import_by_layer(settings: &Settings, model: &mut Value) -> Result<()> {
    let layers = size(model, "layers");
    let is_on = settings.flag("use_sliding_window")?;
    let window = if is_on { settings.optional_size("sliding_window", WIDEST)? } else { None };
    let listed = listed_layers(settings, layers)?;
    let Some(window) = window else {
        let reason = "that needs `use_sliding_window` and `sliding_window`";
        return settings.require("layer_types", listed.is_none_or(|sliding| sliding.is_empty()), reason);
    };
    let sliding = match listed {
        Some(sliding) => sliding,
        None => (settings.whole("max_window_layers", 0, LARGEST)? as usize..layers).collect(),
    };
    add_override(model, &sliding, window);
    Ok(())
}

pub(crate) fn export_by_layer(outline: &Outline, config: &mut Value) {
    let layer_type = |window: &Value| if window.is_null() { FULL } else { SLIDING };
    let types: Vec<_> = outline.each("block.attention.window").map(layer_type).collect();
    let first = types.iter().position(|&kind| kind == SLIDING);
    config["use_sliding_window"] = first.is_some().into();
    if let Some(first) = first {
        config["sliding_window"] = outline.first_or("block.attention.window", Value::Null);
        config["layer_types"] = types.into();
        config["max_window_layers"] = first.into();
    }
}

/// `sliding_window`, in a family that does not choose by layer. So `layer_types` may only confirm that there is none.
fn window_of_all_layers(settings: &Settings, model: &Value) -> Result<Option<usize>> {
    let window = settings.optional_size("sliding_window", WIDEST)?;
    if let Some(sliding) = listed_layers(settings, size(model, "layers"))? {
        settings.require("layer_types", sliding.is_empty() && window.is_none(), KNOWN_TYPES)?;
    }
    Ok(window)
}

/// The layers that `layer_types` gives a window, if the config has that key.
fn listed_layers(settings: &Settings, layers: usize) -> Result<Option<Vec<usize>>> {
    let Some(types) = settings.get("layer_types") else { return Ok(None) };
    let is_known = |kind: &Value| kind == FULL || kind == SLIDING;
    let is_valid = types.as_array().is_some_and(|types| types.len() == layers && types.iter().all(is_known));
    settings.require("layer_types", is_valid, KNOWN_TYPES)?;
    Ok(Some((0..layers).filter(|&layer| types[layer] == SLIDING).collect()))
}

/// Gives `window` to `layers` of our `model` section.
fn add_override(model: &mut Value, layers: &[usize], window: usize) {
    if layers.is_empty() || window >= size(model, "context") {
        return;
    }
    let mut overrides = model["overrides"].as_array().cloned().unwrap_or_default();
    overrides.push(json!({ "layers": layers, "attention": { "window": window } }));
    model["overrides"] = overrides.into();
}

/// A size that the family has already written to our `model` section.
fn size(model: &Value, key: &str) -> usize {
    model[key].as_u64().unwrap_or(0) as usize
}
