//! Turns documents into training examples, and applies `data.too_long` to those longer than a sequence.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::Random;

use super::Tokens;
use super::holdout::KeyCounts;
use super::tokens::{BLOCK, DOCUMENT_END, LOSS_MASKED};
use crate::formats::trained_on::TooLong;

/// The position and the loss mask of one record, or of one text file among records.
#[derive(Clone, Copy, Default)]
pub(super) struct Document {
    pub start: usize,
    pub len: usize,
    /// The number of tokens up to the last one that the loss covers. Later tokens are not trained on.
    pub needed: usize,
    /// Whether any token is masked. Cutting such a record would separate its answer from its prompt.
    pub has_prompt: bool,
    /// The offset of the first token that the loss covers. Offset 0 does not count, as nothing predicts it.
    pub first_target: Option<usize>,
}

/// Length statistics of records, from which the sequence length is chosen.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lengths {
    pub records: usize,
    /// The length of the longest record that has a prompt.
    pub prompted: usize,
    /// The length of the longest record that has none.
    pub text: usize,
    /// The sum of all lengths.
    pub total: usize,
}

impl Lengths {
    pub fn of(splits: &[&Tokens]) -> Result<Self> {
        Self::of_kept(splits, Fit::new(usize::MAX, TooLong::Refuse))
    }

    /// The lengths of the records that `fit` does not skip.
    pub fn of_kept(splits: &[&Tokens], fit: Fit) -> Result<Self> {
        let mut lengths = Self::default();
        for tokens in splits.iter().filter(|tokens| tokens.holds_examples()) {
            tokens.for_each_document(|document| {
                if !fit.skips(&document) {
                    let longest = if document.has_prompt { &mut lengths.prompted } else { &mut lengths.text };
                    *longest = document.needed.max(*longest);
                    lengths.records += 1;
                    lengths.total += document.needed;
                }
                Ok(())
            })?;
        }
        Ok(lengths)
    }

    pub fn longest(self) -> usize {
        self.prompted.max(self.text)
    }
}

impl Tokens {
    pub(super) fn for_each_document(&self, mut visit: impl FnMut(Document) -> Result<()>) -> Result<()> {
        // Only the flags are read, which are a small part of the files.
        let mut open = Document::default();
        let mut block = [0; BLOCK];
        for start in (0..self.len()).step_by(BLOCK) {
            let flags = &mut block[..BLOCK.min(self.len() - start)];
            self.copy_flags_to(start, flags)?;
            for flag in flags {
                if *flag & LOSS_MASKED != 0 {
                    open.has_prompt = true;
                } else {
                    open.needed = open.len + 1;
                    open.first_target = open.first_target.or((open.len > 0).then_some(open.len));
                }
                open.len += 1;
                if *flag & DOCUMENT_END != 0 {
                    visit(open)?;
                    open = Document { start: open.start + open.len, ..Document::default() };
                }
            }
        }
        if open.len > 0 {
            visit(open)?;
        }
        Ok(())
    }

    /// A hash of the ids and the loss mask in `range`.
    pub(super) fn key(&self, range: Range<usize>) -> Result<u64> {
        let mut ids = vec![0; range.len()];
        let mut flags = vec![0; range.len()];
        self.copy_to(range.start, &mut ids)?;
        self.copy_flags_to(range.start, &mut flags)?;
        let token =
            |(id, flag): (i32, u8)| u64::from(id.cast_unsigned()) << 1 | u64::from(flag & LOSS_MASKED);
        Ok(ids.into_iter().zip(flags).map(token).fold(Random::new(0), Random::fork).key())
    }

    /// Calls `visit` with the range of each record, which is this many `documents`.
    fn for_each_record(
        &self,
        documents: usize,
        mut visit: impl FnMut(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let mut seen = 0;
        let mut first = 0;
        self.for_each_document(|Document { start, len, .. }| {
            seen += 1;
            if seen % documents == 0 {
                visit(std::mem::replace(&mut first, start + len)..start + len)?;
            }
            Ok(())
        })
    }

    /// Splits records of this many `documents`, which were tokenized without a validation split, into `[train, validation]`.
    pub(super) fn hold_out(&self, share: f64, seed: u64, documents: usize) -> Result<[Self; 2]> {
        let mut key_counts = KeyCounts::default();
        self.for_each_record(documents, |record| {
            key_counts.add(self.key(record)?);
            Ok(())
        })?;
        let mut draw = key_counts.draw(share, seed);
        let mut splits = <[Vec<Range<usize>>; 2]>::default();
        self.for_each_record(documents, |record| {
            let ranges = &mut splits[usize::from(draw.holds_out(self.key(record.clone())?))];
            match ranges.last_mut() {
                Some(last) if last.end == record.start => last.end = record.end,
                _ => ranges.push(record),
            }
            Ok(())
        })?;
        Ok(splits.map(|ranges| self.select(ranges)))
    }

    /// Whether the loss covers any token of `range` but its first.
    fn has_target(&self, range: Range<usize>) -> Result<bool> {
        let mut flags = vec![0; range.len() - 1];
        self.copy_flags_to(range.start + 1, &mut flags)?;
        Ok(flags.iter().any(|flag| flag & LOSS_MASKED == 0))
    }
}

/// A range of tokens that attends only to itself. A run holds one for each record, so the struct is kept small.
#[derive(Clone, Copy)]
pub(super) struct Example {
    /// The length in the high bits, and `HASH_BITS` of a hash of the tokens in the low bits.
    sort_key: u64,
    pub start: usize,
}

impl Example {
    const HASH_BITS: u32 = 39;

