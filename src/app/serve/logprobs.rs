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
        /// These two have `None` for a prompt's first token, which nothing predicts.
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Option<ByName<'a>>>,
        text_offset: Vec<usize>,
    },
    Chat {
        content: Vec<Chosen<'a>>,
        refusal: (),
    },
}

/// How many characters start within a token.
fn characters(id: u32, tokenizer: &Tokenizer) -> usize {
    tokenizer.bytes(id).iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
}

impl<'a> Logprobs<'a> {
    /// The log-probabilities of an `echoed` prompt, if there is one, and then of `new` tokens. `offset` counts the
    /// characters before the first new token, and moves past the last.
    pub fn completion(
        echoed: &[Scored],
        new: &[Scored],
        tokenizer: &'a Tokenizer,
        offset: &mut usize,
    ) -> Self {
        // A prompt's offsets are counted from its end, as its first tokens may be a BOS or a space that its text lacks.
        let mut text_offset = vec![];
        let mut start = *offset;
        for (token, _) in echoed.iter().rev() {
            start = start.saturating_sub(characters(token.id, tokenizer));
            text_offset.push(start);
        }
        text_offset.reverse();
        for (token, _) in new {
            text_offset.push(*offset);
            *offset += characters(token.id, tokenizer);
        }

        let entry = |token| Entry::new(token, tokenizer);
        let mut tokens = vec![];
        let mut token_logprobs = vec![];
        let mut top_logprobs = vec![];
        for (index, (token, others)) in echoed.iter().chain(new).enumerate() {
            let Entry { token: name, logprob, .. } = entry(token);
            let is_predicted = index > 0 || echoed.is_empty();
            tokens.push(name);
            token_logprobs.push(is_predicted.then_some(logprob));
            top_logprobs
                .push(is_predicted.then(|| ByName(others.iter().chain([token]).map(entry).collect())));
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
