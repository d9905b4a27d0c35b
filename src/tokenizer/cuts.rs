//! Cutting a long text into pieces that encode to the same ids as the whole.

use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior};

pub(super) const PIECE_BYTES: usize = 4096;

/// How GPT-2's word pattern ends, and with it those of GPT-4, Llama 3 and Qwen.
const WORD_PATTERN_END: &str = r"|\s+(?!\S)|\s+";

/// Splits `text` at the first cut after every `bytes` bytes.
pub(super) fn pieces(mut text: &str, bytes: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = (bytes..text.len()).find(|&at| is_cut(text, at)).unwrap_or(text.len());
        let (piece, rest) = text.split_at(end);
        text = rest;
        (!piece.is_empty()).then_some(piece)
    })
}

/// Where the first piece of `text` ends, or `None` if the text fits one piece. The end is at a cut, unless 64 KiB
/// pass without one. It depends only on the first 128 KiB, so a text can be cut as it is read.
pub(crate) fn long_piece(text: &str) -> Option<usize> {
    const LONGEST: usize = 1 << 17;
    let ends = (LONGEST / 2..if text.len() > LONGEST + 4 { LONGEST } else { 0 }).rev();
    ends.clone().find(|&at| is_cut(text, at)).or_else(|| ends.clone().find(|&at| text.is_char_boundary(at)))
}

/// As much of the end of `text` as may bear on how what follows is encoded.
pub(crate) fn tail(text: &str) -> &str {
    &text[text.char_indices().rev().nth(31).map_or(0, |(at, _)| at)..]
}

/// A cut is before a space that follows no other white space or, for scripts without spaces, after a lone line feed
/// that a letter follows.
#[inline]
fn is_cut(text: &str, at: usize) -> bool {
    let is_solid = |before: &str| before.ends_with(|last: char| !last.is_whitespace());
    match text.as_bytes()[at - 1..=at] {
        [b'\n', _] => is_solid(&text[..at - 1]) && text[at..].starts_with(char::is_alphabetic),
        [_, b' '] => is_solid(&text[..at]),
        _ => false,
    }
}

/// Whether nothing in `tokenizer` looks across a cut.
pub(super) fn keep_ids(tokenizer: &tokenizers::Tokenizer) -> bool {
    let steps = match tokenizer.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref(),
        Some(step) => std::slice::from_ref(step),
        None => &[],
    };
    let added_token_spans_cut = tokenizer.get_added_tokens_decoder().values().any(|token| {
        let name = &token.content;
        token.lstrip || token.rstrip || (name.contains([' ', '\n']) && !name.trim().is_empty())
    });
    matches!(tokenizer.get_normalizer(), None | Some(NormalizerWrapper::NFC(_)))
        && !added_token_spans_cut
        && steps.iter().any(splits_words)
        && steps.iter().all(|step| match step {
            PreTokenizerWrapper::ByteLevel(step) => !step.add_prefix_space,
            PreTokenizerWrapper::Digits(_) => true,
            step => splits_words(step),
        })
}

fn splits_words(step: &PreTokenizerWrapper) -> bool {
    match step {
        PreTokenizerWrapper::ByteLevel(step) => step.use_regex,
        PreTokenizerWrapper::Split(step) => {
            step.behavior == SplitDelimiterBehavior::Isolated
                && matches!(&step.pattern, SplitPattern::Regex(words)
                    if words.contains(r"\p{L}+|") && words.ends_with(WORD_PATTERN_END))
        }
        _ => false,
    }
}
