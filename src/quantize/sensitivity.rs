//! One forward and backward pass of the original over the calibration text.
//!
//! To second order, an error `E` in a matrix adds `sum((g * E * x)^2) / 2` to the KL, over each token's input `x` and
//! the gradient `g` of the text's log-likelihood at its output. This pass keeps the two margins of `g^2`: over the
//! outputs for each token, and over the tokens for each output.

use std::collections::HashMap;

use anyhow::Result;
use mila_core::lazy::LazyTensor;
use mila_core::memory::total;
use mila_core::{DType, Tensor};
use mila_nn::ModuleExt;

use super::matrices::{Matrices, Matrix};
use super::text::Text;
use super::training_build;
use crate::io::progress::Progress;
use crate::model::LanguageModel;

const EMBEDDED: &str = "blocks.input";
const HIDDEN: &str = "norm";

/// The squared gradients at one layer's output. Each batch counts alike, however many targets it has.
#[derive(Default)]
pub(super) struct Sensitivity {
    /// `[batches][tokens]`
    pub tokens: Vec<Vec<f32>>,
    /// `[outputs]`
    pub outputs: Vec<f64>,
}

pub(super) struct Survey {
    /// For each batch, the first block's input and the final norm's output.
    pub embedded: Vec<Tensor>,
    pub hidden: Vec<Tensor>,
    pub layers: HashMap<String, Sensitivity>,
}

pub(super) fn survey(
    original: &LanguageModel,
    matrices: &Matrices,
    text: &Text,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<Survey> {
    let device = original.device()?;
    let layers =
        matrices.all.iter().filter_map(Matrix::layer).map(|name| (name.into(), Sensitivity::default()));
    let mut survey = Survey { embedded: Vec::new(), hidden: Vec::new(), layers: layers.collect() };
    let names = survey.layers.keys().map(String::as_str).chain([EMBEDDED, HIDDEN]);
    let build = training_build(text.shape, &device).capture(names);
    // A copy, so that the workspace and the captures go when it does.
    let mut model = original.model.clone();
    // The captures are about as large as the workspace. The stream is kept three times over, with the rounding's copy.
    let workspace = model.estimate(build.clone())?.workspace_bytes;
    let tokens: usize = text.calibration.iter().map(|batch| batch.ids().shape().elements()).sum();
    let stream = (3 * size_of::<f32>() * original.model.config().width).saturating_mul(tokens);
    let fix = "lower `--tokens`, or take a smaller model";
    original.expect_room_to_run(total([workspace, workspace, stream]), "calibrating", fix)?;
    let plan = model.build(build)?;

    let mut log_probs = Tensor::zeros(text.shape, DType::F32, &device)?;
    let total = text.calibration.len() as u64;
    for (batch, done) in text.calibration.iter().zip(0..) {
        observe(Progress::Working { task: "calibrating on batches", done, total });
        model.log_probs(batch, &mut log_probs)?;
        survey.embedded.push(plan.activation(EMBEDDED)?);
        survey.hidden.push(plan.activation(HIDDEN)?);
        // Of a sum, so that the routers' own losses, which are means, count for little.
        let ones = Tensor::from_fn(batch.ids().shape(), DType::F32, &device, |_| 1.0)?;
        model.log_probs_backward(batch, &ones)?;
        let share = 1.0 / (batch.step_counts().targets.max(1) as f64 * total as f64);
        for (name, layer) in &mut survey.layers {
            let grad = plan.gradient(name)?;
            let shape = grad.shape();
            let squares = (LazyTensor::from(grad).reshape([shape.rows(), shape.width()])?.square() * share)?;
            layer.tokens.push(squares.sum(1)?.to_vec()?);
            layer.outputs.resize(shape.width(), 0.0);
            for (sum, own) in layer.outputs.iter_mut().zip(squares.sum(0)?.to_vec::<f64>()?) {
                *sum += own;
            }
        }
    }
    observe(Progress::Working { task: "calibrating on batches", done: total, total });
    Ok(survey)
}
