//! Losses whose targets are floats of the input's shape.

use anyhow::{Result, ensure};
use mila_core::lazy::LazyTensor;
use mila_core::{Device, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::macros::formulas;
use crate::{Init, LossFormula, Module, Parameter, Trace, config, limits};

/// What a loss makes of its terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean, as `[1]`.
    #[default]
    Mean,
    /// Their sum, as `[1]`.
    Sum,
    /// Their sum over the size of the first axis, as `[1]`. For `KlDivLoss`, this is the mean KL divergence.
    BatchMean,
    /// The terms themselves.
    None,
}

impl Reduction {
    pub(super) fn of(self, terms: LazyTensor) -> Result<LazyTensor> {
        match self {
            Self::Mean => terms.mean(None),
            Self::Sum => terms.sum(None),
            Self::BatchMean => terms.sum(None)? / terms.shape().first().map_or(1.0, |&batch| batch as f64),
            Self::None => Ok(terms),
        }
    }
}

/// The settings of an `L1Loss` or an `MseLoss`.
#[config(new(reduction))]
#[derive(JsonSchema)]
pub struct LossConfig {
    /// What it makes of its terms.
    pub reduction: Reduction,
}

/// The settings of a `HuberLoss`.
#[config]
#[derive(JsonSchema)]
pub struct HuberLossConfig {
    /// What it makes of its terms.
    pub reduction: Reduction,
    /// The error from which it is linear.
    #[config(default = 1.0)]
    pub delta: f64,
}

/// The settings of a `SmoothL1Loss`.
#[config]
#[derive(JsonSchema)]
pub struct SmoothL1LossConfig {
    /// What it makes of its terms.
    pub reduction: Reduction,
    /// The error from which it is linear.
    #[config(default = 1.0)]
    pub beta: f64,
}

/// The settings of a `KlDivLoss`.
#[config]
#[derive(JsonSchema)]
pub struct KlDivLossConfig {
    /// What it makes of its terms.
    pub reduction: Reduction,
    /// Whether the targets are logarithms, as the input is.
    pub log_target: bool,
}

/// Half the square of an `error` of up to `delta`, and a straight line from there.
fn huber(error: &LazyTensor, delta: f64) -> Result<LazyTensor> {
    let size = error.abs();
    size.lt(delta)?.where_((error.square() * 0.5)?, ((&size - delta / 2.0)? * delta)?)
}

formulas! {
    /// `|input - target|`
    L1Loss(LossConfig { reduction }) => |input, targets| reduction.of((input - targets)?.abs());

    /// `(input - target)^2`
    MseLoss(LossConfig { reduction }) => |input, targets| reduction.of((input - targets)?.square());

    /// Half the squared error up to `delta`, and from there a line with the slope `delta`.
    HuberLoss(HuberLossConfig { reduction, delta }) where limits::positive(&[("delta", delta)])
        => |input, targets| reduction.of(huber(&(input - targets)?, delta)?);

    /// A [`HuberLoss`] over `beta`, so that its line has the slope 1.
    SmoothL1Loss(SmoothL1LossConfig { reduction, beta }) where limits::non_negative(&[("beta", beta)]) => |input, targets| {
        let error = (input - targets)?;
        reduction.of(if beta == 0.0 { error.abs() } else { (huber(&error, beta)? / beta)? })
    };

    /// `target * (ln target - input)`, where the input is log-probabilities.
    KlDivLoss(KlDivLossConfig { reduction, log_target }) => |input, targets| {
        let (p, ln_p) = if log_target { (targets.exp(), targets.clone()) } else { (targets.clone(), targets.ln()) };
        reduction.of(p.eq(0)?.where_(0, (&p * (ln_p - input)?)?)?)
    };
}

