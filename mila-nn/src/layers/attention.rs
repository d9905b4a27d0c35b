//! Causal self-attention.

use anyhow::{Context, Result, ensure};
use mila_core::ops::{AttentionSpec, Op, Positions, RopeSpec};
use mila_core::{Device, Gradient, Position, Shape, Slot, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Linear, LinearConfig, RmsNorm, RmsNormConfig, RopeConfig};
use crate::json::{is_unset, switch};
use crate::pass::Pass;
use crate::registry::fill;
use crate::{Component, Init, Layer, Module, Named, Planner, Site, Tap, Visitor, limits};

/// The settings of an [`Attention`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// The input's and the output's width. In a model, 0 is the model's.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// The query heads.
    pub heads: usize,
    /// The key and value heads, which must divide `heads`. By default as many.
    pub kv_heads: Option<usize>,
    /// By default `width / heads`.
    pub head_size: Option<usize>,
    /// Rotary positions. In JSON, `true` takes the defaults.
    #[serde(deserialize_with = "switch")]
    #[schemars(schema_with = "crate::schema::switch::<RopeConfig>")]
    pub rope: Option<RopeConfig>,
    /// An RMSNorm on each query and key head, before RoPE. In JSON, `true` takes the defaults.
    #[serde(deserialize_with = "switch")]
    #[schemars(schema_with = "crate::schema::switch::<RmsNormConfig>")]
    pub qk_norm: Option<RmsNormConfig>,
    /// How many tokens each one sees, itself included. By default all.
    pub window: Option<usize>,
    /// What scores are multiplied by. By default `1 / sqrt(head_size)`.
    pub scale: Option<f64>,
    /// Whether `qkv` has a bias. By default the model decides; alone, it does.
    pub bias: Option<bool>,
    /// Whether `out` has a bias. By default as `qkv`.
    pub output_bias: Option<bool>,
    /// How `qkv` starts.
    pub init: Option<Init>,
    /// How `out` starts.
    pub output_init: Option<Init>,
}

impl AttentionConfig {
    /// Plain multi-head attention.
    pub fn new(width: usize, heads: usize) -> Self {
        Self {
            width,
            heads,
            kv_heads: None,
            head_size: None,
            rope: None,
            qk_norm: None,
            window: None,
            scale: None,
            bias: None,
            output_bias: None,
            init: None,
            output_init: None,
        }
    }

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
        Ok(AttentionSpec { heads, kv_heads, head_size, window: self.window, scale })
    }
}

impl Default for AttentionConfig {
    fn default() -> Self {
        Self::new(0, 4)
    }
}

/// Multi-head or grouped-query causal attention on `[batch, sequence, width]`.
///
/// The rows of `qkv` are those of the queries, then the keys, then the values.
///
/// It decodes with a [`KvCache`](mila_core::KvCache).
///
/// ```
/// use mila::nn::{Attention, AttentionConfig, RopeConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut config = AttentionConfig::new(16, 4); // width, heads
/// (config.kv_heads, config.rope) = (Some(2), Some(RopeConfig::default()));
/// let mut attention = Attention::new(config, &device)?;
/// assert_eq!(*attention.parameter_spec("qkv.weight")?.shape, [16 + 8 + 8, 16]);
///
/// let mut out = attention.build([2, 5, 16])?.new_output()?;
/// attention.forward(&Tensor::zeros([1, 3, 16], DType::F32, &device)?, &mut out)?;
/// assert_eq!(*out.shape(), [1, 3, 16]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Attention {
    qkv: Named<Linear>,
    /// For the queries and for the keys.
    norms: Option<[RmsNorm; 2]>,
    rope: Option<Op<RopeSpec>>,
    op: Op<AttentionSpec>,
    out: Named<Linear>,
    cache_layer: usize,
    pass: Pass,
    buffers: Buffers,
    /// All of `qkv` after QK-norm, and after RoPE.
    normed: Tap,
    turned: Tap,
}

const NORMS: [&str; 2] = ["q_norm", "k_norm"];

#[derive(Clone, Default)]
struct Buffers {
    /// `[.., qkv width]`: as projected, if QK-norm follows; and as attended to.
    raw: Slot,
    qkv: Slot,
    /// `[.., query width]`
    mixed: Slot,
    raw_grad: Slot,
    qkv_grad: Slot,
    mixed_grad: Slot,
}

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
        let norms = config.qk_norm.map(|norm| -> Result<_> {
            let over = |heads, offset| {
                let norm =
                    RmsNorm::declare(RmsNormConfig { width: size, ..norm }, device).context("`qk_norm`");
                norm.map(|norm| norm.over_heads(heads, offset, stride))
            };
            Ok([over(spec.heads, 0)?, over(spec.kv_heads, spec.query_width())?])
        });
        let frequencies = config.rope.map(|rope| rope.frequencies(size)).transpose()?;
        let out = linear(spec.query_width(), width, config.output_bias.or(config.bias), config.output_init)?;
        Ok(Self {
            qkv: Named::new(linear(width, stride, config.bias, config.init)?.sliced(&[
                ("q_proj", spec.query_width()),
                ("k_proj", spec.key_width()),
                ("v_proj", spec.key_width()),
            ])),
            norms: norms.transpose()?,
            rope: frequencies.map(|frequencies| {
                Op::new(RopeSpec { frequencies, heads: spec.heads + spec.kv_heads, stride })
            }),
            op: Op::new(spec),
            out: Named::new(out.sliced(&[("o_proj", width)])),
            cache_layer: 0,
            pass: Pass::default(),
            buffers: Buffers::default(),
            normed: Tap::default(),
            turned: Tap::default(),
        })
    }

    fn inherit(config: &mut AttentionConfig, site: &Site) {
        fill(&mut config.width, site.width);
        config.bias = config.bias.or(site.bias);
        config.init = config.init.or(site.init);
        config.output_init = config.output_init.or(site.output_init);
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
    }
}

