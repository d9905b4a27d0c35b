//! Multiplying a GEMM's blocks in floats.

use bytemuck::{cast_slice, cast_slice_mut};

use super::macrokernel::multiply_prefetching;
use super::operands::{APanels, BPanels};
use super::prefetch::Upcoming;
use super::task::{Block, Method, Product, Side};
use super::{Gemm, MR, even_blocks, pack};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

/// The most depth that the microkernel sums in registers before it adds to C.
const KC: usize = 256;

/// The depth of each KC block.
pub fn kc_for(depth: usize) -> usize {
    even_blocks(depth, KC, 16)
}

pub struct InFloats<'a, S: Simd> {
    s: S,
    gemm: Gemm<'a, S::T>,
    kc: usize,
    is_a_in_place: bool,
}

impl<'a, S: Simd> InFloats<'a, S> {
    pub fn new(s: S, gemm: Gemm<'a, S::T>, cols: usize, outer: Side) -> Self {
        // Rows that lie close together are as good as packed, and packing what is read only once would gain nothing.
        let are_rows_close = gemm.a.raw().1 < 1024;
        let is_a_in_place = gemm.a.is_row_major() && (are_rows_close && outer == Side::A || cols <= S::NR);
        Self { s, gemm, kc: kc_for(gemm.a.cols()), is_a_in_place }
    }
}

impl<S: Simd> Method<S::T> for InFloats<'_, S> {
    fn kc(&self) -> usize {
        self.kc
    }

    fn line_bytes(&self, side: Side) -> usize {
        let is_row = side == Side::A && self.gemm.a.is_row_major();
        size_of::<S::T>() * if is_row { pack::row_stride(self.kc) } else { self.kc }
    }

    /// A row-major A stays row-major, and a transposed one becomes panels of `[depth, MR]`. So neither is transposed.
    fn pack(&self, block: &Block, to: &mut [u8], spare: &mut [u8]) {
        let to = cast_slice_mut(to);
        if block.side == Side::B {
            return pack::b_panels(self.s, self.gemm.b, &block.lines, &block.depth, to, spare);
        }
        let a = self.gemm.a.block(block.lines.clone(), block.depth.clone());
        if !a.is_row_major() {
            pack::a_panels(self.s, a, to);
        } else if !self.is_a_in_place {
            let (to, _) = MatrixMut::new(to, a.rows(), pack::row_stride(self.kc)).split_columns(a.cols());
            pack::copy(self.s, a, to);
        }
    }

    fn multiply(&self, product: Product<'_, S::T>, upcoming: &mut Upcoming) {
        let Product { rows, depth, a, b, c, addend } = product;
        let b = BPanels::packed::<S>(cast_slice(b), depth.len(), c.cols());
        let a = if self.is_a_in_place {
            self.gemm.a.block(rows, depth).into()
        } else if self.gemm.a.is_row_major() {
            Matrix::new(cast_slice(a), rows.len(), pack::row_stride(self.kc)).columns(0..depth.len()).into()
        } else {
            APanels::packed(
                &cast_slice(a)[..rows.len().next_multiple_of(MR) * depth.len()],
                rows.len(),
                depth.len(),
            )
        };
        multiply_prefetching(self.s, a, b, c, addend, upcoming);
    }
}
