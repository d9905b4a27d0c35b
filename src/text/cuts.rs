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

/// A cut is before a space between two letters or, for scripts without spaces, after a lone line
/// feed that a letter follows.
fn is_cut(text: &str, at: usize) -> bool {
    let Some((before, after)) = text.split_at_checked(at) else { return false };
    match (before.strip_suffix('\n'), after.strip_prefix(' ')) {
        (None, Some(word)) => before.ends_with(char::is_alphabetic) && word.starts_with(char::is_alphabetic),
        (Some(line), None) => {
            line.ends_with(|last: char| !last.is_whitespace()) && after.starts_with(char::is_alphabetic)
        }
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
