//! The log-probabilities of a prompt's own tokens.

use std::ops::Range;

use mila_core::ops::Pick;

use super::completion::Token;

/// They are gathered in prefill, where each position of the prompt gets a row of logits.
#[derive(Default)]
pub(super) struct PromptScores {
    /// The positions that have rows in the current step.
    pub positions: Range<usize>,
    /// `[prompt - 1, 1 + alternatives]`: each token after the first, with the likeliest at its position.
    pub tokens: Vec<Token>,
    pub is_complete: bool,
}

impl PromptScores {
    /// Keeps the picks of the current step's rows, of which `each` are wanted. The last position of a prompt of `len`
    /// tokens predicts a new token, so its picks are returned.
    pub fn keep<'a>(
        &mut self,
        rows: impl Iterator<Item = &'a [Pick]>,
        each: usize,
        len: usize,
    ) -> Option<&'a [Pick]> {
        // A sequence that was preempted starts again.
        self.tokens.truncate(self.positions.start * each);
        for (position, picks) in std::mem::take(&mut self.positions).zip(rows) {
            if position + 1 == len {
                self.is_complete = true;
                return Some(picks);
            }
            self.tokens.extend(picks[..each].iter().map(|&pick| Token::from_pick(pick)));
        }
        None
    }
}
