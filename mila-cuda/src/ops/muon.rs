//! Muon's update: Newton-Schulz iterations as batched GEMMs over the matrices of one shape, with small kernels between.

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{Matrices, MuonRule};
use mila_core::{DType, Slot, Tensor};

use super::optimizer::CHUNK;
use crate::blas::Matrix;
use crate::compile::Variant;
use crate::context::Turn;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

/// The elements up to which tensors join a batch: enough to fill a GPU, and a bound on the scratch.
const BATCH_ELEMENTS: usize = 1 << 25;
/// The most blocks down a grid.
const MOST_MATRICES: usize = 65_535;

kernels! {
    struct Kernels in "muon.cu" {
        muon_direction(BatchArgument, Out, Out, In, f32, f32);
        muon_normalize(BatchArgument, Out, In, f32);
        muon_terms(In, Out, f32, f32, usize, usize);
        muon_update(BatchArgument, In, In, f32);
    }
}

/// `Batch` of muon.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BatchArgument {
    entries: In,
    members: In,
    count: usize,
    size: usize,
}

/// Tensors of one shape that are updated together.
struct Batch {
    /// The shape of each.
    each: Matrices,
    /// Their numbers among the optimizer's parameters.
    members: Vec<usize>,
}

impl Batch {
    /// All their matrices as one stack.
    fn all(&self) -> Matrices {
        Matrices { count: self.each.count * self.members.len(), ..self.each }
    }

    fn has_room_for(&self, shape: Matrices) -> bool {
        let all = self.all();
        shape == self.each
            && all.elements() + shape.elements() <= BATCH_ELEMENTS
            && all.count + shape.count <= MOST_MATRICES
    }
}

fn batches(rule: &MuonRule) -> Vec<Batch> {
    let mut batches = Vec::<Batch>::new();
    for (index, &shape) in rule.tensors.iter().enumerate() {
        let Some(shape) = shape else { continue };
        match batches.iter_mut().rfind(|batch| batch.has_room_for(shape)) {
            Some(batch) => batch.members.push(index),
            None => batches.push(Batch { each: shape, members: vec![index] }),
        }
    }
    batches
}

fn chunks(shape: Matrices) -> usize {
    (shape.rows * shape.cols).div_ceil(CHUNK)
}

pub struct Muon {
    kernels: Kernels,
    dtype: DType,
    momentum: f32,
    iterations: usize,
    batches: Vec<Batch>,
    /// i32: the members of each batch in turn.
    members: Tensor,
    /// `[count * rows, cols]`: `X` before and after an iteration.
    sides: [Slot; 2],
    /// `[count * side, side]`: the Gram matrix `A = X X^T`, and `a + b A + c A^2`.
    squares: [Slot; 2],
    /// `[count, chunks]`: sums of squares.
    partials: Slot,
}

impl Muon {
    pub fn new(gpu: &Gpu, rule: &MuonRule, workspace: &mut Workspace) -> Result<Self> {
        let most = rule.most(|shape| shape.count);
        ensure!(most <= MOST_MATRICES, "Muon on CUDA takes stacks of up to 65,535 matrices, not {most}");
        let narrow = Gpu { dtype: DType::BF16, ..gpu.clone() };
        let gpu = if rule.dtype == DType::BF16 && narrow.trusts(Fast::Muon)? { &narrow } else { gpu };
        let batches = batches(rule);
        let members = Vec::from_iter(batches.iter().flat_map(|batch| batch.members.iter().copied()));
        let most = |measure: fn(Matrices) -> usize| {
            batches.iter().map(|batch| measure(batch.all())).max().unwrap_or(0)
        };
        Ok(Self {
            kernels: Kernels::load(gpu, Variant::Plain)?,
            dtype: gpu.dtype,
            momentum: rule.momentum as f32,
            iterations: rule.iterations,
            members: workspace.table(DType::I32, [members.len()], |index| members[index] as f64)?,
            sides: [(); 2].map(|()| workspace.scratch(gpu.dtype, [most(Matrices::elements)])),
            squares: [(); 2].map(|()| workspace.scratch(gpu.dtype, [most(Matrices::squares)])),
            partials: workspace.scratch(DType::F32, [most(|shape| shape.count * chunks(shape))]),
            batches,
        })
    }

    /// Updates all its parameters. `entries` is the optimizer's table, `norm` the global gradient norm and `clip` its limit.
    pub fn update(&self, turn: &Turn<'_>, entries: In, norm: In, clip: f32) -> Result<()> {
        let kernels = &self.kernels;
        let mut members = In(self.members.address());
        for batch in &self.batches {
            let all = batch.all();
            let own = BatchArgument { entries, members, count: batch.each.count, size: all.rows * all.cols };
            let mut from = fresh(&self.sides[0], all.elements())?;
            let mut to = fresh(&self.sides[1], all.elements())?;
            let partials = fresh(&self.partials, all.count * chunks(all))?;
            let grid = Grid::new([chunks(all), all.count, 1], 256);
            kernels.muon_direction.launch(turn, grid, (own, from, partials, norm, clip, self.momentum))?;
            kernels.muon_normalize.launch(
                turn,
                grid,
                (own, from, partials.into(), MuonRule::LEAST_NORM as f32),
            )?;
            for _ in 0..self.iterations {
                self.iterate(turn, all, from, to)?;
                std::mem::swap(&mut from, &mut to);
            }
            kernels.muon_update.launch(turn, grid, (own, from.into(), norm, all.rate_factor() as f32))?;
            members.0 += (batch.members.len() * size_of::<i32>()) as u64;
        }
        Ok(())
    }

    /// One Newton-Schulz iteration: `to = (a + b A + c A^2) from`.
    fn iterate(&self, turn: &Turn<'_>, shape: Matrices, from: Out, to: Out) -> Result<()> {
        let Matrices { count, rows, cols } = shape;
        let side = shape.side();
        let stack = |start: Out, rows, cols| Matrix::new(start, self.dtype, rows, cols).stack(count);
        let x = stack(from, rows, cols);
        let next = stack(to, rows, cols);
        let gram = stack(fresh(&self.squares[0], shape.squares())?, side, side);
        let terms = stack(fresh(&self.squares[1], shape.squares())?, side, side);
        let [a, b, c] = MuonRule::COEFFICIENTS.map(|coefficient| coefficient as f32);

        let wide = if rows > cols { x.transposed() } else { x };
        turn.multiply(wide, wide.transposed(), gram, false)?;
        let arguments = (gram.start().into(), terms.start(), a, b, side, shape.squares());
        self.kernels.muon_terms.launch(turn, Grid::threads(shape.squares()), arguments)?;
        turn.multiply_scaled(c, gram, gram, terms, true)?;
        if rows > cols { turn.multiply(x, terms, next, false) } else { turn.multiply(terms, x, next, false) }
    }
}
