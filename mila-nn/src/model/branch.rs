//! One branch of a block: a layer with its norms and its dropout, whose output is added to the residual stream.

use anyhow::{Context, Result, ensure};
use mila_core::{Device, Gradient, Position, Shape, Slot, Tensor};

use super::{BlockConfig, NormPlacement};
use crate::{Dropout, Layer, LayerConfig, Module, Named, Planner, Site, Visitor};

/// `residual + scale * dropout(post_norm(layer(norm(x))))`, less the parts that it lacks.
#[derive(Clone)]
pub(super) struct Branch {
    names: BranchNames,
    norm: Option<Box<dyn Layer>>,
    layer: Box<dyn Layer>,
    post_norm: Option<Box<dyn Layer>>,
    dropout: Option<Named<Dropout>>,
    scale: f64,
    /// The output of `norm`. It and the other buffers have the stream's shape.
    normed: Slot,
    /// The input of `post_norm`.
    raw: Slot,
    raw_grad: Slot,
    /// The input of the dropout. In `backward`, the gradient before the dropout and the scale.
    apart: Slot,
}

/// The names that a branch's parts have in the block.
#[derive(Clone, Copy)]
pub(super) struct BranchNames {
    norm: &'static str,
    layer: &'static str,
    post_norm: &'static str,
    dropout: &'static str,
}

impl BranchNames {
    pub const ATTENTION: Self = Self {
        norm: "attention_norm",
        layer: "attention",
        post_norm: "attention_post_norm",
        dropout: "attention_dropout",
    };
    pub const MLP: Self =
        Self { norm: "mlp_norm", layer: "mlp", post_norm: "mlp_post_norm", dropout: "mlp_dropout" };
}

/// The gradients that a block's branches hand on, from the last to the first.
pub(super) struct Grads<'a> {
    /// The gradient of the branch's output, unless `stream` holds that.
    pub output: Option<&'a Tensor>,
    /// The gradient of the residual stream, to which a branch adds that of its input.
    pub stream: &'a mut Tensor,
    /// Whether `stream` has been written. The first branch to do so starts it from `output`.
    pub is_started: bool,
    /// A buffer for the gradient of the layer's input.
    pub normed: &'a mut Tensor,
}

impl Branch {
    pub fn declare(
        names: BranchNames,
        layer: &LayerConfig,
        block: &BlockConfig,
        site: &Site,
        device: &Device,
    ) -> Result<Self> {
        let norm_unless = |placement: NormPlacement| {
            (block.norm_placement != placement)
                .then(|| block.norm.declare(site, device))
                .transpose()
                .context("`norm`")
        };
        Ok(Self {
            names,
            norm: norm_unless(NormPlacement::After)?,
            layer: layer.declare(site, device).with_context(|| format!("`{}`", names.layer))?,
            post_norm: norm_unless(NormPlacement::Before)?,
            dropout: Dropout::if_any(block.dropout.unwrap_or(0.0), device)?.map(Named::new),
            scale: block.residual_scale,
            normed: Slot::default(),
            raw: Slot::default(),
            raw_grad: Slot::default(),
            apart: Slot::default(),
        })
    }

