//! GEMV: one row of A against prepacked weights, as in decoding one token. It is memory-bound.
//!
//! A core reads fastest along a few long sequential streams. So the panels are cut into [`Simd::STREAMS`] streams,
//! and a *step* takes one panel from each. Tasks take consecutive steps, so a thread that goes on to the next task
//! stays on the same streams. Every sum has the same order as in the microkernel, and so the same bits.

use std::ops::Range;

use half::{bf16, f16};
use mila_core::{DType, Element};

use super::microkernel::read_stored;
use super::{Addend, EpilogueFn, Gemm, MAX_NR_VECTORS, PackedMatrices, Rhs, integer, kc_for};
use crate::matrix::{MatrixMut, piece, pieces};
use crate::pool::Scratch;
use crate::simd::{Simd, Vector};

/// The largest [`Simd::STREAMS`] of any instruction set.
pub const MAX_STREAMS: usize = 3;

/// Prefetches `len` values, starting [`Simd::PREFETCH_BYTES`] past `from`.
#[inline(always)]
pub fn prefetch_stream<S: Simd, W>(s: S, from: *const W, len: usize) {
    for line in (0..len * size_of::<W>()).step_by(64) {
        s.prefetch(from.wrapping_byte_add(S::PREFETCH_BYTES + line));
    }
}

/// A step's outputs so far: NR of them for each stream.
pub type Totals<V> = [[V; MAX_NR_VECTORS]; MAX_STREAMS];

/// The steps of a GEMV with `cols` outputs.
pub fn steps<S: Simd>(cols: usize) -> usize {
    cols.div_ceil(S::NR).div_ceil(S::STREAMS)
}

/// One task's steps of a GEMV.
pub struct Gemv<'a, S: Simd> {
    pub s: S,
    pub gemm: Gemm<'a, S::T>,
    /// The whole output of the grouped GEMM, of which this GEMV writes `row`.
    pub c: &'a MatrixMut<'a, S::T>,
    pub row: usize,
    pub steps: Range<usize>,
}

impl<S: Simd> Gemv<'_, S> {
    /// # Safety
    /// Nothing else may use the columns of these steps meanwhile.
    pub unsafe fn run(&self, epilogue: Option<&EpilogueFn<'_, S::T>>, mut scratch: Scratch<'_>) {
        let s = self.s;
        let cols = self.c.cols();
        // SAFETY: the caller's promise.
        unsafe {
            match self.gemm.b {
                Rhs::Packed(b, matrix) => match b.dtype() {
                    DType::BF16 => self.run_floats::<bf16>(b, matrix),
                    DType::F16 => self.run_floats::<f16>(b, matrix),
                    _ => self.run_floats::<S::T>(b, matrix),
                },
                Rhs::Quantized(b, matrix) => {
                    let already_rounded = scratch.still_holds(self.row);
                    let rounded = integer::round_row(s, &self.gemm, scratch, already_rounded);
                    b.panels(matrix).gemv(rounded, self);
                }
                Rhs::Dense(_) => unreachable!("dense weights are packed by a task"),
            }
        }
        let Some(epilogue) = epilogue else { return };
        for first in (0..S::STREAMS).map(|stream| stream * steps::<S>(cols)) {
            let left = cols.min((first + self.steps.start) * S::NR);
            let right = cols.min((first + self.steps.end) * S::NR);
            if left < right {
                // SAFETY: the caller's promise.
                epilogue(self.row..self.row + 1, left..right, unsafe { self.outputs(left..right) });
            }
        }
    }

    /// # Safety
    /// As `run`, and `cols` must be among those columns.
    #[inline(always)]
    unsafe fn outputs(&self, cols: Range<usize>) -> MatrixMut<'_, S::T> {
        // SAFETY: the caller's promise.
        unsafe { self.c.claim(self.row..self.row + 1, cols) }
    }

    /// For each step: starts its totals from the addend, has `add` add the dot products of the row with the panels
    /// whose indices it is given, and stores the totals.
    ///
    /// # Safety
    /// As `run`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub unsafe fn each_step(&self, add: impl Fn([usize; MAX_STREAMS], &mut Totals<S::V>)) {
        let s = self.s;
        let cols = self.c.cols();
        let apart = steps::<S>(self.c.cols());
        for step in self.steps.clone() {
            // A stream that has run out reads the first stream's panel again, and its result is dropped.
            let mut panels = [step; MAX_STREAMS];
            let mut totals = [[s.zero(); MAX_NR_VECTORS]; MAX_STREAMS];
            let live = || (step..cols.div_ceil(S::NR)).step_by(apart).take(S::STREAMS).enumerate();
            for (stream, panel) in live() {
                panels[stream] = panel;
                let own = piece(panel, S::NR, cols);
                let addend = match &self.gemm.addend {
                    Addend::Zero => continue,
                    // SAFETY: the caller's promise.
                    Addend::Output => unsafe { self.outputs(own) }.into_row(0),
                    Addend::Matrix(matrix) => &matrix.row(0)[own],
                };
                for at in s.steps(addend.len()) {
                    totals[stream][at / S::LANES] = s.load(addend, at);
                }
            }
            add(panels, &mut totals);
            for (stream, panel) in live() {
                // SAFETY: the caller's promise.
                let to = unsafe { self.outputs(piece(panel, S::NR, cols)) }.into_row(0);
                for at in s.steps(to.len()) {
                    s.store(to, at, totals[stream][at / S::LANES]);
                }
            }
        }
    }

    /// The GEMV kernel for float weights.
    ///
    /// # Safety
    /// As `run`.
    #[inline(never)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn run_floats<W: Element>(&self, b: &PackedMatrices, matrix: usize) {
        let s = self.s;
        let left = self.gemm.a.row(0);
        let weights = b.tail::<W>(matrix, 0, 0);
        let len = left.len() * S::NR;
        let kc = kc_for(left.len());
        s.run(
            // SAFETY: the caller's promise; and each panel is a slice with a row for each value of `left`.
            #[inline(always)]
            || unsafe {
                self.each_step(
                    #[inline(always)]
                    |panels, totals| {
                        let panels = panels.map(|panel| weights[panel * len..][..len].as_ptr());
                        for k_block in pieces(0..left.len(), kc) {
                            let mut sums = [[s.zero(); MAX_NR_VECTORS]; MAX_STREAMS];
                            for at in k_block {
                                let factor = s.splat(*left.get_unchecked(at));
                                for stream in 0..S::STREAMS {
                                    prefetch_stream(s, panels[stream].add(at * S::NR), S::NR);
                                    for v in 0..S::NR_VECTORS {
                                        let right =
                                            read_stored(s, panels[stream].add(at * S::NR + v * S::LANES));
                                        sums[stream][v] = factor.mul_add(right, sums[stream][v]);
                                    }
                                }
                            }
                            for stream in 0..S::STREAMS {
                                for v in 0..S::NR_VECTORS {
                                    totals[stream][v] = sums[stream][v] + totals[stream][v];
                                }
                            }
                        }
                    },
                )
            },
        );
    }
}
