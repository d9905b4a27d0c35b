//! The graph. A node that has its value lets go of its inputs, unless gradients flow through it.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::apply::Apply;
use super::{LazyTensor, tape};
use crate::ops::{Action, ArraySpec, LookBack, Reduction, Strided};
use crate::{DType, Device, Shape, Tensor};

/// How a node follows from its inputs.
#[derive(Clone)]
pub(super) enum Kind {
    /// An elementwise function of inputs that have the node's shape.
    Elementwise(Action),
    /// The first input, in the memory of the second if that is not needed any more.
    Assign,
    /// All elements of the input, in order.
    Reshape,
    /// Some elements of the input.
    View(Strided),
    /// In a trace, a view that shows all of its input only by chance.
    Part(Strided),
    /// The input, reduced along the axes at which the node's size is 1.
    Reduce(Reduction),
    /// Each input, written to its place.
    Paste(Paste),
    /// A batched matmul. If its first axis is shorter than its inputs', parts of that axis are summed.
    Matmul,
    Array(ArraySpec),
    /// The first output of a user's operation.
    Custom(Arc<dyn Apply>),
    /// The output at this index of the user's operation that is its input.
    Sibling(usize),
    /// In a trace, a tensor that was made along the way.
    Value(Tensor),
    /// In a trace, the tensor that the host gives for this index.
    Given(usize),
    /// In a trace, a pass of one of the layer's children.
    Call(tape::Call),
    /// In a trace, the gradient of a child's input, from that input and the gradient of its output.
    CallBackward(usize),
    /// In a trace, a step that sees earlier tokens, with the index of its state.
    LookBack(LookBack, usize),
}

/// How the inputs of a paste lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Paste {
    /// Side by side.
    Join,
    /// The second over the first, which is the whole.
    Overlay,
    /// The others are added to the first, which is zeros. If that is empty, they lie side by side.
    Sum,
}

/// A node's part in taking gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tracking {
    Off,
    /// Gradients are taken by it, and go no further.
    Leaf,
    /// It depends on a leaf.
    Derived,
}

#[derive(Default)]
struct State {
    /// `None` if the node was made from its value, or has let go of its inputs.
    kind: Option<Kind>,
    inputs: Vec<Arc<Node>>,
    /// Of a paste, where each input goes.
    places: Vec<Strided>,
    /// With neither this nor a kind, its memory went to a later node. Only a realize that then fails leaves a way to
    /// reach it.
    value: Option<Tensor>,
}

pub(super) struct Node {
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
    pub tracking: Tracking,
    /// Its number among all nodes, which is above those of its inputs.
    pub serial: u64,
    /// Its index in the tape that recorded it, if one did.
    pub place: Option<usize>,
    state: Mutex<State>,
}

/// A node before it has its inputs.
pub(super) struct Blueprint<'a> {
    kind: Kind,
    shape: Shape,
    dtype: DType,
    device: &'a Device,
    /// If it is not to follow from the inputs.
    tracking: Option<Tracking>,
}

impl<'a> Blueprint<'a> {
    pub fn new(kind: Kind, shape: Shape, dtype: DType, device: &'a Device) -> Self {
        Self { kind, shape, dtype, device, tracking: None }
    }

    pub fn tracking(self, tracking: Tracking) -> Self {
        Self { tracking: Some(tracking), ..self }
    }

    pub fn make<'i>(self, inputs: impl IntoIterator<Item = &'i LazyTensor>) -> LazyTensor {
        self.make_placed(inputs, [])
    }

    /// While a tape is replayed this allocates nothing, as it reuses a node of the last run.
    pub fn make_placed<'i>(
        self,
        inputs: impl IntoIterator<Item = &'i LazyTensor>,
        places: impl IntoIterator<Item = Strided>,
    ) -> LazyTensor {
        let Self { kind, shape, dtype, device, tracking } = self;
        let (place, spare) = tape::next_node();
        let mut shared = spare.unwrap_or_else(|| Arc::new(Node::blank(shape, dtype, device)));
        let node = Arc::get_mut(&mut shared).expect("a new or spare node has no other handle");
        let state = node.state.get_mut();
        state.inputs.extend(inputs.into_iter().map(|input| input.0.clone()));
        state.places.extend(places);
        // An operation's first output leads to its other ones, so it is tracked whatever its own type.
        let can_track = dtype.is_float() || matches!(kind, Kind::Custom(_));
        let is_derived = can_track && state.inputs.iter().any(|input| input.tracking != Tracking::Off);
        state.kind = Some(kind);
        node.shape = shape;
        node.dtype = dtype;
        node.device = device.clone();
        node.tracking = tracking.unwrap_or(if is_derived { Tracking::Derived } else { Tracking::Off });
        node.serial = next_serial();
        node.place = place;
        tape::note(&shared);
        LazyTensor(shared)
    }
}

fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

/// The nodes that have had a value.
static SETTLED: Mutex<Vec<Weak<Node>>> = Mutex::new(Vec::new());

impl Node {
    fn blank(shape: Shape, dtype: DType, device: &Device) -> Self {
        let device = device.clone();
        Self {
            shape,
            dtype,
            device,
            tracking: Tracking::Off,
            serial: 0,
            place: None,
            state: Mutex::default(),
        }
    }

    pub fn ready(tensor: Tensor, tracking: Tracking) -> Arc<Self> {
        let device = tensor.device().clone();
        if tape::is_recording() {
            let blueprint =
                Blueprint::new(Kind::Value(tensor.clone()), tensor.shape(), tensor.dtype(), &device);
            return blueprint.make([]).0;
        }
        let mut node = Self::blank(tensor.shape(), tensor.dtype(), &device);
        node.tracking = tracking;
        node.serial = next_serial();
        let node = Arc::new(node);
        node.settle(tensor);
        node
    }

    pub fn settle(self: &Arc<Self>, tensor: Tensor) {
        let mut state = self.state.lock();
        // The inputs are dropped only after the lock is released.
        let _former = (self.tracking != Tracking::Derived).then(|| std::mem::take(&mut *state));
        state.value = Some(tensor);
        drop(state);
        let mut settled = SETTLED.lock();
        if settled.len() == settled.capacity() {
            settled.retain(|node| node.strong_count() > 0);
            // Doubling the capacity keeps this pruning rare.
            let living = settled.len();
            settled.reserve(living);
        }
        settled.push(Arc::downgrade(self));
    }

    /// How it was made, if that is still known.
    pub fn kind(&self) -> Option<Kind> {
        self.state.lock().kind.clone()
    }

    /// Shows `look` its kind, its inputs and their places, unless it has its value. `look` must not use this node.
    pub fn pending<R>(&self, look: impl FnOnce(&Kind, &[Arc<Node>], &[Strided]) -> R) -> Option<R> {
        let state = self.state.lock();
        let kind = state.kind.as_ref().filter(|_| state.value.is_none())?;
        Some(look(kind, &state.inputs, &state.places))
    }

    pub fn input(&self, index: usize) -> Option<LazyTensor> {
        self.state.lock().inputs.get(index).cloned().map(LazyTensor)
    }

    /// Of a paste, where the input at `index` goes.
    pub fn place_of(&self, index: usize) -> Strided {
        self.state.lock().places[index]
    }

    pub fn value(&self) -> Option<Tensor> {
        self.state.lock().value.clone()
    }

    /// The value of a node that is not pending.
    pub fn computed(&self) -> Result<Tensor> {
        self.value().context("an input was overwritten in place by a realize that then failed; make it again")
    }

    /// Gives up the value, if no other tensor shares its memory.
    pub fn surrender(&self) -> Option<Tensor> {
        self.state.lock().value.take_if(|tensor| tensor.owns_its_memory())
    }

    /// Lets go of all that it holds but the room of its lists.
    pub fn empty(&mut self) {
        let state = self.state.get_mut();
        state.kind = None;
        state.inputs.clear();
        state.places.clear();
    }

    fn take_inputs(&mut self) -> Vec<Arc<Node>> {
        std::mem::take(&mut self.state.get_mut().inputs)
    }
}

/// Drops the inputs without recursion, as a chain may be far longer than the stack is deep.
impl Drop for Node {
    fn drop(&mut self) {
        let mut inputs = self.take_inputs();
        while let Some(input) = inputs.pop() {
            inputs.extend(Arc::into_inner(input).iter_mut().flat_map(Self::take_inputs));
        }
    }
}

/// The memory that lazy tensors hold now, on any thread and device, each buffer once.
pub fn live_buffers() -> Vec<Tensor> {
    let nodes = SETTLED.lock().clone();
    let mut seen = HashSet::new();
    let tensors = nodes.iter().filter_map(|node| node.upgrade()?.value());
    tensors.filter(|tensor| seen.insert(tensor.buffer_id())).collect()
}
