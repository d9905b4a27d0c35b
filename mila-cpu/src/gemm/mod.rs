//! GEMM on all cores: `C = addend + A * B`, with A of `[rows, depth]` and B of `[depth, cols]`.
//!
//! The design is that of GotoBLAS and BLIS, whose M, N and K are `rows`, `cols` and `depth` here. The microkernel is
//! [`MR`] rows by [`Simd::NR`] columns.
//!
//! C is cut into a grid of blocks (`grid.rs`). Each block is a task, which runs this loop nest on one thread:
//!
//! ```text
//! for each KC of depth                                               task.rs
//!   for each block of the larger operand: pack it, to stay in L2     task.rs, pack.rs
//!     for each block of the other: pack it, unless it is kept        task.rs, pack.rs
//!       for each panel of B, which stays in L1                       macrokernel.rs
//!         for each MR rows: sum [MR, NR] of C in registers           microkernel.rs
//!       after the last KC block, run the epilogue on that part of C
//! ```
//!
//! Unlike in BLIS, each thread packs for itself. Blocks are multiplied in floats (`float.rs`), on 16-bit integer lanes
//! (`integer/`) or on 8-bit ones (`quantized/`). Weights that do not change are held as panels (`packed.rs`), and a
//! few rows against them take `few_rows.rs`. A low-rank adapter's matmuls take `thin.rs`.
//!
//! Tasks share nothing, and the KC blocks depend on the depth alone, so any grid gives the same bits.

mod few_rows;
mod float;
mod grid;
mod integer;
mod macrokernel;
mod microkernel;
mod operands;
mod output;
mod pack;
mod packed;
mod prefetch;
mod quantized;
mod task;
#[cfg(test)]
mod tests;
mod thin;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use few_rows::{FEW_ROWS, FewRows};
use float::InFloats;
use grid::Grid;
use integer::InPairs;
pub use macrokernel::multiply;
use mila_core::ops::Math;
use mila_core::quantize::{Integers, Rounding};
use mila_core::{Element, Weights};
pub use operands::{Addend, BPanels};
pub use pack::{copy, prefetch_row_ahead, row_stride};
pub use packed::PackedMatrices;
pub use prefetch::CACHE_LINE;
use prefetch::Region;
pub use quantized::PackedCodes;
pub use task::SCRATCH_BYTES;
use task::{Block, Blocking, Method, Side, Task};
pub use thin::is_thin;

use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

/// The rows of the microkernel.
pub const MR: usize = 6;
/// The largest [`Simd::NR_VECTORS`] of any instruction set, which sizes the arrays of accumulators.
const MAX_NR_VECTORS: usize = 4;

