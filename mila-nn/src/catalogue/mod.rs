//! PyTorch's standard layers, operators and losses. Each is a [formula](formulas), and its config has the names and the
//! defaults of PyTorch's arguments.
//!
//! To add one, write its formula in the file of its kind, and give it a row below and a line in `samples.json`. From
//! that line come its gradient check, its CUDA parity test and, through `scripts/record_catalogue.py`, its reference.

mod activations;
mod class_losses;
mod conv;
mod fused_losses;
mod losses;
mod macros;
mod norms;
mod operators;
mod padding;
mod pooling;
mod rearrange;
mod sizes;
mod upsample;

pub use activations::{
    EluConfig, GluConfig, HardtanhConfig, LeakyReluConfig, PreluConfig, ShrinkConfig, SoftminConfig,
    SoftplusConfig, ThresholdConfig,
};
pub use class_losses::{CrossEntropyLossConfig, NllLossConfig};
pub use conv::{ConvConfig, ConvPadding, ConvTransposeConfig, FoldConfig, UnfoldConfig};
pub use fused_losses::{CrossEntropyLoss, MseLoss};
pub use losses::{
    BceLossConfig, BceWithLogitsLossConfig, HuberLossConfig, KlDivLossConfig, LossConfig, Reduction,
    SmoothL1LossConfig,
};
pub use norms::{BatchNormConfig, GroupNormConfig, InstanceNormConfig};
pub use operators::{AddConfig, ClampConfig, CosineSimilarityConfig, PairwiseDistanceConfig};
pub use padding::{ConstantPadConfig, PadConfig, PaddingMode};
pub use pooling::{AdaptivePoolConfig, AvgPoolConfig, MaxPoolConfig};
pub use rearrange::{PixelShuffleConfig, PixelUnshuffleConfig, UnflattenConfig};
pub use sizes::Sizes;
pub use upsample::{UpsampleConfig, UpsampleMode};

/// The formulas of the catalogue. As a field of your own formula, one is fused with the rest: call its `forward`.
pub mod formulas {
    pub use super::activations::{
        Celu, Elu, GeGlu, Glu, Hardshrink, Hardsigmoid, Hardswish, Hardtanh, LeakyRelu, LogSigmoid, Mish,
        Prelu, ReGlu, Relu6, Selu, Softmin, Softplus, Softshrink, Softsign, SwiGlu, Threshold,
    };
    pub use super::class_losses::{CrossEntropyLoss, NllLoss};
    pub use super::conv::{Conv, ConvTranspose, Fold, Unfold};
    pub use super::losses::{
        BceLoss, BceWithLogitsLoss, HuberLoss, KlDivLoss, L1Loss, MseLoss, SmoothL1Loss,
    };
    pub use super::norms::{BatchNorm, GroupNorm, InstanceNorm};
    pub use super::operators::{
        Add, Clamp, CosineSimilarity, Div, Maximum, Minimum, Mul, PairwiseDistance, Pow, Sub, Where,
    };
    pub use super::padding::{CircularPad, ConstantPad, ReflectionPad, ReplicationPad, ZeroPad};
    pub use super::pooling::{AdaptiveAvgPool, AdaptiveMaxPool, AvgPool, MaxPool};
    pub use super::rearrange::{PixelShuffle, PixelUnshuffle, Unflatten};
    pub use super::upsample::Upsample;
}

// A row gives the `"type"` that configs use, the name of the module, and its formula if that has another.
macros::catalogue! {
    layers {
        "conv1d" => Conv1d = Conv<1>,
        "conv2d" => Conv2d = Conv<2>,
        "conv3d" => Conv3d = Conv<3>,
        "conv_transpose1d" => ConvTranspose1d = ConvTranspose<1>,
        "conv_transpose2d" => ConvTranspose2d = ConvTranspose<2>,
        "conv_transpose3d" => ConvTranspose3d = ConvTranspose<3>,
        "unfold" => Unfold,
        "fold" => Fold,
        "max_pool1d" => MaxPool1d = MaxPool<1>,
        "max_pool2d" => MaxPool2d = MaxPool<2>,
        "max_pool3d" => MaxPool3d = MaxPool<3>,
        "avg_pool1d" => AvgPool1d = AvgPool<1>,
        "avg_pool2d" => AvgPool2d = AvgPool<2>,
        "avg_pool3d" => AvgPool3d = AvgPool<3>,
        "adaptive_max_pool1d" => AdaptiveMaxPool1d = AdaptiveMaxPool<1>,
        "adaptive_max_pool2d" => AdaptiveMaxPool2d = AdaptiveMaxPool<2>,
        "adaptive_max_pool3d" => AdaptiveMaxPool3d = AdaptiveMaxPool<3>,
        "adaptive_avg_pool1d" => AdaptiveAvgPool1d = AdaptiveAvgPool<1>,
        "adaptive_avg_pool2d" => AdaptiveAvgPool2d = AdaptiveAvgPool<2>,
        "adaptive_avg_pool3d" => AdaptiveAvgPool3d = AdaptiveAvgPool<3>,
        "upsample" => Upsample,
        "pixel_shuffle" => PixelShuffle,
        "pixel_unshuffle" => PixelUnshuffle,
        "unflatten" => Unflatten,
        "batch_norm" => BatchNorm,
        "group_norm" => GroupNorm,
        "instance_norm" => InstanceNorm,
        "constant_pad" => ConstantPad,
        "zero_pad" => ZeroPad,
        "reflection_pad" => ReflectionPad,
        "replication_pad" => ReplicationPad,
        "circular_pad" => CircularPad,
        "celu" => Celu,
        "elu" => Elu,
        "selu" => Selu,
        "hardshrink" => Hardshrink,
        "hardsigmoid" => Hardsigmoid,
        "hardswish" => Hardswish,
        "hardtanh" => Hardtanh,
        "leaky_relu" => LeakyRelu,
        "log_sigmoid" => LogSigmoid,
        "mish" => Mish,
        "prelu" => Prelu,
        "relu6" => Relu6,
        "softmin" => Softmin,
        "softplus" => Softplus,
        "softshrink" => Softshrink,
        "softsign" => Softsign,
        "threshold" => Threshold,
        "glu" => Glu,
        "geglu" => GeGlu,
        "reglu" => ReGlu,
        "swiglu" => SwiGlu,
        "clamp" => Clamp,
    }
    operators {
        "add" => Add of 2,
        "sub" => Sub of 2,
        "mul" => Mul of 2,
        "div" => Div of 2,
        "pow" => Pow of 2,
        "maximum" => Maximum of 2,
        "minimum" => Minimum of 2,
        "where" => Where of 3,
        "cosine_similarity" => CosineSimilarity of 2,
        "pairwise_distance" => PairwiseDistance of 2,
    }
    losses {
        "bce_loss" => BceLoss,
        "bce_with_logits_loss" => BceWithLogitsLoss,
        "huber_loss" => HuberLoss,
        "kl_div_loss" => KlDivLoss,
        "l1_loss" => L1Loss,
        "nll_loss" => NllLoss,
        "smooth_l1_loss" => SmoothL1Loss,
    }
    fused_losses {
        "cross_entropy_loss" => CrossEntropyLoss,
        "mse_loss" => MseLoss,
    }
}
