//! Recording the nodes that a traced layer makes.
//!
//! A layer is compiled once, from its first recording. For an input of another shape its formula is replayed: it makes
//! the same steps with other sizes, in the memory of the last recording, and the kernels take their sizes from those.
//! So which steps a lazy operation makes must not depend on sizes, except through [`shortcut`] and [`remember`].

use std::any::Any;
use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::discriminant;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::apply::Apply;
use super::gradients::Backward;
use super::{Blueprint, Kind, LazyTensor, Node, Tracking};
use crate::custom::catch;
use crate::ops::{Action, LookBack};
use crate::{DType, Device, Shape};

/// A forward pass of one of a traced layer's children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// The host's index for it.
    pub child: usize,
    /// Whether its backward pass must run even if its input needs no gradient.
    pub learns: bool,
    /// Whether it gives its input back as it is.
    pub is_identity: bool,
}

/// Where a result of a trace goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sink {
    /// Into the host's tensor with this index.
    Target(usize),
    /// To the host, under this index.
    Host(usize),
}

/// The nodes of a trace, in the order in which they were made.
#[derive(Default)]
pub struct Tape {
    pub(super) nodes: Vec<Arc<Node>>,
    /// The place of each result.
    pub(super) sinks: Vec<(usize, Sink)>,
    /// The place at which the backward pass starts, if there is one.
    pub(super) backward_from: Option<usize>,
    /// The emptied nodes of the last recording, the first on top.
    spare: Vec<Arc<Node>>,
    applications: Vec<Arc<dyn Apply>>,
    applied: usize,
    /// What the first recording chose wherever sizes decide.
    choices: Vec<bool>,
    chosen: usize,
    /// A hash of all but the sizes and the constants: so far, and of the first recording.
    structure: DefaultHasher,
    first_structure: Option<u64>,
    has_foreign_node: bool,
    backward: Backward,
}

thread_local!(static ACTIVE: RefCell<Option<Tape>> = const { RefCell::new(None) });

fn with_tape<R>(work: impl FnOnce(&mut Tape) -> R) -> Option<R> {
    ACTIVE.with_borrow_mut(|tape| tape.as_mut().map(work))
}

impl Tape {
    /// Records what `trace` makes on this thread. After the first time, it must make the same steps.
    pub fn record<R>(&mut self, trace: impl FnOnce() -> Result<R>) -> Result<R> {
        self.rewind();
        let outer = ACTIVE.replace(Some(std::mem::take(self)));
        let outcome = catch(trace);
        *self = ACTIVE.replace(outer).unwrap_or_default();
        let result = outcome?;
        ensure!(
            !self.has_foreign_node,
            "it uses a lazy tensor that was made elsewhere; keep a `Tensor`, and convert a clone of it in `forward`"
        );
        let structure = self.structure.finish();
        ensure!(
            *self.first_structure.get_or_insert(structure) == structure,
            "it takes other steps for this shape than for the one that it was built for; only sizes and numbers may \
             change with the input's shape"
        );
        self.spare.reserve(self.nodes.len());
        Ok(result)
    }

    fn rewind(&mut self) {
        // A node's users come after it, so by its turn they have let go of it.
        for mut node in self.nodes.drain(..).rev() {
            if let Some(own) = Arc::get_mut(&mut node) {
                own.empty();
                self.spare.push(node);
            }
        }
        self.sinks.clear();
        self.applied = 0;
        self.chosen = 0;
        self.structure = DefaultHasher::new();
        self.has_foreign_node = false;
    }

    fn holds(&self, node: &Arc<Node>) -> bool {
        node.place.and_then(|place| self.nodes.get(place)).is_some_and(|own| Arc::ptr_eq(own, node))
    }
}

/// Runs `work` outside any trace.
pub fn suspended<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    let tape = ACTIVE.take();
    let outcome = catch(work);
    ACTIVE.set(tape);
    outcome
}

/// Whether this thread is in a trace.
pub fn is_recording() -> bool {
    ACTIVE.with_borrow(Option::is_some)
}

/// The place of the next node, and an emptied node to make it in.
pub(super) fn next_node() -> (Option<usize>, Option<Arc<Node>>) {
    with_tape(|tape| (Some(tape.nodes.len()), tape.spare.pop())).unwrap_or_default()
}

fn hash_structure(kind: &Kind, hasher: &mut impl Hasher) {
    discriminant(kind).hash(hasher);
    match kind {
        Kind::Elementwise(Action::Unary(function)) => (0, function).hash(hasher),
        Kind::Elementwise(Action::Binary(function)) => (1, function).hash(hasher),
        Kind::Elementwise(Action::Compare(test)) => (2, test).hash(hasher),
        Kind::Elementwise(action) => discriminant(action).hash(hasher),
        Kind::Reduce(reduction) => reduction.hash(hasher),
        Kind::Paste(paste) => paste.hash(hasher),
        Kind::Array(spec) => discriminant(spec).hash(hasher),
        Kind::Custom(application) => (&**application as &dyn Any).type_id().hash(hasher),
        Kind::Sibling(index) | Kind::Given(index) | Kind::CallBackward(index) => index.hash(hasher),
        Kind::Call(call) => call.hash(hasher),
        Kind::LookBack(spec, state) => (spec, state).hash(hasher),
        Kind::Assign | Kind::Reshape | Kind::View(_) | Kind::Part(_) | Kind::Matmul | Kind::Value(_) => {}
    }
}

