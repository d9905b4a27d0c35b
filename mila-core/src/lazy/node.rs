//! The graph. A node that has its value lets go of its inputs.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::apply::Application;
use crate::ops::{Action, ArraySpec, SoftmaxSpec, Strided};
use crate::{DType, Device, Shape, Tensor};

/// How a node follows from its inputs.
#[derive(Clone)]
pub(super) enum Kind {
    /// An elementwise function of inputs that have the node's shape.
    Elementwise(Action),
    /// The first input, in the memory of the second if that is not needed any more.
    Assign,
    /// Some elements of the input.
    View(Strided),
    /// Each input written to its place, in order.
    Paste(Vec<Strided>),
    Array(ArraySpec),
    Softmax(SoftmaxSpec),
    /// One of the outputs of a user's operation.
    Custom(Arc<Application>),
}

#[derive(Clone)]
pub(super) struct Recipe {
    pub kind: Kind,
    pub inputs: Vec<Arc<Node>>,
}

enum State {
    Pending(Recipe),
    Ready(Tensor),
    /// Its memory went to a later node. Only a realize that then fails leaves a way to reach it.
    Overwritten,
}

pub(super) struct Node {
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
    state: Mutex<State>,
}

/// The nodes that have had a value.
static SETTLED: Mutex<Vec<Weak<Node>>> = Mutex::new(Vec::new());

impl Node {
    pub fn pending(
        kind: Kind,
        shape: Shape,
        dtype: DType,
        device: &Device,
        inputs: Vec<Arc<Node>>,
    ) -> Arc<Self> {
        let state = Mutex::new(State::Pending(Recipe { kind, inputs }));
        Arc::new(Self { shape, dtype, device: device.clone(), state })
    }

    pub fn ready(tensor: Tensor) -> Arc<Self> {
        let shape = tensor.shape();
        let dtype = tensor.dtype();
        let device = tensor.device().clone();
        let node = Arc::new(Self { shape, dtype, device, state: Mutex::new(State::Overwritten) });
        node.settle(tensor);
        node
    }

    pub fn settle(self: &Arc<Self>, tensor: Tensor) {
        // The former state is dropped only after the lock is released.
        let _former = std::mem::replace(&mut *self.state.lock(), State::Ready(tensor));
        let mut settled = SETTLED.lock();
        if settled.len() == settled.capacity() {
            settled.retain(|node| node.strong_count() > 0);
            // Doubling the capacity keeps this pruning rare.
            let living = settled.len();
            settled.reserve(living);
        }
        settled.push(Arc::downgrade(self));
    }

    pub fn recipe(&self) -> Option<Recipe> {
        if let State::Pending(recipe) = &*self.state.lock() { Some(recipe.clone()) } else { None }
    }

    pub fn value(&self) -> Option<Tensor> {
        if let State::Ready(tensor) = &*self.state.lock() { Some(tensor.clone()) } else { None }
    }

    /// The value of a node that has no recipe.
    pub fn computed(&self) -> Result<Tensor> {
        self.value().context("an input was overwritten in place by a realize that then failed; make it again")
    }

    /// Gives up the value, if no other tensor shares its memory.
    pub fn surrender(&self) -> Option<Tensor> {
        let mut state = self.state.lock();
        let tensor = match &*state {
            State::Ready(tensor) if tensor.owns_its_memory() => tensor.clone(),
            _ => return None,
        };
        *state = State::Overwritten;
        Some(tensor)
    }

    fn take_inputs(&mut self) -> Vec<Arc<Node>> {
        match self.state.get_mut() {
            State::Pending(recipe) => std::mem::take(&mut recipe.inputs),
            _ => Vec::new(),
        }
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
