//! Making the tokenizer that a config asks for.

use anyhow::Result;
use tokenizers::AddedToken;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::{BPE, BpeBuilder, BpeTrainer, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::spelling::byte_symbol;
use super::tokenizer::END_OF_TEXT;
use super::{Tokenizer, TokenizerConfig, cuts};

impl Tokenizer {
    /// Makes or loads a tokenizer. It can encode `validation`, but learns merges from `train` alone.
    pub(crate) fn make(config: &TokenizerConfig, train: &[&str], validation: &[&str]) -> Result<Self> {
        config.check()?;
        match config {
            TokenizerConfig::Char {} => Self::new(characters(&[train, validation].concat())?),
            TokenizerConfig::Byte {} => Self::new(bytes()?),
            TokenizerConfig::Bpe { vocab } => Self::new(train_bpe(*vocab, train)?),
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

fn train_bpe(vocab: usize, texts: &[&str]) -> Result<tokenizers::Tokenizer> {
    let end = AddedToken::from(END_OF_TEXT, true);
    let mut trainer: TrainerWrapper = BpeTrainer::builder()
        .vocab_size(vocab)
        .initial_alphabet((0..=u8::MAX).map(byte_symbol).collect())
        .special_tokens(vec![end])
        .show_progress(false)
        .build()
        .into();
    // End tokens that are written out in the text are encoded whole, so merges for them would be wasted.
    let documents = texts.iter().flat_map(|text| text.split(END_OF_TEXT));
    let pieces = documents.flat_map(|document| cuts::pieces(document, cuts::PIECE_BYTES));
    let mut tokenizer = byte_level(BPE::default());
    tokenizer.train(&mut trainer, pieces).map_err(anyhow::Error::from_boxed)?;
    Ok(tokenizer)
}

/// A BPE with no merges, which is how the format spells one token for each symbol.
fn unmerged(alphabet: impl Iterator<Item = char>) -> BpeBuilder {
    let vocab: Vocab = alphabet.map(String::from).zip(0..).collect();
    BPE::builder().vocab_and_merges(vocab, Vec::new())
}

fn byte_level(model: BPE) -> tokenizers::Tokenizer {
    let step = ByteLevel::default().add_prefix_space(false);
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    tokenizer.with_pre_tokenizer(Some(step)).with_decoder(Some(step));
    tokenizer
}
