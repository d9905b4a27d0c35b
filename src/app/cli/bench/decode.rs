//! `mila bench decode`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mila_core::Device;
use mila_nn::Residency;

use crate::app::bench::{self, DecodeWorkload};
use crate::app::cli::Weights;
use crate::app::cli::output::Output;
use crate::app::cli::sampling::Cache;
use crate::io::show::show_bytes;

#[derive(Args)]
pub(in crate::app::cli) struct Decode {
    /// A run or checkpoint folder, a Hugging Face or PEFT folder, a GGUF file or a hub name
    model: PathBuf,
    /// The sequences that run at once
    #[arg(long, value_name = "N", default_value_t = 1)]
    batch: usize,
    /// The tokens of each prompt [default: 256, or what a short context has room for]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<usize>,
    /// The decoding steps that follow [default: 64, or half of a short context]
    #[arg(long, value_name = "N")]
    new_tokens: Option<usize>,
    /// How often to time it; the rates are the medians
    #[arg(long, value_name = "N", default_value_t = 3)]
    runs: usize,
    #[command(flatten)]
    weights: Weights,
    #[command(flatten)]
    cache: Cache,
}

impl Decode {
    pub fn run(self, device: &Device, output: Output) -> Result<()> {
        let mut model = self.weights.open(&self.model, Residency::Packed, device)?;
        let usual = DecodeWorkload::default();
        let context = model.model().config().context;
        let new_tokens = self.new_tokens.unwrap_or(usual.new_tokens.min(context.div_ceil(2)));
        let prompt_tokens =
            self.prompt_tokens.unwrap_or(context.saturating_sub(new_tokens).clamp(1, usual.prompt_tokens));
        let batch = self.batch;
        let runs = self.runs;
        let cache = self.cache.cache;
        let rates =
            bench::decode(&mut model, &DecodeWorkload { batch, prompt_tokens, new_tokens, runs, cache })?;
        output.result(&rates, || {
            let [weights, cache, bandwidth] =
                [rates.step_weight_bytes, rates.step_cache_bytes, rates.bandwidth_bytes_per_s as usize].map(show_bytes);
            format!(
                "prefill {:9.1} tokens/s over {batch} x {prompt_tokens} tokens\n\
                 decode  {:9.1} tokens/s over {batch} x {new_tokens} tokens\n\
                 A step reads {weights} of weights and {cache} of cache, at {:.0}% of {device}'s {bandwidth}/s",
                rates.prefill_tokens_per_s,
                rates.decode_tokens_per_s,
                100.0 * rates.bandwidth_share,
            )
        })
    }
}
