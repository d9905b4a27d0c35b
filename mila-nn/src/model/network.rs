//! The model's layers: how they are made from a config, listed and planned.

use anyhow::{Context, Result, ensure};
use mila_core::ops::{EmbeddingSpec, HeadSpec, Math, Op, SoftCapSpec};
use mila_core::{Device, Shape, Slot};

use super::scoring::Scoring;
use super::{Block, ModelConfig};
use crate::{
    Build, Component, Depth, Dropout, Layer, Linear, LinearConfig, Module, ModuleExt, Named, Planner,
    Sequential, Usage, Visitor,
};

/// A decoder-only language model: i32 ids of `[batch, sequence]` give logits of `[batch, sequence, vocab]`.
///
/// Train it with [`backpropagate`](Self::backpropagate), which never holds all the logits. For a loss of your own, use
/// [`log_probs`](Self::log_probs) or [`hidden_states`](Self::hidden_states), and their backward passes.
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
    pub(super) embedding: Box<dyn Layer>,
    /// Whether the backward pass reaches the embedding. It does if any of the embedding was trainable at the build,
    /// or if activations are captured.
    pub(super) embedding_learns: bool,
    pub(super) dropout: Option<Named<Dropout>>,
    pub(super) blocks: Named<Sequential>,
    pub(super) norm: Box<dyn Layer>,
    pub(super) head: Named<Linear>,
    pub(super) soft_cap: Option<Op<SoftCapSpec>>,
    /// Gathers the rows whose logits are wanted: an embedding look-up with the features as its table.
    pub(super) select: Op<EmbeddingSpec>,
    pub(super) scoring: Scoring,
    pub(super) buffers: Buffers,
}

/// The model's own workspace buffers, each `[batch, sequence, width]`.
#[derive(Clone, Default)]
pub(super) struct Buffers {
    /// The first block's input.
    pub embedded: Slot,
    /// The last block's output, before the final norm.
    pub last_block: Slot,
    /// The head's input: the final norm's output, times `head.scale`.
    pub features: Slot,
    /// In `forward`, the embeddings before dropout, or the selected rows. In `backward`, gradients.
    pub spare: Slot,
    /// In `backward`, gradients: it takes turns with `spare`.
    pub grad: Slot,
}

impl Model {
    /// The config that it was made from.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Whether every layer of such a model keeps to document boundaries, so that examples can be packed. One that a
    /// user wrote by hand may look back, and nothing tells it where an example ends.
    #[doc(hidden)]
    pub fn can_pack(config: &ModelConfig, device: &Device) -> Result<bool> {
        let mut model = Self::declare(config.clone(), device)?;
        Ok(!model.estimate(Build::evaluation([1, config.context.min(64)]))?.has_hand_written)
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
            scoring: Scoring::new(HeadSpec { width, vocab, soft_cap, math: Math::default(), teacher: None }),
            buffers: Buffers::default(),
            config,
        };
        model.quantize(&model.config.quantization).context("`model.quantization`")?;
        if let Some(lora) = &model.config.lora {
            model.add_adapters(lora).context("`model.lora`")?;
        }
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
        if let Some(cap) = &self.soft_cap {
            visitor.operation(cap);
        }
    }

    fn plan(&mut self, ids: Shape, planner: &mut Planner) -> Result<Shape> {
        let sequence = ids.width();
        let context = self.config.context;
        ensure!(
            sequence <= context,
            "a sequence of {sequence} is longer than the model's context of {context}; shorten it or raise `model.context`"
        );
        planner.cache.limit_context(context);
        let was_causal = std::mem::replace(&mut planner.is_causal, true);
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
        self.scoring.op.spec.math = planner.math(self.head.weight(), stream.rows())?;
        self.scoring.plan(stream, &self.head, planner)?;
        if let Some(cap) = &mut self.soft_cap {
            cap.spec.unpacks = self.scoring.op.spec.math.unpacks;
            planner.operation(cap, stream)?;
        }
        self.buffers = Buffers {
            embedded: planner.saved(stream),
            last_block: planner.saved(stream),
            features: planner.saved(stream),
            spare: planner.scratch(stream),
            grad: planner.backward_scratch(stream),
        };
        planner.is_causal = was_causal;
        Ok(logits)
    }
}
