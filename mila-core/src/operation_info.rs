//! What a built operation says of itself.

use crate::{DType, Device, Mode};

/// A family of operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OperationKind {
    /// An activation function that is not fused with a product.
    Activation,
    /// A low-rank adapter's second product.
    Adapter,
    /// Causal attention, without its projections.
    Attention,
    /// Cross-entropy on logits that exist whole.
    CrossEntropyLoss,
    /// An operation of your own.
    Custom,
    /// Dropout.
    Dropout,
    /// A look-up in a token table.
    Embedding,
    /// The stacked MLPs of a mixture of experts.
    Experts,
    /// A model's head, fused with its cross-entropy.
    HeadLoss,
    /// LayerNorm.
    LayerNorm,
    /// A product with a weight matrix, and what is fused with it.
    Linear,
    /// The logarithm of softmax.
    LogSoftmax,
    /// A look-up in a token table and in a position table.
    Lpe,
    /// The mean squared error.
    MseLoss,
    /// The update of all parameters.
    Optimizer,
    /// RMSNorm.
    RmsNorm,
    /// Rotary positions.
    Rope,
    /// The choice of each token's experts.
    Router,
    /// The choice of tokens from logits.
    Sampler,
    /// The soft cap on logits.
    SoftCap,
    /// Softmax.
    Softmax,
}

/// What a built operation says of itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OperationInfo {
    /// The device, the kernels' instruction set and the kind, as in `cpu/avx2/Linear`.
    pub name: String,
    /// Its family.
    pub kind: OperationKind,
    /// Where it runs.
    pub device: Device,
    /// The type of its activations.
    pub dtype: DType,
    /// The tables, saved values and scratch that it reserved. Parameters are not its own.
    pub state_bytes: usize,
    /// The multiplications and additions in the products of a forward pass on its largest input.
    pub flops: f64,
    /// What it was built for.
    pub mode: Mode,
}
