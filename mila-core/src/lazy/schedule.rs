//! Deciding which nodes are written to memory, and which are fused into the maps that use them. Nothing here recurses.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use smallvec::{SmallVec, smallvec};

use super::{Kind, Node, Tracking};
use crate::ops::{Action, Binary, Strided, Unary};
use crate::{DType, Shape};

/// The most steps that are fused into one map. Even if each needs a register of its own, a byte can name them.
const MOST_FUSED: usize = 250;
/// In a trace, a step that several maps use is computed by each if that takes no more work and reads than this.
const MOST_REPEATED: Cost = Cost { work: 12, reads: 2 };

/// A map: the entry that it writes, and for a paste which of the inputs.
pub(super) type Group = (usize, usize);

/// A node that the wanted ones depend on.
pub(super) struct Entry {
    /// `None` if it has its value.
    pub kind: Option<Kind>,
    pub shape: Shape,
    pub dtype: DType,
    pub inputs: Vec<usize>,
    /// Of a paste, where each input goes.
    pub places: Vec<Strided>,
    /// Whether a kernel writes it to memory.
    pub stored: bool,
    /// Whether that memory is the node's own, rather than the workspace's.
    pub kept: bool,
    /// Whether a handle, or a graph that outlives this one, can reach it afterwards.
    pub lives_on: bool,
    /// Its references from other entries.
    pub uses: usize,
    /// The maps that its users so far are in.
    groups: SmallVec<[Group; 2]>,
}

/// What computing an element from memory takes.
#[derive(Clone, Copy, Default)]
struct Cost {
    /// About the instructions.
    work: usize,
    /// The tensors that are read, without those that are broadcast.
    reads: usize,
}

impl Entry {
    fn new(node: &Node, inputs: Vec<usize>) -> Self {
        let mut entry = Self {
            kind: None,
            shape: node.shape,
            dtype: node.dtype,
            inputs,
            places: Vec::new(),
            stored: false,
            kept: false,
            lives_on: false,
            uses: 0,
            groups: SmallVec::new(),
        };
        entry.describe(node);
        entry
    }

    /// Takes the sizes and the constants of `node`, without allocating after the first time.
    pub fn describe(&mut self, node: &Node) {
        self.shape = node.shape;
        self.places.clear();
        self.kind = node.pending(|kind, _, places| {
            self.places.extend_from_slice(places);
            kind.clone()
        });
    }

    /// Whether it computes each element from the same element of its inputs.
    fn is_step(&self) -> bool {
        match self.kind {
            Some(Kind::Elementwise(Action::Constant(_))) => false,
            Some(Kind::Elementwise(_) | Kind::Assign) => true,
            _ => false,
        }
    }

    /// Whether a map can read it without its being stored.
    fn is_free(&self) -> bool {
        self.is_view() || matches!(self.kind, Some(Kind::Elementwise(Action::Constant(_))))
    }

    pub fn is_view(&self) -> bool {
        matches!(self.kind, Some(Kind::Reshape | Kind::View(_) | Kind::Part(_)))
    }

    /// Whether it needs a kernel if it is stored.
    pub fn is_computed(&self) -> bool {
        !matches!(self.kind, None | Some(Kind::Given(_) | Kind::Value(_) | Kind::Sibling(_)))
    }
}

/// Entries, each after its inputs.
pub(super) struct Schedule {
    pub entries: Vec<Entry>,
    /// The steps that are fused into each map, in reverse order.
    pub fused: HashMap<Group, Vec<usize>>,
}

impl Schedule {
    /// What `wanted` depend on, in the order in which it was made, and the node of each entry. Only `wanted` are stored.
    pub fn list(wanted: &[&Arc<Node>]) -> (Self, Vec<Arc<Node>>) {
        let mut inputs = HashMap::<u64, Vec<u64>>::new();
        let mut nodes = Vec::new();
        let mut stack = Vec::from_iter(wanted.iter().copied().cloned());
        while let Some(node) = stack.pop() {
            inputs.entry(node.serial).or_insert_with(|| {
                let own = node.pending(|_, inputs, _| inputs.to_vec()).unwrap_or_default();
                let serials = own.iter().map(|input| input.serial).collect();
                stack.extend(own);
                nodes.push(node);
                serials
            });
        }
        nodes.sort_unstable_by_key(|node| node.serial);
        let index_of = |serial: u64| nodes.partition_point(|node| node.serial < serial);
        let mut entries = Vec::<Entry>::new();
        for node in &nodes {
            let inputs = inputs[&node.serial].iter().map(|&serial| index_of(serial)).collect();
            let entry = Entry::new(node, inputs);
            for &input in &entry.inputs {
                entries[input].uses += 1;
            }
            entries.push(entry);
        }
        for node in wanted {
            entries[index_of(node.serial)].stored = true;
        }
        (Self { entries, fused: HashMap::new() }, nodes)
    }

