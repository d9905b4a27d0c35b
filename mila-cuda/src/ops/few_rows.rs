//! The matmul for few rows, as in decoding: one kernel with the norm before it and the epilogue after it.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::{DType, Mode, Weights};

use super::AnyWeights;
use super::epilogue::EpilogueArguments;
use super::fusion::{Fusable, RowNorm};
use crate::compile::Variant;
use crate::context::Turn;
use crate::gpu::{Gpu, Stored, are_apart};
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

/// The tokens that share a reading of the weights on tensor cores.
const TOKENS: usize = 8;
/// Every block repeats a fused norm, so it pays only for this many rows, and they must fit in shared memory.
const NORM_ROWS: usize = 4;
const NORM_BYTES: usize = 40 << 10;

kernels! {
    pub struct Gemv in "few_rows.cu" {
        few_rows(Arguments, InputNorm, EpilogueArguments);
    }
}

kernels! {
    pub struct TensorCores in "few_rows_mma.cu" {
        few_rows_floats(Arguments, InputNorm, EpilogueArguments);
        few_rows_int8(Arguments, InputNorm, EpilogueArguments);
        few_rows_int4(Arguments, InputNorm, EpilogueArguments);
    }
}

/// `FewRows` of few_rows.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    input: In,
    weights: AnyWeights,
    choices: In,
    /// The rows, the repeats, the depth and the width.
    sizes: [i32; 4],
}

/// `InputNorm` of few_rows.cuh. All zeros is no norm.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct InputNorm {
    gain: Stored,
    bias: Stored,
    output: Out,
    epsilon: f32,
    centred: i32,
}

/// A matmul in which each row may have its own weights: output row `r` is row `r / repeat` of `input` times the
/// transpose of matrix `choices[r]`.
#[derive(Clone, Copy)]
pub struct FewRowsMatmul<'a> {
    /// `[rows / repeat, depth]`
    pub input: In,
    pub repeat: usize,
    /// `[matrices, columns, depth]`
    pub weights: &'a Weights,
    pub matrices: usize,
    /// `[rows]`, or null if there is one matrix.
    pub choices: In,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

#[derive(Clone, Copy)]
pub enum FewRows {
    /// A pass over the weights for each row, for any type and size.
    Gemv(Gemv),
    /// A pass for each `TOKENS` rows, for 16-bit activations and a depth that is a multiple of 32.
    TensorCores(TensorCores),
}

/// The most rows for which `FewRows` takes less time than cuBLAS, from what each moves and executes for one weight.
///
/// The rates are an H100's; only their ratios matter. cuBLAS reads its operand once, but quantized weights must first
/// be read and written out as floats. A pass of ours is bound by the instructions of its inner loop, or by the cache
/// that all but the first find the weights in. `scripts/check-cuda` holds the tensor-core kernels to these counts.
fn most_rows(on_tensor_cores: bool, code_bits: Option<u32>, activation_bytes: usize) -> usize {
    // Thousands of bytes, or of instructions, in a nanosecond.
    const MEMORY: f64 = 3.0;
    const L2: f64 = 5.5;
    const L1: f64 = 30.0;
    const INSTRUCTIONS: f64 = 30.0;
    let float = activation_bytes as f64;
    let (stored, [by_gemv, by_tensor_cores]) = match code_bits {
        None => (float, [4.0, 2.0]),
        Some(..=4) => (0.5 + 1.0 / 16.0, [10.0, 3.0]),
        Some(_) => (1.0 + 1.0 / 32.0, [9.0, 4.5]),
    };
    let cublas = (stored + if code_bits.is_some() { 2.0 * float } else { 0.0 }) / MEMORY;
    let (rows, pass) = if on_tensor_cores {
        // A block reads its tokens' inputs once for 16 rows of weights.
        (TOKENS, f64::max(by_tensor_cores / INSTRUCTIONS, (stored + float * TOKENS as f64 / 16.0) / L2))
    } else {
        (1, f64::max(by_gemv / INSTRUCTIONS, (stored + float) / L1))
    };
    rows * (cublas / pass + 1e-9) as usize
}

impl FewRows {
    /// Loads the best kernel that has passed the self-check, but only for inference. `depths` are the sides of the
    /// weights that are summed over, and `largest` is the longest side of all.
    pub fn if_useful(
        gpu: &Gpu,
        workspace: &Workspace,
        depths: &[usize],
        largest: usize,
    ) -> Result<Option<Self>> {
        if workspace.mode() != Mode::Evaluation || largest >= 1 << 28 {
            return Ok(None);
        }
        let fits = gpu.has_tensor_cores() && depths.iter().all(|depth| depth.is_multiple_of(32));
        if fits && gpu.trusts(Fast::FewRowsOnTensorCores)? {
            return Ok(Some(Self::TensorCores(TensorCores::load(gpu, Variant::Wide)?)));
        }
        if !gpu.trusts(Fast::FewRows)? {
            return Ok(None);
        }
        Ok(Some(Self::Gemv(Gemv::load(gpu, gpu.variant(Fast::FewRows, depths)?)?)))
    }

