//! The settings of a mixture of experts.

use anyhow::{Result, ensure};
use mila_core::ActivationFunction;
use mila_core::ops::{ExpertsSpec, Math, RouterSpec};
use schemars::JsonSchema;

use crate::{Init, MlpConfig, config, limits};

/// The settings of a [`Moe`](crate::Moe).
#[config(new(width, hidden, experts, top_k))]
#[derive(JsonSchema)]
pub struct MoeConfig {
    /// The input's and the output's width. In a model, 0 is the model's.
    #[config(inherit)]
    pub width: usize,
    /// How many experts there are.
    #[config(default = 8)]
    pub experts: usize,
    /// How many experts each token uses.
    #[config(default = 2)]
    pub top_k: usize,
    /// Each expert's inner width. The default is an MLP's.
    pub hidden: Option<usize>,
    /// The experts' activation function: by default SiLU, or if not gated GELU.
    pub activation: Option<ActivationFunction>,
    /// Whether the experts are gated MLPs.
    #[config(default = true)]
    pub gated: bool,
    /// Whether a token's gates are rescaled to sum to 1. By default they are, unless `top_k` is 1.
    pub normalize: Option<bool>,
    /// The inner width of an expert that every token uses, if there is one.
    pub shared_hidden: Option<usize>,
    /// The weight of the load-balancing loss. That loss is `top_k` when the load is even.
    #[config(default = 0.01)]
    pub balance_loss: f64,
    /// The weight of the router's z-loss.
    pub z_loss: f64,
    /// How the router and the experts' first matrices are initialised.
    #[config(inherit)]
    pub init: Option<Init>,
    /// How the experts' second matrices are initialised.
    #[config(inherit)]
    pub output_init: Option<Init>,
}

impl MoeConfig {
    /// One expert as an MLP.
    #[doc(hidden)]
    pub fn expert(&self) -> MlpConfig {
        let Self { width, hidden, activation, gated, init, output_init, .. } = *self;
        MlpConfig { width, hidden, activation, gated, bias: Some(false), init, output_init }
    }

    pub(super) fn specs(&self) -> Result<(RouterSpec, ExpertsSpec)> {
        let &Self { width, experts, top_k, .. } = self;
        let expert = self.expert();
        let hidden = expert.hidden_width();
        let normalize = self.normalize.unwrap_or(top_k > 1);
        limits::sizes(&[("width", width), ("experts", experts), ("top_k", top_k), ("hidden", hidden)])?;
        limits::non_negative(&[("balance_loss", self.balance_loss), ("z_loss", self.z_loss)])?;
        ensure!(top_k <= experts, "`top_k` ({top_k}) must not be more than `experts` ({experts})");
        ensure!(
            top_k > 1 || !normalize,
            "with `top_k` 1 a normalised gate is always 1, so the router would never learn; set `normalize` to false"
        );
        Ok((
            RouterSpec { experts, top_k, normalize },
            ExpertsSpec {
                experts,
                top_k,
                width,
                hidden,
                activation: expert.activation_spec(),
                math: Math::default(),
            },
        ))
    }
}