    /// Decides what is stored. With `may_repeat`, cheap steps are computed by each map that needs them.
    pub fn fuse(&mut self, may_repeat: bool) {
        let costs = self.costs();
        for index in (0..self.entries.len()).rev() {
            let Cost { work, reads } = costs[index];
            self.decide(index, may_repeat && work <= MOST_REPEATED.work && reads <= MOST_REPEATED.reads);
        }
    }

    /// The cost of each entry, if no step before it were stored.
    fn costs(&self) -> Vec<Cost> {
        let mut costs = Vec::<Cost>::new();
        for entry in &self.entries {
            let mut cost = match entry.kind {
                Some(Kind::Elementwise(action)) => Cost { work: work_of(action), reads: 0 },
                Some(Kind::View(view)) if view.repeats() => Cost::default(),
                _ => Cost { work: 0, reads: 1 },
            };
            for (place, &input) in entry.inputs.iter().enumerate().filter(|_| entry.is_step()) {
                if !entry.inputs[..place].contains(&input) {
                    cost.work = cost.work.saturating_add(costs[input].work);
                    cost.reads = cost.reads.saturating_add(costs[input].reads);
                }
            }
            costs.push(cost);
        }
        costs
    }

    /// Decides whether an entry is fused or stored. All its users must have been decided already.
    fn decide(&mut self, index: usize, is_cheap: bool) {
        let entry = &mut self.entries[index];
        let mut groups = std::mem::take(&mut entry.groups);
        if entry.is_step() {
            let have_room = groups.iter().all(|group| self.fused.get(group).map_or(0, Vec::len) < MOST_FUSED);
            entry.stored |= !have_room || groups.len() > 1 && !is_cheap;
            if entry.stored {
                groups = smallvec![(index, 0)];
            }
            for &group in &groups {
                self.fused.entry(group).or_default().push(index);
            }
        } else {
            entry.stored |= !entry.is_free();
        }

        let Some(kind) = entry.kind.clone() else { return };
        for (place, input) in entry.inputs.clone().into_iter().enumerate() {
            let input = &mut self.entries[input];
            match kind {
                // An assignment does not read what it replaces.
                Kind::Assign if place == 1 => {}
                Kind::Elementwise(_) | Kind::Assign => input.groups.extend_from_slice(&groups),
                Kind::Reduce(_) | Kind::Paste(_) => input.groups.push((index, place)),
                Kind::Matmul => input.stored |= !input.is_view(),
                // Any other operation needs its inputs in order, in memory.
                _ => input.stored |= !matches!(input.kind, Some(Kind::Reshape)),
            }
            input.groups.sort_unstable();
            input.groups.dedup();
        }
    }

    /// Decides which of the stored entries stay with their `nodes`: the `wanted`, and those that can be asked for again.
    pub fn keep(&mut self, nodes: &[Arc<Node>], wanted: &[&Arc<Node>]) {
        for node in wanted {
            self.entries[nodes.partition_point(|own| own.serial < node.serial)].kept = true;
        }
        for (index, node) in nodes.iter().enumerate().rev() {
            let entry = &mut self.entries[index];
            // One reference is that of `nodes`. The fence makes this count be read after the users' counts, as
            // another thread may meanwhile trade its handle to a user for a view of this node.
            fence(Ordering::Acquire);
            entry.lives_on |= Arc::strong_count(node) > entry.uses + 1;
            let is_custom = matches!(entry.kind, Some(Kind::Custom(_) | Kind::Sibling(_)));
            entry.kept |= entry.stored && entry.lives_on || is_custom;
            let holds_inputs = entry.lives_on && (!entry.kept || node.tracking == Tracking::Derived);
            // A reshape that is kept shares its input's memory.
            let shares = entry.kept && matches!(entry.kind, Some(Kind::Reshape));
            for input in entry.inputs.clone() {
                self.entries[input].lives_on |= holds_inputs;
                self.entries[input].kept |= shares;
            }
        }
    }

    /// The entry whose memory holds this one's elements, and where.
    pub fn source(&self, index: usize) -> (usize, Strided) {
        let entry = &self.entries[index];
        match entry.kind {
            Some(Kind::View(view) | Kind::Part(view)) => (entry.inputs[0], view),
            _ => (self.whole(index), Strided::whole(entry.shape)),
        }
    }

    /// The entry that this one only reshapes, or else itself.
    pub fn whole(&self, index: usize) -> usize {
        let entry = &self.entries[index];
        if matches!(entry.kind, Some(Kind::Reshape)) { entry.inputs[0] } else { index }
    }
}

fn work_of(action: Action) -> usize {
    match action {
        Action::Load(_) | Action::Constant(_) | Action::Cast => 0,
        Action::Unary(Unary::Sin | Unary::Cos) | Action::Binary(Binary::Pow | Binary::Rem) => 100,
        Action::Unary(Unary::Neg | Unary::Abs) => 1,
        Action::Unary(_) => 6,
        Action::Binary(Binary::Div) => 3,
        _ => 1,
    }
}
