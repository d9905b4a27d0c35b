//! Token embeddings, with or without learned positions.

use anyhow::{Result, ensure};
use mila_core::ops::{EmbeddingSpec, Op, Positions};
use mila_core::{Device, Gradient, Position, Shape, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::is_unset;
use crate::pass::Pass;
use crate::registry::fill;
use crate::{Component, Init, Layer, Module, Parameter, Planner, Site, Usage, Visitor, limits};

const TABLE_INIT: Init = Init::Normal { std: 0.02 };

/// The settings of an [`Embedding`]. In a model, sizes left at 0 are the model's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EmbeddingConfig {
    /// The number of ids.
    #[serde(skip_serializing_if = "is_unset")]
    pub vocab: usize,
    /// The size of each vector.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// How the table starts. Alone, it is normal with a deviation of 0.02.
    pub init: Option<Init>,
    /// An id whose look-ups give its vector no gradient, as PyTorch's `padding_idx`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub padding: Option<usize>,
}

impl EmbeddingConfig {
    /// A table of `[vocab, width]`.
    pub fn new(vocab: usize, width: usize) -> Self {
        Self { vocab, width, ..Self::default() }
    }
}

/// `weight[id]`: i32 ids of `[batch, sequence]` give `[batch, sequence, width]`.
///
/// ```
/// use mila::nn::{Embedding, EmbeddingConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut embedding = Embedding::new(EmbeddingConfig::new(3, 2), &device)?;
/// embedding.set_weights(&[&[0f32, 1.0, 10.0, 11.0, 20.0, 21.0]])?;
/// let mut out = embedding.build([1, 2])?.new_output()?;
/// embedding.forward(&Tensor::from_slice(&[2, 0], [1, 2], &device)?, &mut out)?;
/// assert_eq!(out.to_vec::<f32>()?, [20.0, 21.0, 0.0, 1.0]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Embedding {
    weight: Parameter,
    op: Op<EmbeddingSpec>,
}

impl Embedding {
    /// Adds into the table's gradient. Ids have none.
    pub fn backward(&mut self, ids: &Tensor, output_grad: &Tensor) -> Result<()> {
        let op = self.op.backward(ids, output_grad)?;
        op.backward(ids, None, output_grad, self.weight.grad_unless_frozen()?.as_deref_mut(), None)
    }
}

impl Component for Embedding {
    type Config = EmbeddingConfig;

    fn declare(config: EmbeddingConfig, device: &Device) -> Result<Self> {
        let EmbeddingConfig { vocab, width, init, padding } = config;
        limits::sizes(&[("vocab", vocab), ("width", width)])?;
        ensure!(padding.is_none_or(|id| id < vocab), "`padding` must be one of the {vocab} ids, from 0");
        let weight = Parameter::new([vocab, width], init.unwrap_or(TABLE_INIT), device).used_as(Usage::Table);
        Ok(Self { weight, op: Op::new(EmbeddingSpec { context: None, width, padding }) })
    }

    fn inherit(config: &mut EmbeddingConfig, site: &Site) {
        fill(&mut config.vocab, site.vocab);
        fill(&mut config.width, site.width);
        config.init = config.init.or(site.init);
    }

    fn shrink(config: &mut EmbeddingConfig) {
        // A padding id's gradient is wrong on purpose.
        config.vocab = 0;
        config.width = 0;
        config.padding = None;
    }
}

impl Module for Embedding {
    fn kind(&self) -> &'static str {
        "embedding"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.parameter("weight", &self.weight);
        visitor.operation(&self.op);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        planner.operation(&mut self.op, input)
    }
}

impl Layer for Embedding {
    fn forward(&mut self, ids: &Tensor, output: &mut Tensor) -> Result<()> {
        self.op.forward(ids, output)?.forward(ids, &self.weight.resident()?, None, output)
    }

    fn backward(&mut self, ids: &Tensor, output_grad: &Tensor, _: Gradient<'_>) -> Result<()> {
        Embedding::backward(self, ids, output_grad)
    }

    super::positionless!();
}

/// The settings of an [`Lpe`]. In a model, sizes left at 0 are the model's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LpeConfig {
    /// The number of ids.
    #[serde(skip_serializing_if = "is_unset")]
    pub vocab: usize,
    /// The number of positions.
    #[serde(skip_serializing_if = "is_unset")]
    pub context: usize,
    /// The size of each vector.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// How both tables start. Alone, they are normal with a deviation of 0.02.
    pub init: Option<Init>,
}

