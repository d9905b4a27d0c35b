//! A layer's handle to its part of the workspace.

use std::fmt;

use anyhow::{Context, Result};

use super::arena::Arena;
use crate::{DType, Shape, Tensor};

/// A workspace buffer: memory that a layer reserved at `build`. Taking it lends a tensor, and allocates nothing unless
/// a clone of an earlier one is still alive. When that tensor is dropped, the buffer keeps its value.
///
/// The default `Slot`, and any clone, is unplanned: a cloned layer is built on its own.
pub struct Slot {
    pub(super) arena: Option<Arena>,
    pub(super) index: usize,
    pub(super) dtype: DType,
}

impl Slot {
    fn arena(&self) -> Result<&Arena> {
        self.arena
            .as_ref()
            .context("not built for this call; `build` first, for training if it is `backward`")
    }

    /// The buffer as a tensor of `shape`, to be written. Until then, reading it is an error.
    pub fn fresh(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.arena()?.fresh(self.index, self.dtype, shape.into())
    }

    /// The buffer as it was left. It is an error if nothing was written, or if the buffer is scratch that another layer
    /// has used since.
    pub fn kept(&self) -> Result<Tensor> {
        self.arena()?.kept(self.index, self.dtype)
    }
}

impl Default for Slot {
    fn default() -> Self {
        Self { arena: None, index: 0, dtype: DType::F32 }
    }
}

impl Clone for Slot {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.arena.is_some() { write!(f, "Slot({})", self.dtype) } else { f.write_str("Slot(unplanned)") }
    }
}
