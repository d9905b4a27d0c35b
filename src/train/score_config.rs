//! The keys of `train` that say what a run tracks beside its loss, and what makes a checkpoint its best.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use mila_nn::limits;
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::data::DataSource;
use crate::infer::matching::Matching;

/// A score of `mila eval` that each validation also takes. In JSON, a bare name is its `type`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ScoreConfig {
    /// What is measured.
    #[serde(rename = "type")]
    pub kind: ScoreKind,
    /// What it is measured on. By default, the validation split.
    #[serde(deserialize_with = "crate::data::one_or_many")]
    #[schemars(schema_with = "crate::data::one_or_many_schema")]
    pub data: Vec<DataSource>,
    /// For an accuracy, the most records, which are spread over the data. The others cover `train.eval_tokens`.
    pub records: usize,
    /// For `generate`: `whole`, `number` or a regular expression, as `mila eval --match` takes.
    #[serde(rename = "match")]
    pub matching: Option<String>,
    /// For `generate`: the most tokens of an answer.
    pub max_tokens: Option<usize>,
    /// For `generate`: stop strings.
    pub stop: Vec<String>,
    /// For `kl`: the model to compare with.
    pub against: Option<PathBuf>,
}

/// The scores that a run can track.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScoreKind {
    /// The `accuracy` of greedy answers.
    Generate,
    /// The `accuracy` and the `accuracy_norm` on multiple choice.
    Choices,
    /// The `kl` from another model, and the `top1_agreement` with it.
    Kl,
    /// The `bits_per_byte`.
    BitsPerByte,
}

/// The validation metric that picks a run's best checkpoint, without its `val_`. The loss breaks ties.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
#[non_exhaustive]
pub enum BestBy {
    /// The more, the better.
    Highest(String),
    /// The less, the better.
    Lowest(String),
}

impl Default for ScoreConfig {
    fn default() -> Self {
        Self {
            kind: ScoreKind::Generate,
            data: Vec::new(),
            records: 256,
            matching: None,
            max_tokens: None,
            stop: Vec::new(),
            against: None,
        }
    }
}

impl ScoreConfig {
    pub(crate) fn check(&self) -> Result<()> {
        limits::sizes(&[("records", self.records)])?;
        self.matching.as_deref().map(Matching::parse).transpose()?;
        ensure!(
            self.kind == ScoreKind::Generate
                || (self.matching.is_none() && self.max_tokens.is_none() && self.stop.is_empty()),
            "`match`, `max_tokens` and `stop` are for the type `generate`; leave them out"
        );
        ensure!(
            (self.kind == ScoreKind::Kl) == self.against.is_some(),
            "the type `kl` needs a model as `against`, and the others take none"
        );
        ensure!(
            self.kind != ScoreKind::Choices || !self.data.is_empty(),
            "the type `choices` needs multiple-choice records as its `data`"
        );
        Ok(())
    }

    /// Its first metric, and which way is better.
    pub(crate) fn best_by(&self) -> BestBy {
        match self.kind {
            ScoreKind::Generate | ScoreKind::Choices => BestBy::Highest("accuracy".into()),
            ScoreKind::Kl => BestBy::Lowest("kl".into()),
            ScoreKind::BitsPerByte => BestBy::Lowest("bits_per_byte".into()),
        }
    }
}

impl BestBy {
    /// A bare name does not say which way is better, so it is refused with both ways to write it.
    pub(super) fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        match Value::deserialize(from)? {
            name @ Value::String(_) => Err(D::Error::custom(format!(
                r#"say which way is better, as {{"highest": {name}}} or {{"lowest": {name}}}"#
            ))),
            other => serde_json::from_value(other).map_err(D::Error::custom),
        }
    }

    pub(crate) fn metric(&self) -> &str {
        let (Self::Highest(name) | Self::Lowest(name)) = self;
        name.strip_prefix("val_").unwrap_or(name)
    }

    /// `value`, turned so that less is better.
    pub(crate) fn cost(&self, value: f64) -> f64 {
        if matches!(self, Self::Highest(_)) { -value } else { value }
    }
}
