//! The JSON Schema of a config.

use mila_nn::schema::typed;
use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::Config;
use crate::tokenizer::TokenizerConfig;

/// The key by which a file tells editors where its schema is.
pub(super) const KEY: &str = "$schema";

pub(super) fn tokenizer(generator: &mut SchemaGenerator) -> Schema {
    typed::<TokenizerConfig>(generator, "char")
}

impl Config {
    /// The JSON Schema, of draft 7, by which editors complete and check a config. It has the component types that
    /// are registered so far. Ranges and sizes that must agree are checked only when a config is used.
    pub fn schema() -> Value {
        let mut schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<Self>().to_value();
        schema["properties"][KEY] =
            json!({"type": "string", "description": "Where editors find this schema."});
        schema
    }
}
