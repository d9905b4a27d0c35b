//! Building a schedule's kernels, planning its memory, and running it.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::ReentrantMutex;

use super::kernel::{Buffers, Kernel, Work, mark_spent};
use super::schedule::Schedule;
use super::{Kind, LazyTensor, Node, tape};
use crate::ops::{Action, Strided};
use crate::workspace::Workspace;
use crate::{DType, Device, Mode, Tensor};

/// The work that lazy tensors have done at one thread's request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The operations that ran. Fused steps are one.
    pub kernels: usize,
    /// The bytes that they wrote to memory.
    pub bytes_written: usize,
}

thread_local!(static COUNTERS: Cell<Counters> = Cell::default());

/// This thread's totals so far.
pub fn counters() -> Counters {
    COUNTERS.get()
}

fn count(bytes: usize) {
    let Counters { kernels, bytes_written } = counters();
    COUNTERS.set(Counters { kernels: kernels + 1, bytes_written: bytes_written + bytes });
}

/// Computes and keeps all of these in one schedule, so that what they have in common runs once.
pub fn realize_many<'a>(tensors: impl IntoIterator<Item = &'a LazyTensor>) -> Result<()> {
    // Threads may share nodes, and a schedule counts on them staying as they are.
    static REALIZING: ReentrantMutex<()> = ReentrantMutex::new(());
    ensure!(
        !tape::is_recording(),
        "a traced layer's `forward` only describes its steps, so no value can be asked for in it; choose with `where_`"
    );
    let mut wanted = Vec::from_iter(tensors.into_iter().map(|tensor| &tensor.0));
    wanted.retain(|node| node.value().is_none());
    while let Some(device) = wanted.first().map(|node| &node.device) {
        let here = Vec::from_iter(wanted.extract_if(.., |node| node.device.shares_memory_with(device)));
        let _lock = REALIZING.lock();
        Run::plan(&here, device)?.finish()?;
    }
    Ok(())
}

/// A schedule that is ready to run.
struct Run {
    schedule: Schedule,
    /// The node of each entry.
    nodes: Vec<Arc<Node>>,
    kernels: Vec<Kernel>,
    buffers: Buffers,
    /// The results in the workspace that are still to be read, and during a kernel all that it uses.
    values: Vec<Option<Tensor>>,
}

impl Run {
    fn plan(wanted: &[&Arc<Node>], device: &Device) -> Result<Self> {
        let (mut schedule, nodes) = Schedule::list(wanted);
        schedule.fuse(false);
        schedule.keep(&nodes, wanted);
        let mut workspace = Workspace::new(device, DType::F32, Mode::Evaluation, true);
        let mut kernels = Vec::new();
        for (index, entry) in schedule.entries.iter().enumerate() {
            if entry.stored && entry.is_computed() {
                let mut kernel = Kernel::build(&schedule, vec![index], true, &mut workspace)?;
                // What an assignment replaces counts as read, so that its memory is the first choice for the result.
                let steps = schedule
                    .fused
                    .get(&(index, 0))
                    .into_iter()
                    .flatten()
                    .map(|&step| &schedule.entries[step]);
                let replaced =
                    steps.filter(|step| matches!(step.kind, Some(Kind::Assign))).map(|step| step.inputs[1]);
                kernel.reads.splice(..0, replaced);
                kernels.push(kernel);
            }
        }
        mark_spent(&mut kernels, nodes.len());
        let buffers =
            Buffers::plan(&schedule, &kernels, |entry| !schedule.entries[entry].kept, &mut workspace);
        workspace.finish(false)?;
        Ok(Self { values: vec![None; nodes.len()], schedule, nodes, kernels, buffers })
    }

    fn finish(mut self) -> Result<()> {
        for mut kernel in std::mem::take(&mut self.kernels) {
            let result = kernel.results[0];
            self.run(&mut kernel)?;
            if let Some(value) = self.values[result].take_if(|_| self.schedule.entries[result].kept) {
                self.nodes[result].settle(value);
            }
            for &read in &kernel.reads {
                self.values[read]
                    .take_if(|_| self.buffers.of(read).is_none() || kernel.spent.contains(&read));
            }
        }
        Ok(())
    }

    /// An input that the kernel may overwrite in place: nothing needs it afterwards, and each of its elements is read
    /// only for the same element of the result.
    fn overwritable(&self, kernel: &Kernel) -> Option<(usize, Tensor)> {
        let result = &self.schedule.entries[kernel.results[0]];
        let (Work::Maps { maps, .. }, true) = (&kernel.work, result.kept) else { return None };
        let elements = result.shape.elements();
        kernel.reads.iter().find_map(|&read| {
            let entry = &self.schedule.entries[read];
            let in_step = maps.iter().enumerate().all(|(number, map)| {
                let mut views = map.reads.iter().filter(|own| own.tensor == read);
                views.all(|own| {
                    number == 0 && own.view.is_all_of(elements) && map.write.view.is_all_of(elements)
                })
            });
            let spent = entry.kind.is_none() && !entry.lives_on && kernel.spent.contains(&read);
            let alike = (entry.shape.elements(), entry.dtype) == (elements, result.dtype);
            (in_step && spent && alike)
                .then(|| self.nodes[read].surrender())
                .flatten()
                .map(|tensor| (read, tensor))
        })
    }

    /// Runs the kernel, and leaves its result in `values`, unless it is a user's operation, which stores its own.
    fn run(&mut self, kernel: &mut Kernel) -> Result<()> {
        let result = kernel.results[0];
        let node = &self.nodes[result];
        let (overwritten, memory) = self.overwritable(kernel).unzip();
        for &read in &kernel.reads {
            if self.values[read].is_none() && Some(read) != overwritten {
                self.values[read] = Some(self.nodes[read].computed()?);
            }
        }
        let mut inputs = Vec::new();
        kernel.take_inputs(&self.schedule, &self.values, &mut inputs)?;
        let mut output = match (&self.schedule.entries[result].kind, memory, self.buffers.of(result)) {
            (Some(Kind::Custom(application)), ..) => return application.settle(&inputs).map(count),
            (Some(Kind::Reshape), ..) => inputs[0].clone(),
            (_, Some(memory), _) => memory,
            (_, _, Some(buffer)) => buffer.fresh(node.shape)?,
            _ => Tensor::zeros(node.shape, node.dtype, &node.device)?,
        };
        output.fit(node.shape)?;
        self.values[result] = Some(output);
        match &mut kernel.work {
            Work::Other if matches!(self.schedule.entries[result].kind, Some(Kind::Reshape)) => return Ok(()),
            Work::Maps { maps, .. } => {
                for map in maps {
                    for read in map.reads.iter_mut().filter(|read| Some(read.tensor) == overwritten) {
                        read.tensor = result;
                    }
                    // Copying a tensor to itself is left out.
                    if matches!(&map.steps[..], [step] if step.action == Action::Load(0))
                        && map.reads[0].tensor == result
                    {
                        map.write.view = Strided::whole([0].into());
                    }
                    if map.count() > 0 {
                        count(map.write.view.without_repeats().shape().elements() * node.dtype.bytes());
                    }
                }
            }
            _ if node.shape.elements() == 0 => {}
            _ => count(node.shape.elements() * node.dtype.bytes()),
        }
        kernel.run(&self.schedule, &inputs, &mut self.values)
    }
}
