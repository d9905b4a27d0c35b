//! Components, the module tree, the model and the optimizers.
//!
//! A component is made from its config, and owns its parameters and their gradients. [`build`](ModuleExt::build)
//! prepares it for inputs up to a shape. After that, [`forward`](Layer::forward), [`backward`](Layer::backward) and
//! [`decode`](Layer::decode) allocate nothing. The traits are in the [`prelude`](crate::prelude).
//!
//! | To | Use |
//! |---|---|
//! | train or run a language model | [`Model`], [`ModelConfig`], [`Batch`] |
//! | use its parts alone | [`Block`], [`Attention`], [`GatedDeltaNet`], [`ShortConv`], [`Mlp`], [`Moe`], [`Lpe`], [`Embedding`], [`LayerNorm`], [`RmsNorm`] |
//! | make another network | [`Sequential`], [`Linear`], [`Activation`], [`Dropout`], [`Loss`] |
//! | convolve, pool, pad, normalize or score as PyTorch does | [`Conv2d`], [`MaxPool2d`], [`BatchNorm`], [`L1Loss`] and the rest of the [`formulas`] |
//! | update parameters | [`Optimizer`], [`Schedule`] |
//! | list, save, load, freeze, cast or quantize them | [`ModuleExt`] |
//! | write a loss | [`Model::log_probs`], [`Model::hidden_states`], [`Teaching`], [`Objective`](crate::Objective) |
//! | look at activations | [`Build::capture`] |
//! | write a layer as its formula | [`Formula`], [`Trace`], [`Traced`], [`register`] |
//! | write one by hand | [`Module`], [`Layer`], [`Component`], [`register`] |
//! | have its mechanical parts written | [`#[derive(Module)]`](derive@Module), [`#[config]`](macro@config), [`#[component]`](macro@component) |

pub use mila_core::{ActivationFunction, Packed, SequenceState, Slot, StateView, Weights};
pub use mila_nn::catalogue::*;
#[doc(hidden)]
pub use mila_nn::derive_support;
// The built-in components and their configs, which mila-nn/src/layers/mod.rs lists by name.
pub use mila_nn::layers::*;
pub use mila_nn::{
    AdamWConfig, Batch, Block, BlockChoice, BlockConfig, BlockOverride, Build, CastTarget, Component, Counts,
    Depth, Formats, Formula, GradGuard, HeadConfig, Init, InitSpec, Layer, LayerConfig, LoadOptions,
    LoraConfig, LoraOverride, LossFormula, Metrics, Model, ModelConfig, ModelInit, Module, ModuleDict,
    ModuleExt, ModuleList, MuonConfig, Named, NormPlacement, Operator, OperatorFormula, Optimizer,
    OptimizerConfig, Parameter, ParameterGroup, ParameterSpec, Plan, Planner, QuantizationProfile, Residency,
    Schedule, ScheduleKind, SgdConfig, Site, Source, StateDict, Tap, Teaching, Trace, Traced, TracedLoss,
    TracedOperator, Visitor, component, config, register,
};
