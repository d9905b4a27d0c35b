//! One thread's block of a product: packing its operands, and passing them to the tiles.

use std::ops::Range;

use half::{bf16, f16};
use mila_core::{DType, Element};

use super::{
    Addend, BAND, DEPTH, FEW_ROWS, Finish, Gemm, KEPT, Panels, ROW_ROOM, Right, STRIP, TILE_ROWS, WIDEST,
    multiply, pack, stretch,
};
use crate::matrix::{MatrixMut, pieces};
use crate::pool::Scratch;
use crate::simd::Simd;

/// One block of one product.
pub struct Task<'a, S: Simd> {
    pub s: S,
    pub gemm: Gemm<'a, S::T>,
    /// The product's first row in the whole output.
    pub first: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub finish: Option<&'a Finish<'a, S::T>>,
    /// If all the depth of its columns fits in the scratch: whether they are there already.
    pub packed: Option<bool>,
}

impl<S: Simd> Task<'_, S> {
    pub fn run(&self, mut c: MatrixMut<'_, S::T>, mut scratch: Scratch<'_>) {
        let depth = self.gemm.a.cols();
        let b = self.gemm.b;
        if depth == 0 {
            // An expert without tokens: its gradient stays as it is.
            return assert!(matches!(self.gemm.addend, Addend::Output) && self.finish.is_none());
        }
        match (b, self.gemm.math) {
            (Right::Quantized(b, matrix), _) => return self.run_quantized(b, matrix, c, scratch),
            (Right::Dense(b), Some(integers)) => return self.run_rounded(b, integers, c, scratch),
            _ => {}
        }
        let right = scratch.take(KEPT);
        let left = scratch.take(BAND * ROW_ROOM);
        // A few rows only wait for the weights, which come fastest if each panel is read from end to end.
        let streams = matches!(b, Right::Packed(..)) && self.rows.len() <= FEW_ROWS;
        for cols in pieces(self.cols.clone(), if streams { 2 * S::PANEL } else { WIDEST }) {
            for span in pieces(0..depth, stretch(depth)) {
                let at = (span.clone(), cols.clone());
                let c = &mut c;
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
    pub fn bands(&self, tallest: usize) -> impl Iterator<Item = Range<usize>> {
        let even = self.rows.len().div_ceil(self.rows.len().div_ceil(tallest));
        pieces(self.rows.clone(), even.next_multiple_of(TILE_ROWS).min(tallest))
    }

    /// Has `multiply` add a span of depth to a band of `c`, a strip at a time, and finishes each after the last span.
    pub fn in_column_blocks(
        &self,
        c: &mut MatrixMut<'_, S::T>,
        [rows, cols, span]: [&Range<usize>; 3],
        mut multiply: impl FnMut(Range<usize>, MatrixMut<'_, S::T>, Addend<'_, S::T>),
    ) {
        for strip in pieces(cols.clone(), STRIP) {
            let addend = if span.start == 0 {
                self.gemm.addend.block(rows.clone(), strip.clone())
            } else {
                Addend::Output
            };
            let mut block = self.within(c, rows.clone(), strip.clone());
            multiply(strip.start - cols.start..strip.end - cols.start, block.reborrow(), addend);
            if let Some(finish) = self.finish.filter(|_| span.end == self.gemm.a.cols()) {
                finish(self.first + rows.start..self.first + rows.end, strip, block);
            }
        }
    }

    /// Some of the product's rows and columns, in `c`, which is this task's block.
    #[inline(always)]
    pub fn within<'c>(
        &self,
        c: &'c mut MatrixMut<'_, S::T>,
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> MatrixMut<'c, S::T> {
        let top = self.rows.start;
        let left = self.cols.start;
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
            let band = self.gemm.a.block(rows.clone(), span.clone());
            // Short rows are as good as packed already.
            let in_place = band.is_row_major() && (rows.len() <= FEW_ROWS || band.raw().1 <= 2 * DEPTH);
            let band = if in_place { band.into() } else { pack::tiles(self.s, band, left) };
            self.in_column_blocks(c, [&rows, &cols, &span], |strip, c, addend| {
                multiply(self.s, band, b.columns::<S>(strip), c, addend)
            });
        }
    }
}
