//! GEMM on 16-bit integer lanes, which do twice the multiplications of f32 in an instruction.
//!
//! The loop nest is that of the float GEMM, but packing also quantizes. The KC blocks are short enough that an i32
//! sum can't overflow. Within one, each row of A and each column of B is rounded to integers with a scale of its own,
//! and two neighbours in depth share a 32-bit *word*. The blocks depend on the depth alone and integer sums are
//! exact, so here too any grid gives the same bits.
//!
//! Quantized weights are integers already, and are unpacked to the same words a panel at a time.

mod codes;
mod microkernel;
mod round;
#[cfg(test)]
mod tests;
mod unpack;

pub use codes::PackedCodes;
use microkernel::{RoundedA, RoundedB};
use mila_core::quantize::{Integers, Layout, Rounding};
use round::{Lines, Rounder};

use super::{Addend, EPILOGUE_COLS, Gemm, KC, MC, MR, NC, PACKED_A_STRIDE, Task};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::pool::Scratch;
use crate::simd::Simd;

/// The KC for dense operands. A block has as many bytes as the float GEMM's.
const INTEGER_KC: usize = 2 * KC;
/// The KC for quantized weights.
const QUANTIZED_KC: usize = 256;
/// The words that one row of A takes in such a block.
const QUANTIZED_KC_WORDS: usize = QUANTIZED_KC / 2;
/// The most bits that A can have beside quantized weights, without a block's sum overflowing.
const ACTIVATION_BITS: u32 = 14;
const _: () = assert!((QUANTIZED_KC as i64 * Layout::LARGEST as i64) << (ACTIVATION_BITS - 1) <= 1 << 31);
/// The words of A that stay in L2 while quantized weights stream past.
const RESIDENT_A_WORDS: usize = 40 << 10;

pub fn scratch_bytes<T>() -> usize {
    Scratch::bytes::<i32>(&[KC * NC, MC * PACKED_A_STRIDE])
        + Scratch::bytes::<T>(&[NC, MC, RESIDENT_A_WORDS / QUANTIZED_KC_WORDS])
}

/// The depth of each KC block. The blocks are about equal, and each one's sums fit in an i32.
fn kc_for(depth: usize, integers: Integers) -> usize {
    let largest = (1 << (integers.bits() - 1)) - 1;
    let most = (i32::MAX as usize / (largest * largest)).min(INTEGER_KC);
    let unit = if most >= 32 { 32 } else { 2 };
    depth.div_ceil(depth.div_ceil(most / unit * unit)).next_multiple_of(unit)
}

fn activation_rounder<S: Simd>(s: S, gemm: &Gemm<'_, S::T>) -> Rounder<S> {
    let bits = gemm.math.map_or(ACTIVATION_BITS, |math| math.bits().min(ACTIVATION_BITS));
    Rounder::new(s, Integers::new(bits, Rounding::Nearest).expect("a valid width, or less"))
}

/// The one row of a GEMV, rounded.
#[derive(Clone, Copy)]
pub struct RoundedRow<'a, T> {
    /// `[KC blocks, QUANTIZED_KC_WORDS]`
    words: &'a [i32],
    /// `[KC blocks]`
    scales: &'a [T],
}

/// Rounds the row of a GEMV into `scratch`, unless the thread's last task left it there.
pub(super) fn round_row<'s, S: Simd>(
    s: S,
    gemm: &Gemm<'_, S::T>,
    mut scratch: Scratch<'s>,
    already_rounded: bool,
) -> RoundedRow<'s, S::T> {
    let depth = gemm.a.cols();
    let k_blocks = gemm.a.cols().div_ceil(QUANTIZED_KC);
    let words = scratch.take::<i32>(k_blocks * QUANTIZED_KC_WORDS);
    let scales = scratch.take::<S::T>(k_blocks);
    if !already_rounded {
        let rounder = activation_rounder(s, gemm);
        for (index, k_block) in pieces(0..depth, QUANTIZED_KC).enumerate() {
            let lines = Lines::new(gemm.a, 0..1, k_block);
            rounder.round_contiguous(
                lines,
                &mut words[index * QUANTIZED_KC_WORDS..],
                QUANTIZED_KC_WORDS,
                &mut scales[index..],
            );
        }
    }
    RoundedRow { words, scales }
}

