//! One struct for each family of operations, beside the declarations of its kernels.

mod activation;
mod adapter;
mod array;
mod attention;
mod bias_sums;
mod cached_attention;
mod delta_rule;
mod divergence;
mod elementwise;
mod embedding;
mod epilogue;
mod experts;
mod few_rows;
mod flash;
mod fusion;
mod gate;
mod grouped_linear;
mod grouped_matmul;
mod head;
mod linear;
mod map;
mod muon;
mod norm;
mod operand;
mod optimizer;
mod quantize;
mod rope;
mod router;
mod sampler;
mod short_conv;
mod soft_cap;
mod softmax;

use anyhow::{Result, bail, ensure};
pub use array::Arrays;
use bytemuck::{Pod, Zeroable};
pub use elementwise::Elementwise;
pub use fusion::Fusable;
pub use map::Maps;
use mila_core::backend::Workspace;
use mila_core::ops::*;
use mila_core::{DType, Shape, Tensor};
use quantize::AnyWeights;
pub use quantize::{HeldCodes, Quantizer};

use crate::backend::Cuda;
use crate::gpu::Gpu;
use crate::kernel::In;

/// For each `Spec => file::Struct`, has the back end call `Struct::new` with the [`Gpu`] for the workspace's dtype.
macro_rules! factories {
    ($($spec:ident => $module:ident::$op:ident,)*) => {$(
        impl Factory<$spec> for Cuda {
            fn create(
                &self,
                spec: &$spec,
                input: Shape,
                workspace: &mut Workspace,
            ) -> Result<Box<<$spec as Dispatch>::Op>> {
                let gpu = self.gpu(workspace.device(), workspace.dtype(), workspace.has_storage())?;
                Ok(Box::new($module::$op::new(gpu, spec, input, workspace)?))
            }
        }
    )*};
}

factories! {
    ActivationSpec => activation::Activation,
    AdapterSpec => adapter::Adapter,
    AttentionSpec => attention::Attention,
    DeltaRuleSpec => delta_rule::DeltaRule,
    DropoutSpec => elementwise::Dropout,
    EmbeddingSpec => embedding::Embedding,
    ExpertsSpec => experts::Experts,
    GateSpec => gate::Gate,
    GroupedLinearSpec => grouped_linear::GroupedLinear,
    HeadSpec => head::Head,
    LinearSpec => linear::Linear,
    LossSpec => softmax::Loss,
    NormSpec => norm::Norm,
    OptimizerSpec => optimizer::Optimizer,
    RopeSpec => rope::Rope,
    RouterSpec => router::Router,
    SamplerSpec => sampler::Sampler,
    ShortConvSpec => short_conv::ShortConv,
    SoftCapSpec => soft_cap::SoftCap,
    SoftmaxSpec => softmax::Softmax,
}

impl Factories for Cuda {}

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

/// The address of the KV cache's positions or sequence ids, which must have an entry for each row of the input.
fn step_rows(gpu: &Gpu, list: &Tensor, rows: usize) -> Result<In> {
    check_step_rows(list, rows)?;
    gpu.read_as(DType::I32, list, rows)
}

/// The address of the position at which each row's document starts, or null if each sequence is one document.
fn document_starts(gpu: &Gpu, starts: Option<&Tensor>, rows: usize) -> Result<In> {
    match starts {
        Some(starts) => gpu.read_as(DType::I32, starts, rows),
        None => Ok(In::default()),
    }
}

/// The address of the i32 targets, `[rows]`. A target beyond `classes` is an error if the host wrote it, and otherwise
/// gives a loss of NaN.
fn class_targets(gpu: &Gpu, targets: &Tensor, rows: usize, classes: usize) -> Result<In> {
    check_targets(targets.bounds().map(|[_, greatest]| greatest), classes)?;
    gpu.read_as(DType::I32, targets, rows)
}

/// `Runs` of ragged.cuh: runs of rows whose lengths only the GPU knows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Runs {
    /// i32 `[count + 1]`
    starts: In,
    count: usize,
}

impl Runs {
    /// The blocks that cover runs of `rows` in all, with tiles of `tile` rows.
    fn tiles(self, rows: usize, tile: usize) -> usize {
        rows / tile + self.count
    }
}
