//! An activation function as a layer.

use anyhow::Result;
use mila_core::ops::{ActivationSpec, Op};
use mila_core::{ActivationFunction, Device, Gradient, Shape, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Component, Layer, Module, Planner, Visitor};

/// The settings of an [`Activation`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ActivationConfig {
    /// Which function. The default is the exact GELU.
    pub function: ActivationFunction,
    /// Whether the input is `[gate | up]` and the output `f(gate) * up`, at half the width.
    pub gated: bool,
}

impl ActivationConfig {
    /// `function`, on each element.
    pub fn new(function: ActivationFunction) -> Self {
        Self { function, gated: false }
    }
}

impl Default for ActivationConfig {
    fn default() -> Self {
        Self::new(ActivationFunction::Gelu)
    }
}

/// A function of each element.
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
#[derive(Clone)]
pub struct Activation {
    device: Device,
    op: Op<ActivationSpec>,
}

impl Component for Activation {
    type Config = ActivationConfig;

    fn declare(ActivationConfig { function, gated }: ActivationConfig, device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), op: Op::new(ActivationSpec { function, gated }) })
    }
}

impl Module for Activation {
    fn kind(&self) -> &'static str {
        "activation"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.default_device(&self.device);
        visitor.operation(&self.op);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        planner.operation(&mut self.op, input)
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
