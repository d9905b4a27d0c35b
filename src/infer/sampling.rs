//! How tokens are chosen, and when to stop.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use mila_core::Random;
use mila_core::ops::SamplerSpec;
use mila_nn::limits;

use super::Constraint;
use crate::formats::generation::Preferred;
use crate::model::LanguageModel;
use crate::tokenizer::ChatTemplate;

/// The sampling parameters of one sequence, and when it ends. The filters apply in the order of their fields.
///
/// ```
/// let mut sampling = mila::Sampling::default();
/// sampling.temperature = 0.8;
/// sampling.top_p = 0.9;
/// sampling.seed = 1;
/// sampling.stop.push("\n\n".into());
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most new tokens.
    pub max_tokens: usize,
    /// For each id that the prompt or the new tokens hold, divides a positive logit and multiplies a negative one.
    pub repetition_penalty: f64,
    /// What an id's logit loses for each time that it is among the new tokens, from -2 to 2.
    pub frequency_penalty: f64,
    /// What an id's logit loses once it is among the new tokens, from -2 to 2.
    pub presence_penalty: f64,
    /// What is added to the logits of these ids, from -100 to 100.
    pub logit_bias: BTreeMap<u32, f64>,
    /// Keeps only the tokens with which the text can still fit a schema, a pattern or a list of choices.
    pub constraint: Option<Constraint>,
    /// What logits are divided by. 0 is greedy decoding, which always takes the most likely token.
    pub temperature: f64,
    /// Keeps only this many of the most likely tokens, or all if it is 0.
    pub top_k: usize,
    /// Nucleus sampling: keeps the smallest set of most likely tokens whose probabilities add up to this.
    pub top_p: f64,
    /// Keeps the tokens whose probability is at least this fraction of the most likely token's.
    pub min_p: f64,
    /// The same seed and prompt give the same tokens, whatever else is in the batch.
    pub seed: u64,
    /// Stop strings. The text ends before the first one to appear in it.
    pub stop: Vec<String>,
    /// Ids that end the sequence, besides the model's own end tokens.
    pub end_tokens: Vec<u32>,
    /// Whether to emit the model's own end tokens and carry on.
    pub ignore_eos: bool,
    /// Whether to shift a full context and carry on: any BOS token and the latest half stay, and are prefilled again.
    pub slide: bool,
    /// How many of the most likely tokens to report at each step, up to 20.
    pub alternatives: usize,
    /// Whether to also give the log-probability of each prompt token after the first. Such a prompt is computed whole,
    /// without prefix caching.
    pub prompt_logprobs: bool,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            max_tokens: 256,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: BTreeMap::new(),
            constraint: None,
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
            prompt_logprobs: false,
        }
    }
}

impl Sampling {
    /// Greedy decoding: always the most likely token.
    pub fn greedy(max_tokens: usize) -> Self {
        Self { max_tokens, temperature: 0.0, ..Self::default() }
    }

    /// What `mila chat` samples with, where [the model](LanguageModel::sampling) does not say: up to 1,024 tokens, at a
    /// temperature of 0.7 and a `top_p` of 0.9.
    pub fn for_chat() -> Self {
        Self { max_tokens: 1024, temperature: 0.7, top_p: 0.9, ..Self::default() }
    }

    /// Adds the ids that end a chat reply to the end tokens, unless `ignore_eos` is set.
    pub(crate) fn end_with_turn(&mut self, reply_ends: &[u32]) {
        if !self.ignore_eos {
            self.end_tokens.extend(reply_ends);
        }
    }

    /// A copy with a seed that follows from its own and from `number`, for one of several prompts.
    pub(super) fn with_seed_of(&self, number: u64) -> Self {
        Self { seed: Random::new(self.seed).fork(number).key(), ..self.clone() }
    }

    /// Whether a penalty depends on how often each id is among the new tokens.
    pub(super) fn counts_tokens(&self) -> bool {
        self.frequency_penalty != 0.0 || self.presence_penalty != 0.0
    }

