//! Matrix products on all cores.
//!
//! A task owns a block of the output. For each stretch of depth it packs its part of the right-hand side,
//! which then stays in the second cache while the left-hand side streams past, unpacked, six rows at a time.
//! Tasks share nothing, and the stretches depend on the depth alone, so any split gives the same bits.

mod kernel;
mod pack;
mod packed;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
pub use kernel::{Addend, Panels, TILE_ROWS, multiply};
use mila_core::{DType, Element, Weights};
pub use pack::copy;
pub use packed::PackedMatrices;

use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut, piece, pieces};
use crate::pool::Scratch;
use crate::simd::Simd;

/// The longest stretch of depth that is summed in registers.
const DEPTH: usize = 384;
/// The elements of a packed block of the right-hand side.
const BLOCK: usize = 64 << 10;
/// The rows that are taken from the left-hand side, and finished, at a time.
const BAND: usize = 8 * TILE_ROWS;
/// Below this many rows, a task would spend too much of its time packing.
const ROWS_PER_PACK: usize = 192;
/// About the multiplications that make a task worth handing over.
const LEAST_WORK: usize = 64 << 10;

/// The scratch that each thread needs.
pub fn scratch_bytes<T>() -> usize {
    Scratch::bytes::<T>(&[BLOCK, BAND * DEPTH])
}

/// A right-hand side of `[depth, cols]`.
#[derive(Clone, Copy)]
pub enum Right<'a, T> {
    Dense(Matrix<'a, T>),
    /// The transpose of this one of the matrices.
    Packed(&'a PackedMatrices, usize),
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
        let packed =
            weights.packed::<PackedMatrices>().context("the weights were packed by another back end")?;
        let (shape, dtype) = (packed.shape(), packed.dtype());
        let fits = shape.rows() == matrices * outputs && shape[shape.len() - 2..] == [outputs, inputs];
        ensure!(fits, "expected weights of {matrices} x {outputs} x {inputs}, got {shape}");
        ensure!(
            packed.panel() == S::PANEL && (dtype == T::DTYPE || dtype.bytes() == 2),
            "the weights changed device or dtype since the build; build again"
        );
        Ok(Self { first: Right::Packed(packed, 0), outputs })
    }

    /// `[inputs, outputs]` of one matrix.
    pub fn transposed(self, matrix: usize) -> Right<'a, T> {
        match self.first {
            Right::Dense(all) => {
                Right::Dense(all.band(matrix * self.outputs..(matrix + 1) * self.outputs).transposed())
            }
            Right::Packed(packed, _) => Right::Packed(packed, matrix),
        }
    }
}

/// `c = addend + a * b`, for a `c` that is given apart.
#[derive(Clone, Copy)]
pub struct Product<'a, T> {
    pub a: Matrix<'a, T>,
    pub b: Right<'a, T>,
    pub addend: Addend<'a, T>,
}

impl<'a, T: Element> Product<'a, T> {
    pub fn dense(a: Matrix<'a, T>, b: Matrix<'a, T>, add: bool) -> Self {
        Self { a, b: Right::Dense(b), addend: Addend::output_if(add) }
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
    let mut across =
        panels.div_ceil(BLOCK / stretch(depth) / S::PANEL).max(threads.div_ceil(down)).min(panels);
    // With few tasks, an odd one out would leave the other threads idle.
    if down * across < 8 * threads {
        across = (across..=panels.min(2 * across))
            .find(|across| (down * across).is_multiple_of(threads))
            .unwrap_or(across);
    }
    (down.max(threads.div_ceil(across).min(rows.div_ceil(TILE_ROWS))), across)
}

impl<S: Simd> Engine<S> {
    pub fn product(
        &self,
        product: Product<'_, S::T>,
        c: MatrixMut<'_, S::T>,
        finish: Option<&Finish<'_, S::T>>,
    ) {
        let rows = c.rows();
        self.products(1, &|group| group * rows, &|_| product, c, finish);
    }

