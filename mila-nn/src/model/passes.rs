//! The model's forward pass from ids to hidden states and logits, and the backward pass from those.

use anyhow::{Context, Result, ensure};
use mila_core::{Gradient, Position, Tensor, Weights};

use super::scoring::Written;
use super::{Batch, Model};
use crate::Layer;
use crate::layers::trained_form;

impl Model {
    /// Adds into every parameter's gradient, after `forward` on the same ids.
    ///
    /// # Shapes
    ///
    /// - `ids`: i32 `[batch, sequence]`, which have no gradient
    /// - `logits_grad`: `[batch, sequence, vocab]`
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
    /// `[1, rows, vocab]`. With no rows it only fills the KV cache.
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
                return logits.fit([1, 0, self.config().vocab]);
            }
            rows.fit([1, count])?;
            let mut selected = self.buffers.spare.fresh([1, count, self.config().width])?;
            let op = self.select.forward(&rows, &mut selected)?;
            op.forward(&rows, &Weights::Dense(features), None, &mut selected)
                .context("a selected row is not in the input")?;
            self.logits(&selected, logits)
        });
        position.finish(outcome)
    }

    /// Like `decode`, but gives each token's log-probability of its target, as [`log_probs`](Self::log_probs) does.
    ///
    /// # Shapes
    ///
    /// - `ids`, `targets`: i32 of one shape. A negative target is not scored.
    /// - `log_probs`: fitted to that shape
    #[doc(hidden)]
    pub fn decode_log_probs<'a>(
        &mut self,
        ids: &Tensor,
        targets: &Tensor,
        log_probs: &mut Tensor,
        position: impl Into<Position<'a>>,
    ) -> Result<()> {
        let mut position = position.into();
        let outcome = self.features(ids, Some(&mut position)).and_then(|features| {
            log_probs.fit(ids.shape())?;
            self.scoring.run(&mut self.head, &features, targets, Written::LogProbs(log_probs), None)
        });
        position.finish(outcome)
    }

    /// Runs one block alone, on its `input` for `batch`, which is `[batch, sequence, width]`.
    #[doc(hidden)]
    pub fn run_block(
        &mut self,
        index: usize,
        batch: &Batch,
        input: &Tensor,
        output: &mut Tensor,
    ) -> Result<()> {
        self.scoring.saved = None;
        let _context = self.scoring.enter(batch, 0, None);
        let block = self.blocks.layers_mut().get_mut(index).context("there is no such block")?;
        block.run(input, None, output, None)
    }

    fn logits(&mut self, features: &Tensor, logits: &mut Tensor) -> Result<()> {
        self.head.forward(features, logits)?;
        if let Some(cap) = &mut self.soft_cap {
            cap.get()?.forward(logits)?;
        }
        Ok(())
    }

    /// Runs everything before the head, and gives the head's input, `[batch, sequence, width]`.
    pub(super) fn features(&mut self, ids: &Tensor, position: Option<&mut Position<'_>>) -> Result<Tensor> {
        let mut features = self.backbone(ids, position)?;
        // The head has no bias, so scaling its input scales the logits, at a fraction of the cost.
        features.scale(self.config().head.scale)?;
        Ok(features)
    }

    /// The backward pass of `features`. `blocks_left` is told after each block how many are still to come.
    pub(super) fn features_backward(
        &mut self,
        ids: &Tensor,
        mut grad: Tensor,
        blocks_left: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        grad.scale(self.config().head.scale)?;
        self.backbone_backward(ids, grad, blocks_left)
    }

    /// Runs the embedding, the blocks and the final norm. It gives the hidden states, in the `features` buffer.
    pub(super) fn backbone(
        &mut self,
        ids: &Tensor,
        mut position: Option<&mut Position<'_>>,
    ) -> Result<Tensor> {
        self.scoring.saved = None;
        let shape = self.select.ready(ids).context("Model")?.1;
        let mut embedded = self.buffers.embedded.fresh(shape)?;
        if let Some(dropout) = &mut self.dropout {
            let mut plain = self.buffers.spare.fresh(shape)?;
            self.embedding.run(ids, None, &mut plain, position.as_deref_mut())?;
            dropout.run(&plain, None, &mut embedded, position.as_deref_mut())?;
        } else {
            self.embedding.run(ids, None, &mut embedded, position.as_deref_mut())?;
        }
        embedded.scale(self.config().embedding_scale)?;
        let mut last_block = self.buffers.last_block.fresh(shape)?;
        let mut hidden = self.buffers.features.fresh(shape)?;
        ids.device().backend().as_one_pass(&mut || {
            self.blocks.run(&embedded, None, &mut last_block, position.as_deref_mut())?;
            self.norm.run(&last_block, None, &mut hidden, position.as_deref_mut())
        })?;
        Ok(hidden)
    }

    /// The backward pass of `backbone`, from the hidden states' gradient, which it then uses as scratch.
    pub(super) fn backbone_backward(
        &mut self,
        ids: &Tensor,
        mut grad: Tensor,
        blocks_left: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        self.scoring.saved = None;
        let embedded = self.buffers.embedded.kept()?;
        let mut other = self.buffers.spare.fresh(grad.shape())?;
        self.norm.backward(&self.buffers.last_block.kept()?, &grad, Gradient::Overwrite(&mut other))?;
        self.blocks.backward_with(&embedded, &other, Gradient::Overwrite(&mut grad), |blocks, grad| {
            blocks.backward_each(&embedded, &other, grad, blocks_left)
        })?;
        if !self.embedding_learns {
            return Ok(());
        }
        grad.scale(self.config().embedding_scale)?;
        if let Some(dropout) = &mut self.dropout {
            dropout.backward(&embedded, &grad, Gradient::Overwrite(&mut other))?;
            std::mem::swap(&mut grad, &mut other);
        }
        self.embedding.backward(ids, &grad, Gradient::Overwrite(&mut other))
    }
}

impl Layer for Model {
    /// Gives each token's logits for the token that follows it, with causal attention.
    ///
    /// Radford et al., 2019, "Language Models are Unsupervised Multitask Learners".
    ///
    /// # Shapes
    ///
    /// - `ids`: i32 `[batch, sequence]`
    /// - `logits`: `[batch, sequence, vocab]`
    fn forward(&mut self, ids: &Tensor, logits: &mut Tensor) -> Result<()> {
        self.run(ids, None, logits, None)
    }

    fn decode_at(&mut self, ids: &Tensor, logits: &mut Tensor, position: &mut Position<'_>) -> Result<()> {
        self.run(ids, None, logits, Some(position))
    }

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
            if let Some(residual) = residual {
                logits.add_scaled(residual, 1.0)?;
            }
            Ok(())
        })
    }

    fn backward(&mut self, ids: &Tensor, logits_grad: &Tensor, _: Gradient<'_>) -> Result<()> {
        Model::backward(self, ids, logits_grad)
    }
}
