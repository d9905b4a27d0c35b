//! The ways in which `config.json` asks for sliding-window attention. A window that covers the whole context is none.

use anyhow::Result;
use serde_json::{Value, json};

use super::layers::{self, size};
use super::outline::Outline;
use super::settings::{LARGEST, Settings};

pub(crate) const SLIDING: &str = "sliding_attention";
pub(crate) const WIDEST: usize = u32::MAX as usize;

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
/// those that `otherwise` gives.
pub(crate) fn import_by_layer(
    settings: &Settings,
    model: &mut Value,
    otherwise: impl FnOnce(&Settings, &Value) -> Result<Vec<usize>>,
) -> Result<()> {
    let is_on = settings.flag("use_sliding_window")?;
    let window = if is_on { settings.optional_size("sliding_window", WIDEST)? } else { None };
    let listed = layers::of_type(settings, model, &[SLIDING])?;
    let Some(window) = window else {
        let reason = "that needs `use_sliding_window` and `sliding_window`";
        return settings.require("layer_types", listed.is_none_or(|sliding| sliding.is_empty()), reason);
    };
    let sliding = match listed {
        Some(sliding) => sliding,
        None => otherwise(settings, model)?,
    };
    add_override(model, &sliding, window);
    Ok(())
}

/// Qwen's layers with a window: those from `max_window_layers` on.
pub(crate) fn late_layers(settings: &Settings, model: &Value) -> Result<Vec<usize>> {
    Ok((settings.whole("max_window_layers", 0, LARGEST)? as usize..size(model, "layers")).collect())
}

/// Returns the first layer with a window.
pub(crate) fn export_by_layer(outline: &Outline, config: &mut Value) -> Option<usize> {
    let are_sliding = || outline.each("block.attention.window").map(|window| !window.is_null());
    let first = are_sliding().position(|is_sliding| is_sliding);
    config["use_sliding_window"] = first.is_some().into();
    if first.is_some() {
        config["sliding_window"] = outline.first_or("block.attention.window", Value::Null);
        config["layer_types"] = layers::types(are_sliding(), SLIDING);
    }
    first
}

/// Like [`export_by_layer`], with the key that [`late_layers`] reads.
pub(crate) fn export_late_layers(outline: &Outline, config: &mut Value) {
    if let Some(first) = export_by_layer(outline, config) {
        config["max_window_layers"] = first.into();
    }
}

/// `sliding_window`, in a family that does not choose by layer. So `layer_types` may only confirm that there is none.
fn window_of_all_layers(settings: &Settings, model: &Value) -> Result<Option<usize>> {
    let window = settings.optional_size("sliding_window", WIDEST)?;
    if let Some(sliding) = layers::of_type(settings, model, &[SLIDING])? {
        let reason = "this family has one kind of attention in all layers; remove the key";
        settings.require("layer_types", sliding.is_empty() && window.is_none(), reason)?;
    }
    Ok(window)
}

/// Gives `window` to `layers` of our `model` section.
pub(crate) fn add_override(model: &mut Value, layers: &[usize], window: usize) {
    if window < size(model, "context") {
        layers::add_override(model, layers, json!({ "attention": { "window": window } }));
    }
}
