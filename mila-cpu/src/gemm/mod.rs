//! Matrix products on all cores.
//!
//! A task owns a block of the output. For each stretch of depth it packs its columns of the right-hand side once,
//! and then the left-hand side a band at a time. The band stays in the second cache, and each panel of columns in
//! the first while the band's tiles pass it.
//! Tasks share nothing, and the stretches depend on the depth alone, so any split gives the same bits.

mod integer;
mod kernel;
mod operands;
mod pack;
mod packed;
mod row;
mod task;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::{Context, Result, ensure};

pub use integer::PackedCodes;
pub use kernel::{TILE_ROWS, multiply, read_stored};
use mila_core::quantize::Integers;
use mila_core::{Element, Weights};
pub use operands::{Addend, Panels};
pub use pack::{copy, fetch_ahead};
pub use packed::PackedMatrices;
use row::Row;
use task::Task;

use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut};
use crate::pool::Scratch;
use crate::simd::Simd;

/// The most vectors across a tile.
const MOST_VECTORS: usize = 4;
/// The longest stretch of depth that is summed in registers.
const DEPTH: usize = 256;
/// The most columns that are packed at once.
const WIDEST: usize = 1024;
/// The rows that are taken from the left-hand side at a time.
const BAND: usize = 24 * TILE_ROWS;
/// The columns of a band that are finished at a time.
const STRIP: usize = 128;
/// From one packed row to the next: not a power of two, or the rows would crowd into a few cache sets.
const ROW_ROOM: usize = DEPTH + 16;
/// The elements of the right-hand side that a thread has room for, and the rows of a task that finds them there.
const KEPT: usize = 2 * DEPTH * WIDEST;
const KEPT_BAND: usize = 8 * TILE_ROWS;
/// So few rows stay in the first cache as they are.
const FEW_ROWS: usize = 2 * TILE_ROWS;
/// Below this many rows, a task would spend too much of its time packing.
const ROWS_PER_PACK: usize = 192;
/// About the multiplications that make a task worth handing over.
const LEAST_WORK: usize = 64 << 10;

/// The scratch that each thread needs.
pub fn scratch_bytes<T>() -> usize {
    Scratch::bytes::<T>(&[KEPT, BAND * ROW_ROOM]).max(integer::scratch_bytes::<T>())
}

/// A right-hand side of `[depth, cols]`.
#[derive(Clone, Copy)]
pub enum Right<'a, T> {
    Dense(Matrix<'a, T>),
    /// The transpose of this one of the matrices.
    Packed(&'a PackedMatrices, usize),
    /// Likewise.
    Quantized(&'a PackedCodes, usize),
}

/// Weights of `[matrices, outputs, inputs]`, checked for use in products.
#[derive(Clone, Copy)]
pub struct Stack<'a, T> {
    first: Right<'a, T>,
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
                first: Right::Dense(Matrix::sized(dense, matrices * outputs, inputs)?),
                outputs,
            });
        }
        let (first, shape, usable) = if let Some(codes) = weights.packed::<PackedCodes>() {
            (Right::Quantized(codes, 0), codes.shape(), codes.panel_width() == S::PANEL)
        } else {
            let packed =
                weights.packed::<PackedMatrices>().context("the weights were packed by another back end")?;
            let readable = packed.dtype() == T::DTYPE || packed.dtype().bytes() == 2;
            (Right::Packed(packed, 0), packed.shape(), readable && packed.panel() == S::PANEL)
        };
        let fits = shape.rows() == matrices * outputs && shape[shape.len() - 2..] == [outputs, inputs];
        ensure!(fits, "expected weights of {matrices} x {outputs} x {inputs}, got {shape}");
        ensure!(usable, "the weights changed device or dtype since the build; build again");
        Ok(Self { first, outputs })
    }

    /// `[inputs, outputs]` of one matrix.
    pub fn transposed(self, matrix: usize) -> Right<'a, T> {
        match self.first {
            Right::Dense(all) => {
                Right::Dense(all.row_block(matrix * self.outputs..(matrix + 1) * self.outputs).transposed())
            }
            Right::Packed(packed, _) => Right::Packed(packed, matrix),
            Right::Quantized(codes, _) => Right::Quantized(codes, matrix),
        }
    }
}

/// `c = addend + a * b`, for a `c` that is given apart.
#[derive(Clone, Copy)]
pub struct Gemm<'a, T> {
    pub a: Matrix<'a, T>,
    pub b: Right<'a, T>,
    pub addend: Addend<'a, T>,
    /// What `a`, and `b` if it is dense, are rounded to.
    pub math: Option<Integers>,
}

impl<'a, T: Element> Gemm<'a, T> {
    pub fn dense(a: Matrix<'a, T>, b: Matrix<'a, T>, add: bool) -> Self {
        Self { a, b: Right::Dense(b), addend: Addend::output_if(add), math: None }
    }

    pub fn in_math(self, math: Option<Integers>) -> Self {
        Self { math, ..self }
    }
}

