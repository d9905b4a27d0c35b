//! One thread's block of a GEMM: the NC, KC and MC loops, which pack the operands and call the macrokernel.

use std::ops::Range;

use half::{bf16, f16};
use mila_core::{DType, Element};

use super::{
    Addend, BPanels, EPILOGUE_COLS, EpilogueFn, FEW_ROWS, Gemm, KC, MC, MR, NC, PACKED_A_STRIDE,
    PACKED_B_LEN, Rhs, kc_for, multiply, pack,
};
use crate::matrix::{MatrixMut, pieces};
use crate::pool::Scratch;
use crate::simd::Simd;

/// One block of one GEMM's output.
pub struct Task<'a, S: Simd> {
    pub s: S,
    pub gemm: Gemm<'a, S::T>,
    /// The row at which this GEMM starts in the output of a grouped GEMM. `rows` count from there.
    pub first_row: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub epilogue: Option<&'a EpilogueFn<'a, S::T>>,
    /// `Some` if the scratch has room for the task's columns of B at their whole depth, and `Some(true)` if the
    /// thread's last task left them there.
    pub cached_b: Option<bool>,
}

impl<S: Simd> Task<'_, S> {
    pub fn run(&self, mut c: MatrixMut<'_, S::T>, mut scratch: Scratch<'_>) {
        let depth = self.gemm.a.cols();
        let b = self.gemm.b;
        if depth == 0 {
            // An expert without tokens: its gradient stays as it is.
            return assert!(matches!(self.gemm.addend, Addend::Output) && self.epilogue.is_none());
        }
        match (b, self.gemm.math) {
            (Rhs::Quantized(b, matrix), _) => return self.run_quantized(b, matrix, c, scratch),
            (Rhs::Dense(b), Some(integers)) => return self.run_rounded(b, integers, c, scratch),
            _ => {}
        }
        let packed_b = scratch.take(PACKED_B_LEN);
        let packed_a = scratch.take(MC * PACKED_A_STRIDE);
        // With few rows the GEMM is memory-bound, and the weights come fastest if each panel is read from end to end.
        let memory_bound = matches!(b, Rhs::Packed(..)) && self.rows.len() <= FEW_ROWS;
        for cols in pieces(self.cols.clone(), if memory_bound { 2 * S::NR } else { NC }) {
            for k_block in pieces(0..depth, kc_for(depth)) {
                let c = &mut c;
                match b {
                    Rhs::Dense(b) => {
                        let padded_cols = cols.len().next_multiple_of(S::NR);
                        let offset = if self.cached_b.is_some() { k_block.start * padded_cols } else { 0 };
                        let place = &mut packed_b[offset..];
                        if self.cached_b != Some(true) {
                            pack::b_panels(self.s, b.block(k_block.clone(), cols.clone()), place);
                        }
                        let panels =
                            BPanels::packed::<S>(place, k_block.len(), cols.len(), k_block.len() * S::NR);
                        self.mc_loop(panels, &k_block, &cols, c, packed_a)
                    }
                    Rhs::Packed(b, matrix) => match b.dtype() {
                        DType::BF16 => {
                            let panels = b.panels::<S, bf16>(matrix, &k_block, &cols);
                            self.mc_loop(panels, &k_block, &cols, c, packed_a)
                        }
                        DType::F16 => {
                            let panels = b.panels::<S, f16>(matrix, &k_block, &cols);
                            self.mc_loop(panels, &k_block, &cols, c, packed_a)
                        }
                        _ => {
                            let panels = b.panels::<S, S::T>(matrix, &k_block, &cols);
                            self.mc_loop(panels, &k_block, &cols, c, packed_a)
                        }
                    },
                    Rhs::Quantized(..) => unreachable!("`run_quantized` has taken these"),
                }
            }
        }
    }

    /// The task's rows, in about equal blocks of at most `tallest`.
    pub fn row_blocks(&self, tallest: usize) -> impl Iterator<Item = Range<usize>> {
        let even = self.rows.len().div_ceil(self.rows.len().div_ceil(tallest));
        pieces(self.rows.clone(), even.next_multiple_of(MR).min(tallest))
    }

    /// Has `multiply` add one KC block to `rows` and `cols` of `c`, `EPILOGUE_COLS` columns at a time. Its range
    /// counts from `cols.start`. After the last KC block, the epilogue gets each part as soon as it is done.
    pub fn in_column_blocks(
        &self,
        c: &mut MatrixMut<'_, S::T>,
        rows: &Range<usize>,
        cols: &Range<usize>,
        k_block: &Range<usize>,
        mut multiply: impl FnMut(Range<usize>, MatrixMut<'_, S::T>, Addend<'_, S::T>),
    ) {
        for part in pieces(cols.clone(), EPILOGUE_COLS) {
            let addend = if k_block.start == 0 {
                self.gemm.addend.block(rows.clone(), part.clone())
            } else {
                Addend::Output
            };
            let mut block = self.within(c, rows.clone(), part.clone());
            multiply(part.start - cols.start..part.end - cols.start, block.reborrow(), addend);
            if let Some(epilogue) = self.epilogue
                && k_block.end == self.gemm.a.cols()
            {
                epilogue(self.first_row + rows.start..self.first_row + rows.end, part, block);
            }
        }
    }

    /// The part of `c`, this task's block, that has these rows and columns of the GEMM.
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

    /// The MC loop: adds one KC block, whose B is already packed, to these columns of `c`.
    fn mc_loop<W: Element>(
        &self,
        b: BPanels<'_, W>,
        k_block: &Range<usize>,
        cols: &Range<usize>,
        c: &mut MatrixMut<'_, S::T>,
        packed_a: &mut [S::T],
    ) {
        for rows in self.row_blocks(MC) {
            let a = self.gemm.a.block(rows.clone(), k_block.clone());
            // Short rows are as good as packed already.
            let in_place = a.is_row_major() && (rows.len() <= FEW_ROWS || a.raw().1 <= 2 * KC);
            let a = if in_place { a.into() } else { pack::a_panels(self.s, a, packed_a) };
            self.in_column_blocks(c, &rows, cols, k_block, |part, c, addend| {
                multiply(self.s, a, b.columns::<S>(part), c, addend)
            });
        }
    }
}
