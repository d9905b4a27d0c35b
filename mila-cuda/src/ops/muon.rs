//! Muon's update of one tensor: Newton-Schulz iterations as f32 GEMMs, with small kernels between them.

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Matrices, MuonRule};
use mila_core::{DType, Slot};

use super::optimizer::{CHUNK, ParameterEntry};
use crate::blas::Matrix;
use crate::compile::Variant;
use crate::context::Turn;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, kernels};

kernels! {
    struct Kernels in "optimizer.cu" {
        muon_direction(Out, Out, Out, Out, In, f32, f32, usize);
        muon_normalize(Out, In, f32, usize);
        muon_terms(In, Out, Out, f32, f32, f32, usize, usize);
        muon_update(Out, In, In, f32, f32, usize);
    }
}

pub struct Muon {
    kernels: Kernels,
    momentum: f32,
    iterations: usize,
    /// `[count * rows, cols]`: `X` before and after an iteration. The gradient can't serve as one, since the
    /// GEMMs also run when it is not finite and must be left as it is.
    sides: [Slot; 2],
    /// `[count * side, side]`: the Gram matrix `A = X X^T`, then `b + c A`, and `a + b A + c A^2`.
    squares: [Slot; 3],
    /// `[count, chunks]`: sums of squares.
    partials: Slot,
}

fn chunks(shape: Matrices) -> usize {
    (shape.rows * shape.cols).div_ceil(CHUNK)
}

/// One of the matrices in a stack.
fn nth(stack: Out, rows: usize, cols: usize, index: usize) -> Matrix {
    Matrix::new(stack, DType::F32, rows, cols).row_block(index * rows..(index + 1) * rows)
}

impl Muon {
    pub fn new(gpu: &Gpu, rule: &MuonRule, workspace: &mut Workspace) -> Result<Self> {
        let most = rule.most(|shape| shape.count);
        ensure!(most <= 65_535, "Muon on CUDA takes stacks of up to 65,535 matrices, not {most}");
        let mut room = |measure: fn(Matrices) -> usize| workspace.scratch(DType::F32, [rule.most(measure)]);
        Ok(Self {
            kernels: Kernels::load(gpu, Variant::Plain)?,
            momentum: rule.momentum as f32,
            iterations: rule.iterations,
            sides: [(); 2].map(|()| room(Matrices::elements)),
            squares: [(); 3].map(|()| room(Matrices::squares)),
            partials: room(|shape| shape.count * chunks(shape)),
        })
    }

    /// Updates one parameter. `norm` is the global gradient norm, and `clip` is its limit.
    pub fn update(
        &self,
        turn: &Turn<'_>,
        parameter: &ParameterEntry,
        shape: Matrices,
        norm: In,
        clip: f32,
    ) -> Result<()> {
        let kernels = &self.kernels;
        let len = shape.elements();
        let size = shape.rows * shape.cols;
        let mut from = fresh(&self.sides[0], len)?;
        let mut to = fresh(&self.sides[1], len)?;
        let partials = fresh(&self.partials, shape.count * chunks(shape))?;
        let grid = Grid::new([chunks(shape), shape.count, 1], 256);
        let arguments =
            (parameter.grad, parameter.moments[0], from, partials, norm, clip, self.momentum, size);
        kernels.muon_direction.launch(turn, grid, arguments)?;
        kernels.muon_normalize.launch(
            turn,
            grid,
            (from, partials.into(), MuonRule::LEAST_NORM as f32, size),
        )?;
        for _ in 0..self.iterations {
            self.iterate(turn, shape, from, to)?;
            std::mem::swap(&mut from, &mut to);
        }
        let decay = parameter.lr * parameter.weight_decay;
        let rate = parameter.lr * shape.rate_factor() as f32;
        kernels.muon_update.launch(
            turn,
            Grid::threads(len),
            (parameter.value, from.into(), norm, decay, rate, len),
        )
    }

    /// One Newton-Schulz iteration: `to = (a + b A + c A^2) from`.
    fn iterate(&self, turn: &Turn<'_>, shape: Matrices, from: Out, to: Out) -> Result<()> {
        let Matrices { count, rows, cols } = shape;
        let side = shape.side();
        let squares = shape.squares();
        let gram = fresh(&self.squares[0], squares)?;
        let inner = fresh(&self.squares[1], squares)?;
        let whole = fresh(&self.squares[2], squares)?;
        for index in 0..count {
            let x = nth(from, rows, cols, index);
            let wide = if rows > cols { x.transposed() } else { x };
            turn.multiply(wide, wide.transposed(), nth(gram, side, side, index), false)?;
        }
        let [a, b, c] = MuonRule::COEFFICIENTS.map(|coefficient| coefficient as f32);
        let arguments = (gram.into(), inner, whole, a, b, c, side, squares);
        self.kernels.muon_terms.launch(turn, Grid::threads(squares), arguments)?;
        for index in 0..count {
            let [gram, inner, whole] = [gram, inner, whole].map(|stack| nth(stack, side, side, index));
            let x = nth(from, rows, cols, index);
            let next = nth(to, rows, cols, index);
            turn.multiply(gram, inner, whole, true)?;
            if rows > cols {
                turn.multiply(x, whole, next, false)?;
            } else {
                turn.multiply(whole, x, next, false)?;
            }
        }
        Ok(())
    }
}
