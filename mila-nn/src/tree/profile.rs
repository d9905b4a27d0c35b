//! The quantization profile: the number formats of a tree's matmuls and weights.

use anyhow::{Context, Result, ensure};
use mila_core::quantize::{Format, Integers, Layout};
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::Listing;
use super::value::Usage;
use crate::json;
use crate::pattern::{covers, suggestion};

/// The four fields of a profile. One that is left out changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Formats {
    /// What both operands of a forward matmul are rounded to.
    #[schemars(schema_with = "crate::schema::format")]
    pub forward_math: Option<Format>,
    /// What the operands of a backward pass's two matmuls are rounded to.
    #[schemars(schema_with = "crate::schema::format")]
    pub backward_math: Option<Format>,
    /// How matrices and tables are held. Training is then quantization-aware (QAT): it keeps f32 master
    /// weights, and sees them rounded to this.
    #[schemars(schema_with = "crate::schema::format")]
    pub weight_storage: Option<Format>,
    /// How a Linear's bias is held.
    #[schemars(schema_with = "crate::schema::format")]
    pub bias_storage: Option<Format>,
}

impl Formats {
    /// `format` in all four fields.
    pub fn all(format: Format) -> Self {
        let format = Some(format);
        Self { forward_math: format, backward_math: format, weight_storage: format, bias_storage: format }
    }

    /// `format` in `weight_storage` alone.
    pub fn weights(format: Format) -> Self {
        Self { weight_storage: Some(format), ..Self::default() }
    }

    fn or(self, other: Self) -> Self {
        Self {
            forward_math: self.forward_math.or(other.forward_math),
            backward_math: self.backward_math.or(other.backward_math),
            weight_storage: self.weight_storage.or(other.weight_storage),
            bias_storage: self.bias_storage.or(other.bias_storage),
        }
    }

    /// What the model-wide fields give one tensor. Tables keep 8 bits or more, and routers stay in floats,
    /// as rounding them loses far more than it saves.
    fn for_usage(self, usage: Usage) -> Self {
        let floats = |format: Option<Format>| format.filter(|format| format.integers().is_none());
        let eight_bits_or_more = |format: Format| match format.integers() {
            Some(few) if few.bits() < 8 => Integers::new(8, few.rounding()).map_or(format, Format::Integer),
            _ => format,
        };
        match usage {
            Usage::Table => Self { weight_storage: self.weight_storage.map(eight_bits_or_more), ..self },
            Usage::Router => Self {
                forward_math: floats(self.forward_math),
                backward_math: floats(self.backward_math),
                weight_storage: floats(self.weight_storage),
                ..self
            },
            _ => self,
        }
    }

    /// Reads the fields of an object, in which `all` stands for those that it leaves out.
    fn parse(mut keys: Map<String, Value>) -> Result<Self, json::Fault> {
        let all = keys
            .shift_remove("all")
            .map(|all| json::parse(&all).map_err(|fault| json::Fault::within("all", &fault.to_string())));
        Ok(json::parse::<Self>(&keys.into())?.or(all.transpose()?.map_or(Self::default(), Self::all)))
    }
}

/// Formats for a whole tree, and others for some of its layers.
///
/// Integers in the model-wide fields pass over routers, and are at least 8 bits in embeddings and the head. An
/// override is taken as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct QuantizationProfile {
    #[serde(flatten)]
    formats: Formats,
    overrides: Vec<Override>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Override {
    #[serde(rename = "match")]
    pattern: String,
    #[serde(flatten)]
    formats: Formats,
}

impl<'de> Deserialize<'de> for Override {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut keys = Map::deserialize(deserializer)?;
        let pattern = keys.shift_remove("match").ok_or_else(|| D::Error::missing_field("match"))?;
        let pattern =
            pattern.as_str().ok_or_else(|| D::Error::custom("`match`: expected a pattern in quotes"))?.into();
        Ok(Self { pattern, formats: Formats::parse(keys).map_err(D::Error::custom)? })
    }
}

impl<'de> Deserialize<'de> for QuantizationProfile {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Listed {
            overrides: Option<Vec<Override>>,
        }
        let parsed = match Value::deserialize(deserializer)? {
            Value::Null => Ok(Self::default()),
            Value::Object(mut keys) => json::parse(&keys.clone().into()).and_then(|Listed { overrides }| {
                keys.shift_remove("overrides");
                Ok(Self { formats: Formats::parse(keys)?, overrides: overrides.unwrap_or_default() })
            }),
            name => json::parse(&name).map(|format| Self::new(Formats::all(format))),
        };
        parsed.map_err(D::Error::custom)
    }
}

impl QuantizationProfile {
    /// A profile that uses `formats` throughout.
    pub fn new(formats: Formats) -> Self {
        Self { formats, overrides: Vec::new() }
    }

    /// Uses `formats` for the layers whose dotted name matches `pattern`, where `*` is any text, and for all
    /// within them. For each field, the last match that sets it wins.
    pub fn with(mut self, pattern: &str, formats: Formats) -> Self {
        self.overrides.push(Override { pattern: pattern.into(), formats });
        self
    }

    /// Whether it leaves everything as it is.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn apply(&self, tree: &Listing<'_>) -> Result<()> {
        let concerned = || {
            tree.parameters()
                .filter(|entry| !matches!(entry.parameter.usage(), Usage::Other | Usage::Adapter))
        };
        for Override { pattern, .. } in &self.overrides {
            let names = || concerned().flat_map(|entry| entry.names());
            let layers = names().map(|name| name.rsplit_once('.').map_or(name, |(layer, _)| layer));
            ensure!(
                names().any(|name| covers(pattern, name)),
                "no layer with weights matches `{pattern}`{}",
                suggestion(pattern, layers)
            );
        }
        let mut staged = Vec::new();
        for entry in concerned() {
            let own =
                self.overrides.iter().filter(|own| entry.names().any(|name| covers(&own.pattern, name)));
            let formats = own.fold(self.formats.for_usage(entry.parameter.usage()), |formats, own| {
                own.formats.or(formats)
            });
            let mut value = entry.parameter.stage();
            let field = if value.usage == Usage::Bias { "bias_storage" } else { "weight_storage" };
            let refusal = || format!("`{}` can't take its `{field}`", entry.name);
            value.set_formats(formats).with_context(refusal)?;
            if let Some(integers) = value.storage().and_then(Format::integers) {
                // This fails for a number of bits that has no packed layout.
                Layout::new(integers.bits(), 0).with_context(refusal)?;
            }
            staged.push((entry.parameter, value));
        }
        for (parameter, value) in staged {
            parameter.commit(value);
        }
        Ok(())
    }
}
