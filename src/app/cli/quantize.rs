//! `mila quantize`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mila_core::Device;
use mila_core::quantize::Format;
use mila_nn::Residency;
use serde_json::json;

use super::export::better_checkpoint;
use super::output::{Output, duration, grouped, note};
use super::progress::Progress;
use super::reading::Reading;
use super::{Weights, hints};
use crate::io::show::show_bytes;
use crate::quantize::QuantizeOptions;

#[derive(Args)]
pub(super) struct Quantize {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name
    model: PathBuf,
    /// The integers to round to, from int2 to int8; for GGUF, int4 or int8
    #[arg(long, value_name = "W", value_parser = hints::weights, default_value = "int4")]
    weights: Format,
    /// Where to write it: a new or empty folder, or a new file that ends in .gguf
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Text or records like those that the model will see [default: text that the model samples itself]
    #[arg(long, value_name = "PATH")]
    data: Vec<PathBuf>,
    #[command(flatten)]
    reading: Reading,
    /// About the tokens to calibrate on; the time grows with them
    #[arg(long, value_name = "N", default_value_t = QuantizeOptions::default().tokens)]
    tokens: usize,
    /// The passes over them that distil the original into the rounded model, or 0 for none
    #[arg(long, value_name = "N", default_value_t = QuantizeOptions::default().distill_epochs)]
    distill_epochs: usize,
    /// Decides the text that is sampled
    #[arg(long, value_name = "N", default_value_t = QuantizeOptions::default().seed)]
    seed: u64,
}

/// A model that is sure of its answers has a KL that four decimals would hide.
fn show_kl(kl: f64) -> String {
    if kl < 0.001 { format!("{kl:.1e}") } else { format!("{kl:.4}") }
}

impl Quantize {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        let Self { weights, tokens, distill_epochs, seed, .. } = self;
        self.reading.check("quantize")?;
        let model = Weights { weights: None }.open(&self.model, Residency::OnDisk, device)?;
        better_checkpoint(&self.model).inspect(|text| note(text));
        let data = self.reading.config(&model, self.data)?;
        let options = QuantizeOptions { weights, data, tokens, distill_epochs, seed };
        let mut progress = Progress::default();
        let quantized = model.quantize(&self.out, &options, move |event| progress.observe(event))?;
        let out = self.out.display().to_string();
        let mut result = json!(quantized);
        result["out"] = out.clone().into();
        output.result(&result, || {
            format!(
                "Wrote {} of weights to {out} in {}\nOn {} held-out tokens: kl {} (plain rounding {})  top1_agreement {:.1}%",
                show_bytes(quantized.weight_bytes),
                duration(quantized.elapsed_s),
                grouped(quantized.tokens),
                show_kl(quantized.kl),
                show_kl(quantized.plain_kl),
                100.0 * quantized.top1_agreement
            )
        })
    }
}
