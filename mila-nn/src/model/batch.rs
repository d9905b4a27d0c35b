//! Sequences with their targets, on the device.

use anyhow::{Result, ensure};
use mila_core::{DType, Device, Tensor};

/// Token ids and the id that should follow each. A negative target is not scored, and whatever follows a
/// sequence's last target is padding.
#[derive(Debug)]
pub struct Batch {
    /// `[sequences, length]` each.
    pub(super) ids: Tensor,
    pub(super) targets: Tensor,
    /// `[sequences]`: the tokens before the padding.
    pub(super) lengths: Tensor,
    host_lengths: Vec<i32>,
    pub(super) scored: usize,
    /// `[sequences, length]`: where each token's document starts, and how far into it the token is.
    starts: Tensor,
    positions: Tensor,
    /// Stages both of those.
    host_starts: Vec<i32>,
    contents: Contents,
    /// Those of the whole step, if this is only one of its micro-batches.
    step_counts: Option<Counts>,
}

/// What each sequence of a batch holds.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Contents {
    OneText,
    /// Attention stays within each.
    Documents,
    /// Positions restart in each, too.
    Examples,
}

/// What the means of a step are taken over.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Those that are scored.
    pub targets: usize,
    /// Those that have a target.
    pub sequences: usize,
    /// Those before the padding.
    pub tokens: usize,
}

impl Counts {
    /// Of all these together.
    pub fn of(batches: &[Batch]) -> Self {
        Self {
            targets: batches.iter().map(|batch| batch.scored).sum(),
            sequences: batches.iter().map(Batch::scored_sequences).sum(),
            tokens: batches.iter().flat_map(|batch| &batch.host_lengths).map(|&length| length as usize).sum(),
        }
    }
}

impl Batch {
    /// The target that is not scored.
    pub const IGNORE: i32 = -1;

    /// Sequences of `length`, one after another in `ids` and in `targets`.
    pub fn new(ids: &[i32], targets: &[i32], length: usize, device: &Device) -> Result<Self> {
        let mut batch = Self::with_capacity(ids.len() / length.max(1), length, device)?;
        batch.fill(ids, targets, length)?;
        Ok(batch)
    }

    /// Room to [`fill`](Self::fill) with up to `sequences` of `length`. Until then it scores nothing.
    pub fn with_capacity(sequences: usize, length: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            ids: Tensor::zeros([sequences, length], DType::I32, device)?,
            targets: Tensor::zeros([sequences, length], DType::I32, device)?,
            lengths: Tensor::zeros([sequences], DType::I32, device)?,
            host_lengths: Vec::with_capacity(sequences),
            scored: 0,
            starts: Tensor::zeros([sequences, length], DType::I32, device)?,
            positions: Tensor::zeros([sequences, length], DType::I32, device)?,
            host_starts: Vec::with_capacity(sequences * length),
            contents: Contents::OneText,
            step_counts: None,
        })
    }

    /// About the memory that [`with_capacity`](Self::with_capacity) takes.
    #[doc(hidden)]
    pub fn bytes(sequences: usize, length: usize) -> usize {
        /// The struct, and the headers and padding of its allocations.
        const OVERHEAD: usize = 2048;
        // Five lists have an entry for each token, and two for each sequence.
        let entries = length.saturating_mul(5).saturating_add(2).saturating_mul(sequences);
        entries.saturating_mul(size_of::<i32>()).saturating_add(OVERHEAD)
    }

    /// Replaces the contents, without allocating.
    pub fn fill(&mut self, ids: &[i32], targets: &[i32], length: usize) -> Result<()> {
        let whole = length > 0 && ids.len().is_multiple_of(length) && ids.len() == targets.len();
        ensure!(whole, "{} ids and {} targets are not whole sequences of {length}", ids.len(), targets.len());
        let shape = [ids.len() / length, length];
        self.scored = 0;
        self.contents = Contents::OneText;
        self.step_counts = None;
        self.host_lengths.clear();
        let before_padding =
            |targets: &[i32]| targets.iter().rposition(|&id| id >= 0).map_or(0, |last| last as i32 + 1);
        self.host_lengths.extend(targets.chunks_exact(length).map(before_padding));
        self.lengths.fit([shape[0]])?;
        self.lengths.write(&self.host_lengths)?;
        for (tensor, values) in [(&mut self.ids, ids), (&mut self.targets, targets)] {
            tensor.fit(shape)?;
            tensor.write(values)?;
        }
        self.scored = targets.iter().filter(|&&id| id >= 0).count();
        Ok(())
    }

    /// Keeps attention within documents, until the next [`fill`](Self::fill). `borders` says of each token whether
    /// a document starts with it. Positions still count from the start of the sequence.
    pub fn mask_documents(&mut self, borders: &[bool]) -> Result<()> {
        let shape = self.ids.shape();
        ensure!(borders.len() == shape.elements(), "{} borders do not fit ids of {shape}", borders.len());
        self.host_starts.clear();
        for sequence in borders.chunks(shape.width().max(1)) {
            let mut start = 0;
            self.host_starts.extend(sequence.iter().zip(0..).map(|(&is_border, position)| {
                start = if is_border { position } else { start };
                start
            }));
        }
        self.starts.fit(shape)?;
        self.starts.write(&self.host_starts)?;
        self.contents = Contents::Documents;
        Ok(())
    }

    /// Like [`mask_documents`](Self::mask_documents), and learned positions restart at each border. So each packed
    /// example has the loss and the gradients that it has alone. RoPE is relative, and needs no restart.
    pub fn separate_examples(&mut self, borders: &[bool]) -> Result<()> {
        self.mask_documents(borders)?;
        let shape = self.ids.shape();
        for sequence in self.host_starts.chunks_mut(shape.width().max(1)) {
            for (start, index) in sequence.iter_mut().zip(0..) {
                *start = index - *start;
            }
        }
        self.positions.fit(shape)?;
        self.positions.write(&self.host_starts)?;
        self.contents = Contents::Examples;
        Ok(())
    }

    /// What a loss takes its means over: the counts of the whole step, over all micro-batches and ranks. Unless
    /// [`set_step_counts`](Self::set_step_counts) has said otherwise, this batch is the whole step.
    pub fn step_counts(&self) -> Counts {
        self.step_counts.unwrap_or_else(|| Counts::of(std::slice::from_ref(self)))
    }

    /// Makes this one micro-batch of a step that has `counts` in all, until the next [`fill`](Self::fill).
    pub fn set_step_counts(&mut self, counts: Counts) {
        self.step_counts = Some(counts);
    }

    pub(super) fn positions(&self) -> Option<&Tensor> {
        (self.contents == Contents::Examples).then_some(&self.positions)
    }

    pub(super) fn starts(&self) -> Option<&Tensor> {
        (self.contents != Contents::OneText).then_some(&self.starts)
    }

    /// The sequences that have a target.
    pub(super) fn scored_sequences(&self) -> usize {
        self.host_lengths.iter().filter(|&&length| length > 0).count()
    }
}
