//! GEMM on all cores: `C = addend + A * B`, with A of `[rows, depth]` and B of `[depth, cols]`.
//!
//! The design is that of GotoBLAS and BLIS, whose M, N and K are `rows`, `cols` and `depth` here. The microkernel is
//! [`MR`] rows by [`Simd::NR`] columns.
//!
//! C is cut into a grid of blocks. Each block is a task, which runs this loop nest on one thread:
//!
//! ```text
//! for each NC columns                                                task.rs
//!   for each KC of depth: pack B into panels of [KC, NR]             task.rs, pack.rs
//!     for each MC rows: pack A, which then stays in L2               task.rs, pack.rs
//!       for each EPILOGUE_COLS columns                               task.rs
//!         for each panel of B, which stays in L1                     macrokernel.rs
//!           for each MR rows: sum [MR, NR] of C in registers         microkernel.rs
//!         after the last KC block, run the epilogue on that part of C
//! ```
//!
//! Unlike in BLIS, each thread packs its own B. Weights for inference are packed once, ahead of time (`packed.rs`),
//! and a single row against them takes the GEMV in `gemv.rs`. `integer/` has the same design on 16-bit integers.
//!
//! Tasks share nothing, and the KC blocks depend on the depth alone, so any grid gives the same bits.

mod gemv;
mod integer;
mod macrokernel;
mod microkernel;
mod operands;
mod pack;
mod packed;
mod task;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use gemv::Gemv;
pub use integer::PackedCodes;
pub use macrokernel::multiply;
pub use microkernel::read_stored;
use mila_core::quantize::Integers;
use mila_core::{Element, Weights};
pub use operands::{Addend, BPanels};
pub use pack::{copy, prefetch_row_ahead};
pub use packed::PackedMatrices;
use task::Task;

use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut};
use crate::pool::Scratch;
use crate::simd::Simd;

/// The rows of the microkernel.
pub const MR: usize = 6;
/// The largest [`Simd::NR_VECTORS`] of any instruction set, which sizes the arrays of accumulators.
const MAX_NR_VECTORS: usize = 4;
/// The most depth that the microkernel sums in registers before it adds to C.
const KC: usize = 256;
/// The most columns of B that are packed at once.
const NC: usize = 1024;
/// The most rows of A that are packed at once.
const MC: usize = 24 * MR;
/// The columns of an MC block that are computed before the epilogue gets them.
const EPILOGUE_COLS: usize = 128;
/// The row stride of a packed row-major A. It is not a power of two, or the rows would crowd into a few cache sets.
const PACKED_A_STRIDE: usize = KC + 16;
/// The elements of packed B that a thread has room for. If a task's columns fit there at their whole depth, the
/// thread's next task on the same columns reuses them.
const PACKED_B_LEN: usize = 2 * KC * NC;
/// The rows to aim for in a task that reuses packed B.
const SHORT_TASK_ROWS: usize = 8 * MR;
/// Up to this many rows of A stay in L1 without being packed.
const FEW_ROWS: usize = 2 * MR;
/// Below this many rows, a task would spend too much of its time packing.
const MIN_TASK_ROWS: usize = 192;
/// About the multiplications that make a task worth handing over.
const MIN_TASK_WORK: usize = 64 << 10;

/// The scratch that each thread needs.
pub fn scratch_bytes<T>() -> usize {
    Scratch::bytes::<T>(&[PACKED_B_LEN, MC * PACKED_A_STRIDE]).max(integer::scratch_bytes::<T>())
}

/// The right-hand side B, of `[depth, cols]`.
#[derive(Clone, Copy)]
pub enum Rhs<'a, T> {
    Dense(Matrix<'a, T>),
    /// The transpose of the matrix with this index, in a stack of prepacked float weights.
    Packed(&'a PackedMatrices, usize),
    /// The transpose of the matrix with this index, in a stack of quantized weights.
    Quantized(&'a PackedCodes, usize),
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

    /// One matrix of the stack as a B of `[inputs, outputs]`.
    pub fn transposed(self, matrix: usize) -> Rhs<'a, T> {
        match self.first {
            Rhs::Dense(all) => {
                Rhs::Dense(all.row_block(matrix * self.outputs..(matrix + 1) * self.outputs).transposed())
            }
            Rhs::Packed(packed, _) => Rhs::Packed(packed, matrix),
            Rhs::Quantized(codes, _) => Rhs::Quantized(codes, matrix),
        }
    }
}

/// The inputs of `c = addend + a * b`. The output `c` is passed separately.
#[derive(Clone, Copy)]
pub struct Gemm<'a, T> {
    pub a: Matrix<'a, T>,
    pub b: Rhs<'a, T>,
    pub addend: Addend<'a, T>,
    /// The integers that `a`, and `b` if it is dense, are rounded to. `None` leaves them as they are.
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
}

