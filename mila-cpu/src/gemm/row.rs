//! One row against packed weights, which is all waiting for memory.
//!
//! A core reads fastest along a few long streams. So the panels are cut into
//! [`Simd::STREAMS`] runs, and a *step* takes one panel from each. Tasks take consecutive steps, and a thread that goes on
//! to the next task stays on the same streams. Every sum has the order, and so the bits, that a tile gives it.

use std::ops::Range;

use half::{bf16, f16};
use mila_core::{DType, Element};

use super::kernel::read_stored;
use super::{Addend, Finish, Gemm, MOST_VECTORS, PackedMatrices, Right, integer, stretch};
use crate::matrix::{MatrixMut, piece, pieces};
use crate::pool::Scratch;
use crate::simd::{Simd, Vector};

pub const MOST_STREAMS: usize = 3;

/// Asks for the `len` values that lie some way past `from`.
#[inline(always)]
pub fn fetch<S: Simd, W>(s: S, from: *const W, len: usize) {
    for line in (0..len * size_of::<W>()).step_by(64) {
        s.prefetch(from.wrapping_byte_add(S::AHEAD + line));
    }
}

/// A step's outputs so far.
pub type Totals<V> = [[V; MOST_VECTORS]; MOST_STREAMS];

pub fn steps<S: Simd>(cols: usize) -> usize {
    cols.div_ceil(S::PANEL).div_ceil(S::STREAMS)
}

/// Some steps of one product.
pub struct Row<'a, S: Simd> {
    pub s: S,
    pub gemm: Gemm<'a, S::T>,
    /// The whole output, and the product's row in it.
    pub c: &'a MatrixMut<'a, S::T>,
    pub row: usize,
    pub steps: Range<usize>,
}

impl<S: Simd> Row<'_, S> {
    /// # Safety
    /// Nothing else may use the columns of these steps meanwhile.
    pub unsafe fn run(&self, finish: Option<&Finish<'_, S::T>>, mut scratch: Scratch<'_>) {
        let s = self.s;
        let cols = self.c.cols();
        // SAFETY: the caller's promise.
        unsafe {
            match self.gemm.b {
                Right::Packed(b, matrix) => match b.dtype() {
                    DType::BF16 => self.floats::<bf16>(b, matrix),
                    DType::F16 => self.floats::<f16>(b, matrix),
                    _ => self.floats::<S::T>(b, matrix),
                },
                Right::Quantized(b, matrix) => {
                    let again = scratch.still_holds(self.row);
                    let rounded = integer::round_row(s, &self.gemm, scratch, again);
                    b.panels(matrix).multiply_row(rounded, self);
                }
                Right::Dense(_) => unreachable!("dense weights are packed by a task"),
            }
        }
        let Some(finish) = finish else { return };
        for first in (0..S::STREAMS).map(|stream| stream * steps::<S>(cols)) {
            let [left, right] =
                [self.steps.start, self.steps.end].map(|step| cols.min((first + step) * S::PANEL));
            if left < right {
                // SAFETY: the caller's promise.
                finish(self.row..self.row + 1, left..right, unsafe { self.outputs(left..right) });
            }
        }
    }

    /// # Safety
    /// As `run`, and they must be among those columns.
    #[inline(always)]
    unsafe fn outputs(&self, cols: Range<usize>) -> MatrixMut<'_, S::T> {
        // SAFETY: the caller's promise.
        unsafe { self.c.claim(self.row..self.row + 1, cols) }
    }

    /// Has `add` add each step's products to its totals, given its panels.
    ///
    /// # Safety
    /// As `run`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub unsafe fn each_step(&self, add: impl Fn([usize; MOST_STREAMS], &mut Totals<S::V>)) {
        let s = self.s;
        let cols = self.c.cols();
        let apart = steps::<S>(self.c.cols());
        for step in self.steps.clone() {
            // A stream that has run out reads the first one's panel again, for nothing.
            let mut panels = [step; MOST_STREAMS];
            let mut totals = [[s.zero(); MOST_VECTORS]; MOST_STREAMS];
            let live = || (step..cols.div_ceil(S::PANEL)).step_by(apart).take(S::STREAMS).enumerate();
            for (stream, panel) in live() {
                panels[stream] = panel;
                let own = piece(panel, S::PANEL, cols);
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
                let to = unsafe { self.outputs(piece(panel, S::PANEL, cols)) }.into_row(0);
                for at in s.steps(to.len()) {
                    s.store(to, at, totals[stream][at / S::LANES]);
                }
            }
        }
    }

    /// # Safety
    /// As `run`.
    #[inline(never)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn floats<W: Element>(&self, b: &PackedMatrices, matrix: usize) {
        let s = self.s;
        let left = self.gemm.a.row(0);
        let weights = b.tail::<W>(matrix, 0, 0);
        let len = left.len() * S::PANEL;
        let stretch = stretch(left.len());
        s.run(
            // SAFETY: the caller's promise; and each panel is a slice with a row for each value of `left`.
            #[inline(always)]
            || unsafe {
                self.each_step(
                    #[inline(always)]
                    |panels, totals| {
                        let panels = panels.map(|panel| weights[panel * len..][..len].as_ptr());
                        for span in pieces(0..left.len(), stretch) {
                            let mut sums = [[s.zero(); MOST_VECTORS]; MOST_STREAMS];
                            for at in span {
                                let factor = s.splat(*left.get_unchecked(at));
                                for stream in 0..S::STREAMS {
                                    fetch(s, panels[stream].add(at * S::PANEL), S::PANEL);
                                    for v in 0..S::TILE_VECTORS {
                                        let right =
                                            read_stored(s, panels[stream].add(at * S::PANEL + v * S::LANES));
                                        sums[stream][v] = factor.mul_add(right, sums[stream][v]);
                                    }
                                }
                            }
                            for stream in 0..S::STREAMS {
                                for v in 0..S::TILE_VECTORS {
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
