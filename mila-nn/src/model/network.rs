//! The model's layers, and its passes from ids to logits.

use anyhow::{Context, Result, ensure};
use mila_core::ops::{EmbeddingSpec, HeadSpec, Math, Op, SoftCapSpec};
use mila_core::{Device, Gradient, Position, Shape, Slot, Tensor, Weights};

use super::loss::Scoring;
use super::{Block, ModelConfig};
use crate::layers::{through_run, trained_form};
use crate::{
    Component, Depth, Dropout, Layer, Linear, LinearConfig, Module, ModuleExt, Named, Planner, Sequential,
    Usage, Visitor,
};

/// A decoder-only language model: i32 ids of `[batch, sequence]` give logits of `[batch, sequence, vocab]`.
///
/// Train it with [`backpropagate`](Self::backpropagate), which never holds all the logits.
///
/// ```
/// use mila::nn::{Batch, Model, ModelConfig, Optimizer, OptimizerConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let config = ModelConfig::from_json(r#"{"vocab": 5, "context": 8, "width": 16, "layers": 1}"#)?;
/// let mut model = Model::new(config, &device)?;
/// let mut optimizer = Optimizer::new(&OptimizerConfig::adamw(0.02), &model)?;
///
/// model.build([1, 4])?; // the largest [batch, sequence]
/// let batches = [Batch::new(&[0, 1, 2, 3], &[1, 2, 3, 4], 4, &device)?];
/// for _ in 0..50 {
///     model.backpropagate(&batches)?;
///     optimizer.step()?;
/// }
/// assert!(model.take_metrics()?.loss < 1.0);
///
/// let plan = model.build(Build::evaluation([1, 1]))?;
/// let (mut cache, mut logits) = (plan.new_cache()?, plan.new_output()?);
/// let first = Tensor::from_slice(&[0], [1, 1], &device)?;
/// model.decode(&first, &mut logits, cache.advance(&[(0, 1)])?)?;
/// assert_eq!(mila::lazy::LazyTensor::from(logits).argmax(None)?.item::<i32>()?, 1);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Model {
    config: ModelConfig,
    embedding: Box<dyn Layer>,
    /// Whether the backward pass reaches the embedding: if any of it was not frozen at the build, or to capture.
    embedding_learns: bool,
    dropout: Option<Named<Dropout>>,
    blocks: Named<Sequential>,
    norm: Box<dyn Layer>,
    pub(super) head: Named<Linear>,
    soft_cap: Option<Op<SoftCapSpec>>,
    /// Picks the rows whose logits are wanted, with the hidden states as its table.
    select: Op<EmbeddingSpec>,
    pub(super) scoring: Scoring,
    pub(super) buffers: Buffers,
}

/// All are `[batch, sequence, width]`.
#[derive(Clone, Default)]
pub(super) struct Buffers {
    /// The blocks' input and output, and the head's input.
    embedded: Slot,
    hidden: Slot,
    pub features: Slot,
    /// In `forward` the embeddings before dropout, or the selected rows; in `backward`, gradients.
    spare: Slot,
    pub grad: Slot,
}

impl Model {
    /// The config that it was made from.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Adds into every parameter's gradient, after `forward` on the same ids. Ids have none.
    pub fn backward(&mut self, ids: &Tensor, logits_grad: &Tensor) -> Result<()> {
        let features = self.buffers.features.kept()?;
        let mut grad = self.buffers.grad.fresh(features.shape())?;
        if let Some(cap) = &mut self.soft_cap {
            ensure!(
                !self.head.is_adapted(),
                "a head with both an adapter and a soft cap has no backward pass from logits; use `backpropagate`"
            );
            let op = cap.backward(&features, logits_grad)?;
            let weight = self.head.weight();
            let values = trained_form(weight)?;
            let mut weight_grad = weight.grad_unless_frozen()?;
            op.backward(&features, &values, logits_grad, weight_grad.as_deref_mut(), &mut grad)?;
        } else {
            self.head.backward(&features, logits_grad, Gradient::Overwrite(&mut grad))?;
        }
        self.features_backward(ids, grad, &mut |_| Ok(()))
    }

