//! `mila eval`

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use mila_core::Device;
use mila_nn::Residency;

use super::Weights;
use super::output::{Output, grouped};
use super::progress::Progress;
use crate::app::config::Config;
use crate::data::DataSource;
use crate::infer::eval::EvalOptions;

#[derive(Args)]
pub(super) struct Eval {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name
    model: PathBuf,
    /// Text, CSV, JSON, Parquet or .bin files, folders or globs
    #[arg(long, value_name = "PATH", required = true)]
    data: Vec<PathBuf>,
    /// The key of records to read [default: the run's data.field]
    #[arg(long, value_name = "KEY")]
    field: Option<String>,
    /// Change how the data is read, as in data.too_long=skip [default: as the run read its own]
    #[arg(long, value_name = "data.KEY=VALUE")]
    set: Vec<String>,
    /// The tokens of each window [default: the training sequence, else the context up to 1024]
    #[arg(long, value_name = "N")]
    sequence: Option<usize>,
    #[command(flatten)]
    weights: Weights,
}

impl Eval {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        if let Some(other) = self.set.iter().find(|change| {
            !["field", "columns", "too_long", "encoding"]
                .iter()
                .any(|key| change.trim_start().starts_with(&format!("data.{key}")))
        }) {
            bail!(
                "`--set {other}` does not apply; `eval` takes data.field, data.columns, data.too_long and data.encoding"
            );
        }
        let mut model = self.weights.open(&self.model, Residency::Packed, device)?;
        let mut data = model.data_config();
        // A new field or new columns replace both of the run's, as either one decides which text has a loss.
        if self.field.is_some()
            || self
                .set
                .iter()
                .any(|change| change.starts_with("data.field=") || change.starts_with("data.columns="))
        {
            data.columns.clear();
            data.field = self.field;
        }
        let mut data = Config { data, ..Config::default() }.changed(&self.set)?.data;
        data.train = self.data.into_iter().map(DataSource::Path).collect();
        let mut progress = Progress::default();
        let tokens = model.read_data_with(&data, |event| progress.observe(event))?;
        let options = EvalOptions { sequence: self.sequence, too_long: Some(data.too_long) };
        let result = model.evaluate_with(&tokens, &options, move |event| progress.observe(event))?;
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
