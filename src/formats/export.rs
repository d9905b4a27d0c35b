//! The input and the result of every export.

use mila_core::Device;
use mila_nn::Model;
use serde::{Deserialize, Serialize};

use super::trained_on::TrainedOn;
use crate::tokenizer::files::TextFiles;

/// A language model, as the writers of other programs' formats see it.
pub(crate) struct Exporter<'a> {
    pub model: &'a Model,
    pub text: &'a TextFiles,
    pub device: Device,
    /// How it was trained, if mila trained it.
    pub trained_on: Option<TrainedOn>,
}

/// What [`LanguageModel::export`](crate::LanguageModel::export) writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ExportFormat {
    /// A folder for Hugging Face's transformers, with any adapters merged
    Hf,
    /// A file for llama.cpp and what is built on it, with any adapters merged
    Gguf,
    /// The adapters alone, for Hugging Face's PEFT
    Peft,
    /// A folder of mila's own, with any adapters merged
    Mila,
}

/// A summary of a finished export.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The family that the model became, such as `llama`.
    pub model_type: &'static str,
    /// The bytes of its weights.
    pub weight_bytes: usize,
    /// Caveats for those who use the export, such as a setting that it could not keep.
    pub notes: Vec<String>,
}
