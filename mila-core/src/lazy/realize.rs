//! Building a schedule's kernels, planning its memory, and running it.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::ReentrantMutex;

use super::apply::Application;
use super::program::Pass;
use super::schedule::{Entry, Schedule};
use super::{Kind, LazyTensor};
use crate::ops::{ArrayOp, MapOp, Op, SoftmaxSpec, Strided};
use crate::workspace::Workspace;
use crate::{DType, Device, Mode, Slot, Tensor};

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
    let mut wanted = Vec::from_iter(tensors.into_iter().map(|tensor| &tensor.0));
    wanted.retain(|node| node.value().is_none());
    while let Some(device) = wanted.first().map(|node| &node.device) {
        let here = Vec::from_iter(wanted.extract_if(.., |node| node.device.shares_memory_with(device)));
        let _lock = REALIZING.lock();
        Run::plan(Schedule::of(&here), device)?.finish()?;
    }
    Ok(())
}

enum Work {
    /// The result has no elements.
    Nothing,
    /// It is its input under another shape.
    Share,
    Maps(Vec<(Pass, Box<dyn MapOp>)>),
    Array(Box<dyn ArrayOp>),
    Softmax(Box<Op<SoftmaxSpec>>),
    Custom(Arc<Application>),
}

struct Kernel {
    result: usize,
    work: Work,
    /// The entries whose memory it needs.
    reads: Vec<usize>,
    /// The index of the workspace buffer for its result, unless the result is kept.
    buffer: Option<usize>,
}

impl Kernel {
    fn build(schedule: &Schedule, result: usize, kind: &Kind, workspace: &mut Workspace) -> Result<Self> {
        let Entry { node, inputs, fused, .. } = &schedule.0[result];
        let backend = node.device.backend();
        let mut reads = Vec::from_iter(inputs.iter().map(|&input| schedule.whole(input)));
        let work = match kind {
            Kind::Custom(call) => Work::Custom(call.clone()),
            _ if node.shape.elements() == 0 => Work::Nothing,
            _ if schedule.whole(result) != result => Work::Share,
            Kind::Array(spec) => Work::Array(backend.array(spec, workspace)?),
            Kind::Softmax(spec) => {
                let mut op = Box::new(Op::new(*spec));
                op.build(node.shape, workspace)?;
                Work::Softmax(op)
            }
            _ => {
                let whole = (&result, &Strided::whole(node.shape));
                let parts = if let Kind::Paste(places) = kind {
                    inputs.iter().zip(places).collect()
                } else {
                    vec![whole]
                };
                let passes = (parts.into_iter().filter(|(_, place)| place.shape().elements() > 0))
                    .map(|(&part, &place)| Pass::new(schedule, fused, part, place))
                    .map(|pass| backend.map(&pass.spec, workspace).map(|op| (pass, op)))
                    .collect::<Result<Vec<_>>>()?;
                // What an assignment replaces counts as read, so that its memory is a candidate for the result.
                let assigned = fused
                    .iter()
                    .map(|&step| &schedule.0[step])
                    .filter(|step| matches!(step.kind, Some(Kind::Assign)));
                reads = assigned.map(|step| step.inputs[1]).collect();
                reads.extend(passes.iter().flat_map(|(pass, _)| &pass.reads));
                Work::Maps(passes)
            }
        };
        Ok(Self { result, work, reads, buffer: None })
    }
}

/// A schedule that is ready to run.
struct Run {
    schedule: Schedule,
    /// The result of the last kernel that reads each entry.
    last_reader: Vec<usize>,
    buffers: Vec<Slot>,
    /// The results in the workspace that are still to be read.
    intermediates: HashMap<usize, Tensor>,
    kernels: Vec<Kernel>,
}

impl Run {
    fn plan(schedule: Schedule, device: &Device) -> Result<Self> {
        let mut workspace = Workspace::new(device, DType::F32, Mode::Evaluation, true);
        let mut kernels = Vec::new();
        let mut last_reader = vec![0; schedule.0.len()];
        for (index, entry) in schedule.0.iter().enumerate().filter(|(_, entry)| entry.stored) {
            let Some(kind) = &entry.kind else { continue };
            workspace.compute_in(if entry.node.dtype == DType::F64 { DType::F64 } else { DType::F32 });
            workspace.enter();
            let kernel = Kernel::build(&schedule, index, kind, &mut workspace)?;
            workspace.leave();
            for &read in &kernel.reads {
                last_reader[read] = index;
            }
            kernels.push(kernel);
        }

        // Buffers are reused by liveness: one is free again after the last reader of the result in it, and is as
        // large as the largest result that it holds.
        let mut sizes = Vec::<(DType, usize)>::new();
        let mut free = Vec::<usize>::new();
        let mut held = HashMap::new();
        for kernel in &mut kernels {
            let Entry { node, kept, .. } = &schedule.0[kernel.result];
            if !kept {
                let alike = free.iter().enumerate().filter(|(_, buffer)| sizes[**buffer].0 == node.dtype);
                let nearest =
                    alike.min_by_key(|(_, buffer)| sizes[**buffer].1.abs_diff(node.shape.elements()));
                let buffer =
                    nearest.map(|(place, _)| place).map_or(sizes.len(), |place| free.swap_remove(place));
                sizes.resize(sizes.len().max(buffer + 1), (node.dtype, 0));
                sizes[buffer].1 = sizes[buffer].1.max(node.shape.elements());
                kernel.buffer = Some(*held.entry(kernel.result).or_insert(buffer));
            }
            let done = kernel.reads.iter().filter(|&&read| last_reader[read] == kernel.result);
            free.extend(done.filter_map(|read| held.remove(read)));
        }
        let buffers =
            sizes.into_iter().map(|(dtype, elements)| workspace.scratch(dtype, [elements])).collect();
        workspace.finish(false)?;
        Ok(Self { schedule, last_reader, buffers, intermediates: HashMap::new(), kernels })
    }