/// Puts a new node on this thread's tape, if it has one.
pub(super) fn note(node: &Arc<Node>) {
    with_tape(|tape| {
        node.dtype.hash(&mut tape.structure);
        node.pending(|kind, inputs, _| {
            hash_structure(kind, &mut tape.structure);
            for input in inputs {
                tape.has_foreign_node |= !tape.holds(input);
                input.place.hash(&mut tape.structure);
            }
        });
        tape.nodes.push(node.clone());
    });
}

/// `choice`, or in a replay what it was in the first recording. Both ways must be right for any sizes.
pub(super) fn remember(choice: bool) -> bool {
    let remembered = with_tape(|tape| {
        if tape.first_structure.is_none() {
            tape.choices.push(choice);
        }
        tape.chosen += 1;
        tape.choices.get(tape.chosen - 1).copied()
    });
    remembered.flatten().unwrap_or(choice)
}

/// Whether to take a way that only `is_possible` allows. A replay takes it only if the first recording did.
pub(super) fn shortcut(is_possible: bool) -> bool {
    remember(is_possible) && is_possible
}

/// Shares `application`. A replay puts it in the memory of the last one at this point.
pub(super) fn share<A: Apply>(application: A) -> Arc<dyn Apply> {
    ACTIVE.with_borrow_mut(|tape| {
        let Some(tape) = tape else { return Arc::new(application) as _ };
        let index = tape.applied;
        tape.applied += 1;
        let earlier = tape.applications.get_mut(index).and_then(Arc::get_mut);
        match earlier.and_then(|earlier| (earlier as &mut dyn Any).downcast_mut()) {
            Some(earlier) => *earlier = application,
            None => {
                tape.applications.truncate(index);
                tape.applications.push(Arc::new(application));
            }
        }
        tape.applications[index].clone()
    })
}

/// Makes `value`, as `dtype`, a result of this thread's trace.
pub fn emit(value: &LazyTensor, dtype: DType, sink: Sink) {
    let copy = value.copied(dtype);
    with_tape(|tape| {
        sink.hash(&mut tape.structure);
        tape.sinks.extend(copy.0.place.map(|place| (place, sink)));
    });
}

/// Records the backward pass of this thread's trace. `found` gets the index and the gradient of each
/// [given](LazyTensor::given) tensor that `output` depends on.
pub fn backpropagate(
    output: &LazyTensor,
    output_grad: impl FnOnce() -> LazyTensor,
    mut found: impl FnMut(usize, LazyTensor) -> Result<()>,
) -> Result<()> {
    let taken = with_tape(|tape| {
        tape.backward_from = Some(tape.nodes.len());
        std::mem::take(&mut tape.backward)
    });
    let mut backward = taken.unwrap_or_default();
    backward.run(output, &output_grad(), |leaf, gradient| match leaf.0.kind() {
        Some(Kind::Given(index)) => found(index, gradient),
        _ => Ok(()),
    })?;
    with_tape(|tape| tape.backward = backward);
    Ok(())
}

/// The nodes that only a trace has.
#[doc(hidden)]
impl LazyTensor {
    /// The tensor that the host gives for `index` in each run.
    pub fn given(index: usize, shape: Shape, dtype: DType, device: &Device, has_gradient: bool) -> Self {
        let tracking = if has_gradient { Tracking::Leaf } else { Tracking::Off };
        Blueprint::new(Kind::Given(index), shape, dtype, device).tracking(tracking).make([])
    }

    /// What one of the host's children makes of this.
    pub fn through_child(&self, call: Call, shape: Shape, dtype: DType) -> Self {
        let blueprint = Blueprint::new(Kind::Call(call), shape, dtype, self.device());
        if call.learns { blueprint.tracking(Tracking::Derived) } else { blueprint }.make([self])
    }

    /// `[batch, time, ..]` gives `[batch, time, taps, ..]`: each token, and those before it.
    pub fn window(&self, taps: usize, state: usize) -> Result<Self> {
        let x = self.in_floats();
        let own = x.shape();
        let shape = Shape::joined(&[&own[..2], &[taps], &own[2..]])?;
        Ok(x.derive(Kind::LookBack(LookBack::Window(taps), state), shape, x.dtype(), &[&x]))
    }

    /// `h[t] = decay[t] * h[t - 1] + self[t]` along the second axis.
    pub fn scan(&self, decay: &Self, state: usize) -> Result<Self> {
        let x = self.in_floats();
        let decay = x.conform(decay.into(), x.shape(), x.dtype())?;
        Ok(x.derive(Kind::LookBack(LookBack::Scan, state), x.shape(), x.dtype(), &[&decay, &x]))
    }
}
