//! The settings of the optimizers.

use anyhow::{Result, ensure};
use mila_core::ops::Rule;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits;

/// An optimizer and its settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerConfig {
    /// Adam with decoupled weight decay (Loshchilov and Hutter, 2017, arXiv:1711.05101).
    AdamW(AdamWConfig),
    /// Orthogonalised momentum for the hidden matrices, and AdamW for the rest.
    Muon(MuonConfig),
    /// Stochastic gradient descent.
    Sgd(SgdConfig),
}

/// The settings of AdamW.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AdamWConfig {
    /// The peak learning rate.
    pub lr: f64,
    /// The decay of the first and the second moment.
    pub betas: [f64; 2],
    /// Added to the denominator.
    pub epsilon: f64,
    /// The weight decay of tensors of two or more dimensions; gains and biases have none, unless a group says so.
    pub weight_decay: f64,
    /// Other settings for some parameters.
    pub groups: Vec<ParameterGroup>,
}

impl Default for AdamWConfig {
    fn default() -> Self {
        Self { lr: 1e-3, betas: [0.9, 0.99], epsilon: 1e-8, weight_decay: 0.1, groups: Vec::new() }
    }
}

/// The settings of Muon. AdamW takes embeddings, a model's head, routers and vectors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MuonConfig {
    /// The peak learning rate of the hidden matrices.
    pub lr: f64,
    /// The momentum of the hidden matrices: the share of their moment that each step keeps.
    pub momentum: f64,
    /// The Newton-Schulz iterations that make each update nearly orthogonal.
    pub iterations: usize,
    /// The decoupled weight decay of tensors of two or more dimensions under either rule.
    pub weight_decay: f64,
    /// The peak learning rate of the other parameters. The schedule scales it as it does `lr`.
    pub adamw_lr: f64,
    /// The decay of AdamW's first and second moment.
    pub betas: [f64; 2],
    /// Added to AdamW's denominator.
    pub epsilon: f64,
    /// More matrices for AdamW, such as a head of your own: dotted names, in which `*` is any text.
    pub exclude: Vec<String>,
    /// Other settings for some parameters, under either rule.
    pub groups: Vec<ParameterGroup>,
}

impl Default for MuonConfig {
    fn default() -> Self {
        Self {
            lr: 0.02,
            momentum: 0.95,
            iterations: 5,
            weight_decay: 0.0,
            adamw_lr: 3e-3,
            betas: [0.9, 0.99],
            epsilon: 1e-8,
            exclude: Vec::new(),
            groups: Vec::new(),
        }
    }
}

/// The settings of SGD. The default is plain: no momentum and no decay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SgdConfig {
    /// The peak learning rate.
    pub lr: f64,
    /// The share of the last update that is kept.
    pub momentum: f64,
    /// The weight decay of tensors of two or more dimensions, added to the gradient.
    pub weight_decay: f64,
    /// Other settings for some parameters.
    pub groups: Vec<ParameterGroup>,
}

impl Default for SgdConfig {
    fn default() -> Self {
        Self { lr: 0.01, momentum: 0.0, weight_decay: 0.0, groups: Vec::new() }
    }
}

/// Settings for the parameters whose names match. Where groups overlap, the later one wins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ParameterGroup {
    /// A dotted name, in which `*` is any text. In JSON the key is `match`.
    #[serde(rename = "match")]
    pub pattern: String,
    /// The group's peak learning rate. The schedule scales it as it does the optimizer's.
    pub lr: Option<f64>,
    /// The group's weight decay.
    pub weight_decay: Option<f64>,
}

impl ParameterGroup {
    /// A group that changes nothing yet.
    pub fn new(pattern: &str) -> Self {
        Self { pattern: pattern.into(), lr: None, weight_decay: None }
    }
}

/// The settings that every optimizer has.
pub(super) struct Common<'a> {
    pub lr: f64,
    pub weight_decay: f64,
    pub groups: &'a [ParameterGroup],
}

impl Default for OptimizerConfig {
    fn default() -> Self {
        Self::AdamW(AdamWConfig::default())
    }
}

impl OptimizerConfig {
    /// AdamW at this rate, with the other defaults.
    pub fn adamw(lr: f64) -> Self {
        Self::AdamW(AdamWConfig { lr, ..AdamWConfig::default() })
    }

    /// Muon at this rate, with the other defaults.
    pub fn muon(lr: f64) -> Self {
        Self::Muon(MuonConfig { lr, ..MuonConfig::default() })
    }

    /// Plain SGD at this rate.
    pub fn sgd(lr: f64) -> Self {
        Self::Sgd(SgdConfig { lr, ..SgdConfig::default() })
    }

    /// The peak learning rate.
    pub fn lr(&self) -> f64 {
        self.common().lr
    }

    pub(super) fn common(&self) -> Common<'_> {
        let (Self::AdamW(AdamWConfig { lr, weight_decay, groups, .. })
        | Self::Muon(MuonConfig { lr, weight_decay, groups, .. })
        | Self::Sgd(SgdConfig { lr, weight_decay, groups, .. })) = self;
        Common { lr: *lr, weight_decay: *weight_decay, groups }
    }

    /// Refuses numbers that are out of range.
    pub fn check(&self) -> Result<()> {
        self.rule()?;
        Ok(())
    }

    /// Checks every number, and gives the rule of the parameters that are not Muon's.
    pub(super) fn rule(&self) -> Result<Rule> {
        let Common { lr, weight_decay, groups } = self.common();
        limits::non_negative(&[("lr", lr), ("weight_decay", weight_decay)])?;
        for group in groups {
            limits::non_negative(&[
                ("groups.lr", group.lr.unwrap_or(0.0)),
                ("groups.weight_decay", group.weight_decay.unwrap_or(0.0)),
            ])?;
        }
        if let Self::Muon(MuonConfig { momentum, iterations, adamw_lr, .. }) = *self {
            limits::fractions(&[("momentum", momentum)])?;
            limits::non_negative(&[("adamw_lr", adamw_lr)])?;
            ensure!((1..=99).contains(&iterations), "`iterations` must be from 1 to 99, got {iterations}");
        }
        match *self {
            Self::AdamW(AdamWConfig { betas, epsilon, .. })
            | Self::Muon(MuonConfig { betas, epsilon, .. }) => {
                limits::fractions(&betas.map(|beta| ("betas", beta)))?;
                limits::positive(&[("epsilon", epsilon)])?;
                Ok(Rule::AdamW { betas, epsilon })
            }
            Self::Sgd(SgdConfig { momentum, .. }) => {
                limits::fractions(&[("momentum", momentum)])?;
                Ok(Rule::Sgd { momentum })
            }
        }
    }
}
