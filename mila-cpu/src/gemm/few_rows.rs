//! A few rows of A against prepacked weights, as in decoding. This is memory-bound, so the weights go from memory to
//! the multiplier in registers, and are not packed again.
//!
//! A core reads fastest along a few long sequential streams. So the panels are cut into [`Simd::STREAMS`] streams,
//! and a *step* takes one panel from each. Tasks take consecutive steps, so a thread that goes on to the next task
//! stays on the same streams. Every sum has the same order as for many rows, and so the same bits.

use std::ops::Range;

use half::{bf16, f16};
use mila_core::{DType, Element};

use super::float::kc_for;
use super::output::Output;
use super::prefetch::CACHE_LINE;
use super::task::{Block, Side};
use super::{EpilogueFn, Gemm, MAX_NR_VECTORS, PackedMatrices, Rhs, quantized};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::pool::Scratch;
use crate::read_ahead::Streams;
use crate::simd::{Simd, Vector, math, prefetch};

/// The most rows that take this path.
pub const FEW_ROWS: usize = 12;
/// The most rows of a tile, whose sums are in registers together.
const TILE_ROWS: usize = 4;
/// The largest [`Simd::STREAMS`] of any instruction set.
pub const MAX_STREAMS: usize = 3;

/// The steps of a GEMM with `cols` outputs.
pub fn steps<S: Simd>(cols: usize) -> usize {
    cols.div_ceil(S::NR).div_ceil(S::STREAMS)
}

/// The memory that the steps of a GEMM read.
pub fn streams<S: Simd>(gemm: &Gemm<'_, S::T>, cols: usize) -> Streams {
    let panels = gemm.source(&Block { side: Side::B, lines: 0..cols, depth: 0..gemm.a.cols() });
    let (address, panel_bytes) = panels.start_and_stride();
    Streams { address, count: S::STREAMS, stream_bytes: steps::<S>(cols) * panel_bytes }
}

/// The streams that a tile of `rows` reads side by side. With more rows, the registers hold the sums of only one.
pub const fn streams_at_once<S: Simd>(rows: usize) -> usize {
    if rows <= 2 { S::STREAMS } else { 1 }
}

/// Prefetches `len` values some way past `from`, for a tile of `ROWS` rows.
#[inline(always)]
pub fn prefetch_stream<S: Simd, W, const ROWS: usize>(from: *const W, len: usize) {
    let ahead = S::PREFETCH_BYTES * S::STREAMS / streams_at_once::<S>(ROWS);
    for line in (0..len * size_of::<W>()).step_by(CACHE_LINE) {
        prefetch(from.wrapping_byte_add(ahead + line));
    }
}

/// Some rows against a panel of each stream that is read side by side.
pub struct Tile<'a, S: Simd> {
    pub first_row: usize,
    pub panels: &'a [usize],
    /// The first column of each panel's output.
    cols: &'a [usize],
    output: &'a Output<'a, S>,
}

impl<S: Simd> Tile<'_, S> {
    /// Adds one KC block's sums to a stream's part of C.
    #[inline(always)]
    pub fn add<const ROWS: usize>(
        &self,
        k_block: &Range<usize>,
        stream: usize,
        sums: [[S::V; MAX_NR_VECTORS]; ROWS],
    ) {
        let output = if k_block.start == 0 { *self.output } else { self.output.accumulating() };
        output.write(self.first_row, self.cols[stream], sums);
    }
}

/// A kernel for tiles of any number of rows that is a constant.
pub trait TileKernel<S: Simd> {
    /// Whether it is hot enough to be compiled for tiles of more than one row.
    const HAS_TALL_TILES: bool = true;

    fn run<const ROWS: usize>(&self, s: S, tile: Tile<'_, S>);
}

/// One task's steps.
pub struct FewRows<'a, S: Simd> {
    pub s: S,
    pub gemm: Gemm<'a, S::T>,
    /// The whole output of the grouped GEMM, of which this GEMM writes the rows from `first_row`.
    c: &'a MatrixMut<'a, S::T>,
    first_row: usize,
    steps: Range<usize>,
}

impl<'a, S: Simd> FewRows<'a, S> {
    /// # Safety
    /// Nothing else may use the columns of these steps, in the GEMM's rows, while the result lives.
    pub unsafe fn new(
        s: S,
        gemm: Gemm<'a, S::T>,
        c: &'a MatrixMut<'a, S::T>,
        first_row: usize,
        steps: Range<usize>,
    ) -> Self {
        Self { s, gemm, c, first_row, steps }
    }

    /// `has_same_rows` says whether the thread's last task had the same A.
    pub fn run(&self, epilogue: Option<&EpilogueFn<'_, S::T>>, scratch: Scratch<'_>, has_same_rows: bool) {
        let a = self.gemm.a;
        match self.gemm.b {
            Rhs::Packed(b, matrix) => match b.dtype() {
                DType::BF16 => self.run_with(&FloatKernel::<_, bf16>::new(a, b, matrix)),
                DType::F16 => self.run_with(&FloatKernel::<_, f16>::new(a, b, matrix)),
                _ => self.run_with(&FloatKernel::<_, S::T>::new(a, b, matrix)),
            },
            Rhs::Quantized(b, matrix) => {
                quantized::run_few_rows(self, b.panels(matrix), scratch, has_same_rows)
            }
            _ => unreachable!("other operands are packed by a task"),
        }
        let Some(epilogue) = epilogue else { return };
        let cols = self.c.cols();
        let rows = self.first_row..self.first_row + a.rows();
        for first in (0..S::STREAMS).map(|stream| stream * steps::<S>(cols)) {
            let own =
                cols.min((first + self.steps.start) * S::NR)..cols.min((first + self.steps.end) * S::NR);
            if !own.is_empty() {
                // SAFETY: these are columns of the task's steps.
                epilogue(rows.clone(), own.clone(), unsafe { self.c.claim(rows.clone(), own) });
            }
        }
    }

