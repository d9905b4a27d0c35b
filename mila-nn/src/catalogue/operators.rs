//! Functions of several tensors, which broadcast as in NumPy.

use anyhow::{Result, ensure};
use mila_core::Device;
use mila_core::lazy::LazyTensor;
use schemars::JsonSchema;

use super::macros::formulas;
use crate::{Module, NoSettings, OperatorFormula, Trace, config, limits};

/// The settings of an `Add` or a `Sub`.
#[config]
#[derive(JsonSchema)]
pub struct AddConfig {
    /// What the second input is multiplied by.
    #[config(default = 1.0)]
    pub alpha: f64,
}

/// The settings of a `Clamp`. It takes either bound, or both.
#[config(new(min, max))]
#[derive(JsonSchema)]
pub struct ClampConfig {
    /// The least output.
    pub min: Option<f64>,
    /// The largest output.
    pub max: Option<f64>,
}

/// The settings of a `CosineSimilarity`.
#[config]
#[derive(JsonSchema)]
pub struct CosineSimilarityConfig {
    /// The axis along which the vectors lie.
    #[config(default = 1)]
    pub dim: isize,
    /// The least that a vector's length counts as.
    #[config(default = 1e-8)]
    pub eps: f64,
}

/// The settings of a `PairwiseDistance`.
#[config]
#[derive(JsonSchema)]
pub struct PairwiseDistanceConfig {
    /// The degree of the norm.
    #[config(default = 2.0)]
    pub p: f64,
    /// What is added to each difference.
    #[config(default = 1e-6)]
    pub eps: f64,
    /// Whether the last axis stays, with size 1.
    pub keepdim: bool,
}

fn has_a_bound(min: Option<f64>, max: Option<f64>) -> Result<()> {
    ensure!(min.or(max).is_some(), "give `min`, `max` or both");
    Ok(())
}

/// `x` to a `power`, where `x` is not negative. At 0 the gradient is 0, though the slope may be infinite.
fn power_of_size(x: &LazyTensor, power: f64) -> Result<LazyTensor> {
    let is_zero = x.eq(0)?;
    is_zero.where_(0, is_zero.where_(1, x)?.pow(power)?)
}

formulas! {
    /// `a + alpha * b`
    Add(AddConfig { alpha }) => |[a, b]| a + (b * alpha)?;

    /// `a - alpha * b`
    Sub(AddConfig { alpha }) => |[a, b]| a - (b * alpha)?;

    /// `a * b`
    Mul(NoSettings {}) => |[a, b]| a * b;

    /// `a / b`
    Div(NoSettings {}) => |[a, b]| a / b;

    /// `a` to the power `b`.
    Pow(NoSettings {}) => |[a, b]| a.pow(b);

    /// The larger of `a` and `b`.
    Maximum(NoSettings {}) => |[a, b]| a.maximum(b);

    /// The smaller of `a` and `b`.
    Minimum(NoSettings {}) => |[a, b]| a.minimum(b);

    /// Its one input, within `min` and `max`.
    Clamp(ClampConfig { min, max }) where has_a_bound(min, max)
        => |x| x.clamp(min.unwrap_or(f64::NEG_INFINITY), max.unwrap_or(f64::INFINITY));

    /// The cosine between the vectors along `dim`, which the output lacks.
    CosineSimilarity(CosineSimilarityConfig { dim, eps }) where limits::positive(&[("eps", eps)]) => |[a, b]| {
        let product = (a * b)?;
        let length = |x: &LazyTensor| Ok::<_, anyhow::Error>(x.broadcast(product.shape())?.square().sum(dim)?.maximum(eps * eps)?.sqrt());
        (product.sum(dim)? / length(a)?)? / length(b)?
    };

    /// The `p`-norm of `a - b + eps` along the last axis.
    PairwiseDistance(PairwiseDistanceConfig { p, eps, keepdim }) where limits::positive(&[("p", p)]) => |[a, b]| {
        let powers = power_of_size(&((a - b)? + eps)?.abs(), p)?;
        let distance = power_of_size(&powers.sum_over(&[-1])?, p.recip())?;
        if keepdim { Ok(distance) } else { distance.squeeze(-1) }
    };
}

/// From an i32 `condition`, `a` and `b`: `a` where the condition is not zero, and elsewhere `b`.
#[derive(Clone, Debug, Module)]
#[non_exhaustive]
pub struct Where;

impl OperatorFormula<3> for Where {
    type Config = NoSettings;

    const TAKES_INTEGERS: [bool; 3] = [true, false, false];

    fn declare(_: NoSettings, _: &Device) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&self, [condition, a, b]: [&LazyTensor; 3], _: &Trace) -> Result<LazyTensor> {
        condition.where_(a, b)
    }
}