    /// Whether it can read these weights beside activations of `dtype`.
    pub fn takes(&self, weights: &Weights, dtype: DType) -> bool {
        match (self, weights) {
            (Self::TensorCores(_), Weights::Dense(dense)) => dense.dtype() == dtype,
            (Self::TensorCores(_), _) => weights.code_layout().is_none_or(|layout| layout.blocks.is_none()),
            _ => true,
        }
    }

    /// Whether it can read these weights, and is faster than cuBLAS for this many rows.
    pub fn beats_cublas(&self, weights: &Weights, dtype: DType, rows: usize) -> bool {
        let on_tensor_cores = matches!(self, Self::TensorCores(_));
        let code_bits = weights.code_layout().map(|layout| layout.bits);
        self.takes(weights, dtype) && rows <= most_rows(on_tensor_cores, code_bits, dtype.bytes())
    }

    /// Runs the matmul and its epilogue in one launch, and the norm that makes its input too if that is on offer.
    pub fn multiply(&self, gpu: &Gpu, matmul: FewRowsMatmul<'_>, epilogue: EpilogueArguments) -> Result<()> {
        let FewRowsMatmul { input, repeat, weights, matrices, choices, rows, depth, columns } = matmul;
        let width = columns / epilogue.activate.fan();
        let code_bits = weights.code_layout().map(|layout| layout.bits);
        let weights = AnyWeights::new(gpu, weights, matrices * columns, depth)?;
        let mut arguments = Arguments {
            input,
            weights,
            choices,
            sizes: [rows, repeat, depth, width].map(|size| size as i32),
        };
        let turn = gpu.turn()?;
        let mut norm = InputNorm::zeroed();
        let mut shared_bytes = 0;
        if let Some(offered) = take_norm(&turn, matmul, epilogue, gpu.dtype) {
            let RowNorm { input, output, gain, bias, epsilon, centred, .. } = offered;
            norm = InputNorm { gain, bias, output, epsilon, centred: centred.into() };
            arguments.input = input;
            shared_bytes = rows * depth * gpu.dtype.bytes();
        }
        let (kernel, grid) = match self {
            Self::Gemv(kernels) => (kernels.few_rows, Grid::threads(rows * width * WARP)),
            Self::TensorCores(kernels) => {
                // With each, the columns that a warp loads at once.
                let (kernel, share) = match code_bits {
                    None => (kernels.few_rows_floats, 128),
                    Some(..=4) => (kernels.few_rows_int4, 256),
                    Some(_) => (kernels.few_rows_int8, 256),
                };
                let tiles = if choices == In::default() { rows.div_ceil(TOKENS) } else { rows };
                let blocks = tiles * width.div_ceil(16 / epilogue.activate.fan());
                (kernel, Grid::blocks(blocks, WARP * depth.div_ceil(share).min(8)))
            }
        };
        kernel.launch(&turn, grid.with_shared_bytes(shared_bytes), (arguments, norm, epilogue))
    }
}

/// Withdraws the norm that writes the matmul's input, if the kernel can do it.
fn take_norm(
    turn: &Turn<'_>,
    matmul: FewRowsMatmul<'_>,
    epilogue: EpilogueArguments,
    dtype: DType,
) -> Option<RowNorm> {
    let FewRowsMatmul { input, repeat, rows, depth, columns, .. } = matmul;
    let input_bytes = rows * depth * dtype.bytes();
    let output_bytes = rows * columns * dtype.bytes();
    turn.take_offer(|work| {
        let Fusable::Norm(norm) = work else { return None };
        let is_own = In::from(norm.output) == input && norm.shape == [rows, depth] && repeat == 1;
        // Some blocks write while others still read. The workspace may have lent the norm's input anew.
        let is_safe = are_apart((norm.input.0, input_bytes), (epilogue.summed.0, output_bytes))
            && are_apart(
                (norm.input.0, input_bytes),
                (epilogue.activated.0, output_bytes / epilogue.activate.fan()),
            )
            && are_apart((norm.output.0, input_bytes), (epilogue.residual.0, output_bytes));
        (is_own && is_safe && rows <= NORM_ROWS && input_bytes <= NORM_BYTES).then_some(norm)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The manual gives these.
    #[test]
    fn the_counts_give_the_crossovers() {
        let formats = [None, Some(8), Some(4)];
        assert_eq!(formats.map(|bits| most_rows(true, bits, 2)), [8, 32, 40]);
        assert_eq!(formats.map(|bits| most_rows(false, bits, 2)), [5, 5, 4]);
        assert_eq!(formats.map(|bits| most_rows(false, bits, 4)), [5, 10, 8]);
    }
}
