//! Pointing from an unknown key to the section that has it.

use anyhow::{Error, anyhow};
use mila_nn::json::Fault;
use serde_json::{Value, json};

use super::Config;

/// Turns on the sections that are off by default.
const WITH_EVERY_SECTION: &str = r#"{"model": {"lora": true, "block": {"attention": {"rope": true}}}}"#;

/// The dotted key of every value within `value`.
fn keys(value: &Value) -> Vec<String> {
    let entries = value.as_object().into_iter().flatten();
    let within = |(name, value): (&String, &Value)| {
        Vec::from_iter(
            [name.clone()].into_iter().chain(keys(value).iter().map(|key| format!("{name}.{key}"))),
        )
    };
    entries.flat_map(within).collect()
}

fn name(key: &str) -> &str {
    key.rsplit('.').next().unwrap_or(key)
}

/// The key of the same name that is nearest to `unknown`, among the defaults and then those that were `given`.
fn elsewhere(unknown: &str, given: &Value) -> Option<String> {
    let defaults = keys(&json!(Config::from_json(WITH_EVERY_SECTION).ok()?));
    // The key is in the right section, but that section has a type which lacks it.
    if defaults.iter().any(|key| key == unknown) {
        return None;
    }
    let wanted = if name(unknown) == "learning_rate" { "lr" } else { name(unknown) };
    let candidates =
        defaults.into_iter().chain(keys(given).into_iter().filter(|key| !key.starts_with(unknown)));
    candidates.filter(|key| name(key) == wanted).min_by_key(|key| {
        let shared = key.split('.').zip(unknown.split('.')).take_while(|(ours, theirs)| ours == theirs);
        (std::cmp::Reverse(shared.count()), key.matches('.').count())
    })
}

/// The error for a `fault` in the config `given`.
pub(super) fn explain(fault: Fault, given: &Value) -> Error {
    match fault.unknown_key().and_then(|key| Some((key, elsewhere(key, given)?))) {
        Some((key, meant)) => anyhow!("`{key}`: unknown key `{}`; did you mean `{meant}`?", name(key)),
        None => fault.into(),
    }
}