    pub fn run_with<K: TileKernel<S>>(&self, kernel: &K) {
        if const { K::HAS_TALL_TILES && S::IS_TUNED } {
            self.each_tile(TILE_ROWS, &|rows, tile| match rows {
                1 => self.run_tile::<1>(kernel, tile),
                2 => self.run_tile::<2>(kernel, tile),
                3 => self.run_tile::<3>(kernel, tile),
                _ => self.run_tile::<TILE_ROWS>(kernel, tile),
            });
        } else {
            self.each_tile(1, &|_, tile| self.run_tile::<1>(kernel, tile));
        }
    }

    #[inline(always)]
    fn run_tile<const ROWS: usize>(&self, kernel: &impl TileKernel<S>, tile: Tile<'_, S>) {
        tile.cols.iter().for_each(|&col| tile.output.prefetch::<ROWS>(tile.first_row, col));
        kernel.run::<ROWS>(self.s, tile);
    }

    /// Calls `kernel` with the height of each tile of each step, which is at most `tallest`, and the tile.
    #[inline(never)]
    fn each_tile(&self, tallest: usize, kernel: &dyn Fn(usize, Tile<'_, S>)) {
        let rows = self.gemm.a.rows();
        let width = self.c.cols();
        let height = rows.div_ceil(rows.div_ceil(tallest));
        let apart = steps::<S>(width);
        // SAFETY: other tasks have these rows too, but each writes only the columns of its own steps.
        let c = unsafe { self.c.claim(self.first_row..self.first_row + rows, 0..width) };
        let output = &Output::new(self.s, c, self.gemm.addend);
        for step in self.steps.clone() {
            let cols: [usize; MAX_STREAMS] = std::array::from_fn(|stream| (step + stream * apart) * S::NR);
            // A stream that has run out reads the first stream's panel again, and its result falls outside C.
            let panels = cols.map(|col| if col < width { col / S::NR } else { step });
            for own in pieces(0..rows, height) {
                let at_once = streams_at_once::<S>(own.len());
                for streams in pieces(0..S::STREAMS, at_once).filter(|streams| cols[streams.start] < width) {
                    let tile = Tile {
                        first_row: own.start,
                        panels: &panels[streams.clone()],
                        cols: &cols[streams],
                        output,
                    };
                    kernel(own.len(), tile);
                }
            }
        }
    }
}

/// The kernel for float weights, which are stored as `W`.
struct FloatKernel<'a, T, W> {
    a: Matrix<'a, T>,
    /// The panels, from the matrix's first.
    weights: &'a [W],
}

impl<'a, T: Element, W: Element> FloatKernel<'a, T, W> {
    fn new(a: Matrix<'a, T>, b: &'a PackedMatrices, matrix: usize) -> Self {
        Self { a, weights: b.tail(matrix, 0, 0) }
    }
}

impl<S: Simd, W: Element> TileKernel<S> for FloatKernel<'_, S::T, W> {
    #[inline(never)]
    #[allow(clippy::needless_range_loop)]
    fn run<const ROWS: usize>(&self, s: S, tile: Tile<'_, S>) {
        let depth = self.a.cols();
        let streams = streams_at_once::<S>(ROWS);
        let rows: [_; ROWS] = std::array::from_fn(|row| self.a.row(tile.first_row + row).as_ptr());
        let mut panels = [self.weights.as_ptr(); MAX_STREAMS];
        for stream in 0..streams {
            panels[stream] = self.weights[tile.panels[stream] * depth * S::NR..][..depth * S::NR].as_ptr();
        }
        s.run(
            #[inline(always)]
            move || {
                let streams = const { streams_at_once::<S>(ROWS) };
                for k_block in pieces(0..depth, kc_for(depth)) {
                    let mut sums = [[[s.zero(); MAX_NR_VECTORS]; ROWS]; MAX_STREAMS];
                    for k in k_block.clone() {
                        for stream in 0..streams {
                            let weights = panels[stream].wrapping_add(k * S::NR);
                            prefetch_stream::<S, W, ROWS>(weights, S::NR);
                            for v in 0..S::NR_VECTORS {
                                // SAFETY: the panels and the rows were cut from slices of this depth.
                                let weights = unsafe { math::read_stored(s, weights.add(v * S::LANES)) };
                                for row in 0..ROWS {
                                    // SAFETY: as above.
                                    let factor = s.splat(unsafe { *rows[row].add(k) });
                                    sums[stream][row][v] = factor.mul_add(weights, sums[stream][row][v]);
                                }
                            }
                        }
                    }
                    for stream in 0..streams {
                        tile.add(&k_block, stream, sums[stream]);
                    }
                }
            },
        );
    }
}
