//! One sequence in the engine: its tokens, its text, and the rules by which it ends.

use mila_core::Random;
use mila_core::ops::Pick;
use serde::Serialize;

use super::Sampling;
use super::sampler::{IdSet, Request};
use super::stop::Text;
use crate::model::LanguageModel;
use crate::tokenizer::files::SOURCE_CONFIG;
use crate::tokenizer::{TextStream, Tokenizer, token_text};

/// The new tokens that memory is set aside for at the start; a longer reply grows it between steps.
const RESERVED_TOKENS: usize = 512;

/// Names a sequence within its [`Engine`](super::Engine). Later ones are greater, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub(super) u64);

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// It has `max_tokens` tokens.
    Length,
    /// The model chose an end token, which is not part of it.
    Eos,
    /// Its text came to a stop string. That is not part of the text, but its tokens are among the ids.
    Stop,
    /// Together with its prompt, it fills the context.
    Context,
    /// It was removed before it had ended.
    Cancelled,
}

/// An id, with its log-probability under the raw logits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Token {
    /// Its place in the vocabulary.
    pub id: u32,
    /// The natural logarithm of its probability, before any penalty, temperature or filter.
    pub logprob: f32,
}

/// What one step did for one sequence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// Whose it is.
    pub sequence: SequenceId,
    /// The new token. There is none if the sequence ended without one, as it does at an end token.
    pub token: Option<Token>,
    /// The likeliest tokens in its place, best first, as many as were asked for.
    pub alternatives: &'a [Token],
    /// The text that is now certain. Part of a character or of a stop string is held back, so it may be empty.
    pub text: &'a str,
    /// Set in a sequence's last update.
    pub finish: Option<Finish>,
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
    /// For each, the likeliest tokens in its place. It is empty unless they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub alternatives: Vec<Vec<Token>>,
    /// Why it ended.
    pub finish: Finish,
    /// The prompt's tokens that were taken from another sequence's cache, and not computed again.
    #[serde(skip)]
    pub reused: usize,
}

pub(super) struct Sequence {
    pub id: SequenceId,
    /// Its number in the cache.
    pub slot: usize,
    pub reused: usize,
    pub finish: Option<Finish>,
    /// Whether it has anything to report that no step has reported yet.
    pub pending: bool,
    /// Whether steps pass it over, and give its place in the batch to the next.
    pub paused: bool,
    sampling: Sampling,
    context: usize,
    /// The prompt and then the new tokens, less those that the context has slid past.
    window: Vec<u32>,
    /// How many tokens at its start mark the beginning of a text. They stay when it slides.
    opening: usize,
    /// The new tokens.
    ids: Vec<u32>,
    seen: IdSet,
    logprobs: Vec<f32>,
    /// `[new tokens, alternatives]`
    alternatives: Vec<Token>,
    latest: Option<Token>,
    stream: Option<TextStream>,
    text: Text,
}

/// The length of the beginning of text (BOS) that `prompt` starts with: what the tokenizer puts before a prompt, or the
/// token that the model declares, which a chat template may spell.
fn opening_length(prompt: &[u32], model: &LanguageModel) -> usize {
    let in_config =
        || model.text.companion_json(SOURCE_CONFIG).ok()?["bos_token_id"].as_u64()?.try_into().ok();
    let in_settings = || {
        let settings = model.text.tokenizer_settings().ok()?;
        model.tokenizer()?.single_id(token_text(settings.get("bos_token")?)?)
    };
    let added = model.tokenizer().map(Tokenizer::bos_ids).unwrap_or_default();
    let openings = [added, Vec::from_iter(in_config()), Vec::from_iter(in_settings())];
    openings.iter().filter(|opening| prompt.starts_with(opening)).map(Vec::len).max().unwrap_or(0)
}

