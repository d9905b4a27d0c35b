//! Sequences with their targets, on the device.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use mila_core::{DType, Device, Tensor};

/// Token ids and the id that should follow each. A negative target is not scored, and whatever follows a
/// sequence's last target is padding, unless [`set_lengths`](Self::set_lengths) says otherwise.
#[derive(Debug)]
pub struct Batch {
    /// i32 `[sequences, length]`
    ids: Tensor,
    /// i32 `[sequences, length]`
    targets: Tensor,
    /// i32 `[sequences]`: the tokens before the padding.
    pub(super) lengths: Tensor,
    host_lengths: Vec<i32>,
    /// `[sequences]`: the tokens up to the last scored target.
    scored_lengths: Vec<i32>,
    /// The number of scored targets.
    pub(super) scored: usize,
    /// i32 `[sequences, length]`: the index at which each token's document starts.
    starts: Tensor,
    /// i32 `[sequences, length]`: each token's position within its example.
    positions: Tensor,
    /// The host buffer in which `starts`, and then `positions`, are worked out.
    host_starts: Vec<i32>,
    contents: Contents,
    /// The counts of the whole step, if this is only one of its micro-batches.
    step_counts: Option<Counts>,
    /// Differs from batch to batch and changes with the contents, so that a backward pass can tell that it was given
    /// the batch of its forward pass.
    pub(super) version: u64,
}

/// What each sequence of a batch holds.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Contents {
    OneText,
    /// Several documents. Attention stays within each one.
    Documents,
    /// Packed examples. Attention stays within each one, and its positions start from 0.
    Examples,
}

/// The denominators of a step's means.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// The targets that are scored.
    pub targets: usize,
    /// The sequences that are not all padding.
    pub sequences: usize,
    /// The tokens that are not padding.
    pub tokens: usize,
}

impl Counts {
    /// The totals over `batches`.
    pub fn of(batches: &[Batch]) -> Self {
        Self {
            targets: batches.iter().map(|batch| batch.scored).sum(),
            sequences: batches.iter().map(Batch::nonempty_sequences).sum(),
            tokens: batches.iter().flat_map(|batch| &batch.host_lengths).map(|&length| length as usize).sum(),
        }
    }
}

