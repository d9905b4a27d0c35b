//! Cutting maps into tasks.
//!
//! Maps that follow each other, and that keep to the same slices of their tensors, form one job. A task takes a few
//! slices through all of them while those are in its cache, so a norm reads its input from memory once, though it
//! needs a sum first. A map that reduces across the tasks gives each its own partial results, and combines those at the
//! end. All of this follows from the shapes alone, so the bits do not depend on the threads.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use mila_core::backend::Workspace;
use mila_core::ops::{MapOp, MapSpec, Reduction};
use mila_core::{DType, Element, Slot, Tensor};

use super::functions::{larger, smaller};
use super::lower::lower;
use super::space::{Space, Walk};
use super::tile::{Call, Code, run_block};
use crate::engine::{ColumnBlocks, Engine};
use crate::matrix::{MatrixMut, piece};
use crate::pool::Pool;
use crate::simd::{Portable, Token, with_simd};

/// About the elements of a task. They stay in L2 from one map of a job to the next. In parts that fit L1, starting each
/// map would cost more than the cache saves.
const TASK: usize = 32 << 10;
/// The fewest slices that give all threads work, and the most elements of one that still fits L2.
const FEWEST_SLICES: usize = 16;
const LARGEST_SLICE: usize = 64 << 10;
/// The fewest values that go into one partial result.
const FEWEST_TERMS: usize = 32;
/// A result takes at most about this many additions in a row, as f32 would lose digits over more.
const MOST_TERMS: usize = 1024;

pub struct Maps {
    token: Token,
    pool: Arc<Pool>,
    maps: Vec<Map>,
    scratch_bytes: usize,
}

struct Map {
    code: Code,
    /// Whether it computes in f64.
    is_wide: bool,
    /// `[tasks, results]`, for a map that reduces.
    partials: Slot,
    /// The rest is for one call.
    space: Space,
    reads: Vec<Walk>,
    /// `None` if the map is empty.
    write: Option<Walk>,
    /// The axis along which it is cut.
    axis: usize,
    /// The partial results, if its tasks have their own, and those of the first task.
    lent: Option<(Tensor, Walk)>,
}

/// Some maps, each cut into `slices` along its axis.
struct Job {
    maps: Range<usize>,
    slices: usize,
    per_task: usize,
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Map {
    fn is_reduced(&self, axis: usize) -> bool {
        self.write.is_some_and(|write| write.strides[axis] == 0)
    }

    /// The values that go into each result.
    fn depth(&self) -> usize {
        (0..self.space.rank)
            .filter(|&axis| self.is_reduced(axis))
            .map(|axis| self.space.sizes[axis])
            .product()
    }

    /// The fewest of `slices` that a task may take.
    fn fewest_per_task(&self, slices: usize) -> usize {
        if self.is_reduced(self.axis) { (FEWEST_TERMS * slices).div_ceil(self.depth()) } else { 1 }
    }

    /// The axis along which to cut it when it runs alone.
    fn best_axis(&self) -> usize {
        let Space { rank, sizes, .. } = self.space;
        let outer = rank - 1;
        let widest = |reduced: bool| {
            let axes = || (0..rank).filter(move |&axis| self.is_reduced(axis) == reduced);
            axes().rfind(|&axis| sizes[axis] >= FEWEST_SLICES).or(axes().max_by_key(|&axis| sizes[axis]))
        };
        let at_once = if self.is_reduced(0) { sizes[0].min(self.code.tile) } else { 1 };
        let is_deep = self.depth() / at_once > MOST_TERMS
            || self.is_reduced(outer) && self.depth() >= FEWEST_SLICES * FEWEST_TERMS;
        widest(is_deep).unwrap_or(outer)
    }

    /// Whether it can share a job that has `slices`.
    fn can_join(&self, slices: usize) -> bool {
        let count = self.space.count();
        // The terms that a partial result needs must not leave too few tasks.
        let has_tasks = !self.is_reduced(self.space.outermost())
            || self.depth() >= FEWEST_SLICES * FEWEST_TERMS
            || count / self.depth() * FEWEST_TERMS <= TASK;
        slices >= FEWEST_SLICES && count / slices <= LARGEST_SLICE && has_tasks
    }

    /// Whether it and `other` keep to their slices in the tensor that this one writes.
    fn is_in_step_with(&self, other: &Self, slices: usize) -> bool {
        let Some(write) = &self.write else { return true };
        let mut shared = other.reads.iter().chain(&other.write).filter(|walk| walk.address == write.address);
        shared.all(|walk| write.is_local(&self.space, slices) && walk.is_local(&other.space, slices))
    }
}

impl Maps {
    pub fn new(token: Token, pool: &Arc<Pool>, specs: &[MapSpec], workspace: &mut Workspace) -> Result<Self> {
        let mut maps = Vec::new();
        for spec in specs {
            let is_wide = spec.steps.iter().any(|step| step.dtype == DType::F64);
            let results = spec.write.view.without_repeats().shape().elements();
            let room = [results.saturating_add(spec.count() / FEWEST_TERMS)];
            let reduces = spec.write.view.repeats();
            maps.push(Map {
                code: Code::new(lower(spec, is_wide)),
                is_wide,
                partials: if reduces { workspace.scratch(spec.dtype(), room) } else { Slot::default() },
                space: Space::default(),
                reads: Vec::with_capacity(spec.reads.len()),
                write: None,
                axis: 0,
                lent: None,
            });
        }
        let scratch_bytes = maps.iter().map(|map| map.code.scratch_bytes()).max().unwrap_or(0);
        pool.reserve(if workspace.has_storage() { scratch_bytes } else { 0 })?;
        Ok(Self { token, pool: pool.clone(), maps, scratch_bytes })
    }

