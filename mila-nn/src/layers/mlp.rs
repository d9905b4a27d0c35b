//! The feed-forward layer, plain or gated.

use anyhow::Result;
use mila_core::ops::{ActivationSpec, Epilogue, Op, Through};
use mila_core::{ActivationFunction, Device, Gradient, Position, Shape, Slot, Tensor};
use schemars::JsonSchema;

use super::{Linear, LinearConfig};
use crate::{Component, Init, Layer, Module, Named, Planner, component, config, limits};

/// The settings of an [`Mlp`].
#[config(new(width, hidden))]
#[derive(JsonSchema)]
pub struct MlpConfig {
    /// The input's and the output's width. In a model, 0 is the model's.
    #[config(inherit)]
    pub width: usize,
    /// The inner width: by default four times the outer, or if gated 8/3 times, up to a multiple of 32.
    #[config(shrink = Some(9))]
    pub hidden: Option<usize>,
    /// The activation function: by default GELU, or if gated SiLU.
    pub activation: Option<ActivationFunction>,
    /// Whether the activation gates a second projection, as in SwiGLU.
    pub gated: bool,
    /// Whether the projections have biases. By default the model decides; alone, they do.
    #[config(inherit)]
    pub bias: Option<bool>,
    /// How `up` is initialised.
    #[config(inherit)]
    pub init: Option<Init>,
    /// How `down` is initialised.
    #[config(inherit)]
    pub output_init: Option<Init>,
}

impl MlpConfig {
    /// The inner width, with the default applied.
    pub fn hidden_width(&self) -> usize {
        let width = self.width.min(1 << 32);
        self.hidden.unwrap_or(if self.gated {
            (8 * width).div_ceil(3).next_multiple_of(32)
        } else {
            4 * width
        })
    }

    /// The activation, with the default applied.
    pub fn function(&self) -> ActivationFunction {
        self.activation.unwrap_or(if self.gated {
            ActivationFunction::Silu
        } else {
            ActivationFunction::Gelu
        })
    }

    pub(crate) fn activation_spec(&self) -> ActivationSpec {
        ActivationSpec { function: self.function(), gated: self.gated }
    }
}

/// The feed-forward layer of a transformer: `down(f(up(x)))`, or if gated `down(f(gate(x)) * up(x))`.
///
/// If gated, `up.weight` holds the gate's rows and then those that it gates, so that both are one matmul.
///
/// See Vaswani et al., 2017, "Attention Is All You Need" (arXiv:1706.03762), and for SwiGLU, Shazeer, 2020, "GLU Variants
/// Improve Transformer" (arXiv:2002.05202).
///
/// # Shapes
///
/// - input: `[.., width]`
/// - output: `[.., width]`
///
/// # Example
///
/// ```
/// use mila::nn::{Mlp, MlpConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let config = MlpConfig::new(8, 24).with_gated(true); // width, hidden; SwiGLU
/// let mut mlp = Mlp::new(config, &device)?;
/// assert_eq!(*mlp.parameter_spec("up.weight")?.shape, [2 * 24, 8]);
/// assert_eq!(*mlp.build([2, 5, 8])?.output, [2, 5, 8]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
pub struct Mlp {
    up: Named<Linear>,
    down: Named<Linear>,
    /// It is usually fused into the matmuls. It is built to run alone only beside adapters, or if the build captures.
    activation: Op<ActivationSpec>,
    capturing: bool,
    hidden: usize,
    /// `[.., hidden]`, or if gated `[.., 2 * hidden]`: the activation's input.
    before: Slot,
    /// `[.., hidden]`: the activation's output.
    activated: Slot,
    before_grad: Slot,
    activated_grad: Slot,
}

#[component]
impl Component for Mlp {
    type Config = MlpConfig;

    fn declare(config: MlpConfig, device: &Device) -> Result<Self> {
        let width = config.width;
        let hidden = config.hidden_width();
        let activation = config.activation_spec();
        let bias = config.bias;
        limits::sizes(&[("width", width), ("hidden", hidden)])?;
        let linear =
            |inputs, outputs, init| Linear::declare(LinearConfig { inputs, outputs, bias, init }, device);
        let up = linear(width, activation.fan() * hidden, config.init)?;
        Ok(Self {
            up: Named::new(up.sliced(&[("gate_proj", hidden), ("up_proj", hidden)][2 - activation.fan()..])),
            down: Named::new(linear(hidden, width, config.output_init)?.sliced(&[("down_proj", width)])),
            activation: Op::new(activation),
            capturing: false,
            hidden,
            before: Slot::default(),
            activated: Slot::default(),
            before_grad: Slot::default(),
            activated_grad: Slot::default(),
        })
    }
}

impl Mlp {
    /// Whether the activation is fused into `up`. `before` then suits only a backward pass that is fused into `down`.
    fn up_activates(&self) -> bool {
        !(self.capturing || self.up.is_adapted() || self.down.is_adapted())
    }

    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let before = planner.child("up", &mut self.up, input)?;
        let activated = input.with_width(self.hidden);
        self.before = planner.saved(before);
        self.activated = planner.saved(activated);
        self.before_grad = planner.backward_scratch(before);
        self.capturing = !planner.captures.is_empty();
        if !self.up_activates() {
            planner.operation(&mut self.activation, before)?;
            self.activated_grad = planner.backward_scratch(activated);
        }
        planner.child("down", &mut self.down, activated)
    }
}

impl Layer for Mlp {
    super::through_run!();

    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        _: Option<&mut Position<'_>>,
    ) -> Result<()> {
        let mut before =
            self.before.fresh(input.shape().with_width(self.activation.spec.fan() * self.hidden))?;
        let mut activated = self.activated.fresh(input.shape().with_width(self.hidden))?;
        if !self.up_activates() {
            self.up.forward(input, &mut before)?;
            self.activation.forward(&before, &mut activated)?.forward(&before, &mut activated)?;
        } else {
            self.up.apply(input, Epilogue::Activate(self.activation.spec, &mut activated), &mut before)?;
        }
        self.down.run(&activated, residual, output, None)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let before = self.before.kept()?;
        let activated = self.activated.kept()?;
        let mut before_grad = self.before_grad.fresh(before.shape())?;
        let target = Gradient::Overwrite(&mut before_grad);
        if self.capturing || self.down.is_adapted() {
            let mut grad = self.activated_grad.fresh(activated.shape())?;
            self.down.backward(&activated, output_grad, Gradient::Overwrite(&mut grad))?;
            self.activation.backward(&before, &grad)?.backward(&before, &grad, target)?;
        } else {
            let bias = if self.up_activates() { self.up.bias_value()? } else { None };
            let through =
                Through { activation: self.activation.spec, pre_activation: &before, bias: bias.as_ref() };
            self.down.backward_fused(&activated, output_grad, Some(through), target)?;
        }
        self.up.backward(input, &before_grad, input_grad)
    }
}
