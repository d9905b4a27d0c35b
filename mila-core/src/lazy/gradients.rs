//! Reverse-mode autograd: walking a graph backwards, and summing what reaches each node.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use smallvec::SmallVec;

use super::elementwise::widest;
use super::node::Paste;
use super::tape::{is_recording, shortcut};
use super::{Blueprint, Kind, LazyTensor, Node, Tracking, rules};
use crate::ops::{Action, Reduction, Strided};
use crate::{DType, Shape};

impl LazyTensor {
    /// The same value, as a tensor by which [`gradients`](Self::gradients) can be taken. They do not flow on to what it
    /// was computed from.
    ///
    /// What is computed from it keeps its inputs even once it is realized, until it is dropped or
    /// [detached](Self::detach).
    pub fn requires_grad(&self) -> Self {
        self.tracked_as(Tracking::Leaf)
    }

    /// The same value, through which no gradient flows.
    pub fn detach(&self) -> Self {
        if self.0.tracking == Tracking::Off { self.clone() } else { self.tracked_as(Tracking::Off) }
    }

    fn tracked_as(&self, tracking: Tracking) -> Self {
        if let Some(value) = self.buffer() {
            return Self(Node::ready(value, tracking));
        }
        let copy = Blueprint::new(Kind::Elementwise(Action::Cast), self.shape(), self.dtype(), self.device());
        copy.tracking(tracking).make([self])
    }

    /// The gradients of this single number by tensors that [`requires_grad`](Self::requires_grad) gave. They are lazy
    /// too, and detached. One that the number does not depend on gets zeros.
    ///
    /// ```
    /// let x = mila::lazy::from_slice(&[1f32, 2.0, 3.0], [3])?.requires_grad();
    /// let loss = x.square().sum(None)?;
    /// assert_eq!(loss.item::<f32>()?, 14.0);
    /// let [slopes] = loss.gradients([&x])?;
    /// assert_eq!(slopes.to_vec::<f32>()?, [2.0, 4.0, 6.0]);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn gradients<const N: usize>(&self, by: [&Self; N]) -> Result<[Self; N]> {
        ensure!(!is_recording(), "a traced layer's gradients are derived for it, and it can't take others");
        ensure!(
            self.shape().elements() == 1 && self.dtype().is_float(),
            "gradients are of a single float, and {self:?} is not one; reduce it with `sum(None)`"
        );
        for leaf in by {
            ensure!(
                leaf.0.tracking == Tracking::Leaf && leaf.dtype().is_float(),
                "there is no gradient by {leaf:?}; compute from the floats that `requires_grad` gives, and pass those"
            );
        }
        let mut gradients = by.map(|leaf| leaf.constant(0.0, leaf.shape(), gradient_type(leaf)));
        Backward::default().run(
            self,
            &self.constant(1.0, self.shape(), self.dtype()),
            |leaf, gradient| {
                for (wanted, found) in by.iter().zip(&mut gradients) {
                    if Arc::ptr_eq(&wanted.0, &leaf.0) {
                        *found = gradient.detach();
                    }
                }
                Ok(())
            },
        )?;
        Ok(gradients)
    }
}

/// The gradients of the 16-bit types are f32.
fn gradient_type(node: &LazyTensor) -> DType {
    widest(&[DType::F32, node.dtype()])
}

/// One term of the gradient of `node`.
struct Contribution {
    node: LazyTensor,
    /// Its number among all terms, which fixes the order of their sum.
    number: usize,
    gradient: LazyTensor,
    share: Share,
}

/// What of its node a [`Contribution`] is for.
#[derive(Clone, Copy)]
enum Share {
    All,
    /// The elements that a view shows, with the serial number of that view.
    Elements(Strided, u64),
    /// Another output of the same operation.
    Sibling(usize),
}

impl Contribution {
    /// The latest node comes first, as all its users are then done.
    fn priority(&self) -> (u64, Reverse<usize>) {
        (self.node.0.serial, Reverse(self.number))
    }
}

impl Ord for Contribution {
    fn cmp(&self, other: &Self) -> Ordering {
        self.priority().cmp(&other.priority())
    }
}

impl PartialOrd for Contribution {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Contribution {
    fn eq(&self, other: &Self) -> bool {
        self.priority() == other.priority()
    }
}

impl Eq for Contribution {}

/// The lists of a backward walk. A tape keeps them, so that a replay allocates nothing.
#[derive(Default)]
pub(super) struct Backward {
    waiting: BinaryHeap<Contribution>,
    count: usize,
    /// The terms of the current node that are for some of its elements, and for its siblings.
    parts: Vec<(Strided, LazyTensor, u64)>,
    siblings: Vec<(usize, LazyTensor)>,
}

impl Backward {
    /// Calls `found` with each leaf that `output` depends on, and its gradient.
    pub fn run(
        &mut self,
        output: &LazyTensor,
        output_grad: &LazyTensor,
        mut found: impl FnMut(&LazyTensor, LazyTensor) -> Result<()>,
    ) -> Result<()> {
        self.count = 0;
        self.add(output, output_grad.clone())?;
        while let Some(node) = self.waiting.peek().map(|next| next.node.clone()) {
            let total = self.sum_for(&node)?;
            let kind = node.0.kind().filter(|_| node.0.tracking == Tracking::Derived);
            match (kind, total) {
                (Some(Kind::Custom(application)), total) => {
                    let mut siblings = std::mem::take(&mut self.siblings);
                    siblings.extend(total.map(|total| (0, total)));
                    let output_grad =
                        |index| siblings.iter().find(|own| own.0 == index).map(|own| own.1.clone());
                    application
                        .gradients(&node, &output_grad, &mut |input, gradient| self.add(input, gradient))?;
                    siblings.clear();
                    self.siblings = siblings;
                }
                (Some(kind), Some(total)) => self.pass_on(&node, &kind, total)?,
                (None, Some(total)) => found(&node, total)?,
                (_, None) => {}
            }
        }
        Ok(())
    }

