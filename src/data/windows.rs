//! The order in which training reads a stream.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::Random;

use super::shuffle::permute;

/// Where each training window of `sequence + 1` tokens starts.
///
/// An epoch lays its windows end to end from a random offset, the phase, so that no token is a target twice. It
/// visits them in a random order. A window depends only on its number, so resuming needs no state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Windows {
    sequence: u64,
    per_epoch: u64,
    phases: u64,
    random: Random,
}

impl Windows {
    pub fn new(tokens: usize, sequence: usize, seed: u64) -> Result<Self> {
        ensure!(sequence > 0, "train.sequence is 0; set it to at least 1");
        ensure!(
            tokens > sequence,
            "the training data has {tokens} tokens, and a sequence of {sequence} needs at least {}; add \
             data, lower train.sequence or lower data.validation",
            sequence as u128 + 1
        );
        let tokens = tokens as u64;
        let sequence = sequence as u64;
        // One window fewer than might fit leaves room for every alignment.
        let per_epoch = (tokens / sequence - 1).max(1);
        let phases = tokens - per_epoch * sequence;
        Ok(Self { sequence, per_epoch, phases, random: Random::new(seed).fork_named("windows") })
    }

    pub fn per_epoch(&self) -> u64 {
        self.per_epoch
    }

    /// The positions of the run's `n`-th window, counting from 0. The token after each is its target.
    pub fn range(&self, n: u64) -> Range<usize> {
        let start = self.start(n);
        start..start + self.sequence as usize
    }

    fn start(&self, n: u64) -> usize {
        let epoch = self.random.fork(n / self.per_epoch);
        let phase = epoch.below(0, self.phases);
        (phase + permute(n % self.per_epoch, self.per_epoch, epoch) * self.sequence) as usize
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_sequence_needs_one_token_more() {
        for (tokens, sequence, need) in [(8, 8, "at least 9"), (0, 8, "at least 9"), (8, 0, "at least 1")] {
            assert!(Windows::new(tokens, sequence, 0).unwrap_err().to_string().contains(need));
        }
        assert!((0..20).all(|n| Windows::new(9, 8, 0).unwrap().start(n) == 0));
    }

    #[test]
    fn each_epoch_covers_the_data_and_all_starts_come_up() {
        for (tokens, sequence) in [(2, 1), (10, 8), (17, 8), (64, 4), (65, 4), (103, 7), (258, 1)] {
            let windows = Windows::new(tokens, sequence, 1).unwrap();
            let mut seen = BTreeSet::new();
            for epoch in 0..200 {
                let numbers = epoch * windows.per_epoch..(epoch + 1) * windows.per_epoch;
                let mut starts: Vec<usize> = numbers.map(|n| windows.start(n)).collect();
                starts.sort();
                assert!(starts.windows(2).all(|pair| pair[1] - pair[0] == sequence));
                seen.extend(starts);
            }
            assert_eq!(seen, (0..tokens - sequence).collect());
        }
    }

    #[test]
    fn seeds_and_epochs_shuffle_differently() {
        let order = |seed, epoch: u64| -> Vec<usize> {
            let windows = Windows::new(1001, 1, seed).unwrap();
            (0..1000).map(|n| windows.start(epoch * 1000 + n)).collect()
        };
        let first = order(1, 0);
        for other in [order(2, 0), order(1, 1), (0..1000).collect()] {
            assert!(first.iter().zip(&other).filter(|(a, b)| a == b).count() < 10);
        }
        let rises = first.windows(2).filter(|pair| pair[0] < pair[1]).count();
        assert!((450..550).contains(&rises), "{rises}");
    }
}
