//! GEMM with quantized weights, which are multiplied as the integers that they are.
//!
//! Codes of four bits go on 8-bit lanes (`bytes.rs`). Codes of eight bits, and any whose math is given, go on 16-bit
//! lanes (`words.rs`).

mod bytes;
mod codes;
mod quads;
#[cfg(test)]
mod tests;
mod words;

pub use bytes::InBytes;
pub use codes::{CodePanels, PackedCodes};
use mila_core::quantize::Layout;
use mila_core::{DType, Element};

use super::few_rows::FewRows;
use super::integer::{self, Rounder};
use super::{Gemm, Rhs, even_blocks};
use crate::pool::Scratch;
use crate::simd::Simd;

/// The most depth of a KC block.
const KC: usize = 640;

/// The depth of each KC block, which is whole groups.
pub fn kc_for(depth: usize) -> usize {
    even_blocks(depth, KC, 32)
}

/// Rounds A for 16-bit lanes: to 14 bits, or to less where a block's sum could overflow or the math says so.
pub fn activation_rounder<S: Simd>(s: S, gemm: &Gemm<'_, S::T>) -> Rounder<S> {
    let without_overflow = i32::MAX as usize / (kc_for(gemm.a.cols()) * Layout::LARGEST as usize);
    let wanted = gemm.math.map_or(usize::MAX, integer::largest);
    Rounder::new(s, without_overflow.min(wanted).min((1 << 13) - 1), None)
}

/// Whether an instruction set has kernels on 8-bit lanes. A build in f64 is after accuracy, and has none.
pub const fn has_bytes<S: Simd>() -> bool {
    matches!(S::T::DTYPE, DType::F32)
}

/// The weights of a GEMM that goes on 8-bit lanes.
pub fn for_bytes<'a, T>(gemm: &Gemm<'a, T>) -> Option<CodePanels<'a>> {
    let Rhs::Quantized(codes, matrix) = gemm.b else { return None };
    Some(codes.panels(matrix)).filter(|panels| panels.cell == 4 && gemm.math.is_none())
}

/// Runs a task of few rows. They are rounded into `scratch`, unless they `are_rounded` by the thread's last task.
pub fn run_few_rows<S: Simd>(
    task: &FewRows<'_, S>,
    panels: CodePanels<'_>,
    scratch: Scratch<'_>,
    are_rounded: bool,
) {
    if const { has_bytes::<S>() } && for_bytes(&task.gemm).is_some() {
        return bytes::run_few_rows(task, panels, scratch, are_rounded);
    }
    words::run_few_rows(task, panels, scratch, are_rounded);
}
