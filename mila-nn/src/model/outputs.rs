//! What a loss of the user's own needs: per-token log-probabilities and hidden states, and their backward passes.

use anyhow::{Context, Result, bail, ensure};
use mila_core::ops::HeadScalar;
use mila_core::{DType, Mode, Shape, Tensor};

use super::scoring::{Backward, NOT_BUILT, Written};
use super::{Batch, Model};

/// A forward pass that a backward pass may follow, once.
#[derive(Clone, Copy)]
pub(super) struct SavedForward {
    batch_version: u64,
    /// The number, within the run, of the batch's first sequence.
    first_sequence: u64,
    gave_log_probs: bool,
    gave_hidden_states: bool,
}

impl Model {
    /// Writes each token's log-probability of its target, or 0 where the target is not scored. It never holds all the
    /// logits, and works in builds for training and for evaluation.
    ///
    /// The MoE routers' statistics and auxiliary losses go to [`take_metrics`](Self::take_metrics). Its `loss` and
    /// `tokens` are left alone, as the loss is yours.
    ///
    /// # Shapes
    ///
    /// - `log_probs`: fitted to `[sequences, length]`, in f32, or in f64 for an f64 model
    ///
    /// ```
    /// # use mila::nn::{Batch, Model, ModelConfig};
    /// # use mila::prelude::*;
    /// # let device = mila::default_device()?;
    /// # let config = ModelConfig::from_json(r#"{"vocab": 5, "context": 8, "width": 16, "layers": 1}"#)?;
    /// # let mut model = Model::new(config, &device)?;
    /// model.build(Build::evaluation([1, 3]))?;
    /// let batch = Batch::new(&[0, 1, 2], &[Batch::IGNORE, 2, 3], 3, &device)?;
    /// let mut log_probs = Tensor::zeros([1, 3], DType::F32, &device)?;
    /// model.log_probs(&batch, &mut log_probs)?;
    /// let values = log_probs.to_vec::<f32>()?;
    /// assert!(values[0] == 0.0 && values[1] < 0.0 && values[2] < 0.0);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn log_probs(&mut self, batch: &Batch, log_probs: &mut Tensor) -> Result<()> {
        self.write_outputs(batch, Some(log_probs), None)
    }

    /// Adds the gradient of `sum(weights * log_probs)` to every trainable parameter's. So `weights` is your loss's
    /// gradient with respect to the log-probabilities. A weight whose target is not scored is ignored, even if NaN.
    ///
    /// Call it once after [`log_probs`](Self::log_probs) on the same batch, with no other pass of this model in
    /// between. So a loss that compares sequences, as DPO does, needs them in one batch. The logits are recomputed a
    /// chunk at a time. The gradient of the MoE routers' auxiliary losses is added too, averaged over the sequences of
    /// [`Batch::step_counts`].
    ///
    /// # Shapes
    ///
    /// - `weights`: `[sequences, length]`, in the type of the log-probabilities
    ///
    /// ```
    /// # use mila::nn::{Batch, Model, ModelConfig};
    /// # use mila::prelude::*;
    /// # let device = mila::default_device()?;
    /// # let config = ModelConfig::from_json(r#"{"vocab": 5, "context": 8, "width": 16, "layers": 1}"#)?;
    /// # let mut model = Model::new(config, &device)?;
    /// model.build([1, 3])?;
    /// let batch = Batch::new(&[0, 1, 2], &[1, 2, 3], 3, &device)?;
    /// let mut log_probs = Tensor::zeros([1, 3], DType::F32, &device)?;
    /// model.log_probs(&batch, &mut log_probs)?;
    ///
    /// // The loss is minus the mean probability of the targets.
    /// let weights: Vec<f32> = log_probs.to_vec::<f32>()?.iter().map(|log_prob| -log_prob.exp() / 3.0).collect();
    /// model.log_probs_backward(&batch, &Tensor::from_slice(&weights, [1, 3], &device)?)?;
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn log_probs_backward(&mut self, batch: &Batch, weights: &Tensor) -> Result<()> {
        self.outputs_backward(batch, Some(weights), None)
    }

    /// Writes the output of the final norm, which transformers calls `last_hidden_state`. `head.scale` is not applied,
    /// and the head does not run.
    ///
    /// Every token gets its hidden state, so the batch needs no scored target. Padding matters only to MoE routers in
    /// training, whose losses and statistics leave it out: mark it with targets or with [`Batch::set_lengths`]. A batch
    /// that has neither, and is a whole step, is taken to have no padding.
    ///
    /// # Shapes
    ///
    /// - `hidden`: fitted to `[sequences, length, width]`, in the build's [`dtype`](crate::Plan::dtype)
    ///
    /// ```
    /// # use mila::nn::{Batch, Model, ModelConfig};
    /// # use mila::prelude::*;
    /// # let device = mila::default_device()?;
    /// # let config = ModelConfig::from_json(r#"{"vocab": 5, "context": 8, "width": 16, "layers": 1}"#)?;
    /// # let mut model = Model::new(config, &device)?;
    /// let plan = model.build(Build::evaluation([1, 3]))?;
    /// let batch = Batch::new(&[0, 1, 2], &[Batch::IGNORE; 3], 3, &device)?;
    /// let mut hidden = Tensor::zeros([1, 3, model.config().width], plan.dtype, &device)?;
    /// model.hidden_states(&batch, &mut hidden)?;
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn hidden_states(&mut self, batch: &Batch, hidden: &mut Tensor) -> Result<()> {
        self.write_outputs(batch, None, Some(hidden))
    }

    /// Adds the gradient of `sum(grad * hidden)` to every trainable parameter's, with that of the MoE routers'
    /// auxiliary losses. So `grad` is your loss's gradient with respect to the hidden states. All of it is read, so make
    /// it 0 at padding.
    ///
    /// Call it once after [`hidden_states`](Self::hidden_states) on the same batch, with no other pass of this model
    /// in between.
    ///
    /// # Shapes
    ///
    /// - `grad`: `[sequences, length, width]`, in the type of the hidden states
    ///
    /// ```
    /// # use mila::nn::{Batch, Model, ModelConfig};
    /// # use mila::prelude::*;
    /// # let device = mila::default_device()?;
    /// # let config = ModelConfig::from_json(r#"{"vocab": 5, "context": 8, "width": 16, "layers": 1}"#)?;
    /// # let mut model = Model::new(config, &device)?;
    /// let plan = model.build([2, 3])?;
    /// let mut batch = Batch::new(&[0, 1, 2, 3, 4, 0], &[Batch::IGNORE; 6], 3, &device)?;
    /// batch.set_lengths(&[3, 3])?;
    /// let mut hidden = Tensor::zeros([2, 3, 16], plan.dtype, &device)?;
    /// model.hidden_states(&batch, &mut hidden)?;
    ///
    /// // The gradient of `sum(hidden^2) / 2` is `hidden` itself.
    /// model.hidden_states_backward(&batch, &hidden)?;
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn hidden_states_backward(&mut self, batch: &Batch, grad: &Tensor) -> Result<()> {
        self.outputs_backward(batch, None, Some(grad))
    }

    /// [`log_probs`](Self::log_probs) and [`hidden_states`](Self::hidden_states) from one forward pass, as a policy
    /// with a value head needs. Any one of the three backward passes may follow.
    ///
    /// # Shapes
    ///
    /// - `log_probs`: fitted to `[sequences, length]`
    /// - `hidden`: fitted to `[sequences, length, width]`
    pub fn log_probs_and_hidden_states(
        &mut self,
        batch: &Batch,
        log_probs: &mut Tensor,
        hidden: &mut Tensor,
    ) -> Result<()> {
        self.write_outputs(batch, Some(log_probs), Some(hidden))
    }

    /// Adds the gradient of `sum(weights * log_probs) + sum(hidden_grad * hidden)` in one backward pass, after
    /// [`log_probs_and_hidden_states`](Self::log_probs_and_hidden_states) on the same batch.
    ///
    /// # Shapes
    ///
    /// - `weights`: `[sequences, length]`
    /// - `hidden_grad`: `[sequences, length, width]`
    ///
    /// ```
    /// # use mila::nn::{Batch, Model, ModelConfig};
    /// # use mila::prelude::*;
    /// # let device = mila::default_device()?;
    /// # let config = ModelConfig::from_json(r#"{"vocab": 5, "context": 8, "width": 16, "layers": 1}"#)?;
    /// # let mut model = Model::new(config, &device)?;
    /// let plan = model.build([1, 3])?;
    /// let batch = Batch::new(&[0, 1, 2], &[1, 2, 3], 3, &device)?;
    /// let mut log_probs = Tensor::zeros([1, 3], DType::F32, &device)?;
    /// let mut hidden = Tensor::zeros([1, 3, 16], plan.dtype, &device)?;
    /// model.log_probs_and_hidden_states(&batch, &mut log_probs, &mut hidden)?;
    ///
    /// // The loss is the summed cross-entropy plus `sum(hidden^2) / 2`.
    /// let weights = Tensor::from_slice(&[-1f32; 3], [1, 3], &device)?;
    /// model.log_probs_and_hidden_states_backward(&batch, &weights, &hidden)?;
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn log_probs_and_hidden_states_backward(
        &mut self,
        batch: &Batch,
        weights: &Tensor,
        hidden_grad: &Tensor,
    ) -> Result<()> {
        self.outputs_backward(batch, Some(weights), Some(hidden_grad))
    }

    fn write_outputs(
        &mut self,
        batch: &Batch,
        mut log_probs: Option<&mut Tensor>,
        mut hidden: Option<&mut Tensor>,
    ) -> Result<()> {
        if let Some(log_probs) = &mut log_probs {
            self.expect_type("`log_probs`", log_probs, log_prob_dtype)?;
            log_probs.fit(batch.ids().shape()).context("`log_probs` is too small for the batch")?;
        }
        if let Some(hidden) = &mut hidden {
            self.expect_type("`hidden`", hidden, |activations| activations)?;
            hidden.fit(self.hidden_shape(batch)).context("`hidden` is too small for the batch")?;
        }
        let sequences = self.router_sequences(batch, log_probs.is_some())?;
        let forward = SavedForward {
            batch_version: batch.version,
            first_sequence: self.scoring.take_sequence_numbers(batch),
            gave_log_probs: log_probs.is_some(),
            gave_hidden_states: hidden.is_some(),
        };
        let _context = self.scoring.enter(batch, forward.first_sequence, sequences);
        let mut features = self.backbone(batch.ids(), None)?;
        if let Some(hidden) = hidden {
            hidden.copy_from(&features)?;
        }
        // `Model::backward` and the head read the `features` buffer as the head's input.
        features.scale(self.config().head.scale)?;
        if let Some(log_probs) = log_probs {
            self.scoring.run(
                &mut self.head,
                &features,
                batch.targets(),
                Written::LogProbs(log_probs),
                None,
            )?;
        }
        self.scoring.saved = Some(forward);
        Ok(())
    }

    /// A call that is refused changes nothing, so the right one may still follow.
    fn outputs_backward(
        &mut self,
        batch: &Batch,
        weights: Option<&Tensor>,
        hidden_grad: Option<&Tensor>,
    ) -> Result<()> {
        let forward = self.saved_forward(batch, weights.is_some(), hidden_grad.is_some())?;
        let shape = self.hidden_shape(batch);
        if let Some(weights) = weights {
            self.expect_type("`weights`", weights, log_prob_dtype)?;
            weights.expect_shape("`weights`", batch.ids().shape())?;
        }
        if let Some(hidden_grad) = hidden_grad {
            self.expect_type("the hidden states' gradient", hidden_grad, |activations| activations)?;
            hidden_grad.expect_shape("the hidden states' gradient", shape)?;
        }
        let sequences = self.router_sequences(batch, forward.gave_log_probs)?;

        self.scoring.saved = None;
        let _context = self.scoring.enter(batch, forward.first_sequence, sequences);
        let mut grad = self.buffers.grad.fresh(shape)?;
        if let Some(weights) = weights {
            let features = self.buffers.features.kept()?;
            let backward = Backward { of: HeadScalar::WeightedLogProbs(weights), features_grad: &mut grad };
            self.scoring.run(&mut self.head, &features, batch.targets(), Written::Nothing, Some(backward))?;
            grad.scale(self.config().head.scale)?;
            if let Some(hidden_grad) = hidden_grad {
                grad.add_scaled(hidden_grad, 1.0)?;
            }
        } else if let Some(hidden_grad) = hidden_grad {
            grad.copy_from(hidden_grad)?;
        }
        self.backbone_backward(batch.ids(), grad, &mut |_| Ok(()))
    }

    /// The forward pass that a backward pass from these outputs of `batch` belongs to, or why there is none.
    fn saved_forward(
        &self,
        batch: &Batch,
        of_log_probs: bool,
        of_hidden_states: bool,
    ) -> Result<SavedForward> {
        let name = if !of_hidden_states {
            "log_probs"
        } else if !of_log_probs {
            "hidden_states"
        } else {
            "log_probs_and_hidden_states"
        };
        ensure!(
            self.scoring.op.info().context(NOT_BUILT)?.mode == Mode::Training,
            "Model: built for evaluation; build for training to call `{name}_backward`"
        );
        let gave_enough = |forward: &SavedForward| {
            (forward.gave_log_probs || !of_log_probs) && (forward.gave_hidden_states || !of_hidden_states)
        };
        let Some(forward) = self.scoring.saved.filter(gave_enough) else {
            bail!(
                "`{name}_backward` has no forward pass to follow; call `{name}` before each backward pass, with no \
                 other pass or build of this model in between"
            );
        };
        ensure!(
            forward.batch_version == batch.version,
            "`{name}_backward` got another batch than the last forward pass did, or the batch has changed since; the \
             model keeps the activations of one batch, so call `{name}` on this one first"
        );
        Ok(forward)
    }

    /// The sequences that the routers' losses are averaged over, or `None` if the batch is to have no padding.
    fn router_sequences(&self, batch: &Batch, with_log_probs: bool) -> Result<Option<usize>> {
        let sequences = batch.step_counts().sequences;
        if sequences > 0 || with_log_probs {
            return Ok(Some(sequences));
        }
        // Nothing in the step has a target or a length, so its counts don't say how many sequences it has.
        let training = self.scoring.op.info().is_some_and(|info| info.mode == Mode::Training);
        let has_routers = !self.scoring.pass.context().tallies.is_empty();
        ensure!(
            !(training && has_routers && batch.is_micro_batch()),
            "the MoE routers' losses are averaged over the step's sequences, but with no targets they all count as \
             padding; call `Batch::set_lengths` after each `fill`"
        );
        Ok(None)
    }

    fn hidden_shape(&self, batch: &Batch) -> Shape {
        let ids = batch.ids().shape();
        [ids[0], ids[1], self.config().width].into()
    }

    /// Refuses `tensor`, which errors call `role`, unless it is on the build's device and has the type that
    /// `dtype_beside` gives for the build's activations.
    fn expect_type(&self, role: &str, tensor: &Tensor, dtype_beside: fn(DType) -> DType) -> Result<()> {
        let build = self.scoring.op.info().context(NOT_BUILT)?;
        let dtype = dtype_beside(build.dtype);
        ensure!(
            tensor.dtype() == dtype && tensor.device().shares_memory_with(&build.device),
            "{role} must be {dtype} on the model's device, {}, but is {tensor:?}; make it so, or convert it with `Tensor::to`",
            build.device
        );
        Ok(())
    }
}

/// Log-probabilities and their weights have at least 32 bits, even beside 16-bit activations.
fn log_prob_dtype(activations: DType) -> DType {
    if activations == DType::F64 { DType::F64 } else { DType::F32 }
}
