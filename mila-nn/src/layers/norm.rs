//! LayerNorm and RMSNorm.

use anyhow::Result;
use mila_core::ops::{Affine, NormSpec, Op};
use mila_core::{Device, Gradient, Shape, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::unfrozen_grad;
use crate::json::is_unset;
use crate::registry::fill;
use crate::{Component, Init, Layer, Module, Parameter, Planner, Site, Visitor, limits};

const EPSILON: f64 = 1e-5;

/// The settings of a [`LayerNorm`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LayerNormConfig {
    /// The last dimension. In a model, 0 is the model's width.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// Added to the variance.
    pub epsilon: f64,
    /// Whether there is a learned `weight`.
    pub gain: bool,
    /// Whether there is a learned `bias`. By default the model decides; alone, there is one.
    pub bias: Option<bool>,
}

impl LayerNormConfig {
    /// With a gain, and an epsilon of 1e-5.
    pub fn new(width: usize) -> Self {
        Self { width, epsilon: EPSILON, gain: true, bias: None }
    }
}

impl Default for LayerNormConfig {
    fn default() -> Self {
        Self::new(0)
    }
}

/// The settings of an [`RmsNorm`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RmsNormConfig {
    /// The last dimension. In a model, 0 is the model's width.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// Added to the mean square.
    pub epsilon: f64,
    /// Whether there is a learned `weight`.
    pub gain: bool,
}

impl RmsNormConfig {
    /// With a gain, and an epsilon of 1e-5.
    pub fn new(width: usize) -> Self {
        Self { width, epsilon: EPSILON, gain: true }
    }
}

impl Default for RmsNormConfig {
    fn default() -> Self {
        Self::new(0)
    }
}

/// What the two norms have in common.
#[derive(Clone)]
struct Norm {
    device: Device,
    weight: Option<Parameter>,
    bias: Option<Parameter>,
    op: Op<NormSpec>,
}

fn values(parameter: &Option<Parameter>) -> Result<Option<Tensor>> {
    parameter.as_ref().map(Parameter::dense).transpose()
}

impl Norm {
    fn new(
        centred: bool,
        width: usize,
        epsilon: f64,
        gain: bool,
        bias: bool,
        device: &Device,
    ) -> Result<Self> {
        limits::sizes(&[("width", width)])?;
        limits::positive(&[("epsilon", epsilon)])?;
        Ok(Self {
            device: device.clone(),
            weight: gain.then(|| Parameter::new([width], Init::ONES, device)),
            bias: bias.then(|| Parameter::new([width], Init::ZEROS, device)),
            op: Op::new(NormSpec { centred, epsilon, width, groups: 1, offset: 0, stride: width }),
        })
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.default_device(&self.device);
        visitor.optional_parameter("weight", &self.weight);
        visitor.optional_parameter("bias", &self.bias);
        visitor.operation(&self.op);
    }

    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let op = self.op.forward(input, output)?;
        let gain = values(&self.weight)?;
        let bias = values(&self.bias)?;
        op.forward(input, Affine { gain: gain.as_ref(), bias: bias.as_ref() }, output)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let op = self.op.backward(input, output_grad)?;
        let gain = values(&self.weight)?;
        let mut gain_grad = unfrozen_grad(&self.weight)?;
        let mut bias_grad = unfrozen_grad(&self.bias)?;
        let grads = Affine { gain: gain_grad.as_deref_mut(), bias: bias_grad.as_deref_mut() };
        op.backward(input, gain.as_ref(), output_grad, grads, input_grad)
    }
}

/// `(x - mean) / sqrt(variance + epsilon) * weight + bias`, over the last dimension.
///
/// ```
/// use mila::nn::{LayerNorm, LayerNormConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut norm = LayerNorm::new(LayerNormConfig::new(2), &device)?;
/// let mut out = norm.build([1, 2])?.new_output()?;
/// norm.forward(&Tensor::from_slice(&[1f32, 5.0], [1, 2], &device)?, &mut out)?;
/// let y = out.to_vec::<f32>()?;
/// assert!((y[0] + 1.0).abs() < 1e-4 && (y[1] - 1.0).abs() < 1e-4);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct LayerNorm(Norm);

impl Component for LayerNorm {
    type Config = LayerNormConfig;

    fn declare(config: LayerNormConfig, device: &Device) -> Result<Self> {
        Norm::new(true, config.width, config.epsilon, config.gain, config.bias.unwrap_or(true), device)
            .map(Self)
    }

    fn inherit(config: &mut LayerNormConfig, site: &Site) {
        fill(&mut config.width, site.width);
        config.bias = config.bias.or(site.bias);
    }

    fn shrink(config: &mut LayerNormConfig) {
        config.width = 0;
    }
}

/// `x / sqrt(mean(x^2) + epsilon) * weight`, over the last dimension.
///
/// ```
/// use mila::nn::{RmsNorm, RmsNormConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut norm = RmsNorm::new(RmsNormConfig::new(2), &device)?;
/// let mut out = norm.build([1, 2])?.new_output()?;
/// norm.forward(&Tensor::from_slice(&[1f32, 7.0], [1, 2], &device)?, &mut out)?;
/// let y = out.to_vec::<f32>()?;
/// assert!((y[0] - 0.2).abs() < 1e-4 && (y[1] - 1.4).abs() < 1e-4);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct RmsNorm(Norm);

impl RmsNorm {
    /// Normalises `heads` heads from column `offset` of rows that are `stride` wide, and leaves the rest.
    pub(crate) fn over_heads(mut self, heads: usize, offset: usize, stride: usize) -> Self {
        self.0.op.spec = NormSpec { groups: heads, offset, stride, ..self.0.op.spec };
        self
    }
}

impl Component for RmsNorm {
    type Config = RmsNormConfig;

    fn declare(config: RmsNormConfig, device: &Device) -> Result<Self> {
        Norm::new(false, config.width, config.epsilon, config.gain, false, device).map(Self)
    }

    fn inherit(config: &mut RmsNormConfig, site: &Site) {
        fill(&mut config.width, site.width);
    }

    fn shrink(config: &mut RmsNormConfig) {
        config.width = 0;
    }
}

macro_rules! norm_layer {
    ($norm:ty, $kind:literal) => {
        impl Module for $norm {
            fn kind(&self) -> &'static str {
                $kind
            }

            fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
                self.0.visit(visitor);
            }

            fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
                planner.operation(&mut self.0.op, input)
            }
        }

        impl Layer for $norm {
            fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
                self.0.forward(input, output)
            }

            fn backward(
                &mut self,
                input: &Tensor,
                output_grad: &Tensor,
                input_grad: Gradient<'_>,
            ) -> Result<()> {
                self.0.backward(input, output_grad, input_grad)
            }

            super::positionless!();
        }
    };
}

norm_layer!(LayerNorm, "layer_norm");
norm_layer!(RmsNorm, "rms_norm");
