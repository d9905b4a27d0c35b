//! The vocabulary as a trie of bytes, over which llguidance finds the tokens that a grammar allows.

use std::sync::Arc;

use anyhow::Result;
use llguidance::ParserFactory;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use super::Tokenizer;
use super::codec::WeakTokenizer;

/// A sequence's lexer takes a few kilobytes for each state. Most schemas need a few hundred, and a string with a length
/// limit needs some for each character.
const MOST_LEXER_STATES: usize = 50_000;
/// The parser's items in one row, and in one mask. These leave room for an object whose 500 properties are all optional.
const MOST_ROW_ITEMS: usize = 10_000;
const MOST_MASK_ITEMS: usize = 200_000;

struct Vocabulary {
    trie: TokTrie,
    /// It is weak because a tokenizer keeps its trie.
    tokenizer: WeakTokenizer,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The tokens of text that a grammar forces. They are the tokenizer's own, which the model knows best, unless those
    /// spell something else, as when it adds a space or finds a special token.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let spells_it = |ids: &Vec<u32>| {
                let spelled = ids.iter().flat_map(|&id| self.trie.token(id));
                spelled.eq(text.as_bytes())
            };
            let own = self.tokenizer.upgrade().and_then(|tokenizer| tokenizer.encode(text).ok());
            own.filter(spells_it).unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}

impl Tokenizer {
    /// What compiles grammars for this vocabulary. No grammar can write a special token, unless one of `markers`, such
    /// as the tag that opens a tool call, spells it.
    pub(crate) fn grammar_compiler(&self, markers: &[&str]) -> Result<ParserFactory> {
        let mut unwritable = self.special_ids();
        for (id, _) in markers.iter().flat_map(|marker| self.added_tokens_in(marker)) {
            unwritable.remove(&id);
        }
        let vocab = self.vocab() as u32;
        let word = |id: u32| match self.bytes(id) {
            // No text has this byte, and to llguidance it starts a special token.
            bytes if unwritable.contains(&id) || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            bytes => bytes.to_vec(),
        };
        // Each sequence has its own end tokens, so llguidance gets one that is beyond the vocabulary.
        let words = Vec::from_iter((0..vocab).map(word).chain([b"\xFF<end>".to_vec()]));
        let trie = TokTrie::from(&TokRxInfo::new(vocab + 1, vocab), &words);
        let vocabulary: TokEnv = Arc::new(Vocabulary { trie, tokenizer: self.downgrade() });
        let mut compiler = ParserFactory::new_simple(&vocabulary)?;
        let limits = compiler.quiet().limits_mut();
        limits.max_lexer_states = MOST_LEXER_STATES;
        limits.max_items_in_row = MOST_ROW_ITEMS;
        limits.step_max_items = MOST_MASK_ITEMS;
        limits.verbose_errors = false;
        Ok(compiler)
    }
}
