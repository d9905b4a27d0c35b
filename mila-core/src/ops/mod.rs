//! The operations that a back end provides, one family a file: a spec, its shape rule and a trait.
//!
//! Operations borrow weights and gradients on each call, add into parameter gradients, and never
//! allocate or read back. Callers resize outputs first, with `Tensor::fit`. In a shape, `rows` is the product of all
//! dimensions but the last. CONTRIBUTING.md walks through adding an operation.

mod adapter;
mod array;
mod attention;
mod built;
mod delta_rule;
mod embedding;
mod gate;
mod grouped_linear;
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
mod short_conv;
mod softmax;
mod spec;
mod strided;
mod timeline;

use anyhow::{Result, ensure};
pub use array::{ArrayOp, ArraySpec, History, LookBack, Matmul, OutOfRange, Picks, Windows};
pub use built::Op;
pub use map::{
    Access, Action, Binary, Comparison, MapOp, MapSpec, MapStep, Reduction, Unary, assign_registers,
};
pub use refusals::{check_ids, check_position, check_step_rows, check_targets};
pub use spec::{Dispatch, Factory, Spec};
pub use strided::{MatrixLayout, Strided};
pub use timeline::{mark, time_operations};

use crate::Shape;

// A row is `file::Spec => Trait`, and exports all that is `pub` in the file. Its braces hold the arms of a `match` on
// the spec, each of which declares a variant of `OperationKind`.
spec::operations! {
    adapter::AdapterSpec => AdapterOp {
        /// The second matmul of a low-rank adapter (LoRA).
        _ => Adapter,
    }
    attention::AttentionSpec => AttentionOp {
        /// Causal attention, without its projections.
        _ => Attention,
    }
    delta_rule::DeltaRuleSpec => DeltaRuleOp {
        /// The recurrence of Gated DeltaNet.
        _ => DeltaRule,
    }
    embedding::EmbeddingSpec => EmbeddingOp {
        /// A look-up in a token table.
        EmbeddingSpec { context: None, .. } => Embedding,
        /// A look-up in a token table and in a table of learned positions.
        _ => Lpe,
    }
    gate::GateSpec => GateOp {
        /// A gate on the output of attention's heads, or of Gated DeltaNet's.
        _ => Gate,
    }
    grouped_linear::GroupedLinearSpec => GroupedLinearOp {
        /// The matmuls of a convolution whose weights or activations are integers.
        _ => GroupedLinear,
    }
    head::HeadSpec => HeadOp {
        /// A model's head, fused with its cross-entropy.
        _ => HeadLoss,
    }
    head::SoftCapSpec => SoftCapOp {
        /// The soft cap on logits.
        _ => SoftCap,
    }
    linear::LinearSpec => LinearOp {
        /// A matmul with a weight matrix, and its fused epilogue.
        _ => Linear,
    }
    loss::LossSpec => LossOp {
        /// Cross-entropy on a whole tensor of logits.
        LossSpec::CrossEntropy => CrossEntropyLoss,
        /// The mean squared error.
        LossSpec::SquaredError => MseLoss,
    }
    moe::ExpertsSpec => ExpertsOp {
        /// The stacked MLPs of a mixture of experts.
        _ => Experts,
    }
    moe::RouterSpec => RouterOp {
        /// The choice of each token's experts.
        _ => Router,
    }
    norm::NormSpec => NormOp {
        /// LayerNorm.
        NormSpec { centred: true, .. } => LayerNorm,
        /// RMSNorm.
        _ => RmsNorm,
    }
    optimizer::OptimizerSpec => OptimizerOp {
        /// The update of all parameters.
        _ => Optimizer,
    }
    pointwise::ActivationSpec => ActivationOp {
        /// An activation function that is not fused with a matmul.
        _ => Activation,
    }
    pointwise::DropoutSpec => DropoutOp {
        /// Dropout.
        _ => Dropout,
    }
    rope::RopeSpec => RopeOp {
        /// Rotary position embeddings (RoPE).
        _ => Rope,
    }
    sampler::SamplerSpec => SamplerOp {
        /// The choice of tokens from logits.
        _ => Sampler,
    }
    short_conv::ShortConvSpec => ShortConvOp {
        /// A short causal convolution along time.
        _ => ShortConv,
    }
    softmax::SoftmaxSpec => SoftmaxOp {
        /// The logarithm of softmax.
        SoftmaxSpec { log: true } => LogSoftmax,
        /// Softmax.
        _ => Softmax,
    }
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
