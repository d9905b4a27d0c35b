//! Deciding which nodes are written to memory, and which of those are kept. Nothing here recurses.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::{Kind, Node};
use crate::ops::{Action, Strided};

/// The most steps in one program. Even if each needs a register of its own, a byte can name them.
const MOST_FUSED: usize = 250;

/// A node that the wanted ones depend on.
pub(super) struct Entry {
    pub node: Arc<Node>,
    /// `None` if it has its value.
    pub kind: Option<Kind>,
    pub inputs: Vec<usize>,
    /// Whether a kernel writes it to memory.
    pub stored: bool,
    /// Whether that memory is the node's own, rather than the workspace's.
    pub kept: bool,
    /// Whether a handle, or a graph that is still pending, can reach it afterwards.
    pub lives_on: bool,
    /// The elementwise steps that are fused into its kernel, in reverse order.
    pub fused: Vec<usize>,
    /// The fused kernel that all its users so far belong to, if there is one.
    group: Option<usize>,
    /// Its references from other entries.
    uses: usize,
}

/// Entries, each after its inputs.
pub(super) struct Schedule(pub Vec<Entry>);

impl Schedule {
    pub fn of(wanted: &[&Arc<Node>]) -> Self {
        let mut entries = Vec::<Entry>::new();
        let mut places = HashMap::<*const Node, usize>::new();
        // A node comes up twice: to have its inputs listed, and then itself.
        let mut stack = Vec::from_iter(wanted.iter().rev().map(|&node| (node.clone(), false)));
        while let Some((node, inputs_listed)) = stack.pop() {
            if places.contains_key(&Arc::as_ptr(&node)) {
                continue;
            }
            let (kind, inputs) =
                node.recipe().map_or((None, Vec::new()), |recipe| (Some(recipe.kind), recipe.inputs));
            if !inputs_listed {
                stack.push((node, true));
                stack.extend(inputs.into_iter().rev().map(|input| (input, false)));
                continue;
            }
            let inputs = Vec::from_iter(inputs.iter().map(|input| places[&Arc::as_ptr(input)]));
            for &input in &inputs {
                entries[input].uses += 1;
            }
            places.insert(Arc::as_ptr(&node), entries.len());
            entries.push(Entry {
                node,
                kind,
                inputs,
                stored: false,
                kept: false,
                lives_on: false,
                fused: Vec::new(),
                group: None,
                uses: 0,
            });
        }
        for node in wanted {
            let entry = &mut entries[places[&Arc::as_ptr(node)]];
            entry.stored = true;
            entry.kept = true;
        }
        let mut schedule = Self(entries);
        for index in (0..schedule.0.len()).rev() {
            schedule.decide(index);
        }
        schedule
    }

    /// Decides whether an entry is fused, stored or kept. All its users must have been decided already.
    fn decide(&mut self, index: usize) {
        let entry = &mut self.0[index];
        // One reference is the entry's own. The fence makes this count be read after the users' counts, as
        // another thread may meanwhile trade its handle to a user for a view of this node.
        fence(Ordering::Acquire);
        entry.lives_on |= Arc::strong_count(&entry.node) > entry.uses + 1;
        let Some(kind) = entry.kind.clone() else { return };
        let is_step = match kind {
            Kind::Elementwise(Action::Constant(_)) | Kind::View(_) => false,
            Kind::Elementwise(_) | Kind::Assign => true,
            _ => {
                entry.stored = true;
                false
            }
        };
        let joined =
            entry.group.filter(|_| !entry.stored).filter(|&group| self.0[group].fused.len() < MOST_FUSED);
        let group = is_step.then_some(joined.unwrap_or(index));
        if let Some(group) = group {
            self.0[group].fused.push(index);
        }

        let entry = &mut self.0[index];
        entry.stored |= group == Some(index);
        entry.kept |= entry.stored && entry.lives_on || matches!(kind, Kind::Custom(_));
        // A view of a whole node that is kept shares that node's memory.
        let lives_on = entry.lives_on && !entry.kept;
        let shares = entry.kept && self.whole(index) != index;
        for input in self.0[index].inputs.clone() {
            let inline = match (&kind, &self.0[input].kind) {
                // An operation that is not a map needs its inputs in order, in memory.
                (Kind::Array(_) | Kind::Softmax(_) | Kind::Custom(_), _) => self.whole(input) != input,
                (Kind::View(_), _) => false,
                (_, Some(Kind::Elementwise(Action::Constant(_)) | Kind::View(_))) => true,
                _ => group.is_some() && self.0[input].group.is_none_or(|other| Some(other) == group),
            };
            let input = &mut self.0[input];
            input.group = group;
            input.stored = input.stored || !inline;
            input.lives_on = input.lives_on || lives_on;
            input.kept = input.kept || shares;
        }
    }

    /// The entry whose memory holds this one's elements, and where.
    pub fn source(&self, index: usize) -> (usize, Strided) {
        match &self.0[index] {
            Entry { kind: Some(Kind::View(view)), inputs, .. } => (inputs[0], *view),
            entry => (index, Strided::whole(entry.node.shape)),
        }
    }

    /// The entry that this one only reshapes, or else itself.
    pub fn whole(&self, index: usize) -> usize {
        let (source, view) = self.source(index);
        if view.is_all_of(self.0[source].node.shape.elements()) { source } else { index }
    }
}
