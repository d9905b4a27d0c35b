//! Making the tokenizer that a config asks for.

use anyhow::Result;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};

use super::bpe::byte_level;
use super::spelling::byte_symbol;
use super::{Tokenizer, TokenizerConfig, bpe};

impl Tokenizer {
    /// Makes or loads a tokenizer. It can encode `validation`, but learns merges from `train` alone.
    pub(crate) fn make(config: &TokenizerConfig, train: &[&str], validation: &[&str]) -> Result<Self> {
        config.check()?;
        match config {
            TokenizerConfig::Char {} => Self::new(characters(&[train, validation].concat())?),
            TokenizerConfig::Byte {} => Self::new(bytes()?),
            TokenizerConfig::Bpe { vocab } => Self::new(bpe::learn(*vocab, train)?),
            TokenizerConfig::File { path } => Self::load(path),
        }
    }
}

fn characters(texts: &[&str]) -> Result<tokenizers::Tokenizer> {
    let mut seen = vec![false; char::MAX as usize + 1];
    for character in texts.iter().flat_map(|text| text.chars()) {
        seen[character as usize] = true;
    }
    let alphabet = ('\0'..=char::MAX).filter(|&character| seen[character as usize]);
    // An unknown token that is absent from the vocabulary makes `tokenizers` refuse an unknown
    // character. With none named, it would drop the character in silence.
    let model = unmerged(alphabet).unk_token("<unk>".into()).build().map_err(anyhow::Error::from_boxed)?;
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    tokenizer.with_decoder(Some(Fuse::new()));
    Ok(tokenizer)
}

fn bytes() -> Result<tokenizers::Tokenizer> {
    let model = unmerged((0..=u8::MAX).map(byte_symbol)).build().map_err(anyhow::Error::from_boxed)?;
    Ok(byte_level(model))
}

/// A BPE with no merges, which is how the format spells one token for each symbol.
fn unmerged(alphabet: impl Iterator<Item = char>) -> BpeBuilder {
    let vocab: Vocab = alphabet.map(String::from).zip(0..).collect();
    BPE::builder().vocab_and_merges(vocab, Vec::new())
}
