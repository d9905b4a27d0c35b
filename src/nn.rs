//! Components, the module tree, the model and the optimizers.
//!
//! A component is made from its config, and owns its parameters and their gradients. [`build`](ModuleExt::build)
//! prepares it for inputs up to a shape. After that, [`forward`](Layer::forward), [`backward`](Layer::backward) and
//! [`decode`](Layer::decode) allocate nothing. There is no autograd. The traits are in the [`prelude`](crate::prelude).
//!
//! | To | Use |
//! |---|---|
//! | train or run a language model | [`Model`], [`ModelConfig`], [`Batch`] |
//! | use its parts alone | [`Block`], [`Attention`], [`Mlp`], [`Moe`], [`Lpe`], [`Embedding`], [`LayerNorm`], [`RmsNorm`] |
//! | make another network | [`Sequential`], [`Linear`], [`Activation`], [`Dropout`], [`Loss`] |
//! | update parameters | [`Optimizer`], [`Schedule`] |
//! | list, save, load, freeze, cast or quantize them | [`ModuleExt`] |
//! | look at activations | [`Build::capture`] |
//! | write a layer | [`Module`], [`Layer`], [`Component`], [`register`] |

pub use mila_core::{ActivationFunction, Packed, SequenceState, Slot, StateView, Weights};
pub use mila_nn::{
    Activation, ActivationConfig, AdamWConfig, Attention, AttentionConfig, Batch, Block, BlockChoice,
    BlockConfig, BlockOverride, Build, CastTarget, Component, Counts, CrossEntropyLoss, Depth, Dropout,
    DropoutConfig, Embedding, EmbeddingConfig, Flatten, FlattenConfig, Formats, GradGuard, HeadConfig,
    Identity, Init, InitSpec, Layer, LayerConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig,
    LoadOptions, LogSoftmax, LoraConfig, Loss, Lpe, LpeConfig, Metrics, Mlp, MlpConfig, Model, ModelConfig,
    ModelInit, Module, ModuleDict, ModuleExt, ModuleList, Moe, MoeConfig, MseLoss, MuonConfig, Named,
    NoSettings, Optimizer, OptimizerConfig, Parameter, ParameterGroup, ParameterSpec, Plan, Planner,
    QuantizationProfile, Residency, RmsNorm, RmsNormConfig, RopeConfig, RopeScaling, RouterStats, Schedule,
    ScheduleKind, Sequential, SgdConfig, Sigmoid, Site, Softmax, Source, StateDict, Tanh, Tap, Visitor,
    register,
};
