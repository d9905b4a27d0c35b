//! The feed-forward layer, plain or gated.

use anyhow::Result;
use mila_core::ops::{ActivationSpec, Epilogue, Op};
use mila_core::{ActivationFunction, Device, Gradient, Position, Shape, Slot, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Linear, LinearConfig};
use crate::json::is_unset;
use crate::registry::fill;
use crate::{Component, Init, Layer, Module, Named, Planner, Site, Visitor, limits};

/// The settings of an [`Mlp`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MlpConfig {
    /// The input's and the output's width. In a model, 0 is the model's.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// The inner width: by default four times the outer, or if gated 8/3 times, up to a multiple of 32.
    pub hidden: Option<usize>,
    /// By default GELU, or if gated SiLU.
    pub activation: Option<ActivationFunction>,
    /// Whether the activation gates a second projection, as in SwiGLU.
    pub gated: bool,
    /// Whether the projections have biases. By default the model decides; alone, they do.
    pub bias: Option<bool>,
    /// How `up` starts.
    pub init: Option<Init>,
    /// How `down` starts.
    pub output_init: Option<Init>,
}

impl MlpConfig {
    /// A plain one with GELU.
    pub fn new(width: usize, hidden: usize) -> Self {
        Self { width, hidden: Some(hidden), ..Self::default() }
    }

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

/// `down(f(up(x)))`. If gated, `up` holds the gate's rows and then those that it gates.
///
/// ```
/// use mila::nn::{Mlp, MlpConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut config = MlpConfig::new(8, 24); // width, hidden
/// config.gated = true; // SwiGLU
/// let mut mlp = Mlp::new(config, &device)?;
/// assert_eq!(*mlp.parameter_spec("up.weight")?.shape, [2 * 24, 8]);
/// assert_eq!(*mlp.build([2, 5, 8])?.output, [2, 5, 8]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Mlp {
    up: Named<Linear>,
    down: Named<Linear>,
    /// It is fused into the products, and only built to run apart beside adapters, or for a build that captures.
    activation: Op<ActivationSpec>,
    capturing: bool,
    hidden: usize,
    /// `[.., fan * hidden]`, and `[.., hidden]` after the activation.
    before: Slot,
    activated: Slot,
    before_grad: Slot,
    activated_grad: Slot,
}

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

    fn inherit(config: &mut MlpConfig, site: &Site) {
        fill(&mut config.width, site.width);
        config.bias = config.bias.or(site.bias);
        config.init = config.init.or(site.init);
        config.output_init = config.output_init.or(site.output_init);
    }

    fn shrink(config: &mut MlpConfig) {
        config.width = 0;
        config.hidden = Some(9);
    }
}

impl Module for Mlp {
    fn kind(&self) -> &'static str {
        "mlp"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.child("up", &self.up);
        visitor.child("down", &self.down);
        visitor.operation(&self.activation);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let before = planner.child("up", &mut self.up, input)?;
        let activated = input.with_width(self.hidden);
        self.before = planner.saved(before);
        self.activated = planner.saved(activated);
        self.before_grad = planner.backward_scratch(before);
        self.capturing = !planner.captures.is_empty();
        if self.capturing || self.up.is_adapted() || self.down.is_adapted() {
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
        if self.capturing || self.up.is_adapted() {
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
            self.down.backward_fused(
                &activated,
                output_grad,
                Some((self.activation.spec, &before)),
                target,
            )?;
        }
        self.up.backward(input, &before_grad, input_grad)
    }
}
