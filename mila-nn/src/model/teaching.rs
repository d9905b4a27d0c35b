//! Comparing a model's predictions with another's: their KL, and the loss of distillation.

use anyhow::{Context, Result, ensure};
use mila_core::ops::{HeadTeacher, TeacherSpec};
use mila_core::{Tensor, Weights};

use super::{Batch, Metrics, Model};
use crate::{Parameter, Planner, limits};

/// What a build needs of a teacher.
#[derive(Clone, Debug)]
pub(crate) struct TeacherHead {
    weight: Parameter,
    scale: f64,
    soft_cap: Option<f64>,
}

impl TeacherHead {
    pub fn of(teacher: &Model) -> Self {
        let head = &teacher.config().head;
        Self { weight: teacher.head.weight().clone(), scale: head.scale, soft_cap: head.soft_cap }
    }

    pub fn spec(&self, planner: &Planner, rows: usize) -> Result<TeacherSpec> {
        let shape = self.weight.spec().shape;
        Ok(TeacherSpec {
            width: shape.width(),
            vocab: shape.rows(),
            scale: self.scale,
            soft_cap: self.soft_cap,
            math: planner.math(&self.weight, rows)?,
        })
    }
}

/// What a teacher predicts for a batch, and how a student is to learn from that. A target's loss is
/// `(1 - label_weight) * temperature^2 * KL(teacher, student) + label_weight * cross-entropy`.
///
/// It holds the teacher's hidden states, and not its logits. Those of both models exist only a chunk at a time.
///
/// See Hinton et al., 2015, "Distilling the Knowledge in a Neural Network" (arXiv:1503.02531).
///
/// ```
/// # use mila::nn::{Batch, Model, ModelConfig, Teaching};
/// # use mila::prelude::*;
/// # let device = mila::default_device()?;
/// # let config = ModelConfig::from_json(r#"{"vocab": 5, "context": 8, "width": 16, "layers": 1}"#)?;
/// # let mut teacher = Model::new(config.clone(), &device)?;
/// # let mut student = Model::new(config, &device)?;
/// let plan = student.build(Build::training([1, 3]).against(&teacher))?;
/// teacher.build(Build::evaluation([1, 3]).dtype(plan.dtype))?;
///
/// let batch = Batch::new(&[0, 1, 2], &[1, 2, 3], 3, &device)?;
/// let mut hidden = Tensor::zeros([1, 3, teacher.config().width], plan.dtype, &device)?;
/// teacher.hidden_states(&batch, &mut hidden)?;
/// student.backpropagate_against(&batch, &Teaching::new(&teacher, &hidden), &mut |_| Ok(()))?;
/// assert!(student.take_metrics()?.kl > 0.0);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Teaching<'a> {
    teacher: &'a Model,
    hidden: &'a Tensor,
    temperature: f64,
    label_weight: f64,
}

impl<'a> Teaching<'a> {
    /// Plain KL. `hidden` is what [`Model::hidden_states`] of `teacher` gave for the batch, in the student's dtype.
    pub fn new(teacher: &'a Model, hidden: &'a Tensor) -> Self {
        Self { teacher, hidden, temperature: 1.0, label_weight: 0.0 }
    }

    /// Divides both models' logits by this in the KL.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Gives this share of the loss, from 0 to 1, to the batch's own targets.
    pub fn label_weight(self, label_weight: f64) -> Self {
        Self { label_weight, ..self }
    }

    /// The mean loss of the passes that gave `metrics`.
    pub fn loss(&self, metrics: &Metrics) -> f64 {
        (1.0 - self.label_weight) * self.temperature.powi(2) * metrics.kl + self.label_weight * metrics.loss
    }

    /// The weight of the teacher's head, if `student` can be compared with it on `batch`.
    fn weight_for(&self, student: &Model, batch: &Batch) -> Result<Weights> {
        limits::positive(&[("temperature", self.temperature)])?;
        ensure!((0.0..=1.0).contains(&self.label_weight), "`label_weight` must be from 0 to 1");
        ensure!(
            !self.teacher.head.is_adapted(),
            "the teacher has an adapter on its head; merge its adapters first"
        );
        let config = self.teacher.config();
        let is_own = |built: &TeacherSpec| {
            (built.width, built.vocab, built.scale, built.soft_cap)
                == (config.width, config.vocab, config.head.scale, config.head.soft_cap)
        };
        let built = student.scoring.op.spec.teacher.filter(is_own);
        built.context("Model: not built for this teacher; build with `Build::against`")?;
        let ids = batch.ids().shape();
        self.hidden.expect_shape("the teacher's hidden states", [ids[0], ids[1], config.width])?;
        self.teacher.head.weight().resident()
    }

    fn with_weight<'b>(&'b self, weight: &'b Weights) -> HeadTeacher<'b> {
        let Self { hidden, temperature, label_weight, .. } = *self;
        HeadTeacher { input: hidden, weight, temperature, label_weight }
    }
}

impl std::fmt::Debug for Teaching<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut shown = f.debug_struct("Teaching");
        shown.field("temperature", &self.temperature).field("label_weight", &self.label_weight);
        shown.finish_non_exhaustive()
    }
}

impl Model {
    /// Like [`evaluate`](Self::evaluate), and the metrics also get the KL and the agreement with a teacher.
    pub fn evaluate_against(&mut self, batch: &Batch, teaching: &Teaching<'_>) -> Result<()> {
        let weight = teaching.weight_for(self, batch)?;
        self.score(batch, batch.nonempty_sequences(), Some(teaching.with_weight(&weight)), None, &mut |_| {
            Ok(())
        })
    }

    /// Like [`backpropagate_micro_batch`](Self::backpropagate_micro_batch), for the loss of distillation.
    pub fn backpropagate_against(
        &mut self,
        batch: &Batch,
        teaching: &Teaching<'_>,
        blocks_left: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let weight = teaching.weight_for(self, batch)?;
        let step = batch.step_counts();
        let scale = 1.0 / step.targets as f64;
        self.score(batch, step.sequences, Some(teaching.with_weight(&weight)), Some(scale), blocks_left)
    }
}
