//! One sequence in the engine: its tokens, its text, and the rules by which it ends.

use std::collections::VecDeque;

use anyhow::Result;
use mila_core::ops::Pick;

use super::Sampling;
use super::checkpoint::Checkpoint;
use super::completion::{Completion, Finish, SequenceId, Token, Update};
use super::guide::Guide;
use super::prompt_scores::PromptScores;
use super::ragged_batch::RaggedBatch;
use super::sampler::{Allowed, History, NextToken, SamplerRow};
use super::speculation::{DraftModel, Guesses};
use super::stop::StreamedText;
use crate::model::LanguageModel;
use crate::tokenizer::files::SOURCE_CONFIG;
use crate::tokenizer::{TextStream, Tokenizer, token_text};

/// How many new tokens a sequence reserves memory for when it is added. A longer reply allocates as it grows.
const RESERVED_TOKENS: usize = 512;

pub(super) struct Sequence {
    pub id: SequenceId,
    /// Its sequence id in the KV cache. Unlike `id`, this is a small index that a later sequence uses again.
    pub cache_id: usize,
    pub checkpoint: Option<Checkpoint>,
    /// How many prompt tokens were prefix cache hits.
    pub reused: usize,
    pub finish: Option<Finish>,
    /// Whether it has anything to report that no step has reported yet.
    pub pending: bool,
    /// Whether the scheduler skips it, and gives its place in the batch to the next.
    pub paused: bool,
    pub guesses: Guesses,
    /// `[tokens, 1 + alternatives]`: tokens that are sampled already. A step gives out one, so after a step that
    /// accepted guesses, the next few need no forward pass.
    sampled: VecDeque<Pick>,
    sampling: Sampling,
    context: usize,
    /// The prompt and then the new tokens, less those that the context has slid past.
    window: Vec<u32>,
    /// How many beginning-of-sequence (BOS) tokens `window` starts with. They stay when it slides.
    bos_tokens: usize,
    /// The new tokens.
    ids: Vec<u32>,
    history: History,
    guide: Option<Guide>,
    prompt_scores: PromptScores,
    /// `[new tokens]`
    logprobs: Vec<f32>,
    /// `[new tokens, alternatives]`
    alternatives: Vec<Token>,
    /// The token of the latest step, unless that was an end token.
    latest: Option<Token>,
    /// The incremental detokenizer, if the model has a tokenizer.
    detokenizer: Option<TextStream>,
    text: StreamedText,
}

/// How many BOS tokens `prompt` starts with. They are those that the tokenizer puts before a prompt, or the one that
/// the model declares, which a chat template may write itself.
fn count_bos_tokens(prompt: &[u32], model: &LanguageModel) -> usize {
    let in_config =
        || model.text.companion_json(SOURCE_CONFIG).ok()?["bos_token_id"].as_u64()?.try_into().ok();
    let in_settings = || {
        let settings = model.text.tokenizer_settings().ok()?;
        model.tokenizer()?.single_id(token_text(settings.get("bos_token")?)?)
    };
    let added = model.tokenizer().map(Tokenizer::bos_ids).unwrap_or_default();
    let candidates = [added, Vec::from_iter(in_config()), Vec::from_iter(in_settings())];
    candidates.iter().filter(|bos| prompt.starts_with(bos)).map(Vec::len).max().unwrap_or(0)
}

impl Sequence {
    pub fn new(
        id: SequenceId,
        cache_id: usize,
        prompt: &[u32],
        sampling: &Sampling,
        model: &LanguageModel,
        context: usize,
        most_guesses: usize,
    ) -> Self {
        let room = sampling.max_tokens.min(RESERVED_TOKENS);
        let mut sampling = sampling.clone();
        if !sampling.ignore_eos {
            sampling.end_tokens.extend(&model.text.end_tokens);
        }
        sampling.alternatives = sampling.alternatives.min(model.real_vocab());
        let may_slide = sampling.slide && prompt.len().saturating_add(sampling.max_tokens) > context;
        let mut this = Self {
            id,
            cache_id,
            checkpoint: None,
            reused: 0,
            finish: None,
            pending: false,
            paused: false,
            guesses: Guesses::new(most_guesses),
            sampled: VecDeque::with_capacity((1 + most_guesses) * (1 + sampling.alternatives)),
            context,
            window: Vec::with_capacity(prompt.len() + room),
            bos_tokens: if may_slide { count_bos_tokens(prompt, model) } else { 0 },
            ids: Vec::with_capacity(room),
            history: History::new(model.model.config().vocab, prompt, &sampling),
            guide: (sampling.constraint.as_ref())
                .map(|constraint| Guide::new(constraint, &sampling.end_tokens, model.real_vocab())),
            prompt_scores: PromptScores { is_complete: !sampling.prompt_logprobs, ..PromptScores::default() },
            logprobs: Vec::with_capacity(room),
            alternatives: Vec::with_capacity(room * sampling.alternatives),
            latest: None,
            detokenizer: model.tokenizer().map(|tokenizer| TextStream::new(tokenizer, prompt)),
            text: StreamedText::with_capacity(16 * room),
            sampling,
        };
        this.window.extend(prompt);
        this.slide();
        this.finish = this.limit().filter(|_| !this.is_scoring_prompt());
        this.pending = this.finish.is_some();
        this
    }

