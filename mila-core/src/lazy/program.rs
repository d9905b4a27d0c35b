//! The kernels of a trace, which run again and again in planned memory.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::kernel::{Buffers, Kernel, Work, is_mapped, mark_spent};
use super::schedule::Schedule;
use super::tape::{Sink, Tape};
use super::{Kind, Node};
use crate::custom::catch;
use crate::ops::{History, LookBack, Reduction, mark};
use crate::workspace::Workspace;
use crate::{DType, Gradient, OperationKind, Shape, Slot, Tensor};

/// The most entries whose maps the device gets at once, to run them block by block. All hold their buffers meanwhile.
const MOST_CHAINED: usize = 12;

/// One of a program's two passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the inputs to the output.
    Forward,
    /// From the output's gradient to the others.
    Backward,
}

/// What a program needs of the layer around it. Indices are those that the trace used.
pub trait Host {
    /// The tensor behind a [given](super::LazyTensor::given) node.
    fn given(&mut self, index: usize) -> Result<Tensor>;

    /// Calls `work` with the tensor that a result for [`Sink::Target`] is written or added to.
    fn with_target(&mut self, index: usize, work: &mut dyn FnMut(Gradient<'_>) -> Result<()>) -> Result<()>;

    /// Takes a result for [`Sink::Host`].
    fn receive(&mut self, index: usize, value: &Tensor) -> Result<()>;

    /// Runs a child, forward or decoding.
    fn child_forward(&mut self, child: usize, input: &Tensor, output: &mut Tensor) -> Result<()>;

    /// Runs a child's backward pass, which overwrites `input_grad`.
    fn child_backward(
        &mut self,
        child: usize,
        input: &Tensor,
        output_grad: &Tensor,
        input_grad: &mut Tensor,
    ) -> Result<()>;

    /// Calls `work` with what the steps that look back need to know of sequences of `time` tokens.
    fn with_history(
        &mut self,
        state: usize,
        time: usize,
        work: &mut dyn FnMut(History<'_>) -> Result<()>,
    ) -> Result<()>;
}

/// A stored entry that is a result of the trace.
#[derive(Clone, Copy)]
struct Outlet {
    sink: Sink,
    /// The place of the node that has the result's shape.
    place: usize,
    shape: Shape,
    /// Whether its kernel can add to what the output holds.
    can_add: bool,
}

/// A compiled trace.
pub struct Program {
    tape: Tape,
    schedule: Schedule,
    /// The place in the tape of each entry.
    places: Vec<usize>,
    /// The forward pass, and from `backward_from` on the backward pass.
    kernels: Vec<Kernel>,
    backward_from: usize,
    outlets: Vec<Option<Outlet>>,
    buffers: Buffers,
    /// The buffer of each entry that the forward pass leaves for the backward pass.
    saved: Vec<Option<Slot>>,
    /// The scratch of each user's operation.
    scratch: HashMap<usize, Slot>,
    /// During a pass, the entries that are still to be read, and the inputs of the current kernel.
    values: Vec<Option<Tensor>>,
    inputs: Vec<Tensor>,
    /// What a caller's tensor is swapped with while a kernel writes it.
    placeholder: Tensor,
}

/// Lists the tape's nodes that its results depend on. With each result comes the place of the node to store for it:
/// where the result is a copy of what nothing else uses, that is the original.
fn list(tape: &Tape) -> (Schedule, Vec<Arc<Node>>, Vec<usize>) {
    let is_child_backward = |node: &&Arc<Node>| matches!(node.kind(), Some(Kind::CallBackward(_)));
    let mut roots = Vec::from_iter(tape.nodes.iter().filter(is_child_backward));
    let results = tape.sinks.iter().map(|&(place, _)| &tape.nodes[place]);
    let (schedule, nodes) = Schedule::list(&Vec::from_iter(roots.iter().copied().chain(results)));
    let place_of = |entry: usize| nodes[entry].place.unwrap_or_default();
    let is_backward = |entry: usize| tape.backward_from.is_some_and(|from| place_of(entry) >= from);

    let mut originals = Vec::new();
    for &(place, _) in &tape.sinks {
        let copy = nodes.partition_point(|node| node.place < Some(place));
        let copied = schedule.entries[copy].inputs[0];
        let original = schedule.whole(copied);
        let entry = &schedule.entries[original];
        let is_spare = schedule.entries[copied].uses == 1 && entry.uses == 1;
        let is_plain = entry.is_computed() && !matches!(entry.kind, Some(Kind::Custom(_)));
        let is_alike =
            entry.dtype == schedule.entries[copy].dtype && is_backward(original) == is_backward(copy);
        originals.push(if is_spare && is_plain && is_alike { place_of(original) } else { place });
    }
    roots.extend(originals.iter().map(|&place| &tape.nodes[place]));
    // A user's operation writes all its outputs, whether or not they are used.
    for (index, entry) in schedule.entries.iter().enumerate() {
        if let Some(Kind::Custom(application)) = &entry.kind {
            roots.extend(&tape.nodes[place_of(index)..][..application.output_count()]);
        }
    }
    let (schedule, nodes) = Schedule::list(&roots);
    (schedule, nodes, originals)
}

/// The kernels of the stored `entries`. Those that maps compute one after another are one.
fn kernels_of(
    schedule: &Schedule,
    entries: std::ops::Range<usize>,
    workspace: &mut Workspace,
) -> Result<Vec<Kernel>> {
    let mut chains = Vec::<Vec<usize>>::new();
    for index in entries {
        let entry = &schedule.entries[index];
        let continues = |chain: &&mut Vec<usize>| match entry.kind {
            Some(Kind::Sibling(_)) => true,
            _ => {
                is_mapped(&entry.kind)
                    && is_mapped(&schedule.entries[chain[0]].kind)
                    && chain.len() < MOST_CHAINED
            }
        };
        if entry.stored && (entry.is_computed() || matches!(entry.kind, Some(Kind::Sibling(_)))) {
            match chains.last_mut().filter(continues) {
                Some(chain) => chain.push(index),
                None => chains.push(vec![index]),
            }
        }
    }
    let build = |chain| Kernel::build(schedule, chain, false, workspace);
    let mut kernels = chains.into_iter().map(build).collect::<Result<Vec<_>>>()?;
    mark_spent(&mut kernels, schedule.entries.len());
    Ok(kernels)
}

impl Program {
    /// Fuses what `tape` has recorded, and plans its memory.
    pub fn compile(tape: Tape, workspace: &mut Workspace) -> Result<Self> {
        let (mut schedule, nodes, originals) = list(&tape);
        let places = Vec::from_iter(nodes.into_iter().map(|node| node.place.unwrap_or_default()));
        let count = places.len();
        let entry_at = |place: usize| places.partition_point(|&own| own < place);
        schedule.fuse(true);

        let mut outlets = vec![None; count];
        for (&(place, sink), original) in tape.sinks.iter().zip(originals) {
            let can_add = matches!(
                schedule.entries[entry_at(original)].kind,
                Some(Kind::Elementwise(_) | Kind::View(_) | Kind::Reduce(Reduction::Sum))
            );
            outlets[entry_at(original)] =
                Some(Outlet { sink, place, shape: tape.nodes[place].shape, can_add });
        }

        let turn = tape.backward_from.map_or(count, entry_at);
        let mut kernels = kernels_of(&schedule, 0..turn, workspace)?;
        let backward_from = kernels.len();
        kernels.extend(kernels_of(&schedule, turn..count, workspace)?);

        let mut saved = vec![None; count];
        for &read in kernels[backward_from..].iter().flat_map(|kernel| &kernel.reads) {
            let entry = &schedule.entries[read];
            if read < turn && !matches!(entry.kind, Some(Kind::Given(_) | Kind::Value(_))) {
                saved[read].get_or_insert_with(|| workspace.saved(entry.dtype, entry.shape));
            }
        }
        // A gradient may have to be added to its target. If its kernel can't do that, it goes through a buffer.
        let is_direct = |entry: usize| match outlets[entry] {
            Some(Outlet { sink: Sink::Target(_), can_add, .. }) => can_add || entry < turn,
            _ => false,
        };
        let buffers = Buffers::plan(
            &schedule,
            &kernels,
            |entry| saved[entry].is_none() && !is_direct(entry),
            workspace,
        );

        let mut scratch = HashMap::new();
        for (index, entry) in schedule.entries.iter().enumerate() {
            if let Some(Kind::Custom(application)) = &entry.kind {
                workspace.enter();
                scratch.insert(index, application.plan_scratch(workspace)?);
                workspace.leave();
            }
        }
        let inputs =
            Vec::with_capacity(schedule.entries.iter().map(|entry| entry.inputs.len()).max().unwrap_or(0));
        let values = vec![None; count];
        let device = workspace.device();
        let placeholder = Tensor::zeros([0], DType::F32, device)?;
        Ok(Self {
            tape,
            schedule,
            places,
            kernels,
            backward_from,
            outlets,
            buffers,
            saved,
            scratch,
            values,
            inputs,
            placeholder,
        })
    }

    /// Replays the tape with `trace`, and takes its sizes. After an error, the program needs a replay that succeeds.
    pub fn replay<R>(&mut self, trace: impl FnOnce() -> Result<R>) -> Result<R> {
        // The tape reuses only what nothing else holds.
        for entry in &mut self.schedule.entries {
            entry.kind = None;
        }
        let result = self.tape.record(trace)?;
        for (entry, &place) in self.schedule.entries.iter_mut().zip(&self.places) {
            entry.describe(&self.tape.nodes[place]);
        }
        for outlet in self.outlets.iter_mut().flatten() {
            outlet.shape = self.tape.nodes[outlet.place].shape;
        }
        for kernel in &mut self.kernels {
            kernel.bind(&self.schedule)?;
        }
        Ok(result)
    }

    /// The latest recording.
    pub fn tape(&self) -> &Tape {
        &self.tape
    }

    /// The FLOPs of the matmuls in the forward pass, without those of children.
    pub fn flops(&self) -> f64 {
        let entries = &self.schedule.entries;
        let results = self.kernels[..self.backward_from].iter().map(|kernel| &entries[kernel.results[0]]);
        let matmuls = results.filter(|entry| matches!(entry.kind, Some(Kind::Matmul)));
        matmuls
            .map(|entry| 2.0 * entry.shape.elements() as f64 * entries[entry.inputs[0]].shape.width() as f64)
            .sum()
    }

    /// Runs one pass.
    pub fn run(&mut self, direction: Direction, host: &mut dyn Host) -> Result<()> {
        let kernels = match direction {
            Direction::Forward => 0..self.backward_from,
            Direction::Backward => self.backward_from..self.kernels.len(),
        };
        for kernel in kernels {
            mark(OperationKind::Traced, Some(direction == Direction::Backward));
            let outcome = catch(|| {
                self.fetch(kernel, host)?;
                self.lend(kernel, host)?;
                self.launch(kernel, host)
            });
            self.inputs.clear();
            let delivered = self.deliver(kernel, outcome.is_ok(), host);
            if let Err(error) = outcome.and(delivered) {
                self.values.fill(None);
                return Err(error);
            }
            for &spent in &self.kernels[kernel].spent {
                self.values[spent] = None;
            }
        }
        Ok(())
    }

    /// Gets what a kernel reads that no earlier kernel of this pass has left.
    fn fetch(&mut self, kernel: usize, host: &mut dyn Host) -> Result<()> {
        let Kernel { reads, results, .. } = &self.kernels[kernel];
        for &read in reads {
            if self.values[read].is_some() || results.contains(&read) {
                continue;
            }
            let entry = &self.schedule.entries[read];
            let value = match (&entry.kind, &self.saved[read]) {
                (Some(Kind::Given(index)), _) => host.given(*index)?,
                (Some(Kind::Value(value)), _) => value.clone(),
                (_, saved) => {
                    let value = saved.as_ref().context("an input of a kernel is missing")?.kept()?;
                    ensure!(
                        value.shape() == entry.shape,
                        "`backward` must get the input of the last `forward`"
                    );
                    value
                }
            };
            ensure!(
                (value.shape(), value.dtype()) == (entry.shape, entry.dtype),
                "it was built for {} {}, but got {value:?}; build again after a cast",
                entry.dtype,
                entry.shape
            );
            self.values[read] = Some(value);
        }
        self.kernels[kernel].take_inputs(&self.schedule, &self.values, &mut self.inputs)
    }

    /// Finds memory for a kernel's results: a buffer, or for a moment the caller's own tensor.
    fn lend(&mut self, kernel: usize, host: &mut dyn Host) -> Result<()> {
        let Kernel { results, work, .. } = &mut self.kernels[kernel];
        for &result in results.iter() {
            let entry = &self.schedule.entries[result];
            let value = &mut self.values[result];
            if let Some(Outlet { sink: Sink::Target(index), shape, can_add, .. }) = self.outlets[result] {
                host.with_target(index, &mut |target| {
                    let (target, add) = target.open(shape)?;
                    let fits = target.dtype() == entry.dtype
                        && target.device().shares_memory_with(self.placeholder.device());
                    ensure!(
                        fits,
                        "its result is {} on {}, and can't go into {target:?}",
                        entry.dtype,
                        self.placeholder.device()
                    );
                    if let (Work::Maps { maps, .. }, true) = (&mut *work, can_add) {
                        maps.iter_mut()
                            .filter(|map| map.write.tensor == result)
                            .for_each(|map| map.accumulates = add);
                    }
                    if can_add || !add {
                        target.fit(entry.shape)?;
                        *value = Some(std::mem::replace(target, self.placeholder.clone()));
                    }
                    Ok(())
                })?;
            }
            if value.is_none() {
                let slot = self.saved[result].as_ref().or(self.buffers.of(result));
                *value = Some(slot.context("an output can't be added to")?.fresh(entry.shape)?);
            }
        }
        Ok(())
    }

    fn launch(&mut self, kernel: usize, host: &mut dyn Host) -> Result<()> {
        let kernel = &mut self.kernels[kernel];
        let result = kernel.results[0];
        let entry = &self.schedule.entries[result];
        let inputs = &self.inputs;
        match (&entry.kind, &mut kernel.work, &mut self.values[result]) {
            (Some(Kind::Custom(application)), ..) => {
                let outputs = &mut self.values[result..][..kernel.results.len()];
                application.run_into(inputs, outputs, &self.scratch[&result])
            }
            (Some(Kind::Call(call)), _, Some(output)) => {
                host.child_forward(call.child, &inputs[0], output)?;
                output
                    .expect_shape("a child's output", entry.shape)
                    .context("build for this input's own shape")
            }
            (Some(Kind::CallBackward(child)), _, Some(input_grad)) => {
                host.child_backward(*child, &inputs[0], &inputs[1], input_grad)
            }
            (&Some(Kind::LookBack(spec, state)), Work::Array(op), Some(output)) => {
                let tokens =
                    if matches!(spec, LookBack::Window(_)) { inputs[0].shape() } else { entry.shape };
                let shape = [tokens[0] * tokens[1], tokens[2..].iter().product()];
                host.with_history(state, tokens[1], &mut |history| {
                    spec.check(&history, shape[0], shape[1])?;
                    op.look_back(spec, shape, history, inputs, output)
                })
            }
            _ => kernel.run(&self.schedule, inputs, &mut self.values),
        }
    }

    /// Gives the caller's tensors back and, if the kernel `has_run`, hands over its other results.
    fn deliver(&mut self, kernel: usize, has_run: bool, host: &mut dyn Host) -> Result<()> {
        let mut outcome = Ok(());
        for &result in &self.kernels[kernel].results {
            let Some(Outlet { sink, shape, can_add, .. }) = self.outlets[result] else { continue };
            let Some(mut value) = self.values[result].take() else { continue };
            outcome = outcome.and(value.fit(shape));
            let delivered = match sink {
                Sink::Target(index) => host.with_target(index, &mut |target| {
                    if can_add || matches!(target, Gradient::Overwrite(_)) {
                        std::mem::swap(target.into_tensor(), &mut value);
                    } else if has_run {
                        target.put_scaled(&value, 1.0)?;
                    }
                    Ok(())
                }),
                Sink::Host(index) if has_run => host.receive(index, &value),
                Sink::Host(_) => Ok(()),
            };
            outcome = outcome.and(delivered);
        }
        outcome
    }
}