/// The right-hand side B, of `[depth, cols]`. Prepacked weights come with the index of a matrix in their stack.
#[derive(Clone, Copy)]
pub enum Rhs<'a, T> {
    Dense(Matrix<'a, T>),
    /// The transpose of float weights, as in a forward pass.
    Packed(&'a PackedMatrices, usize),
    /// The transpose of quantized weights.
    Quantized(&'a PackedCodes, usize),
    /// Float weights as `[outputs, inputs]`, as in a backward pass.
    PackedRows(&'a PackedMatrices, usize),
    /// Quantized weights as `[outputs, inputs]`.
    QuantizedRows(&'a PackedCodes, usize),
}

/// Weights of `[matrices, outputs, inputs]`, whose shape and packing have been checked for use as B.
#[derive(Clone, Copy)]
pub struct Stack<'a, T> {
    first: Rhs<'a, T>,
    outputs: usize,
}

impl<'a, T: Element> Stack<'a, T> {
    pub fn new<S: Simd<T = T>>(
        weights: &'a Weights,
        matrices: usize,
        outputs: usize,
        inputs: usize,
    ) -> Result<Self> {
        if let Weights::Dense(dense) = weights {
            return Ok(Self {
                first: Rhs::Dense(Matrix::sized(dense, matrices * outputs, inputs)?),
                outputs,
            });
        }
        let (first, shape, usable) = if let Some(codes) = weights.packed::<PackedCodes>() {
            (Rhs::Quantized(codes, 0), codes.shape(), codes.panel_width() == S::NR)
        } else {
            let packed =
                weights.packed::<PackedMatrices>().context("the weights were packed by another back end")?;
            let readable = packed.dtype() == T::DTYPE || packed.dtype().bytes() == 2;
            (Rhs::Packed(packed, 0), packed.shape(), readable && packed.panel() == S::NR)
        };
        let fits = shape.rows() == matrices * outputs && shape[shape.len() - 2..] == [outputs, inputs];
        ensure!(fits, "expected weights of {matrices} x {outputs} x {inputs}, got {shape}");
        ensure!(usable, "the weights changed device or dtype since the build; build again");
        Ok(Self { first, outputs })
    }

    /// `input * weights^T`, with the matrix of this `index`.
    pub fn forward(self, index: usize, input: Matrix<'a, T>, math: Math) -> Gemm<'a, T> {
        let (b, math) = match self.first {
            Rhs::Dense(all) => (Rhs::Dense(self.dense(all, index).transposed()), math.forward),
            Rhs::Packed(packed, _) | Rhs::PackedRows(packed, _) => (Rhs::Packed(packed, index), math.forward),
            Rhs::Quantized(codes, _) | Rhs::QuantizedRows(codes, _) => {
                // Activations of 8 bits are only shown to serve for inference, so training takes the widest.
                let in_training = Integers::new(16, Rounding::Nearest).ok().filter(|_| math.unpacks);
                (Rhs::Quantized(codes, index), math.forward.or(in_training))
            }
        };
        Gemm { a: input, b, addend: Addend::Zero, math }
    }

    /// `output_grad * weights`, with the matrix of this `index`.
    pub fn backward(self, index: usize, output_grad: Matrix<'a, T>, math: Math) -> Gemm<'a, T> {
        let b = match self.first {
            Rhs::Dense(all) => Rhs::Dense(self.dense(all, index)),
            Rhs::Packed(packed, _) | Rhs::PackedRows(packed, _) => Rhs::PackedRows(packed, index),
            Rhs::Quantized(codes, _) | Rhs::QuantizedRows(codes, _) => Rhs::QuantizedRows(codes, index),
        };
        Gemm { a: output_grad, b, addend: Addend::Zero, math: math.backward }
    }

    fn dense(self, all: Matrix<'a, T>, index: usize) -> Matrix<'a, T> {
        all.row_block(index * self.outputs..(index + 1) * self.outputs)
    }
}

/// The inputs of `c = addend + a * b`. The output `c` is passed separately.
#[derive(Clone, Copy)]
pub struct Gemm<'a, T> {
    pub a: Matrix<'a, T>,
    pub b: Rhs<'a, T>,
    pub addend: Addend<'a, T>,
    /// The integers that the operands are rounded to. `None` leaves them as they are.
    pub math: Option<Integers>,
}

impl<'a, T: Element> Gemm<'a, T> {
    /// `c = a * b`, or with `add`, `c += a * b`.
    pub fn dense(a: Matrix<'a, T>, b: Matrix<'a, T>, add: bool) -> Self {
        Self { a, b: Rhs::Dense(b), addend: Addend::output_if(add), math: None }
    }

    pub fn in_math(self, math: Option<Integers>) -> Self {
        Self { math, ..self }
    }

    /// The memory of a block of an operand.
    fn source(&self, Block { side, lines, depth }: &Block) -> Region {
        match self.b {
            _ if *side == Side::A => Region::of(self.a.block(lines.clone(), depth.clone())),
            Rhs::Dense(b) => Region::of(b.block(depth.clone(), lines.clone())),
            Rhs::Packed(b, matrix) => b.region(matrix, lines, depth),
            Rhs::PackedRows(b, matrix) => b.region(matrix, depth, lines),
            Rhs::Quantized(b, matrix) => b.panels(matrix).region(lines, depth),
            Rhs::QuantizedRows(b, matrix) => b.panels(matrix).region(depth, lines),
        }
    }

    /// Whether a few rows can be multiplied with the weights as they are held.
    fn streams_weights(&self) -> bool {
        self.a.is_row_major()
            && matches!((self.b, self.math), (Rhs::Packed(..), None) | (Rhs::Quantized(..), _))
    }

    /// Calls `task` with the method for this GEMM, whose output has `cols` columns.
    fn with_method<S: Simd<T = T>, R>(
        self,
        s: S,
        cols: usize,
        outer: Side,
        task: impl FnOnce(&dyn Method<T>) -> R,
    ) -> R {
        if let Rhs::Quantized(codes, matrix) = self.b {
            quantized::with_method(s, self, codes.panels(matrix), task)
        } else if self.math.is_some() {
            task(&InPairs::new(s, self))
        } else {
            task(&InFloats::new(s, self, cols, outer))
        }
    }
}

/// A fused epilogue. It gets each finished block of C once, with its rows and columns, while that is in the cache.
pub type EpilogueFn<'a, T> = dyn Fn(Range<usize>, Range<usize>, MatrixMut<'_, T>) + Sync + 'a;

/// The depth of each KC block: a multiple of `unit`, and at most `most`. The blocks are about equal, so that no short
/// one is left over.
fn even_blocks(depth: usize, most: usize, unit: usize) -> usize {
    depth.div_ceil(depth.div_ceil(most / unit * unit).max(1)).next_multiple_of(unit).max(unit)
}

impl<S: Simd> Engine<S> {
    /// Runs one GEMM on all threads.
    pub fn gemm(
        &self,
        gemm: Gemm<'_, S::T>,
        c: MatrixMut<'_, S::T>,
        epilogue: Option<&EpilogueFn<'_, S::T>>,
    ) {
        let rows = c.rows();
        self.grouped_gemm(1, &|group| group * rows, &|_| gemm, c, epilogue);
    }

    /// Runs many GEMMs, such as the experts', as one job. Group `g` writes rows `start(g)..start(g + 1)` of `c`.
    pub fn grouped_gemm<'a>(
        &self,
        groups: usize,
        start: &(dyn Fn(usize) -> usize + Sync),
        gemm: &(dyn Fn(usize) -> Gemm<'a, S::T> + Sync),
        c: MatrixMut<'_, S::T>,
        epilogue: Option<&EpilogueFn<'_, S::T>>,
    ) {
        assert!((0..groups).all(|group| start(group) <= start(group + 1)));
        let s = self.simd;
        let cols = c.cols();
        let busy = (0..groups).filter(|&group| start(group) < start(group + 1)).count().max(1);
        let rows = c.rows() / busy;
        let deepest = (0..groups).map(gemm).max_by_key(|gemm| gemm.a.cols());
        let Some(deepest) = deepest.filter(|_| c.rows() > 0) else { return };
        let depth = deepest.a.cols();
        // Where groups differ in size, there must be spare tasks to steal.
        let is_even = (0..groups).all(|group| (start(group + 1) - start(group)) * groups == c.rows());
        let is_threaded = self.pool.threads() > 1;
        let threads = (self.pool.threads() * if is_threaded && !is_even { 2 } else { 1 }).div_ceil(busy);

        let mut grid = Grid::for_threads(rows, cols, depth, S::NR, threads);
        let steps = few_rows::steps::<S>(cols);
        let are_all_few =
            deepest.streams_weights() && (0..groups).all(|group| start(group + 1) - start(group) <= FEW_ROWS);
        if !are_all_few && is_threaded && is_even && groups * grid.tasks() > 1 {
            let blocking = deepest
                .with_method(s, cols, grid.outer, |method| Blocking::new(method, grid.outer, depth, S::NR));
            grid = grid.refined(rows, cols, &blocking);
        }
        if are_all_few && groups == 1 {
            self.pool.announce(few_rows::streams::<S>(&deepest, cols));
        }
        // Few rows pack no weights, so they can always be cut finely.
        let tasks = if are_all_few && grid.tasks() > 1 { steps.min(8 * threads) } else { grid.tasks() };

        self.pool.run(groups * tasks, &|task, mut scratch| {
            let group = task / tasks;
            let index = task % tasks;
            let first_row = start(group);
            let height = start(group + 1) - first_row;
            let gemm = gemm(group);
            let depth = gemm.a.cols();
            if height == 0 || depth == 0 {
                // An expert without tokens: its gradient stays as it is.
                return assert!(height == 0 || matches!(gemm.addend, Addend::Output) && epilogue.is_none());
            }
            if gemm.streams_weights() && height <= FEW_ROWS {
                let steps = index * steps / tasks..(index + 1) * steps / tasks;
                let has_same_rows = scratch.still_holds(group * tasks);
                // SAFETY: groups have rows of their own, as checked, and tasks have steps of their own.
                let task = unsafe { FewRows::new(s, gemm, &c, first_row, steps) };
                return task.run(epilogue, scratch, has_same_rows);
            }
            let (own_rows, own_cols) = grid.block(index, height, cols);
            if own_rows.is_empty() || own_cols.is_empty() {
                return;
            }
            // SAFETY: groups have rows of their own, as checked, and the grid's blocks do not overlap.
            let c =
                unsafe { c.claim(first_row + own_rows.start..first_row + own_rows.end, own_cols.clone()) };
            gemm.with_method(s, cols, grid.outer, |method| {
                let task = Task {
                    method,
                    blocking: Blocking::new(method, grid.outer, depth, S::NR),
                    gemm,
                    epilogue,
                    first_row,
                    rows: own_rows,
                    cols: own_cols,
                    outer_end: if grid.outer == Side::A { height } else { cols },
                    has_same_inner: scratch.still_holds(group * tasks + grid.first_with_same_inner(index)),
                };
                task.run(c, scratch);
            });
        });
    }
}