/// A fused epilogue. It gets each finished block of C once, with its rows and columns, while that is in the cache.
pub type EpilogueFn<'a, T> = dyn Fn(Range<usize>, Range<usize>, MatrixMut<'_, T>) + Sync + 'a;

/// The depth of each KC block. The blocks are about equal, so that no short one is left over.
fn kc_for(depth: usize) -> usize {
    depth.div_ceil(depth.div_ceil(KC).max(1)).next_multiple_of(16).max(16)
}

/// How many blocks down and across to cut an output into, so that `threads` are busy.
fn grid<S: Simd>(rows: usize, cols: usize, depth: usize, threads: usize) -> (usize, usize) {
    let threads = threads.min(rows.max(MR) * cols * depth / MIN_TASK_WORK).max(1);
    let panels = cols.div_ceil(S::NR).max(1);
    let down = (rows / MIN_TASK_ROWS).clamp(1, threads);
    let mut across = cols.div_ceil(NC).max(threads.div_ceil(down)).min(panels);
    // With few tasks, an odd one out would leave the other threads idle.
    if down * across < 8 * threads {
        across = (across..=panels.min(2 * across))
            .find(|across| (down * across).is_multiple_of(threads))
            .unwrap_or(across);
    }
    (down.max(threads.div_ceil(across).min(rows.div_ceil(MR))), across)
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
        let busy = (0..groups).filter(|&group| start(group) < start(group + 1)).count().max(1);
        let depth = (0..groups).map(|group| gemm(group).a.cols()).max().unwrap_or(0);
        let threads = self.pool.threads();
        // Where groups differ in size, there must be spare tasks to steal.
        let even = (0..groups).all(|group| (start(group + 1) - start(group)) * groups == c.rows());
        let threaded = threads > 1;
        let threads = (if even || threads == 1 { threads } else { 2 * threads }).div_ceil(busy);
        let (down, across) = grid::<S>(c.rows() / busy, c.cols(), depth, threads);
        let panels = c.cols().div_ceil(S::NR);
        // Where a thread can reuse its packed B, short tasks cost no more packing, and a slow thread holds nobody up.
        let task_cols = panels.div_ceil(across) * S::NR;
        let first = gemm(0);
        let reuses_b = even
            && first.math.is_none()
            && matches!(first.b, Rhs::Dense(_))
            && task_cols * depth <= PACKED_B_LEN;
        let short_tasks = reuses_b && (down > 1 || threaded && groups > 1);
        let down = if short_tasks {
            (c.rows() / groups).div_ceil(down * SHORT_TASK_ROWS).min(8) * down
        } else {
            down
        };
        // A GEMV does not pack B, so it too can be cut finely.
        let prepacked = !matches!(first.b, Rhs::Dense(_));
        let steps = gemv::steps::<S>(c.cols());
        let all_gemv = prepacked && c.rows() == busy && across > 1;
        let across = if all_gemv { steps.min(32 * threads) } else { across };
        self.pool.run(groups * down * across, &|task, mut scratch| {
            let group = task / (down * across);
            let block = task % (down * across);
            let first = start(group);
            let height = start(group + 1) - start(group);
            if prepacked && height == 1 {
                let from = block * steps / (down * across);
                let to = (block + 1) * steps / (down * across);
                let gemv = Gemv { s: self.simd, gemm: gemm(group), c: &c, row: first, steps: from..to };
                // SAFETY: groups have rows of their own, as checked, and tasks have steps of their own.
                return unsafe { gemv.run(epilogue, scratch) };
            }
            let grid_row = block % down;
            let grid_col = block / down;
            let row_panels = height.div_ceil(MR);
            let row_edge = |index: usize| (index * row_panels / down * MR).min(height);
            let col_edge = |index: usize| (index * panels / across * S::NR).min(c.cols());
            let rows = row_edge(grid_row)..row_edge(grid_row + 1);
            let cols = col_edge(grid_col)..col_edge(grid_col + 1);
            if !rows.is_empty() && !cols.is_empty() {
                // SAFETY: groups have rows of their own, as checked, and the grid's blocks do not overlap.
                let c = unsafe { c.claim(first + rows.start..first + rows.end, cols.clone()) };
                // The key is set even without `reuses_b`: it tells a later GEMV that the scratch was overwritten.
                let still_packed = scratch.still_holds(usize::MAX - group * across - grid_col);
                let cached_b = reuses_b.then_some(still_packed);
                Task { s: self.simd, gemm: gemm(group), first_row: first, rows, cols, epilogue, cached_b }
                    .run(c, scratch);
            }
        });
    }
}
