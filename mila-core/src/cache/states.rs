//! What layers other than attention keep for each sequence: a row of a fixed size.

use anyhow::{Context, Result};

use super::{CacheLayout, Position};
use crate::memory::Need;
use crate::{DType, Tensor};

/// A layer's handle to its recurrent state: one row for each sequence of a [`KvCache`](super::KvCache). The planner
/// gives it.
#[derive(Clone, Debug, Default)]
pub struct SequenceState {
    /// The state's index in the layout, and its width. `None` until it is planned.
    claim: Option<(usize, usize)>,
}

/// One layer's state in one decoding step.
#[derive(Debug)]
#[non_exhaustive]
pub struct StateView<'a> {
    /// i32 `[rows, 1]`: the sequence of each row of the input. A sequence's rows are adjacent, in order.
    pub sequences: &'a Tensor,
    /// i32 `[rows, 1]`: the position of each row within its sequence.
    pub positions: &'a Tensor,
    /// `[sequences, width]`: as the layer left it, and zeros for a sequence that starts in this step.
    pub state: &'a mut Tensor,
    /// i32 `[sequences of the step + 1, 1]`: the row at which each one starts, and then the number of rows.
    pub starts: &'a Tensor,
    /// The most rows that one sequence has.
    pub longest: usize,
}

impl CacheLayout {
    /// Claims a row of `width` for each sequence.
    pub fn add_state(&mut self, width: usize, dtype: DType) -> SequenceState {
        self.states.push((width, dtype));
        SequenceState { claim: Some((self.states.len() - 1, width)) }
    }
}

impl Position<'_> {
    /// The rows of this step, and the state that the layer keeps for their sequences.
    pub fn state(&mut self, state: &SequenceState) -> Result<StateView<'_>> {
        let (index, width) = state.claim.context("the state is not planned; call `build` first")?;
        let cache = self
            .cache
            .as_mut()
            .context("a layer with a state decodes with a cache; pass `cache.advance(..)`")?;
        let state = cache.states.0.get_mut(index).filter(|state| state.shape().width() == width);
        Ok(StateView {
            sequences: &cache.row_sequences.device,
            positions: &cache.row_positions.device,
            starts: &cache.starts.device,
            longest: cache.longest,
            state: state.context("the cache was made for another model")?,
        })
    }
}

/// `[sequences, width]` for each claim.
pub(super) struct States(Vec<Tensor>);

impl States {
    pub fn new(layout: &CacheLayout) -> Result<Self> {
        let empty = |&(width, dtype)| Tensor::zeros([0, width], dtype, &layout.device);
        layout.states.iter().map(empty).collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(Tensor::bytes).sum()
    }

    /// The memory of one sequence's states.
    pub fn sequence_bytes(&self) -> usize {
        self.0.iter().map(|state| state.shape().width() * state.dtype().bytes()).sum()
    }

    /// Makes room for `sequence`. A state may take megabytes, so the room grows by at most eight at a time.
    pub fn open(&mut self, sequence: usize) -> Result<()> {
        let Some(last) = self.0.last().filter(|state| state.shape().rows() <= sequence) else {
            return Ok(());
        };
        let rows = (sequence + 1).next_power_of_two().min((sequence + 1).next_multiple_of(8));
        Need::new(rows.saturating_mul(self.sequence_bytes())).holding(self.bytes()).expect_on(
            last.device(),
            format_args!("the recurrent states of {rows} sequences"),
            "run fewer sequences at once",
        )?;
        for state in &mut self.0 {
            if state.shape().rows() < rows {
                state.grow_rows(rows)?;
            }
        }
        Ok(())
    }

    pub fn clear(&mut self, sequence: usize) -> Result<()> {
        for state in &mut self.0 {
            state.clear_row(sequence)?;
        }
        Ok(())
    }

    pub fn copy(&mut self, from: usize, to: usize) -> Result<()> {
        for state in &mut self.0 {
            state.copy_row(from, to)?;
        }
        Ok(())
    }
}
