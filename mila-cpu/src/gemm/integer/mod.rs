//! GEMM on 16-bit integer lanes, which do twice the multiplications of f32 in an instruction.
//!
//! Packing also quantizes. The KC blocks are short enough that an i32 sum can't overflow. Within one, each row of A
//! and each column of B is rounded to integers with a scale of its own, and two neighbours in depth share a 32-bit
//! *word*. The blocks depend on the depth alone and integer sums are exact, so here too any grid gives the same bits.
//!
//! Quantized weights are integers already, and are only unpacked to the same words.

mod microkernel;
mod round;
#[cfg(test)]
pub(super) mod tests;
mod winograd;

use bytemuck::{cast_slice, cast_slice_mut};
use microkernel::{Operands, Rounded};
use mila_core::quantize::Integers;
use mila_core::{DType, bf16};
pub use round::{Origin, Rounder};

use super::prefetch::Upcoming;
use super::task::{Block, Method, Product, ROW_UNIT, Side};
use super::{Gemm, PackedMatrices, Rhs, even_blocks, pack, quantized};
use crate::matrix::{Matrix, pieces};
use crate::simd::{MAX_LANES, Simd};

/// The most depth of a KC block, which has as many bytes as the float GEMM's.
const KC: usize = 512;
/// The lines that are packed as floats at once, before they are rounded.
const STAGED_LINES: usize = 64;
const HAS_ROOM: &str = "a task gives a block the bytes of its lines";

/// The largest magnitude of these integers.
pub fn largest(integers: Integers) -> usize {
    (1 << (integers.bits() - 1)) - 1
}

/// The depth of each KC block, for dense operands. Each block's sums fit in an i32.
fn kc_for(depth: usize, integers: Integers) -> usize {
    let most = (i32::MAX as usize / largest(integers).pow(2)).min(KC);
    even_blocks(depth, most, if most >= 32 { 32 } else { 2 })
}

pub struct InPairs<'a, S: Simd> {
    s: S,
    gemm: Gemm<'a, S::T>,
    rounder: Rounder<S>,
    kc: usize,
    /// The words of a whole KC block's line, up to whole vectors.
    words: usize,
}

impl<'a, S: Simd> InPairs<'a, S> {
    pub fn new(s: S, gemm: Gemm<'a, S::T>) -> Self {
        let depth = gemm.a.cols();
        let (rounder, kc) = match (gemm.b, gemm.math) {
            (Rhs::Quantized(..), _) | (_, None) => {
                (quantized::activation_rounder(s, &gemm), quantized::kc_for(depth))
            }
            (_, Some(integers)) => {
                (Rounder::new(s, largest(integers), integers.key()), kc_for(depth, integers))
            }
        };
        let words = kc.div_ceil(2).next_multiple_of(MAX_LANES);
        Self { s, gemm, rounder, kc, words }
    }

    fn line_words(&self, side: Side) -> usize {
        // The corrections of rows read one word past the last.
        if side == Side::A { pack::row_stride(self.words + 1) } else { self.words }
    }

    /// The bytes of a packed block's words, scales and corrections, which all have room for whole microtiles.
    fn part_bytes(&self, side: Side, lines: usize) -> [usize; 3] {
        let padded = lines.next_multiple_of(if side == Side::A { ROW_UNIT } else { S::NR });
        [4 * self.line_words(side), size_of::<S::T>(), 4].map(|bytes| padded * bytes)
    }

