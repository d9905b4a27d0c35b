//! LayerNorm and RMSNorm.

use anyhow::Result;
use mila_core::ops::{Affine, NormOp, NormSpec, Op};
use mila_core::{Device, Gradient, Tensor};
use schemars::JsonSchema;

use super::unfrozen_grad;
use crate::{Component, Init, Layer, Module, Parameter, component, config, limits};

/// The settings of a [`LayerNorm`].
#[config(new(width))]
#[derive(JsonSchema)]
pub struct LayerNormConfig {
    /// The last dimension. In a model, 0 is the model's width.
    #[config(inherit)]
    pub width: usize,
    /// Added to the variance.
    #[config(default = 1e-5)]
    pub epsilon: f64,
    /// Whether there is a learned `weight`.
    #[config(default = true)]
    pub gain: bool,
    /// Whether there is a learned `bias`. By default the model decides; alone, there is one.
    #[config(inherit)]
    pub bias: Option<bool>,
}

/// The settings of an [`RmsNorm`].
#[config(new(width))]
#[derive(JsonSchema)]
pub struct RmsNormConfig {
    /// The last dimension. In a model, 0 is the model's width.
    #[config(inherit)]
    pub width: usize,
    /// Added to the mean square.
    #[config(default = 1e-5)]
    pub epsilon: f64,
    /// Whether there is a learned `weight`.
    #[config(default = true)]
    pub gain: bool,
}

/// Checks a norm's settings, and gives the spec that normalises whole rows without subtracting their mean.
fn row_spec(width: usize, epsilon: f64) -> Result<NormSpec> {
    limits::sizes(&[("width", width)])?;
    limits::positive(&[("epsilon", epsilon)])?;
    Ok(NormSpec { centred: false, epsilon, width, groups: 1, offset: 0, stride: width })
}

/// The dense value of a parameter that may be absent.
fn values(parameter: &Option<Parameter>) -> Result<Option<Tensor>> {
    parameter.as_ref().map(Parameter::dense).transpose()
}

/// Calls `pass` with the gain, and with the gradients of those of the gain and the bias that train.
fn with_gradients(
    op: &mut Op<NormSpec>,
    [input, output_grad]: [&Tensor; 2],
    [gain, bias]: [&Option<Parameter>; 2],
    pass: impl FnOnce(&mut dyn NormOp, Option<&Tensor>, Affine<&mut Tensor>) -> Result<()>,
) -> Result<()> {
    let op = op.backward(input, output_grad)?;
    let value = values(gain)?;
    let mut gain_grad = unfrozen_grad(gain)?;
    let mut bias_grad = unfrozen_grad(bias)?;
    pass(op, value.as_ref(), Affine { gain: gain_grad.as_deref_mut(), bias: bias_grad.as_deref_mut() })
}

/// `(x - mean) / sqrt(variance + epsilon) * weight + bias`, over the last dimension.
///
/// See Ba, Kiros and Hinton, 2016, "Layer Normalization" (arXiv:1607.06450).
///
/// # Shapes
///
/// - input: `[.., width]`
/// - output: `[.., width]`
///
/// # Example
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
#[derive(Clone, Module)]
#[module(chain(op))]
pub struct LayerNorm {
    device: Device,
    weight: Option<Parameter>,
    bias: Option<Parameter>,
    op: Op<NormSpec>,
}

#[component]
impl Component for LayerNorm {
    type Config = LayerNormConfig;

    fn declare(config: LayerNormConfig, device: &Device) -> Result<Self> {
        Ok(Self {
            op: Op::new(NormSpec { centred: true, ..row_spec(config.width, config.epsilon)? }),
            device: device.clone(),
            weight: config.gain.then(|| Parameter::new([config.width], Init::ONES, device)),
            bias: config.bias.unwrap_or(true).then(|| Parameter::new([config.width], Init::ZEROS, device)),
        })
    }
}

impl Layer for LayerNorm {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let op = self.op.forward(input, output)?;
        let gain = values(&self.weight)?;
        let bias = values(&self.bias)?;
        op.forward(input, Affine { gain: gain.as_ref(), bias: bias.as_ref() }, output)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        with_gradients(&mut self.op, [input, output_grad], [&self.weight, &self.bias], |op, gain, grads| {
            op.backward(input, gain, output_grad, grads, input_grad)
        })
    }

    fn backward_onto(
        &mut self,
        input: &Tensor,
        output_grad: &Tensor,
        addend: &Tensor,
        sum: &mut Tensor,
    ) -> Result<()> {
        with_gradients(&mut self.op, [input, output_grad], [&self.weight, &self.bias], |op, gain, grads| {
            op.backward_onto(input, gain, output_grad, grads, addend, sum)
        })
    }

    super::positionless!();
}

/// `x / sqrt(mean(x^2) + epsilon) * weight`, over the last dimension.
///
/// See Zhang and Sennrich, 2019, "Root Mean Square Layer Normalization" (arXiv:1910.07467).
///
/// # Shapes
///
/// - input: `[.., width]`
/// - output: `[.., width]`
///
/// # Example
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
#[derive(Clone, Module)]
#[module(chain(op))]
pub struct RmsNorm {
    device: Device,
    weight: Option<Parameter>,
    op: Op<NormSpec>,
}

impl RmsNorm {
    /// For QK-norm: normalises `heads` heads from column `offset` of rows that are `stride` wide, and leaves the rest.
    pub(crate) fn over_heads(mut self, heads: usize, offset: usize, stride: usize) -> Self {
        self.op.spec = NormSpec { groups: heads, offset, stride, ..self.op.spec };
        self
    }
}

#[component]
impl Component for RmsNorm {
    type Config = RmsNormConfig;

    fn declare(config: RmsNormConfig, device: &Device) -> Result<Self> {
        Ok(Self {
            op: Op::new(row_spec(config.width, config.epsilon)?),
            device: device.clone(),
            weight: config.gain.then(|| Parameter::new([config.width], Init::ONES, device)),
        })
    }
}

impl Layer for RmsNorm {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let op = self.op.forward(input, output)?;
        op.forward(input, Affine { gain: values(&self.weight)?.as_ref(), bias: None }, output)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        with_gradients(&mut self.op, [input, output_grad], [&self.weight, &None], |op, gain, grads| {
            op.backward(input, gain, output_grad, grads, input_grad)
        })
    }

    fn backward_onto(
        &mut self,
        input: &Tensor,
        output_grad: &Tensor,
        addend: &Tensor,
        sum: &mut Tensor,
    ) -> Result<()> {
        with_gradients(&mut self.op, [input, output_grad], [&self.weight, &None], |op, gain, grads| {
            op.backward_onto(input, gain, output_grad, grads, addend, sum)
        })
    }

    super::positionless!();
}
