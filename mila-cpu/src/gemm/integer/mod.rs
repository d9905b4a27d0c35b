//! Products on 16-bit integer lanes, which do twice the multiplications of f32 in an instruction.
//!
//! Depth is cut into spans so short that a sum can't overflow. Within a span each row of the left-hand side,
//! and each column of the right, is rounded to integers with a scale of its own. The spans depend on the depth
//! alone and integer sums are exact, so here too any split gives the same bits.

mod codes;
mod deal;
mod round;
#[cfg(test)]
mod tests;
mod tile;

pub use codes::PackedCodes;
use mila_core::quantize::{Integers, Layout, Rounding};
use round::{Lines, Rounder};
use tile::{Left, Right};

use super::{Addend, BAND, DEPTH, Gemm, ROW_ROOM, STRIP, TILE_ROWS, Task, WIDEST};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::pool::Scratch;
use crate::simd::Simd;

/// The longest span of depth: as many bytes as a stretch of floats.
const SPAN: usize = 2 * DEPTH;
/// Beside quantized weights: the span, its words, and the most bits that activations can then have.
const CODES_SPAN: usize = 256;
const CODES_ROOM: usize = CODES_SPAN / 2;
const ACTIVATION_BITS: u32 = 14;
const _: () = assert!((CODES_SPAN as i64 * Layout::LARGEST as i64) << (ACTIVATION_BITS - 1) <= 1 << 31);
/// The words of the left-hand side that stay in the second cache while quantized weights stream past.
const RESIDENT: usize = 40 << 10;

pub fn scratch_bytes<T>() -> usize {
    Scratch::bytes::<i32>(&[DEPTH * WIDEST, BAND * ROW_ROOM])
        + Scratch::bytes::<T>(&[WIDEST, BAND, RESIDENT / CODES_ROOM])
}

/// Equal spans, each of whose sums fits in an i32.
fn span(depth: usize, integers: Integers) -> usize {
    let largest = (1 << (integers.bits() - 1)) - 1;
    let most = (i32::MAX as usize / (largest * largest)).min(SPAN);
    let unit = if most >= 32 { 32 } else { 2 };
    depth.div_ceil(depth.div_ceil(most / unit * unit)).next_multiple_of(unit)
}

fn activation_rounder<S: Simd>(s: S, gemm: &Gemm<'_, S::T>) -> Rounder<S> {
    let bits = gemm.math.map_or(ACTIVATION_BITS, |math| math.bits().min(ACTIVATION_BITS));
    Rounder::new(s, Integers::new(bits, Rounding::Nearest).expect("a valid width, or less"))
}

/// The pairs of a single row, and the scale of each span. With `again`, the scratch has them already.
pub(super) fn round_row<'s, S: Simd>(
    s: S,
    gemm: &Gemm<'_, S::T>,
    mut scratch: Scratch<'s>,
    again: bool,
) -> (&'s [i32], &'s [S::T]) {
    let depth = gemm.a.cols();
    let spans = gemm.a.cols().div_ceil(CODES_SPAN);
    let words = scratch.take::<i32>(spans * CODES_ROOM);
    let scales = scratch.take::<S::T>(spans);
    if !again {
        let rounder = activation_rounder(s, gemm);
        for (index, span) in pieces(0..depth, CODES_SPAN).enumerate() {
            let lines = Lines::new(gemm.a, 0..1, span);
            rounder.along(lines, &mut words[index * CODES_ROOM..], CODES_ROOM, &mut scales[index..]);
        }
    }
    (words, scales)
}

impl<S: Simd> Task<'_, S> {
    /// As with floats, but packing rounds.
    pub(super) fn run_rounded(
        &self,
        b: Matrix<'_, S::T>,
        integers: Integers,
        mut c: MatrixMut<'_, S::T>,
        mut scratch: Scratch<'_>,
    ) {
        let right = scratch.take::<i32>(DEPTH * WIDEST);
        let left = scratch.take::<i32>(BAND * ROW_ROOM);
        let column_scales = scratch.take::<S::T>(WIDEST);
        let row_scales = scratch.take::<S::T>(BAND);
        let s = self.s;
        let a = self.gemm.a;
        let rounder = Rounder::new(self.s, integers);
        for cols in pieces(self.cols.clone(), WIDEST) {
            for span in pieces(0..a.cols(), span(a.cols(), integers)) {
                let pairs = span.len().div_ceil(2);
                let lines = Lines::new(b.transposed(), cols.clone(), span.clone());
                rounder.panels(lines, right, column_scales, left);
                for rows in self.bands(BAND) {
                    let band = rounder.row_block(Lines::new(a, rows.clone(), span.clone()), left, row_scales);
                    self.in_column_blocks(&mut c, [&rows, &cols, &span], |strip, c, addend| {
                        let words = &right[strip.start * pairs..];
                        let panel = pairs * S::PANEL;
                        let ahead = (words.as_ptr().wrapping_add(panel), panel);
                        let b = Right { words, pairs, scales: &column_scales[strip], ahead };
                        tile::multiply(s, band, b, c, addend);
                    });
                }
            }
        }
    }

    /// The other way round: rows of `a` are rounded whole, and each panel of weights is read once, in order.
    pub(super) fn run_quantized(
        &self,
        b: &PackedCodes,
        matrix: usize,
        mut c: MatrixMut<'_, S::T>,
        mut scratch: Scratch<'_>,
    ) {
        let left = scratch.take::<i32>(RESIDENT);
        let right = scratch.take::<i32>(CODES_SPAN / 2 * S::PANEL);
        let s = self.s;
        let a = self.gemm.a;
        let row_scales = scratch.take::<S::T>(RESIDENT / CODES_ROOM);
        let rounder = activation_rounder(s, &self.gemm);
        let panels = b.panels(matrix);
        // Every span has room for a whole one, so that they are evenly spaced.
        let depth = a.cols();
        let room = CODES_ROOM;
        for rows in self.bands((RESIDENT / (depth.div_ceil(CODES_SPAN) * room)).min(2 * BAND)) {
            let height = rows.len();
            let spans = || pieces(0..depth, CODES_SPAN).enumerate();
            for (index, span) in spans() {
                let words = &mut left[index * height * room..];
                let scales = &mut row_scales[index * height..];
                rounder.along(Lines::new(a, rows.clone(), span), words, room, scales);
            }
            for strip in pieces(self.cols.clone(), STRIP) {
                for cols in pieces(strip.clone(), S::PANEL) {
                    let panel = cols.start / S::PANEL;
                    let scales = panels.scales::<S>(cols.start / S::PANEL);
                    for (index, span) in spans() {
                        let words = &left[index * height * room..];
                        let own = &row_scales[index * height..];
                        let band = Left { words, row: room, step: 1, tile: TILE_ROWS * room, scales: own };
                        let addend = if index == 0 {
                            self.gemm.addend.block(rows.clone(), cols.clone())
                        } else {
                            Addend::Output
                        };
                        let c = self.within(&mut c, rows.clone(), cols.clone());
                        let b = panels.expand(s, (panel, span), right, &scales);
                        tile::multiply(s, band, b, c, addend);
                    }
                }
                if let Some(finish) = self.finish {
                    let block = self.within(&mut c, rows.clone(), strip.clone());
                    finish(self.first + rows.start..self.first + rows.end, strip, block);
                }
            }
        }
    }
}
