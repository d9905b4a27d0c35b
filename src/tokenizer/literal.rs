//! Escapes special tokens in chat messages, so that a message can't forge a turn.
//!
//! A message may spell a token that opens or closes a turn. Before the template sees it, a [`BREAK`] goes into that
//! spelling. The tokenizer then finds no added token there, and drops the break before it splits the text into words.
//! So the message gets the ids of plain text, and only the template can start a turn.
//!
//! A template may cut words out of a message, or join two, and so complete a spelling. So a break also follows each sign
//! that starts one, such as `<`, but for the tags that the template itself looks for.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Error, Result, bail};
use serde_json::Value;
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer, Token};

use super::Tokenizer;
use super::codec::Route;

/// The escape character: a noncharacter, which Unicode reserves for a program's internal use.
pub(crate) const BREAK: char = '\u{FDD3}';
/// The noncharacters that template rendering uses. In a message, they are replaced by U+FFFD.
const NONCHARACTERS: std::ops::RangeInclusive<char> = '\u{FDD0}'..=BREAK;

/// The tokens that a message can't spell.
#[derive(Clone, Default)]
pub(super) struct Reserved {
    ids: HashSet<u32>,
    /// The punctuation characters that those tokens start with, such as `<`.
    signs: HashSet<char>,
    /// The tags, such as `</think>`, that start with such a character and get no break, unless they are among `ids`.
    tags: HashSet<String>,
}

/// The tag that `text` starts with, such as `</think>` or `[THINK]`.
fn tag(text: &str) -> Option<&str> {
    const LONGEST: usize = 64;
    let end = text.bytes().take(LONGEST).position(|byte| matches!(byte, b'>' | b']'))?;
    Some(&text[..=end])
}

impl Reserved {
    /// Reserves `ids` in the messages for the template whose text is `source`.
    pub fn new(ids: HashSet<u32>, tokenizer: &Tokenizer, source: &str) -> Self {
        let first = |&id: &u32| tokenizer.token_name(id).filter(|_| tokenizer.is_added(id))?.chars().next();
        let signs = HashSet::from_iter(ids.iter().filter_map(first).filter(char::is_ascii_punctuation));
        let starts = source.match_indices(|sign| signs.contains(&sign));
        let mut tags = HashSet::from_iter(starts.filter_map(|(at, _)| tag(&source[at..])).map(String::from));
        tags.extend(tokenizer.standard().get_added_vocabulary().get_vocab().keys().cloned());
        Self { ids, signs, tags }
    }

    fn break_signs(&self, text: &str) -> String {
        let mut broken = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            broken.push(character);
            if self.signs.contains(&character) && !tag(&text[at..]).is_some_and(|tag| self.tags.contains(tag))
            {
                broken.push(BREAK);
            }
        }
        broken
    }
}

impl Tokenizer {
    /// The added tokens in `text`, with the bytes that each stands for.
    pub(super) fn added_tokens_in(&self, text: &str) -> Vec<(u32, Range<usize>)> {
        let standard = self.standard();
        let pieces = standard.get_added_vocabulary().extract_and_normalize(standard.get_normalizer(), text);
        let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let added = |(_, (start, end), tokens): (_, _, &Option<Vec<Token>>)| {
            Some((tokens.as_ref()?.first()?.id, start..end))
        };
        pieces.into_iter().filter_map(added).collect()
    }

    /// The ids of the tokens that are declared special.
    pub(super) fn special_ids(&self) -> HashSet<u32> {
        let added = self.standard().get_added_vocabulary().get_added_tokens_decoder();
        added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect()
    }

    /// Puts a break into each spelling of one of `tokens` in `text`, and after each sign that could start one.
    fn break_tokens(&self, text: &mut String, tokens: &Reserved) -> Result<()> {
        if text.contains(|character| NONCHARACTERS.contains(&character)) {
            *text = text.replace(|character| NONCHARACTERS.contains(&character), "\u{FFFD}");
        }
        *text = tokens.break_signs(text);
        // A broken spelling may leave that of a shorter token within it.
        const MOST_ROUNDS: usize = 8;
        for _ in 0..MOST_ROUNDS {
            let mut broken = String::new();
            let mut copied = 0;
            for (_, bytes) in self.added_tokens_in(text).into_iter().filter(|(id, _)| tokens.ids.contains(id))
            {
                // A token may take the spaces around it.
                let spelling = text[bytes.clone()].trim_start();
                let Some((second, _)) = spelling.trim_end().char_indices().nth(1) else { continue };
                let at = bytes.end - spelling.len() + second;
                broken += &text[copied..at];
                broken.push(BREAK);
                copied = at;
            }
            if copied == 0 {
                return Ok(());
            }
            *text = broken + &text[copied..];
        }
        bail!("a message spells a special token, which this tokenizer can't take as text; leave it out")
    }

    /// Escapes `tokens` in every string of `value`, keys included, so that they are encoded as plain text.
    pub(super) fn make_literal(&self, value: &mut Value, tokens: &Reserved) -> Result<()> {
        match value {
            Value::String(text) => self.break_tokens(text, tokens)?,
            Value::Array(items) => {
                for item in items {
                    self.make_literal(item, tokens)?;
                }
            }
            Value::Object(entries) => {
                for (mut key, mut item) in std::mem::take(entries) {
                    self.break_tokens(&mut key, tokens)?;
                    self.make_literal(&mut item, tokens)?;
                    entries.insert(key, item);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The ids of a text that a chat template has written.
    pub(crate) fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        if !text.contains(BREAK) {
            return self.encode(text);
        }
        if let Route::Direct(table) = self.route() {
            return Ok(text
                .split(BREAK)
                .map(|part| table.encode(part))
                .collect::<Result<Vec<_>>>()?
                .concat());
        }
        Ok(self.locate_rendered(text)?.into_iter().map(|(id, _)| id).collect())
    }

    /// Each id of a rendered chat, with its byte range. These are the steps of `tokenizers`' own `encode`.
    pub(super) fn locate_rendered(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let standard = self.standard();
        let locate = || -> tokenizers::Result<_> {
            let mut pieces =
                standard.get_added_vocabulary().extract_and_normalize(standard.get_normalizer(), text);
            let has_breaks = text.contains(BREAK);
            if has_breaks {
                pieces.normalize(|piece| piece.replace(BREAK, ""))?;
            }
            if let Some(pre_tokenizer) = standard.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|word| {
                if has_breaks {
                    self.plain_tokens(word.get())
                } else {
                    standard.get_model().tokenize(word.get())
                }
            })?;
            pieces.into_encoding(None, 0, OffsetType::Byte)
        };
        let encoding = locate().map_err(Error::from_boxed)?;
        let offsets = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Ok(encoding.get_ids().iter().copied().zip(offsets).collect())
    }

    /// The tokens of `word`. A vocabulary may hold an added token among its ordinary ones too, as SentencePiece's do,
    /// and that is then split after its first character.
    fn plain_tokens(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in self.standard().get_model().tokenize(word)? {
            let (start, end) = token.offsets;
            let is_spelled = self.is_added(token.id) && word.get(start..end) == Some(&token.value);
            let Some((second, _)) = token.value.char_indices().nth(1).filter(|_| is_spelled) else {
                tokens.push(token);
                continue;
            };
            for part in [start..start + second, start + second..end] {
                let shift = |inner: Token| Token {
                    offsets: (part.start + inner.offsets.0, part.start + inner.offsets.1),
                    ..inner
                };
                tokens.extend(self.plain_tokens(&word[part.clone()])?.into_iter().map(shift));
            }
        }
        Ok(tokens)
    }
}
