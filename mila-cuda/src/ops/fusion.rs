//! Small kernels that the next operation may do within its own, which saves a launch and often a pass over memory.
//!
//! While the queue holds a pass back, an operation offers its kernel's work with `Turn::offer`. The next one takes it
//! with `Turn::take_offer` only if the addresses show that it reads just what that kernel writes.

use crate::gpu::Stored;
use crate::kernel::{In, Out};

#[derive(Clone, Copy)]
pub enum Fusable {
    /// A norm may take it.
    ResidualAdd(ResidualAdd),
    /// A matmul of few rows may take it.
    Norm(RowNorm),
    /// Decoding's attention may take it.
    Rope(Rotation),
}

/// `output += bias + residual`, on the output of a Linear's GEMM.
#[derive(Clone, Copy, Default)]
pub struct ResidualAdd {
    pub output: Out,
    pub bias: Stored,
    pub residual: In,
    /// The rows and the width of `output`.
    pub shape: [usize; 2],
}

/// A norm of whole rows.
#[derive(Clone, Copy)]
pub struct RowNorm {
    pub input: In,
    pub output: Out,
    /// The rows and the width of both.
    pub shape: [usize; 2],
    pub gain: Stored,
    pub bias: Stored,
    pub epsilon: f32,
    pub centred: bool,
}

/// RoPE, in place on the whole of the first `heads` heads of each row.
#[derive(Clone, Copy)]
pub struct Rotation {
    pub qkv: Out,
    /// i32 `[rows]`, or null if they count up.
    pub positions: In,
    /// f64 `[pairs]`
    pub revolutions: In,
    pub heads: usize,
    pub pairs: usize,
}
