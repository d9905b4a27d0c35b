//! `mila eval`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mila_core::Device;
use mila_nn::Residency;

use super::Weights;
use super::output::{Output, grouped};
use super::progress::Progress;
use crate::data::DataSource;

#[derive(Args)]
pub(super) struct Eval {
    /// A run folder, a checkpoint folder, a Hugging Face folder or a hub name
    model: PathBuf,
    /// Text, JSON Lines or .bin files, folders or globs
    #[arg(long, value_name = "PATH", required = true)]
    data: Vec<PathBuf>,
    /// The key of JSON Lines records to read [default: the run's data.field]
    #[arg(long, value_name = "KEY")]
    field: Option<String>,
    /// The tokens of each window [default: the training sequence, else the context up to 1024]
    #[arg(long, value_name = "N")]
    sequence: Option<usize>,
    #[command(flatten)]
    weights: Weights,
}

impl Eval {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        let mut model = self.weights.open(&self.model, Residency::Packed, device)?;
        let sources: Vec<_> = self.data.into_iter().map(DataSource::Path).collect();
        let mut progress = Progress::default();
        let tokens = model.read_data(&sources, self.field.as_deref(), |event| progress.observe(event))?;
        let result = model.evaluate(&tokens, self.sequence)?;
        output.result(&result, || {
            format!(
                "loss {:.4}  perplexity {:.3}  tokens {}",
                result.loss,
                result.perplexity,
                grouped(result.tokens)
            )
        })
    }
}
