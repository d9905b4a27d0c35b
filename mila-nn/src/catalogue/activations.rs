//! Activation functions. At a kink, each has PyTorch's gradient.

use anyhow::{Result, ensure};
use mila_core::Device;
use mila_core::lazy::LazyTensor;
use schemars::JsonSchema;

use super::macros::formulas;
use super::norms::per_channel;
use crate::{Formula, Init, Module, NoSettings, Parameter, Trace, config, limits};

/// The settings of an `Elu` or a `Celu`.
#[config(new(alpha))]
#[derive(JsonSchema)]
pub struct EluConfig {
    /// How far below zero it goes.
    #[config(default = 1.0)]
    pub alpha: f64,
}

/// The settings of a `Hardshrink` or a `Softshrink`.
#[config(new(lambd))]
#[derive(JsonSchema)]
pub struct ShrinkConfig {
    /// The magnitude up to which it gives zero.
    #[config(default = 0.5)]
    pub lambd: f64,
}

/// The settings of a `Hardtanh`.
#[config(new(min_val, max_val))]
#[derive(JsonSchema)]
pub struct HardtanhConfig {
    /// The least output.
    #[config(default = -1.0)]
    pub min_val: f64,
    /// The largest output.
    #[config(default = 1.0)]
    pub max_val: f64,
}

/// The settings of a `LeakyRelu`.
#[config(new(negative_slope))]
#[derive(JsonSchema)]
pub struct LeakyReluConfig {
    /// The slope below zero.
    #[config(default = 0.01)]
    pub negative_slope: f64,
}

/// The settings of a `Softmin`.
#[config(new(dim))]
#[derive(JsonSchema)]
pub struct SoftminConfig {
    /// The axis along which the outputs sum to 1. With one or two axes, the default is the last.
    pub dim: Option<isize>,
}

/// The settings of a `Softplus`.
#[config]
#[derive(JsonSchema)]
pub struct SoftplusConfig {
    /// The sharpness of the bend.
    #[config(default = 1.0)]
    pub beta: f64,
    /// Where `beta * x` is above this, it gives `x`.
    #[config(default = 20.0)]
    pub threshold: f64,
}

/// The settings of a `Threshold`.
#[config(new(threshold, value))]
#[derive(JsonSchema)]
pub struct ThresholdConfig {
    /// The largest input that is replaced.
    pub threshold: f64,
    /// What replaces it.
    pub value: f64,
}

/// The settings of a `Glu`, a `GeGlu`, a `ReGlu` or a `SwiGlu`.
#[config(new(dim))]
#[derive(JsonSchema)]
pub struct GluConfig {
    /// The axis that is cut into the halves `a` and `b`.
    #[config(default = -1)]
    pub dim: isize,
}

const SELU_ALPHA: f64 = 1.673_263_242_354_377_3;
const SELU_SCALE: f64 = 1.050_700_987_355_480_5;

/// `x` above zero, and else `alpha * (e^(x / stretch) - 1)`.
fn elu(x: &LazyTensor, alpha: f64, stretch: f64) -> Result<LazyTensor> {
    let is_positive = x.gt(0)?;
    // An exponential that overflowed would make the gradient NaN, even where it is not chosen.
    let negative = is_positive.where_(0, x)?;
    is_positive.where_(x, ((negative * stretch.recip())?.exp_m1() * alpha)?)
}

/// Like `clamp`, with no gradient at the bounds.
fn hardtanh(x: &LazyTensor, low: f64, high: f64) -> Result<LazyTensor> {
    x.le(low)?.where_(low, x.ge(high)?.where_(high, x)?)
}

fn hardsigmoid(x: &LazyTensor) -> Result<LazyTensor> {
    (hardtanh(x, -3.0, 3.0)? + 3)? * (1.0 / 6.0)
}

/// `a * gate(b)`, of the halves along `axis`.
fn gated(x: &LazyTensor, axis: isize, gate: fn(&LazyTensor) -> Result<LazyTensor>) -> Result<LazyTensor> {
    let [a, b] = x.chunk(axis)?;
    a * gate(&b)?
}

