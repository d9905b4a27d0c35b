//! What each step of a run trains on. It follows from the step's number, so resuming needs no state.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use mila_core::Random;
use mila_nn::Batch;

use super::shuffle::permute;
use super::{HostBatch, Packing, Pairs, Tokens, Windows};

pub(crate) enum Order {
    Stream {
        tokens: Tokens,
        windows: Windows,
        masks_documents: bool,
    },
    Examples {
        packing: Packing,
        seed: u64,
        /// The number of steps that the run had taken before its first epoch of examples.
        from: u64,
    },
    Pairs {
        pairs: Arc<Pairs>,
        seed: u64,
    },
}

/// The numbers, below `count`, of the `part` of step number `step`, from 0, and the generator of its epoch.
fn shuffled(
    count: usize,
    seed: u64,
    step: u64,
    step_size: u64,
    part: Range<u64>,
) -> (impl Iterator<Item = usize> + Clone, Random) {
    let count = count as u64;
    let steps = count.div_ceil(step_size);
    let epoch = Random::new(seed).fork_named("examples").fork(step / steps);
    // They are spread evenly, so that the last step of an epoch is not left with just a few.
    let step = step % steps;
    let [first, end] =
        [step, step + 1].map(|step| (u128::from(step) * u128::from(count) / u128::from(steps)) as u64);
    let own = first + part.start..end.min(first + part.end);
    (own.map(move |index| permute(index, count, epoch.fork_named("sequences")) as usize), epoch)
}

impl Order {
    /// The largest `[sequences, length]` of a micro-batch that has `batch` sequences of `sequence`, or `batch` pairs.
    pub fn shape(&self, batch: usize, sequence: usize) -> [usize; 2] {
        match self {
            Self::Pairs { pairs, .. } => pairs.shape(batch),
            _ => [batch, sequence],
        }
    }

    /// How many pairs the step after `steps_done` has, if these are pairs.
    pub fn pairs_in_step(&self, steps_done: u64, step_size: u64) -> usize {
        let Self::Pairs { pairs, seed } = self else { return 0 };
        shuffled(pairs.len(), *seed, steps_done, step_size, 0..step_size).0.count()
    }

    /// Makes `numbers` those of the pairs that [`fill`](Self::fill) takes, if these are pairs.
    pub fn list_pairs(&self, steps_done: u64, step_size: u64, part: Range<u64>, numbers: &mut Vec<usize>) {
        numbers.clear();
        if let Self::Pairs { pairs, seed } = self {
            numbers.extend(shuffled(pairs.len(), *seed, steps_done, step_size, part).0);
        }
    }

    /// The steps of an epoch, when each takes up to `step_size` sequences. An epoch of examples is whole steps.
    pub fn steps_per_epoch(&self, step_size: u64) -> f64 {
        match self {
            Self::Stream { windows, .. } => windows.per_epoch() as f64 / step_size as f64,
            Self::Examples { packing, .. } => (packing.sequences() as u64).div_ceil(step_size) as f64,
            Self::Pairs { pairs, .. } => (pairs.len() as u64).div_ceil(step_size) as f64,
        }
    }

    /// Fills `batch` with one micro-batch: the sequences `part`, out of the `step_size` of the step after
    /// `steps_done`.
    pub fn fill(
        &self,
        staging: &mut HostBatch,
        batch: &mut Batch,
        steps_done: u64,
        step_size: u64,
        part: Range<u64>,
    ) -> Result<()> {
        match self {
            Self::Stream { tokens, windows, masks_documents } => {
                let windows = part.map(|index| windows.range(steps_done * step_size + index));
                staging.fill_windows(batch, tokens, windows, *masks_documents)
            }
            Self::Examples { packing, seed, from } => {
                let (numbers, epoch) =
                    shuffled(packing.sequences(), *seed, steps_done - from, step_size, part);
                staging.fill_examples(
                    batch,
                    &packing.tokens,
                    numbers.map(|number| packing.sequence(number, epoch)),
                )
            }
            Self::Pairs { pairs, .. } => {
                let mut numbers = std::mem::take(&mut staging.pairs);
                self.list_pairs(steps_done, step_size, part, &mut numbers);
                let outcome = pairs.fill(staging, batch, &numbers);
                staging.pairs = numbers;
                outcome
            }
        }
    }

    /// A prompt from the training data, for sampling: that of an example, or else the first few tokens.
    pub fn sample_prompt(&self) -> Result<Vec<u32>> {
        match self {
            Self::Stream { tokens, windows, .. } => tokens.sample_prompt(0..windows.range(0).len()),
            Self::Pairs { pairs, .. } => pairs.tokens.sample_prompt(pairs.chosen(0)),
            Self::Examples { packing, .. } => {
                let example = packing.sequence(packing.sequences() / 2, Random::new(0)).last();
                match example {
                    Some(example) => packing.tokens.sample_prompt(example),
                    None => Ok(Vec::new()),
                }
            }
        }
    }
}