impl Sequence {
    pub fn new(
        (id, slot): (SequenceId, usize),
        prompt: &[u32],
        sampling: &Sampling,
        model: &LanguageModel,
        context: usize,
    ) -> Self {
        let room = sampling.max_tokens.min(RESERVED_TOKENS);
        let mut sampling = sampling.clone();
        sampling.end_tokens.extend(model.text.end_tokens.iter().filter(|_| !sampling.ignore_eos));
        sampling.alternatives = sampling.alternatives.min(model.real_vocab());
        let may_slide = sampling.slide && prompt.len().saturating_add(sampling.max_tokens) > context;
        let mut this = Self {
            id,
            slot,
            reused: 0,
            finish: None,
            pending: false,
            paused: false,
            context,
            window: Vec::with_capacity(prompt.len() + room),
            opening: if may_slide { opening_length(prompt, model) } else { 0 },
            ids: Vec::with_capacity(room),
            seen: IdSet::new(model.model.config().vocab),
            logprobs: Vec::with_capacity(room),
            alternatives: Vec::with_capacity(room * sampling.alternatives),
            latest: None,
            stream: model.tokenizer().map(|tokenizer| TextStream::new(tokenizer, prompt)),
            text: Text::with_capacity(16 * room),
            sampling,
        };
        this.window.extend(prompt);
        if this.sampling.repetition_penalty != 1.0 {
            prompt.iter().for_each(|&id| this.seen.insert(id));
        }
        this.slide();
        this.finish = this.limit();
        this.pending = this.finish.is_some();
        this
    }

    /// The tokens from position 0. The cache has the first of them, and the rest are fed next.
    pub fn window(&self) -> &[u32] {
        &self.window
    }

    pub fn has_begun(&self) -> bool {
        !self.logprobs.is_empty()
    }

    /// The tokens to make room for in the cache.
    pub fn reservation(&self) -> usize {
        self.window.capacity().min(self.context)
    }

    /// Drops the older tokens if they no longer fit, and says whether it did.
    pub fn slide(&mut self) -> bool {
        let overflows = self.window.len() > self.context;
        if overflows {
            let opening = self.opening.min(self.context - 1);
            let latest = self.context.div_ceil(2).min(self.context - opening);
            self.window.drain(opening..self.window.len() - latest);
        }
        overflows
    }

    pub fn request(&self) -> Request<'_> {
        (&self.sampling, Random::new(self.sampling.seed).uniform(self.logprobs.len() as u64), &self.seen)
    }

    fn limit(&self) -> Option<Finish> {
        let full = (self.window.len() >= self.context && !self.sampling.slide).then_some(Finish::Context);
        (self.logprobs.len() >= self.sampling.max_tokens).then_some(Finish::Length).or(full)
    }

    /// Takes the chosen token, which `picks` has first, with its alternatives.
    pub fn accept(&mut self, picks: &[Pick]) {
        let token = |pick: &Pick| Token { id: pick.id, logprob: pick.logprob };
        self.pending = true;
        self.text.mark();
        self.latest = Some(token(&picks[0])).filter(|token| !self.sampling.end_tokens.contains(&token.id));
        let Some(Token { id, logprob }) = self.latest else { return self.end(Finish::Eos) };
        self.window.push(id);
        self.ids.push(id);
        self.seen.insert(id);
        self.logprobs.push(logprob);
        self.alternatives.extend(picks[1..=self.sampling.alternatives].iter().map(token));
        if self.stream.as_mut().is_some_and(|stream| self.text.push(stream.push(id), &self.sampling.stop)) {
            self.finish = Some(Finish::Stop);
        } else if let Some(finish) = self.limit() {
            self.end(finish);
        }
    }

    fn end(&mut self, finish: Finish) {
        let rest = self.stream.as_mut().map_or("", TextStream::finish);
        self.finish = Some(if self.text.push(rest, &self.sampling.stop) { Finish::Stop } else { finish });
        self.text.end();
    }

    pub fn update(&self) -> Update<'_> {
        let alternatives = self.latest.map_or(0, |_| self.sampling.alternatives);
        Update {
            sequence: self.id,
            token: self.latest,
            alternatives: &self.alternatives[self.alternatives.len() - alternatives..],
            text: self.text.news(),
            finish: self.finish,
        }
    }

    pub fn complete(self) -> Completion {
        Completion {
            text: self.text.into_string(),
            ids: self.ids,
            logprobs: self.logprobs,
            alternatives: self
                .alternatives
                .chunks(self.sampling.alternatives.max(1))
                .map(Vec::from)
                .collect(),
            finish: self.finish.unwrap_or(Finish::Cancelled),
            reused: self.reused,
        }
    }
}