    /// The tokens from position 0. The KV cache holds a prefix of them, and the rest go through the model next.
    /// While the sequence [has sampled tokens](Self::has_sampled), the cache is ahead of it.
    pub fn window(&self) -> &[u32] {
        &self.window
    }

    /// Its ids in the KV cache: that of any checkpoint, and its own.
    pub fn cache_ids(&self) -> impl Iterator<Item = usize> + use<> {
        self.checkpoint.map(|checkpoint| checkpoint.cache_id).into_iter().chain([self.cache_id])
    }

    /// How many of the tokens after the `cached` ones the next step may take. A checkpoint ends a step.
    fn until_checkpoint(&self, cached: usize) -> usize {
        self.checkpoint
            .filter(|checkpoint| checkpoint.tokens > cached)
            .map_or(usize::MAX, |checkpoint| checkpoint.tokens - cached)
    }

    /// The most tokens that it can come to.
    pub fn longest(&self) -> usize {
        self.window.len().saturating_add(self.sampling.max_tokens - self.ids.len()).min(self.context)
    }

    /// Whether it has yet to get its first new token.
    pub fn is_in_prefill(&self) -> bool {
        self.logprobs.is_empty()
    }

    /// Whether it has yet to get the log-probabilities of its prompt.
    pub fn is_scoring_prompt(&self) -> bool {
        !self.prompt_scores.is_complete
    }

    pub fn is_runnable(&self) -> bool {
        self.finish.is_none() && !self.paused
    }

    /// How many tokens to reserve KV cache pages for.
    pub fn reservation(&self) -> usize {
        self.window.capacity().min(self.context)
    }

    /// Shifts the context if the window has outgrown it, by dropping the older tokens. Returns whether it did.
    pub fn slide(&mut self) -> bool {
        let overflows = self.window.len() > self.context;
        if overflows {
            let bos_tokens = self.bos_tokens.min(self.context - 1);
            let latest = self.context.div_ceil(2).min(self.context - bos_tokens);
            self.window.drain(bos_tokens..self.window.len() - latest);
        }
        overflows
    }

    /// Makes its guesses for this step, of which at most `most` are to be verified.
    pub fn guess(&mut self, most: usize, draft: Option<(&mut DraftModel, &mut LanguageModel)>) -> Result<()> {
        // A guess past a limit could never be accepted.
        let tokens_left = (self.sampling.max_tokens - self.ids.len()).min(self.context - self.window.len());
        let most = most.min(tokens_left.saturating_sub(1));
        let Self { guesses, window, sampling, history, guide, .. } = self;
        let next = NextToken { window, cache_id: self.cache_id, sampling, history, index: self.ids.len() };
        let Some(guide) = guide.as_mut().filter(|_| most > 0) else { return guesses.make(next, most, draft) };
        match guide.forced() {
            [] => guesses.make(next, most, draft)?,
            forced => guesses.force(forced, most),
        }
        guesses.limit(guide.look_ahead(guesses.to_verify()));
        Ok(())
    }

    /// Adds its tokens after the `cached` ones to a step, as far as that has room, and leaves `kept` rows of logits for
    /// other sequences. Returns whether it got any rows itself.
    pub fn join_step(&mut self, inputs: &mut RaggedBatch, cached: usize, kept: usize) -> bool {
        let most = self.until_checkpoint(cached);
        let uncached = &self.window[cached..];
        if !self.is_scoring_prompt() {
            return inputs.add(self.cache_id, uncached, most, self.guesses.to_verify());
        }
        self.prompt_scores.positions =
            cached..cached + inputs.add_scored(self.cache_id, uncached, most, kept);
        !self.prompt_scores.positions.is_empty()
    }

    /// How many rows of logits it has in the current step, if it has any.
    pub fn rows(&self) -> usize {
        if self.is_scoring_prompt() {
            self.prompt_scores.positions.len()
        } else {
            1 + self.guesses.to_verify().len()
        }
    }

