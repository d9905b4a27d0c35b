//! The options that the commands which decode have in common.

use anyhow::{Context, Result};
use clap::Args;
use mila_core::DType;

use crate::Sampling;
use crate::generate::new_seed;

/// How tokens are chosen, and when to stop.
#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub(super) struct SamplingFlags {
    /// The most new tokens for each prompt or reply
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// 0 always takes the most likely token
    #[arg(long, value_name = "T", default_value_t = 1.0, allow_negative_numbers = true)]
    temperature: f64,
    /// Keep only this many of the most likely tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: usize,
    /// Keep the fewest tokens whose probabilities add up to this
    #[arg(long, value_name = "P", default_value_t = 1.0, allow_negative_numbers = true)]
    top_p: f64,
    /// Keep the tokens that are at least this share as likely as the most likely
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true)]
    min_p: f64,
    /// Above 1, makes the tokens that have occurred less likely
    #[arg(long, value_name = "R", default_value_t = 1.0, allow_negative_numbers = true)]
    repetition_penalty: f64,
    /// Makes sampling repeatable [default: a new one each time]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End before this text; repeat it for more
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// End at this id too; repeat it for more
    #[arg(long, value_name = "ID")]
    end_token: Vec<u32>,
    /// At the end of the context, carry on from the latest half of it
    #[arg(long)]
    slide: bool,
}

impl SamplingFlags {
    pub fn resolve(self) -> Sampling {
        let Self { max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, stop, slide, .. } = self;
        Sampling {
            max_tokens,
            repetition_penalty,
            temperature,
            top_k,
            top_p,
            min_p,
            seed: self.seed.unwrap_or_else(new_seed),
            stop,
            end_tokens: self.end_token,
            slide,
            ..Sampling::default()
        }
    }
}

/// How keys and values are held.
#[derive(Args)]
pub(super) struct Cache {
    /// Hold keys and values as f32, f16 or bf16 [default: f32 beside f32 weights, else 16 bits]
    #[arg(long, value_name = "TYPE", value_parser = cache_type)]
    pub cache: Option<DType>,
}

fn cache_type(name: &str) -> Result<DType> {
    let mut known = [DType::F32, DType::F16, DType::BF16].into_iter();
    known
        .find(|dtype| dtype.to_string().eq_ignore_ascii_case(name))
        .context("the cache holds f32, f16 or bf16")
}
