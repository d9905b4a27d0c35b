//! The operations that a back end provides, one family a file: a spec, its shape rule and a trait.
//!
//! Operations borrow weights and gradients on each call, add into parameter gradients, and never
//! allocate or read back. Callers fit outputs first. `rows` stands for all dimensions but the last.

mod adapter;
mod array;
mod attention;
mod built;
mod embedding;
mod head;
mod linear;
mod loss;
mod map;
mod moe;
mod norm;
mod optimizer;
mod pointwise;
mod refusals;
mod rope;
mod sampler;
mod softmax;
mod strided;
mod timeline;

pub use adapter::{AdapterGrads, AdapterOp, AdapterSpec};
pub use array::{ArrayOp, ArraySpec, Axis, Matmul, Reduction, out_of_range};
pub use attention::{AttentionOp, AttentionSpec};
pub use built::{Op, Spec};
pub use embedding::{EmbeddingOp, EmbeddingSpec, Positions};
pub use head::{HeadAdapter, HeadGrads, HeadOp, HeadSpec, SoftCapOp, SoftCapSpec};
pub use linear::{Epilogue, LinearGrads, LinearOp, LinearSpec, Math};
pub use loss::{LossOp, LossSpec};
pub use map::{Action, Binary, Comparison, Instruction, MapOp, MapSpec, Unary};
pub use moe::{AuxLoss, ExpertGrads, ExpertsOp, ExpertsSpec, RouterOp, RouterSpec, Routing};
pub use norm::{Affine, NormOp, NormSpec};
pub use optimizer::{Matrices, MuonRule, OptimizerOp, OptimizerSpec, Rule, Step, Trainable, Trainables};
pub use pointwise::{ActivationOp, ActivationSpec, DropoutOp, DropoutSpec};
pub use refusals::{check_ids, check_position, check_step_rows, check_targets};
pub use rope::{RopeOp, RopeSpec};
pub use sampler::{Draw, Pick, SamplerOp, SamplerSpec};
pub use softmax::{SoftmaxOp, SoftmaxSpec};
pub use strided::Strided;
pub(crate) use timeline::mark;
pub use timeline::time_operations;

use anyhow::{Result, ensure};

use crate::workspace::Workspace;
use crate::{OperationKind, Shape};

/// What a factory gives.
pub type Made<T> = Result<Box<T>>;

/// One factory for each family, so that a missing operation is a compile error. Each gets the largest
/// input that it will see, reserves its memory in the workspace, and picks its kernels.
pub trait Factories {
    /// What the kernels are written for, such as `avx2`.
    fn flavour(&self) -> &str;

    fn activation(
        &self,
        spec: &ActivationSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Made<dyn ActivationOp>;
    fn adapter(&self, spec: &AdapterSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn AdapterOp>;
    fn attention(
        &self,
        spec: &AttentionSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Made<dyn AttentionOp>;
    fn dropout(&self, spec: &DropoutSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn DropoutOp>;
    fn embedding(
        &self,
        spec: &EmbeddingSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Made<dyn EmbeddingOp>;
    fn experts(&self, spec: &ExpertsSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn ExpertsOp>;
    fn head(&self, spec: &HeadSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn HeadOp>;
    fn linear(&self, spec: &LinearSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn LinearOp>;
    fn loss(&self, spec: &LossSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn LossOp>;
    fn norm(&self, spec: &NormSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn NormOp>;
    fn optimizer(
        &self,
        spec: &OptimizerSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Made<dyn OptimizerOp>;
    fn rope(&self, spec: &RopeSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn RopeOp>;
    fn router(&self, spec: &RouterSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn RouterOp>;
    fn sampler(&self, spec: &SamplerSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn SamplerOp>;
    fn soft_cap(&self, spec: &SoftCapSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn SoftCapOp>;
    fn softmax(&self, spec: &SoftmaxSpec, input: Shape, workspace: &mut Workspace) -> Made<dyn SoftmaxOp>;

    // For lazy tensors, which check their own shapes and may allocate.
    fn array(&self, spec: &ArraySpec, workspace: &mut Workspace) -> Made<dyn ArrayOp>;
    fn map(&self, spec: &MapSpec, workspace: &mut Workspace) -> Made<dyn MapOp>;
}

/// The rule of an operation on rows: `[.., from]` gives `[.., to]`.
fn map_width(input: Shape, from: usize, to: usize) -> Result<Shape> {
    ensure!(
        !input.is_empty() && input.width() == from,
        "expected an input of shape [.., {from}], got {input}"
    );
    Ok(input.with_width(to))
}

/// The rule of an operation on sequences: `[batch, sequence, from]` gives `[batch, sequence, to]`.
fn map_sequences(input: Shape, from: usize, to: usize) -> Result<Shape> {
    ensure!(input.len() == 3, "expected an input of shape [batch, sequence, width], got {input}");
    map_width(input, from, to)
}
