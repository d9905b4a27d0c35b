//! The gated short convolution.

use anyhow::Result;
use mila_core::ops::{ConvForm, ShortConvSpec};
use mila_core::{Device, Gradient, Position, Shape, Slot, Tensor};
use schemars::JsonSchema;

use super::causal_conv::CausalConv;
use super::{Linear, LinearConfig};
use crate::{Component, Init, Layer, Module, Named, Planner, component, config, limits};

/// The settings of a [`ShortConv`].
#[config(new(width))]
#[derive(JsonSchema)]
pub struct ShortConvConfig {
    /// The input's and the output's width. In a model, 0 is the model's.
    #[config(inherit)]
    pub width: usize,
    /// The tokens that the convolution covers, the present one included: from 2 to 64.
    #[config(default = 3)]
    pub kernel: usize,
    /// Whether the projections and the convolution have biases. By default the model decides; alone, they do.
    #[config(inherit)]
    pub bias: Option<bool>,
    /// How `in_proj` is initialised.
    #[config(inherit)]
    pub init: Option<Init>,
    /// How `out_proj` is initialised.
    #[config(inherit)]
    pub output_init: Option<Init>,
}

/// The gated short convolution, which takes attention's place in most layers of LFM2: `out_proj(c * conv(b * x))`.
///
/// The rows of `in_proj.weight` are those of `b`, then `c`, then `x`. The convolution is causal, and has a filter for each
/// channel: `conv.weight` is `[kernel, width]`. It sees nothing across a document boundary, and decodes from the last
/// `kernel - 1` tokens, which the [`KvCache`](mila_core::KvCache) keeps for each sequence.
///
/// The form is that of transformers' `Lfm2ShortConv`.
///
/// # Shapes
///
/// - input: `[batch, sequence, width]`
/// - output: `[batch, sequence, width]`
///
/// # Example
///
/// ```
/// use mila::nn::{ShortConv, ShortConvConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut conv = ShortConv::new(ShortConvConfig::new(8).with_kernel(4), &device)?;
/// assert_eq!(*conv.parameter_spec("conv.weight")?.shape, [4, 8]);
/// assert_eq!(*conv.build([2, 5, 8])?.output, [2, 5, 8]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
pub struct ShortConv {
    in_proj: Named<Linear>,
    conv: CausalConv,
    out_proj: Named<Linear>,
    /// `[batch, sequence, 3 * width]`
    projected: Slot,
    projected_grad: Slot,
    /// `[batch, sequence, width]`: the input of `out_proj`.
    mixed: Slot,
    mixed_grad: Slot,
}

#[component]
impl Component for ShortConv {
    type Config = ShortConvConfig;

    fn declare(config: ShortConvConfig, device: &Device) -> Result<Self> {
        let ShortConvConfig { width, kernel, bias, .. } = config;
        limits::sizes(&[("width", width)])?;
        let linear = |outputs, init| {
            Linear::declare(LinearConfig { inputs: width, outputs, bias, init }, device).map(Named::new)
        };
        let spec = ShortConvSpec { channels: width, kernel, form: ConvForm::Gated };
        Ok(Self {
            in_proj: linear(3 * width, config.init)?,
            conv: CausalConv::declare(spec, bias.unwrap_or(true), device)?,
            out_proj: linear(width, config.output_init)?,
            projected: Slot::default(),
            projected_grad: Slot::default(),
            mixed: Slot::default(),
            mixed_grad: Slot::default(),
        })
    }
}

impl ShortConv {
    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let projected = planner.child("in_proj", &mut self.in_proj, input)?;
        let mixed = planner.child("conv", &mut self.conv, projected)?;
        self.projected = planner.saved(projected);
        self.projected_grad = planner.backward_scratch(projected);
        self.mixed = planner.saved(mixed);
        self.mixed_grad = planner.backward_scratch(mixed);
        planner.child("out_proj", &mut self.out_proj, mixed)
    }
}

impl Layer for ShortConv {
    super::through_run!();

    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        let spec = self.conv.spec();
        let mut projected = self.projected.fresh(input.shape().with_width(spec.stride()))?;
        let mut mixed = self.mixed.fresh(input.shape().with_width(spec.channels))?;
        self.in_proj.forward(input, &mut projected)?;
        self.conv.run(&projected, &mut mixed, position)?;
        self.out_proj.run(&mixed, residual, output, None)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let projected = self.projected.kept()?;
        let mixed = self.mixed.kept()?;
        let mut projected_grad = self.projected_grad.fresh(projected.shape())?;
        let mut mixed_grad = self.mixed_grad.fresh(mixed.shape())?;
        self.out_proj.backward(&mixed, output_grad, Gradient::Overwrite(&mut mixed_grad))?;
        self.conv.backward(&projected, &mixed_grad, &mut projected_grad)?;
        self.in_proj.backward(input, &projected_grad, input_grad)
    }
}
