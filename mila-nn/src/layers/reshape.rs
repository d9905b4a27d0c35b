//! Layers that change no value.

use anyhow::{Context, Result, ensure};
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
    #[serde(alias = "start_dim")]
    pub from: usize,
    /// The last dimension to be joined. A negative one counts from the end.
    #[config(default = -1)]
    pub end_dim: isize,
}

/// Joins dimensions into one: `[batch, 28, 28]` gives `[batch, 784]`.
///
/// # Shapes
///
/// - input: any, with more than `from` dimensions
/// - output: the same, with the product of the dimensions from `from` to `end_dim` in their place
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
pub struct Flatten {
    device: Device,
    config: FlattenConfig,
}

impl Flatten {
    fn output(&self, input: Shape) -> Result<Shape> {
        let FlattenConfig { from, end_dim } = self.config;
        ensure!(from < input.len(), "Flatten: the input {input} has no dimension {from}; they count from 0");
        let last = if end_dim < 0 { input.len().checked_add_signed(end_dim) } else { Some(end_dim as usize) };
        let last = last.filter(|last| (from..input.len()).contains(last));
        let last = last.with_context(|| {
            format!("Flatten: `end_dim` {end_dim} is not a dimension of {input} from {from} on")
        })?;
        Shape::joined(&[
            &input[..from],
            &[Shape::try_from(&input[from..=last])?.elements()],
            &input[last + 1..],
        ])
    }

    fn make_plan(&mut self, input: Shape, _: &mut Planner) -> Result<Shape> {
        self.output(input)
    }
}

#[component]
impl Component for Flatten {
    type Config = FlattenConfig;

    fn declare(config: FlattenConfig, device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), config })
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

    fn output_for(&mut self, input: Shape, _: [Shape; 2]) -> Result<Shape> {
        self.output(input)
    }

    super::positionless!();
}