    /// Like `decode`, but computes logits only for the rows of `ids` that the i32 `rows` lists, as
    /// `[1, rows, vocab]`. With no rows it only fills the cache.
    pub fn decode_selected<'a>(
        &mut self,
        ids: &Tensor,
        rows: &Tensor,
        logits: &mut Tensor,
        position: impl Into<Position<'a>>,
    ) -> Result<()> {
        let mut position = position.into();
        let outcome = ids.device().backend().as_one_pass(&mut || {
            let features = self.features(ids, Some(&mut position))?;
            let count = rows.shape().elements();
            let mut rows = rows.clone();
            if count == 0 {
                return logits.fit([1, 0, self.config.vocab]);
            }
            rows.fit([1, count])?;
            let mut selected = self.buffers.spare.fresh([1, count, self.config.width])?;
            let op = self.select.forward(&rows, &mut selected)?;
            op.forward(&rows, &Weights::Dense(features), None, &mut selected)
                .context("a selected row is not in the input")?;
            self.logits(&selected, logits)
        });
        position.finish(outcome)
    }

    fn logits(&mut self, features: &Tensor, logits: &mut Tensor) -> Result<()> {
        self.head.forward(features, logits)?;
        self.soft_cap.as_mut().map_or(Ok(()), |cap| cap.get()?.forward(logits))
    }

    /// Everything before the head.
    pub(super) fn features(
        &mut self,
        ids: &Tensor,
        mut position: Option<&mut Position<'_>>,
    ) -> Result<Tensor> {
        let shape = self.select.ready(ids).context("Model")?.1;
        let mut embedded = self.buffers.embedded.fresh(shape)?;
        if let Some(dropout) = &mut self.dropout {
            let mut plain = self.buffers.spare.fresh(shape)?;
            self.embedding.run(ids, None, &mut plain, position.as_deref_mut())?;
            dropout.run(&plain, None, &mut embedded, position.as_deref_mut())?;
        } else {
            self.embedding.run(ids, None, &mut embedded, position.as_deref_mut())?;
        }
        embedded.scale(self.config.embedding_scale)?;
        let mut hidden = self.buffers.hidden.fresh(shape)?;
        let mut features = self.buffers.features.fresh(shape)?;
        ids.device().backend().as_one_pass(&mut || {
            self.blocks.run(&embedded, None, &mut hidden, position.as_deref_mut())?;
            self.norm.run(&hidden, None, &mut features, position.as_deref_mut())
        })?;
        // The head has no bias, so scaling its input scales the logits, at a fraction of the cost.
        features.scale(self.config.head.scale)?;
        Ok(features)
    }

    pub(super) fn features_backward(
        &mut self,
        ids: &Tensor,
        mut grad: Tensor,
        left: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let embedded = self.buffers.embedded.kept()?;
        let mut other = self.buffers.spare.fresh(grad.shape())?;
        grad.scale(self.config.head.scale)?;
        self.norm.backward(&self.buffers.hidden.kept()?, &grad, Gradient::Overwrite(&mut other))?;
        self.blocks.backward_with([&embedded, &other], Gradient::Overwrite(&mut grad), |blocks, grad| {
            blocks.backward_each(&embedded, &other, grad, left)
        })?;
        if !self.embedding_learns {
            return Ok(());
        }
        grad.scale(self.config.embedding_scale)?;
        if let Some(dropout) = &mut self.dropout {
            dropout.backward(&embedded, &grad, Gradient::Overwrite(&mut other))?;
            std::mem::swap(&mut grad, &mut other);
        }
        self.embedding.backward(ids, &grad, Gradient::Overwrite(&mut other))
    }
}

impl Component for Model {
    type Config = ModelConfig;

