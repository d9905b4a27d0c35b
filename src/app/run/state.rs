//! What a checkpoint's `progress.json` says of a language model's run.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::origin::Origin;
use crate::train::checkpoint::RunState;

/// The trainer's state, and what the run settled about its data when it began.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LanguageRunState {
    #[serde(skip)]
    pub trainer: RunState,
    /// The hashes of the training and the validation tokens.
    pub data_sha256: String,
    pub validation_sha256: String,
    /// Set in every new run. Runs of mila 0.1.0 lack it.
    #[serde(default)]
    pub began_with_examples: bool,
    /// The steps before the first epoch of examples, if the data is examples.
    #[serde(default)]
    pub examples_from: Option<u64>,
    /// The length that examples are packed to, where that is less than the sequence.
    #[serde(default)]
    pub packed_to: Option<usize>,
    /// What the run began from. Runs of mila 0.1.0 did not record it.
    #[serde(default)]
    pub origin: Option<Origin>,
}

impl LanguageRunState {
    pub fn of(trainer: RunState) -> Result<Self> {
        let own: Self = serde_json::from_value(Value::Object(trainer.setup.clone())).context(
            "can't resume: a program with a `Trainer` of its own wrote the checkpoint; run that program again",
        )?;
        Ok(Self { trainer, ..own })
    }

    pub fn into_run_state(self) -> Result<RunState> {
        let setup = serde_json::from_value(serde_json::to_value(&self)?)?;
        Ok(RunState { setup, ..self.trainer })
    }

    /// Whether the run began with mila 0.1.0, which read records as one stream and had other defaults. Such a run
    /// keeps those when it resumes.
    pub fn is_legacy(&self) -> bool {
        !self.began_with_examples
    }
}
