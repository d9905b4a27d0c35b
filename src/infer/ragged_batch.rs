//! One forward pass over a ragged batch: prefill chunks and single decode tokens, end to end with no padding.

use anyhow::Result;
use mila_core::{DType, KvCache, Tensor};
use mila_nn::{Model, Plan};

/// The input tokens of one step, on the host and on the device. It is the counterpart of llama.cpp's `llama_batch`.
pub(super) struct RaggedBatch {
    /// For each sequence in the step, its id in the KV cache and its number of tokens.
    additions: Vec<(usize, usize)>,
    /// `[tokens]`: the token ids, one sequence after another.
    host_ids: Vec<i32>,
    /// `[sampled]`: the rows that need logits. If all of a sequence's uncached tokens are in the step, they are its
    /// last and its guesses. A prompt that is scored has one for each token.
    host_rows: Vec<i32>,
    /// `[tokens, 1]`: `host_ids` on the device.
    ids: Tensor,
    /// `[sampled, 1]`: `host_rows` on the device.
    rows: Tensor,
    /// `[sampled, vocab]`
    pub logits: Tensor,
    /// The token budget of a step.
    capacity: usize,
    most_rows: usize,
}

impl RaggedBatch {
    /// Buffers for up to `sampled` rows of logits, and a model that was built for `[token budget, 1]`.
    pub fn new(plan: &Plan, sampled: usize) -> Result<Self> {
        let capacity = plan.output.rows();
        let vocab = plan.output.width();
        Ok(Self {
            additions: Vec::with_capacity(sampled),
            host_ids: Vec::with_capacity(capacity),
            host_rows: Vec::with_capacity(sampled),
            ids: Tensor::zeros([capacity], DType::I32, &plan.device)?,
            rows: Tensor::zeros([sampled], DType::I32, &plan.device)?,
            logits: Tensor::zeros([sampled, vocab], plan.dtype, &plan.device)?,
            capacity,
            most_rows: sampled,
        })
    }

    pub fn clear(&mut self) {
        self.additions.clear();
        self.host_ids.clear();
        self.host_rows.clear();
    }

    /// How many more tokens the step can take.
    pub fn room(&self) -> usize {
        self.capacity - self.host_ids.len()
    }

    /// Adds as many of a sequence's `uncached` tokens as the budget has room for, and at `most`. Returns whether that
    /// was all of them, in which case the last gets a row of logits. So does each of the `guesses`, which must all fit.
    pub fn add(&mut self, cache_id: usize, uncached: &[u32], most: usize, guesses: &[u32]) -> bool {
        let taken = uncached.len().min(most).min(self.room() - guesses.len());
        if taken > 0 {
            self.additions.push((cache_id, taken + guesses.len()));
        }
        self.host_ids.extend(uncached[..taken].iter().chain(guesses).map(|&id| id as i32));
        let is_complete = taken == uncached.len();
        if is_complete {
            let end = self.host_ids.len() as i32;
            self.host_rows.extend(end - 1 - guesses.len() as i32..end);
        }
        is_complete
    }

    /// Like [`add`](Self::add), but each token gets a row of logits, and `kept` rows are left for other sequences.
    /// Returns how many tokens it took.
    pub fn add_scored(&mut self, cache_id: usize, uncached: &[u32], most: usize, kept: usize) -> usize {
        let rows = (self.most_rows - self.host_rows.len()).saturating_sub(kept);
        let taken = uncached.len().min(most).min(self.room()).min(rows);
        if taken > 0 {
            self.additions.push((cache_id, taken));
        }
        let start = self.host_ids.len() as i32;
        self.host_rows.extend(start..start + taken as i32);
        self.host_ids.extend(uncached[..taken].iter().map(|&id| id as i32));
        taken
    }

    /// Runs the model, and gives the logits to `choose`. If either fails, the cache is as it was before.
    pub fn run<R>(
        &mut self,
        model: &mut Model,
        cache: &mut KvCache,
        choose: impl FnOnce(&Tensor) -> Result<R>,
    ) -> Result<R> {
        if self.additions.is_empty() {
            return choose(&self.logits);
        }
        for (tensor, values) in [(&mut self.ids, &self.host_ids), (&mut self.rows, &self.host_rows)] {
            tensor.fit([values.len(), 1])?;
            tensor.write(values)?;
        }
        let position = cache.advance(&self.additions)?;
        let decoded = model.decode_selected(&self.ids, &self.rows, &mut self.logits, position);
        decoded.and_then(|()| choose(&self.logits)).inspect_err(|_| cache.take_back_step())
    }
}
