//! The config of a run.

mod load;
mod misplaced;
mod recipes;
mod schema;

use anyhow::{Context, Result};
use mila_nn::{ModelConfig, json};
#[cfg(feature = "cli")]
pub(crate) use recipes::is_recipe;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::data::DataConfig;
use crate::model::LanguageModel;
use crate::tokenizer::TokenizerConfig;
use crate::train::TrainConfig;
use crate::train::report::ReportConfig;

/// Everything that decides a training run. Every key has a default.
///
/// It comes from a file, a built-in recipe or JSON text, and its fields can then be changed:
///
/// ```
/// use mila::{Config, DataSource};
///
/// let mut config = Config::load("llama-small", &["train.steps=100"])?;
/// config.data.train = vec![DataSource::Path("books".into())];
/// assert_eq!(config.train.steps, 100);
///
/// let error = Config::from_json(r#"{"train": {"step": 100}}"#).unwrap_err();
/// assert!(error.to_string().contains("did you mean `steps`?"));
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "Everything that decides a training run. Every key has a default.")]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Written with every saved model, so that a later format is not misread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) format_version: Option<u32>,
    /// A note for people.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub description: String,
    /// The architecture.
    pub model: ModelConfig,
    /// How text becomes ids.
    #[serde(deserialize_with = "tokenizer")]
    #[schemars(schema_with = "schema::tokenizer")]
    pub tokenizer: TokenizerConfig,
    /// What is trained and validated on.
    pub data: DataConfig,
    /// How it is trained.
    pub train: TrainConfig,
    /// What the run's page shows, and how often it is written.
    pub report: ReportConfig,
}

fn tokenizer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<TokenizerConfig, D::Error> {
    json::typed(deserializer, "char")
}

impl Config {
    /// The config of the run that made `model`. A Hugging Face model has none.
    pub fn of_run(model: &LanguageModel) -> Result<Option<Self>> {
        let parse = |run: &serde_json::Value| Self::from_json(&run.to_string());
        model.run.as_ref().map(parse).transpose().context("in the config of the model's run")
    }

    /// Validates every section. A program may have changed any field since the config was read.
    pub(crate) fn check(&self) -> Result<()> {
        self.train.check()?;
        self.data.check()?;
        self.tokenizer.check()?;
        self.report.check()?;
        self.model.blocks()?;
        Ok(())
    }
}