/// A buffer of the `weights` that a config lists under `key`, if it does.
pub(super) fn listed(key: &str, weights: &Option<Vec<f64>>, device: &Device) -> Result<Option<Parameter>> {
    let Some(weights) = weights else { return Ok(None) };
    ensure!(!weights.is_empty(), "`{key}` is empty; give it numbers, or leave it out");
    limits::non_negative(&Vec::from_iter(weights.iter().map(|&weight| (key, weight))))?;
    let buffer = Parameter::new([weights.len()], Init::ONES, device);
    buffer.bind(Tensor::from_fn([weights.len()], buffer.spec().dtype, device, |index| weights[index])?)?;
    Ok(Some(buffer))
}

/// `terms` times the `weights` of their last axis, if there are any.
fn weighted(terms: LazyTensor, weights: &Option<Parameter>, trace: &Trace) -> Result<LazyTensor> {
    let Some(weights) = weights else { return Ok(terms) };
    &terms * trace.parameter(weights)?.broadcast(terms.shape())?
}

/// The settings of a `BceLoss`.
#[config]
#[derive(JsonSchema)]
pub struct BceLossConfig {
    /// A weight for each index of the last axis.
    #[config(into)]
    pub weight: Option<Vec<f64>>,
    /// What it makes of its terms.
    pub reduction: Reduction,
}

/// Binary cross-entropy of probabilities: `-target * ln(input) - (1 - target) * ln(1 - input)`. Each logarithm is at
/// least -100. An input outside 0 to 1 gives NaN.
#[derive(Clone, Debug, Module)]
pub struct BceLoss {
    #[module(buffer, persistent = false)]
    weight: Option<Parameter>,
    config: BceLossConfig,
}

impl LossFormula for BceLoss {
    type Config = BceLossConfig;

    fn declare(config: BceLossConfig, device: &Device) -> Result<Self> {
        Ok(Self { weight: listed("weight", &config.weight, device)?, config })
    }

    fn forward(&self, input: &LazyTensor, targets: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let p = input.detach();
        let value =
            (((targets - 1)? * (-&p).ln_1p().maximum(-100)?)? - (targets * p.ln().maximum(-100)?)?)?;
        // The bounded logarithms are flat at 0 and 1, where a wrong answer must still be pushed back.
        let slope = ((&p - targets)? / (&p * (1 - &p)?)?.maximum(1e-12)?)?;
        let terms = (value + (slope * (input - &p)?)?)?;
        self.config.reduction.of(weighted(terms, &self.weight, trace)?)
    }
}

/// The settings of a `BceWithLogitsLoss`.
#[config]
#[derive(JsonSchema)]
pub struct BceWithLogitsLossConfig {
    /// A weight for each index of the last axis.
    #[config(into)]
    pub weight: Option<Vec<f64>>,
    /// What it makes of its terms.
    pub reduction: Reduction,
    /// For each index of the last axis, a weight of the positive targets.
    #[config(into)]
    pub pos_weight: Option<Vec<f64>>,
}

/// A [`BceLoss`] of `sigmoid(input)`, which is exact for large logits.
#[derive(Clone, Debug, Module)]
pub struct BceWithLogitsLoss {
    #[module(buffer, persistent = false)]
    weight: Option<Parameter>,
    #[module(buffer, persistent = false)]
    pos_weight: Option<Parameter>,
    config: BceWithLogitsLossConfig,
}

impl LossFormula for BceWithLogitsLoss {
    type Config = BceWithLogitsLossConfig;

    fn declare(config: BceWithLogitsLossConfig, device: &Device) -> Result<Self> {
        let pos_weight = listed("pos_weight", &config.pos_weight, device)?;
        Ok(Self { weight: listed("weight", &config.weight, device)?, pos_weight, config })
    }

    fn forward(&self, input: &LazyTensor, targets: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let positive = weighted((targets * (-input).softplus()?)?, &self.pos_weight, trace)?;
        let negative = ((1 - targets)? * input.softplus()?)?;
        self.config.reduction.of(weighted((positive + negative)?, &self.weight, trace)?)
    }
}
