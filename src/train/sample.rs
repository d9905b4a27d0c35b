//! Samples of what a model in training writes.

use anyhow::{Context, Result};

use super::Trained;
use crate::{Completion, Engine, EngineOptions, LanguageModel, Sampling};

impl LanguageModel {
    /// Continues `prompts` among the likeliest tokens, and within the positions that are trained.
    pub(crate) fn sample(&mut self, prompts: &[Vec<u32>], sampling: Sampling) -> Result<Vec<Completion>> {
        let seed = self.run.as_ref().map_or(0, |run| run.train.seed);
        let sampling = Sampling { top_k: 40, seed, slide: true, ..sampling };
        let (batch, context) = (prompts.len().min(8), Some(self.default_sequence()));
        let mut engine = Engine::new(self, &EngineOptions { batch, context, ..EngineOptions::default() })?;
        Ok(engine.generate(prompts, &sampling, |_, _| Ok(()))?.completions)
    }
}

impl Trained {
    /// The start of the training data and up to `max_tokens` that the model adds to it, as `mila train` prints at
    /// its end. The model needs a tokenizer.
    pub fn sample(&mut self, max_tokens: usize) -> Result<String> {
        let tokenizer =
            self.model.tokenizer().context("the model has no tokenizer, so it writes no text")?.clone();
        let sampling =
            Sampling { max_tokens, temperature: 0.8, ignore_eos: !self.answers, ..Sampling::default() };
        let completions = self.model.sample(std::slice::from_ref(&self.opening), sampling)?;
        Ok(tokenizer.decode(&[&self.opening[..], &completions[0].ids].concat()))
    }
}
