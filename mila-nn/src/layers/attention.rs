//! Causal self-attention.

use anyhow::{Context, Result, ensure};
use mila_core::ops::{AttentionSpec, GateSpec, Op, Positions, RopeSpec};
use mila_core::{ActivationFunction, Device, Gradient, Position, Shape, Slot, Tensor};
use schemars::JsonSchema;

use super::{Linear, LinearConfig, RmsNorm, RmsNormConfig, RopeConfig};
use crate::json::switch;
use crate::pass::Pass;
use crate::{Component, Init, Layer, Module, Named, Planner, Tap, component, config, limits};

/// The settings of an [`Attention`].
#[config(new(width, heads))]
#[derive(JsonSchema)]
pub struct AttentionConfig {
    /// The input's and the output's width. In a model, 0 is the model's.
    #[config(inherit)]
    pub width: usize,
    /// The number of query heads.
    #[config(default = 4)]
    pub heads: usize,
    /// The number of key and value heads, which must divide `heads`. By default it is `heads`; fewer gives
    /// grouped-query attention (GQA).
    pub kv_heads: Option<usize>,
    /// The width of each head. By default `width / heads`.
    pub head_size: Option<usize>,
    /// Rotary position embeddings (RoPE). In JSON, `true` takes the defaults.
    #[serde(deserialize_with = "switch")]
    #[schemars(schema_with = "crate::schema::switch::<RopeConfig>")]
    pub rope: Option<RopeConfig>,
    /// An RMSNorm on each query and key head, before RoPE. In JSON, `true` takes the defaults.
    #[serde(deserialize_with = "switch")]
    #[schemars(schema_with = "crate::schema::switch::<RmsNormConfig>")]
    pub qk_norm: Option<RmsNormConfig>,
    /// Whether `qk_norm` takes all query heads as one vector, and all key heads as another, as in OLMo 2.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub qk_norm_across_heads: bool,
    /// Whether each head's output is multiplied by a sigmoid of the input, as in Qwen3.5.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub output_gate: bool,
    /// The sliding window: how many tokens each token attends to, itself included. By default all.
    pub window: Option<usize>,
    /// What scores are multiplied by. By default `1 / sqrt(head_size)`.
    pub scale: Option<f64>,
    /// Whether `qkv` has a bias. By default the model decides; alone, it does.
    #[config(inherit)]
    pub bias: Option<bool>,
    /// Whether `out` has a bias. By default as `qkv`.
    pub output_bias: Option<bool>,
    /// How `qkv` is initialised.
    #[config(inherit)]
    pub init: Option<Init>,
    /// How `out` is initialised.
    #[config(inherit)]
    pub output_init: Option<Init>,
}

impl AttentionConfig {
    /// Checks the settings, and applies their defaults.
    #[doc(hidden)]
    pub fn spec(&self) -> Result<AttentionSpec> {
        let width = self.width;
        let heads = self.heads;
        let kv_heads = self.kv_heads.unwrap_or(self.heads);
        limits::sizes(&[
            ("width", width),
            ("heads", heads),
            ("kv_heads", kv_heads),
            ("window", self.window.unwrap_or(1)),
        ])?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "`heads` ({heads}) must be a multiple of `kv_heads` ({kv_heads})"
        );
        let divides = self.head_size.is_some() || width.is_multiple_of(heads);
        ensure!(
            divides,
            "`heads` ({heads}) does not divide the width ({width}); change one, or set `head_size`"
        );
        let head_size = self.head_size.unwrap_or(width / heads);
        limits::sizes(&[("head_size", head_size), ("heads * head_size", heads.saturating_mul(head_size))])?;
        let scale = self.scale.unwrap_or((head_size as f64).sqrt().recip());
        limits::positive(&[("scale", scale)])?;
        ensure!(
            self.qk_norm.is_some() || !self.qk_norm_across_heads,
            "`qk_norm_across_heads` changes `qk_norm`, which is off; set that too"
        );
        let follows_bias =
            self.bias.unwrap_or(true) && self.rope.is_none() && self.qk_norm.is_none() && !self.output_gate;
        Ok(AttentionSpec { heads, kv_heads, head_size, window: self.window, scale, follows_bias })
    }
}

