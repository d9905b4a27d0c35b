//! Whole models as scalar functions: through the next-token loss, and through the outputs that other losses use.

use anyhow::Result;
use mila_core::{DType, Device, Random, Shape, Tensor};

use super::Check;
use super::differences::{Subject, compare};
use super::subjects::{build, randomise};
use crate::{Batch, Component, Depth, Model, ModelConfig, ModuleExt, Teaching};

const SEQUENCES: usize = 2;
const LENGTH: usize = 5;
const TOKENS: usize = SEQUENCES * LENGTH;

/// The backward pass that a check of a model goes through.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Through {
    NextTokenLoss,
    LogProbs,
    HiddenStates,
    LogProbsAndHiddenStates,
    Distillation { temperature: f64, label_weight: f64 },
}

/// The loss that training minimises.
struct NextTokenLoss {
    model: Model,
    batch: Batch,
}

impl Subject for NextTokenLoss {
    fn value(&mut self) -> Result<f64> {
        self.model.seek_dropout(0, 0);
        self.model.evaluate(&self.batch)?;
        let metrics = self.model.take_metrics()?;
        Ok(metrics.loss + metrics.aux_loss)
    }

    fn add_gradients(&mut self, _: usize) -> Result<()> {
        self.model.seek_dropout(0, 0);
        self.model.backpropagate(std::slice::from_ref(&self.batch))?;
        self.model.take_metrics()?;
        Ok(())
    }
}

/// The loss of distillation, from a teacher of another width and a larger vocabulary, with its own scale and cap.
struct Distillation {
    model: Model,
    batch: Batch,
    teacher: Model,
    hidden: Tensor,
    temperature: f64,
    label_weight: f64,
}

impl Distillation {
    fn teacher(student: &ModelConfig, device: &Device) -> Result<Model> {
        let config = r#"{"width": 8, "layers": 1, "context": 5, "head": {"scale": 0.7, "soft_cap": 2}}"#;
        let mut config = ModelConfig::from_json(config)?;
        config.vocab = student.vocab + 2;
        let teacher = Model::declare(config, device)?;
        randomise(&teacher, device)?;
        Ok(teacher)
    }

    fn parts(&mut self) -> (&mut Model, &Batch, Teaching<'_>) {
        self.model.seek_dropout(0, 0);
        let teaching = Teaching::new(&self.teacher, &self.hidden);
        (&mut self.model, &self.batch, teaching.temperature(self.temperature).label_weight(self.label_weight))
    }
}

impl Subject for Distillation {
    fn value(&mut self) -> Result<f64> {
        let (model, batch, teaching) = self.parts();
        model.evaluate_against(batch, &teaching)?;
        let metrics = model.take_metrics()?;
        Ok(teaching.loss(metrics) + metrics.aux_loss)
    }

    fn add_gradients(&mut self, _: usize) -> Result<()> {
        let (model, batch, teaching) = self.parts();
        model.backpropagate_against(batch, &teaching, &mut |_| Ok(()))?;
        model.take_metrics()?;
        Ok(())
    }
}

/// `sum(weights * log_probs) + sum(hidden_grad * hidden)`, plus the routers' losses. An output that the check does not
/// go through stays zero.
struct WeightedOutputs {
    model: Model,
    batch: Batch,
    through: Through,
    /// `[SEQUENCES, LENGTH]`
    log_probs: Tensor,
    weights: Tensor,
    /// `[SEQUENCES, LENGTH, width]`
    hidden: Tensor,
    hidden_grad: Tensor,
}

impl WeightedOutputs {
    fn new(model: Model, batch: Batch, through: Through, device: &Device) -> Result<Self> {
        let tokens = Shape::from([SEQUENCES, LENGTH]);
        let hidden = Shape::from([SEQUENCES, LENGTH, model.config().width]);
        let normal =
            |shape, seed| Tensor::from_fn(shape, DType::F64, device, |i| Random::new(seed).normal(i as u64));
        Ok(Self {
            model,
            batch,
            through,
            log_probs: Tensor::zeros(tokens, DType::F64, device)?,
            weights: normal(tokens, 7)?,
            hidden: Tensor::zeros(hidden, DType::F64, device)?,
            hidden_grad: normal(hidden, 8)?,
        })
    }
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    Ok(a.as_slice::<f64>()?.iter().zip(b.as_slice::<f64>()?).map(|(a, b)| a * b).sum())
}

