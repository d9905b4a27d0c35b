//! The grammar of a call's arguments in each style, and how the values of the styles that are not JSON become JSON.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::app::serve::tools::Tool;
use crate::infer::constraint::lark::{self, ANY_TEXT, Purpose, literal};
use crate::infer::constraint::limits;
use crate::infer::constraint::schema::is_annotation;
use crate::tokenizer::ArgumentStyle;

pub(super) const OPEN_TAG: &str = "<parameter=";
pub(super) const END_OF_KEY: &str = ">\n";
pub(super) const CLOSE_TAG: &str = "\n</parameter>\n";

const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "null", "array", "object"];
/// The keywords by which an object may have more properties than it lists.
const COMBINING: [&str; 5] = ["anyOf", "oneOf", "allOf", "$ref", "patternProperties"];
/// The other keywords that bear on several properties together.
const SPANNING: [&str; 12] = [
    "not",
    "if",
    "enum",
    "const",
    "minProperties",
    "maxProperties",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
    "$dynamicRef",
];

/// How the value of one argument is written.
#[derive(Clone, Default)]
pub(super) enum Spelling {
    /// As JSON, or as Python's `True`, `False` or `None`.
    #[default]
    Json,
    /// As text with no quotes. It is a string, unless it is JSON of one of these other types.
    Text { other_types: Vec<&'static str> },
    /// As one of these strings, with no quotes. Anything else is null.
    OneOf(Vec<String>),
}

/// The spelling of each of a tool's arguments. That of the empty name holds for any that is not listed.
pub(super) type Spellings = HashMap<String, Spelling>;

impl Spelling {
    /// The JSON of the value that is written as `text`.
    pub fn to_json(&self, text: &str) -> String {
        let as_json = match text {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        match self {
            Self::Json => as_json.into(),
            Self::OneOf(choices) if choices.iter().all(|choice| choice != text) => "null".into(),
            Self::Text { other_types } if other_types.iter().any(|kind| is_of_type(as_json, kind)) => {
                as_json.into()
            }
            Self::OneOf(_) | Self::Text { .. } => json!(text).to_string(),
        }
    }
}

fn is_of_type(json: &str, kind: &str) -> bool {
    match serde_json::from_str(json) {
        Ok(Value::Null) => kind == "null",
        Ok(Value::Bool(_)) => kind == "boolean",
        Ok(Value::Number(number)) => kind == "number" || (kind == "integer" && !number.is_f64()),
        Ok(Value::Array(_)) => kind == "array",
        Ok(Value::Object(_)) => kind == "object",
        Ok(Value::String(_)) | Err(_) => false,
    }
}

/// The schemas of which a value must fit one, without annotations: `schema`, with its references, `anyOf` and lists of
/// types opened up. It gives none if there are too many to tell.
fn alternatives(schema: &Value, root: &Value) -> Vec<Map<String, Value>> {
    const MOST_OPENED: usize = 64;
    let mut found = Vec::new();
    let mut open = vec![schema];
    for _ in 0..MOST_OPENED {
        let Some(next) = open.pop() else { return found };
        let Some(keywords) = next.as_object() else { break };
        let meant = Vec::from_iter(keywords.iter().filter(|(key, _)| !is_annotation(key)));
        let target = |reference: &Value| root.pointer(reference.as_str()?.strip_prefix('#')?);
        match meant[..] {
            [(key, Value::Array(options))] if key == "anyOf" => open.extend(options),
            [(key, reference)] if key == "$ref" => open.push(target(reference).unwrap_or(&Value::Null)),
            [(key, Value::Array(kinds))] if key == "type" => {
                found.extend(kinds.iter().map(|kind| Map::from_iter([(key.clone(), kind.clone())])));
            }
            _ => found.push(meant.into_iter().map(|(key, value)| (key.clone(), value.clone())).collect()),
        }
    }
    Vec::new()
}

/// The strings that are all that fit one alternative, if it only lists some. Null has none.
fn listed_strings(alternative: &Map<String, Value>) -> Option<Vec<String>> {
    let kind = alternative.get("type").map(Value::as_str);
    let others = Vec::from_iter(alternative.iter().filter(|(key, _)| *key != "type"));
    let listed = match (kind, &others[..]) {
        (Some(Some("null")), []) => &[],
        (None | Some(Some("string")), [(key, Value::Array(listed))]) if *key == "enum" => &listed[..],
        (None | Some(Some("string")), [(key, one)]) if *key == "const" => std::slice::from_ref(*one),
        _ => return None,
    };
    listed.iter().map(|value| value.as_str().filter(|text| !text.contains('\n')).map(String::from)).collect()
}

/// A schema that keeps only the names and the plain types of a tool's arguments, and so can always be enforced.
pub(super) fn outline(parameters: &Value) -> Value {
    let properties = parameters["properties"].as_object().into_iter().flatten().map(|(key, schema)| {
        let kind = schema["type"].as_str().filter(|kind| TYPES.contains(kind));
        (key.clone(), kind.map_or(json!({}), |kind| json!({"type": kind})))
    });
    let required = Vec::from_iter(required(parameters));
    let properties = Map::from_iter(properties);
    json!({"additionalProperties": properties.is_empty(), "properties": properties, "required": required})
}

fn required(parameters: &Value) -> impl Iterator<Item = &str> {
    parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// `parameters` as the schema of an object. A function fails on an argument that it lacks, so unless the schema asks
/// for others, it has only those that it lists.
fn closed(parameters: &Value) -> Value {
    let mut schema = parameters.clone();
    schema["type"] = "object".into();
    if COMBINING.iter().chain(&["additionalProperties"]).all(|key| parameters.get(key).is_none()) {
        let mut properties = parameters["properties"].as_object().cloned().unwrap_or_default();
        for key in required(parameters) {
            properties.entry(key).or_insert(json!({}));
        }
        schema["properties"] = properties.into();
        schema["additionalProperties"] = false.into();
    }
    schema
}

/// The rules of a grammar that describe arguments.
#[derive(Default)]
pub(super) struct Rules {
    pub text: String,
    count: usize,
    /// Whether the tool that is being added leaves out what can't be enforced.
    is_lenient: bool,
}

impl Rules {
    /// Adds a rule, and gives its name.
    fn define(&mut self, attributes: &str, body: &str) -> Result<String> {
        self.count += 1;
        self.text += &format!("rule{}{attributes}: {body}\n", self.count);
        limits::check_size(self.text.len())?;
        Ok(format!("rule{}", self.count))
    }

    fn define_json(&mut self, schema: &Value) -> Result<String> {
        self.define("", &lark::json(schema, Purpose::Arguments { lenient: self.is_lenient })?)
    }

    /// Adds the rules of arguments that fit `tool`. Gives the name of the rule of all of them, and their spellings.
    pub fn add(&mut self, tool: &Tool, style: ArgumentStyle) -> Result<(String, Spellings)> {
        limits::check_schema(&tool.parameters)?;
        self.is_lenient = tool.is_lenient;
        let schema = closed(&tool.parameters);
        if style == ArgumentStyle::Json {
            return Ok((self.define_json(&schema)?, Spellings::new()));
        }
        let spanning = COMBINING.iter().chain(&SPANNING).find(|&key| schema.get(key).is_some());
        if let Some(keyword) = spanning.filter(|_| !tool.is_lenient) {
            bail!("this model writes each argument apart, so `{keyword}` can't be enforced on all together");
        }
        let mut properties = schema["properties"].as_object().cloned().unwrap_or_default();
        let others = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
        for key in required(&schema) {
            properties.entry(key).or_insert_with(|| others.clone());
        }
        let separator = if style == ArgumentStyle::Keywords { literal(", ") } else { String::new() };
        let mut spellings = Spellings::new();
        // These are the rules of the arguments from one on: where none came before them, and where some did.
        let mut first = literal("");
        let mut later = literal("");
        if properties.is_empty() && *others != false {
            let (argument, spelling) = self.argument(None, others, &schema, style)?;
            first = self.define("", &format!("({argument} ({separator} {argument})*)?"))?;
            spellings.insert(String::new(), spelling);
        }
        for (key, property) in properties.iter().rev() {
            let (argument, spelling) = self.argument(Some(key), property, &schema, style)?;
            spellings.insert(key.clone(), spelling);
            let is_required = required(&schema).any(|name| name == key);
            let or_skip = |rest: &str| if is_required { String::new() } else { format!("| {rest}") };
            first = self.define("", &format!("{argument} {later} {}", or_skip(&first)))?;
            later = self.define("", &format!("{separator} {argument} {later} {}", or_skip(&later)))?;
        }
        Ok((first, spellings))
    }

    /// Adds the rule of one argument, with this `key` or with any.
    fn argument(
        &mut self,
        key: Option<&str>,
        schema: &Value,
        root: &Value,
        style: ArgumentStyle,
    ) -> Result<(String, Spelling)> {
        let (before, after, close) =
            if style == ArgumentStyle::Tags { (OPEN_TAG, END_OF_KEY, CLOSE_TAG) } else { ("", "=", "") };
        let named = match key {
            Some(key) => {
                let is_plain = !key.is_empty() && !key.contains(['=', '>', '\n', ',', ')']);
                ensure!(is_plain, "this model can't write an argument with the name `{key}`");
                literal(&format!("{before}{key}{after}"))
            }
            None => format!("{} /[A-Za-z_][A-Za-z0-9_]{{0,63}}/ {}", literal(before), literal(after)),
        };
        let alternatives = alternatives(schema, root);
        let takes_any = |kind: &&str| {
            let is_all =
                |own: &Map<String, Value>| own.iter().all(|(key, value)| key == "type" && value == kind);
            alternatives.iter().any(is_all)
        };
        let mut words = Vec::new();
        if takes_any(&"boolean") {
            words.extend(["True", "False"].map(literal));
        }
        if takes_any(&"null") {
            words.extend(["None", "null"].map(literal));
        }
        let listed: Option<Vec<_>> = alternatives.iter().map(listed_strings).collect();
        let listed = listed.unwrap_or_default().concat();

        let (value, spelling) = if style == ArgumentStyle::Tags && takes_any(&"string") {
            let text = self.define("[lazy]", &format!("{ANY_TEXT} {}", literal(close)))?;
            (text, Spelling::Text { other_types: TYPES[1..].iter().copied().filter(takes_any).collect() })
        } else if style == ArgumentStyle::Tags && !listed.is_empty() {
            words.extend(listed.iter().map(|choice| literal(choice)));
            // Each is one lexeme with its closing tag, as a choice may be the start of another.
            let choices = self.define("[lazy]", &format!("({}) {}", words.join(" | "), literal(close)))?;
            (choices, Spelling::OneOf(listed))
        } else {
            words.push(self.define_json(&standalone(schema, root)?)?);
            (format!("({}) {}", words.join(" | "), literal(close)), Spelling::Json)
        };
        Ok((self.define("", &format!("{named} {value}"))?, spelling))
    }
}

/// A part of the schema `root` as a schema of its own, in which its references still lead where they did.
fn standalone(part: &Value, root: &Value) -> Result<Value> {
    const REFERENCE: &str = "\"$ref\":\"#";
    if !part.to_string().contains(REFERENCE) {
        return Ok(part.clone());
    }
    let mut root = root.as_object().cloned().unwrap_or_default();
    root.retain(|key, _| key != "$id" && key != "$schema");
    let whole = json!({"allOf": [part], "$defs": {"parameters": root}}).to_string();
    Ok(serde_json::from_str(&whole.replace(REFERENCE, &format!("{REFERENCE}/$defs/parameters")))?)
}