/// Causal self-attention: multi-head, or grouped-query (GQA).
///
/// The rows of `qkv.weight` are those of the queries, then the keys, then the values. With an output gate, each
/// query head is followed by its gates. As in flash attention, the matrix
/// of scores is never held whole. It decodes with a paged [`KvCache`](mila_core::KvCache).
///
/// See Vaswani et al., 2017, "Attention Is All You Need" (arXiv:1706.03762); for GQA, Ainslie et al., 2023
/// (arXiv:2305.13245); and for RoPE, Su et al., 2021, "RoFormer" (arXiv:2104.09864).
///
/// # Shapes
///
/// - input: `[batch, sequence, width]`
/// - output: `[batch, sequence, width]`
///
/// # Example
///
/// ```
/// use mila::nn::{Attention, AttentionConfig, RopeConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let config = AttentionConfig::new(16, 4).with_kv_heads(2).with_rope(RopeConfig::default()); // width, heads
/// let mut attention = Attention::new(config, &device)?;
/// assert_eq!(*attention.parameter_spec("qkv.weight")?.shape, [16 + 8 + 8, 16]);
///
/// let mut out = attention.build([2, 5, 16])?.new_output()?;
/// attention.forward(&Tensor::zeros([1, 3, 16], DType::F32, &device)?, &mut out)?;
/// assert_eq!(*out.shape(), [1, 3, 16]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
pub struct Attention {
    qkv: Named<Linear>,
    /// QK-norm has both of these, or neither.
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    rope: Option<Op<RopeSpec>>,
    op: Op<AttentionSpec>,
    gate: Option<Op<GateSpec>>,
    out: Named<Linear>,
    /// This layer's index in the KV cache.
    cache_layer: usize,
    pass: Pass,
    #[module(skip)]
    buffers: Buffers,
    /// Captures the queries, keys and values after QK-norm.
    normed: Tap,
    /// Captures them after RoPE.
    rotated: Tap,
}

#[derive(Clone, Default)]
struct Buffers {
    /// `[batch, sequence, qkv width + query width]`: the projection with its gates. It is empty if there are none.
    projected: Slot,
    /// `[batch, sequence, query width]`: the heads' outputs after their gates.
    gated: Slot,
    /// `[batch, sequence, qkv width]`: the projection before QK-norm. It is empty if there is no QK-norm.
    raw: Slot,
    /// `[batch, sequence, qkv width]`: the queries, keys and values that attention reads.
    qkv: Slot,
    /// `[batch, sequence, query width]`: the heads' outputs, before `out`.
    mixed: Slot,
    projected_grad: Slot,
    gated_grad: Slot,
    raw_grad: Slot,
    qkv_grad: Slot,
    mixed_grad: Slot,
}

#[component]
impl Component for Attention {
    type Config = AttentionConfig;

    fn declare(config: AttentionConfig, device: &Device) -> Result<Self> {
        let spec = config.spec()?;
        let width = config.width;
        let size = spec.head_size;
        let stride = spec.qkv_width();
        let linear = |inputs, outputs, bias, init| {
            Linear::declare(LinearConfig { inputs, outputs, bias, init }, device)
        };
        let head_norm = |heads, offset| -> Result<_> {
            let Some(norm) = config.qk_norm.clone() else { return Ok(None) };
            let [groups, width] = if config.qk_norm_across_heads { [1, heads * size] } else { [heads, size] };
            let norm = RmsNorm::declare(norm.with_width(width), device).context("`qk_norm`")?;
            Ok(Some(norm.over_heads(groups, offset, stride)))
        };
        let rotation = |rope: &RopeConfig| -> Result<_> {
            let heads = spec.heads + spec.kv_heads;
            let frequencies = rope.frequencies(size)?;
            Ok(Op::new(RopeSpec { frequencies, magnitude: rope.magnitude(), head_size: size, heads, stride }))
        };
        let gates = if config.output_gate { spec.query_width() } else { 0 };
        let gate = GateSpec {
            function: ActivationFunction::Sigmoid,
            heads: spec.heads,
            head_size: size,
            offset: size,
            gap: size,
            stride: stride + gates,
        };
        let rope = config.rope.as_ref().map(rotation).transpose()?;
        let out = linear(spec.query_width(), width, config.output_bias.or(config.bias), config.output_init)?;
        Ok(Self {
            qkv: Named::new(linear(width, stride + gates, config.bias, config.init)?.sliced(&[
                ("q_proj", spec.query_width() + gates),
                ("k_proj", spec.key_width()),
                ("v_proj", spec.key_width()),
            ])),
            q_norm: head_norm(spec.heads, 0)?,
            k_norm: head_norm(spec.kv_heads, spec.query_width())?,
            rope,
            op: Op::new(spec),
            gate: config.output_gate.then(|| Op::new(gate)),
            out: Named::new(out.sliced(&[("o_proj", width)])),
            cache_layer: 0,
            pass: Pass::default(),
            buffers: Buffers::default(),
            normed: Tap::default(),
            rotated: Tap::default(),
        })
    }

