//! An objective whose module is no language model: an MLP with dropout that tells a point's quadrant.

use mila::nn::{
    CrossEntropyLoss, Dropout, DropoutConfig, Linear, LinearConfig, OptimizerConfig, Sequential, Tanh,
};
use mila::prelude::*;
use mila::{MicroBatch, Objective, Random, Result, TrainConfig, TrainingBuild, ValidationPass};

const CLASSES: usize = 4;
pub const EXAMPLES: usize = 90;
const HELD_OUT: usize = 41;

type Extra = dyn FnMut(&mut MicroBatch) -> Result<()>;

pub struct Classifier {
    pub network: Sequential,
    loss: CrossEntropyLoss,
    device: Device,
    /// Runs after each micro-batch, for a test to add metrics or faults.
    pub extra: Box<Extra>,
    pub builds_for_evaluation: bool,
    pub examples: usize,
}

/// 20 steps of 9 examples.
pub fn config() -> TrainConfig {
    let mut train = TrainConfig::default();
    train.steps = 20;
    train.batch = 9;
    train.eval_every = 4;
    train.checkpoint_every = 5;
    train.optimizer = OptimizerConfig::adamw(0.05);
    train
}

impl Classifier {
    /// Its parameters have no values yet, so the trainer initializes them.
    pub fn new() -> Self {
        Self::of_width(13)
    }

    pub fn of_width(width: usize) -> Self {
        let device = crate::common::cpu();
        let linear = |inputs, outputs| Linear::declare(LinearConfig::new(inputs, outputs), &device).unwrap();
        let network = Sequential::new()
            .then(linear(2, width))
            .then(Tanh::new(&device))
            .then(Dropout::declare(DropoutConfig::new(0.2), &device).unwrap())
            .then(linear(width, CLASSES));
        Self {
            network,
            loss: CrossEntropyLoss::new(&device),
            device,
            extra: Box::new(|_| Ok(())),
            builds_for_evaluation: true,
            examples: EXAMPLES,
        }
    }

    /// The points with these numbers, their labels and their logits, and then the mean loss and the accuracy.
    fn forward(&mut self, numbers: &[usize]) -> Result<([Tensor; 3], [f64; 2])> {
        let point = |&number: &usize| [0, 1].map(|axis| Random::new(axis).normal(number as u64) as f32);
        let points: Vec<[f32; 2]> = numbers.iter().map(point).collect();
        let labels: Vec<i32> =
            points.iter().map(|&[x, y]| i32::from(x > 0.0) + 2 * i32::from(y > 0.0)).collect();
        let inputs = Tensor::from_slice(points.as_flattened(), [numbers.len(), 2], &self.device)?;
        let targets = Tensor::from_slice(&labels, [numbers.len()], &self.device)?;
        let mut logits = Tensor::zeros([numbers.len(), CLASSES], DType::F32, &self.device)?;
        let mut mean = Tensor::zeros([1], DType::F32, &self.device)?;
        self.network.forward(&inputs, &mut logits)?;
        self.loss.forward(&logits, &targets, &mut mean)?;

        let is_right = |(row, label): &(&[f32], i32)| row.iter().all(|&logit| logit <= row[*label as usize]);
        let right = logits.to_vec()?.chunks(CLASSES).zip(labels).filter(is_right).count();
        let scores = [f64::from(mean.to_vec::<f32>()?[0]), right as f64 / numbers.len() as f64];
        Ok(([inputs, targets, logits], scores))
    }
}

impl Objective for Classifier {
    type Module = Sequential;

    fn module(&mut self) -> &mut Sequential {
        &mut self.network
    }

    fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        let plan = self.network.build(build.for_input([build.batch(), 2]))?;
        self.loss.build(plan.output)?;
        Ok(())
    }

    fn backpropagate(&mut self, micro: &mut MicroBatch) -> Result<()> {
        let numbers: Vec<_> = micro.shuffled(self.examples).collect();
        let ([inputs, targets, logits], [loss, accuracy]) = self.forward(&numbers)?;
        let mut logits_grad = logits.clone();
        self.loss.backward(&logits, &targets, Gradient::Overwrite(&mut logits_grad))?;
        logits_grad.scale(micro.share())?;
        self.network.backward(&inputs, &logits_grad, Gradient::Overwrite(&mut inputs.clone()))?;
        micro.log("loss", loss, numbers.len())?;
        micro.log("accuracy", accuracy, numbers.len())?;
        (self.extra)(micro)
    }

    fn validate(&mut self, pass: &mut ValidationPass) -> Result<()> {
        let numbers: Vec<_> = pass.examples(HELD_OUT).map(|index| EXAMPLES + index).collect();
        if self.builds_for_evaluation {
            let plan = self.network.build(Build::evaluation([HELD_OUT, 2]))?;
            self.loss.build(plan.output)?;
        }
        let (_, [loss, accuracy]) = self.forward(&numbers)?;
        pass.log("loss", loss, numbers.len())?;
        pass.log("accuracy", accuracy, numbers.len())
    }

    fn dataset_size(&self) -> Option<u64> {
        Some(self.examples as u64)
    }
}