impl Subject for WeightedOutputs {
    fn value(&mut self) -> Result<f64> {
        let Self { model, batch, log_probs, weights, hidden, hidden_grad, .. } = self;
        model.seek_dropout(0, 0);
        match self.through {
            Through::LogProbs => model.log_probs(batch, log_probs)?,
            Through::HiddenStates => model.hidden_states(batch, hidden)?,
            _ => model.log_probs_and_hidden_states(batch, log_probs, hidden)?,
        }
        Ok(dot(weights, log_probs)? + dot(hidden_grad, hidden)? + model.take_metrics()?.aux_loss)
    }

    fn add_gradients(&mut self, _: usize) -> Result<()> {
        self.value()?;
        let Self { model, batch, weights, hidden_grad, .. } = self;
        match self.through {
            Through::LogProbs => model.log_probs_backward(batch, weights),
            Through::HiddenStates => model.hidden_states_backward(batch, hidden_grad),
            _ => model.log_probs_and_hidden_states_backward(batch, weights, hidden_grad),
        }
    }
}

/// Checks a model on two sequences of five tokens. Documents start at the tokens that `boundaries` lists.
pub(super) fn check_model(
    name: &str,
    config: ModelConfig,
    through: Through,
    boundaries: &[usize],
    device: &Device,
) -> Result<Check> {
    let draw = |seed| -> Vec<i32> {
        (0..TOKENS as u64).map(|i| Random::new(seed).below(i, config.vocab as u64) as i32).collect()
    };
    let ids = draw(4);
    let mut targets = draw(5);
    // One target that is not scored, and one token of padding.
    targets[1] = Batch::IGNORE;
    targets[TOKENS - 1] = Batch::IGNORE;
    let mut model = Model::declare(config, device)?;
    let parameters = randomise(&model, device)?;
    let buffers = model.named_buffers(Depth::All);
    model.build(build([SEQUENCES, LENGTH], device))?;
    let mut batch = Batch::new(&ids, &targets, LENGTH, device)?;
    if !boundaries.is_empty() {
        batch.mask_documents(&Vec::from_iter((0..TOKENS).map(|token| boundaries.contains(&token))))?;
    }
    if through == Through::NextTokenLoss {
        return compare(name, &mut NextTokenLoss { model, batch }, &parameters, &buffers);
    }
    if let Through::Distillation { temperature, label_weight } = through {
        let teacher = Distillation::teacher(model.config(), device)?;
        let shape = [SEQUENCES, LENGTH, teacher.config().width];
        let hidden = Tensor::from_fn(shape, DType::F64, device, |i| Random::new(9).normal(i as u64))?;
        model.build(build([SEQUENCES, LENGTH], device).against(&teacher))?;
        let mut subject = Distillation { model, batch, teacher, hidden, temperature, label_weight };
        return compare(name, &mut subject, &parameters, &buffers);
    }
    compare(name, &mut WeightedOutputs::new(model, batch, through, device)?, &parameters, &buffers)
}

/// Everything that a backward pass from the log-probabilities or the hidden states must get right, in one small model.
const BUSY: &str = r#"{"layers": 1, "dropout": 0.2, "head": {"scale": 1.3},
    "block": {"mlp": {"type": "moe", "balance_loss": 0.5, "z_loss": 0.1}}}"#;

/// LoRA with dropout on every linear layer, the head included, under a cap that is low enough to bend the logits.
const ADAPTED: &str = r#"{"layers": 1, "head": {"tied": false, "soft_cap": 0.8},
    "lora": {"alpha": 5, "dropout": 0.2, "targets": ["*"]}}"#;

/// Checks the backward passes that a loss of the user's own calls.
pub(super) fn check_outputs(device: &Device) -> Result<Vec<Check>> {
    let rows = [
        ("model (weighted log-probs)", BUSY, Through::LogProbs),
        ("model (weighted log-probs, lora, soft cap)", ADAPTED, Through::LogProbs),
        ("model (hidden states)", BUSY, Through::HiddenStates),
        ("model (weighted log-probs and hidden states)", BUSY, Through::LogProbsAndHiddenStates),
        ("model (distillation)", BUSY, Through::Distillation { temperature: 1.0, label_weight: 0.0 }),
        (
            "model (distillation with labels, lora, soft cap)",
            ADAPTED,
            Through::Distillation { temperature: 1.7, label_weight: 0.3 },
        ),
    ];
    let mut checks = Vec::new();
    for (name, config, through) in rows {
        checks.push(check_model(name, ModelConfig::from_json(config)?.shrunk()?, through, &[2, 7], device)?);
    }
    Ok(checks)
}
