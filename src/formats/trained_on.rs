//! What a saved model remembers of how its training data was read and cut.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What becomes of a record that does not fit a sequence. A record that is all text is cut into pieces instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TooLong {
    /// Nothing is trained, and the error gives their count and the length that they need.
    #[default]
    Refuse,
    /// It is left out.
    Skip,
    /// The end of its answer is cut off. It is left out if its prompt alone is too long.
    Truncate,
}

/// The settings of a run that decide its validation loss. Exports carry them, so that evaluating one gives that loss.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TrainedOn {
    pub sequence: usize,
    pub mask_documents: bool,
    pub too_long: TooLong,
    pub field: Option<String>,
    pub columns: BTreeMap<String, Option<String>>,
}

/// Where a run's config has each field of [`TrainedOn`]: the section, and the key.
const KEYS: [(&str, &str); 5] = [
    ("train", "sequence"),
    ("train", "mask_documents"),
    ("data", "too_long"),
    ("data", "field"),
    ("data", "columns"),
];

impl TrainedOn {
    /// The key that holds these settings in transformers' `config.json`.
    pub const KEY: &str = "mila_training";

    /// Reads the settings from the config of a run.
    pub fn of_run(config: &Value) -> Option<Self> {
        let value = |(section, key): (&str, &str)| Some((key.into(), config[section].get(key)?.clone()));
        serde_json::from_value(Value::Object(KEYS.into_iter().filter_map(value).collect())).ok()
    }

    /// Writes the settings into the config of a run.
    pub fn write_to(&self, config: &mut Value) {
        let mut own = serde_json::json!(self);
        for (section, key) in KEYS {
            if !config[section].is_object() {
                config[section] = serde_json::json!({});
            }
            config[section][key] = own[key].take();
        }
    }
}