    fn finish(mut self) -> Result<()> {
        for mut kernel in std::mem::take(&mut self.kernels) {
            match (self.run(&mut kernel)?, kernel.buffer) {
                (Some(value), Some(_)) => _ = self.intermediates.insert(kernel.result, value),
                (Some(value), None) => self.schedule.0[kernel.result].node.settle(value),
                (None, _) => {}
            }
            for read in kernel.reads.iter().filter(|&&read| self.last_reader[read] == kernel.result) {
                self.intermediates.remove(read);
            }
        }
        Ok(())
    }

    fn value(&self, entry: usize) -> Result<Tensor> {
        match self.intermediates.get(&entry) {
            Some(tensor) => Ok(tensor.clone()),
            None => self.schedule.0[entry].node.computed(),
        }
    }

    /// The inputs of an operation that is not a map, each in its own shape.
    fn inputs(&self, result: usize) -> Result<Vec<Tensor>> {
        let shaped = |&input: &usize| {
            let mut tensor = self.value(self.schedule.whole(input))?;
            tensor.fit(self.schedule.0[input].node.shape)?;
            Ok(tensor)
        };
        self.schedule.0[result].inputs.iter().map(shaped).collect()
    }

    /// An input that the kernel may overwrite in place: nothing needs it afterwards, and each of its elements is read
    /// only for the same element of the result.
    fn overwritable(&self, kernel: &Kernel) -> Option<(usize, Tensor)> {
        let (Work::Maps(passes), None) = (&kernel.work, kernel.buffer) else { return None };
        let result = &self.schedule.0[kernel.result].node;
        let elements = result.shape.elements();
        let dtype = result.dtype;
        kernel.reads.iter().find_map(|&read| {
            let Entry { node, kind, lives_on, .. } = &self.schedule.0[read];
            let in_step = passes.iter().enumerate().all(|(number, (Pass { spec, reads }, _))| {
                let mut views = reads.iter().zip(&spec.reads).filter(|(entry, _)| **entry == read);
                views.all(|(_, view)| {
                    number == 0 && view.is_all_of(elements) && spec.write.is_all_of(elements)
                })
            });
            let spent = kind.is_none() && !lives_on && self.last_reader[read] == kernel.result;
            let alike = (node.shape.elements(), node.dtype) == (elements, dtype);
            (in_step && spent && alike).then(|| node.surrender()).flatten().map(|tensor| (read, tensor))
        })
    }

    /// Runs the kernel and returns its result, or `None` for a user's operation, which stores its own outputs.
    fn run(&self, kernel: &mut Kernel) -> Result<Option<Tensor>> {
        let result = kernel.result;
        let node = &self.schedule.0[kernel.result].node;
        let (overwritten, memory) = self.overwritable(kernel).unzip();
        let mut output = match (&kernel.work, memory, kernel.buffer) {
            // Its other outputs come with the first that is asked for.
            (Work::Custom(_), ..) if node.value().is_some() => return Ok(None),
            (Work::Custom(call), ..) => {
                count(call.run(&self.inputs(result)?)?);
                return Ok(None);
            }
            (Work::Share, ..) => self.inputs(result)?.pop().context("a view has an input")?,
            (_, Some(memory), _) => memory,
            (_, _, Some(buffer)) => self.buffers[buffer].fresh(node.shape)?,
            _ => Tensor::zeros(node.shape, node.dtype, &node.device)?,
        };
        output.fit(node.shape)?;
        match &mut kernel.work {
            Work::Maps(passes) => {
                for (pass, op) in passes {
                    let is_output = |read: usize| Some(read) == overwritten;
                    if pass.only_copies() && is_output(pass.reads[0]) {
                        continue;
                    }
                    let read = |&read: &usize| (!is_output(read)).then(|| self.value(read)).transpose();
                    op.run(&pass.reads.iter().map(read).collect::<Result<Vec<_>>>()?, &mut output)?;
                    count(pass.spec.write.shape().elements() * node.dtype.bytes());
                }
            }
            Work::Array(op) => {
                op.run(&self.inputs(result)?, &mut output)?;
                count(output.bytes());
            }
            Work::Softmax(op) => {
                let input = &self.inputs(result)?[0];
                op.forward(input, &mut output)?.forward(input, &mut output)?;
                count(output.bytes());
            }
            Work::Nothing | Work::Share | Work::Custom(_) => {}
        }
        Ok(Some(output))
    }
}
