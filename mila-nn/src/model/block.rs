//! A pre-norm residual block.

use anyhow::{Context, Result, ensure};
use mila_core::{Device, Gradient, Position, Shape, Slot, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::json::{is_unset, typed};
use crate::layers::through_run;
use crate::pass::Pass;
use crate::{Component, Dropout, Layer, LayerConfig, Module, Named, Planner, Site, Visitor, limits};

/// The settings of a [`Block`]. Each of its three parts can be of any registered type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BlockConfig {
    /// The residual stream's width. In a model, it is the model's.
    #[serde(skip_serializing_if = "is_unset")]
    pub width: usize,
    /// What comes before each branch.
    #[serde(deserialize_with = "norm")]
    #[schemars(schema_with = "crate::schema::norm")]
    pub norm: LayerConfig,
    /// The first branch, if any.
    #[serde(deserialize_with = "attention")]
    #[schemars(schema_with = "crate::schema::attention")]
    pub attention: Option<LayerConfig>,
    /// The second branch, if any.
    #[serde(deserialize_with = "mlp")]
    #[schemars(schema_with = "crate::schema::mlp")]
    pub mlp: Option<LayerConfig>,
    /// The dropout on each branch's output. By default the model's; alone, none.
    pub dropout: Option<f64>,
    /// What each branch's output is multiplied by.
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
    /// LayerNorm, four heads of attention and a plain MLP.
    pub fn new(width: usize) -> Self {
        let [norm, attention, mlp] = ["layer_norm", "attention", "mlp"].map(LayerConfig::plain);
        Self { width, norm, attention: Some(attention), mlp: Some(mlp), dropout: None, residual_scale: 1.0 }
    }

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

impl Default for BlockConfig {
    fn default() -> Self {
        Self::new(0)
    }
}

/// `x + attention(norm(x))`, and then `x + mlp(norm(x))`.
///
/// ```
/// use mila::nn::{Block, BlockConfig, LayerConfig, MoeConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut config = BlockConfig::new(16);
/// config.mlp = Some(LayerConfig::new("moe", &MoeConfig::new(16, 8, 4, 2))?);
/// let block = Block::new(config, &device)?;
/// assert_eq!(*block.parameter_spec("mlp.experts.down")?.shape, [4, 16, 8]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Block {
    /// One or two.
    branches: Vec<Branch>,
    /// The stream between two branches.
    middle: Slot,
    /// The stream's gradient, when the input's must be added to.
    stream_grad: Slot,
    normed_grad: Slot,
    /// The build's pass, if `backward` must first run `forward` again.
    recompute: Option<Pass>,
}

/// `x + scale * dropout(layer(norm(x)))`
#[derive(Clone)]
struct Branch {
    /// Of the norm, the layer and the dropout.
    names: [&'static str; 3],
    norm: Box<dyn Layer>,
    layer: Box<dyn Layer>,
    dropout: Option<Named<Dropout>>,
    scale: f64,
    normed: Slot,
    /// The layer's output when the residual can't be fused; in `backward`, its gradient.
    apart: Slot,
}

impl Branch {
    fn is_fused(&self) -> bool {
        self.scale == 1.0 && !self.dropout.as_ref().is_some_and(|dropout| dropout.is_active())
    }

    fn plan(&mut self, stream: Shape, planner: &mut Planner) -> Result<()> {
        let parts: [Option<&mut dyn Module>; 3] =
            [Some(&mut *self.norm), Some(&mut *self.layer), self.dropout.as_mut().map(|d| d as _)];
        for (name, part) in self.names.into_iter().zip(parts) {
            let output = part.map_or(Ok(stream), |part| planner.child(name, part, stream))?;
            ensure!(output == stream, "`{name}` must keep the shape {stream}, but gives {output}");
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

    /// Turns `stream_grad` from the output's gradient into the input's.
    fn backward(&mut self, input: &Tensor, stream_grad: &mut Tensor, normed_grad: &mut Tensor) -> Result<()> {
        let mut apart = None;
        if !self.is_fused() {
            let grad = apart.insert(self.apart.fresh(input.shape())?);
            match &mut self.dropout {
                Some(dropout) => dropout.backward(input, stream_grad, Gradient::Overwrite(grad))?,
                None => grad.copy_from(stream_grad)?,
            }
            grad.scale(self.scale)?;
        }
        self.layer.backward(
            &self.normed.kept()?,
            apart.as_ref().unwrap_or(stream_grad),
            Gradient::Overwrite(normed_grad),
        )?;
        self.norm.backward(input, normed_grad, Gradient::Add(stream_grad))
    }
}

impl Block {
    pub(super) fn declare_at(config: &BlockConfig, site: &Site, device: &Device) -> Result<Self> {
        limits::positive(&[("residual_scale", config.residual_scale)])?;
        let parts = [
            (["attention_norm", "attention", "attention_dropout"], &config.attention),
            (["mlp_norm", "mlp", "mlp_dropout"], &config.mlp),
        ];
        let mut branches = Vec::new();
        for (names, layer) in parts.into_iter().filter_map(|(names, layer)| Some((names, layer.as_ref()?))) {
            branches.push(Branch {
                names,
                norm: config.norm.declare(site, device).context("`norm`")?,
                layer: layer.declare(site, device).with_context(|| format!("`{}`", names[1]))?,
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

impl Module for Block {
    fn kind(&self) -> &'static str {
        "block"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        for branch in &self.branches {
            visitor.child(branch.names[0], &*branch.norm);
            visitor.child(branch.names[1], &*branch.layer);
            visitor.optional_child(branch.names[2], &branch.dropout);
        }
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.recompute = planner.recompute.then(|| planner.pass.share());
        if planner.recompute {
            planner.workspace.save_for_one_call();
        }
        self.branches.iter_mut().try_for_each(|branch| branch.plan(input, planner))?;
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
        residual.map_or(Ok(()), |residual| output.add_scaled(residual, 1.0))
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        if let Some(pass) = self.recompute.as_ref().map(Pass::share) {
            // The output is not wanted, and this slot is free until the branches' backward passes.
            let mut output = self.normed_grad.fresh(input.shape())?;
            pass.repeat(|| self.forward(input, &mut output))?;
        }
        let (input_grad, add) = input_grad.open(input.shape())?;
        let mut own = add.then(|| self.stream_grad.fresh(input.shape())).transpose()?;
        let stream_grad = own.as_mut().unwrap_or(input_grad);
        let mut normed_grad = self.normed_grad.fresh(input.shape())?;
        output_grad.expect_shape("an output gradient", input.shape())?;
        stream_grad.copy_from(output_grad)?;
        if let Some(second) = self.branches.get_mut(1) {
            second.backward(&self.middle.kept()?, stream_grad, &mut normed_grad)?;
        }
        self.branches[0].backward(input, stream_grad, &mut normed_grad)?;
        own.map_or(Ok(()), |own| input_grad.add_scaled(&own, 1.0))
    }
}
