//! Records as the model will see them.

use anyhow::Result;
use serde::Serialize;

use super::tokens::LOSS_MASKED;
use super::{Fit, Tokens};
use crate::tokenizer::{TextStream, Tokenizer};

/// A span of a record's text, with special tokens spelled out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Span {
    /// What the model reads.
    pub text: String,
    /// Whether the loss covers it.
    pub learnt: bool,
}

/// The most tokens that are shown of one record or stream.
const LONGEST: usize = 8192;
/// The tokens that are shown of a stream.
const STREAM_TOKENS: usize = 256;

/// The first `count` records of `tokens`, or the start of a stream.
pub(crate) fn preview(
    tokens: &Tokens,
    fit: Fit,
    tokenizer: &Tokenizer,
    count: usize,
) -> Result<Vec<Vec<Span>>> {
    let mut ranges = Vec::new();
    if count > 0 && tokens.holds_examples() {
        tokens.for_each_document(|document| {
            if ranges.len() < count && !fit.skips(&document) {
                ranges.push(document.start..document.start + fit.tokens_kept(&document).min(LONGEST));
            }
            Ok(())
        })?;
    } else if count > 0 {
        ranges.push(0..tokens.len().min(STREAM_TOKENS));
    }
    ranges.into_iter().map(|range| spans(&tokens.slice(range), tokenizer)).collect()
}

fn spans(record: &Tokens, tokenizer: &Tokenizer) -> Result<Vec<Span>> {
    let mut spans = Vec::<Span>::new();
    let mut stream = TextStream::new(tokenizer, &[]);
    record.for_each_block(LOSS_MASKED, |ids, flags| {
        for (&id, &flag) in ids.iter().zip(flags) {
            // Nothing comes before the first token, so nothing predicts it.
            let learnt = flag == 0 && !spans.is_empty();
            let text = stream.push(id.cast_unsigned());
            match spans.last_mut() {
                Some(last) if last.learnt == learnt => last.text += text,
                _ => spans.push(Span { text: text.into(), learnt }),
            }
        }
    })?;
    Ok(spans)
}
