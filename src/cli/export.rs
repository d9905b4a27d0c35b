//! `mila export`

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use mila_core::Device;
use mila_nn::Residency;
use serde_json::json;

use super::Weights;
use super::output::{Output, note};
use crate::Exported;
use crate::inspect::show_bytes;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A folder for Hugging Face's transformers
    Hf,
}

#[derive(Args)]
pub(super) struct Export {
    /// A run folder, a checkpoint folder, a Hugging Face folder or a hub name
    model: PathBuf,
    /// What to write
    #[arg(long, default_value = "hf")]
    format: Format,
    /// Where to write it: a new or empty folder
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    #[command(flatten)]
    weights: Weights,
}

impl Export {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        // Left on disk, the weights pass through memory a tensor at a time.
        let model = self.weights.open(&self.model, Residency::OnDisk, device)?;
        let Exported { model_type, weight_bytes, notes } = match self.format {
            Format::Hf => model.export_hf(&self.out)?,
        };
        notes.iter().for_each(|text| note(text));
        let out = self.out.display().to_string();
        output.result(&json!({ "out": out, "model_type": model_type, "weight_bytes": weight_bytes }), || {
            format!("Wrote a {model_type} model with {} of weights to {out}", show_bytes(weight_bytes))
        })
    }
}