/// Gets each finished block of the output once, with its rows and columns, while it is still in the cache.
pub type Finish<'a, T> = dyn Fn(Range<usize>, Range<usize>, MatrixMut<'_, T>) + Sync + 'a;

/// Equal stretches, so that no short one is left over.
fn stretch(depth: usize) -> usize {
    depth.div_ceil(depth.div_ceil(DEPTH).max(1)).next_multiple_of(16).max(16)
}

/// How many blocks down and across to cut an output into, so that `threads` are busy.
fn grid<S: Simd>(rows: usize, cols: usize, depth: usize, threads: usize) -> (usize, usize) {
    let threads = threads.min(rows.max(TILE_ROWS) * cols * depth / LEAST_WORK).max(1);
    let panels = cols.div_ceil(S::PANEL).max(1);
    let down = (rows / ROWS_PER_PACK).clamp(1, threads);
    let mut across = cols.div_ceil(WIDEST).max(threads.div_ceil(down)).min(panels);
    // With few tasks, an odd one out would leave the other threads idle.
    if down * across < 8 * threads {
        across = (across..=panels.min(2 * across))
            .find(|across| (down * across).is_multiple_of(threads))
            .unwrap_or(across);
    }
    (down.max(threads.div_ceil(across).min(rows.div_ceil(TILE_ROWS))), across)
}

impl<S: Simd> Engine<S> {
    pub fn gemm(&self, gemm: Gemm<'_, S::T>, c: MatrixMut<'_, S::T>, finish: Option<&Finish<'_, S::T>>) {
        let rows = c.rows();
        self.products(1, &|group| group * rows, &|_| gemm, c, finish);
    }

    /// Many products in one job. Group `g` writes rows `start(g)..start(g + 1)` of `c`.
    pub fn products<'a>(
        &self,
        groups: usize,
        start: &(dyn Fn(usize) -> usize + Sync),
        gemm: &(dyn Fn(usize) -> Gemm<'a, S::T> + Sync),
        c: MatrixMut<'_, S::T>,
        finish: Option<&Finish<'_, S::T>>,
    ) {
        assert!((0..groups).all(|group| start(group) <= start(group + 1)));
        let busy = (0..groups).filter(|&group| start(group) < start(group + 1)).count().max(1);
        let depth = (0..groups).map(|group| gemm(group).a.cols()).max().unwrap_or(0);
        let threads = self.pool.threads();
        // Where groups differ in size, there must be spare tasks to steal.
        let even = (0..groups).all(|group| (start(group + 1) - start(group)) * groups == c.rows());
        let shared = threads > 1;
        let threads = (if even || threads == 1 { threads } else { 2 * threads }).div_ceil(busy);
        let (down, across) = grid::<S>(c.rows() / busy, c.cols(), depth, threads);
        let panels = c.cols().div_ceil(S::PANEL);
        // Where a thread can keep its columns packed, each band is a task, so that a slow thread holds nobody up.
        let strip = panels.div_ceil(across) * S::PANEL;
        let first = gemm(0);
        let keeps =
            even && first.math.is_none() && matches!(first.b, Right::Dense(_)) && strip * depth <= KEPT;
        let finely = keeps && (down > 1 || shared && groups > 1);
        let down = if finely { (c.rows() / groups).div_ceil(down * KEPT_BAND).min(8) * down } else { down };
        // Single rows cost nothing to cut finely.
        let packed = !matches!(first.b, Right::Dense(_));
        let steps = row::steps::<S>(c.cols());
        let single = packed && c.rows() == busy && across > 1;
        let across = if single { steps.min(32 * threads) } else { across };
        self.pool.run(groups * down * across, &|task, mut scratch| {
            let group = task / (down * across);
            let block = task % (down * across);
            let first = start(group);
            let height = start(group + 1) - start(group);
            if packed && height == 1 {
                let [from, to] = [block, block + 1].map(|block| block * steps / (down * across));
                let row = Row { s: self.simd, gemm: gemm(group), c: &c, row: first, steps: from..to };
                // SAFETY: groups have rows of their own, as checked, and tasks have steps of their own.
                return unsafe { row.run(finish, scratch) };
            }
            let band = block % down;
            let strip = block / down;
            let tiles = height.div_ceil(TILE_ROWS);
            let [top, bottom] = [band, band + 1].map(|band| (band * tiles / down * TILE_ROWS).min(height));
            let [left, right] =
                [strip, strip + 1].map(|strip| (strip * panels / across * S::PANEL).min(c.cols()));
            let rows = top..bottom;
            let cols = left..right;
            if !rows.is_empty() && !cols.is_empty() {
                // SAFETY: groups have rows of their own, as checked, and the grid's blocks do not overlap.
                let c = unsafe { c.claim(first + rows.start..first + rows.end, cols.clone()) };
                // Any key of its own also tells a single row that what it left here is gone.
                let packed = Some(scratch.still_holds(usize::MAX - group * across - strip)).filter(|_| keeps);
                Task { s: self.simd, gemm: gemm(group), first, rows, cols, finish, packed }.run(c, scratch);
            }
        });
    }
}