    /// Finds each map's tensors, and its way through them.
    fn prepare(&mut self, specs: &[MapSpec], tensors: &mut [Option<Tensor>]) -> Result<()> {
        for (map, spec) in self.maps.iter_mut().zip(specs) {
            map.reads.clear();
            map.write = None;
            if spec.count() == 0 {
                continue;
            }
            spec.check(tensors)?;
            map.space = Space::of(spec);
            let walk = |address, tensor: &Tensor, view| {
                Walk::new(address, tensor.dtype(), tensor.shape().elements(), view, &map.space)
            };
            let output = tensors[spec.write.tensor].as_mut().context("a map has no output")?;
            map.write = Some(walk(output.as_output_bytes()?.as_mut_ptr(), output, &spec.write.view));
            for read in &spec.reads {
                let input = tensors[read.tensor].as_ref().context("a map lacks an input")?;
                map.reads.push(walk(input.as_bytes()?.as_ptr().cast_mut(), input, &read.view));
            }
        }
        Ok(())
    }

    /// The slices that the maps in `range` can share, if they can be one job.
    fn common_slices(&self, range: Range<usize>) -> Option<usize> {
        let maps = || self.maps[range.clone()].iter().filter(|map| map.write.is_some());
        let slices = maps().fold(0, |slices, map| gcd(slices, map.space.sizes[map.space.outermost()]));
        let agrees =
            |map: &Map| maps().all(|other| std::ptr::eq(map, other) || map.is_in_step_with(other, slices));
        maps().all(|map| map.can_join(slices) && agrees(map)).then_some(slices)
    }

    /// The longest job that starts with the map at `first`, which is not empty.
    fn job_from(&mut self, first: usize) -> Job {
        let is_large = self.maps[first..].iter().any(|map| map.write.is_some() && map.space.count() > TASK);
        let longer =
            (first + 2..=self.maps.len()).map_while(|end| Some((end, self.common_slices(first..end)?)));
        let chain = if is_large { longer.last() } else { None };
        let maps = first..chain.map_or(first + 1, |(end, _)| end);
        let mut largest = 0;
        for map in self.maps[maps.clone()].iter_mut().filter(|map| map.write.is_some()) {
            map.axis = if chain.is_some() { map.space.outermost() } else { map.best_axis() };
            largest = largest.max(map.space.count());
        }
        let head = &self.maps[first];
        let slices = chain.map_or(head.space.sizes[head.axis], |(_, slices)| slices);
        let slice = largest / slices;
        let fewest = self.maps[maps.clone()].iter().map(|map| map.fewest_per_task(slices)).max().unwrap_or(1);
        // Columns are cut between cache lines, and in pieces that are worth a loop.
        let unit = if chain.is_none() && head.axis == 0 { 256 } else { 1 };
        Job { maps, slices, per_task: TASK.div_ceil(slice).max(fewest).next_multiple_of(unit) }
    }

