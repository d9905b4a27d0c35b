//! The examples in some tokens, and what becomes of those that are longer than a sequence.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::Random;

use super::Tokens;
use super::holdout::Census;
use super::tokens::{BLOCK, LAST, PROMPT};
use crate::formats::trained_on::TooLong;

/// A record, or a text file among records.
#[derive(Clone, Copy, Default)]
pub(super) struct Document {
    pub start: usize,
    pub len: usize,
    /// Its tokens up to the last that the loss covers. Those after it play no part.
    pub needed: usize,
    /// Whether it is cut only at a loss: the rest of an answer would be learnt without its prompt.
    pub has_prompt: bool,
    /// Where the first token that the loss covers is. Nothing predicts the very first, so that does not count.
    pub first_target: Option<usize>,
}

/// What some records need of a sequence.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lengths {
    pub records: usize,
    /// The tokens of the longest record that has a prompt, and of the longest text.
    pub prompted: usize,
    pub text: usize,
    /// The tokens of all.
    pub total: usize,
}

impl Lengths {
    pub fn of(splits: &[&Tokens]) -> Result<Self> {
        Self::of_kept(splits, Fit::new(usize::MAX, TooLong::Refuse))
    }

    /// Of the records that `fit` does not skip.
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
        // Only the marks are read, which are a small part of the files.
        let mut open = Document::default();
        let mut block = [0; BLOCK];
        for start in (0..self.len()).step_by(BLOCK) {
            let marks = &mut block[..BLOCK.min(self.len() - start)];
            self.copy_marks_to(start, marks)?;
            for mark in marks {
                if *mark & PROMPT != 0 {
                    open.has_prompt = true;
                } else {
                    open.needed = open.len + 1;
                    open.first_target = open.first_target.or((open.len > 0).then_some(open.len));
                }
                open.len += 1;
                if *mark & LAST != 0 {
                    visit(open)?;
                    open = Document { start: open.start + open.len, ..Document::default() };
                }
            }
        }
        if open.len > 0 { visit(open) } else { Ok(()) }
    }

    /// A hash of the ids and the prompts of `range`.
    fn key(&self, range: Range<usize>) -> Result<u64> {
        let mut ids = vec![0; range.len()];
        let mut marks = vec![0; range.len()];
        self.copy_to(range.start, &mut ids)?;
        self.copy_marks_to(range.start, &mut marks)?;
        let token = |(id, mark): (i32, u8)| u64::from(id.cast_unsigned()) << 1 | u64::from(mark & PROMPT);
        Ok(ids.into_iter().zip(marks).map(token).fold(Random::new(0), Random::fork).key())
    }

    /// Divides examples that were tokenized without a validation split.
    pub(super) fn hold_out(&self, share: f64, seed: u64) -> Result<[Self; 2]> {
        let mut census = Census::default();
        self.for_each_document(|Document { start, len, .. }| {
            self.key(start..start + len).map(|key| census.add(key))
        })?;
        let mut draw = census.draw(share, seed);
        let mut splits = <[Vec<Range<usize>>; 2]>::default();
        self.for_each_document(|Document { start, len, .. }| {
            let ranges = &mut splits[usize::from(draw.holds_out(self.key(start..start + len)?))];
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end += len,
                _ => ranges.push(start..start + len),
            }
            Ok(())
        })?;
        Ok(splits.map(|ranges| self.select(ranges)))
    }

    /// Whether the loss covers any token of `range` but its first.
    fn has_target(&self, range: Range<usize>) -> Result<bool> {
        let mut marks = vec![0; range.len() - 1];
        self.copy_marks_to(range.start + 1, &mut marks)?;
        Ok(marks.iter().any(|mark| mark & PROMPT == 0))
    }
}

/// What the model sees at once, and alone. A run holds one for each record, so it is small.
#[derive(Clone, Copy)]
pub(super) struct Example {
    /// Its length, above the bits of a hash of its tokens.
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
    /// Whether, in place of a refusal, it is learnt in parts, as it was in a run that began before mila had examples.
    pub cuts_records: bool,
}

impl Fit {
    pub fn new(sequence: usize, too_long: TooLong) -> Self {
        Self { sequence, window: sequence, too_long, cuts_records: false }
    }

    fn is_too_long(self, document: &Document) -> bool {
        // The last token is only a target, and so takes no position.
        document.has_prompt && document.needed > self.sequence.saturating_add(1)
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

    /// Applies the rule to the records of all `splits`. It gives a note on those that are not learnt whole, or else
    /// refuses them. `remedy` says how to get a sequence of the length that it is given.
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
        let records = format!("{long} of {all} records");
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
            match self.too_long {
                _ if !document.has_prompt => {
                    cuts(self.window).try_for_each(|cut| add(cut..positions.min(cut + self.window)))
                }
                _ if !self.is_too_long(&document) => add(0..positions),
                // From the end, so that the last answer has as much of its prompt as fits.
                TooLong::Refuse => cuts(sequence)
                    .try_for_each(|cut| add((positions - cut).saturating_sub(sequence)..positions - cut)),
                TooLong::Truncate => add(0..sequence),
                TooLong::Skip => Ok(()),
            }
        })?;
        examples.sort_unstable_by_key(|example| example.sort_key);
        examples.shrink_to_fit();
        Ok(examples)
    }
}