    fn declare(config: ModelConfig, device: &Device) -> Result<Self> {
        let site = config.site().context("`model`")?;
        let vocab = config.vocab;
        let width = config.width;
        let soft_cap = config.head.soft_cap;
        let embedding = config.embedding.declare(&site, device).context("`model.embedding`")?;
        let mut blocks = Sequential::new();
        for (layer, block) in config.blocks()?.iter().enumerate() {
            blocks = blocks.then(
                Block::declare_at(block, &site, device)
                    .with_context(|| format!("`model.block` of layer {layer}"))?,
            );
        }
        let head = if config.head.tied {
            let tables = embedding.named_parameters(Depth::All);
            let table = tables.iter().find(|(_, table)| *table.spec().shape == [vocab, width]);
            Linear::tied(&table.context("the embedding has no [vocab, width] table to tie the head to; set `model.head.tied` to false")?.1)?
        } else {
            let init =
                config.head.init.or(if config.init.zero_outputs { site.output_init } else { site.init });
            Linear::declare(LinearConfig { inputs: width, outputs: vocab, bias: Some(false), init }, device)?
                .used_as(Usage::Table)
        };
        let model = Self {
            embedding,
            embedding_learns: true,
            dropout: Dropout::if_any(config.dropout, device).context("`model`")?.map(Named::new),
            blocks: Named::new(blocks),
            norm: config.block.norm.declare(&site, device).context("`model.block.norm`")?,
            head: Named::new(head),
            soft_cap: soft_cap.map(|cap| Op::new(SoftCapSpec { width, vocab, cap, unpacks: false })),
            select: Op::new(EmbeddingSpec { context: None, width, padding: None }),
            scoring: Scoring::new(HeadSpec { width, vocab, soft_cap, math: Math::default() }),
            buffers: Buffers::default(),
            config,
        };
        model.quantize(&model.config.quantization).context("`model.quantization`")?;
        model.config.lora.iter().try_for_each(|lora| model.add_adapters(lora)).context("`model.lora`")?;
        Ok(model)
    }
}

impl Module for Model {
    fn kind(&self) -> &'static str {
        "model"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.child("embedding", &*self.embedding);
        visitor.optional_child("dropout", &self.dropout);
        visitor.child("blocks", &self.blocks);
        visitor.child("norm", &*self.norm);
        visitor.child("head", &self.head);
        visitor.operation(&self.scoring.op);
        self.soft_cap.iter().for_each(|cap| visitor.operation(cap));
    }

    fn plan(&mut self, ids: Shape, planner: &mut Planner) -> Result<Shape> {
        let sequence = ids.width();
        let context = self.config.context;
        ensure!(
            sequence <= context,
            "a sequence of {sequence} is longer than the model's context of {context}; shorten it or raise `model.context`"
        );
        planner.cache.limit_context(context);
        let stream = self.select.build(ids, &mut planner.workspace)?;
        let embedded = planner.child("embedding", &mut *self.embedding, ids)?;
        ensure!(embedded == stream, "the embedding must give {stream}, but gives {embedded}");
        if let Some(dropout) = &mut self.dropout {
            planner.child("dropout", dropout, stream)?;
        }
        // No gradient is needed below the first part that learns.
        self.embedding_learns = self.embedding.trainable_count() > 0 || !planner.captures.is_empty();
        let idle = self
            .blocks
            .layers()
            .iter()
            .take_while(|block| !self.embedding_learns && block.trainable_count() == 0);
        self.blocks.idle = idle.count();
        planner.child("blocks", &mut self.blocks, stream)?;
        planner.child("norm", &mut *self.norm, stream)?;
        let logits = planner.child("head", &mut self.head, stream)?;
        self.scoring.op.spec.math = planner.math(self.head.weight())?;
        self.scoring.plan(stream, &self.head, planner)?;
        if let Some(cap) = &mut self.soft_cap {
            cap.spec.unpacks = self.scoring.op.spec.math.unpacks;
            planner.operation(cap, stream)?;
        }
        self.buffers = Buffers {
            embedded: planner.saved(stream),
            hidden: planner.saved(stream),
            features: planner.saved(stream),
            spare: planner.scratch(stream),
            grad: planner.backward_scratch(stream),
        };
        Ok(logits)
    }
}

impl Layer for Model {
    through_run!();

    fn run(
        &mut self,
        ids: &Tensor,
        residual: Option<&Tensor>,
        logits: &mut Tensor,
        mut position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        ids.device().backend().as_one_pass(&mut || {
            let features = self.features(ids, position.as_deref_mut())?;
            self.logits(&features, logits)?;
            residual.map_or(Ok(()), |residual| logits.add_scaled(residual, 1.0))
        })
    }

    fn backward(&mut self, ids: &Tensor, logits_grad: &Tensor, _: Gradient<'_>) -> Result<()> {
        Model::backward(self, ids, logits_grad)
    }
}
