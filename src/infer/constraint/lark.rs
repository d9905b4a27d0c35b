//! Schemas, patterns and texts as expressions in llguidance's Lark syntax.

use anyhow::{Result, bail, ensure};
use llguidance::regex_to_lark;
use regex::Regex;
use serde_json::{Value, json};

use super::limits;

/// The whitespace between the parts of a JSON text.
#[derive(Clone, Copy)]
pub(crate) enum Spacing {
    /// None, one space, or a new line with an indent. It is bounded, as a model could otherwise write it without end.
    Free,
    /// That of Python's `json.dumps`, which is how chat templates show tool calls.
    #[cfg_attr(not(feature = "serve"), expect(dead_code, reason = "only the server calls tools"))]
    Python,
}

/// Any text, even none.
#[cfg(feature = "serve")]
pub(crate) const ANY_TEXT: &str = "/(?s:.*)/";

/// Exactly `text`.
#[cfg(feature = "serve")]
pub(crate) fn literal(text: &str) -> String {
    // The syntax is that of JSON's strings, except that it lacks a bare DEL.
    json!(text).to_string().replace('\x7f', "\\u007f")
}

/// One of `choices`.
pub(crate) fn choices(choices: &[impl AsRef<str>]) -> Result<String> {
    ensure!(!choices.is_empty(), "the list of choices is empty; give at least one");
    for choice in choices.iter().map(AsRef::as_ref) {
        ensure!(!choice.is_empty(), "a choice is empty; leave it out");
        limits::check_dictated("a choice", choice.len())?;
    }
    let escaped = Vec::from_iter(choices.iter().map(|choice| regex::escape(choice.as_ref())));
    Ok(format!("/{}/", regex_to_lark(&escaped.join("|"), "")))
}

/// What the regular expression matches whole.
pub(crate) fn pattern(pattern: &str) -> Result<String> {
    ensure!(!pattern.is_empty(), "the pattern is empty; give a regular expression");
    limits::check_pattern(pattern)?;
    // A model that may write any script's digits will, at a high temperature.
    Ok(format!("/{}/", regex_to_lark(pattern, "d")))
}

/// JSON that is valid under `schema`.
pub(crate) fn json(schema: &Value, spacing: Spacing) -> Result<String> {
    limits::check_schema(schema)?;
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => bail!("a JSON Schema must be an object, such as {{\"type\": \"string\"}}"),
    };
    prepare(&mut schema)?;
    // This also replaces any such key of the user's, which could turn enforcement off.
    schema["x-guidance"] = match spacing {
        Spacing::Free => json!({"whitespace_pattern": r" |\n[ \t]{0,24}"}),
        Spacing::Python => {
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "})
        }
    };
    Ok(format!("%json {schema}"))
}

/// Checks `schema` and each within it. Schema generators write some keywords that llguidance refuses although they ask
/// for nothing, or only for the range of a number type. Those are dropped or narrowed, so what fits still fits the original.
fn prepare(schema: &mut Value) -> Result<()> {
    const LARGEST_EXACT: f64 = ((1u64 << 53) - 1) as f64;
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(prepare),
        Value::Object(keywords) => keywords,
        _ => return Ok(()),
    };
    limits::check_keywords(keywords)?;
    keywords.retain(|key, value| match &**key {
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        _ => true,
    });
    for (key, value) in keywords {
        let bound = value.as_f64().unwrap_or(0.0);
        match &**key {
            "minimum" | "exclusiveMinimum" if bound < -LARGEST_EXACT => *value = json!(-LARGEST_EXACT),
            "maximum" | "exclusiveMaximum" if bound > LARGEST_EXACT => *value = json!(LARGEST_EXACT),
            "const" | "enum" | "default" | "examples" => {}
            "properties" | "patternProperties" | "$defs" | "definitions" => {
                value
                    .as_object_mut()
                    .into_iter()
                    .flat_map(|named| named.values_mut())
                    .try_for_each(prepare)?;
            }
            _ => prepare(value)?,
        }
    }
    Ok(())
}

/// llguidance's message in the user's terms: without the grammar, which they never wrote, or its own options.
pub(super) fn explain(error: &anyhow::Error) -> String {
    let rewritings = [
        (r"(?s)\n( *\d+ \||<non-verbose/>|<backtrace>).*", ""),
        (r"at \d+\(\d+\): |failed to compile JSON schema: |: NoExtensionBias", ""),
        (
            r"Unimplemented keys: \[(.*)\]",
            "mila lacks the keyword $1; leave it out, and check it on the answer",
        ),
        (r"Unknown format: (.*)", "mila lacks the `format` $1; leave it out, or give a `pattern`"),
        (
            r"oneOf constraints are not supported.*",
            "a value may fit several parts of its `oneOf`; use `anyOf`",
        ),
        (r"is not present in a registry.*", "is not within the schema; put it under `$$defs`"),
    ];
    rewritings.iter().fold(format!("{error:#}"), |message, (pattern, new)| match Regex::new(pattern) {
        Ok(pattern) => pattern.replace_all(&message, *new).into_owned(),
        Err(_) => message,
    })
}
