//! Matrix products on all cores.
//!
//! A task owns a block of the output. For each stretch of depth it packs its columns of the right-hand side once,
//! and then the left-hand side a band at a time. The band stays in the second cache, and each panel of columns in
//! the first while the band's tiles pass it.
//! Tasks share nothing, and the stretches depend on the depth alone, so any split gives the same bits.

mod integer;
mod kernel;
mod pack;
mod packed;
mod row;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
pub use integer::PackedCodes;
pub use kernel::{Addend, Panels, TILE_ROWS, multiply};
use mila_core::quantize::Integers;
use mila_core::{DType, Element, Weights};
pub use pack::{copy, fetch_ahead};
pub use packed::PackedMatrices;
use row::Row;

use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut, pieces};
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
                Right::Dense(all.band(matrix * self.outputs..(matrix + 1) * self.outputs).transposed())
            }
            Right::Packed(packed, _) => Right::Packed(packed, matrix),
            Right::Quantized(codes, _) => Right::Quantized(codes, matrix),
        }
    }
}

/// `c = addend + a * b`, for a `c` that is given apart.
#[derive(Clone, Copy)]
pub struct Product<'a, T> {
    pub a: Matrix<'a, T>,
    pub b: Right<'a, T>,
    pub addend: Addend<'a, T>,
    /// What `a`, and `b` if it is dense, are rounded to.
    pub math: Option<Integers>,
}

