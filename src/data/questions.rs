//! What a model is asked, as token ids: a prompt with the answer that is expected, or with choices.

use std::ops::Range;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::value::RawValue;

use super::Tokens;
use super::tokens::LOSS_MASKED;
use crate::tokenizer::{TextStream, Tokenizer};

/// Items that can be gone through any number of times, in bounded memory: it calls its argument with each.
pub(crate) type Source<'a, T> = &'a dyn Fn(&mut dyn FnMut(T) -> Result<()>) -> Result<()>;

/// A record's own fields, in order.
pub(crate) type Fields = IndexMap<String, Box<RawValue>>;

/// Where a question came from.
#[derive(Clone, Serialize)]
pub(crate) struct Origin {
    /// Its file, and its line or row.
    pub place: String,
    /// Its record's own fields. Tokens that were prepared have none.
    #[serde(rename = "record")]
    pub fields: Fields,
}

#[derive(Clone)]
pub(crate) struct Question {
    pub origin: Origin,
    pub prompt: Vec<u32>,
    /// The tokens that end an answer, beside the model's own.
    pub end_tokens: Vec<u32>,
    /// The record's answer and its number of tokens, unless only its prompt was read.
    pub expected: Option<(String, usize)>,
}

#[derive(Clone)]
pub(crate) struct MultipleChoice {
    pub origin: Origin,
    pub prompt: Vec<u32>,
    /// Each choice's text, and its tokens after the prompt.
    pub choices: Vec<(String, Vec<u32>)>,
    pub answer: usize,
    /// Whether no whitespace stands between the prompt and any choice.
    pub runs_together: bool,
}

impl Question {
    /// The question of a record's `ids` and `flags`: all that comes before its last answer. The answer's last token is
    /// the one that ends it.
    pub(super) fn of(origin: Origin, ids: &[u32], flags: &[u8], tokenizer: &Tokenizer) -> Result<Self> {
        let is_masked = |flag: &u8| flag & LOSS_MASKED != 0;
        let answer = || -> Option<Range<usize>> {
            let last = flags.iter().rposition(|flag| !is_masked(flag))?;
            let start = flags[..last].iter().rposition(is_masked)? + 1;
            // The side of a preference pair goes on to the end of its chat, past the token that closes its turn.
            let is_blank = |at: &usize| tokenizer.bytes(ids[*at]).trim_ascii().is_empty();
            let closing =
                (start..=last).rev().find(|at| !is_blank(at)).filter(|&at| tokenizer.is_added(ids[at]));
            Some(start..closing.unwrap_or(last))
        };
        let answer =
            answer().context("it has no prompt, and so nothing to answer; give prompts with answers")?;
        let prompt = &ids[..answer.start];
        let mut stream = TextStream::new(tokenizer, prompt);
        let mut expected = String::new();
        for &id in &ids[answer.clone()] {
            expected += stream.push(id);
        }
        expected += stream.finish();
        let expected = Some((expected, answer.len()));
        Ok(Self { origin, prompt: prompt.into(), end_tokens: vec![ids[answer.end]], expected })
    }
}

impl Tokens {
    /// Calls `visit` with the question of each record. `name` says in messages what these tokens are.
    pub(crate) fn for_each_question(
        &self,
        name: &str,
        tokenizer: &Tokenizer,
        visit: &mut dyn FnMut(Question) -> Result<()>,
    ) -> Result<()> {
        let mut number = 0;
        self.for_each_document(|document| {
            number += 1;
            let mut ids = vec![0; document.len];
            let mut flags = vec![0; document.len];
            self.copy_to(document.start, &mut ids)?;
            self.copy_flags_to(document.start, &mut flags)?;
            let place = format!("{name}: record {number}");
            let origin = Origin { place: place.clone(), fields: Fields::new() };
            visit(Question::of(origin, bytemuck::cast_slice(&ids), &flags, tokenizer).context(place)?)
        })
    }
}
