//! Continuing prompts: the engine, and the short ways to use it.

mod chat;
mod engine;
pub(crate) mod eval;
mod feed;
mod sampler;
mod sampling;
mod sequence;
mod stop;
mod transcript;

use std::borrow::BorrowMut;
use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, ensure};
pub use chat::{Chat, Reply};
pub use engine::{Engine, EngineOptions};
pub(crate) use sampling::Bounds;
pub use sampling::Sampling;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) use sampling::new_seed;
pub use sequence::{Completion, Finish, SequenceId, Token, Update};

use crate::model::LanguageModel;
use crate::tokenizer::Tokenizer;

/// What a batch of prompts came to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// One for each prompt, in order.
    pub completions: Vec<Completion>,
    /// The seconds spent on the prompts, up to the first token of each, without loading and packing.
    pub prefill_s: f64,
    /// The seconds spent on the later tokens.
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

    /// Continues all `prompts` in one running batch, of up to 64 at a time. After each token, `on_text` gets the prompt's index and the text
    /// that became certain, which may be none; an error from it ends the call.
    pub fn generate(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: &Sampling,
        on_text: impl FnMut(usize, &str) -> Result<()>,
    ) -> Result<Generation> {
        Engine::new(self, &EngineOptions::for_prompts(prompts.len()))?.generate(prompts, sampling, on_text)
    }

    /// The ids that may be chosen: a model's vocabulary can be padded beyond its tokenizer's.
    fn real_vocab(&self) -> usize {
        self.tokenizer().map_or(usize::MAX, Tokenizer::vocab).min(self.model.config().vocab)
    }
}

impl EngineOptions {
    /// For a number of prompts that are all known. A larger batch would only hold more of their caches at once.
    pub(crate) fn for_prompts(count: usize) -> Self {
        Self { batch: count.clamp(1, 64), ..Self::default() }
    }
}

impl<M: BorrowMut<LanguageModel>> Engine<M> {
    /// Runs `prompts` to their ends, on an idle engine. Each joins when the batch has room, and is read before any is
    /// continued, so that the two phases are timed apart.
    pub(crate) fn generate(
        &mut self,
        prompts: &[Vec<u32>],
        sampling: &Sampling,
        mut on_text: impl FnMut(usize, &str) -> Result<()>,
    ) -> Result<Generation> {
        ensure!(!prompts.is_empty(), "there is no prompt to continue");
        prompts.iter().try_for_each(|prompt| self.bounds().check(prompt, sampling))?;
        let mut completions = vec![None; prompts.len()];
        let mut waiting = prompts.iter().enumerate();
        let mut running = HashMap::new();
        let mut ended = Vec::with_capacity(self.batch());
        let mut seconds = [0.0; 2];
        loop {
            // Those that have ended leave only now, so that a new prompt can share their caches.
            let room = self.batch() + ended.len() - running.len();
            for (index, prompt) in waiting.by_ref().take(room) {
                running.insert(self.add(prompt, sampling)?, index);
            }
            for id in ended.drain(..) {
                running.remove(&id).into_iter().for_each(|index| completions[index] = self.remove(id));
            }
            if running.is_empty() {
                break;
            }
            let start = Instant::now();
            let is_prefill = self.is_prefilling();
            for update in
                self.step_of(if is_prefill { |sequence| !sequence.has_begun() } else { |_| true })?
            {
                on_text(running[&update.sequence], update.text)?;
                ended.extend(update.finish.map(|_| update.sequence));
            }
            seconds[usize::from(!is_prefill)] += start.elapsed().as_secs_f64();
        }
        let [prefill_s, decode_s] = seconds;
        Ok(Generation { completions: completions.into_iter().flatten().collect(), prefill_s, decode_s })
    }
}
