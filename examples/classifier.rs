//! A plain MLP that tells three interleaved spirals apart: `cargo run --example classifier`.

use std::f64::consts::TAU;

use mila::nn::{CrossEntropyLoss, Linear, LinearConfig, Optimizer, OptimizerConfig, Sequential, Tanh};
use mila::prelude::*;
use mila::{Random, Result};

const POINTS: usize = 300;
const CLASSES: usize = 3;

/// Points of `[POINTS, 2]`, and the arm that each lies on.
fn spirals(seed: u64, device: &Device) -> Result<(Tensor, Tensor)> {
    let points = Tensor::from_fn([POINTS, 2], DType::F32, device, |i| {
        let radius = 0.2 + Random::new(seed).uniform(i as u64 / 2);
        let angle = TAU * (radius + (i / 2 % CLASSES) as f64 / CLASSES as f64);
        radius * if i % 2 == 0 { angle.cos() } else { angle.sin() }
    })?;
    Ok((points, Tensor::from_fn([POINTS], DType::I32, device, |i| (i % CLASSES) as f64)?))
}

fn main() -> Result<()> {
    let device = mila::default_device()?;
    let linear = |inputs, outputs| Linear::new(LinearConfig::new(inputs, outputs), &device);
    let mut model = Sequential::new()
        .then(linear(2, 32)?)
        .then(Tanh::new(&device))
        .then(linear(32, 32)?)
        .then(Tanh::new(&device))
        .then(linear(32, CLASSES)?);
    let mut loss = CrossEntropyLoss::new(&device);
    let mut optimizer = Optimizer::new(&OptimizerConfig::adamw(0.02), &model)?;

    let (points, labels) = spirals(0, &device)?;
    let plan = model.build(points.shape())?;
    let mut logits = plan.new_output()?;
    let mut logits_grad = plan.new_output()?;
    let mut points_grad = Tensor::zeros(points.shape(), DType::F32, &device)?;
    let mut mean = loss.build(plan.output)?.new_output()?;

    for _ in 0..300 {
        model.forward(&points, &mut logits)?;
        loss.backward(&logits, &labels, Gradient::Overwrite(&mut logits_grad))?;
        model.backward(&points, &logits_grad, Gradient::Overwrite(&mut points_grad))?;
        optimizer.step()?;
    }

    let (unseen, labels) = spirals(1, &device)?;
    model.forward(&unseen, &mut logits)?;
    loss.forward(&logits, &labels, &mut mean)?;
    let is_right = |(row, label): &(&[f32], i32)| row.iter().all(|&logit| logit <= row[*label as usize]);
    let right = logits.to_vec()?.chunks(CLASSES).zip(labels.to_vec()?).filter(is_right).count();
    println!("loss {:.4}; {right} of {POINTS} unseen points are right", mean.to_vec::<f32>()?[0]);
    Ok(())
}
