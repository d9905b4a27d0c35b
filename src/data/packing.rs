//! Sequence packing: several examples share one sequence, so that little of it is padding.
//!
//! The lengths that share a sequence are chosen once, so every epoch has the same number of sequences. Each epoch
//! then draws anew which example of a length goes where. So what a step holds follows from its number alone.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::Random;

use super::Tokens;
use super::examples::{Example, Fit};
use super::shuffle::permute;

/// The assignment of examples to sequences.
pub(crate) struct Packing {
    pub tokens: Tokens,
    /// The length of the longest sequence.
    pub length: usize,
    /// The total length of all sequences, padding included.
    pub capacity: usize,
    /// Sorted by length.
    examples: Vec<Example>,
    /// Indices into `examples`, one sequence after another: `[examples]`.
    members: Vec<u32>,
    /// Where each sequence ends in `members`: `[sequences]`.
    ends: Vec<u32>,
}

/// The examples that are not packed yet: for each length, a range of indices.
struct Pool(BTreeMap<usize, Range<usize>>);

impl Pool {
    fn longest_within(&self, room: usize) -> Option<usize> {
        self.0.range(..=room).next_back().map(|(&len, _)| len)
    }

    fn take(&mut self, len: usize) -> Option<usize> {
        let left = self.0.get_mut(&len)?;
        let index = left.next();
        if left.start == left.end {
            self.0.remove(&len);
        }
        index
    }

    /// The longer of the one or two examples that fill `room` best.
    fn best_fit(&self, room: usize) -> Option<usize> {
        const MOST_TRIED: usize = 128;
        let mut best = None;
        for (&len, left) in self.0.range(..=room).rev().take(MOST_TRIED) {
            let partner = self.longest_within((room - len).min(len - usize::from(left.len() == 1)));
            let filled = len + partner.unwrap_or(0);
            if filled == room {
                return Some(len);
            }
            best = best.max(Some((filled, len)));
        }
        best.map(|(_, len)| len)
    }
}

impl Packing {
    /// Packs the examples that `fit` makes of `tokens` into sequences of `length`. A longer example gets a sequence
    /// of its own, and so does every example if `share` is false.
    ///
    /// A sequence starts with the longest example that is left, takes random ones while there is room for several,
    /// and ends with the best fit. That mixes the lengths, which often go with the labels, and still leaves little room.
    pub fn new(tokens: &Tokens, fit: Fit, length: usize, share: bool) -> Result<Self> {
        let examples = fit.examples(tokens)?;
        ensure!(
            u32::try_from(examples.len()).is_ok(),
            "there are over 4 billion examples; train on a part of them"
        );
        let longest = length.max(examples.last().map_or(0, |longest| longest.len()));
        let mut pool = Pool(BTreeMap::new());
        for (index, example) in examples.iter().enumerate() {
            pool.0.entry(example.len()).or_insert(index..index).end += 1;
        }
        let count = examples.len() as u64;
        let random = Random::new(0).fork_named("packing");
        let mut drawn = (0..count).map(|index| examples[permute(index, count, random) as usize].len());
        let mut positions_left: usize = examples.iter().map(|example| example.len()).sum();
        let mut members = Vec::with_capacity(examples.len());
        let mut ends = Vec::new();
        let mut capacity = 0;
        while !pool.0.is_empty() {
            let mut next = pool.longest_within(longest);
            let mut room = length.max(next.unwrap_or(0));
            capacity += room;
            while let Some(index) = next.and_then(|len| pool.take(len)) {
                members.push(index as u32);
                room -= examples[index].len();
                positions_left -= examples[index].len();
                let mean = positions_left / (examples.len() - members.len()).max(1);
                let fits = |len: &usize| *len <= room && pool.0.contains_key(len);
                let at_random = if room > 3 * mean { drawn.by_ref().take(8).find(fits) } else { None };
                next = at_random.or_else(|| pool.best_fit(room)).filter(|_| share);
            }
            ends.push(members.len() as u32);
        }
        Ok(Self { tokens: tokens.clone(), length: longest, capacity, examples, members, ends })
    }

    pub fn sequences(&self) -> usize {
        self.ends.len()
    }

    /// The positions that all examples take.
    pub fn positions(&self) -> usize {
        self.examples.iter().map(|example| example.len()).sum()
    }

    /// The ranges of `tokens` in sequence `number`, in the epoch whose generator is `random`. A position's target is
    /// the token after it.
    pub fn sequence(&self, number: usize, random: Random) -> impl Iterator<Item = Range<usize>> + Clone {
        let from = number.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.members[from as usize..self.ends[number] as usize].iter().map(move |&member| {
            let member = member as usize;
            let len = self.examples[member].len();
            let first = self.examples.partition_point(|example| example.len() < len);
            let alike = self.examples[first..].partition_point(|example| example.len() == len);
            let chosen =
                first + permute((member - first) as u64, alike as u64, random.fork(len as u64)) as usize;
            self.examples[chosen].start..self.examples[chosen].start + len
        })
    }
}
