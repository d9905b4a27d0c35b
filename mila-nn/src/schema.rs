//! JSON Schemas of the values that configs may write in several ways. The rest are derived.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::{BlockChoice, BlockConfig, BlockOverride, Formats, LayerConfig, QuantizationProfile, registry};

/// An enum that is tagged by `"type"`, as [`typed`](crate::json::typed) reads it.
pub fn typed<T: JsonSchema>(generator: &mut SchemaGenerator, default: &str) -> Schema {
    let mut schema = T::json_schema(generator).to_value();
    let mut names = Vec::new();
    let mut forms = Vec::new();
    for form in schema["oneOf"].as_array_mut().into_iter().flatten() {
        let name = form["properties"]["type"]["const"].clone();
        if name == default {
            form["required"] = json!([]);
        }
        names.push(name);
        forms.push(form.take());
    }
    forms.push(json!({"enum": names}));
    json_schema!({"anyOf": forms})
}

/// A section that `true` turns on.
pub(crate) fn switch<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [{"type": ["boolean", "null"]}, generator.subschema_for::<T>()]})
}

fn component(kind: &str) -> Value {
    json!({"$ref": format!("#/definitions/{kind}")})
}

/// A component of any type, or the settings of the type `default`.
fn part(generator: &mut SchemaGenerator, default: &str, is_optional: bool) -> Schema {
    let mut forms = vec![generator.subschema_for::<LayerConfig>().to_value(), component(default)];
    forms.extend(is_optional.then(|| json!({"type": "null"})));
    json_schema!({"anyOf": forms})
}

pub(crate) fn embedding(generator: &mut SchemaGenerator) -> Schema {
    part(generator, "lpe", false)
}

pub(crate) fn norm(generator: &mut SchemaGenerator) -> Schema {
    part(generator, "layer_norm", false)
}

pub(crate) fn attention(generator: &mut SchemaGenerator) -> Schema {
    part(generator, "attention", true)
}

pub(crate) fn mlp(generator: &mut SchemaGenerator) -> Schema {
    part(generator, "mlp", true)
}

pub(crate) fn format(_: &mut SchemaGenerator) -> Schema {
    let whole = json!({"type": "integer", "minimum": 0});
    let rounding = json!({"enum": ["nearest", "stochastic"]});
    json_schema!({"anyOf": [
        {"enum": ["f32", "bf16", "f16", "int8", "int4", null]},
        {"type": "string", "pattern": "^int[0-9]+$"},
        {"type": "object", "required": ["bits"], "additionalProperties": false,
         "properties": {"bits": whole, "rounding": rounding, "seed": whole}},
    ]})
}

macro_rules! by_hand {
    ($($name:ident: |$generator:ident| $schema:expr;)*) => {$(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    )*};
}

by_hand! {
    LayerConfig: |generator| layer(generator);
    BlockOverride: |generator| patch(generator);
    QuantizationProfile: |generator| profile(generator);
    BlockChoice: |generator| {
        let number = generator.subschema_for::<usize>();
        json_schema!({"anyOf": [
            {"type": "array", "items": number},
            {"type": "object", "required": ["every"], "additionalProperties": false,
             "properties": {"every": number, "from": number}},
        ]})
    };
}

/// It defines each registered type under its name. Those of the user take any settings.
fn layer(generator: &mut SchemaGenerator) -> Schema {
    let types = registry::schemas();
    for (kind, settings) in &types {
        let mut schema = settings.map_or(json!({"type": "object"}), |schema| schema(generator).to_value());
        schema["properties"]["type"] = json!({"const": kind});
        generator.definitions_mut().insert(kind.clone(), schema);
    }
    let (names, forms): (Vec<_>, Vec<_>) = types.iter().map(|(kind, _)| (kind, component(kind))).unzip();
    json_schema!({"anyOf": [{"enum": names}, {"type": "object", "required": ["type"], "anyOf": forms}]})
}

/// A part that names no type keeps the one it had, which may be any.
fn patch(generator: &mut SchemaGenerator) -> Schema {
    let mut keys = BlockConfig::json_schema(generator).to_value()["properties"].take();
    for part in ["norm", "attention", "mlp"] {
        if let Some(forms) = keys[part]["anyOf"].as_array_mut() {
            forms.extend(registry::schemas().iter().map(|(kind, _)| component(kind)));
        }
    }
    keys["layers"] = generator.subschema_for::<BlockChoice>().to_value();
    json_schema!({"type": "object", "required": ["layers"], "additionalProperties": false, "properties": keys})
}

fn profile(generator: &mut SchemaGenerator) -> Schema {
    let mut whole = Formats::json_schema(generator).to_value();
    whole["properties"]["all"] = format(generator).to_value();
    let mut exception = whole.clone();
    exception["properties"]["match"] = json!({"type": "string"});
    exception["required"] = json!(["match"]);
    whole["properties"]["overrides"] = json!({"type": "array", "items": exception});
    json_schema!({"anyOf": [format(generator), whole]})
}
