//! A residual block.

use anyhow::{Result, ensure};
use mila_core::{Device, Gradient, Position, Shape, Slot, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::branch::{Branch, BranchNames, Grads};
use crate::json::{is_unset, typed};
use crate::layer::add_residual;
use crate::layers::through_run;
use crate::pass::Pass;
use crate::{Component, Layer, LayerConfig, Module, Planner, Site, Visitor, config, limits};

/// The settings of a [`Block`]. Each of its three parts can be of any registered type. By default they are
/// LayerNorm, four heads of attention and a plain MLP.
#[config(new(width))]
#[derive(JsonSchema)]
pub struct BlockConfig {
    /// The residual stream's width. In a model, it is the model's.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// The norm of each branch.
    #[serde(deserialize_with = "norm")]
    #[schemars(schema_with = "crate::schema::norm")]
    #[config(default = LayerConfig::plain("layer_norm"))]
    pub norm: LayerConfig,
    /// Where each branch has that norm.
    #[serde(skip_serializing_if = "NormPlacement::is_before")]
    pub norm_placement: NormPlacement,
    /// The first branch, if any.
    #[serde(deserialize_with = "attention")]
    #[schemars(schema_with = "crate::schema::attention")]
    #[config(default = Some(LayerConfig::plain("attention")))]
    pub attention: Option<LayerConfig>,
    /// The second branch, if any.
    #[serde(deserialize_with = "mlp")]
    #[schemars(schema_with = "crate::schema::mlp")]
    #[config(default = Some(LayerConfig::plain("mlp")))]
    pub mlp: Option<LayerConfig>,
    /// The dropout on each branch's output. By default the model's; alone, none.
    pub dropout: Option<f64>,
    /// What each branch's output is multiplied by.
    #[config(default = 1.0)]
    pub residual_scale: f64,
    /// Whether both branches read the block's input, as in GPT-NeoX. Otherwise the second also sees the first one's output.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub parallel: bool,
}

/// Where a branch has its norm. The residual stream itself passes through none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NormPlacement {
    /// `x + layer(norm(x))`
    #[default]
    Before,
    /// `x + post_norm(layer(x))`, as in OLMo 2.
    After,
    /// `x + post_norm(layer(norm(x)))`, as in Gemma 3.
    Both,
}

impl NormPlacement {
    fn is_before(&self) -> bool {
        *self == Self::Before
    }
}

fn norm<'de, D: Deserializer<'de>>(deserializer: D) -> Result<LayerConfig, D::Error> {
    typed(deserializer, "layer_norm")
}

fn attention<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<LayerConfig>, D::Error> {
    typed(deserializer, "attention")
}

fn mlp<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<LayerConfig>, D::Error> {
    typed(deserializer, "mlp")
}

impl BlockConfig {
    /// The same architecture, small enough for a gradient check.
    pub(crate) fn shrunk(&self) -> Result<Self> {
        let shrunk = |branch: &Option<LayerConfig>| branch.as_ref().map(LayerConfig::shrunk).transpose();
        Ok(Self {
            width: 0,
            norm: self.norm.shrunk()?,
            attention: shrunk(&self.attention)?,
            mlp: shrunk(&self.mlp)?,
            ..*self
        })
    }
}

/// A transformer block. By default it is pre-norm: `x + attention(norm(x))`, and then `x + mlp(norm(x))`.
///
/// See Xiong et al., 2020, "On Layer Normalization in the Transformer Architecture" (arXiv:2002.04745).
///
/// # Shapes
///
/// - input: `[batch, sequence, width]`
/// - output: `[batch, sequence, width]`
///
/// # Example
///
/// ```
/// use mila::nn::{Block, BlockConfig, LayerConfig, MoeConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let config = BlockConfig::new(16).with_mlp(LayerConfig::new("moe", &MoeConfig::new(16, 8, 4, 2))?);
/// let block = Block::new(config, &device)?;
/// assert_eq!(*block.parameter_spec("mlp.experts.down")?.shape, [4, 16, 8]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Block {
    /// The attention branch, the MLP branch, or both in that order.
    branches: Vec<Branch>,
    parallel: bool,
    /// The residual stream between two branches. It and the other buffers have the input's shape.
    middle: Slot,
    /// The stream's gradient, when the input's must be added to.
    stream_grad: Slot,
    normed_grad: Slot,
    /// The build's pass, under activation checkpointing: `backward` must then first run `forward` again.
    recompute: Option<Pass>,
}