impl<S: Simd> Task<'_, S> {
    /// The float GEMM's loop nest, for dense operands that are rounded as they are packed.
    pub(super) fn run_rounded(
        &self,
        b: Matrix<'_, S::T>,
        integers: Integers,
        mut c: MatrixMut<'_, S::T>,
        mut scratch: Scratch<'_>,
    ) {
        let packed_b = scratch.take::<i32>(KC * NC);
        let packed_a = scratch.take::<i32>(MC * PACKED_A_STRIDE);
        let column_scales = scratch.take::<S::T>(NC);
        let row_scales = scratch.take::<S::T>(MC);
        let s = self.s;
        let a = self.gemm.a;
        let rounder = Rounder::new(self.s, integers);
        for cols in pieces(self.cols.clone(), NC) {
            for k_block in pieces(0..a.cols(), kc_for(a.cols(), integers)) {
                let pairs = k_block.len().div_ceil(2);
                let lines = Lines::new(b.transposed(), cols.clone(), k_block.clone());
                rounder.pack_b(lines, packed_b, column_scales, packed_a);
                for rows in self.row_blocks(MC) {
                    let a_block =
                        rounder.pack_a(Lines::new(a, rows.clone(), k_block.clone()), packed_a, row_scales);
                    self.in_column_blocks(&mut c, &rows, &cols, &k_block, |part, c, addend| {
                        let words = &packed_b[part.start * pairs..];
                        let panel = pairs * S::NR;
                        let prefetch = words.as_ptr().wrapping_add(panel);
                        let b = RoundedB {
                            words,
                            pairs,
                            scales: &column_scales[part],
                            prefetch,
                            prefetch_words: panel,
                        };
                        microkernel::multiply(s, a_block, b, c, addend);
                    });
                }
            }
        }
    }

    /// The loop nest for quantized weights. A block of A's rows is rounded at its whole depth and stays in L2. The KC
    /// loop is inside the loop over panels, so that each panel of weights is read once, in order.
    pub(super) fn run_quantized(
        &self,
        b: &PackedCodes,
        matrix: usize,
        mut c: MatrixMut<'_, S::T>,
        mut scratch: Scratch<'_>,
    ) {
        let packed_a = scratch.take::<i32>(RESIDENT_A_WORDS);
        let packed_b = scratch.take::<i32>(QUANTIZED_KC / 2 * S::NR);
        let s = self.s;
        let a = self.gemm.a;
        let row_scales = scratch.take::<S::T>(RESIDENT_A_WORDS / QUANTIZED_KC_WORDS);
        let rounder = activation_rounder(s, &self.gemm);
        let panels = b.panels(matrix);
        // A short last KC block takes the room of a full one, so that the blocks are evenly spaced.
        let depth = a.cols();
        let stride = QUANTIZED_KC_WORDS;
        for rows in self.row_blocks((RESIDENT_A_WORDS / (depth.div_ceil(QUANTIZED_KC) * stride)).min(2 * MC))
        {
            let height = rows.len();
            let k_blocks = || pieces(0..depth, QUANTIZED_KC).enumerate();
            for (index, k_block) in k_blocks() {
                let words = &mut packed_a[index * height * stride..];
                let scales = &mut row_scales[index * height..];
                rounder.round_contiguous(Lines::new(a, rows.clone(), k_block), words, stride, scales);
            }
            for part in pieces(self.cols.clone(), EPILOGUE_COLS) {
                for cols in pieces(part.clone(), S::NR) {
                    let panel = cols.start / S::NR;
                    let scales = panels.scales::<S>(cols.start / S::NR);
                    for (index, k_block) in k_blocks() {
                        let words = &packed_a[index * height * stride..];
                        let own = &row_scales[index * height..];
                        let a_block = RoundedA {
                            words,
                            row_stride: stride,
                            pair_stride: 1,
                            panel_stride: MR * stride,
                            scales: own,
                        };
                        let addend = if index == 0 {
                            self.gemm.addend.block(rows.clone(), cols.clone())
                        } else {
                            Addend::Output
                        };
                        let c = self.within(&mut c, rows.clone(), cols.clone());
                        let b = panels.unpack(s, panel, k_block, packed_b, &scales);
                        microkernel::multiply(s, a_block, b, c, addend);
                    }
                }
                if let Some(epilogue) = self.epilogue {
                    let block = self.within(&mut c, rows.clone(), part.clone());
                    epilogue(self.first_row + rows.start..self.first_row + rows.end, part, block);
                }
            }
        }
    }
}