impl<'a, T: Element> Product<'a, T> {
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
        // Where groups differ in size, there must be spare tasks to steal.
        let even = (0..groups).all(|group| (start(group + 1) - start(group)) * groups == c.rows());
        let (shared, threads) =
            (threads > 1, (if even || threads == 1 { threads } else { 2 * threads }).div_ceil(busy));
        let (down, across) = grid::<S>(c.rows() / busy, c.cols(), depth, threads);
        let panels = c.cols().div_ceil(S::PANEL);
        // Where a thread can keep its columns packed, each band is a task, so that a slow thread holds nobody up.
        let (strip, first) = (panels.div_ceil(across) * S::PANEL, product(0));
        let keeps =
            even && first.math.is_none() && matches!(first.b, Right::Dense(_)) && strip * depth <= KEPT;
        let finely = keeps && (down > 1 || shared && groups > 1);
        let down = if finely { (c.rows() / groups).div_ceil(down * KEPT_BAND).min(8) * down } else { down };
        // Single rows cost nothing to cut finely.
        let (packed, steps) = (!matches!(first.b, Right::Dense(_)), row::steps::<S>(c.cols()));
        let single = packed && c.rows() == busy && across > 1;
        let across = if single { steps.min(32 * threads) } else { across };
        self.pool.run(groups * down * across, &|task, mut scratch| {
            let (group, block) = (task / (down * across), task % (down * across));
            let (first, height) = (start(group), start(group + 1) - start(group));
            if packed && height == 1 {
                let [from, to] = [block, block + 1].map(|block| block * steps / (down * across));
                let row = Row { s: self.simd, product: product(group), c: &c, row: first, steps: from..to };
                // SAFETY: groups have rows of their own, as checked, and tasks have steps of their own.
                return unsafe { row.run(finish, scratch) };
            }
            let (band, strip) = (block % down, block / down);
            let tiles = height.div_ceil(TILE_ROWS);
            let [top, bottom] = [band, band + 1].map(|band| (band * tiles / down * TILE_ROWS).min(height));
            let [left, right] =
                [strip, strip + 1].map(|strip| (strip * panels / across * S::PANEL).min(c.cols()));
            let (rows, cols) = (top..bottom, left..right);
            if !rows.is_empty() && !cols.is_empty() {
                // SAFETY: groups have rows of their own, as checked, and the grid's blocks do not overlap.
                let c = unsafe { c.claim(first + rows.start..first + rows.end, cols.clone()) };
                // Any key of its own also tells a single row that what it left here is gone.
                let packed = Some(scratch.still_holds(usize::MAX - group * across - strip)).filter(|_| keeps);
                Task { s: self.simd, product: product(group), first, rows, cols, finish, packed }
                    .run(c, scratch);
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
    /// If all the depth of its columns fits in the scratch: whether they are there already.
    packed: Option<bool>,
}

impl<S: Simd> Task<'_, S> {
    fn run(&self, mut c: MatrixMut<'_, S::T>, mut scratch: Scratch<'_>) {
        let (depth, b) = (self.product.a.cols(), self.product.b);
        if depth == 0 {
            // An expert without tokens: its gradient stays as it is.
            return assert!(matches!(self.product.addend, Addend::Output) && self.finish.is_none());
        }
        match (b, self.product.math) {
            (Right::Quantized(b, matrix), _) => return self.run_quantized(b, matrix, c, scratch),
            (Right::Dense(b), Some(integers)) => return self.run_rounded(b, integers, c, scratch),
            _ => {}
        }
        let (right, left) = (scratch.take(KEPT), scratch.take(BAND * ROW_ROOM));
        // A few rows only wait for the weights, which come fastest if each panel is read from end to end.
        let streams = matches!(b, Right::Packed(..)) && self.rows.len() <= FEW_ROWS;
        for cols in pieces(self.cols.clone(), if streams { 2 * S::PANEL } else { WIDEST }) {
            for span in pieces(0..depth, stretch(depth)) {
                let (at, c) = ((span.clone(), cols.clone()), &mut c);
                match b {
                    Right::Dense(b) => {
                        let room = cols.len().next_multiple_of(S::PANEL);
                        let place = &mut right[self.packed.map_or(0, |_| span.start * room)..];
                        if self.packed != Some(true) {
                            pack::panels(self.s, b.block(span.clone(), cols.clone()), place);
                        }
                        self.pass(
                            Panels::packed::<S>(place, span.len(), cols.len(), span.len() * S::PANEL),
                            at,
                            c,
                            left,
                        )
                    }
                    Right::Packed(b, matrix) => match b.dtype() {
                        DType::BF16 => {
                            self.pass(b.panels::<S, bf16>(matrix, span, cols.clone()), at, c, left)
                        }
                        DType::F16 => self.pass(b.panels::<S, f16>(matrix, span, cols.clone()), at, c, left),
                        _ => self.pass(b.panels::<S, S::T>(matrix, span, cols.clone()), at, c, left),
                    },
                    Right::Quantized(..) => unreachable!("it has returned above"),
                }
            }
        }
    }

    /// The task's rows, in equal bands.
    fn bands(&self, tallest: usize) -> impl Iterator<Item = Range<usize>> {
        let even = self.rows.len().div_ceil(self.rows.len().div_ceil(tallest));
        pieces(self.rows.clone(), even.next_multiple_of(TILE_ROWS).min(tallest))
    }

    /// Has `multiply` add a span of depth to a band of `c`, a strip at a time, and finishes each after the last span.
    fn in_strips(
        &self,
        c: &mut MatrixMut<'_, S::T>,
        [rows, cols, span]: [&Range<usize>; 3],
        mut multiply: impl FnMut(Range<usize>, MatrixMut<'_, S::T>, Addend<'_, S::T>),
    ) {
        for strip in pieces(cols.clone(), STRIP) {
            let addend = if span.start == 0 {
                self.product.addend.block(rows.clone(), strip.clone())
            } else {
                Addend::Output
            };
            let mut block = self.within(c, rows.clone(), strip.clone());
            multiply(strip.start - cols.start..strip.end - cols.start, block.reborrow(), addend);
            if let Some(finish) = self.finish.filter(|_| span.end == self.product.a.cols()) {
                finish(self.first + rows.start..self.first + rows.end, strip, block);
            }
        }
    }

    /// Some of the product's rows and columns, in `c`, which is this task's block.
    #[inline(always)]
    fn within<'c>(
        &self,
        c: &'c mut MatrixMut<'_, S::T>,
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> MatrixMut<'c, S::T> {
        let (top, left) = (self.rows.start, self.cols.start);
        c.block(rows.start - top..rows.end - top, cols.start - left..cols.end - left)
    }

    /// Adds one stretch of depth to these columns of `c`.
    fn pass<W: Element>(
        &self,
        b: Panels<'_, W>,
        (span, cols): (Range<usize>, Range<usize>),
        c: &mut MatrixMut<'_, S::T>,
        left: &mut [S::T],
    ) {
        for rows in self.bands(BAND) {
            let band = self.product.a.block(rows.clone(), span.clone());
            // Short rows are as good as packed already.
            let in_place = band.is_row_major() && (rows.len() <= FEW_ROWS || band.raw().1 <= 2 * DEPTH);
            let band = if in_place { band.into() } else { pack::tiles(self.s, band, left) };
            self.in_strips(c, [&rows, &cols, &span], |strip, c, addend| {
                multiply(self.s, band, b.columns::<S>(strip), c, addend)
            });
        }
    }
}
