//! Gated DeltaNet: linear attention, with a state of fixed size.

use anyhow::{Result, ensure};
use mila_core::ops::{ConvForm, DeltaGrads, DeltaInputs, DeltaRuleSpec, GateSpec, Op, ShortConvSpec};
use mila_core::{ActivationFunction, Device, Gradient, Position, SequenceState, Shape, Slot, Tensor};
use schemars::JsonSchema;

use super::causal_conv::CausalConv;
use super::{Linear, LinearConfig, RmsNorm, RmsNormConfig};
use crate::pass::Pass;
use crate::{Component, Init, Layer, Module, Named, Parameter, Planner, Tap, component, config, limits};

/// The widest key or value. A head's state has their product, and should stay in a core's cache.
const WIDEST_HEAD: usize = 1024;

/// The settings of a [`GatedDeltaNet`].
#[config(new(width, heads))]
#[derive(JsonSchema)]
pub struct GatedDeltaNetConfig {
    /// The input's and the output's width. In a model, 0 is the model's.
    #[config(inherit)]
    pub width: usize,
    /// The number of value heads, each of which has a state.
    #[config(default = 4)]
    pub heads: usize,
    /// The number of query and key heads, which must divide `heads`. By default it is `heads`.
    pub key_heads: Option<usize>,
    /// The width of each value, up to 1,024. By default `width / heads`.
    pub head_size: Option<usize>,
    /// The width of each query and key, up to 1,024. By default it is `head_size`.
    pub key_size: Option<usize>,
    /// The tokens that the convolution covers, the present one included: from 2 to 64.
    #[config(default = 4)]
    pub kernel: usize,
    /// Added to the mean square in the norm of each head's output.
    #[config(default = 1e-5)]
    pub epsilon: f64,
    /// How `in_proj` is initialised.
    #[config(inherit)]
    pub init: Option<Init>,
    /// How `out_proj` is initialised.
    #[config(inherit)]
    pub output_init: Option<Init>,
}

impl GatedDeltaNetConfig {
    /// Checks the settings, and applies their defaults.
    #[doc(hidden)]
    pub fn spec(&self) -> Result<DeltaRuleSpec> {
        let Self { width, heads, .. } = *self;
        let key_heads = self.key_heads.unwrap_or(heads);
        limits::sizes(&[("width", width), ("heads", heads), ("key_heads", key_heads)])?;
        ensure!(
            heads.is_multiple_of(key_heads),
            "`heads` ({heads}) must be a multiple of `key_heads` ({key_heads})"
        );
        ensure!(
            self.head_size.is_some() || width.is_multiple_of(heads),
            "`heads` ({heads}) does not divide the width ({width}); change one, or set `head_size`"
        );
        let value_size = self.head_size.unwrap_or(width / heads);
        let key_size = self.key_size.unwrap_or(value_size);
        for (name, size) in [("head_size", value_size), ("key_size", key_size)] {
            ensure!(
                (1..=WIDEST_HEAD).contains(&size),
                "`{name}` must be from 1 to {WIDEST_HEAD}, got {size}"
            );
        }
        let spec = DeltaRuleSpec { key_heads, value_heads: heads, key_size, value_size, stride: 0 };
        Ok(DeltaRuleSpec { stride: spec.qkv_width() + spec.value_width() + 2 * heads, ..spec })
    }
}