    pub(crate) fn check(&self, bounds: Bounds) -> Result<()> {
        let Bounds { vocab, real_vocab, has_tokenizer, .. } = bounds;
        let Self { top_p, min_p, repetition_penalty: penalty, alternatives, .. } = *self;
        let most = SamplerSpec::ALTERNATIVES;
        limits::non_negative(&[("temperature", self.temperature)])?;
        ensure!(top_p > 0.0 && top_p <= 1.0, "`top_p` must be above 0 and at most 1, got {top_p}");
        ensure!((0.0..=1.0).contains(&min_p), "`min_p` must be from 0 to 1, got {min_p}");
        ensure!(
            (0.01..=100.0).contains(&penalty),
            "`repetition_penalty` must be from 0.01 to 100, with 1 for none; got {penalty}"
        );
        for (name, value) in [("frequency", self.frequency_penalty), ("presence", self.presence_penalty)] {
            ensure!((-2.0..=2.0).contains(&value), "`{name}_penalty` must be from -2 to 2, got {value}");
        }
        for (&id, bias) in &self.logit_bias {
            ensure!(
                (id as usize) < real_vocab,
                "`logit_bias` has the id {id}, but the model's vocabulary has {real_vocab} ids, from 0"
            );
            ensure!(
                (-100.0..=100.0).contains(bias),
                "`logit_bias` must be from -100 to 100, got {bias} for id {id}"
            );
        }
        ensure!(alternatives <= most, "`alternatives` must be at most {most}, got {alternatives}");
        ensure!(self.stop.iter().all(|stop| !stop.is_empty()), "a stop string is empty; leave it out");
        ensure!(
            self.stop.is_empty() || has_tokenizer,
            "the model has no tokenizer, so no text to find a stop string in; give an end token instead"
        );
        if let Some(id) = self.end_tokens.iter().find(|&&id| id as usize >= vocab) {
            bail!("the end token {id} is out of range: the model's vocabulary has {vocab} ids, from 0");
        }
        Ok(())
    }
}

impl LanguageModel {
    /// The sampling parameters in the model's `generation_config.json`, with the rest taken from `otherwise`.
    /// `mila chat` and the server use them as their defaults.
    pub fn sampling(&self, otherwise: Sampling) -> Result<Sampling> {
        let own = Preferred::of(&self.text)?;
        Ok(Sampling {
            max_tokens: own.max_new_tokens.unwrap_or(otherwise.max_tokens),
            temperature: own.temperature.unwrap_or(otherwise.temperature),
            top_k: own.top_k.unwrap_or(otherwise.top_k),
            top_p: own.top_p.unwrap_or(otherwise.top_p),
            min_p: own.min_p.unwrap_or(otherwise.min_p),
            repetition_penalty: own.repetition_penalty.unwrap_or(otherwise.repetition_penalty),
            ..otherwise
        })
    }

    /// The token ids that end a reply in `template`, less any outside the model's vocabulary.
    pub(crate) fn reply_ends(&self, template: &ChatTemplate) -> Vec<u32> {
        let ends = self.tokenizer().map(|tokenizer| template.reply_ends(tokenizer)).unwrap_or_default();
        ends.into_iter().filter(|&id| (id as usize) < self.model.config().vocab).collect()
    }
}

/// A random seed, which differs at every call.
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) fn new_seed() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

/// The model's limits, against which a prompt and its sampling parameters are checked.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub context: usize,
    vocab: usize,
    /// The ids that can be sampled, without any that only pad the vocabulary.
    real_vocab: usize,
    has_tokenizer: bool,
}

impl Bounds {
    pub fn of(model: &LanguageModel) -> Self {
        let config = model.model.config();
        Self {
            context: config.context,
            vocab: config.vocab,
            real_vocab: model.real_vocab(),
            has_tokenizer: model.tokenizer().is_some(),
        }
    }

    pub fn check(self, prompt: &[u32], sampling: &Sampling) -> Result<()> {
        let vocab = if sampling.prompt_logprobs { self.real_vocab } else { self.vocab };
        let context = self.context;
        let len = prompt.len();
        sampling.check(self)?;
        ensure!(len > 0, "a prompt is empty; give at least one token to continue");
        ensure!(
            len <= context || sampling.slide,
            "a prompt has {len} tokens, more than the model's context of {context}; shorten it, or let the context slide"
        );
        ensure!(
            len <= context || !sampling.prompt_logprobs,
            "a prompt has {len} tokens, and only those within the context of {context} can be scored; shorten it"
        );
        // Each turn of a chat checks the whole prompt. Counting vectorizes and searching does not, so count first.
        let is_outside = |id: &&u32| **id >= vocab as u32;
        if prompt.iter().map(|id| u32::from(is_outside(&id))).sum::<u32>() > 0
            && let Some(id) = prompt.iter().find(is_outside)
        {
            bail!("the prompt holds id {id}, but the model's vocabulary has {vocab} ids, from 0");
        }
        Ok(())
    }
}
