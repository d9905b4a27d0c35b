//! A workspace once it has memory: lending its buffers, and keeping track of what each holds.
//!
//! Buffers overlap, and a borrower may clone, keep or replace its tensor. So a buffer is lent only while no tensor
//! holds any of its bytes. If one does, new memory is lent in its place.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use crate::buffer::Buffer;
use crate::{DType, Shape, Tensor};

/// The buffers of one workspace. Clones are handles to the same ones.
#[derive(Clone, Default)]
pub(super) struct Arena(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    windows: Vec<Window>,
    /// The indices of the windows that may be in use. All others are free.
    active: Vec<usize>,
    /// How many times any buffer was taken to be written.
    clock: u64,
    poison: bool,
}

/// The planned memory of one workspace buffer: a byte range of the whole.
pub(super) struct Window {
    buffer: Arc<Buffer>,
    range: Range<usize>,
    /// Whether the plan lets other windows overlap it.
    is_scratch: bool,
    /// Whether its [`Loan`] is out.
    is_lent: bool,
    /// The clock when it was last taken to be written.
    taken_at: u64,
    contents: Contents,
}

/// What the last borrower left in a workspace buffer.
enum Contents {
    Nothing,
    /// The window's own buffer, at this shape.
    InPlace(Shape),
    /// A tensor that is in other memory, or that has clones. Holding it here makes a clone copy before it writes.
    Held(Tensor),
}

impl Window {
    pub fn new(whole: &Buffer, range: Range<usize>, is_scratch: bool) -> Self {
        Self {
            buffer: Arc::new(whole.window(range.start, range.len())),
            range,
            is_scratch,
            is_lent: false,
            taken_at: 0,
            contents: Contents::Nothing,
        }
    }

    fn is_in_use(&self) -> bool {
        self.is_lent || self.buffer.holders() > 0 || matches!(self.contents, Contents::Held(_))
    }
}

impl State {
    fn overlap(&self, a: usize, b: usize) -> bool {
        let first = &self.windows[a].range;
        let second = &self.windows[b].range;
        a == b || (first.start < second.end && second.start < first.end)
    }

    /// The active windows that share a byte with this one, itself included.
    fn overlapping(&self, index: usize) -> impl Iterator<Item = &Window> {
        self.active
            .iter()
            .filter(move |&&other| self.overlap(index, other))
            .map(|&other| &self.windows[other])
    }

    /// Refuses a window that is lent, or that overlaps one that is. Says whether any active window overlaps it.
    fn expect_not_lent(&mut self, index: usize) -> Result<bool> {
        ensure!(index < self.windows.len(), "the workspace has no memory; call `build` first");
        let windows = &self.windows;
        self.active.retain(|&other| windows[other].is_in_use());
        let mut any_overlap = false;
        for other in self.overlapping(index) {
            ensure!(
                !other.is_lent,
                "a workspace buffer is still in use; drop its tensor before the call that took it returns, and keep a clone if you need one"
            );
            any_overlap = true;
        }
        Ok(any_overlap)
    }

    fn is_held(&self, index: usize) -> bool {
        self.overlapping(index).any(|other| other.buffer.holders() > 0)
    }

    /// Lets go of what this window and those that overlap it held, as it is about to be written.
    fn clear_overlapping(&mut self, index: usize) {
        for place in 0..self.active.len() {
            let other = self.active[place];
            if self.overlap(index, other) {
                self.windows[other].contents = Contents::Nothing;
            }
        }
    }

    /// Whether a window that overlaps this one was written after it.
    fn is_overwritten(&self, index: usize) -> bool {
        let window = &self.windows[index];
        let is_later = |other: usize| self.windows[other].taken_at > window.taken_at;
        window.is_scratch
            && (0..self.windows.len()).any(|other| is_later(other) && self.overlap(index, other))
    }
}

impl Arena {
    /// Gives the arena its memory. With `poison`, a buffer is full of NaN each time it is taken afresh.
    pub fn open(&self, windows: Vec<Window>, poison: bool) {
        let active = Vec::with_capacity(windows.len());
        *self.0.lock() = State { windows, active, clock: 0, poison };
    }

    /// Lends a buffer to be written.
    pub fn fresh(&self, index: usize, dtype: DType, shape: Shape) -> Result<Tensor> {
        let state = &mut *self.0.lock();
        let mut buffer = None;
        if state.expect_not_lent(index)? {
            state.clear_overlapping(index);
            if state.is_held(index) {
                let planned = &state.windows[index].buffer;
                buffer = Some(Arc::new(Buffer::new(&planned.device, planned.bytes)?));
            }
        }
        state.clock += 1;
        let window = &mut state.windows[index];
        window.taken_at = state.clock;
        window.contents = Contents::Nothing;
        let buffer = buffer.unwrap_or_else(|| window.buffer.clone());
        buffer.forget_contents();
        let mut tensor = Tensor::over(buffer, dtype, shape)
            .context("the input is larger than the module was built for; build again with more room")?;
        if state.poison {
            // All bits set is NaN in every float type, and -1 as an index.
            window.buffer.device.backend().fill(&mut tensor, 0xff)?;
        }
        Ok(self.lend(state, index, tensor))
    }

    /// Lends a buffer as it was left.
    pub fn kept(&self, index: usize, dtype: DType) -> Result<Tensor> {
        let state = &mut *self.0.lock();
        state.expect_not_lent(index)?;
        ensure!(
            !state.is_overwritten(index),
            "the buffer is scratch, and another layer has used its memory since; reserve it with `Planner::saved`, and build for training"
        );
        let tensor = match &state.windows[index].contents {
            Contents::Nothing => anyhow::bail!("nothing was saved yet; call `forward` before `backward`"),
            Contents::Held(tensor) => tensor.clone(),
            &Contents::InPlace(shape) => {
                ensure!(!state.is_held(index), "a workspace buffer is still in use on another thread");
                Tensor::over(state.windows[index].buffer.clone(), dtype, shape)?
            }
        };
        tensor.expect_written()?;
        state.windows[index].contents = Contents::Nothing;
        Ok(self.lend(state, index, tensor))
    }

    fn lend(&self, state: &mut State, index: usize, mut tensor: Tensor) -> Tensor {
        state.windows[index].is_lent = true;
        if !state.active.contains(&index) {
            state.active.push(index);
        }
        tensor.set_loan(Some(Loan { arena: Some(self.clone()), index }));
        tensor
    }
}

/// Ties a tensor to the buffer that lent it. When the tensor is dropped, the buffer keeps the value that it had then.
pub struct Loan {
    /// `None` once the loan has ended.
    arena: Option<Arena>,
    index: usize,
}

impl Loan {
    /// Leaves the value of `tensor` in the buffer.
    pub(crate) fn end(mut self, tensor: &Tensor) {
        let Some(arena) = self.arena.take() else { return };
        let window = &mut arena.0.lock().windows[self.index];
        window.is_lent = false;
        window.contents = if tensor.is_only_holder_of(&window.buffer) {
            Contents::InPlace(tensor.shape())
        } else {
            Contents::Held(tensor.clone())
        };
    }
}

/// A panic can drop a loan that is apart from its tensor. The buffer then holds nothing.
impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(arena) = &self.arena {
            arena.0.lock().windows[self.index].is_lent = false;
        }
    }
}
