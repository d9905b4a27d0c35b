//! The settings of a mixture of experts.

use anyhow::{Result, ensure};
use mila_core::ActivationFunction;
use mila_core::ops::{ExpertsSpec, Math, RouterSpec};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::is_unset;
use crate::{Init, MlpConfig, limits};

/// The settings of a [`Moe`](crate::Moe).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MoeConfig {
    /// The input's and the output's width. In a model, 0 is the model's.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// How many experts there are.
    pub experts: usize,
    /// How many each token uses.
    pub top_k: usize,
    /// Each expert's inner width. The default is an MLP's.
    pub hidden: Option<usize>,
    /// By default SiLU, or if not gated GELU.
    pub activation: Option<ActivationFunction>,
    /// Whether the experts are gated MLPs.
    pub gated: bool,
    /// Whether a token's gates are rescaled to sum to 1. By default they are, unless `top_k` is 1.
    pub normalize: Option<bool>,
    /// The inner width of an expert that every token uses, if there is one.
    pub shared_hidden: Option<usize>,
    /// The weight of the balance loss, which is `top_k` when the load is even.
    pub balance_loss: f64,
    /// The weight of the router's z-loss.
    pub z_loss: f64,
    /// How the router and the experts' first matrices start.
    pub init: Option<Init>,
    /// How the experts' second matrices start.
    pub output_init: Option<Init>,
}

impl MoeConfig {
    /// Gated experts with SiLU, and a balance loss of weight 0.01.
    pub fn new(width: usize, hidden: usize, experts: usize, top_k: usize) -> Self {
        Self { width, hidden: Some(hidden), experts, top_k, ..Self::default() }
    }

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

impl Default for MoeConfig {
    fn default() -> Self {
        Self {
            width: 0,
            experts: 8,
            top_k: 2,
            hidden: None,
            activation: None,
            gated: true,
            normalize: None,
            shared_hidden: None,
            balance_loss: 0.01,
            z_loss: 0.0,
            init: None,
            output_init: None,
        }
    }
}