    fn new(positions: Range<usize>, hash: u64) -> Self {
        let sort_key = (positions.len() as u64) << Self::HASH_BITS | hash >> (u64::BITS - Self::HASH_BITS);
        Self { sort_key, start: positions.start }
    }

    /// The positions that it takes: one fewer than its tokens.
    pub fn len(self) -> usize {
        (self.sort_key >> Self::HASH_BITS) as usize
    }
}

/// The length that examples must fit, and what happens to a record with a prompt that does not.
#[derive(Clone, Copy)]
pub(crate) struct Fit {
    pub sequence: usize,
    /// The length of the pieces that texts are cut into.
    pub window: usize,
    pub too_long: TooLong,
    /// Whether a record that would be refused is cut into parts. Runs that began with mila 0.1.0 need this to resume.
    pub cuts_records: bool,
    /// Whether the documents are the sides of preference pairs, none of which can be cut like a text.
    pub is_paired: bool,
}

impl Fit {
    pub fn new(sequence: usize, too_long: TooLong) -> Self {
        Self { sequence, window: sequence, too_long, cuts_records: false, is_paired: false }
    }

    fn is_too_long(self, document: &Document) -> bool {
        // The last token is only a target, and so takes no position.
        (document.has_prompt || self.is_paired) && document.needed > self.sequence.saturating_add(1)
    }

    fn has_answer_within(self, document: &Document) -> bool {
        document.first_target.is_some_and(|target| target <= self.sequence)
    }

    pub(super) fn tokens_kept(self, document: &Document) -> usize {
        if self.too_long == TooLong::Truncate && self.is_too_long(document) {
            self.sequence + 1
        } else {
            document.len
        }
    }

    pub(super) fn skips(self, document: &Document) -> bool {
        match self.too_long {
            TooLong::Refuse => false,
            TooLong::Skip => self.is_too_long(document),
            TooLong::Truncate => self.is_too_long(document) && !self.has_answer_within(document),
        }
    }

    /// Checks the records of all `splits` against `too_long`. If some are too long, it returns a note or an error.
    /// `remedy` takes the length needed, and returns the advice for that error.
    pub fn check(self, splits: &[&Tokens], remedy: impl FnOnce(usize) -> String) -> Result<Option<String>> {
        let mut all = 0;
        let mut long = 0;
        let mut longest = 0;
        let mut all_prompt = 0;
        for tokens in splits.iter().filter(|tokens| tokens.holds_examples()) {
            tokens.for_each_document(|document| {
                all += 1;
                if self.is_too_long(&document) {
                    long += 1;
                    longest = document.needed.max(longest);
                    all_prompt += usize::from(!self.has_answer_within(&document));
                }
                Ok(())
            })?;
        }
        if long == 0 {
            return Ok(None);
        }
        let records = format!(
            "{long} of {all} {}",
            if self.is_paired { "answers with their prompts" } else { "records" }
        );
        let excess =
            format!("longer than the sequence of {} tokens, and the longest has {longest}", self.sequence);
        ensure!(
            self.too_long != TooLong::Refuse || self.cuts_records,
            "{records} are {excess}; {}, or set `data.too_long` to \"skip\" or \"truncate\"",
            remedy(longest)
        );
        Ok(Some(match self.too_long {
            TooLong::Refuse => {
                format!("warning: {records} are {excess}; they are learnt in parts, as before")
            }
            TooLong::Skip => format!("skipped {records}, which are {excess}"),
            TooLong::Truncate if all_prompt == 0 => format!("truncated {records}, which are {excess}"),
            TooLong::Truncate => {
                format!(
                    "{records} are {excess}: skipped {all_prompt} whose prompt alone is, and truncated the others"
                )
            }
        }))
    }

    /// The examples of `tokens`, in an order that depends on their contents alone: by length, and then by hash.
    pub(super) fn examples(self, tokens: &Tokens) -> Result<Vec<Example>> {
        let sequence = self.sequence;
        let mut examples = Vec::new();
        tokens.for_each_document(|document| {
            let positions = document.needed.saturating_sub(1);
            let mut add = |part: Range<usize>| -> Result<()> {
                let start = document.start + part.start;
                let is_whole = part.len() == positions;
                if !part.is_empty()
                    && (is_whole
                        || !document.has_prompt
                        || tokens.has_target(start..start + part.len() + 1)?)
                {
                    let hash = tokens.key(start..start + part.len() + 1)?;
                    examples.push(Example::new(start..start + part.len(), hash));
                }
                Ok(())
            };
            let cuts = |length| (0..positions).step_by(length);
            if !document.has_prompt {
                for cut in cuts(self.window) {
                    add(cut..positions.min(cut + self.window))?;
                }
                return Ok(());
            }
            if !self.is_too_long(&document) {
                return add(0..positions);
            }
            match self.too_long {
                // Only `cuts_records` gets here. Cut from the end, so that the last answer keeps as much of its
                // prompt as fits.
                TooLong::Refuse => {
                    for cut in cuts(sequence) {
                        let end = positions - cut;
                        add(end.saturating_sub(sequence)..end)?;
                    }
                    Ok(())
                }
                TooLong::Truncate => add(0..sequence),
                TooLong::Skip => Ok(()),
            }
        })?;
        examples.sort_unstable_by_key(|example| example.sort_key);
        examples.shrink_to_fit();
        Ok(examples)
    }
}