    /// Gives the inputs of `node` their gradients.
    fn pass_on(&mut self, node: &LazyTensor, kind: &Kind, total: LazyTensor) -> Result<()> {
        for (index, input) in (0..).map_while(|index| Some((index, node.0.input(index)?))) {
            match *kind {
                Kind::Sibling(output) => self.push(&input, total.clone(), Share::Sibling(output)),
                // A child adds to the gradients of its own parameters, so it runs even if its input needs none.
                Kind::Call(call) => {
                    let inputs = [&input, &total.cast(node.dtype())];
                    let kind = Kind::CallBackward(call.child);
                    self.add(&input, node.derive(kind, input.shape(), node.dtype(), &inputs))?;
                }
                _ if input.0.tracking == Tracking::Off || !input.dtype().is_float() => {}
                _ => {
                    if let Some(gradient) = rules::gradient(node, kind, index, &total)? {
                        self.add(&input, gradient)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn push(&mut self, node: &LazyTensor, gradient: LazyTensor, share: Share) {
        self.count += 1;
        self.waiting.push(Contribution { node: node.clone(), number: self.count, gradient, share });
    }

    /// Adds to the gradient of `node`. That of a view goes straight on to its source, and may be summed in part along
    /// the axes where the view repeats.
    fn add(&mut self, node: &LazyTensor, gradient: LazyTensor) -> Result<()> {
        if node.0.tracking == Tracking::Off || !node.dtype().is_float() {
            return Ok(());
        }
        let gradient = gradient.cast(gradient_type(node));
        let (kind, source) = match (node.0.kind(), node.0.input(0)) {
            (Some(kind), Some(source)) if node.0.tracking == Tracking::Derived => (kind, source),
            _ => (Kind::Assign, node.clone()),
        };
        let view = match kind {
            Kind::View(view) | Kind::Part(view) => view.without_repeats(),
            _ => {
                self.push(node, gradient, Share::All);
                return Ok(());
            }
        };
        let summed = if shortcut(view.shape() == gradient.shape()) {
            gradient
        } else {
            gradient.reduced_to(Reduction::Sum, view.shape())?
        };
        if matches!(kind, Kind::Part(_)) || !shortcut(view.shape().elements() == source.shape().elements()) {
            self.push(&source, summed, Share::Elements(view, node.0.serial));
            return Ok(());
        }
        // The view shows each element once, so it only puts them in another order.
        let mut order = SmallVec::<[isize; 6]>::from_iter(0..view.shape().len() as isize);
        order.sort_unstable_by_key(|&axis| Reverse(view.strides()[axis as usize]));
        let is_in_order = shortcut(view.is_all_of(source.shape().elements()));
        let sorted = if is_in_order { summed } else { summed.permute(&order)? };
        self.add(&source, sorted.reshape(source.shape())?)
    }

    /// Takes the terms of `node`, which are next, and sums those that are for its own elements.
    fn sum_for(&mut self, node: &LazyTensor) -> Result<Option<LazyTensor>> {
        let mut total = None;
        let mut add = |term: LazyTensor| -> Result<()> {
            total = Some(match total.take() {
                Some(earlier) => (earlier + term)?,
                None => term,
            });
            Ok(())
        };
        while self.waiting.peek().is_some_and(|next| next.node.0.serial == node.0.serial) {
            let Some(Contribution { gradient, share, .. }) = self.waiting.pop() else { break };
            match share {
                Share::All => add(gradient)?,
                Share::Elements(place, view) => match self.parts.iter_mut().find(|part| part.2 == view) {
                    Some((_, earlier, _)) => *earlier = (&*earlier + gradient)?,
                    None => self.parts.push((place, gradient, view)),
                },
                Share::Sibling(index) => self.siblings.push((index, gradient)),
            }
        }
        if !self.parts.is_empty() {
            let places = || self.parts.iter().map(|part| part.0);
            let shape = node.shape();
            let cleared = if lie_side_by_side(places, shape.elements()) { Shape::from([0]) } else { shape };
            let zeros = node.constant(0.0, cleared, gradient_type(node));
            let paste = Blueprint::new(Kind::Paste(Paste::Sum), shape, zeros.dtype(), node.device());
            let inputs = [&zeros].into_iter().chain(self.parts.iter().map(|part| &part.1));
            add(paste.make_placed(inputs, [Strided::whole(cleared)].into_iter().chain(places())))?;
            self.parts.clear();
        }
        Ok(total)
    }
}

/// Whether the `places` cut the rows of a matrix of `elements` into pieces, so that each element is in exactly one.
fn lie_side_by_side<I: Iterator<Item = Strided>>(places: impl Fn() -> I, elements: usize) -> bool {
    // The width of the matrix, and the columns of a piece.
    let piece = |place: Strided| match place.axes()[..] {
        [[length, 1]] => Some((elements, place.offset()..place.offset() + length)),
        [[length, 1], [rows, width]] if rows * width == elements => {
            Some((width, place.offset()..place.offset() + length))
        }
        _ => None,
    };
    let Some((width, _)) = places().next().and_then(piece) else { return false };
    let mut end = 0;
    for _ in places() {
        let mut pieces = places().filter_map(piece);
        match pieces.find(|(own, columns)| *own == width && columns.start == end && !columns.is_empty()) {
            Some((_, columns)) => end = columns.end,
            None => return false,
        }
    }
    end == width
}
