//! One pass of the model over a ragged batch.

use anyhow::Result;
use mila_core::{DType, KvCache, Tensor};
use mila_nn::{Model, Plan};

/// The tokens of one step, on the host and on the device.
pub(super) struct Feed {
    /// Each sequence of the cache that is in the step, with its number of tokens.
    additions: Vec<(usize, usize)>,
    host_ids: Vec<i32>,
    /// The last row of each sequence that is fed in full.
    host_rows: Vec<i32>,
    ids: Tensor,
    rows: Tensor,
    /// One row for each of those.
    pub logits: Tensor,
    capacity: usize,
}

impl Feed {
    /// For a model that was built for `[tokens, 1]`.
    pub fn new(plan: &Plan, sequences: usize) -> Result<Self> {
        let capacity = plan.output.rows();
        let vocab = plan.output.width();
        Ok(Self {
            additions: Vec::with_capacity(sequences),
            host_ids: Vec::with_capacity(capacity),
            host_rows: Vec::with_capacity(sequences),
            ids: Tensor::zeros([capacity], DType::I32, &plan.device)?,
            rows: Tensor::zeros([sequences], DType::I32, &plan.device)?,
            logits: Tensor::zeros([sequences, vocab], plan.dtype, &plan.device)?,
            capacity,
        })
    }

    pub fn clear(&mut self) {
        self.additions.clear();
        self.host_ids.clear();
        self.host_rows.clear();
    }

    /// Takes as many of a sequence's waiting tokens as there is room for, and says whether that was all of them.
    pub fn take(&mut self, sequence: usize, waiting: &[u32]) -> bool {
        let taken = waiting.len().min(self.capacity - self.host_ids.len());
        self.additions.extend((taken > 0).then_some((sequence, taken)));
        self.host_ids.extend(waiting[..taken].iter().map(|&id| id as i32));
        self.host_rows.extend((taken == waiting.len()).then(|| self.host_ids.len() as i32 - 1));
        taken == waiting.len()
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
