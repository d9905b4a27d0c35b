//! What the engine tells of a sequence: each step's update, and the whole completion.

use anyhow::{Result, ensure};
use mila_core::ops::Pick;
use serde::Serialize;

/// The id of a sequence in its [`Engine`](crate::Engine). Later ids are greater, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub(super) u64);

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// It has `max_tokens` tokens.
    Length,
    /// The model sampled an end token, which is left out of the completion. Or the text fits its constraint, which
    /// allows nothing more.
    Eos,
    /// Its text reached a stop string. The stop string is left out of the text, but its tokens are among the ids.
    Stop,
    /// Together with its prompt, it fills the context.
    Context,
    /// It was removed before it had ended.
    Cancelled,
    /// Its constraint can't be followed further, so its text does not fit it. The constraint passed a limit, or needs
    /// text that the tokenizer can't write.
    Stuck,
}

impl Finish {
    /// Makes an error of [`Stuck`](Self::Stuck).
    pub(crate) fn check(self) -> Result<Self> {
        ensure!(
            self != Self::Stuck,
            "the constraint can't be followed to its end: it is too complex, or needs text that the model's tokens \
             can't write; simplify it"
        );
        Ok(self)
    }
}

/// A token id, with its log-probability under the raw logits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Token {
    /// The token's index in the vocabulary.
    pub id: u32,
    /// The natural logarithm of its probability, before any penalty, temperature or filter.
    pub logprob: f32,
}

impl Token {
    pub(super) fn from_pick(pick: Pick) -> Self {
        Self { id: pick.id, logprob: pick.logprob }
    }
}

/// What one step did for one sequence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The sequence that the update belongs to.
    pub sequence: SequenceId,
    /// The new token. There is none if the sequence ended without one, as it does at an end token.
    pub token: Option<Token>,
    /// The most likely tokens at this position, best first, as many as [`Sampling::alternatives`](crate::Sampling::alternatives) asks for.
    pub alternatives: &'a [Token],
    /// The text that became final in this step. Part of a character or of a stop string is held back, so it may be empty.
    pub text: &'a str,
    /// Why the sequence ended, in its last update.
    pub finish: Option<Finish>,
    /// `[prompt - 1, 1 + alternatives]`: the prompt's tokens with their log-probabilities, if those were asked for.
    #[cfg_attr(not(feature = "serve"), expect(dead_code, reason = "only the server streams them"))]
    pub(crate) prompt_scores: &'a [Token],
}

impl<'a> Update<'a> {
    /// Its text, or an error if the sequence is stuck.
    pub(crate) fn checked_text(self) -> Result<&'a str> {
        self.finish.map(Finish::check).transpose()?;
        Ok(self.text)
    }
}

/// The new tokens of one prompt.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The generated text; empty if the model has no tokenizer.
    pub text: String,
    /// The generated token ids.
    pub ids: Vec<u32>,
    /// The log-probability of each token, under the raw logits.
    pub logprobs: Vec<f32>,
    /// The most likely tokens at each position. It is empty unless [`Sampling::alternatives`](crate::Sampling::alternatives) asks for them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub alternatives: Vec<Vec<Token>>,
    /// The log-probability of each prompt token after the first. It is empty unless [`Sampling::prompt_logprobs`](crate::Sampling::prompt_logprobs) asks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prompt_logprobs: Vec<f32>,
    /// Why the sequence ended.
    pub finish: Finish,
    /// How many prompt tokens were prefix cache hits: shared with another sequence, and not computed again.
    #[serde(skip)]
    pub reused: usize,
}
