//! Preference pairs. Each is two consecutive documents: a prompt with its chosen answer, and with its rejected one.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::Random;
use mila_nn::Batch;

use super::examples::Fit;
use super::{HostBatch, Tokens};
use crate::model::SequenceLimits;

struct Pair {
    /// A hash of its tokens.
    key: u64,
    /// The positions of the chosen side and of the rejected one. A position's target is the token after it.
    sides: [Range<usize>; 2],
}

/// The pairs that fit a sequence, in an order that depends on their contents alone.
pub(crate) struct Pairs {
    pub tokens: Tokens,
    pairs: Vec<Pair>,
    /// The positions of the longest side.
    longest: usize,
    /// The most sides that share a row of a batch. The more do, the less of it is padding.
    sides_per_row: usize,
    /// How many have two sides that are the same, as far as they fit.
    pub ties: usize,
}

impl Pairs {
    pub fn new(tokens: &Tokens, fit: Fit, limits: SequenceLimits) -> Result<Self> {
        let mut pairs = Vec::new();
        let mut chosen = None;
        let mut ties = 0;
        tokens.for_each_document(|document| {
            let positions = document.needed.saturating_sub(1).min(fit.sequence);
            let side = (positions > 0 && !fit.skips(&document))
                .then_some(document.start..document.start + positions);
            match chosen.take() {
                None => chosen = Some(side),
                Some(first) => {
                    if let Some(sides) = first.zip(side).map(<[_; 2]>::from) {
                        let key = |side: &Range<usize>| tokens.key(side.start..side.end + 1);
                        let keys = [key(&sides[0])?, key(&sides[1])?];
                        ties += usize::from(keys[0] == keys[1]);
                        pairs.push(Pair { key: Random::new(keys[0]).fork(keys[1]).key(), sides });
                    }
                }
            }
            Ok(())
        })?;
        ensure!(chosen.is_none(), "the tokens end in the middle of a preference pair; prepare them again");
        pairs.sort_by_key(|pair| pair.key);
        let longest = pairs.iter().flat_map(|pair| &pair.sides).map(Range::len).max().unwrap_or(1);
        let sides_per_row = if limits.can_pack { (limits.context / longest).max(1) } else { 1 };
        Ok(Self { tokens: tokens.clone(), pairs, longest, sides_per_row, ties })
    }

    pub fn len(&self) -> usize {
        self.pairs.len()
    }

    /// What tells pair number `index` from any that has other tokens.
    pub fn key(&self, index: usize) -> u64 {
        self.pairs[index].key
    }

    /// The positions of one pair's chosen side.
    pub fn chosen(&self, index: usize) -> Range<usize> {
        self.pairs[index].sides[0].clone()
    }

    /// The numbers of evenly spread pairs that have about `limit` tokens.
    pub fn spread(&self, limit: usize) -> Vec<usize> {
        let tokens: usize = self.pairs.iter().flat_map(|pair| &pair.sides).map(Range::len).sum();
        let taken = limit.div_ceil((tokens / self.len().max(1)).max(1)).min(self.len());
        (0..taken).map(|index| (index as u128 * self.len() as u128 / taken as u128) as usize).collect()
    }

    /// How many pairs surely fit in a batch of about `tokens`.
    pub fn fitting_in(&self, tokens: usize) -> usize {
        (tokens / (2 * self.longest)).max(1)
    }

    /// The rows that `count` pairs take, and the sides in each.
    fn layout(&self, count: usize) -> (usize, usize) {
        let sides = 2 * count;
        (sides.div_ceil(self.sides_per_row), sides.min(self.sides_per_row).max(1))
    }

    /// The largest `[sequences, length]` of a batch of up to `count` pairs.
    pub fn shape(&self, count: usize) -> [usize; 2] {
        let (rows, per_row) = self.layout(count);
        [rows, per_row * self.longest]
    }

    /// The sides of the pairs `numbers`, a row at a time. The rows have about equally many.
    fn rows<'a>(
        &'a self,
        numbers: &'a [usize],
    ) -> impl Iterator<Item = impl Iterator<Item = Range<usize>> + Clone> + Clone {
        let sides = 2 * numbers.len();
        let rows = self.layout(numbers.len()).0;
        let side = |at: usize| self.pairs[numbers[at / 2]].sides[at % 2].clone();
        (0..rows).map(move |row| (row * sides / rows..(row + 1) * sides / rows).map(side))
    }

    pub fn fill(&self, staging: &mut HostBatch, batch: &mut Batch, numbers: &[usize]) -> Result<()> {
        staging.fill_examples(batch, &self.tokens, self.rows(numbers))
    }

    /// Where each side lies among the tokens of `batch`, which was filled with `numbers`: chosen and rejected in turn.
    pub fn spans<'a>(
        &'a self,
        batch: &Batch,
        numbers: &'a [usize],
    ) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let width = batch.ids().shape().width();
        self.rows(numbers).enumerate().flat_map(move |(row, sides)| {
            sides.scan(row * width, |at, side| {
                *at += side.len();
                Some(*at - side.len()..*at)
            })
        })
    }
}

impl Tokens {
    /// The chosen sides alone, of tokens that hold pairs.
    pub(crate) fn chosen_sides(&self) -> Result<Self> {
        let mut documents = Vec::new();
        self.for_each_document(|document| {
            documents.push(document.start..document.start + document.len);
            Ok(())
        })?;
        Ok(self.select(documents.into_iter().step_by(2).collect()))
    }
}
