//! Losses over classes, which lie along axis 1 of `[batch, classes, ..]`, or along a lone axis.

use anyhow::{Result, ensure};
use mila_core::lazy::LazyTensor;
use mila_core::{Device, Shape};
use schemars::JsonSchema;

use super::losses::{Reduction, listed};
use crate::{LossFormula, Module, Parameter, Trace, config};

/// The settings of an `NllLoss`.
#[config]
#[derive(JsonSchema)]
pub struct NllLossConfig {
    /// A weight for each class. The mean is then over the targets' weights.
    #[config(into)]
    pub weight: Option<Vec<f64>>,
    /// The target that is not scored.
    #[config(default = -100)]
    pub ignore_index: i32,
    /// What it makes of its terms.
    pub reduction: Reduction,
}

/// The settings of a `CrossEntropyLoss`.
#[config]
#[derive(JsonSchema)]
pub struct CrossEntropyLossConfig {
    /// A weight for each class. The mean is then over the targets' weights.
    #[config(into)]
    pub weight: Option<Vec<f64>>,
    /// The target that is not scored.
    #[config(default = -100)]
    pub ignore_index: i32,
    /// What it makes of its terms.
    pub reduction: Reduction,
    /// The share of each target that is spread over all classes.
    pub label_smoothing: f64,
    /// Whether the targets are probabilities of the input's shape, and not i32 classes.
    pub soft_targets: bool,
}

fn class_axis(input: Shape) -> Result<usize> {
    ensure!(!input.is_empty(), "expected [batch, classes, ..] or [classes], got a scalar");
    Ok(usize::from(input.len() > 1))
}

/// `-input[target]`, where the input is log-probabilities of `[batch, classes, ..]`, and the targets are i32 classes of
/// `[batch, ..]`.
#[derive(Clone, Debug, Module)]
pub struct NllLoss {
    #[module(buffer, persistent = false)]
    weight: Option<Parameter>,
    config: NllLossConfig,
}

impl NllLoss {
    /// The weight of each class, shaped to broadcast against `input`.
    fn class_weights(&self, input: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let axis = class_axis(input.shape())?;
        let classes = input.shape()[axis];
        let shape = Shape::try_from(&[1; 6][..input.shape().len()])?.with_size(axis, classes);
        let Some(weight) = &self.weight else {
            return Ok(LazyTensor::full(1.0, shape, input.dtype(), input.device()));
        };
        let weight = trace.parameter(weight)?;
        ensure!(
            weight.size(0)? == classes,
            "that has {classes} classes, and `weight` lists {}",
            weight.size(0)?
        );
        weight.reshape(shape)
    }

    /// The loss of log-probabilities, with a share `smoothing` of each target spread over all classes.
    fn score(
        &self,
        input: &LazyTensor,
        targets: &LazyTensor,
        smoothing: f64,
        trace: &Trace,
    ) -> Result<LazyTensor> {
        let axis = class_axis(input.shape())? as isize;
        let weights = self.class_weights(input, trace)?;
        let is_scored = targets.ne(self.config.ignore_index)?;
        let classes = is_scored.where_(targets, 0)?;
        let own_weights = weights.flatten(0, -1)?.index_select(0, &classes)?;
        let mut terms = (input.gather(axis, &classes.unsqueeze(axis)?)?.squeeze(axis)? * &own_weights)?;
        if smoothing > 0.0 {
            terms = ((terms * (1.0 - smoothing))? + ((input * weights)?.mean(axis)? * smoothing)?)?;
        }
        let terms = is_scored.where_(-terms, 0)?;
        match self.config.reduction {
            Reduction::Mean => terms.sum(None)? / is_scored.where_(own_weights, 0)?.sum(None)?,
            reduction => reduction.of(terms),
        }
    }
}

impl LossFormula for NllLoss {
    type Config = NllLossConfig;

    fn declare(config: NllLossConfig, device: &Device) -> Result<Self> {
        Ok(Self { weight: listed("weight", &config.weight, device)?, config })
    }

    fn classes(&self, input: Shape) -> Result<Option<Shape>> {
        let axis = class_axis(input)?;
        Shape::joined(&[&input[..axis], &input[axis + 1..]]).map(Some)
    }

    fn forward(&self, input: &LazyTensor, targets: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        self.score(input, targets, 0.0, trace)
    }
}

/// An [`NllLoss`] of `log_softmax(input)`, where the input is logits of `[batch, classes, ..]`.
#[derive(Clone, Debug, Module)]
pub struct CrossEntropyLoss {
    nll: NllLoss,
    label_smoothing: f64,
    soft_targets: bool,
}

impl LossFormula for CrossEntropyLoss {
    type Config = CrossEntropyLossConfig;

    fn declare(config: CrossEntropyLossConfig, device: &Device) -> Result<Self> {
        let CrossEntropyLossConfig { weight, ignore_index, reduction, label_smoothing, soft_targets } =
            config;
        ensure!(
            (0.0..=1.0).contains(&label_smoothing),
            "`label_smoothing` must be from 0 to 1, got {label_smoothing}"
        );
        let nll = NllLoss::declare(NllLossConfig { weight, ignore_index, reduction }, device)?;
        Ok(Self { nll, label_smoothing, soft_targets })
    }

    fn classes(&self, input: Shape) -> Result<Option<Shape>> {
        if self.soft_targets { Ok(None) } else { self.nll.classes(input) }
    }

    fn forward(&self, input: &LazyTensor, targets: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let axis = class_axis(input.shape())? as isize;
        let log_probs = input.log_softmax(axis)?;
        if !self.soft_targets {
            return self.nll.score(&log_probs, targets, self.label_smoothing, trace);
        }
        let spread = self.label_smoothing / input.size(axis)? as f64;
        let wanted = ((targets * (1.0 - self.label_smoothing))? + spread)?;
        let terms = ((log_probs * wanted)? * self.nll.class_weights(input, trace)?)?;
        self.nll.config.reduction.of(-terms.sum(axis)?)
    }
}