/// Gated DeltaNet, which takes attention's place in most layers of Qwen3.5.
///
/// Each head has a matrix as its memory. A token lets that decay, corrects what it holds for the token's key towards the
/// token's value, and reads it with its query. So the cost of a token does not grow with the sequence. The memory
/// restarts at a document boundary, and a [`KvCache`](mila_core::KvCache) keeps it for each sequence that is decoded.
///
/// The rows of `in_proj.weight` are those of the queries, the keys, the values, the output gates `z`, and for each
/// head the strength of its writing `b` and its decay `a`. Queries, keys and values pass a short causal convolution
/// and SiLU. The output is `out_proj(norm(heads) * silu(z))`. There are no biases.
///
/// See Yang, Kautz and Hatamizadeh, 2024, "Gated Delta Networks" (arXiv:2412.06464).
///
/// # Shapes
///
/// - input: `[batch, sequence, width]`
/// - output: `[batch, sequence, width]`
///
/// # Example
///
/// ```
/// use mila::nn::{GatedDeltaNet, GatedDeltaNetConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut layer = GatedDeltaNet::new(GatedDeltaNetConfig::new(16, 2), &device)?; // width, heads
/// assert_eq!(*layer.parameter_spec("in_proj.weight")?.shape, [4 * 16 + 2 * 2, 16]);
/// assert_eq!(*layer.build([2, 5, 16])?.output, [2, 5, 16]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
pub struct GatedDeltaNet {
    /// `[heads]`: a token's decay is `exp(-exp(a_log) * softplus(a + dt_bias))`.
    a_log: Parameter,
    /// `[heads]`
    dt_bias: Parameter,
    in_proj: Named<Linear>,
    conv: CausalConv,
    rule: Op<DeltaRuleSpec>,
    norm: RmsNorm,
    gate: Op<GateSpec>,
    out_proj: Named<Linear>,
    #[module(skip)]
    state: SequenceState,
    pass: Pass,
    #[module(skip)]
    buffers: Buffers,
    /// Captures what the heads read from their states, before the norm.
    recalled: Tap,
}

#[derive(Clone, Default)]
struct Buffers {
    /// `[batch, sequence, stride]`: the output of `in_proj`.
    projected: Slot,
    /// `[batch, sequence, qkv width]`: the output of the convolution.
    qkv: Slot,
    /// `[batch, sequence, value width]` each: the heads' outputs, then normed, then gated.
    recalled: Slot,
    normed: Slot,
    gated: Slot,
    projected_grad: Slot,
    qkv_grad: Slot,
    /// The gradient of `gated`, and then that of `recalled`.
    heads_grad: Slot,
    normed_grad: Slot,
}

#[component]
impl Component for GatedDeltaNet {
    type Config = GatedDeltaNetConfig;

    fn declare(config: GatedDeltaNetConfig, device: &Device) -> Result<Self> {
        let spec = config.spec()?;
        let DeltaRuleSpec { value_heads: heads, value_size: head_size, stride, .. } = spec;
        let linear = |inputs, outputs, init| {
            Linear::declare(LinearConfig { inputs, outputs, bias: Some(false), init }, device)
        };
        let in_proj = linear(config.width, stride, config.init)?.sliced(&[
            ("in_proj_qkv", spec.qkv_width()),
            ("in_proj_z", spec.value_width()),
            ("in_proj_b", heads),
            ("in_proj_a", heads),
        ]);
        let conv = ShortConvSpec {
            channels: spec.qkv_width(),
            kernel: config.kernel,
            form: ConvForm::Silu { stride },
        };
        let norm = RmsNorm::declare(RmsNormConfig::new(head_size).with_epsilon(config.epsilon), device)?;
        let function = ActivationFunction::Silu;
        Ok(Self {
            // The heads start by remembering from about 3 to 150 tokens.
            a_log: Parameter::new([heads], Init::Uniform { bound: 2.0 }, device),
            dt_bias: Parameter::new([heads], Init::Constant { value: -3.0 }, device),
            in_proj: Named::new(in_proj),
            conv: CausalConv::declare(conv, false, device)?,
            rule: Op::new(spec),
            norm: norm.over_heads(heads, 0, spec.value_width()),
            gate: Op::new(GateSpec { function, heads, head_size, offset: spec.qkv_width(), gap: 0, stride }),
            out_proj: Named::new(linear(spec.value_width(), config.width, config.output_init)?),
            state: SequenceState::default(),
            pass: Pass::default(),
            buffers: Buffers::default(),
            recalled: Tap::default(),
        })
    }

    fn shrink(config: &mut GatedDeltaNetConfig) {
        let key_heads = config.key_heads.unwrap_or(config.heads).max(1);
        let group = (config.heads / key_heads).min(2);
        config.width = 0;
        config.heads = group * key_heads.min(2);
        config.key_heads = Some(key_heads.min(2));
        config.head_size = Some(4);
        config.key_size = Some(3);
    }
}

