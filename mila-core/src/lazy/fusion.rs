//! Turning a group of elementwise steps into a map.

use std::collections::HashMap;

use anyhow::Result;
use smallvec::SmallVec;

use super::Kind;
use super::elementwise::widest;
use super::node::Paste;
use super::schedule::{Group, Schedule};
use crate::DType;
use crate::ops::{Access, Action, MapSpec, MapStep, Reduction, Strided};

/// In a map of up to this many steps, each input is loaded once. In a longer one it is loaded again for each use, so
/// that it holds no register in between.
const MOST_SHARING_LOADS: usize = 50;

/// The entries from which a map takes its sizes and constants.
pub(super) struct Origin {
    group: Group,
    /// The entry behind each of its reads.
    reads: Vec<usize>,
    /// Each constant step, with its entry.
    constants: Vec<(usize, usize)>,
}

struct Writer<'a> {
    schedule: &'a Schedule,
    steps: Vec<MapStep>,
    /// The step that gives each entry.
    results: HashMap<usize, usize>,
    shares_loads: bool,
    origin: Origin,
}

/// The maps that compute the stored entry `result`, in order.
pub(super) fn maps_of(schedule: &Schedule, result: usize) -> Result<Vec<(MapSpec, Origin)>> {
    let entry = &schedule.entries[result];
    let (values, reduction) = match entry.kind {
        Some(Kind::Paste(_)) => (&entry.inputs[..], Reduction::Sum),
        Some(Kind::Reduce(reduction)) => (&entry.inputs[..], reduction),
        _ => (&[result][..], Reduction::Sum),
    };
    let mut maps = Vec::new();
    for (part, &value) in values.iter().enumerate() {
        let group = (result, part);
        let fused = schedule.fused.get(&group).map_or(&[][..], Vec::as_slice);
        let mut writer = Writer {
            schedule,
            steps: Vec::new(),
            results: HashMap::new(),
            shares_loads: fused.len() <= MOST_SHARING_LOADS,
            origin: Origin { group, reads: Vec::new(), constants: Vec::new() },
        };
        for &step in fused.iter().rev() {
            writer.fuse(step);
        }
        writer.operand(value);
        let Writer { steps, origin, .. } = writer;
        let unbound = Access { tensor: result, view: Strided::whole(entry.shape) };
        let reads = vec![unbound; origin.reads.len()];
        let mut map = MapSpec { steps, reads, write: unbound, reduction, accumulates: false };
        origin.bind(schedule, &mut map)?;
        maps.push((map, origin));
    }
    Ok(maps)
}

impl Origin {
    /// Gives `map` the sizes and the constants that the schedule has now.
    pub fn bind(&self, schedule: &Schedule, map: &mut MapSpec) -> Result<()> {
        let (result, part) = self.group;
        let entry = &schedule.entries[result];
        let whole = Strided::whole(entry.shape);
        map.write.view = match entry.kind {
            Some(Kind::Paste(_)) => entry.places[part],
            Some(Kind::Reduce(_)) => whole.broadcast(schedule.entries[entry.inputs[0]].shape)?,
            _ => whole,
        };
        let is_sum = matches!(entry.kind, Some(Kind::Paste(Paste::Sum)));
        map.accumulates = is_sum && part > 0 && entry.places[0].shape().elements() > 0;
        for (read, &entry) in map.reads.iter_mut().zip(&self.reads) {
            let (tensor, view) = schedule.source(entry);
            *read = Access { tensor, view };
        }
        for &(step, entry) in &self.constants {
            if let Some(Kind::Elementwise(constant)) = schedule.entries[entry].kind {
                map.steps[step].action = constant;
            }
        }
        Ok(())
    }
}

impl Writer<'_> {
    fn push(&mut self, action: Action, dtype: DType, operands: SmallVec<[usize; 3]>) -> usize {
        self.steps.push(MapStep { action, dtype, operands });
        self.steps.len() - 1
    }

    /// The step that gives an entry: a fused one, a constant or a load.
    fn operand(&mut self, index: usize) -> usize {
        if let Some(&step) = self.results.get(&index) {
            return step;
        }
        let entry = &self.schedule.entries[index];
        if let Some(Kind::Elementwise(constant @ Action::Constant(_))) = entry.kind {
            self.origin.constants.push((self.steps.len(), index));
            return self.push(constant, entry.dtype, SmallVec::new());
        }
        self.origin.reads.push(index);
        let step = self.push(Action::Load(self.origin.reads.len() - 1), entry.dtype, SmallVec::new());
        if self.shares_loads {
            self.results.insert(index, step);
        }
        step
    }

    fn fuse(&mut self, index: usize) {
        let entries = &self.schedule.entries;
        let entry = &entries[index];
        let from = entries[entry.inputs[0]].dtype;
        let step = match entry.kind {
            Some(Kind::Elementwise(action))
                if action != Action::Cast || ![from, widest(&[from])].contains(&entry.dtype) =>
            {
                let operands = entry.inputs.iter().map(|&input| self.operand(input)).collect();
                self.push(action, entry.dtype, operands)
            }
            // An assignment, or a cast that changes no register.
            _ => self.operand(entry.inputs[0]),
        };
        self.results.insert(index, step);
    }
}
