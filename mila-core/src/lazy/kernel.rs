//! The kernels of a schedule, and the buffers that their results share.

use anyhow::{Context, Result, bail};

use super::Kind;
use super::fusion::{Origin, maps_of};
use super::schedule::Schedule;
use crate::ops::{ArrayOp, ArraySpec, MapOp, MapSpec, Matmul};
use crate::workspace::Workspace;
use crate::{DType, Slot, Tensor};

pub(super) enum Work {
    Maps {
        op: Box<dyn MapOp>,
        maps: Vec<MapSpec>,
        origins: Vec<Origin>,
    },
    Array(Box<dyn ArrayOp>),
    /// A reshape, a user's operation or a child, which whoever runs the kernel sees to.
    Other,
}

pub(super) struct Kernel {
    pub work: Work,
    /// The entries that it writes.
    pub results: Vec<usize>,
    /// The entries whose memory it reads.
    pub reads: Vec<usize>,
    /// The entries that no later kernel uses.
    pub spent: Vec<usize>,
}

/// Whether maps compute this kind of entry.
pub(super) fn is_mapped(kind: &Option<Kind>) -> bool {
    matches!(
        kind,
        Some(
            Kind::Elementwise(_)
                | Kind::Assign
                | Kind::View(_)
                | Kind::Part(_)
                | Kind::Reduce(_)
                | Kind::Paste(_)
        )
    )
}

impl Kernel {
    /// The kernel of `results`: one entry, or several that maps compute. A GPU waits for it only if it `may_wait`.
    pub fn build(
        schedule: &Schedule,
        results: Vec<usize>,
        may_wait: bool,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let entry = &schedule.entries[results[0]];
        let device = workspace.device().clone();
        let activations = workspace.dtype();
        let floats = match entry.kind {
            Some(Kind::Array(ArraySpec::Argmax(_))) => schedule.entries[entry.inputs[0]].dtype,
            _ => entry.dtype,
        };
        workspace.compute_in(if floats == DType::F64 { DType::F64 } else { DType::F32 });
        workspace.enter();
        let mut reads = Vec::from_iter(entry.inputs.iter().map(|&input| schedule.whole(input)));
        let work = match &entry.kind {
            kind if is_mapped(kind) => {
                let mut all = Vec::new();
                for &result in &results {
                    all.extend(maps_of(schedule, result)?);
                }
                let (maps, origins): (Vec<_>, Vec<_>) = all.into_iter().unzip();
                reads = maps.iter().flat_map(|map| &map.reads).map(|read| read.tensor).collect();
                Work::Maps { op: device.backend().map(&maps, workspace)?, maps, origins }
            }
            Some(Kind::Matmul) => {
                reads = entry.inputs.iter().map(|&input| schedule.source(input).0).collect();
                Work::Array(device.backend().array(may_wait, workspace)?)
            }
            Some(Kind::Array(_) | Kind::LookBack(..)) => {
                Work::Array(device.backend().array(may_wait, workspace)?)
            }
            _ => Work::Other,
        };
        workspace.leave();
        workspace.compute_in(activations);
        Ok(Self { work, results, reads, spent: Vec::new() })
    }

    /// Takes the sizes and the constants that the schedule has now.
    pub fn bind(&mut self, schedule: &Schedule) -> Result<()> {
        if let Work::Maps { maps, origins, .. } = &mut self.work {
            for (map, origin) in maps.iter_mut().zip(origins) {
                origin.bind(schedule, map)?;
            }
        }
        Ok(())
    }

    /// Unless it is maps, puts its inputs in `inputs`. But for a matmul's, each has its own shape.
    pub fn take_inputs(
        &self,
        schedule: &Schedule,
        values: &[Option<Tensor>],
        inputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        if matches!(self.work, Work::Maps { .. }) {
            return Ok(());
        }
        let entry = &schedule.entries[self.results[0]];
        for (&input, &read) in entry.inputs.iter().zip(&self.reads) {
            let mut tensor = values[read].clone().context("an input of a kernel is missing")?;
            if !matches!(entry.kind, Some(Kind::Matmul)) {
                tensor.fit(schedule.entries[input].shape)?;
            }
            inputs.push(tensor);
        }
        Ok(())
    }

    /// Runs maps, a matmul or an array operation. `values` holds what it reads and what it writes.
    pub fn run(
        &mut self,
        schedule: &Schedule,
        inputs: &[Tensor],
        values: &mut [Option<Tensor>],
    ) -> Result<()> {
        let entry = &schedule.entries[self.results[0]];
        match (&mut self.work, &entry.kind, &mut values[self.results[0]]) {
            (Work::Maps { op, maps, .. }, ..) => op.run(maps, values),
            _ if entry.shape.elements() == 0 => Ok(()),
            (Work::Array(op), Some(Kind::Array(spec)), Some(output)) => op.run(spec, inputs, output),
            (Work::Array(op), Some(Kind::Matmul), Some(output)) => {
                let [left, right] = [0, 1].map(|place| schedule.source(entry.inputs[place]).1);
                let parts = if entry.shape.len() > 2 { entry.shape[0] } else { 1 };
                op.multiply(&Matmul { left, right, parts }, inputs, output)
            }
            _ => bail!("a tensor from a traced layer's `forward` has no value outside that layer"),
        }
    }
}

/// Notes in each kernel of a pass what it is the last to use.
pub(super) fn mark_spent(kernels: &mut [Kernel], entries: usize) {
    let mut is_used_later = vec![false; entries];
    for kernel in kernels.iter_mut().rev() {
        for &entry in kernel.reads.iter().chain(&kernel.results) {
            if !std::mem::replace(&mut is_used_later[entry], true) {
                kernel.spent.push(entry);
            }
        }
    }
}

/// Scratch buffers that results take turns in.
pub(super) struct Buffers {
    slots: Vec<Slot>,
    /// The buffer of each entry that has one.
    assigned: Vec<Option<usize>>,
}

impl Buffers {
    /// Gives a buffer to each result that `needs_one`. A buffer is free again once its result is spent, and is as large
    /// as the largest that it holds.
    pub fn plan(
        schedule: &Schedule,
        kernels: &[Kernel],
        needs_one: impl Fn(usize) -> bool,
        workspace: &mut Workspace,
    ) -> Self {
        let mut sizes = Vec::<(DType, usize)>::new();
        let mut assigned = vec![None; schedule.entries.len()];
        let mut free = Vec::<usize>::new();
        for kernel in kernels {
            for &result in kernel.results.iter().filter(|&&result| needs_one(result)) {
                let dtype = schedule.entries[result].dtype;
                let elements = schedule.entries[result].shape.elements();
                let alike = free.iter().enumerate().filter(|(_, buffer)| sizes[**buffer].0 == dtype);
                let nearest = alike.min_by_key(|(_, buffer)| sizes[**buffer].1.abs_diff(elements));
                let buffer =
                    nearest.map(|(place, _)| place).map_or(sizes.len(), |place| free.swap_remove(place));
                sizes.resize(sizes.len().max(buffer + 1), (dtype, 0));
                sizes[buffer].1 = sizes[buffer].1.max(elements);
                assigned[result] = Some(buffer);
            }
            free.extend(kernel.spent.iter().filter_map(|&entry| assigned[entry]));
        }
        let slots = sizes.into_iter().map(|(dtype, elements)| workspace.scratch(dtype, [elements])).collect();
        Self { slots, assigned }
    }

    pub fn of(&self, entry: usize) -> Option<&Slot> {
        self.assigned[entry].map(|buffer| &self.slots[buffer])
    }
}
