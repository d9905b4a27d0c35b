//! A pre-norm residual block.

use anyhow::{Context, Result, ensure};
use mila_core::{Device, Gradient, Position, Shape, Slot, Tensor};
use schemars::JsonSchema;
use serde::Deserializer;

use crate::json::{is_unset, typed};
use crate::layer::add_residual;
use crate::layers::through_run;
use crate::pass::Pass;
use crate::{Component, Dropout, Layer, LayerConfig, Module, Named, Planner, Site, Visitor, config, limits};

/// The settings of a [`Block`]. Each of its three parts can be of any registered type. By default they are
/// LayerNorm, four heads of attention and a plain MLP.
#[config(new(width))]
#[derive(JsonSchema)]
pub struct BlockConfig {
    /// The residual stream's width. In a model, it is the model's.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// The norm before each branch.
    #[serde(deserialize_with = "norm")]
    #[schemars(schema_with = "crate::schema::norm")]
    #[config(default = LayerConfig::plain("layer_norm"))]
    pub norm: LayerConfig,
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

/// A pre-norm transformer block: `x + attention(norm(x))`, and then `x + mlp(norm(x))`.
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
    /// The residual stream between two branches. It and the other buffers have the input's shape.
    middle: Slot,
    /// The stream's gradient, when the input's must be added to.
    stream_grad: Slot,
    normed_grad: Slot,
    /// The build's pass, under activation checkpointing: `backward` must then first run `forward` again.
    recompute: Option<Pass>,
}

/// `x + scale * dropout(layer(norm(x)))`
#[derive(Clone)]
struct Branch {
    names: BranchNames,
    norm: Box<dyn Layer>,
    layer: Box<dyn Layer>,
    dropout: Option<Named<Dropout>>,
    scale: f64,
    normed: Slot,
    /// The layer's output when the residual can't be fused; in `backward`, its gradient.
    apart: Slot,
}

/// The names that a branch's parts have in the block.
#[derive(Clone, Copy)]
struct BranchNames {
    norm: &'static str,
    layer: &'static str,
    dropout: &'static str,
}

impl Branch {
    /// Whether the layer can add the residual itself, as nothing comes between the two.
    fn is_fused(&self) -> bool {
        self.scale == 1.0 && !self.dropout.as_ref().is_some_and(|dropout| dropout.is_active())
    }

    fn plan(&mut self, stream: Shape, planner: &mut Planner) -> Result<()> {
        let mut plan_part = |name: &str, part: &mut dyn Module| -> Result<()> {
            let output = planner.child(name, part, stream)?;
            ensure!(output == stream, "`{name}` must keep the shape {stream}, but gives {output}");
            Ok(())
        };
        plan_part(self.names.norm, &mut *self.norm)?;
        plan_part(self.names.layer, &mut *self.layer)?;
        if let Some(dropout) = &mut self.dropout {
            plan_part(self.names.dropout, dropout)?;
        }
        self.normed = planner.saved(stream);
        self.apart = if self.is_fused() { Slot::default() } else { planner.scratch(stream) };
        Ok(())
    }

    fn run(
        &mut self,
        input: &Tensor,
        output: &mut Tensor,
        mut position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        let mut normed = self.normed.fresh(input.shape())?;
        self.norm.run(input, None, &mut normed, position.as_deref_mut())?;
        if self.is_fused() {
            return self.layer.run(&normed, Some(input), output, position);
        }
        match &mut self.dropout {
            Some(dropout) => {
                let mut apart = self.apart.fresh(input.shape())?;
                self.layer.run(&normed, None, &mut apart, position.as_deref_mut())?;
                dropout.run(&apart, None, output, position)?;
            }
            None => self.layer.run(&normed, None, output, position)?,
        }
        output.scale(self.scale)?;
        output.add_scaled(input, 1.0)
    }

    /// Writes the input's gradient to `stream_grad`. With no `output_grad`, that tensor holds the output's until then.
    fn backward(
        &mut self,
        input: &Tensor,
        output_grad: Option<&Tensor>,
        stream_grad: &mut Tensor,
        normed_grad: &mut Tensor,
    ) -> Result<()> {
        let incoming = output_grad.unwrap_or(stream_grad);
        let mut apart = None;
        if !self.is_fused() {
            let grad = apart.insert(self.apart.fresh(input.shape())?);
            match &mut self.dropout {
                Some(dropout) => dropout.backward(input, incoming, Gradient::Overwrite(grad))?,
                None => grad.copy_from(incoming)?,
            }
            grad.scale(self.scale)?;
        }
        self.layer.backward(
            &self.normed.kept()?,
            apart.as_ref().unwrap_or(incoming),
            Gradient::Overwrite(normed_grad),
        )?;
        match output_grad {
            Some(output_grad) => self.norm.backward_onto(input, normed_grad, output_grad, stream_grad),
            None => self.norm.backward(input, normed_grad, Gradient::Add(stream_grad)),
        }
    }
}

impl Block {
    pub(super) fn declare_at(config: &BlockConfig, site: &Site, device: &Device) -> Result<Self> {
        limits::positive(&[("residual_scale", config.residual_scale)])?;
        let parts = [
            (
                BranchNames { norm: "attention_norm", layer: "attention", dropout: "attention_dropout" },
                &config.attention,
            ),
            (BranchNames { norm: "mlp_norm", layer: "mlp", dropout: "mlp_dropout" }, &config.mlp),
        ];
        let mut branches = Vec::new();
        for (names, layer) in parts {
            let Some(layer) = layer else { continue };
            branches.push(Branch {
                names,
                norm: config.norm.declare(site, device).context("`norm`")?,
                layer: layer.declare(site, device).with_context(|| format!("`{}`", names.layer))?,
                dropout: Dropout::if_any(config.dropout.unwrap_or(0.0), device)?.map(Named::new),
                scale: config.residual_scale,
                normed: Slot::default(),
                apart: Slot::default(),
            });
        }
        ensure!(!branches.is_empty(), "a block needs `attention`, `mlp` or both");
        Ok(Self {
            branches,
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
            visitor.child(branch.names.norm, &*branch.norm);
            visitor.child(branch.names.layer, &*branch.layer);
            visitor.optional_child(branch.names.dropout, &branch.dropout);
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
        self.middle = if self.branches.len() > 1 { planner.saved(input) } else { Slot::default() };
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
            first.run(input, &mut middle, position.as_deref_mut())?;
            second.run(&middle, output, position)?;
        } else {
            self.branches[0].run(input, output, position)?;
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
        let mut output_grad = Some(output_grad);
        if let Some(second) = self.branches.get_mut(1) {
            second.backward(&self.middle.kept()?, output_grad.take(), stream_grad, &mut normed_grad)?;
        }
        self.branches[0].backward(input, output_grad, stream_grad, &mut normed_grad)?;
        if let Some(own) = own {
            input_grad.add_scaled(&own, 1.0)?;
        }
        Ok(())
    }
}
