//! What each step of a run trains on. It follows from the step's number, so resuming needs no state.

use std::ops::Range;

use anyhow::Result;
use mila_core::Random;
use mila_nn::Batch;

use super::shuffle::permute;
use super::{HostBatch, Packing, Tokens, Windows};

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
}

impl Order {
    /// The steps of an epoch, when each takes up to `step_size` sequences. An epoch of examples is whole steps.
    pub fn steps_per_epoch(&self, step_size: u64) -> f64 {
        match self {
            Self::Stream { windows, .. } => windows.per_epoch() as f64 / step_size as f64,
            Self::Examples { packing, .. } => (packing.sequences() as u64).div_ceil(step_size) as f64,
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
                let count = packing.sequences() as u64;
                let steps = self.steps_per_epoch(step_size) as u64;
                let epoch = Random::new(*seed).fork_named("examples").fork((steps_done - from) / steps);
                // The sequences are spread evenly, so that the last step of an epoch is not left with just a few.
                let step = (steps_done - from) % steps;
                let [first, end] = [step, step + 1]
                    .map(|step| (u128::from(step) * u128::from(count) / u128::from(steps)) as u64);
                let own = first + part.start..end.min(first + part.end);
                let numbers = own.map(|index| permute(index, count, epoch.fork_named("sequences")) as usize);
                staging.fill_examples(
                    batch,
                    &packing.tokens,
                    numbers.map(|number| packing.sequence(number, epoch)),
                )
            }
        }
    }

    /// A prompt from the training data, for sampling: that of an example, or else the first few tokens.
    pub fn sample_prompt(&self) -> Result<Vec<u32>> {
        match self {
            Self::Stream { tokens, windows, .. } => tokens.sample_prompt(0..windows.range(0).len()),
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