impl LpeConfig {
    /// Tables of `[vocab, width]` and `[context, width]`.
    pub fn new(vocab: usize, context: usize, width: usize) -> Self {
        Self { vocab, context, width, init: None }
    }
}

/// Token plus learned position embedding, `wte[id] + wpe[position]`: i32 ids of `[batch, sequence]` give
/// `[batch, sequence, width]`.
///
/// ```
/// use mila::nn::{Lpe, LpeConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut lpe = Lpe::new(LpeConfig::new(2, 3, 1), &device)?; // vocab, context, width
/// lpe.set_weights(&[&[10f32, 20.0], &[1.0, 2.0, 3.0]])?; // `wte` and `wpe`
/// let mut out = lpe.build([1, 2])?.new_output()?;
///
/// let ids = Tensor::from_slice(&[1, 0], [1, 2], &device)?;
/// lpe.forward(&ids, &mut out)?;
/// assert_eq!(out.to_vec::<f32>()?, [21.0, 12.0]);
/// lpe.decode(&ids, &mut out, 1)?; // from position 1
/// assert_eq!(out.to_vec::<f32>()?, [22.0, 13.0]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Lpe {
    wte: Parameter,
    wpe: Parameter,
    op: Op<EmbeddingSpec>,
    pass: Pass,
}

impl Lpe {
    /// Adds into both tables' gradients. Ids have none.
    pub fn backward(&mut self, ids: &Tensor, output_grad: &Tensor) -> Result<()> {
        self.op.expect_sequences(ids)?;
        let op = self.op.backward(ids, output_grad)?;
        let mut tokens = self.wte.grad_unless_frozen()?;
        let mut places = self.wpe.grad_unless_frozen()?;
        let positions = self.pass.context().positions.clone();
        op.backward(ids, positions.as_ref(), output_grad, tokens.as_deref_mut(), places.as_deref_mut())
    }

    fn look_up(&mut self, ids: &Tensor, positions: Positions<'_>, output: &mut Tensor) -> Result<()> {
        self.op.forward(ids, output)?.forward(
            ids,
            &self.wte.resident()?,
            Some((&self.wpe.resident()?, positions)),
            output,
        )
    }
}

impl Component for Lpe {
    type Config = LpeConfig;

    fn declare(LpeConfig { vocab, context, width, init }: LpeConfig, device: &Device) -> Result<Self> {
        limits::sizes(&[("vocab", vocab), ("context", context), ("width", width)])?;
        let table =
            |rows| Parameter::new([rows, width], init.unwrap_or(TABLE_INIT), device).used_as(Usage::Table);
        Ok(Self {
            wte: table(vocab),
            wpe: table(context),
            op: Op::new(EmbeddingSpec { context: Some(context), width, padding: None }),
            pass: Pass::default(),
        })
    }

    fn inherit(config: &mut LpeConfig, site: &Site) {
        fill(&mut config.vocab, site.vocab);
        fill(&mut config.context, site.context);
        fill(&mut config.width, site.width);
        config.init = config.init.or(site.init);
    }

    fn shrink(config: &mut LpeConfig) {
        config.vocab = 0;
        config.context = 0;
        config.width = 0;
    }
}

impl Module for Lpe {
    fn kind(&self) -> &'static str {
        "lpe"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.parameter("wte", &self.wte);
        visitor.parameter("wpe", &self.wpe);
        visitor.operation(&self.op);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let sequence = input.width();
        let context = self.wpe.spec().shape[0];
        ensure!(
            sequence <= context,
            "Lpe: a sequence of {sequence} is longer than the {context} positions; shorten it or raise `context`"
        );
        planner.cache.limit_context(context);
        self.pass = planner.pass.share();
        planner.operation(&mut self.op, input)
    }
}

impl Layer for Lpe {
    fn forward(&mut self, ids: &Tensor, output: &mut Tensor) -> Result<()> {
        self.op.expect_sequences(ids)?;
        let positions = self.pass.context().positions.clone();
        self.look_up(ids, positions.as_ref().map_or(Positions::From(0), Positions::Rows), output)
    }

    fn backward(&mut self, ids: &Tensor, output_grad: &Tensor, _: Gradient<'_>) -> Result<()> {
        Lpe::backward(self, ids, output_grad)
    }

    fn decode_at(&mut self, ids: &Tensor, output: &mut Tensor, position: &mut Position<'_>) -> Result<()> {
        self.look_up(ids, position.positions(), output)
    }
}