    pub fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        if let Some(norm) = &self.norm {
            visitor.child(self.names.norm, &**norm);
        }
        visitor.child(self.names.layer, &*self.layer);
        if let Some(norm) = &self.post_norm {
            visitor.child(self.names.post_norm, &**norm);
        }
        visitor.optional_child(self.names.dropout, &self.dropout);
    }

    /// Whether the layer, or the norm after it, can add the residual itself, as nothing comes between the two.
    fn is_fused(&self) -> bool {
        self.scale == 1.0 && !self.dropout.as_ref().is_some_and(|dropout| dropout.is_active())
    }

    pub fn plan(&mut self, stream: Shape, planner: &mut Planner) -> Result<()> {
        let mut plan_part = |name: &str, part: &mut dyn Module| -> Result<()> {
            let output = planner.child(name, part, stream)?;
            ensure!(output == stream, "`{name}` must keep the shape {stream}, but gives {output}");
            Ok(())
        };
        if let Some(norm) = &mut self.norm {
            plan_part(self.names.norm, &mut **norm)?;
        }
        plan_part(self.names.layer, &mut *self.layer)?;
        if let Some(norm) = &mut self.post_norm {
            plan_part(self.names.post_norm, &mut **norm)?;
        }
        if let Some(dropout) = &mut self.dropout {
            plan_part(self.names.dropout, dropout)?;
        }
        if self.norm.is_some() {
            self.normed = planner.saved(stream);
        }
        if self.post_norm.is_some() {
            self.raw = planner.saved(stream);
            self.raw_grad = planner.backward_scratch(stream);
        }
        self.apart = if self.is_fused() { Slot::default() } else { planner.scratch(stream) };
        Ok(())
    }

    /// The layer between its norms, plus any `residual`.
    fn run_layer(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        mut position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        let mut normed = None;
        if let Some(norm) = &mut self.norm {
            norm.run(input, None, normed.insert(self.normed.fresh(input.shape())?), position.as_deref_mut())?;
        }
        let input = normed.as_ref().unwrap_or(input);
        let Some(post_norm) = &mut self.post_norm else {
            return self.layer.run(input, residual, output, position);
        };
        let mut raw = self.raw.fresh(input.shape())?;
        self.layer.run(input, None, &mut raw, position.as_deref_mut())?;
        post_norm.run(&raw, residual, output, position)
    }

    pub fn run(
        &mut self,
        input: &Tensor,
        residual: &Tensor,
        output: &mut Tensor,
        mut position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        if self.is_fused() {
            return self.run_layer(input, Some(residual), output, position);
        }
        let mut apart = self.dropout.is_some().then(|| self.apart.fresh(input.shape())).transpose()?;
        self.run_layer(input, None, apart.as_mut().unwrap_or(output), position.as_deref_mut())?;
        if let Some((dropout, apart)) = self.dropout.as_mut().zip(apart) {
            dropout.run(&apart, None, output, position)?;
        }
        output.scale(self.scale)?;
        output.add_scaled(residual, 1.0)
    }

    pub fn backward(&mut self, input: &Tensor, grads: &mut Grads<'_>) -> Result<()> {
        let incoming = grads.output.unwrap_or(grads.stream);
        let mut own = None;
        if !self.is_fused() {
            let grad = own.insert(self.apart.fresh(input.shape())?);
            match &mut self.dropout {
                Some(dropout) => dropout.backward(input, incoming, Gradient::Overwrite(grad))?,
                None => grad.copy_from(incoming)?,
            }
            grad.scale(self.scale)?;
        }
        if let Some(post_norm) = &mut self.post_norm {
            let mut raw_grad = self.raw_grad.fresh(input.shape())?;
            post_norm.backward(
                &self.raw.kept()?,
                own.as_ref().unwrap_or(incoming),
                Gradient::Overwrite(&mut raw_grad),
            )?;
            own = Some(raw_grad);
        }

        // What reads the stream is the norm, or else the layer, which is then followed by `post_norm`.
        let (first, grad) = match (&mut self.norm, &own) {
            (None, Some(raw_grad)) => (&mut self.layer, raw_grad),
            (norm, own) => {
                let target = Gradient::Overwrite(grads.normed);
                self.layer.backward(&self.normed.kept()?, own.as_ref().unwrap_or(incoming), target)?;
                (norm.as_mut().context("a branch has a norm")?, &*grads.normed)
            }
        };
        let was_started = std::mem::replace(&mut grads.is_started, true);
        match grads.output.filter(|_| !was_started) {
            Some(output_grad) => first.backward_onto(input, grad, output_grad, grads.stream),
            None => first.backward(input, grad, Gradient::Add(grads.stream)),
        }
    }
}