    fn run_job(&mut self, job: &Job, specs: &[MapSpec]) -> Result<()> {
        let tasks = job.slices.div_ceil(job.per_task);
        for map in self.maps[job.maps.clone()].iter_mut().filter(|map| tasks > 1 && map.is_reduced(map.axis))
        {
            let Some(write) = map.write else { continue };
            let mut partials = map.partials.fresh([tasks, write.elements])?;
            let address = partials.as_output_bytes()?.as_mut_ptr();
            map.lent = Some((partials, Walk { address, ..write }));
        }
        let maps = &self.maps[job.maps.clone()];
        let specs = &specs[job.maps.clone()];
        let token = self.token;
        self.pool.run(tasks, &|task, mut scratch| {
            let scratch = scratch.take::<u8>(self.scratch_bytes);
            let own = piece(task, job.per_task, job.slices);
            for (map, spec) in maps.iter().zip(specs) {
                let Some(mut write) = map.write else { continue };
                let mut is_first = !spec.accumulates;
                if let Some((_, partials)) = map.lent {
                    write = Walk { offset: task * partials.elements, ..partials };
                    is_first = true;
                }
                let scale = map.space.sizes[map.axis] / job.slices;
                let range = own.start * scale..own.end * scale;
                let call =
                    Call { code: &map.code, map: spec, space: &map.space, reads: &map.reads, write: &write };
                // SAFETY: `check` has seen that each view is within its tensor. Tasks write different slices of a tensor
                // or their own partial results, and read only their own slices of what the job writes.
                unsafe {
                    if map.is_wide {
                        run_block(Portable::<f64>::new(), call, map.axis, range, is_first, scratch);
                    } else {
                        with_simd!(token, s => run_block(s, call, map.axis, range, is_first, scratch));
                    }
                }
            }
        });
        Ok(())
    }
}

/// Combines the rows of `partials` into `output`, in f64.
fn combine<T: Element>(
    pool: &Arc<Pool>,
    spec: &MapSpec,
    partials: &Tensor,
    output: &mut Tensor,
) -> Result<()> {
    const COLUMNS: usize = 256;
    let width = partials.shape().width();
    let partials = partials.as_slice::<T>()?;
    let engine = Engine { simd: Portable::<f32>::new(), pool: pool.clone() };
    let output = MatrixMut::new(output.as_output_slice::<T>()?, 1, width);
    engine.split(&mut ColumnBlocks(output, COLUMNS), |(columns, output)| {
        let output = output.into_row(0);
        let mut totals = [spec.reduction.identity(); COLUMNS];
        let rows = partials.chunks(width).map(|row| &row[columns.clone()]);
        for row in rows.chain(spec.accumulates.then_some(&*output)) {
            let pairs = totals.iter_mut().zip(row.iter().map(|value| value.into_f64()));
            match spec.reduction {
                Reduction::Sum => pairs.for_each(|(total, value)| *total += value),
                Reduction::Max => pairs.for_each(|(total, value)| *total = larger([*total, value])),
                Reduction::Min => pairs.for_each(|(total, value)| *total = smaller([*total, value])),
            }
        }
        for (output, total) in output.iter_mut().zip(totals) {
            // Integers wrap.
            *output = T::from_f64(if T::DTYPE == DType::I32 { (total as i64 as i32).into() } else { total });
        }
    });
    Ok(())
}

impl MapOp for Maps {
    fn run(&mut self, specs: &[MapSpec], tensors: &mut [Option<Tensor>]) -> Result<()> {
        self.prepare(specs, tensors)?;
        let mut next = 0;
        while let Some(first) = (next..self.maps.len()).find(|&index| self.maps[index].write.is_some()) {
            let job = self.job_from(first);
            let mut outcome = self.run_job(&job, specs);
            for index in job.maps.clone() {
                let spec = &specs[index];
                let lent = self.maps[index].lent.take().filter(|_| outcome.is_ok());
                if let (Some((partials, _)), Some(output)) = (lent, &mut tensors[spec.write.tensor]) {
                    outcome = match output.dtype() {
                        DType::F64 => combine::<f64>(&self.pool, spec, &partials, output),
                        DType::I32 => combine::<i32>(&self.pool, spec, &partials, output),
                        _ => combine::<f32>(&self.pool, spec, &partials, output),
                    };
                }
            }
            outcome?;
            next = job.maps.end;
        }
        Ok(())
    }
}
