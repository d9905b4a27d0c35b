//! Encoding a great deal of text on one thread, in bounded memory.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use super::codec::Route;
use super::{BREAK, Tokenizer, cuts};

/// The word cache is cleared at this many entries, which just fill a hash table of 2^17 buckets.
const MOST_WORDS: usize = 114_000;
const LONGEST_WORD: usize = 48;
const LONGEST_LOCATED: usize = 1 << 20;

/// Encodes text on one thread, with a cache of the ids of recent words.
pub(crate) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    /// Where each word's ids are in `ids`. A look-up costs a small part of what `tokenizers` does for a word.
    words: HashMap<Box<str>, Range<u32>>,
    ids: Vec<u32>,
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, words: HashMap::new(), ids: Vec::new() }
    }

    /// Adds the ids of `text`, which carries on from the text `before` but shares no token with it.
    pub fn append<'t>(&mut self, mut before: &'t str, mut text: &'t str, out: &mut Vec<u32>) -> Result<()> {
        while !text.is_empty() {
            let (piece, rest) = text.split_at(cuts::long_piece(text).unwrap_or(text.len()));
            match self.tokenizer.route() {
                Route::Direct(table) => out.extend(table.encode(piece)?),
                Route::Pieces => {
                    for word in cuts::pieces(piece, 1) {
                        self.append_word(word, out)?;
                    }
                }
                Route::Whole => self.append_in_context(cuts::tail(before), piece, out)?,
            }
            before = piece;
            text = rest;
        }
        Ok(())
    }

    /// Appends the ids of `text`, which a chat template has rendered. Returns, for each id, whether it overlaps one
    /// of the sorted byte ranges `spans`. SFT makes its loss mask from that.
    pub fn append_located(
        &mut self,
        text: &str,
        spans: &[Range<usize>],
        out: &mut Vec<u32>,
    ) -> Result<Vec<bool>> {
        let mut within = Vec::new();
        // Offsets cost over a hundred bytes for each byte of text, and a table's tokens never cross a span's edge.
        if text.len() > LONGEST_LOCATED || matches!(self.tokenizer.route(), Route::Direct(_)) {
            let edges = spans.iter().flat_map(|span| [span.start, span.end]).chain([text.len()]);
            let first = out.len();
            let mut done = 0;
            for (index, edge) in edges.enumerate() {
                let mut before = &text[..done];
                for part in text[done..edge].split(BREAK) {
                    self.append(before, part, out)?;
                    before = part;
                }
                within.resize(out.len() - first, index % 2 == 1);
                done = edge;
            }
            return Ok(within);
        }
        for (id, bytes) in self.tokenizer.locate_rendered(text)? {
            let next = spans.partition_point(|span| span.end <= bytes.start);
            within.push(spans.get(next).is_some_and(|span| span.start < bytes.end));
            out.push(id);
        }
        Ok(within)
    }

    fn append_word(&mut self, word: &str, out: &mut Vec<u32>) -> Result<()> {
        if let Some(known) = self.words.get(word) {
            out.extend_from_slice(&self.ids[known.start as usize..known.end as usize]);
            return Ok(());
        }
        let ids = self.tokenizer.encode_whole(word, false)?;
        if self.words.len() == MOST_WORDS {
            self.words.clear();
            self.ids.clear();
        }
        if word.len() <= LONGEST_WORD {
            self.words.insert(word.into(), self.ids.len() as u32..(self.ids.len() + ids.len()) as u32);
            self.ids.extend(&ids);
        }
        out.extend(ids);
        Ok(())
    }

    /// Encodes a piece for [`Route::Whole`]. Such a tokenizer may put a space before every text, so the piece is
    /// encoded after a context, whose ids are then dropped. A line feed replaces a context that would merge with the
    /// piece.
    fn append_in_context(&self, before: &str, piece: &str, out: &mut Vec<u32>) -> Result<()> {
        let encode = |text: &str| self.tokenizer.encode_whole(text, false);
        for context in [before, "\n", ""] {
            if let Some(ids) = encode(&[context, piece].concat())?.strip_prefix(&encode(context)?[..]) {
                out.extend(ids);
                break;
            }
        }
        Ok(())
    }
}