    fn rounded<'b>(&self, side: Side, lines: usize, mut packed: &'b [u8]) -> Rounded<'b, S::T> {
        let [words, scales, corrections] =
            self.part_bytes(side, lines).map(|bytes| packed.split_off(..bytes).expect(HAS_ROOM));
        Rounded {
            words: cast_slice(words),
            line_words: self.line_words(side),
            scales: cast_slice(scales),
            corrections: cast_slice(corrections),
        }
    }

    fn is_winograd(&self, pairs: usize) -> bool {
        winograd::suits(self.s, pairs, self.rounder.largest)
    }

    /// Rounds a block whose lines are contiguous in `values`, which is `[lines, depth]`.
    fn pack_contiguous(
        &self,
        block: &Block,
        values: Matrix<'_, S::T>,
        words: &mut [i32],
        scales: &mut [S::T],
        spare: &mut [u8],
    ) {
        let origin = |line: usize| Origin { line: block.lines.start + line, depth: block.depth.start };
        let stride = self.line_words(block.side);
        if block.side == Side::A {
            return self.rounder.round_lines(values, origin(0), words, stride, scales);
        }
        let spare = cast_slice_mut(spare);
        let spare_stride = pack::row_stride(self.words);
        for (lines, panel) in pieces(0..values.rows(), S::NR).zip(words.chunks_mut(S::NR * stride)) {
            let own = values.row_block(lines.clone());
            self.rounder.round_lines(own, origin(lines.start), spare, spare_stride, &mut scales[lines]);
            pack::transpose_words(
                self.s,
                Matrix::new(spare, S::NR, spare_stride).columns(0..self.words),
                panel,
                S::NR,
            );
        }
    }

    /// Rounds a block of frozen bf16 weights straight from their panels, for a forward pass.
    fn pack_bf16(
        &self,
        block: &Block,
        weights: &PackedMatrices,
        matrix: usize,
        words: &mut [i32],
        scales: &mut [S::T],
    ) {
        let Block { lines, depth, .. } = block;
        for (line, (to, scales)) in lines.clone().step_by(S::NR).zip(self.panels(words, scales)) {
            let stored = &weights.tail::<bf16>(matrix, line, depth.start)[..depth.len() * S::NR];
            self.rounder.round_panel(stored, Origin { line, depth: depth.start }, to, scales);
        }
    }

    /// The same for a backward pass, whose depth runs across the stored panels. Two neighbours in depth are a word
    /// there already, so whole words are transposed.
    fn pack_bf16_rows(
        &self,
        block: &Block,
        weights: &PackedMatrices,
        matrix: usize,
        words: &mut [i32],
        scales: &mut [S::T],
    ) {
        let Block { lines, depth, .. } = block;
        for (line, (to, scales)) in lines.clone().step_by(S::NR).zip(self.panels(words, scales)) {
            for first in (depth.start / S::NR * S::NR..depth.end).step_by(S::NR) {
                let own = depth.start.max(first)..depth.end.min(first + S::NR);
                let stored = cast_slice(&weights.tail::<bf16>(matrix, first, line)[..scales.len() * S::NR]);
                let pairs = (own.start - first) / 2..(own.end - first).div_ceil(2);
                let from = Matrix::new(stored, scales.len(), S::NR / 2).columns(pairs);
                pack::transpose_words(self.s, from, &mut to[(own.start - depth.start) / 2 * S::NR..], S::NR);
            }
            let pairs = &mut to[..depth.len().div_ceil(2) * S::NR];
            self.rounder.round_bf16_pairs(Origin { line, depth: depth.start }, pairs, scales);
        }
    }

    /// The words and the scales of each panel of a block of B.
    fn panels<'b>(
        &self,
        words: &'b mut [i32],
        scales: &'b mut [S::T],
    ) -> impl Iterator<Item = (&'b mut [i32], &'b mut [S::T])> {
        words.chunks_mut(S::NR * self.words).zip(scales.chunks_mut(S::NR))
    }

    /// Rounds a block by way of panels of floats. `operand` is `[depth, lines]`.
    fn pack_staged(
        &self,
        block: &Block,
        operand: Rhs<'_, S::T>,
        words: &mut [i32],
        scales: &mut [S::T],
        spare: &mut [u8],
    ) {
        let depth = block.depth.len();
        let stride = self.line_words(block.side);
        let (staged, spare) = spare.split_at_mut(STAGED_LINES * self.kc * size_of::<S::T>());
        let staged: &mut [S::T] = cast_slice_mut(staged);
        for lines in pieces(block.lines.clone(), STAGED_LINES) {
            pack::b_panels(self.s, operand, &lines, &block.depth, staged, spare);
            for (lines, panel) in pieces(lines, S::NR).zip(staged.chunks(depth * S::NR)) {
                let origin = Origin { line: lines.start, depth: block.depth.start };
                let own = lines.start - block.lines.start..lines.end - block.lines.start;
                let to = &mut words[own.start * stride..];
                if block.side == Side::B {
                    self.rounder.round_panel(panel, origin, to, &mut scales[own]);
                } else {
                    let spare = cast_slice_mut(spare);
                    self.rounder.round_panel(panel, origin, spare, &mut scales[own.clone()]);
                    pack::transpose_words(
                        self.s,
                        Matrix::new(spare, self.words, S::NR).columns(0..own.len()),
                        to,
                        stride,
                    );
                }
            }
        }
    }
}

