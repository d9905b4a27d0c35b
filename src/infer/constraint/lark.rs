//! Schemas, patterns and texts as expressions in llguidance's Lark syntax.

use anyhow::{Result, bail, ensure};
use llguidance::regex_to_lark;
use regex::Regex;
use serde_json::{Value, json};

use super::{limits, schema};

/// What a schema describes, which decides how its JSON is spaced and how strictly it is read.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "serve"), expect(dead_code, reason = "only the server calls tools"))]
pub(crate) enum Purpose {
    /// Between two parts stands nothing, one space, or a new line with an indent. That is bounded, as a model could
    /// otherwise write whitespace without end.
    Answer,
    /// These are spaced as by Python's `json.dumps`, which is how chat templates show them. If they are `lenient`, a
    /// keyword that can't be enforced is left out, and not refused.
    Arguments { lenient: bool },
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
pub(crate) fn json(schema: &Value, purpose: Purpose) -> Result<String> {
    limits::check_schema(schema)?;
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => bail!("a JSON Schema must be an object, such as {{\"type\": \"string\"}}"),
    };
    if purpose == Purpose::Answer {
        schema::settle_root(&mut schema)?;
    }
    schema::prepare(&mut schema)?;
    // This also replaces any such key of the user's, which could turn enforcement off.
    schema["x-guidance"] = match purpose {
        Purpose::Answer => json!({"whitespace_pattern": r" |\n[ \t]{0,24}"}),
        Purpose::Arguments { lenient } => {
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "lenient": lenient})
        }
    };
    Ok(format!("%json {schema}"))
}

/// llguidance's message in the user's terms: without the grammar, which they never wrote, or its own options.
pub(super) fn explain(error: &anyhow::Error) -> String {
    let rewritings = [
        (r"(?s)\n( *\d+ \||<non-verbose/>|<backtrace>).*", ""),
        (r"(?s):? \((And|Or|Concat|Regex|SearchRegex) .*", ""),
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
