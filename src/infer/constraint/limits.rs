//! The limits of a constraint. They are checked before it is compiled, and bound the time and memory that it can take.

use anyhow::{Result, ensure};
use regex_syntax::hir::{Hir, HirKind};
use serde_json::{Map, Value};

/// The most bytes in a grammar: a schema as compact JSON, a pattern, or all choices or tools together.
const MOST_BYTES: usize = 256 << 10;
/// The most JSON objects in a schema, how deep it may nest, and the most `properties` of one object.
const MOST_OBJECTS: usize = 5000;
const MOST_DEPTH: usize = 64;
const MOST_PROPERTIES: usize = 500;
/// The longest text that a choice, a `const` or a pattern may dictate. All that is left of it is looked at in each step.
const MOST_DICTATED: usize = 4096;

pub(crate) fn check_size(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MOST_BYTES,
        "it has more than the {MOST_BYTES} bytes that a constraint may have; make it smaller"
    );
    Ok(())
}

pub(super) fn check_dictated(what: &str, length: usize) -> Result<()> {
    ensure!(length <= MOST_DICTATED, "{what} asks for more than {MOST_DICTATED} bytes in a row; shorten it");
    Ok(())
}

/// The length of the longest text that any one path through a regular expression must have.
fn dictated(pattern: &Hir) -> usize {
    match pattern.kind() {
        HirKind::Empty | HirKind::Look(_) => 0,
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Class(_) => 1,
        HirKind::Repetition(repeated) => dictated(&repeated.sub).saturating_mul(repeated.min.max(1) as usize),
        HirKind::Capture(group) => dictated(&group.sub),
        HirKind::Concat(parts) => parts.iter().map(dictated).fold(0, usize::saturating_add),
        HirKind::Alternation(parts) => parts.iter().map(dictated).max().unwrap_or(0),
    }
}

/// Also refuses what is no regular expression.
pub(super) fn check_pattern(pattern: &str) -> Result<()> {
    check_size(pattern.len())?;
    let parsed = regex_syntax::parse(pattern).map_err(|error| {
        let why = match &error {
            regex_syntax::Error::Parse(error) => error.kind().to_string(),
            regex_syntax::Error::Translate(error) => error.kind().to_string(),
            other => other.to_string(),
        };
        anyhow::anyhow!("the pattern `{pattern:.100}` can't be read: {why}")
    })?;
    check_dictated("a pattern", dictated(&parsed))
}

/// Checks the size and the depth of a schema, and so must come before anything else walks it.
pub(crate) fn check_schema(schema: &Value) -> Result<()> {
    let mut objects = 0;
    let mut open = vec![(schema, 0)];
    while let Some((value, depth)) = open.pop() {
        ensure!(depth <= MOST_DEPTH, "it nests more than {MOST_DEPTH} levels deep; flatten it with `$ref`");
        match value {
            Value::Array(items) => open.extend(items.iter().map(|item| (item, depth + 1))),
            Value::Object(entries) => {
                objects += 1;
                ensure!(objects <= MOST_OBJECTS, "it has more than {MOST_OBJECTS} objects; make it smaller");
                open.extend(entries.values().map(|item| (item, depth + 1)));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Checks the keywords of one schema, without those within it.
pub(super) fn check_keywords(keywords: &Map<String, Value>) -> Result<()> {
    for key in ["properties", "required"] {
        let listed = keywords.get(key);
        let count = listed.and_then(|all| all.as_object().map(Map::len).or(all.as_array().map(Vec::len)));
        ensure!(
            count.unwrap_or(0) <= MOST_PROPERTIES,
            "its `{key}` has more than {MOST_PROPERTIES} names; split it"
        );
    }
    let listed = keywords.get("enum").and_then(Value::as_array).into_iter().flatten();
    for value in listed.chain(keywords.get("const")) {
        check_dictated("a value of `const` or `enum`", value.to_string().len())?;
    }
    let of_names =
        keywords.get("patternProperties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    let of_text = keywords.get("pattern").and_then(Value::as_str);
    of_names.map(String::as_str).chain(of_text).try_for_each(check_pattern)
}
