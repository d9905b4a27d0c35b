//! From tokens to batches.

use std::ops::Range;

use anyhow::Result;
use mila_nn::Batch;

use super::Tokens;
use super::tokens::{LAST, PROMPT};

/// One batch on the host. Filling it allocates nothing.
pub(crate) struct HostBatch {
    length: usize,
    ids: Vec<i32>,
    targets: Vec<i32>,
    borders: Vec<bool>,
    marks: Vec<u8>,
}

impl HostBatch {
    /// Room for `count` sequences of `length`.
    pub fn new(count: usize, length: usize) -> Self {
        Self {
            length,
            targets: vec![Batch::IGNORE; count * length],
            ids: vec![0; count * length],
            borders: vec![false; count * length],
            marks: vec![0; length],
        }
    }

    /// Puts the tokens of `range` at `at`, and those after them as their targets.
    fn put(&mut self, at: usize, tokens: &Tokens, range: &Range<usize>) -> Result<()> {
        tokens.copy_to(range.start, &mut self.ids[at..at + range.len()])?;
        tokens.copy_to(range.start + 1, &mut self.targets[at..at + range.len()])
    }

    /// Fills `batch` with one window of a stream in each sequence. A short window is padded.
    pub fn fill_windows(
        &mut self,
        batch: &mut Batch,
        tokens: &Tokens,
        windows: impl Iterator<Item = Range<usize>>,
        masks_documents: bool,
    ) -> Result<()> {
        let mut used = 0;
        for window in windows {
            self.put(used, tokens, &window)?;
            self.targets[used + window.len()..used + self.length].fill(Batch::IGNORE);
            if masks_documents {
                let marks = &mut self.marks[..window.len()];
                tokens.copy_marks_to(window.start, marks)?;
                for (border, before) in self.borders[used + 1..used + self.length].iter_mut().zip(marks) {
                    *border = *before & LAST != 0;
                }
            }
            used += self.length;
        }
        batch.fill(&self.ids[..used], &self.targets[..used], self.length)?;
        if masks_documents { batch.mask_documents(&self.borders[..used]) } else { Ok(()) }
    }

    /// Fills `batch` with sequences of examples. It is only as wide as the fullest of them needs.
    pub fn fill_examples<S: Iterator<Item = Range<usize>>>(
        &mut self,
        batch: &mut Batch,
        tokens: &Tokens,
        sequences: impl Iterator<Item = S> + Clone,
    ) -> Result<()> {
        let fullest = sequences.clone().map(|examples| examples.map(|example| example.len()).sum()).max();
        let width = fullest.unwrap_or(1usize);
        // A batch with no sequence has one of padding.
        let used = sequences.clone().count().max(1) * width;
        self.ids[..used].fill(0);
        self.targets[..used].fill(Batch::IGNORE);
        self.borders[..used].fill(true);
        for (row, examples) in sequences.enumerate() {
            let mut at = row * width;
            for example in examples {
                self.put(at, tokens, &example)?;
                self.borders[at + 1..at + example.len()].fill(false);
                let marks = &mut self.marks[..example.len()];
                tokens.copy_marks_to(example.start + 1, marks)?;
                for (target, mark) in self.targets[at..].iter_mut().zip(marks) {
                    if *mark & PROMPT != 0 {
                        *target = Batch::IGNORE;
                    }
                }
                at += example.len();
            }
        }
        batch.fill(&self.ids[..used], &self.targets[..used], width)?;
        batch.separate_examples(&self.borders[..used])
    }
}

#[cfg(test)]
impl HostBatch {
    /// Each position's id and target, and whether an example starts there. No target is left afterwards.
    pub(super) fn take_filled(&mut self) -> Vec<(i32, i32, bool)> {
        let filled =
            (0..self.ids.len()).map(|at| (self.ids[at], self.targets[at], self.borders[at])).collect();
        self.targets.fill(Batch::IGNORE);
        filled
    }
}