impl Block {
    pub(super) fn declare_at(config: &BlockConfig, site: &Site, device: &Device) -> Result<Self> {
        limits::positive(&[("residual_scale", config.residual_scale)])?;
        let mut branches = Vec::new();
        for (names, layer) in [(BranchNames::ATTENTION, &config.attention), (BranchNames::MLP, &config.mlp)] {
            if let Some(layer) = layer {
                branches.push(Branch::declare(names, layer, config, site, device)?);
            }
        }
        ensure!(!branches.is_empty(), "a block needs `attention`, `mlp` or both");
        Ok(Self {
            branches,
            parallel: config.parallel,
            middle: Slot::default(),
            stream_grad: Slot::default(),
            normed_grad: Slot::default(),
            recompute: None,
        })
    }
}

impl Component for Block {
    type Config = BlockConfig;

    fn declare(config: BlockConfig, device: &Device) -> Result<Self> {
        Self::declare_at(&config, &Site { width: config.width, ..Site::default() }, device)
    }
}

// Not derived, as the parts of its branches are its own children.
impl Module for Block {
    fn kind(&self) -> &'static str {
        "block"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        for branch in &self.branches {
            branch.visit(visitor);
        }
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.recompute = planner.recompute.then(|| planner.pass.share());
        if planner.recompute {
            planner.workspace.save_for_one_call();
        }
        for branch in &mut self.branches {
            branch.plan(input, planner)?;
        }
        self.middle = match self.branches.len() {
            1 => Slot::default(),
            _ if self.parallel => planner.scratch(input),
            _ => planner.saved(input),
        };
        self.stream_grad = planner.backward_scratch(input);
        self.normed_grad = planner.backward_scratch(input);
        Ok(input)
    }
}

impl Layer for Block {
    through_run!();

    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        mut position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        if let [first, second] = &mut self.branches[..] {
            let mut middle = self.middle.fresh(input.shape())?;
            first.run(input, input, &mut middle, position.as_deref_mut())?;
            second.run(if self.parallel { input } else { &middle }, &middle, output, position)?;
        } else {
            self.branches[0].run(input, input, output, position)?;
        }
        add_residual(output, residual)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        if let Some(pass) = self.recompute.as_ref().map(Pass::share) {
            // The output is not wanted, and this buffer is free until the branches' backward passes.
            let mut output = self.normed_grad.fresh(input.shape())?;
            pass.repeat(|| self.forward(input, &mut output))?;
        }
        let (input_grad, add) = input_grad.open(input.shape())?;
        let mut own = add.then(|| self.stream_grad.fresh(input.shape())).transpose()?;
        let stream_grad = own.as_mut().unwrap_or(input_grad);
        let mut normed_grad = self.normed_grad.fresh(input.shape())?;
        output_grad.expect_shape("an output gradient", input.shape())?;
        let mut grads = Grads {
            output: Some(output_grad),
            stream: stream_grad,
            normed: &mut normed_grad,
            is_started: false,
        };
        if let Some(second) = self.branches.get_mut(1) {
            if self.parallel {
                second.backward(input, &mut grads)?;
            } else {
                second.backward(&self.middle.kept()?, &mut grads)?;
                grads.output = None;
            }
        }
        self.branches[0].backward(input, &mut grads)?;
        if let Some(own) = own {
            input_grad.add_scaled(&own, 1.0)?;
        }
        Ok(())
    }
}
