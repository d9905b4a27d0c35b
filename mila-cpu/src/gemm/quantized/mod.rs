//! GEMM with quantized weights, which are multiplied as the integers that they are.
//!
//! Codes of four bits go on 8-bit lanes (`bytes.rs`). Codes of eight bits, and any whose math is given, go on 16-bit
//! lanes (`words.rs`). Weights in GGUF's blocks go on the same lanes, but are scaled block by block (`blocks.rs`).

mod blocks;
mod bytes;
mod codes;
mod lanes;
mod quads;
#[cfg(test)]
mod tests;
mod words;

use std::ops::Range;

use blocks::InBlocks;
use bytes::InBytes;
pub use codes::{CodePanels, PackedCodes};
use lanes::{Pairs, Quads};
use mila_core::quantize::Layout;
use mila_core::{DType, Element};

use super::few_rows::FewRows;
use super::integer::{self, InPairs, Rounder};
use super::task::Method;
use super::{Gemm, even_blocks};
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
const fn has_bytes<S: Simd>() -> bool {
    matches!(S::T::DTYPE, DType::F32)
}

/// Whether a GEMM with these weights goes on 8-bit lanes, where there are any.
fn suits_bytes<T>(gemm: &Gemm<'_, T>, panels: CodePanels<'_>) -> bool {
    panels.cell == 4 && gemm.math.is_none()
}

/// Calls `task` with the method for many rows.
pub fn with_method<'a, S: Simd, R>(
    s: S,
    gemm: Gemm<'a, S::T>,
    panels: CodePanels<'a>,
    task: impl FnOnce(&dyn Method<S::T>) -> R,
) -> R {
    if const { has_bytes::<S>() } && suits_bytes(&gemm, panels) {
        return match panels.blocks() {
            Some(blocks) => task(&InBlocks::<S, Quads>::new(s, gemm, panels, blocks)),
            None => task(&InBytes::new(s, gemm, panels)),
        };
    }
    match (panels.blocks(), panels.cell) {
        (Some(blocks), 4) => task(&InBlocks::<S, Pairs<4>>::new(s, gemm, panels, blocks)),
        (Some(blocks), _) => task(&InBlocks::<S, Pairs<8>>::new(s, gemm, panels, blocks)),
        (None, _) => task(&InPairs::new(s, gemm)),
    }
}

/// Runs a task of few rows. They are rounded into `scratch`, unless they `are_rounded` by the thread's last task.
pub fn run_few_rows<S: Simd>(
    task: &FewRows<'_, S>,
    panels: CodePanels<'_>,
    scratch: Scratch<'_>,
    are_rounded: bool,
) {
    if const { has_bytes::<S>() } && suits_bytes(&task.gemm, panels) {
        return match panels.blocks() {
            Some(blocks) => blocks::run_few_rows::<S, Quads>(task, (panels, blocks), scratch, are_rounded),
            None => bytes::run_few_rows(task, panels, scratch, are_rounded),
        };
    }
    match (panels.blocks(), panels.cell) {
        (Some(blocks), 4) => {
            blocks::run_few_rows::<S, Pairs<4>>(task, (panels, blocks), scratch, are_rounded)
        }
        (Some(blocks), _) => {
            blocks::run_few_rows::<S, Pairs<8>>(task, (panels, blocks), scratch, are_rounded)
        }
        (None, _) => words::run_few_rows(task, panels, scratch, are_rounded),
    }
}

/// Writes the weights of a panel's `inputs`, which start at a group, as floats of `[inputs, NR]`. `to` and `spare`
/// have room for whole groups.
pub fn unpack_floats<S: Simd>(
    s: S,
    panels: CodePanels<'_>,
    panel: usize,
    inputs: &Range<usize>,
    (to, spare): (&mut [S::T], &mut [i32]),
) {
    match (panels.blocks(), panels.cell) {
        (Some(blocks), 4) => blocks::unpack_floats::<S, 4>(s, (panels, blocks), panel, inputs, to),
        (Some(blocks), _) => blocks::unpack_floats::<S, 8>(s, (panels, blocks), panel, inputs, to),
        (None, _) => panels.unpack_floats(s, panel, inputs, to, spare),
    }
}
