//! Inference: an engine with continuous batching, chunked prefill and prefix caching, over a paged KV cache.
//!
//! | File | Job |
//! |---|---|
//! | `engine.rs` | [`Engine`]: adds and removes sequences, finds cached prefixes, and schedules each step |
//! | `prefixes.rs`, `checkpoint.rs` | prefix caching, and checkpoints |
//! | `options.rs` | [`EngineOptions`] |
//! | `sequence.rs` | one sequence's tokens and text, and the rules by which it finishes |
//! | `completion.rs` | [`Update`] and [`Completion`] |
//! | `decoder.rs` | what one model decodes with |
//! | `speculation/` | guessing tokens, by prompt look-up or a draft model, for a step to verify |
//! | `ragged_batch.rs` | one step's input tokens, and the forward pass over them |
//! | `sampling.rs`, `sampler.rs` | the sampling parameters, and choosing tokens from logits on the device |
//! | `constraint/`, `guide.rs` | [`Constraint`]: keeping a text to a schema, a pattern or a list of choices |
//! | `prompt_scores.rs` | the log-probabilities of a prompt's own tokens |
//! | `stop.rs` | stop strings in streamed text |
//! | `chat.rs`, `transcript.rs` | [`Chat`], and applying its template incrementally |
//! | `eval.rs`, `eval_set.rs` | loss, perplexity and KL, with no KV cache |
//! | `scores.rs`, `accuracy.rs` | scoring on any kind of data, and counting right answers |
//! | `choices.rs`, `answers.rs`, `matching.rs`, `preferences.rs` | multiple choice, generated answers, and pairs |
//! | `in_order.rs`, `table.rs` | any number of prompts through the batch, and a table of them |
//! | this file | `complete`, `stream` and `generate`, which each run an engine for one call |
//!
//! The cache itself is [`mila_core::KvCache`].

pub(crate) mod accuracy;
pub(crate) mod answers;
mod chat;
mod checkpoint;
mod choices;
mod completion;
pub(crate) mod constraint;
mod decoder;
mod engine;
pub(crate) mod eval;
pub(crate) mod eval_set;
mod guide;
mod in_order;
pub(crate) mod matching;
mod options;
pub(crate) mod preferences;
mod prefixes;
mod prompt_scores;
mod ragged_batch;
mod sampler;
mod sampling;
pub(crate) mod scores;
mod sequence;
mod speculation;
pub(crate) mod stop;
pub(crate) mod table;
mod transcript;

use std::borrow::BorrowMut;
use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, ensure};
pub use chat::{Chat, Reply};
pub use completion::{Completion, Finish, SequenceId, Token, Update};
pub use constraint::Constraint;
pub use engine::Engine;
pub use options::EngineOptions;
pub(crate) use sampling::Bounds;
pub use sampling::Sampling;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) use sampling::new_seed;
use sequence::Sequence;

use crate::model::LanguageModel;
use crate::tokenizer::Tokenizer;

/// The completions of a batch of prompts, and the time that they took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// One completion for each prompt, in order.
    pub completions: Vec<Completion>,
    /// The seconds spent in prefill, up to each prompt's first new token. Loading and packing are not counted.
    pub prefill_s: f64,
    /// The seconds spent decoding the later tokens.
    pub decode_s: f64,
    /// How many tokens speculative decoding guessed, over all prompts.
    pub guessed: usize,
    /// How many of those guesses were right.
    pub accepted: usize,
}

impl LanguageModel {
    /// The text that follows `prompt`.
    pub fn complete(&mut self, prompt: &str, sampling: &Sampling) -> Result<String> {
        self.stream(prompt, sampling)?.collect()
    }