    fn shrink(config: &mut AttentionConfig) {
        let kv_heads = config.kv_heads.unwrap_or(config.heads).max(1);
        let group = (config.heads / kv_heads).min(2);
        let kv_heads = kv_heads.min(2);
        config.width = 0;
        config.heads = group * kv_heads;
        config.kv_heads = Some(kv_heads);
        config.head_size = Some(4);
        config.window = config.window.map(|window| window.min(3));
        if let Some(rope) = &mut config.rope {
            rope.shrink();
        }
    }
}

impl Attention {
    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let projected = planner.child("qkv", &mut self.qkv, input)?;
        let qkv = projected.with_width(self.op.spec.qkv_width());
        if let (Some(q_norm), Some(k_norm)) = (&mut self.q_norm, &mut self.k_norm) {
            planner.child("q_norm", q_norm, qkv)?;
            planner.child("k_norm", k_norm, qkv)?;
            self.normed = planner.tap("qk_norm");
        }
        if let Some(rope) = &mut self.rope {
            planner.operation(rope, qkv)?;
            self.rotated = planner.tap("rope");
        }
        let mixed = planner.operation(&mut self.op, qkv)?;
        let raw = if self.q_norm.is_some() { qkv } else { [0].into() };
        let [projected, gated] = match &mut self.gate {
            Some(gate) => [projected, planner.operation(gate, projected)?],
            None => [[0].into(); 2],
        };
        self.cache_layer = planner.cache.add_layer(2 * self.op.spec.key_width(), self.op.spec.window);
        self.pass = planner.pass.share();
        self.buffers = Buffers {
            projected: planner.saved(projected),
            gated: planner.saved(gated),
            projected_grad: planner.backward_scratch(projected),
            gated_grad: planner.backward_scratch(gated),
            raw: planner.saved(raw),
            qkv: planner.saved(qkv),
            mixed: planner.saved(mixed),
            raw_grad: planner.backward_scratch(raw),
            qkv_grad: planner.backward_scratch(qkv),
            mixed_grad: planner.backward_scratch(mixed),
        };
        planner.child("out", &mut self.out, mixed)
    }

    /// Writes the queries, keys and values. If there is an output gate, it returns the projection that has the gates.
    fn project(&mut self, input: &Tensor, qkv: &mut Tensor) -> Result<Option<Tensor>> {
        let Some(gate) = &mut self.gate else { return self.qkv.forward(input, qkv).map(|()| None) };
        let mut projected = self.buffers.projected.fresh(input.shape().with_width(gate.spec.stride))?;
        self.qkv.forward(input, &mut projected)?;
        gate.ready(&projected)?.0.strip(&projected, qkv)?;
        Ok(Some(projected))
    }
}