impl Module for Attention {
    fn kind(&self) -> &'static str {
        "attention"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.child("qkv", &self.qkv);
        NORMS.iter().zip(self.norms.iter().flatten()).for_each(|(name, norm)| visitor.child(name, norm));
        visitor.child("out", &self.out);
        self.rope.iter().for_each(|rope| visitor.operation(rope));
        visitor.operation(&self.op);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let qkv = planner.child("qkv", &mut self.qkv, input)?;
        for (name, norm) in NORMS.iter().zip(self.norms.iter_mut().flatten()) {
            planner.child(name, norm, qkv)?;
        }
        if self.norms.is_some() {
            self.normed = planner.tap("qk_norm");
        }
        if let Some(rope) = &mut self.rope {
            planner.operation(rope, qkv)?;
            self.turned = planner.tap("rope");
        }
        let mixed = planner.operation(&mut self.op, qkv)?;
        let raw = if self.norms.is_some() { qkv } else { [0].into() };
        self.cache_layer = planner.cache.add_layer(2 * self.op.spec.key_width());
        self.pass = planner.pass.share();
        self.buffers = Buffers {
            raw: planner.saved(raw),
            qkv: planner.saved(qkv),
            mixed: planner.saved(mixed),
            raw_grad: planner.backward_scratch(raw),
            qkv_grad: planner.backward_scratch(qkv),
            mixed_grad: planner.backward_scratch(mixed),
        };
        planner.child("out", &mut self.out, mixed)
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
        if let Some(norms) = &mut self.norms {
            let mut raw = self.buffers.raw.fresh(qkv.shape())?;
            self.qkv.forward(input, &mut raw)?;
            qkv.copy_from(&raw)?;
            norms.iter_mut().try_for_each(|norm| norm.forward(&raw, &mut qkv))?;
            self.normed.record(&qkv)?;
        } else {
            self.qkv.forward(input, &mut qkv)?;
        }
        if let Some(rope) = &mut self.rope {
            rope.ready(&qkv)?
                .0
                .forward(&mut qkv, position.as_ref().map_or(Positions::From(0), |at| at.positions()))?;
            self.turned.record(&qkv)?;
        }
        let mut mixed = self.buffers.mixed.fresh(shape.with_width(spec.query_width()))?;
        let op = self.op.forward(&qkv, &mut mixed)?;
        match position {
            Some(position) => {
                op.decode(&qkv, position.cache(self.cache_layer, 2 * spec.key_width())?, &mut mixed)?
            }
            None => op.forward(&qkv, self.pass.context().starts.as_ref(), &mut mixed)?,
        }
        self.out.run(&mixed, residual, output, None)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let qkv = self.buffers.qkv.kept()?;
        let mixed = self.buffers.mixed.kept()?;
        let mut grad = self.buffers.qkv_grad.fresh(qkv.shape())?;
        let mut mixed_grad = self.buffers.mixed_grad.fresh(mixed.shape())?;
        self.out.backward(&mixed, output_grad, Gradient::Overwrite(&mut mixed_grad))?;
        let op = self.op.backward(&qkv, &mixed_grad)?;
        op.backward(&qkv, self.pass.context().starts.as_ref(), &mixed, &mixed_grad, &mut grad)?;
        if let Some(rope) = &mut self.rope {
            self.turned.record_gradient(&grad)?;
            rope.ready(&grad)?.0.backward(&mut grad)?;
        }
        if let Some(norms) = &mut self.norms {
            self.normed.record_gradient(&grad)?;
            // The values' gradient passes as it is; each norm overwrites its own columns.
            let raw = self.buffers.raw.kept()?;
            let mut raw_grad = self.buffers.raw_grad.fresh(qkv.shape())?;
            raw_grad.copy_from(&grad)?;
            norms
                .iter_mut()
                .try_for_each(|norm| norm.backward(&raw, &grad, Gradient::Overwrite(&mut raw_grad)))?;
            grad = raw_grad;
        }
        self.qkv.backward(input, &grad, input_grad)
    }
}
