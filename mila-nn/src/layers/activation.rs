//! An activation function as a layer.

use anyhow::Result;
use mila_core::ops::{ActivationSpec, Op};
use mila_core::{ActivationFunction, Device, Gradient, Tensor};
use schemars::JsonSchema;

use crate::{Component, Layer, Module, component, config};

/// The settings of an [`Activation`].
#[config(new(function))]
#[derive(JsonSchema)]
pub struct ActivationConfig {
    /// The function to apply. The default is the exact GELU.
    #[config(default = ActivationFunction::Gelu)]
    pub function: ActivationFunction,
    /// Whether the input is `[gate | up]` and the output `f(gate) * up`, at half the width.
    pub gated: bool,
}

/// An activation function `f`, applied to each element, or as a gated linear unit (GLU).
///
/// GELU is from Hendrycks and Gimpel, 2016, "Gaussian Error Linear Units" (arXiv:1606.08415), and the gated forms from
/// Shazeer, 2020, "GLU Variants Improve Transformer" (arXiv:2002.05202).
///
/// # Shapes
///
/// - input: `[.., width]`
/// - output: `[.., width]`, or if gated `[.., width / 2]`
///
/// # Example
///
/// ```
/// use mila::nn::{Activation, ActivationConfig, ActivationFunction};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut relu = Activation::new(ActivationConfig::new(ActivationFunction::Relu), &device)?;
/// let mut y = relu.build([2])?.new_output()?;
/// relu.forward(&Tensor::from_slice(&[-1f32, 2.0], [2], &device)?, &mut y)?;
/// assert_eq!(y.to_vec::<f32>()?, [0.0, 2.0]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Module)]
#[module(chain(op))]
pub struct Activation {
    device: Device,
    op: Op<ActivationSpec>,
}

#[component]
impl Component for Activation {
    type Config = ActivationConfig;

    fn declare(ActivationConfig { function, gated }: ActivationConfig, device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), op: Op::new(ActivationSpec { function, gated }) })
    }
}

impl Layer for Activation {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        self.op.forward(input, output)?.forward(input, output)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        self.op.backward(input, output_grad)?.backward(input, output_grad, input_grad)
    }

    super::positionless!();
}