    /// How its rows of logits are sampled: that of its last token and one for each guess, or those of a scored prompt.
    pub fn sampler_rows(&self) -> impl Iterator<Item = SamplerRow<'_>> + Clone {
        let Self { window, sampling, history, .. } = self;
        let next = NextToken { window, cache_id: self.cache_id, sampling, history, index: self.ids.len() };
        let after_guesses = move |count: usize| {
            let allowed = self.guide.as_ref().map_or(Allowed::Any, |guide| guide.allowed(count));
            next.sampler_row(&self.guesses.to_verify()[..count], allowed)
        };
        (0..self.rows()).map(move |row| {
            if !self.is_scoring_prompt() {
                return after_guesses(row);
            }
            match window.get(self.prompt_scores.positions.start + row + 1) {
                Some(&target) => next.sampler_row(&[], Allowed::Only(target)),
                None => after_guesses(0),
            }
        })
    }

    /// Keeps the samples of its rows, as far as its guesses were right. Returns how many of those were.
    pub fn keep_samples<'a>(&mut self, picks: impl Iterator<Item = &'a [Pick]> + Clone) -> usize {
        let each = 1 + self.sampling.alternatives;
        if self.is_scoring_prompt() {
            if let Some(picks) = self.prompt_scores.keep(picks, each, self.window.len()) {
                self.sampled.extend(&picks[..each]);
            }
            return 0;
        }
        let accepted = self.guesses.verify(picks.clone());
        for picks in picks.take(1 + accepted) {
            self.sampled.extend(&picks[..each]);
        }
        accepted
    }

    /// Whether its next token is sampled already.
    pub fn has_sampled(&self) -> bool {
        !self.sampled.is_empty()
    }

    /// The end of its constraint, or the length limit, that the sequence has reached.
    fn limit(&self) -> Option<Finish> {
        self.guide.as_ref().and_then(Guide::finish).or_else(|| self.length_limit())
    }

    fn length_limit(&self) -> Option<Finish> {
        if self.logprobs.len() >= self.sampling.max_tokens {
            Some(Finish::Length)
        } else if self.window.len() >= self.context && !self.sampling.slide {
            Some(Finish::Context)
        } else {
            None
        }
    }

    /// Whether it has a constraint that must [follow](Self::follow_constraint) a sampled token.
    pub fn has_token_to_follow(&self) -> bool {
        self.guide.is_some() && self.has_sampled()
    }

    /// Moves its constraint past the token that [`advance`](Self::advance) is about to append.
    pub fn follow_constraint(&mut self) {
        let next = self.sampled.front().filter(|pick| !self.sampling.end_tokens.contains(&pick.id));
        if let Some((guide, next)) = self.guide.as_mut().zip(next) {
            guide.push(next.id, self.sampled.len() > 1 + self.sampling.alternatives);
        }
    }

    /// Appends the next of its sampled tokens.
    pub fn advance(&mut self) {
        self.pending = true;
        self.text.begin_step();
        // A sequence that has no room for a token has run only to score its prompt.
        if let Some(finish) = self.length_limit() {
            return self.end(finish);
        }
        let sample = self.sampled.pop_front().map(Token::from_pick);
        self.latest = sample.filter(|token| !self.sampling.end_tokens.contains(&token.id));
        let Some(Token { id, logprob }) = self.latest else { return self.end(Finish::Eos) };
        self.window.push(id);
        self.ids.push(id);
        self.history.push(id, &self.sampling);
        self.logprobs.push(logprob);
        self.alternatives.extend(self.sampled.drain(..self.sampling.alternatives).map(Token::from_pick));
        if self
            .detokenizer
            .as_mut()
            .is_some_and(|detokenizer| self.text.push(detokenizer.push(id), &self.sampling.stop))
        {
            self.finish = Some(Finish::Stop);
        } else if let Some(finish) = self.limit() {
            self.end(finish);
        }
    }

    fn end(&mut self, finish: Finish) {
        let rest = self.detokenizer.as_mut().map_or("", TextStream::finish);
        self.finish = Some(if self.text.push(rest, &self.sampling.stop) { Finish::Stop } else { finish });
        self.text.end();
    }

    pub fn update(&self) -> Update<'_> {
        let alternatives = self.latest.map_or(0, |_| self.sampling.alternatives);
        Update {
            sequence: self.id,
            token: self.latest,
            alternatives: &self.alternatives[self.alternatives.len() - alternatives..],
            text: self.text.delta(),
            finish: self.finish,
            prompt_scores: &self.prompt_scores.tokens,
        }
    }

    pub fn complete(self) -> Completion {
        let prompt = self.prompt_scores.tokens.iter().step_by(1 + self.sampling.alternatives);
        Completion {
            prompt_logprobs: prompt.map(|token| token.logprob).collect(),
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
