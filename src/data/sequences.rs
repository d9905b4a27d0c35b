//! From a stream of tokens to batches.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_nn::Batch;

use super::tokens::{LAST, PROMPT};
use super::{Tokens, Windows};
use crate::TrainConfig;

/// One batch on the host. Filling it allocates nothing.
pub(crate) struct Sequences {
    length: usize,
    masks_documents: bool,
    ids: Vec<i32>,
    targets: Vec<i32>,
    borders: Vec<bool>,
    /// Of one sequence and its last target.
    marks: Vec<u8>,
}

impl Sequences {
    pub fn new(count: usize, length: usize, masks_documents: bool) -> Self {
        let (ids, borders) = (vec![0; count * length], vec![false; count * length]);
        Self { length, masks_documents, targets: ids.clone(), ids, borders, marks: vec![0; length + 1] }
    }

    /// Fills `batch` with the tokens of each window, and those after them as targets. A short window is padded.
    pub fn fill(
        &mut self,
        batch: &mut Batch,
        tokens: &Tokens,
        windows: impl Iterator<Item = Range<usize>>,
    ) -> Result<()> {
        let (mut used, is_marked) = (0, self.masks_documents || tokens.has_prompts());
        for Range { start, end } in windows {
            let (row, len) = (used..used + self.length, end - start);
            let (targets, marks) = (&mut self.targets[row.clone()], &mut self.marks[..=len]);
            tokens.copy_to(start, &mut self.ids[used..used + len]);
            tokens.copy_to(start + 1, &mut targets[..len]);
            targets[len..].fill(Batch::IGNORE);
            if is_marked {
                tokens.copy_marks_to(start, marks);
                for (target, _) in targets.iter_mut().zip(&marks[1..]).filter(|(_, mark)| *mark & PROMPT != 0)
                {
                    *target = Batch::IGNORE;
                }
                for (border, before) in self.borders[row.clone()][1..].iter_mut().zip(&*marks) {
                    *border = before & LAST != 0;
                }
            }
            used = row.end;
        }
        batch.fill(&self.ids[..used], &self.targets[..used], self.length)?;
        if self.masks_documents { batch.mask_documents(&self.borders[..used]) } else { Ok(()) }
    }
}

impl Tokens {
    /// Windows of up to `sequence` whose targets are every token but the first, once each. Among prompts they end
    /// with a record where they can, so that no answer is scored without its prompt.
    pub(crate) fn windows(&self, sequence: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        let (mut start, last) = (0, self.len().saturating_sub(1));
        std::iter::from_fn(move || {
            let mut window = Some(start..last.min(start + sequence)).filter(|window| !window.is_empty())?;
            if self.has_prompts() && window.end < last {
                let border = (start + 1..=window.end).rev().find(|&at| self.mark(at) & LAST != 0);
                window.end = border.unwrap_or(window.end);
                start = window.end + usize::from(border.is_some_and(|at| self.mark(at + 1) & PROMPT != 0));
            } else {
                start = window.end;
            }
            Some(window)
        })
    }

    fn mark(&self, at: usize) -> u8 {
        let mut mark = [0];
        self.copy_marks_to(at, &mut mark);
        mark[0]
    }
}

/// The windows of a run, which among prompts and answers are moved to where they teach the most.
pub(crate) struct Order {
    /// Among prompts, the opening is repeated after the end, so that the first and last records get their share.
    pub tokens: Tokens,
    /// Without that.
    len: usize,
    sequence: usize,
    windows: Windows,
}

impl Order {
    pub fn new(tokens: &Tokens, train: &TrainConfig) -> Result<Self> {
        let (len, sequence) = (tokens.len(), train.sequence);
        let mut order =
            Self { tokens: tokens.clone(), len, sequence, windows: Windows::new(len, sequence, train.seed)? };
        if tokens.has_prompts() {
            ensure!(
                (0..len).any(|at| order.mark(at) & PROMPT == 0),
                "the training data is all prompts; add answers"
            );
            order.tokens = tokens.followed_by(0..sequence);
            order.windows = Windows::new(len + sequence, sequence, train.seed)?;
        }
        Ok(order)
    }

    fn mark(&self, at: usize) -> u8 {
        self.tokens.mark(at % self.len)
    }

    /// Where the run's `n`-th window starts. An answer without its prompt would teach the model to make things up, so
    /// a record that fits a window starts it. No window is without a target.
    pub fn start(&self, n: u64) -> usize {
        let (start, sequence) = (self.windows.start(n), self.sequence);
        if self.tokens.len() == self.len {
            return start;
        }
        // A lap ahead, so that looking back never goes below zero.
        let start = start + self.len;
        let target =
            (start + 1..=start + self.len).find(|&at| self.mark(at) & PROMPT == 0).unwrap_or(start + 1);
        let is_last = |&at: &usize| self.mark(at) & LAST != 0;
        let first = (target - sequence - 1..target).rev().find(is_last).map(|last| last + 1);
        let fits = |&first: &usize| (target..=first + sequence).any(|at| is_last(&at) && at > first);
        let otherwise = if target <= start + sequence { start } else { target - sequence.div_ceil(2) };
        first.filter(fits).unwrap_or(otherwise) % self.len
    }
}