impl<S: Simd> Method<S::T> for InPairs<'_, S> {
    fn kc(&self) -> usize {
        self.kc
    }

    fn line_bytes(&self, side: Side) -> usize {
        4 * self.line_words(side) + size_of::<S::T>() + 4
    }

    fn pack(&self, block: &Block, mut to: &mut [u8], spare: &mut [u8]) {
        let Block { side, lines, depth } = block.clone();
        let [words, scales, corrections] =
            self.part_bytes(side, lines.len()).map(|bytes| to.split_off_mut(..bytes).expect(HAS_ROOM));
        let words = cast_slice_mut(words);
        scales.fill(0);
        let scales = &mut cast_slice_mut(scales)[..lines.len()];
        let line_words = self.line_words(side);
        match if side == Side::A { Rhs::Dense(self.gemm.a.transposed()) } else { self.gemm.b } {
            Rhs::Dense(values) if values.transposed().is_row_major() => {
                self.pack_contiguous(
                    block,
                    values.transposed().block(lines.clone(), depth.clone()),
                    words,
                    scales,
                    spare,
                );
            }
            Rhs::Quantized(codes, matrix) => {
                let panels = codes.panels(matrix);
                panels.write_scales(&lines, scales);
                for (panel, to) in (lines.start / S::NR..).zip(words.chunks_mut(S::NR * line_words)) {
                    panels.unpack_pairs(self.s, panel, &depth, to);
                }
            }
            Rhs::Packed(weights, matrix) if weights.dtype() == DType::BF16 => {
                self.pack_bf16(block, weights, matrix, words, scales)
            }
            Rhs::PackedRows(weights, matrix)
                if weights.dtype() == DType::BF16 && lines.len().is_multiple_of(8) =>
            {
                self.pack_bf16_rows(block, weights, matrix, words, scales)
            }
            operand => self.pack_staged(block, operand, words, scales, spare),
        }
        let pairs = depth.len().div_ceil(2);
        if const { S::MAY_HAVE_SPARE_ADDERS } {
            match side {
                _ if !self.is_winograd(pairs) => {}
                Side::A => {
                    winograd::correct_rows(self.s, words, line_words, pairs, cast_slice_mut(corrections))
                }
                Side::B => winograd::correct_columns(
                    self.s,
                    words,
                    S::NR * line_words,
                    pairs,
                    cast_slice_mut(corrections),
                ),
            }
        }
    }

    fn multiply(&self, product: Product<'_, S::T>, upcoming: &mut Upcoming) {
        let Product { depth, a, b, c, addend, .. } = product;
        let a = self.rounded(Side::A, c.rows(), a);
        let b = self.rounded(Side::B, c.cols(), b);
        let pairs = depth.len().div_ceil(2);
        microkernel::multiply(
            self.s,
            Operands { a, b, pairs, is_winograd: self.is_winograd(pairs) },
            c,
            addend,
            upcoming,
        );
    }
}
