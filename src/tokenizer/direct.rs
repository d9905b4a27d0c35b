//! Encoding by table, for tokenizers with one token for each character or byte.

use std::collections::HashMap;

use anyhow::{Context, Result};
use tokenizers::{AddedToken, ModelWrapper, PreTokenizerWrapper};

use super::END_OF_TEXT;
use super::spelling::byte_symbol;

pub(super) struct Direct {
    table: Table,
    /// The id of `<|endoftext|>`, the one added token that it may have.
    end: Option<u32>,
}

enum Table {
    /// Ids by code point.
    Characters(Vec<Option<u32>>),
    /// Ids by byte value.
    Bytes(Vec<u32>),
}

impl Direct {
    /// The table that gives the same ids as `tokenizer`, if there is one. It is detected from the tokenizer's
    /// structure, so a saved file needs no key of mila's own.
    pub(super) fn recognise(tokenizer: &tokenizers::Tokenizer, ids: &HashMap<String, u32>) -> Option<Self> {
        let ModelWrapper::BPE(model) = tokenizer.get_model() else { return None };
        let added = tokenizer.get_added_tokens_decoder();
        let is_end = |token: &AddedToken| *token == AddedToken::from(END_OF_TEXT, true);
        let end = added.keys().next().copied();
        let plain = tokenizer.get_normalizer().is_none()
            && added.values().all(is_end)
            && model.continuing_subword_prefix.as_ref().is_none_or(String::is_empty)
            && model.end_of_word_suffix.as_ref().is_none_or(String::is_empty)
            && model.unk_token.as_ref().is_none_or(|unknown| !ids.contains_key(unknown));
        if !plain {
            return None;
        }
        // A merge would have put a token of several symbols in the vocabulary.
        let ordinary = ids.iter().filter(|&(_, &id)| Some(id) != end);
        let symbols: HashMap<char, u32> =
            ordinary.map(|(name, &id)| Some((name.parse().ok()?, id))).collect::<Option<_>>()?;

        let table = match tokenizer.get_pre_tokenizer() {
            None => {
                let mut table = vec![None; *symbols.keys().max()? as usize + 1];
                for (character, id) in symbols {
                    table[character as usize] = Some(id);
                }
                Table::Characters(table)
            }
            Some(PreTokenizerWrapper::ByteLevel(step)) if !step.add_prefix_space => {
                let table = (0..=u8::MAX).map(|byte| symbols.get(&byte_symbol(byte)).copied());
                Table::Bytes(table.collect::<Option<_>>()?)
            }
            Some(_) => return None,
        };
        Some(Self { table, end })
    }

    pub(super) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::with_capacity(text.len());
        let Some(end) = self.end else {
            self.table.append(text, &mut ids)?;
            return Ok(ids);
        };
        for document in text.split(END_OF_TEXT) {
            self.table.append(document, &mut ids)?;
            ids.push(end);
        }
        ids.pop();
        Ok(ids)
    }
}

impl Table {
    fn append(&self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        match self {
            Self::Bytes(table) => ids.extend(text.bytes().map(|byte| table[usize::from(byte)])),
            Self::Characters(table) => {
                for character in text.chars() {
                    let id = table.get(character as usize).copied().flatten();
                    ids.push(id.with_context(|| unknown(character))?);
                }
            }
        }
        Ok(())
    }
}

fn unknown(character: char) -> String {
    format!(
        "the character {character:?} (U+{:04X}) is not in the tokenizer, which knows only those of the \
         data it was made from; leave it out, or train with a \"byte\" or \"bpe\" tokenizer",
        u32::from(character)
    )
}
