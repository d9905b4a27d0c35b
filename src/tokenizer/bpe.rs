//! Trains a byte-level BPE in bounded time and memory.

use std::collections::HashMap;

use anyhow::Result;
use mila_core::Random;
use rayon::prelude::*;
use tokenizers::models::bpe::{BPE, BpeTrainer};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::END_OF_TEXT;
use super::cuts;
use super::spelling::byte_symbol;

/// The trainer holds some 100 bytes for each byte of the distinct words. Without spaces, most words are distinct.
const MOST_DISTINCT_BYTES: usize = 3 << 20;
/// A longer word is likely a clause of a script without spaces. It counts double, so that such text, which always
/// reaches the limit, takes about the memory that a large sample of other text does.
const LONGEST_USUAL_WORD: usize = 24;
/// Each merge goes through the whole of every word that has the pair, so a longer word counts as several.
const LONGEST_WORD: usize = 1024;
/// The pre-tokenizer holds over a hundred bytes for each byte of a piece.
const LONGEST_PIECE: usize = 4 * cuts::PIECE_BYTES;
const PIECES_PER_BATCH: usize = 32;

pub(super) fn learn(vocab: usize, texts: &[&str]) -> Result<tokenizers::Tokenizer> {
    let trainer = BpeTrainer::builder()
        .vocab_size(vocab)
        .initial_alphabet((0..=u8::MAX).map(byte_symbol).collect())
        .special_tokens(vec![AddedToken::from(END_OF_TEXT, true)])
        .show_progress(false)
        .build();
    let counts = count_words(texts, MOST_DISTINCT_BYTES)?;
    let counts = counts.into_iter().map(|(word, count)| (word.into(), count)).collect();
    let mut model = BPE::default();
    let special = trainer.do_train(&counts, &mut model).map_err(anyhow::Error::from_boxed)?;
    let mut tokenizer = byte_level(model);
    tokenizer.add_special_tokens(special).map_err(anyhow::Error::from_boxed)?;
    Ok(tokenizer)
}

/// How often each word occurs, in GPT-2's symbols. Pieces of `texts` are taken in a fixed random order, until the
/// distinct words have `most_bytes`.
pub(super) fn count_words(texts: &[&str], most_bytes: usize) -> Result<HashMap<String, u64>> {
    // End tokens that are written out in the text are encoded whole, so merges for them would be wasted.
    let documents = texts.iter().flat_map(|text| text.split(END_OF_TEXT));
    let pieces = documents.flat_map(|document| cuts::pieces(document, cuts::PIECE_BYTES));
    let mut pieces = Vec::from_iter(pieces.flat_map(|piece| chunks(piece, LONGEST_PIECE)));
    let random = Random::new(0);
    for last in 1..pieces.len() {
        pieces.swap(last, random.below(last as u64, last as u64 + 1) as usize);
    }

    let mut counts = HashMap::new();
    let mut distinct_bytes = 0;
    for batch in pieces.chunks(PIECES_PER_BATCH) {
        let words: Vec<_> = batch.par_iter().map(|piece| words(piece)).collect::<Result<_>>()?;
        for word in words.into_iter().flatten() {
            let bytes = word.chars().count();
            let count = counts.entry(word).or_insert(0);
            if *count == 0 {
                distinct_bytes += if bytes > LONGEST_USUAL_WORD { 2 * bytes } else { bytes };
            }
            *count += 1;
            if distinct_bytes >= most_bytes {
                return Ok(counts);
            }
        }
    }
    Ok(counts)
}

fn words(piece: &str) -> Result<Vec<String>> {
    let mut piece = PreTokenizedString::from(piece);
    ByteLevel::default()
        .add_prefix_space(false)
        .pre_tokenize(&mut piece)
        .map_err(anyhow::Error::from_boxed)?;
    let words = piece.get_splits(OffsetReferential::Original, OffsetType::Byte);
    Ok(words.into_iter().flat_map(|(word, ..)| chunks(word, LONGEST_WORD)).map(String::from).collect())
}

/// Splits `text` after every `characters` characters.
fn chunks(mut text: &str, characters: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = text.char_indices().nth(characters).map_or(text.len(), |(at, _)| at);
        let (chunk, rest) = text.split_at(end);
        text = rest;
        (!chunk.is_empty()).then_some(chunk)
    })
}

pub(super) fn byte_level(model: BPE) -> tokenizers::Tokenizer {
    let step = ByteLevel::default().add_prefix_space(false);
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    tokenizer.with_pre_tokenizer(Some(step)).with_decoder(Some(step));
    tokenizer
}
