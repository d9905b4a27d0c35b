//! One block of memory for all activations and scratch, laid out at build.
//!
//! Saved buffers come first, each with a range of its own. Scratch follows as a stack: a scope's buffers
//! lie above those of the scopes around it, so sibling scopes, which never run at once, share memory.

mod arena;
mod slot;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
pub use arena::Loan;
use arena::{Arena, Window};
pub use slot::Slot;

use crate::buffer::Buffer;
use crate::{DType, Device, Shape, Tensor};

const ALIGNMENT: usize = 256;

/// What a build prepares for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Activations are saved for `backward`, gradients exist and dropout is on.
    Training,
    /// Nothing is saved, weights are packed and dropout is off.
    Evaluation,
}

/// A workspace while it is being planned.
pub struct Workspace {
    device: Device,
    dtype: DType,
    mode: Mode,
    /// False when planning only for an estimate.
    storage: bool,
    arena: Arena,
    requests: Vec<Request>,
    /// The parent of each scope. Scope 0 is the outermost, and parents come before their children.
    parents: Vec<usize>,
    scope: usize,
    /// Under activation checkpointing, the scope whose scratch holds what would otherwise be saved.
    recomputing: Option<usize>,
    table_bytes: usize,
    shared: Vec<Arc<dyn Any + Send + Sync>>,
}

struct Request {
    bytes: usize,
    /// `None` for a saved buffer.
    scope: Option<usize>,
}

impl Workspace {
    /// An empty plan for activations of `dtype`. Without `storage` it only counts.
    pub fn new(device: &Device, dtype: DType, mode: Mode, storage: bool) -> Self {
        Self {
            device: device.clone(),
            dtype,
            mode,
            storage,
            arena: Arena::default(),
            requests: Vec::new(),
            parents: vec![0],
            scope: 0,
            recomputing: None,
            table_bytes: 0,
            shared: Vec::new(),
        }
    }

    /// Where the operations run.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of activations.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Changes the type of activations for the operations that are built next.
    pub(crate) fn compute_in(&mut self, dtype: DType) {
        self.dtype = dtype;
    }

    /// What is being built for.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether memory will really be allocated.
    pub fn has_storage(&self) -> bool {
        self.storage
    }

    fn reserve(&mut self, dtype: DType, shape: Shape, scope: Option<usize>) -> Slot {
        self.requests.push(Request { bytes: shape.elements().saturating_mul(dtype.bytes()), scope });
        Slot { arena: Some(self.arena.clone()), index: self.requests.len() - 1, dtype }
    }

    /// A buffer that lasts from `forward` to `backward`. In evaluation it is scratch.
    pub fn saved(&mut self, dtype: DType, shape: impl Into<Shape>) -> Slot {
        let scope = if self.mode == Mode::Training { self.recomputing } else { Some(self.scope) };
        self.reserve(dtype, shape.into(), scope)
    }

    /// A buffer that nothing else overwrites, whatever the mode.
    pub fn lasting(&mut self, dtype: DType, shape: impl Into<Shape>) -> Slot {
        self.reserve(dtype, shape.into(), None)
    }

    /// Makes a buffer of this workspace large enough for `shape` too.
    pub fn enlarge(&mut self, buffer: &Slot, shape: impl Into<Shape>) {
        let bytes = &mut self.requests[buffer.index].bytes;
        *bytes = shape.into().elements().saturating_mul(buffer.dtype.bytes()).max(*bytes);
    }

    /// The one `T` that the operations of this build have in common. The first to ask for it makes it.
    pub fn shared<T: Any + Send + Sync>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Arc<T> {
        if let Some(known) = self.shared.iter().find_map(|any| any.clone().downcast().ok()) {
            return known;
        }
        let made = Arc::new(make(self));
        self.shared.push(made.clone());
        made
    }

    /// Starts activation checkpointing: until the current scope is left, a saved buffer is scratch of that scope, whose
    /// owner fills it again by running `forward` within `backward`.
    pub fn save_for_one_call(&mut self) {
        self.recomputing = self.recomputing.or(Some(self.scope));
    }

    /// A buffer that lasts for one call of the current scope's owner.
    pub fn scratch(&mut self, dtype: DType, shape: impl Into<Shape>) -> Slot {
        self.reserve(dtype, shape.into(), Some(self.scope))
    }

    /// Scratch that only `backward` uses. In evaluation it takes no memory.
    pub fn backward_scratch(&mut self, dtype: DType, shape: impl Into<Shape>) -> Slot {
        if self.mode == Mode::Training { self.scratch(dtype, shape) } else { Slot::default() }
    }

    /// A table that an operation keeps, with `value(i)` at index `i`. It is empty in a plan without storage.
    pub fn table(
        &mut self,
        dtype: DType,
        shape: impl Into<Shape>,
        value: impl FnMut(usize) -> f64,
    ) -> Result<Tensor> {
        let shape = shape.into();
        self.table_bytes = self.table_bytes.saturating_add(shape.elements().saturating_mul(dtype.bytes()));
        Tensor::from_fn(if self.storage { shape } else { [0].into() }, dtype, &self.device, value)
    }

    /// Opens a scope within the current one. Its scratch may overlap that of its siblings.
    pub fn enter(&mut self) {
        self.parents.push(self.scope);
        self.scope = self.parents.len() - 1;
    }

    /// Closes the scope that `enter` opened.
    pub fn leave(&mut self) {
        self.recomputing.take_if(|scope| *scope == self.scope);
        self.scope = self.parents[self.scope];
    }

    /// The bytes asked for so far, before any sharing.
    pub fn requested_bytes(&self) -> usize {
        self.requests.iter().fold(self.table_bytes, |sum, request| sum.saturating_add(request.bytes))
    }

    /// The range of each buffer, and the bytes of the whole.
    fn layout(&self) -> (Vec<Range<usize>>, usize) {
        let grow = |size: &mut usize, bytes: usize| {
            std::mem::replace(size, size.saturating_add(bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT)))
        };
        let mut saved = 0;
        let mut sizes = vec![0; self.parents.len()];
        let offsets: Vec<usize> = (self.requests.iter())
            .map(|request| grow(request.scope.map_or(&mut saved, |scope| &mut sizes[scope]), request.bytes))
            .collect();
        let mut bases = vec![saved];
        for &parent in &self.parents[1..] {
            bases.push(bases[parent].saturating_add(sizes[parent]));
        }
        let ranges = self.requests.iter().zip(offsets).map(|(request, offset)| {
            let start = request.scope.map_or(0, |scope| bases[scope]).saturating_add(offset);
            start..start.saturating_add(request.bytes)
        });
        let ends = bases.iter().zip(&sizes).map(|(base, size)| base.saturating_add(*size));
        (ranges.collect(), ends.max().unwrap_or(0))
    }

    /// Allocates the memory behind every buffer, if the plan has storage, and gives the bytes needed.
    /// With `poison`, a buffer is full of NaN each time it is taken afresh.
    pub fn finish(self, poison: bool) -> Result<usize> {
        let (ranges, bytes) = self.layout();
        if self.storage {
            let whole = Buffer::new(&self.device, bytes)?;
            let window =
                |(range, request): (_, &Request)| Window::new(&whole, range, request.scope.is_some());
            self.arena.open(ranges.into_iter().zip(&self.requests).map(window).collect(), poison);
        }
        Ok(bytes.saturating_add(self.table_bytes))
    }
}