formulas! {
    /// `x` above zero, and else `alpha * (e^(x / alpha) - 1)`.
    Celu(EluConfig { alpha }) where limits::positive(&[("alpha", alpha.abs())]) => |x| elu(x, alpha, alpha);

    /// `x` above zero, and else `alpha * (e^x - 1)`.
    Elu(EluConfig { alpha }) => |x| elu(x, alpha, 1.0);

    /// An ELU with the scales of Klambauer et al., 2017, "Self-Normalizing Neural Networks" (arXiv:1706.02515).
    Selu(NoSettings {}) => |x| elu(x, SELU_ALPHA, 1.0)? * SELU_SCALE;

    /// 0 where `|x| <= lambd`, and else `x`.
    Hardshrink(ShrinkConfig { lambd }) => |x| x.abs().le(lambd)?.where_(0, x);

    /// `x / 6 + 1 / 2`, within 0 and 1.
    Hardsigmoid(NoSettings {}) => |x| hardsigmoid(x);

    /// `x * hardsigmoid(x)`
    Hardswish(NoSettings {}) => |x| x * hardsigmoid(x)?;

    /// `x`, within `min_val` and `max_val`.
    Hardtanh(HardtanhConfig { min_val, max_val })
        where limits::ordered([("min_val", min_val), ("max_val", max_val)])
        => |x| hardtanh(x, min_val, max_val);

    /// `x` above zero, and else `negative_slope * x`.
    LeakyRelu(LeakyReluConfig { negative_slope }) => |x| x.gt(0)?.where_(x, (x * negative_slope)?);

    /// `ln sigmoid(x)`
    LogSigmoid(NoSettings {}) => |x| Ok(-(-x).softplus()?);

    /// `x * tanh(softplus(x))`
    Mish(NoSettings {}) => |x| x * x.softplus()?.tanh();

    /// `x`, within 0 and 6.
    Relu6(NoSettings {}) => |x| hardtanh(x, 0.0, 6.0);

    /// `softmax(-x)`
    Softmin(SoftminConfig { dim }) => |x| {
        // PyTorch would guess one of the first two axes, and has deprecated that.
        ensure!(dim.is_some() || x.shape().len() <= 2, "give the `dim` along which the outputs sum to 1, such as -1");
        (-x).softmax(dim.unwrap_or(-1))
    };

    /// `ln(1 + e^(beta * x)) / beta`
    Softplus(SoftplusConfig { beta, threshold }) where limits::positive(&[("beta", beta.abs())]) => |x| {
        let sharp = (x * beta)?;
        sharp.gt(threshold)?.where_(x, (sharp.softplus()? / beta)?)
    };

    /// `x`, moved towards zero by up to `lambd`.
    Softshrink(ShrinkConfig { lambd }) where limits::non_negative(&[("lambd", lambd)])
        => |x| x - x.clamp(-lambd, lambd)?;

    /// `x / (1 + |x|)`
    Softsign(NoSettings {}) => |x| x / (x.abs() + 1)?;

    /// `x` above `threshold`, and else `value`.
    Threshold(ThresholdConfig { threshold, value }) => |x| x.le(threshold)?.where_(value, x);

    /// `a * sigmoid(b)`, of the input's two halves.
    Glu(GluConfig { dim }) => |x| gated(x, dim, |b| Ok(b.sigmoid()));

    /// `a * gelu(b)`, of the input's two halves.
    #[module(kind = "geglu")]
    GeGlu(GluConfig { dim }) => |x| gated(x, dim, LazyTensor::gelu);

    /// `a * relu(b)`, of the input's two halves.
    #[module(kind = "reglu")]
    ReGlu(GluConfig { dim }) => |x| gated(x, dim, LazyTensor::relu);

    /// `a * silu(b)`, of the input's two halves. A gated [`Activation`](crate::Activation) has its gate first instead.
    #[module(kind = "swiglu")]
    SwiGlu(GluConfig { dim }) => |x| gated(x, dim, LazyTensor::silu);
}

/// The settings of a `Prelu`.
#[config(new(num_parameters))]
#[derive(JsonSchema)]
pub struct PreluConfig {
    /// 1, or the size of the input's axis 1, which then has a slope for each channel.
    #[config(default = 1)]
    pub num_parameters: usize,
    /// The slope at the start.
    #[config(default = 0.25)]
    pub init: f64,
}

/// `x` above zero, and else `weight * x`.
#[derive(Clone, Debug, Module)]
pub struct Prelu {
    weight: Parameter,
}

impl Formula for Prelu {
    type Config = PreluConfig;

    fn declare(PreluConfig { num_parameters, init }: PreluConfig, device: &Device) -> Result<Self> {
        limits::sizes(&[("num_parameters", num_parameters)])?;
        ensure!(init.is_finite(), "`init` must be finite, got {init}");
        Ok(Self { weight: Parameter::new([num_parameters], Init::Constant { value: init }, device) })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let weight = trace.parameter(&self.weight)?;
        let slope = if weight.size(0)? == 1 { weight.squeeze(0)? } else { per_channel(&weight, x)? };
        x.gt(0)?.where_(x, (x * slope)?)
    }
}
