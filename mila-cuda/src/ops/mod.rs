//! One struct for each family of operations, beside the declarations of its kernels.

mod activation;
mod adapter;
mod array;
mod attention;
mod elementwise;
mod embedding;
mod epilogue;
mod experts;
mod flash;
mod head;
mod linear;
mod map;
mod muon;
mod norm;
mod optimizer;
mod quantize;
mod rope;
mod router;
mod sampler;
mod soft_cap;
mod softmax;

pub use activation::Activation;
pub use adapter::Adapter;
use anyhow::{Result, bail, ensure};
pub use array::Arrays;
pub use attention::Attention;
use bytemuck::{Pod, Zeroable};
pub use elementwise::{Dropout, Elementwise};
pub use embedding::Embedding;
pub use experts::Experts;
pub use head::Head;
pub use linear::Linear;
pub use map::Map;
use mila_core::ops::{Positions, check_step_rows, check_targets};
use mila_core::{DType, Tensor};
pub use norm::{Norm, ResidualAdd};
pub use optimizer::Optimizer;
use quantize::AnyWeights;
pub use quantize::{HeldCodes, Quantizer};
pub use rope::Rope;
pub use router::Router;
pub use sampler::Sampler;
pub use soft_cap::SoftCap;
pub use softmax::{Loss, Softmax};

use crate::gpu::Gpu;
use crate::kernel::In;

/// [`Positions`], as kernels take them.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RowPositions {
    rows: In,
    start: usize,
    sequence: usize,
}

impl RowPositions {
    /// For an input of `[batch, sequence, ..]`. It also gives the last position, where the host knows it.
    fn new(gpu: &Gpu, positions: Positions<'_>, input: &Tensor) -> Result<(Self, usize)> {
        let [batch, sequence, ..] = *input.shape() else {
            bail!("expected [batch, sequence, ..], got {input:?}")
        };
        match positions {
            Positions::From(start) => {
                ensure!(start <= i32::MAX as usize, "position {start} is out of range");
                Ok((Self { start, sequence, ..Self::default() }, start + sequence - 1))
            }
            Positions::Rows(list) => {
                let last = list.bounds().map_or(0, |[_, last]| last as usize);
                Ok((Self { rows: step_rows(gpu, list, batch * sequence)?, ..Self::default() }, last))
            }
        }
    }
}

/// One of the cache's lists with an entry for each row of the input.
fn step_rows(gpu: &Gpu, list: &Tensor, rows: usize) -> Result<In> {
    check_step_rows(list, rows)?;
    gpu.read_as(DType::I32, list, rows)
}

/// One class for each of `rows`. One beyond `classes` that the host has not seen gives a loss of NaN instead.
fn class_targets(gpu: &Gpu, targets: &Tensor, rows: usize, classes: usize) -> Result<In> {
    check_targets(targets.bounds().map(|[_, greatest]| greatest), classes)?;
    gpu.read_as(DType::I32, targets, rows)
}
