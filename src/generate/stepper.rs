//! One decoding step over a ragged batch.

use anyhow::Result;
use mila_core::{DType, KvCache, Tensor};
use mila_nn::{Build, Model, ModuleExt};

use super::Sequence;

/// The most prompt tokens that one step takes, which bounds the workspace.
const PREFILL_CHUNK: usize = 512;

/// The buffers of a step, on the host and on the device.
pub(super) struct Stepper {
    pub cache: KvCache,
    /// Each sequence in the step, with its number of tokens.
    additions: Vec<(usize, usize)>,
    host_ids: Vec<i32>,
    /// The last row of each sequence that is now fed in full.
    host_rows: Vec<i32>,
    ids: Tensor,
    rows: Tensor,
    /// A row for each of [`finished`](Self::finished).
    pub logits: Tensor,
    capacity: usize,
}

impl Stepper {
    pub fn new(model: &mut Model, sequences: &[Sequence]) -> Result<Self> {
        let (count, vocab) = (sequences.len(), model.config().vocab);
        let capacity =
            sequences.iter().map(|sequence| sequence.prompt).sum::<usize>().min(PREFILL_CHUNK).max(count);
        let plan = model.build(Build::evaluation([capacity, 1]))?;
        model.initialize()?;
        Ok(Self {
            cache: plan.new_cache()?,
            additions: Vec::with_capacity(count),
            host_ids: Vec::with_capacity(capacity),
            host_rows: Vec::with_capacity(count),
            ids: Tensor::zeros([capacity], DType::I32, &plan.device)?,
            rows: Tensor::zeros([count], DType::I32, &plan.device)?,
            logits: Tensor::zeros([count, vocab], plan.dtype, &plan.device)?,
            capacity,
        })
    }

    /// Feeds the `wanted` sequences as far as there is room, and says whether there was anything to feed.
    pub fn step(
        &mut self,
        model: &mut Model,
        sequences: &[Sequence],
        wanted: impl Fn(&Sequence) -> bool,
    ) -> Result<bool> {
        self.additions.clear();
        self.host_ids.clear();
        self.host_rows.clear();
        for (index, sequence) in
            sequences.iter().enumerate().filter(|(_, sequence)| sequence.finish.is_none() && wanted(sequence))
        {
            let waiting = &sequence.tokens[self.cache.tokens(index)..];
            let taken = waiting.len().min(self.capacity - self.host_ids.len());
            if taken > 0 {
                self.additions.push((index, taken));
                self.host_ids.extend(waiting[..taken].iter().map(|&id| id as i32));
                self.host_rows.extend((taken == waiting.len()).then_some(self.host_ids.len() as i32 - 1));
            }
        }
        if self.additions.is_empty() {
            return Ok(false);
        }
        for (tensor, values) in [(&mut self.ids, &self.host_ids), (&mut self.rows, &self.host_rows)] {
            tensor.fit([values.len(), 1])?;
            tensor.write(values)?;
        }
        model.decode_selected(
            &self.ids,
            &self.rows,
            &mut self.logits,
            self.cache.advance(&self.additions)?,
        )?;
        Ok(true)
    }

    /// The sequences that the last step gave logits for. Only the last one fed can have been cut short.
    pub fn finished(&self) -> impl Iterator<Item = usize> {
        self.additions.iter().map(|addition| addition.0).take(self.host_rows.len())
    }
}
