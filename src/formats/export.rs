//! The input and the result of every export.

use mila_core::Device;
use mila_nn::Model;
use serde::Serialize;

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
