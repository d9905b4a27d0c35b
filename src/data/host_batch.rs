//! Builds batches from tokens: inputs, targets with the loss mask applied, and document boundaries.

use std::ops::Range;

use anyhow::Result;
use mila_nn::Batch;

use super::Tokens;
use super::tokens::{DOCUMENT_END, LOSS_MASKED};

/// The staging buffers of one micro-batch on the host. Filling them allocates nothing.
pub(crate) struct HostBatch {
    length: usize,
    /// The input ids: `[count, length]`.
    ids: Vec<i32>,
    /// The next id, or `Batch::IGNORE` for padding and where the loss mask is set: `[count, length]`.
    targets: Vec<i32>,
    /// Whether a document starts at the position: `[count, length]`.
    document_starts: Vec<bool>,
    /// Scratch for the token flags of one window or example: `[length]`.
    flags: Vec<u8>,
    /// Scratch for the numbers of the preference pairs that go into a batch.
    pub(super) pairs: Vec<usize>,
}

impl HostBatch {
    /// Room for `count` sequences of `length`.
    pub fn new(count: usize, length: usize) -> Self {
        Self {
            length,
            targets: vec![Batch::IGNORE; count * length],
            ids: vec![0; count * length],
            document_starts: vec![false; count * length],
            flags: vec![0; length],
            pairs: Vec::new(),
        }
    }

    pub fn targets(&self) -> &[i32] {
        &self.targets
    }

    /// Copies the ids of `range` to position `at`, and the ids one further on as their targets.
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
                let flags = &mut self.flags[..window.len()];
                tokens.copy_flags_to(window.start, flags)?;
                for (starts_document, before) in
                    self.document_starts[used + 1..used + self.length].iter_mut().zip(flags)
                {
                    *starts_document = *before & DOCUMENT_END != 0;
                }
            }
            used += self.length;
        }
        batch.fill(&self.ids[..used], &self.targets[..used], self.length)?;
        if masks_documents {
            batch.mask_documents(&self.document_starts[..used])?;
        }
        Ok(())
    }

    /// Fills `batch` with packed sequences, each a list of ranges of `tokens`. The batch is only as wide as its
    /// fullest sequence.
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
        self.document_starts[..used].fill(true);
        for (row, examples) in sequences.enumerate() {
            let mut at = row * width;
            for example in examples {
                self.put(at, tokens, &example)?;
                self.document_starts[at + 1..at + example.len()].fill(false);
                let flags = &mut self.flags[..example.len()];
                tokens.copy_flags_to(example.start + 1, flags)?;
                for (target, flag) in self.targets[at..].iter_mut().zip(flags) {
                    if *flag & LOSS_MASKED != 0 {
                        *target = Batch::IGNORE;
                    }
                }
                at += example.len();
            }
        }
        batch.fill(&self.ids[..used], &self.targets[..used], width)?;
        batch.separate_examples(&self.document_starts[..used])
    }
}

#[cfg(test)]
impl HostBatch {
    /// Each position's id and target, and whether an example starts there. No target is left afterwards.
    pub(super) fn take_filled(&mut self) -> Vec<(i32, i32, bool)> {
        let filled = (0..self.ids.len())
            .map(|at| (self.ids[at], self.targets[at], self.document_starts[at]))
            .collect();
        self.targets.fill(Batch::IGNORE);
        filled
    }
}