impl Layer for Attention {
    super::through_run!();

    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        let spec = self.op.spec;
        let shape = input.shape();
        if position.is_none() {
            self.op.expect_sequences(input)?;
        }
        let mut qkv = self.buffers.qkv.fresh(shape.with_width(spec.qkv_width()))?;
        let mut raw = self.q_norm.is_some().then(|| self.buffers.raw.fresh(qkv.shape())).transpose()?;
        let projected = self.project(input, raw.as_mut().unwrap_or(&mut qkv))?;
        if let (Some(raw), Some(q_norm), Some(k_norm)) = (raw, &mut self.q_norm, &mut self.k_norm) {
            qkv.copy_from(&raw)?;
            q_norm.forward(&raw, &mut qkv)?;
            k_norm.forward(&raw, &mut qkv)?;
            self.normed.record(&qkv)?;
        }
        if let Some(rope) = &mut self.rope {
            let positions = position.as_ref().map_or(Positions::From(0), |at| at.positions());
            rope.ready(&qkv)?.0.forward(&mut qkv, positions)?;
            self.rotated.record(&qkv)?;
        }
        let mut mixed = self.buffers.mixed.fresh(shape.with_width(spec.query_width()))?;
        let op = self.op.forward(&qkv, &mut mixed)?;
        match position {
            Some(position) => op.decode(
                &qkv,
                position.cache(self.cache_layer, 2 * spec.key_width(), spec.window)?,
                &mut mixed,
            )?,
            None => op.forward(&qkv, self.pass.context().starts.as_ref(), &mut mixed)?,
        }
        if let Some((gate, projected)) = self.gate.as_mut().zip(projected) {
            let mut gated = self.buffers.gated.fresh(mixed.shape())?;
            gate.forward(&projected, &mut gated)?.forward(&projected, &mixed, &mut gated)?;
            mixed = gated;
        }
        self.out.run(&mixed, residual, output, None)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let qkv = self.buffers.qkv.kept()?;
        let mixed = self.buffers.mixed.kept()?;
        let mut grad = self.buffers.qkv_grad.fresh(qkv.shape())?;
        let mut mixed_grad = self.buffers.mixed_grad.fresh(mixed.shape())?;
        let mut projected_grad = None;
        if let Some(gate) = &mut self.gate {
            let projected = self.buffers.projected.kept()?;
            let mut gated_grad = self.buffers.gated_grad.fresh(mixed.shape())?;
            self.out.backward(
                &self.buffers.gated.kept()?,
                output_grad,
                Gradient::Overwrite(&mut gated_grad),
            )?;
            let gates_grad = projected_grad.insert(self.buffers.projected_grad.fresh(projected.shape())?);
            gate.backward(&projected, &gated_grad)?.backward(
                &projected,
                &mixed,
                &gated_grad,
                gates_grad,
                &mut mixed_grad,
            )?;
        } else {
            self.out.backward(&mixed, output_grad, Gradient::Overwrite(&mut mixed_grad))?;
        }
        let op = self.op.backward(&qkv, &mixed_grad)?;
        op.backward(&qkv, self.pass.context().starts.as_ref(), &mixed, &mixed_grad, &mut grad)?;
        if let Some(rope) = &mut self.rope {
            self.rotated.record_gradient(&grad)?;
            rope.ready(&grad)?.0.backward(&mut grad)?;
        }
        if let (Some(q_norm), Some(k_norm)) = (&mut self.q_norm, &mut self.k_norm) {
            self.normed.record_gradient(&grad)?;
            // The values' gradient passes as it is; each norm overwrites its own columns.
            let raw = self.buffers.raw.kept()?;
            let mut raw_grad = self.buffers.raw_grad.fresh(qkv.shape())?;
            raw_grad.copy_from(&grad)?;
            q_norm.backward(&raw, &grad, Gradient::Overwrite(&mut raw_grad))?;
            k_norm.backward(&raw, &grad, Gradient::Overwrite(&mut raw_grad))?;
            grad = raw_grad;
        }
        if let Some((gate, mut projected_grad)) = self.gate.as_mut().zip(projected_grad) {
            gate.ready(&projected_grad)?.0.strip_backward(&grad, &mut projected_grad)?;
            grad = projected_grad;
        }
        self.qkv.backward(input, &grad, input_grad)
    }
}
