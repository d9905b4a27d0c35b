//! How tokens are chosen, and when to stop.

use anyhow::{Result, bail, ensure};
use mila_core::ops::SamplerSpec;
use mila_nn::limits;

use crate::LanguageModel;

/// How one sequence's tokens are chosen, and when it ends. The filters apply in the order of their fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most new tokens.
    pub max_tokens: usize,
    /// For each id that the prompt or the new tokens hold, divides a positive logit and multiplies a negative one.
    pub repetition_penalty: f64,
    /// What logits are divided by. 0 always takes the most likely token.
    pub temperature: f64,
    /// Keeps only this many of the most likely tokens, or all if it is 0.
    pub top_k: usize,
    /// Keeps the fewest of the most likely whose probabilities add up to this.
    pub top_p: f64,
    /// Keeps those that are at least this share as likely as the most likely.
    pub min_p: f64,
    /// The same seed and prompt give the same tokens, whatever else is in the batch.
    pub seed: u64,
    /// The text ends before the first of these to appear in it.
    pub stop: Vec<String>,
    /// Ids that end the sequence, besides the model's own end tokens.
    pub end_tokens: Vec<u32>,
    /// Whether to emit the model's own end tokens and carry on.
    pub ignore_eos: bool,
    /// Whether to carry on at the end of the context, from the latest half of it.
    pub slide: bool,
    /// How many of the most likely tokens to report at each step, up to 20.
    pub alternatives: usize,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            max_tokens: 256,
            repetition_penalty: 1.0,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            stop: Vec::new(),
            end_tokens: Vec::new(),
            ignore_eos: false,
            slide: false,
            alternatives: 0,
        }
    }
}

impl Sampling {
    /// Always the most likely token.
    pub fn greedy(max_tokens: usize) -> Self {
        Self { max_tokens, temperature: 0.0, ..Self::default() }
    }

    pub(crate) fn check(&self, model: &LanguageModel) -> Result<()> {
        let Self { top_p, min_p, repetition_penalty: penalty, alternatives, .. } = *self;
        let (vocab, most) = (model.model.config().vocab, SamplerSpec::ALTERNATIVES);
        limits::non_negative(&[("temperature", self.temperature)])?;
        ensure!(top_p > 0.0 && top_p <= 1.0, "`top_p` must be above 0 and at most 1, got {top_p}");
        ensure!((0.0..=1.0).contains(&min_p), "`min_p` must be from 0 to 1, got {min_p}");
        ensure!(
            (0.01..=100.0).contains(&penalty),
            "`repetition_penalty` must be from 0.01 to 100, with 1 for none; got {penalty}"
        );
        ensure!(alternatives <= most, "`alternatives` must be at most {most}, got {alternatives}");
        ensure!(self.stop.iter().all(|stop| !stop.is_empty()), "a stop string is empty; leave it out");
        ensure!(
            self.stop.is_empty() || model.tokenizer().is_some(),
            "the model has no tokenizer, so no text to find a stop string in; give an end token instead"
        );
        if let Some(id) = self.end_tokens.iter().find(|&&id| id as usize >= vocab) {
            bail!("the end token {id} is out of range: the model's vocabulary has {vocab} ids, from 0");
        }
        Ok(())
    }
}
