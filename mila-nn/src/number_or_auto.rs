//! Config keys that take a whole number or `"auto"`, and are plain numbers in Rust.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};
use serde_json::Value;

/// For serde's and schemars' `with`. The number `AUTO` stands for `"auto"`, so JSON may not spell it.
pub struct NumberOrAuto<const AUTO: u64>;

impl<const AUTO: u64> NumberOrAuto<AUTO> {
    /// Writes the number, or `"auto"`.
    pub fn serialize<T: Copy + TryInto<u64>, S: Serializer>(
        number: &T,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        match (*number).try_into() {
            Ok(number) if number != AUTO => serializer.serialize_u64(number),
            _ => serializer.serialize_str("auto"),
        }
    }

    /// Reads a number, or `"auto"`.
    pub fn deserialize<'de, T: TryFrom<u64>, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let number =
            if value == "auto" { Some(AUTO) } else { value.as_u64().filter(|&number| number != AUTO) };
        let least = u64::from(AUTO == 0);
        number.and_then(|number| number.try_into().ok()).ok_or_else(|| {
            D::Error::custom(format!("expected a whole number of at least {least}, or \"auto\"; got {value}"))
        })
    }
}

impl<const AUTO: u64> JsonSchema for NumberOrAuto<AUTO> {
    fn schema_name() -> Cow<'static, str> {
        "NumberOrAuto".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "integer", "minimum": 0}, {"const": "auto"}]})
    }
}
