//! Token embeddings, with or without learned positions.

use anyhow::{Result, ensure};
use mila_core::ops::{EmbeddingSpec, Op, Positions};
use mila_core::{Device, Gradient, Position, Shape, Tensor};
use schemars::JsonSchema;

use crate::pass::Pass;
use crate::{Component, Init, Layer, Module, Parameter, Planner, Usage, component, config, limits};

const TABLE_INIT: Init = Init::Normal { std: 0.02 };

/// The settings of an [`Embedding`]. In a model, sizes left at 0 are the model's.
#[config(new(vocab, width))]
#[derive(JsonSchema)]
pub struct EmbeddingConfig {
    /// The number of token ids.
    #[config(inherit)]
    pub vocab: usize,
    /// The size of each vector.
    #[config(inherit)]
    pub width: usize,
    /// How the table is initialised. Outside a model, it is normal with a standard deviation of 0.02.
    #[config(inherit)]
    pub init: Option<Init>,
    /// An id whose look-ups give its vector no gradient, as PyTorch's `padding_idx`.
    #[serde(skip_serializing_if = "Option::is_none")]
    // A gradient check drops it, as that id's gradient is wrong on purpose.
    #[config(shrink = None)]
    pub padding: Option<usize>,
}

/// A token embedding: `weight[id]`, in a table of `[vocab, width]`.
///
/// # Shapes
///
/// - input: i32 ids of `[batch, sequence]`
/// - output: `[batch, sequence, width]`
///
/// # Example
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
#[derive(Clone, Module)]
#[module(chain(op))]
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

#[component]
impl Component for Embedding {
    type Config = EmbeddingConfig;

    fn declare(config: EmbeddingConfig, device: &Device) -> Result<Self> {
        let EmbeddingConfig { vocab, width, init, padding } = config;
        limits::sizes(&[("vocab", vocab), ("width", width)])?;
        ensure!(padding.is_none_or(|id| id < vocab), "`padding` must be one of the {vocab} ids, from 0");
        let weight = Parameter::new([vocab, width], init.unwrap_or(TABLE_INIT), device).used_as(Usage::Table);
        Ok(Self { weight, op: Op::new(EmbeddingSpec { context: None, width, padding }) })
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
#[config(new(vocab, context, width))]
#[derive(JsonSchema)]
pub struct LpeConfig {
    /// The number of token ids.
    #[config(inherit)]
    pub vocab: usize,
    /// The number of positions.
    #[config(inherit)]
    pub context: usize,
    /// The size of each vector.
    #[config(inherit)]
    pub width: usize,
    /// How both tables are initialised. Outside a model, they are normal with a standard deviation of 0.02.
    #[config(inherit)]
    pub init: Option<Init>,
}

/// Token plus learned position embedding: `wte[id] + wpe[position]`, in tables of `[vocab, width]` and
/// `[context, width]`.
///
/// See Radford et al., 2018, "Improving Language Understanding by Generative Pre-Training".
///
/// # Shapes
///
/// - input: i32 ids of `[batch, sequence]`
/// - output: `[batch, sequence, width]`
///
/// # Example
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
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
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
        let mut wte_grad = self.wte.grad_unless_frozen()?;
        let mut wpe_grad = self.wpe.grad_unless_frozen()?;
        let positions = self.pass.context().positions.clone();
        op.backward(ids, positions.as_ref(), output_grad, wte_grad.as_deref_mut(), wpe_grad.as_deref_mut())
    }

    fn look_up(&mut self, ids: &Tensor, positions: Positions<'_>, output: &mut Tensor) -> Result<()> {
        self.op.forward(ids, output)?.forward(
            ids,
            &self.wte.resident()?,
            Some((&self.wpe.resident()?, positions)),
            output,
        )
    }

    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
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

#[component]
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
