//! The options that the commands which decode have in common.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use mila_core::{DType, Device};
use mila_nn::Residency;

use super::Weights;
use crate::infer::{Constraint, Sampling, new_seed};
use crate::io::files;
use crate::model::LanguageModel;

/// How tokens are chosen, and when to stop.
#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub(super) struct SamplingFlags {
    /// The most new tokens for each prompt or reply [default: 256; in chat, the model's or 1024]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the most likely token [default: 1; in chat, the model's or 0.7]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Keep only this many of the most likely tokens [default: 0, which keeps all; in chat, the model's]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities add up to this [default: 1; in chat, the model's or 0.9]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Keep the tokens that are at least this share as likely as the most likely [default: 0; in chat, the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f64>,
    /// Above 1, makes the tokens that have occurred less likely [default: 1; in chat, the model's]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,
    /// What a token's logit loses for each time that it was generated, from -2 to 2
    #[arg(long, value_name = "F", allow_negative_numbers = true, default_value_t = 0.0)]
    frequency_penalty: f64,
    /// What a token's logit loses once it was generated, from -2 to 2
    #[arg(long, value_name = "P", allow_negative_numbers = true, default_value_t = 0.0)]
    presence_penalty: f64,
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
    pub fn has_seed(&self) -> bool {
        self.seed.is_some()
    }

    /// Overrides `defaults` with the flags that were given.
    pub fn resolve(self, defaults: Sampling) -> Sampling {
        Sampling {
            max_tokens: self.max_tokens.unwrap_or(defaults.max_tokens),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            seed: self.seed.unwrap_or_else(new_seed),
            stop: self.stop,
            end_tokens: self.end_token,
            slide: self.slide,
            ..defaults
        }
    }
}

/// What the new text must fit.
#[derive(Args)]
#[group(multiple = false)]
#[command(next_help_heading = "Constraints")]
pub(super) struct ConstraintFlags {
    /// Write JSON that fits this JSON Schema: a file, or the schema itself
    #[arg(long, value_name = "SCHEMA")]
    schema: Option<String>,
    /// Write text that this regular expression matches whole
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pattern: Option<String>,
    /// Write one of these texts; repeat it for each
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    choice: Vec<String>,
}

impl ConstraintFlags {
    pub fn compile(&self, model: &LanguageModel) -> Result<Option<Constraint>> {
        let constraint = if let Some(schema) = &self.schema {
            read_schema(schema)
                .and_then(|schema| Constraint::json_schema(model, &schema))
                .context("`--schema`")
        } else if let Some(pattern) = &self.pattern {
            Constraint::pattern(model, pattern).context("`--pattern`")
        } else if !self.choice.is_empty() {
            Constraint::choices(model, &self.choice).context("`--choice`")
        } else {
            return Ok(None);
        };
        constraint.map(Some)
    }
}

fn read_schema(given: &str) -> Result<serde_json::Value> {
    if given.trim_start().starts_with('{') {
        return mila_nn::json::from_text(given);
    }
    mila_nn::json::from_text(&files::read_text(Path::new(given))?).with_context(|| given.to_owned())
}

/// Where guesses at the next tokens come from, and how many a step verifies.
#[derive(Args)]
#[command(next_help_heading = "Speculative decoding")]
pub(super) struct Speculation {
    /// A smaller model with the same tokenizer, which guesses where prompt look-up can't; --weights applies to it too
    #[arg(long, value_name = "MODEL")]
    draft: Option<PathBuf>,
    /// The most guesses that a step verifies, up to 64; 0 turns guessing off [default: 7 on the CPU or with --draft, else 0]
    #[arg(long, value_name = "N")]
    pub draft_tokens: Option<usize>,
}

impl Speculation {
    /// Opens `model` for decoding, with its draft if there is one.
    pub fn open(&self, model: &Path, weights: &Weights, device: &Device) -> Result<LanguageModel> {
        ensure!(
            self.draft.is_none() || self.draft_tokens != Some(0),
            "`--draft-tokens 0` turns guessing off, so `--draft` would go unused; leave one of them out"
        );
        let model = weights.open(model, Residency::Packed, device)?;
        let Some(draft) = &self.draft else { return Ok(model) };
        model.with_draft(weights.open(draft, Residency::Packed, device).context("`--draft`")?)
    }
}

/// The dtype of the KV cache.
#[derive(Args)]
pub(super) struct Cache {
    /// Hold the KV cache as f32, f16 or bf16 [default: f32 beside f32 weights, else 16 bits]
    #[arg(long, value_name = "TYPE", value_parser = cache_type)]
    pub cache: Option<DType>,
}

pub(super) fn cache_type(name: &str) -> Result<DType> {
    let mut known = [DType::F32, DType::F16, DType::BF16].into_iter();
    known
        .find(|dtype| dtype.to_string().eq_ignore_ascii_case(name))
        .context("the cache holds f32, f16 or bf16")
}
