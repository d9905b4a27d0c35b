//! Continuing prompts: the engine, and the short ways to use it.

mod chat;
mod engine;
mod feed;
mod sampler;
mod sampling;
mod sequence;
mod stop;

use std::borrow::BorrowMut;
use std::time::Instant;

use anyhow::{Result, ensure};
pub use chat::{Chat, Reply};
pub use engine::{Engine, EngineOptions};
pub use sampling::Sampling;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) use sampling::new_seed;
pub(crate) use sampling::{Bounds, Preferred};
pub use sequence::{Completion, Finish, SequenceId, Token, Update};

use crate::{LanguageModel, Tokenizer};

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

impl LanguageModel {
    /// The text that follows `prompt`.
    pub fn complete(&mut self, prompt: &str, sampling: &Sampling) -> Result<String> {
        self.stream(prompt, sampling)?.collect()
    }

    /// The text that follows `prompt`, in pieces as it is made.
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
        let mut engine = Engine::new(self, &EngineOptions { batch: 1, ..EngineOptions::default() })?;
        let id = engine.add(&prompt, sampling)?;
        let step = move || {
            let text = (!engine.is_idle()).then(|| {
                engine.step().map(|updates| updates.map(|update| update.text).collect::<String>())
            })?;
            Some(text.inspect_err(|_| drop(engine.remove(id))))
        };
        Ok(std::iter::from_fn(step).filter(|text| !text.as_ref().is_ok_and(String::is_empty)))
    }

    /// Continues all `prompts` as one batch. After each token, `on_text` gets the prompt's index and the text
    /// that became certain, which may be none; an error from it ends the call.
    pub fn generate(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: &Sampling,
        on_text: impl FnMut(usize, &str) -> Result<()>,
    ) -> Result<Generation> {
        let options = EngineOptions { batch: prompts.len().max(1), ..EngineOptions::default() };
        Engine::new(self, &options)?.generate(prompts, sampling, on_text)
    }

    /// The ids that may be chosen: a model's vocabulary can be padded beyond its tokenizer's.
    fn real_vocab(&self) -> usize {
        self.tokenizer().map_or(usize::MAX, Tokenizer::vocab).min(self.model.config().vocab)
    }
}

impl<M: BorrowMut<LanguageModel>> Engine<M> {
    /// Runs `prompts` to their ends, on an idle engine. All are read before any is continued, so that the two
    /// phases are timed apart.
    pub(crate) fn generate(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: &Sampling,
        mut on_text: impl FnMut(usize, &str) -> Result<()>,
    ) -> Result<Generation> {
        ensure!(!prompts.is_empty(), "there is no prompt to continue");
        let ids = prompts.iter().map(|prompt| self.add(prompt, sampling)).collect::<Result<Vec<_>>>()?;
        let mut show = |update: Update<'_>| on_text((update.sequence.0 - ids[0].0) as usize, update.text);
        let start = Instant::now();
        while self.is_prefilling() {
            self.step_of(|sequence| !sequence.has_begun())?.try_for_each(&mut show)?;
        }
        let prefill_s = start.elapsed().as_secs_f64();
        while !self.is_idle() {
            self.step()?.try_for_each(&mut show)?;
        }
        let decode_s = start.elapsed().as_secs_f64() - prefill_s;
        let completions = ids.iter().filter_map(|&id| self.remove(id)).collect();
        Ok(Generation { completions, prefill_s, decode_s })
    }
}
