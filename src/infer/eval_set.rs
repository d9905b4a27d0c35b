//! Tokens to evaluate on, as batches.

use anyhow::Result;
use mila_core::{Device, Random};
use mila_nn::Batch;

use crate::data::{Fit, HostBatch, Packing, Tokens};
use crate::model::SequenceLimits;

/// Roughly the tokens of one batch: enough for the matmuls to run at full speed.
pub(crate) const BATCH_TOKENS: usize = 1024;

/// Tokens to evaluate on, divided into sequences. There is at least one token to predict.
pub(crate) enum EvalSet {
    Stream { tokens: Tokens, sequence: usize, masks_documents: bool },
    Examples(Packing),
}

impl EvalSet {
    pub fn new(
        tokens: &Tokens,
        fit: Fit,
        masks_documents: bool,
        limits: SequenceLimits,
    ) -> Result<Option<Self>> {
        if tokens.holds_examples() {
            // Long enough to pack tightly, and the same whatever the run's own sequence was.
            let length = (BATCH_TOKENS / 2).min(limits.context);
            let packing = Packing::new(tokens, fit, length, limits.can_pack)?;
            return Ok((packing.sequences() > 0).then_some(Self::Examples(packing)));
        }
        let sequence = fit.window.min(tokens.len().saturating_sub(1));
        Ok((sequence > 0).then(|| Self::Stream { tokens: tokens.clone(), sequence, masks_documents }))
    }

    /// The tokens of its longest sequence.
    pub fn length(&self) -> usize {
        match self {
            Self::Stream { sequence, .. } => *sequence,
            Self::Examples(packing) => packing.length,
        }
    }

    /// How many sequences it has, and how many of them a `limit` of tokens takes.
    fn sequences(&self, limit: usize) -> (usize, usize) {
        let all = match self {
            Self::Stream { tokens, sequence, .. } => (tokens.len() - 1).div_ceil(*sequence),
            Self::Examples(packing) => packing.sequences(),
        };
        (all, all.min(limit.div_ceil(self.usual_length())))
    }

    fn usual_length(&self) -> usize {
        match self {
            Self::Stream { sequence, .. } => *sequence,
            Self::Examples(packing) => packing.capacity / packing.sequences(),
        }
    }

    /// Whether a `limit` of tokens covers the whole set.
    pub fn is_within(&self, limit: usize) -> bool {
        let (all, taken) = self.sequences(limit);
        taken == all
    }

    /// The first `limit` tokens of a stream. Examples have no order, so they have no start.
    pub fn start(&self, limit: usize) -> Option<Self> {
        let &Self::Stream { ref tokens, sequence, masks_documents } = self else { return None };
        Some(Self::Stream { tokens: tokens.slice(0..tokens.len().min(limit + 1)), sequence, masks_documents })
    }

    /// Batches of about `size` tokens. If there are more than `limit` tokens, they hold evenly spread sequences.
    pub fn batches(&self, limit: usize, size: usize) -> Batches<'_> {
        let (all, taken) = self.sequences(limit);
        let length = self.length();
        let rows = (size / length).clamp(1, taken);
        Batches { set: self, all, taken, shape: [rows, length], staging: HostBatch::new(rows, length) }
    }
}

/// The sequences that an evaluation takes, a batch at a time.
pub(crate) struct Batches<'a> {
    set: &'a EvalSet,
    /// The sequences of the set, and how many of them are taken.
    all: usize,
    taken: usize,
    /// The largest `[sequences, length]`.
    pub shape: [usize; 2],
    staging: HostBatch,
}

impl Batches<'_> {
    pub fn count(&self) -> usize {
        self.taken.div_ceil(self.shape[0])
    }

    /// The token positions, padding included, in the batches before number `index`.
    pub fn positions_before(&self, index: usize) -> u64 {
        (self.taken.min(index * self.shape[0]) * self.set.usual_length()) as u64
    }

    pub fn new_batch(&self, device: &Device) -> Result<Batch> {
        Batch::with_capacity(self.shape[0], self.shape[1], device)
    }

    /// Fills `batch` with number `index`.
    pub fn fill(&mut self, index: usize, batch: &mut Batch) -> Result<()> {
        let Self { set, all, taken, shape: [rows, length], ref mut staging } = *self;
        let numbers = (index * rows..taken.min((index + 1) * rows))
            .map(|index| (index as u128 * all as u128 / taken as u128) as usize);
        match set {
            EvalSet::Stream { tokens, masks_documents, .. } => {
                let windows =
                    numbers.map(|number| number * length..(tokens.len() - 1).min((number + 1) * length));
                staging.fill_windows(batch, tokens, windows, *masks_documents)
            }
            EvalSet::Examples(packing) => {
                let packed = numbers.map(|number| packing.sequence(number, Random::new(0)));
                staging.fill_examples(batch, &packing.tokens, packed)
            }
        }
    }

    /// The scored targets of `batch`, which was the last to be filled.
    pub fn targets(&self, batch: &Batch) -> impl Iterator<Item = u32> {
        self.staging.targets()[..batch.ids().shape().elements()]
            .iter()
            .filter_map(|&id| u32::try_from(id).ok())
    }
}