impl GatedDeltaNet {
    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let projected = planner.child("in_proj", &mut self.in_proj, input)?;
        let qkv = planner.child("conv", &mut self.conv, projected)?;
        let heads = planner.operation(&mut self.rule, qkv)?;
        self.recalled = planner.tap("recalled");
        planner.child("norm", &mut self.norm, heads)?;
        planner.operation(&mut self.gate, projected)?;
        self.state = planner.recurrent_state(self.rule.spec.state_width());
        self.pass = planner.pass.share();
        self.buffers = Buffers {
            projected: planner.saved(projected),
            qkv: planner.saved(qkv),
            recalled: planner.saved(heads),
            normed: planner.saved(heads),
            gated: planner.saved(heads),
            projected_grad: planner.backward_scratch(projected),
            qkv_grad: planner.backward_scratch(qkv),
            heads_grad: planner.backward_scratch(heads),
            normed_grad: planner.backward_scratch(heads),
        };
        planner.child("out_proj", &mut self.out_proj, heads)
    }
}

impl Layer for GatedDeltaNet {
    super::through_run!();

    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        mut position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        let spec = self.rule.spec;
        let heads = input.shape().with_width(spec.value_width());
        let mut projected = self.buffers.projected.fresh(heads.with_width(spec.stride))?;
        let mut qkv = self.buffers.qkv.fresh(heads.with_width(spec.qkv_width()))?;
        self.in_proj.forward(input, &mut projected)?;
        self.conv.run(&projected, &mut qkv, position.as_deref_mut())?;

        let mut recalled = self.buffers.recalled.fresh(heads)?;
        let inputs = DeltaInputs {
            qkv: &qkv,
            projected: &projected,
            a_log: &self.a_log.dense()?,
            dt_bias: &self.dt_bias.dense()?,
        };
        let rule = self.rule.forward(&qkv, &mut recalled)?;
        match position {
            Some(position) => rule.decode(inputs, position.state(&self.state)?, &mut recalled)?,
            None => rule.forward(inputs, self.pass.context().starts.as_ref(), &mut recalled)?,
        }
        self.recalled.record(&recalled)?;

        let mut normed = self.buffers.normed.fresh(heads)?;
        let mut gated = self.buffers.gated.fresh(heads)?;
        self.norm.forward(&recalled, &mut normed)?;
        self.gate.forward(&projected, &mut gated)?.forward(&projected, &normed, &mut gated)?;
        self.out_proj.run(&gated, residual, output, None)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let buffers = &self.buffers;
        let projected = buffers.projected.kept()?;
        let qkv = buffers.qkv.kept()?;
        let normed = buffers.normed.kept()?;
        // The gate, the rule and the convolution each write their own columns of this.
        let mut projected_grad = buffers.projected_grad.fresh(projected.shape())?;
        let mut heads_grad = buffers.heads_grad.fresh(normed.shape())?;
        let mut normed_grad = buffers.normed_grad.fresh(normed.shape())?;
        self.out_proj.backward(&buffers.gated.kept()?, output_grad, Gradient::Overwrite(&mut heads_grad))?;
        let gate = self.gate.backward(&projected, &heads_grad)?;
        gate.backward(&projected, &normed, &heads_grad, &mut projected_grad, &mut normed_grad)?;
        self.norm.backward(&buffers.recalled.kept()?, &normed_grad, Gradient::Overwrite(&mut heads_grad))?;
        self.recalled.record_gradient(&heads_grad)?;

        let mut qkv_grad = buffers.qkv_grad.fresh(qkv.shape())?;
        let inputs = DeltaInputs {
            qkv: &qkv,
            projected: &projected,
            a_log: &self.a_log.dense()?,
            dt_bias: &self.dt_bias.dense()?,
        };
        let mut a_log_grad = self.a_log.grad_unless_frozen()?;
        let mut dt_bias_grad = self.dt_bias.grad_unless_frozen()?;
        let grads = DeltaGrads {
            qkv: &mut qkv_grad,
            projected: &mut projected_grad,
            a_log: a_log_grad.as_deref_mut(),
            dt_bias: dt_bias_grad.as_deref_mut(),
        };
        let rule = self.rule.backward(&qkv, &heads_grad)?;
        rule.backward(inputs, self.pass.context().starts.as_ref(), &heads_grad, grads)?;
        self.conv.backward(&projected, &qkv_grad, &mut projected_grad)?;
        self.in_proj.backward(input, &projected_grad, input_grad)
    }
}
