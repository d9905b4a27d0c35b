//! Making a JSON Schema one that llguidance enforces exactly. Each change only narrows it, so what fits the result fits the
//! original.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::limits;

/// llguidance holds numbers as f64, which has every whole number up to this.
const LARGEST_EXACT: f64 = ((1u64 << 53) - 1) as f64;

/// The start of a date that exists. llguidance's own has a year 0, and 29 days in every February.
const REAL_DATE: &str = "^((\\d\\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29\
                         |([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])-(0[13-9]|1[0-2]|02-([01]|2[0-8])))";

/// Whether `key` only describes a value, and says nothing of which values fit.
pub(crate) fn is_annotation(key: &str) -> bool {
    let known =
        ["title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"];
    known.contains(&key)
        || key.starts_with("x-")
        || ["$comment", "$schema", "$id", "$defs", "definitions"].contains(&key)
}

/// Mends or refuses the slips that leave a whole answer's schema asking for less than its writer meant.
pub(super) fn settle_root(schema: &mut Value) -> Result<()> {
    const USUAL: [&str; 9] = ["type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "items", "not"];
    let Some(keywords) = schema.as_object_mut().filter(|own| !USUAL.iter().any(|&key| own.contains_key(key)))
    else {
        return Ok(());
    };
    if keywords.contains_key("properties") {
        keywords.insert("type".into(), "object".into());
    } else if let Some(key) = keywords.keys().find(|key| !is_annotation(key)) {
        bail!(
            "it has `{key:.40}` but no `type`, so nearly anything would fit it; a schema looks like {}",
            json!({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]})
        );
    }
    Ok(())
}

/// Checks and narrows `schema`, and each within it.
pub(super) fn prepare(schema: &mut Value) -> Result<()> {
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(prepare),
        Value::Object(keywords) => keywords,
        _ => return Ok(()),
    };
    limits::check_keywords(keywords)?;
    for (key, value) in keywords.iter_mut() {
        match &**key {
            "const" | "enum" => expect_exact(key, value)?,
            "minimum" | "exclusiveMinimum" => narrow_bound(key, value, -1.0)?,
            "maximum" | "exclusiveMaximum" => narrow_bound(key, value, 1.0)?,
            "properties" | "patternProperties" | "$defs" | "definitions" => {
                value.as_object_mut().into_iter().flat_map(Map::values_mut).try_for_each(prepare)?;
            }
            key if is_annotation(key) => {}
            _ => prepare(value)?,
        }
    }
    // Schema generators write these, which ask for nothing, and llguidance refuses them.
    keywords.retain(|key, value| match &**key {
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        _ => true,
    });
    narrow_format(keywords);
    // Nothing keeps a model from writing one name twice.
    let required = keywords.get("required").and_then(Value::as_array).map_or(0, Vec::len);
    ensure!(
        keywords
            .get("minProperties")
            .and_then(Value::as_f64)
            .is_none_or(|least| least <= (required + 1) as f64),
        "`minProperties` can be enforced only up to one more than the `required` names; list more there, or use an array"
    );
    Ok(())
}

/// Refuses a number within `value` that would be written as another.
fn expect_exact(key: &str, value: &Value) -> Result<()> {
    match value {
        Value::Array(items) => items.iter().try_for_each(|item| expect_exact(key, item)),
        Value::Object(entries) => entries.values().try_for_each(|item| expect_exact(key, item)),
        Value::Number(number) if number.as_f64().is_some_and(|number| number.abs() > LARGEST_EXACT) => {
            bail!("`{key}` has {number}, and numbers beyond 2^53 can't be enforced exactly; make it a string")
        }
        _ => Ok(()),
    }
}

/// Moves a bound that is far out on the side of `sign`, such as that of a 64-bit type, to the largest exact number.
fn narrow_bound(key: &str, bound: &mut Value, sign: f64) -> Result<()> {
    if bound.as_f64().is_some_and(|bound| bound * sign > LARGEST_EXACT) {
        *bound = json!(sign * LARGEST_EXACT);
    }
    expect_exact(key, bound)
}

/// Adds the patterns that llguidance's formats lack, and spells out those of Pydantic's own.
fn narrow_format(keywords: &mut Map<String, Value>) {
    let Some(format) = keywords.get("format").and_then(Value::as_str) else { return };
    // A leap second is valid at few times, and hardly any date type can hold one.
    let patterns = match format {
        "date" => vec![REAL_DATE.to_owned()],
        "date-time" => vec![REAL_DATE.to_owned(), "^.{17}[0-5]".into()],
        "time" => vec!["^.{6}[0-5]".into()],
        "uuid1" | "uuid3" | "uuid4" | "uuid5" => {
            let version = format!("^.{{14}}{}.{{4}}[89ab]", &format[4..]);
            keywords.insert("format".into(), "uuid".into());
            vec![version]
        }
        "path" | "binary" | "password" => {
            keywords.shift_remove("format");
            return;
        }
        _ => return,
    };
    if let Value::Array(all) = keywords.entry("allOf").or_insert(json!([])) {
        all.extend(patterns.iter().map(|pattern| json!({"pattern": pattern})));
    }
}
