//! Layers that change no value.

use anyhow::{Result, ensure};
use mila_core::{Device, Gradient, Shape, Tensor};
use schemars::JsonSchema;

use crate::{Component, Layer, Module, NoSettings, Planner, component, config};

/// Copies its input: a placeholder for a layer that is left out.
///
/// # Shapes
///
/// - input: any
/// - output: the same
#[derive(Clone, Module)]
#[module(chain())]
pub struct Identity {
    device: Device,
}

impl Identity {
    /// It runs on `device`, unless the tree around it has tensors elsewhere.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone() }
    }
}

impl Component for Identity {
    type Config = NoSettings;

    fn declare(_: NoSettings, device: &Device) -> Result<Self> {
        Ok(Self::new(device))
    }
}

impl Layer for Identity {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        output.copy_from(input)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        output_grad.expect_shape("an output gradient", input.shape())?;
        input_grad.put_scaled(output_grad, 1.0)
    }

    super::positionless!();
}

/// The settings of a [`Flatten`].
#[config(new(from))]
#[derive(JsonSchema)]
pub struct FlattenConfig {
    /// The first dimension to be joined. The default, 1, keeps the batch.
    #[config(default = 1)]
    pub from: usize,
}

/// Joins the last dimensions into one: `[batch, 28, 28]` gives `[batch, 784]`.
///
/// # Shapes
///
/// - input: any, with more than `from` dimensions
/// - output: the first `from` dimensions, and then one that is the product of the rest
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
pub struct Flatten {
    device: Device,
    from: usize,
}

impl Flatten {
    fn output(&self, input: Shape) -> Result<Shape> {
        let from = self.from;
        ensure!(from < input.len(), "Flatten: the input {input} has no dimension {from}; they count from 0");
        Ok(Shape::try_from(&input[..=from])?.with_width(Shape::try_from(&input[from..])?.elements()))
    }

    fn make_plan(&mut self, input: Shape, _: &mut Planner) -> Result<Shape> {
        self.output(input)
    }
}

#[component]
impl Component for Flatten {
    type Config = FlattenConfig;

    fn declare(FlattenConfig { from }: FlattenConfig, device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), from })
    }
}

impl Layer for Flatten {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let shape = self.output(input.shape())?;
        output.copy_from(input)?;
        output.fit(shape)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        output_grad.expect_shape("an output gradient", self.output(input.shape())?)?;
        let mut grad = output_grad.clone();
        grad.fit(input.shape())?;
        input_grad.put_scaled(&grad, 1.0)
    }

    super::positionless!();
}