fn next_version() -> u64 {
    static VERSIONS: AtomicU64 = AtomicU64::new(0);
    VERSIONS.fetch_add(1, Ordering::Relaxed)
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
        let mut targets = Tensor::zeros([sequences, length], DType::I32, device)?;
        // An i32 with all bits set is `IGNORE`.
        device.backend().fill(&mut targets, 0xff)?;
        Ok(Self {
            ids: Tensor::zeros([sequences, length], DType::I32, device)?,
            targets,
            lengths: Tensor::zeros([sequences], DType::I32, device)?,
            host_lengths: Vec::with_capacity(sequences),
            scored_lengths: Vec::with_capacity(sequences),
            scored: 0,
            starts: Tensor::zeros([sequences, length], DType::I32, device)?,
            positions: Tensor::zeros([sequences, length], DType::I32, device)?,
            host_starts: Vec::with_capacity(sequences * length),
            contents: Contents::OneText,
            step_counts: None,
            version: next_version(),
        })
    }

    /// About the memory that [`with_capacity`](Self::with_capacity) takes.
    #[doc(hidden)]
    pub fn bytes(sequences: usize, length: usize) -> usize {
        /// The struct, and the headers and padding of its allocations.
        const OVERHEAD: usize = 2048;
        // Five lists have an entry for each token, and three for each sequence.
        let entries = length.saturating_mul(5).saturating_add(3).saturating_mul(sequences);
        entries.saturating_mul(size_of::<i32>()).saturating_add(OVERHEAD)
    }

    /// Replaces the contents, without allocating.
    pub fn fill(&mut self, ids: &[i32], targets: &[i32], length: usize) -> Result<()> {
        let whole = length > 0 && ids.len().is_multiple_of(length) && ids.len() == targets.len();
        ensure!(whole, "{} ids and {} targets are not whole sequences of {length}", ids.len(), targets.len());
        let shape = [ids.len() / length, length];
        self.version = next_version();
        self.scored = 0;
        self.contents = Contents::OneText;
        self.step_counts = None;
        self.host_lengths.clear();
        let before_padding =
            |targets: &[i32]| targets.iter().rposition(|&id| id >= 0).map_or(0, |last| last as i32 + 1);
        self.host_lengths.extend(targets.chunks_exact(length).map(before_padding));
        self.scored_lengths.clone_from(&self.host_lengths);
        self.lengths.fit([shape[0]])?;
        self.lengths.write(&self.host_lengths)?;
        for (tensor, values) in [(&mut self.ids, ids), (&mut self.targets, targets)] {
            tensor.fit(shape)?;
            tensor.write(values)?;
        }
        self.scored = targets.iter().filter(|&&id| id >= 0).count();
        Ok(())
    }

    /// The token ids, as i32 of `[sequences, length]`.
    pub fn ids(&self) -> &Tensor {
        &self.ids
    }

    /// The id that should follow each token, as i32 of `[sequences, length]`. A negative one is not scored.
    pub fn targets(&self) -> &Tensor {
        &self.targets
    }

    /// Says how many tokens of each sequence come before its padding, until the next [`fill`](Self::fill). It is for
    /// sequences whose targets don't show that, such as those that a classifier reads the hidden states of.
    ///
    /// Padding is left out of [`Counts`], and of the MoE routers' auxiliary losses and statistics. It changes no
    /// token's output.
    pub fn set_lengths(&mut self, lengths: &[usize]) -> Result<()> {
        let sequences = self.scored_lengths.len();
        let longest = self.ids.shape().width();
        ensure!(
            lengths.len() == sequences,
            "expected a length for each of the batch's {sequences} sequences, got {}; call `set_lengths` after `fill`",
            lengths.len()
        );
        for (sequence, (&length, &scored)) in lengths.iter().zip(&self.scored_lengths).enumerate() {
            ensure!(
                (scored as usize..=longest).contains(&length),
                "the length of sequence {sequence} must be from {scored}, which covers its targets, to {longest}, not {length}"
            );
        }
        self.version = next_version();
        self.host_lengths.clear();
        self.host_lengths.extend(lengths.iter().map(|&length| length as i32));
        self.lengths.write(&self.host_lengths)
    }

    /// Keeps attention within documents, until the next [`fill`](Self::fill). `boundaries` says of each token whether
    /// a document starts with it. Positions still count from the start of the sequence.
    pub fn mask_documents(&mut self, boundaries: &[bool]) -> Result<()> {
        let shape = self.ids.shape();
        ensure!(
            boundaries.len() == shape.elements(),
            "{} document boundaries do not fit ids of {shape}; give one flag for each token",
            boundaries.len()
        );
        self.version = next_version();
        self.host_starts.clear();
        for sequence in boundaries.chunks(shape.width().max(1)) {
            let mut start = 0;
            self.host_starts.extend(sequence.iter().zip(0..).map(|(&is_boundary, position)| {
                start = if is_boundary { position } else { start };
                start
            }));
        }
        self.starts.fit(shape)?;
        self.starts.write(&self.host_starts)?;
        self.contents = Contents::Documents;
        Ok(())
    }

    /// Like [`mask_documents`](Self::mask_documents), and learned positions restart at each boundary. So each packed
    /// example has the loss and the gradients that it has alone. RoPE is relative, and needs no restart.
    pub fn separate_examples(&mut self, boundaries: &[bool]) -> Result<()> {
        self.mask_documents(boundaries)?;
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

    /// Whether [`set_step_counts`](Self::set_step_counts) has made this a part of a step.
    pub(super) fn is_micro_batch(&self) -> bool {
        self.step_counts.is_some()
    }

    pub(super) fn positions(&self) -> Option<&Tensor> {
        (self.contents == Contents::Examples).then_some(&self.positions)
    }

    /// i32 `[sequences, length]`: the position at which each token's document or packed example starts. It is `None`
    /// if each sequence is one text.
    pub fn document_starts(&self) -> Option<&Tensor> {
        (self.contents != Contents::OneText).then_some(&self.starts)
    }

    /// The sequences that are not all padding.
    pub(super) fn nonempty_sequences(&self) -> usize {
        self.host_lengths.iter().filter(|&&length| length > 0).count()
    }
}