    /// The text that follows `prompt`, in pieces as it is generated.
    ///
    /// ```
    /// use mila::{LanguageModel, Sampling};
    ///
    /// # let folder = "tests/fixtures/formats/version-1-moe";
    /// let mut model = LanguageModel::open(folder, &mila::default_device()?)?;
    /// for text in model.stream("the cat", &Sampling::default())? {
    ///     print!("{}", text?);
    /// }
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn stream<'a>(
        &'a mut self,
        prompt: &str,
        sampling: &Sampling,
    ) -> Result<impl Iterator<Item = Result<String>> + use<'a>> {
        let prompt = self.encode(prompt)?;
        let mut engine = Engine::new(self, &EngineOptions::for_prompts(1))?;
        let id = engine.add(&prompt, sampling)?;
        let step = move || {
            if engine.is_idle() {
                return None;
            }
            let text = engine
                .step()
                .and_then(|updates| updates.map(Update::checked_text).collect::<Result<String>>());
            if text.is_err() {
                // This leaves the engine idle, so the error is the last item.
                engine.remove(id);
            }
            Some(text)
        };
        Ok(std::iter::from_fn(step).filter(|text| !text.as_ref().is_ok_and(String::is_empty)))
    }

    /// Continues all `prompts` with continuous batching, up to 64 at a time.
    ///
    /// After each token, `on_text` gets the prompt's index and the text that became final, which may be empty. An
    /// error from `on_text` ends the call.
    pub fn generate(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: &Sampling,
        on_text: impl FnMut(usize, &str) -> Result<()>,
    ) -> Result<Generation> {
        Engine::new(self, &EngineOptions::for_prompts(prompts.len()))?.generate(prompts, sampling, on_text)
    }

    /// How many token ids may be sampled: a model's vocabulary can be padded beyond its tokenizer's.
    pub(crate) fn real_vocab(&self) -> usize {
        self.tokenizer().map_or(usize::MAX, Tokenizer::vocab).min(self.model.config().vocab)
    }
}

impl<M: BorrowMut<LanguageModel>> Engine<M> {
    /// Runs `prompts` to their ends, on an idle engine. Each is added when the batch has room.
    ///
    /// Unlike [`step`](Self::step), it does not mix the phases: decoding waits while any prompt is in prefill, so
    /// that the two can be timed apart.
    pub(crate) fn generate(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: &Sampling,
        on_text: impl FnMut(usize, &str) -> Result<()>,
    ) -> Result<Generation> {
        self.generate_with(prompts, sampling, false, on_text, || Ok(()))
    }

    /// Like [`generate`](Self::generate). It calls `after_step` even in prefill, where there is no text yet.
    /// With `seed_each`, each prompt samples with a seed of its own, so that equal prompts get different texts.
    pub(crate) fn generate_with(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: &Sampling,
        seed_each: bool,
        mut on_text: impl FnMut(usize, &str) -> Result<()>,
        mut after_step: impl FnMut() -> Result<()>,
    ) -> Result<Generation> {
        ensure!(!prompts.is_empty(), "there is no prompt to continue");
        for prompt in prompts {
            self.bounds().check(prompt, sampling)?;
        }
        let mut completions = vec![None; prompts.len()];
        let mut waiting = prompts.iter().enumerate();
        let mut running = HashMap::new();
        let mut ended = Vec::with_capacity(self.batch());
        let mut prefill_s = 0.0;
        let mut decode_s = 0.0;
        self.guessed = 0;
        self.accepted = 0;
        loop {
            // Finished sequences are removed after new ones are added, so that those can reuse their prefixes.
            let room = self.batch() + ended.len() - running.len();
            for (index, prompt) in waiting.by_ref().take(room) {
                let own = seed_each.then(|| sampling.with_seed_of(index as u64));
                running.insert(self.add(prompt, own.as_ref().unwrap_or(sampling))?, index);
            }
            for id in ended.drain(..) {
                if let Some(index) = running.remove(&id) {
                    completions[index] = self.remove(id);
                }
            }
            if running.is_empty() {
                break;
            }
            let start = Instant::now();
            let is_prefill = self.is_prefilling();
            let is_scheduled: fn(&Sequence) -> bool =
                if is_prefill { Sequence::is_in_prefill } else { |_| true };
            for update in self.step_where(is_scheduled)? {
                on_text(running[&update.sequence], update.checked_text()?)?;
                if update.finish.is_some() {
                    ended.push(update.sequence);
                }
            }
            let seconds = start.elapsed().as_secs_f64();
            if is_prefill {
                prefill_s += seconds;
            } else {
                decode_s += seconds;
            }
            after_step()?;
        }
        let completions = completions.into_iter().flatten().collect();
        Ok(Generation { completions, prefill_s, decode_s, guessed: self.guessed, accepted: self.accepted })
    }
}
