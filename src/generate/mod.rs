//! Continuing prompts from the KV cache.

mod sampler;
mod stepper;

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use mila_core::Random;
use mila_core::ops::Pick;
use sampler::Sampler;
pub use sampler::Sampling;
use serde::Serialize;
use stepper::Stepper;

use crate::{LanguageModel, TextStream, Tokenizer};

/// The new tokens that memory is set aside for at the start; a longer reply grows it between steps.
const RESERVED_TOKENS: usize = 1024;

/// Why a completion ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// It has `max_tokens` tokens.
    Length,
    /// The model chose an end token, which is not part of it.
    Eos,
    /// Together with its prompt, it fills the model's context.
    Context,
}

/// The new tokens of one prompt.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// Their text; empty if the model has no tokenizer.
    pub text: String,
    /// Their ids.
    pub ids: Vec<u32>,
    /// The log-probability of each, under the raw logits.
    pub logprobs: Vec<f32>,
    /// Why it ended.
    pub finish: Finish,
}

/// What a batch of prompts came to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// One for each prompt, in order.
    pub completions: Vec<Completion>,
    /// The seconds until every prompt had its first token, without loading and packing.
    pub prefill_s: f64,
    /// The seconds from then on.
    pub decode_s: f64,
}

struct Sequence {
    /// The prompt, and then the new tokens. Those that the cache lacks are fed next.
    tokens: Vec<u32>,
    prompt: usize,
    logprobs: Vec<f32>,
    stream: Option<TextStream>,
    text: String,
    finish: Option<Finish>,
}

impl Sequence {
    fn limit(&self, sampling: &Sampling, context: usize) -> Option<Finish> {
        let full = (self.tokens.len() >= context).then_some(Finish::Context);
        (self.logprobs.len() >= sampling.max_tokens).then_some(Finish::Length).or(full)
    }
}

impl LanguageModel {
    /// The text that follows `prompt`.
    pub fn complete(&mut self, prompt: &str, sampling: &Sampling) -> Result<String> {
        let generation = self.generate(&[self.encode(prompt)?], sampling, |_, _| Ok(()))?;
        Ok(generation.completions.into_iter().map(|completion| completion.text).collect())
    }

    /// Continues all `prompts` as one batch. After each token, `on_text` gets the prompt's index and the text
    /// that became whole, which may be none; an error from it ends the call.
    pub fn generate(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: &Sampling,
        mut on_text: impl FnMut(usize, &str) -> Result<()>,
    ) -> Result<Generation> {
        sampling.check()?;
        ensure!(!prompts.is_empty(), "there is no prompt to continue");
        let (vocab, context) = (self.model.config().vocab, self.model.config().context);
        let mut sequences =
            prompts.iter().map(|prompt| self.start(prompt, sampling)).collect::<Result<Vec<_>>>()?;
        let mut stepper = Stepper::new(&mut self.model, &sequences)?;
        let mut sampler = Sampler::new(&stepper.logits, self.tokenizer().map_or(vocab, Tokenizer::vocab))?;
        for (index, sequence) in sequences.iter().enumerate() {
            stepper.cache.reserve(index, sequence.tokens.capacity().min(context))?;
        }

        let mut seconds = [0.0; 2];
        for (prefilling, seconds) in [true, false].into_iter().zip(&mut seconds) {
            let start = Instant::now();
            while stepper
                .step(&mut self.model, &sequences, |sequence| !prefilling || sequence.logprobs.is_empty())?
            {
                let random = Random::new(sampling.seed);
                let uniforms =
                    stepper.finished().map(|index| random.uniform(sequences[index].logprobs.len() as u64));
                let picks = sampler.choose(&stepper.logits, sampling, uniforms)?;
                for (index, &Pick { id, logprob }) in stepper.finished().zip(picks) {
                    let sequence = &mut sequences[index];
                    let shown = sequence.text.len();
                    if self.text.end_tokens.contains(&id) && !sampling.ignore_eos {
                        sequence.finish = Some(Finish::Eos);
                    } else {
                        sequence.tokens.push(id);
                        sequence.logprobs.push(logprob);
                        sequence.text.extend(sequence.stream.as_mut().map(|stream| stream.push(id)));
                        sequence.finish = sequence.limit(sampling, context);
                    }
                    sequence
                        .text
                        .extend(sequence.finish.and(sequence.stream.as_mut()).map(TextStream::finish));
                    on_text(index, &sequence.text[shown..])?;
                }
            }
            *seconds = start.elapsed().as_secs_f64();
        }
        let complete = |mut sequence: Sequence| Completion {
            ids: sequence.tokens.split_off(sequence.prompt),
            text: sequence.text,
            logprobs: sequence.logprobs,
            finish: sequence.finish.unwrap_or(Finish::Length),
        };
        Ok(Generation {
            completions: sequences.into_iter().map(complete).collect(),
            prefill_s: seconds[0],
            decode_s: seconds[1],
        })
    }

    fn start(&self, prompt: &[u32], sampling: &Sampling) -> Result<Sequence> {
        let (vocab, context, len) = (self.model.config().vocab, self.model.config().context, prompt.len());
        ensure!(len > 0, "a prompt is empty; give at least one token to continue");
        ensure!(
            len <= context,
            "a prompt has {len} tokens, more than the model's context of {context}; shorten it"
        );
        if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocab) {
            bail!("the prompt holds id {id}, but the model's vocabulary has {vocab} ids, from 0");
        }
        let room = sampling.max_tokens.min(RESERVED_TOKENS);
        let mut sequence = Sequence {
            tokens: Vec::with_capacity(len + room),
            prompt: len,
            logprobs: Vec::with_capacity(room),
            stream: self.tokenizer().map(|tokenizer| TextStream::new(tokenizer, prompt)),
            text: String::with_capacity(16 * room),
            finish: None,
        };
        sequence.tokens.extend(prompt);
        sequence.finish = sequence.limit(sampling, context);
        Ok(sequence)
    }
}
