//! One block of memory for all activations and scratch, laid out at build.
//!
//! Saved slots come first, each with a range of its own. Scratch follows as a stack: a scope's slots
//! lie above those of the scopes around it, so sibling scopes, which never run at once, share memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use crate::buffer::Buffer;
use crate::{DType, Device, Shape, Tensor};

const ALIGNMENT: usize = 256;
const NO_MEMORY: &str = "the workspace has no memory; call `build` first";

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
    arena: Arc<Mutex<Arena>>,
    requests: Vec<Request>,
    /// The parent of each scope. Scope 0 is the outermost, and parents come before their children.
    parents: Vec<usize>,
    scope: usize,
    /// The scope whose scratch holds what is saved, if its owner runs `forward` again within `backward`.
    recomputing: Option<usize>,
    table_bytes: usize,
}

struct Request {
    bytes: usize,
    /// `None` for a saved slot.
    scope: Option<usize>,
}

impl Workspace {
    /// An empty plan for activations of `dtype`. Without `storage` it only counts.
    pub fn new(device: &Device, dtype: DType, mode: Mode, storage: bool) -> Self {
        let (requests, parents) = (Vec::new(), vec![0]);
        let arena = Arc::default();
        Self {
            device: device.clone(),
            dtype,
            mode,
            storage,
            arena,
            requests,
            parents,
            scope: 0,
            recomputing: None,
            table_bytes: 0,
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

    /// Changes that, for the operations that are built next.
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

    /// A slot that lasts from `forward` to `backward`. In evaluation it is scratch.
    pub fn saved(&mut self, dtype: DType, shape: impl Into<Shape>) -> Slot {
        let scope = if self.mode == Mode::Training { self.recomputing } else { Some(self.scope) };
        self.reserve(dtype, shape.into(), scope)
    }

    /// Until the current scope is left, what is saved lasts only for one call of that scope's owner.
    pub fn save_for_one_call(&mut self) {
        self.recomputing = self.recomputing.or(Some(self.scope));
    }

    /// A slot that lasts for one call of the current scope's owner.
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
    pub(crate) fn requested_bytes(&self) -> usize {
        self.requests.iter().fold(self.table_bytes, |sum, request| sum.saturating_add(request.bytes))
    }

    /// The range of each slot, and the bytes of the whole.
    fn layout(&self) -> (Vec<Range<usize>>, usize) {
        let grow = |size: &mut usize, bytes: usize| {
            std::mem::replace(size, size.saturating_add(bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT)))
        };
        let (mut saved, mut sizes) = (0, vec![0; self.parents.len()]);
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

    /// Allocates the memory behind every slot, if the plan has storage, and gives the bytes needed.
    /// With `poison`, a slot is full of NaN each time it is taken afresh.
    pub fn finish(self, poison: bool) -> Result<usize> {
        let (ranges, bytes) = self.layout();
        if self.storage {
            let whole = Buffer::new(&self.device, bytes)?;
            let window = |range: Range<usize>| Window {
                buffer: Arc::new(whole.window(range.start, range.len())),
                range,
                written: None,
            };
            let lent = Vec::with_capacity(ranges.len());
            *self.arena.lock() = Arena { windows: ranges.into_iter().map(window).collect(), lent, poison };
        }
        Ok(bytes.saturating_add(self.table_bytes))
    }
}

#[derive(Default)]
struct Arena {
    windows: Vec<Window>,
    /// The windows that a tensor may still hold.
    lent: Vec<usize>,
    poison: bool,
}

struct Window {
    buffer: Arc<Buffer>,
    range: Range<usize>,
    written: Option<Shape>,
}

impl Arena {
    /// This check is what makes a wrong plan an error rather than two references to the same memory.
    fn lend(&mut self, index: usize) -> Result<&mut Window> {
        let Self { windows, lent, .. } = self;
        ensure!(index < windows.len(), NO_MEMORY);
        lent.retain(|&other| windows[other].buffer.holders() > 0);
        let range = &windows[index].range;
        let overlaps = |other: &Range<usize>| other.start < range.end && range.start < other.end;
        if lent.iter().any(|&other| other == index || overlaps(&windows[other].range)) {
            bail!("a workspace slot is still in use; drop its tensor before the call that took it returns");
        }
        lent.push(index);
        Ok(&mut windows[index])
    }
}

/// A reserved part of the workspace. Taking it lends a tensor and allocates nothing.
///
/// The default slot, and any clone, is unplanned: a cloned layer is built on its own.
pub struct Slot {
    arena: Option<Arc<Mutex<Arena>>>,
    index: usize,
    dtype: DType,
}

impl Slot {
    fn arena(&self) -> Result<&Mutex<Arena>> {
        self.arena
            .as_deref()
            .context("not built for this call; `build` first, for training if it is `backward`")
    }

    /// The slot as a tensor of `shape` with unspecified contents, to be written.
    pub fn fresh(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        let mut arena = self.arena()?.lock();
        let poison = arena.poison;
        let window = arena.lend(self.index)?;
        let mut tensor = Tensor::over(window.buffer.clone(), self.dtype, shape.into())
            .context("the input is larger than the module was built for; build again with more room")?;
        window.written = Some(tensor.shape());
        if poison {
            // All bits set is NaN in every float type, and -1 as an index.
            window.buffer.device.backend().fill(&mut tensor, 0xff)?;
        }
        Ok(tensor)
    }

    /// Has [`kept`](Self::kept) give the shape that `written`, this slot's tensor, was since fitted to.
    #[doc(hidden)]
    pub fn keep_shape(&self, written: &Tensor) -> Result<()> {
        let mut arena = self.arena()?.lock();
        arena.windows.get_mut(self.index).context(NO_MEMORY)?.written = Some(written.shape());
        Ok(())
    }

    /// A saved slot as it was last written.
    pub fn kept(&self) -> Result<Tensor> {
        let mut arena = self.arena()?.lock();
        let window = arena.lend(self.index)?;
        let shape = window.written.context("nothing was saved yet; call `forward` before `backward`")?;
        Tensor::over(window.buffer.clone(), self.dtype, shape)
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