    /// Many products in one job. Group `g` writes rows `start(g)..start(g + 1)` of `c`.
    pub fn products<'a>(
        &self,
        groups: usize,
        start: &(dyn Fn(usize) -> usize + Sync),
        product: &(dyn Fn(usize) -> Product<'a, S::T> + Sync),
        c: MatrixMut<'_, S::T>,
        finish: Option<&Finish<'_, S::T>>,
    ) {
        assert!((0..groups).all(|group| start(group) <= start(group + 1)));
        let busy = (0..groups).filter(|&group| start(group) < start(group + 1)).count().max(1);
        let depth = (0..groups).map(|group| product(group).a.cols()).max().unwrap_or(0);
        let threads = self.pool.threads();
        // Groups differ in size, so there must be spare tasks to steal.
        let threads = if busy > 1 && threads > 1 { (2 * threads).div_ceil(busy) } else { threads };
        let (down, across) = grid::<S>(c.rows() / busy, c.cols(), depth, threads);
        let panels = c.cols().div_ceil(S::PANEL);
        self.pool.run(groups * down * across, &|task, scratch| {
            let (group, block) = (task / (down * across), task % (down * across));
            let (first, height) = (start(group), start(group + 1) - start(group));
            let rows = piece(block / across, height.div_ceil(down).next_multiple_of(TILE_ROWS), height);
            let edge = |strip: usize| (strip * panels / across * S::PANEL).min(c.cols());
            let cols = edge(block % across)..edge(block % across + 1);
            if !rows.is_empty() && !cols.is_empty() {
                // SAFETY: groups have rows of their own, as checked, and the grid's blocks do not overlap.
                let c = unsafe { c.claim(first + rows.start..first + rows.end, cols.clone()) };
                Task { s: self.simd, product: product(group), first, rows, cols, finish }.run(c, scratch);
            }
        });
    }
}

/// One block of one product.
struct Task<'a, S: Simd> {
    s: S,
    product: Product<'a, S::T>,
    /// The product's first row in the whole output.
    first: usize,
    rows: Range<usize>,
    cols: Range<usize>,
    finish: Option<&'a Finish<'a, S::T>>,
}

impl<S: Simd> Task<'_, S> {
    fn run(&self, mut c: MatrixMut<'_, S::T>, mut scratch: Scratch<'_>) {
        let (right, left) = (scratch.take(BLOCK), scratch.take(BAND * DEPTH));
        let depth = self.product.a.cols();
        if depth == 0 {
            // An expert without tokens: its gradient stays as it is.
            return assert!(matches!(self.product.addend, Addend::Output) && self.finish.is_none());
        }
        let widest = BLOCK / stretch(depth) / S::PANEL * S::PANEL;
        for cols in pieces(self.cols.clone(), widest) {
            let mut c = c.block(0..self.rows.len(), cols.start - self.cols.start..cols.end - self.cols.start);
            for span in pieces(0..depth, stretch(depth)) {
                let (at, c) = ((span.clone(), cols.clone()), c.reborrow());
                match self.product.b {
                    Right::Dense(b) => {
                        self.pass(pack::panels(self.s, b.block(span, cols.clone()), right), at, c, left)
                    }
                    Right::Packed(b, matrix) => match b.dtype() {
                        DType::BF16 => {
                            self.pass(b.panels::<S, bf16>(matrix, span, cols.clone()), at, c, left)
                        }
                        DType::F16 => self.pass(b.panels::<S, f16>(matrix, span, cols.clone()), at, c, left),
                        _ => self.pass(b.panels::<S, S::T>(matrix, span, cols.clone()), at, c, left),
                    },
                }
            }
        }
    }

    /// Adds one stretch of depth to `c`, which holds these columns of the task's rows.
    fn pass<W: Element>(
        &self,
        b: Panels<'_, W>,
        (span, cols): (Range<usize>, Range<usize>),
        mut c: MatrixMut<'_, S::T>,
        left: &mut [S::T],
    ) {
        let Product { a, addend, .. } = self.product;
        for rows in pieces(self.rows.clone(), BAND) {
            let mut band = a.block(rows.clone(), span.clone());
            if !band.is_row_major() {
                // Steps of a whole row would crowd into a few cache sets.
                copy(self.s, band.transposed(), MatrixMut::new(left, span.len(), rows.len()));
                band = Matrix::new(left, span.len(), rows.len()).transposed();
            }
            let addend =
                if span.start == 0 { addend.block(rows.clone(), cols.clone()) } else { Addend::Output };
            let mut c = c.band(rows.start - self.rows.start..rows.end - self.rows.start);
            multiply(self.s, band, b, c.reborrow(), addend);
            if let Some(finish) = self.finish.filter(|_| span.end == a.cols()) {
                finish(self.first + rows.start..self.first + rows.end, cols.clone(), c);
            }
        }
    }
}
