//! The quantization profile: in which formats a tree multiplies, and holds its weights.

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

/// The four slots of a profile. One that is left out changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Formats {
    /// What both operands of a forward product are rounded to.
    #[schemars(schema_with = "crate::schema::format")]
    pub forward_math: Option<Format>,
    /// The same, for the two products of a backward pass.
    #[schemars(schema_with = "crate::schema::format")]
    pub backward_math: Option<Format>,
    /// How matrices and tables are held. Training keeps f32 masters, and sees them rounded to this.
    #[schemars(schema_with = "crate::schema::format")]
    pub weight_storage: Option<Format>,
    /// The same, for a Linear's bias.
    #[schemars(schema_with = "crate::schema::format")]
    pub bias_storage: Option<Format>,
}

impl Formats {
    /// The same in all four.
    pub fn all(format: Format) -> Self {
        let format = Some(format);
        Self { forward_math: format, backward_math: format, weight_storage: format, bias_storage: format }
    }

    /// Only `weight_storage`.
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

    /// What the model-wide slots come to for one tensor: some lose far more by rounding than they would save.
    fn spared(self, usage: Usage) -> Self {
        let floats = |format: Option<Format>| format.filter(|format| format.integers().is_none());
        let bytes = |format: Format| match format.integers() {
            Some(few) if few.bits() < 8 => Integers::new(8, few.rounding()).map_or(format, Format::Integer),
            _ => format,
        };
        match usage {
            Usage::Table => Self { weight_storage: self.weight_storage.map(bytes), ..self },
            Usage::Router => Self {
                forward_math: floats(self.forward_math),
                backward_math: floats(self.backward_math),
                weight_storage: floats(self.weight_storage),
                ..self
            },
            _ => self,
        }
    }

    /// Reads the slots of an object, in which `all` stands for those that it leaves out.
    fn parse(mut keys: Map<String, Value>) -> Result<Self, json::Fault> {
        let all = keys
            .shift_remove("all")
            .map(|all| json::parse(&all).map_err(|fault| json::Fault::within("all", &fault.to_string())));
        Ok(json::parse::<Self>(&keys.into())?.or(all.transpose()?.map_or(Self::default(), Self::all)))
    }
}

/// Formats for a whole tree, and others for some of its layers.
///
/// Integers in the model-wide slots pass over routers, and are at least 8 bits in embeddings and the head. An
/// override is taken as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct QuantizationProfile {
    #[serde(flatten)]
    formats: Formats,
    overrides: Vec<Exception>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Exception {
    #[serde(rename = "match")]
    pattern: String,
    #[serde(flatten)]
    formats: Formats,
}

impl<'de> Deserialize<'de> for Exception {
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
            overrides: Option<Vec<Exception>>,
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
    /// These formats throughout.
    pub fn new(formats: Formats) -> Self {
        Self { formats, overrides: Vec::new() }
    }

    /// Uses `formats` for the layers whose dotted name matches `pattern`, where `*` is any text, and for all
    /// within them. For each slot, the last match that sets it wins.
    pub fn with(mut self, pattern: &str, formats: Formats) -> Self {
        self.overrides.push(Exception { pattern: pattern.into(), formats });
        self
    }

    /// Whether it leaves everything as it is.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn apply(&self, tree: &Listing<'_>) -> Result<()> {
        let concerned =
            || tree.parameters().filter(|entry| !matches!(entry.slot.usage(), Usage::Other | Usage::Adapter));
        for Exception { pattern, .. } in &self.overrides {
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
            let formats =
                own.fold(self.formats.spared(entry.slot.usage()), |formats, own| own.formats.or(formats));
            let mut value = entry.slot.stage();
            let slot = if value.usage == Usage::Bias { "bias_storage" } else { "weight_storage" };
            let refusal = || format!("`{}` can't take its `{slot}`", entry.name);
            value.set_formats(formats).with_context(refusal)?;
            value
                .storage()
                .and_then(Format::integers)
                .map(|integers| Layout::new(integers.bits(), 0))
                .transpose()
                .with_context(refusal)?;
            staged.push((entry.slot, value));
        }
        staged.into_iter().for_each(|(slot, value)| slot.commit(value));
        Ok(())
    }
}
