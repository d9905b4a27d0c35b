//! Log-probabilities in OpenAI's two formats. Entries borrow their text, as each token has up to 21 of them.

use std::borrow::Cow;

use serde::{Serialize, Serializer};

use crate::infer::Token;
use crate::tokenizer::Tokenizer;

/// A sampled token, with the most likely alternatives at its position.
pub(super) type Scored = (Token, Vec<Token>);

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Logprobs<'a> {
    Completion {
        tokens: Vec<Cow<'a, str>>,
        token_logprobs: Vec<f32>,
        top_logprobs: Vec<ByName<'a>>,
        text_offset: Vec<usize>,
    },
    Chat {
        content: Vec<Chosen<'a>>,
        refusal: (),
    },
}

impl<'a> Logprobs<'a> {
    /// `offset` counts the characters before the first token, and moves past the last.
    pub fn completion(scored: &[Scored], tokenizer: &'a Tokenizer, offset: &mut usize) -> Self {
        let entry = |token| Entry::new(token, tokenizer);
        let mut tokens = vec![];
        let mut token_logprobs = vec![];
        let mut top_logprobs = vec![];
        let mut text_offset = vec![];
        for (token, others) in scored {
            let Entry { token: name, logprob, bytes } = entry(token);
            tokens.push(name);
            token_logprobs.push(logprob);
            top_logprobs.push(ByName(others.iter().chain([token]).map(entry).collect()));
            text_offset.push(*offset);
            let starts_a_character = |byte: &&u8| **byte & 0xC0 != 0x80;
            *offset += bytes.iter().filter(starts_a_character).count();
        }
        Self::Completion { tokens, token_logprobs, top_logprobs, text_offset }
    }

    pub fn chat(scored: &[Scored], tokenizer: &'a Tokenizer) -> Self {
        let entry = |token| Entry::new(token, tokenizer);
        let content = scored.iter().map(|(token, others)| Chosen {
            entry: entry(token),
            top_logprobs: others.iter().map(entry).collect(),
        });
        Self::Chat { content: content.collect(), refusal: () }
    }
}

#[derive(Serialize)]
struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
}

impl<'a> Entry<'a> {
    fn new(token: &Token, tokenizer: &'a Tokenizer) -> Self {
        let bytes = tokenizer.bytes(token.id);
        // OpenAI spells part of a character as in `bytes:\xe2\x80`, and gives an impossible token -9999.
        let name = match str::from_utf8(bytes) {
            Ok(text) => Cow::from(text),
            Err(_) => bytes.iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}").into()),
        };
        Self { token: name, logprob: token.logprob.max(-9999.0), bytes }
    }
}

#[derive(Serialize)]
pub(super) struct Chosen<'a> {
    #[serde(flatten)]
    entry: Entry<'a>,
    top_logprobs: Vec<Entry<'a>>,
}

/// A JSON object from token text to log-probability, likeliest first. Of two tokens with one text it has the likelier.
pub(super) struct ByName<'a>(Vec<Entry<'a>>);

impl Serialize for ByName<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_first =
            |&(at, entry): &(usize, &Entry)| self.0[..at].iter().all(|other| other.token != entry.token);
        serializer.collect_map(
            self.0.iter().enumerate().filter(is_first).map(|(_, entry)| (&entry.token, entry.logprob)),
        )
    }
}
