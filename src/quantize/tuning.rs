//! Distillation through the rounding: the original teaches the rounded model, whose steps, gains and biases learn.
//!
//! The student always runs on steps as they will be stored, and their gradients go straight through to exact copies.
//! The codes stay. Each was chosen to cancel the errors of others, which a noisy gradient would undo.

use anyhow::{Context, Result};
use mila_core::memory::total;
use mila_core::quantize::Codes;
use mila_core::{DType, Random};
use mila_nn::{AdamWConfig, Depth, ModuleExt, Optimizer, OptimizerConfig, Parameter, StateDict, Teaching};

use super::matrices::{Matrices, Role};
use super::sensitivity::Survey;
use super::text::Text;
use super::training_build;
use crate::data::permute;
use crate::io::progress::Progress;
use crate::model::LanguageModel;

/// Adam's peak rates at 4 bits: of a step's logarithm, and of gains and biases. Each bit less doubles the errors to mend,
/// and so the rates.
const STEP_RATE: f64 = 1e-3;
const VECTOR_RATE: f64 = 3e-4;
const BETAS: [f32; 2] = [0.8, 0.98];
const WARMUP: f64 = 4.0;

/// One group's exact step, and Adam's moments of the gradient of its logarithm.
struct Step {
    exact: f32,
    mean: f32,
    square: f32,
}

/// A matrix whose steps learn.
struct Tuned<'a> {
    codes: &'a mut Codes,
    /// The student's weight: `codes`, dequantized.
    parameter: Parameter,
    /// `[rows, groups]`
    steps: Vec<Step>,
}

impl<'a> Tuned<'a> {
    fn new(codes: &'a mut Codes, parameter: Parameter) -> Self {
        parameter.set_frozen(false);
        let groups = codes.layout.groups();
        let step = |at: usize| Step { exact: codes.step(at / groups, at % groups), mean: 0.0, square: 0.0 };
        Self { steps: (0..codes.shape.rows() * groups).map(step).collect(), codes, parameter }
    }

    /// Takes update number `number`, from 1, and clears the gradient.
    fn update(&mut self, number: i32, rate: f32) -> Result<()> {
        let layout = self.codes.layout;
        let corrections = BETAS.map(|beta| 1.0 / (1.0 - beta.powi(number)));
        let mut grad = self.parameter.grad_mut()?;
        let grads = grad.to_vec::<f32>()?;
        grad.clear()?;
        let weights = self.parameter.dense()?;
        weights.read_with(|weights: &[f32]| {
            let rows = weights.chunks(layout.cols).zip(grads.chunks(layout.cols));
            for (row, ((weights, grads), steps)) in
                rows.zip(self.steps.chunks_mut(layout.groups())).enumerate()
            {
                let groups = weights.chunks(layout.group()).zip(grads.chunks(layout.group()));
                for (group, ((weights, grads), step)) in groups.zip(steps).enumerate() {
                    let grad: f32 = weights.iter().zip(grads).map(|(weight, grad)| weight * grad).sum();
                    step.mean += (1.0 - BETAS[0]) * (grad - step.mean);
                    step.square += (1.0 - BETAS[1]) * (grad * grad - step.square);
                    let direction =
                        step.mean * corrections[0] / ((step.square * corrections[1]).sqrt() + 1e-12);
                    step.exact *= 1.0 - rate * direction;
                    self.codes.set_step(row, group, step.exact);
                }
            }
            Ok(())
        })?;
        self.parameter.bind(self.codes.to_tensor(weights.device())?)
    }
}

/// Refuses a distillation that would not fit, before any work is done for it.
pub(super) fn expect_room(original: &LanguageModel) -> Result<()> {
    // The student's weights and gradients in f32, and its codes and steps twice over.
    let bytes = total([original.model.parameter_count(); 11]);
    original.expect_room_to_run(bytes, "distilling", "leave `--distill-epochs` out, or take a smaller model")
}

/// Tunes the steps of `matrices`, and the vectors of `stored`.
pub(super) fn distill(
    original: &LanguageModel,
    (matrices, stored): (&mut Matrices, &mut StateDict),
    text: &Text,
    survey: &Survey,
    epochs: usize,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<()> {
    let device = original.device()?;
    let mut student = original.merged(Some(DType::F32.into()))?.model;
    student.freeze("*")?;
    for matrix in &matrices.all {
        student.get_parameter(&matrix.name)?.bind(matrix.codes()?.to_tensor(&device)?)?;
    }
    let coarseness = 2f64.powi(4 - matrices.bits() as i32);
    let mut vectors = student.named_parameters(Depth::All);
    vectors.retain(|(_, own)| own.spec().shape.len() == 1);
    for (_, vector) in &vectors {
        vector.set_frozen(false);
    }
    let mut config = AdamWConfig::default();
    config.lr = VECTOR_RATE * coarseness;
    config.betas = BETAS.map(f64::from);
    let mut optimizer = Optimizer::new(&OptimizerConfig::AdamW(config), &student)?;
    let mut tuned = Vec::new();
    for matrix in matrices.all.iter_mut().filter(|own| own.role != Role::Uncalibrated && own.layout.bits < 8)
    {
        let parameter = student.get_parameter(&matrix.name)?;
        tuned.push(Tuned::new(matrix.codes.as_mut().context("it is not rounded yet")?, parameter));
    }
    student.build(training_build(text.shape, &device).against(&original.model))?;

    let count = text.calibration.len() as u64;
    let total = count.saturating_mul(epochs as u64);
    for done in 0..total {
        observe(Progress::Working { task: "distilling on batches", done, total });
        let index = permute(done % count, count, Random::new(done / count)) as usize;
        let teaching = Teaching::new(&original.model, &survey.hidden[index]);
        student.backpropagate_against(&text.calibration[index], &teaching, &mut |_| Ok(()))?;
        let factor = (1.0 - done as f64 / total as f64).min((done + 1) as f64 / WARMUP);
        optimizer.step_scaled(factor)?;
        for matrix in &mut tuned {
            matrix.update(done as i32 + 1, (STEP_RATE * coarseness * factor) as f32)?;
        }
    }
    observe(Progress::Working { task: "distilling on batches", done: total, total });
    for (name, vector) in vectors {
        stored.insert(name, vector.to_tensor()?);
    }
    Ok(())
}
