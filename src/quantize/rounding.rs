//! Second-order rounding, a block at a time: only one block's Hessians exist at once.

use anyhow::{Context, Result};
use mila_core::lazy::LazyTensor;
use mila_core::quantize::Codes;
use mila_core::{DType, Device, Tensor};
use mila_nn::{Build, Component, Layer, Mlp, MlpConfig, ModuleExt, MoeConfig, Plan};

use super::hessian::Hessian;
use super::matrices::{Matrices, Matrix, Role};
use super::sensitivity::{Sensitivity, Survey};
use super::text::Text;
use crate::io::progress::Progress;
use crate::model::LanguageModel;

/// Each token's weight in a Hessian, for each batch. It follows the gradient's norm and not its square, which would let
/// a few tokens decide everything, and has the square's sum.
fn token_weights(sensitivity: &Sensitivity) -> Vec<Vec<f32>> {
    let squares = || sensitivity.tokens.iter().flatten().map(|&square| f64::from(square));
    let scale = squares().sum::<f64>() / squares().map(f64::sqrt).sum::<f64>().max(f64::MIN_POSITIVE);
    let weights = |batch: &Vec<f32>| batch.iter().map(|square| scale as f32 * square.sqrt()).collect();
    sensitivity.tokens.iter().map(weights).collect()
}

/// One matrix of the block that is being rounded, with a Hessian for each expert, or just one.
struct Calibration<'a> {
    matrix: &'a mut Matrix,
    harm: &'a mut f64,
    sensitivity: &'a Sensitivity,
    weights: Vec<Vec<f32>>,
    hessians: Vec<Hessian>,
    /// For the experts' second matrices, each expert as an MLP, which gives their inputs.
    experts: Vec<(Mlp, Plan)>,
}

/// The experts of the MoE `layer` of `block`, built for `tokens`.
fn experts_of(
    original: &LanguageModel,
    block: usize,
    layer: &str,
    tokens: usize,
) -> Result<Vec<(Mlp, Plan)>> {
    let config = original.model.config();
    let device = original.device()?;
    let own = config.blocks()?.swap_remove(block);
    let own = if layer.ends_with(".mlp") { own.mlp } else { own.attention };
    let moe: MoeConfig = own.context("the block has no MoE")?.settings()?;
    let expert = MlpConfig::with_width(moe.expert(), config.width);
    let stack = original.model.get_parameter(&format!("{layer}.experts.up"))?.to_tensor()?;
    let stack = LazyTensor::from(stack);
    let build = |index: usize| {
        let mut mlp = Mlp::new(expert.clone(), &device)?;
        mlp.get_parameter("up.weight")?.bind(stack.slice(0, index..=index)?.squeeze(0)?.realize()?)?;
        let plan = mlp.build(Build::evaluation([tokens, config.width]).capture(["down.input"]))?;
        Ok((mlp, plan))
    };
    (0..moe.experts).map(build).collect()
}

impl Calibration<'_> {
    fn captures(matrix: &Matrix) -> Vec<String> {
        match &matrix.role {
            Role::Linear(layer) => vec![format!("{layer}.input")],
            Role::ExpertsUp(layer) | Role::ExpertsDown(layer) => {
                ["input", "choices", "gates"].map(|part| format!("{layer}.{part}")).into()
            }
            Role::Uncalibrated => Vec::new(),
        }
    }

    /// Adds the inputs of batch number `batch`, which `plan` has just captured.
    fn add(&mut self, plan: &Plan, batch: usize) -> Result<()> {
        let layer = self.matrix.layer().context("it has no layer")?;
        let captured = |part: &str| plan.activation(&format!("{layer}.{part}"));
        let input = captured("input")?;
        let weights = &self.weights[batch];
        if let Role::Linear(_) = self.matrix.role {
            return self.hessians[0].add(input, weights);
        }
        let choices = captured("choices")?.to_vec::<i32>()?;
        let gates = captured("gates")?.to_vec::<f32>()?;
        let top_k = choices.len() / weights.len();
        let device = input.device().clone();
        let width = input.shape().width();
        let input = LazyTensor::from(input).reshape([weights.len(), width])?;
        for (expert, hessian) in self.hessians.iter_mut().enumerate() {
            let picks = (0..choices.len()).filter(|&pick| choices[pick] as usize == expert);
            let (tokens, weights): (Vec<i32>, Vec<f32>) = picks
                .map(|pick| ((pick / top_k) as i32, weights[pick / top_k] * gates[pick].powi(2)))
                .unzip();
            if tokens.is_empty() {
                continue;
            }
            let tokens = LazyTensor::from_slice(&tokens, [tokens.len()], &device)?;
            let mut own = input.index_select(0, &tokens)?.realize()?;
            if let Some((mlp, plan)) = self.experts.get_mut(expert) {
                mlp.forward(&own, &mut plan.new_output()?)?;
                own = plan.activation("down.input")?;
            }
            hessian.add(own, &weights)?;
        }
        Ok(())
    }

    fn round(self, original: &LanguageModel, host: &Device) -> Result<()> {
        let Self { matrix, harm, sensitivity, hessians, .. } = self;
        let all = matrix.read(original, host)?;
        let rows = matrix.shape.rows() / hessians.len();
        let cols = matrix.layout.cols;
        let mut parts = Vec::new();
        for (hessian, weights) in hessians.into_iter().zip(all.as_slice::<f32>()?.chunks(rows * cols)) {
            let (hessian, scale) = hessian.finish(host)?;
            let weights = Tensor::from_slice(weights, [rows, cols], host)?;
            let rounded = host.backend().quantize_calibrated(&weights, &hessian, matrix.layout);
            let rounded = rounded.with_context(|| format!("can't quantize `{}`", matrix.name))?;
            if let Role::Linear(_) = matrix.role {
                let outputs = &sensitivity.outputs;
                let weighted: f64 =
                    outputs.iter().zip(rounded.losses).map(|(own, loss)| own * f64::from(loss)).sum();
                *harm = 0.5 * scale * weighted / outputs.iter().sum::<f64>();
            }
            parts.push(rounded.codes);
        }
        matrix.codes = Some(Codes {
            shape: matrix.shape,
            dtype: DType::F32,
            layout: matrix.layout,
            codes: parts.iter().flat_map(|part| &part.codes).copied().collect(),
            multipliers: parts.iter().flat_map(|part| &part.multipliers).copied().collect(),
            scales: parts.iter().flat_map(|part| &part.scales).copied().collect(),
        });
        Ok(())
    }
}

/// Gives every matrix its codes, and returns the KL that each is estimated to add. That is 0 where it is not known.
pub(super) fn round_layers(
    original: &LanguageModel,
    matrices: &mut Matrices,
    text: &Text,
    survey: &Survey,
    host: &Device,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<Vec<f64>> {
    let device = original.device()?;
    for matrix in matrices.all.iter_mut().filter(|matrix| matrix.role == Role::Uncalibrated) {
        matrix.round_plainly(original, host)?;
    }
    let mut harms = vec![0.0; matrices.all.len()];
    let mut stream = survey.embedded.clone();
    let mut model = original.model.clone();
    let total = model.config().layers as u64;
    for block in 0..total as usize {
        observe(Progress::Working { task: "rounding layers", done: block as u64, total });
        let mut calibrations = Vec::new();
        let mut captures = Vec::new();
        for (matrix, harm) in matrices.all.iter_mut().zip(&mut harms) {
            let Some(layer) = matrix.layer().filter(|_| matrix.block == Some(block)) else { continue };
            captures.extend(Calibration::captures(matrix));
            let sensitivity = &survey.layers[layer];
            let count = if let Role::Linear(_) = matrix.role { 1 } else { matrix.shape[0] };
            let hessians =
                (0..count).map(|_| Hessian::new(matrix.layout.cols, &device)).collect::<Result<_>>()?;
            let experts = match matrix.role {
                Role::ExpertsDown(_) => experts_of(original, block, layer, text.shape[0] * text.shape[1])?,
                _ => Vec::new(),
            };
            let weights = token_weights(sensitivity);
            calibrations.push(Calibration { matrix, harm, sensitivity, weights, hessians, experts });
        }
        let plan = model.build(Build::evaluation(text.shape).dtype(DType::F32).capture(captures))?;
        for (number, (batch, input)) in text.calibration.iter().zip(&mut stream).enumerate() {
            let mut output = Tensor::zeros(input.shape(), DType::F32, &device)?;
            model.run_block(block, batch, input, &mut output)?;
            *input = output;
            for calibration in &mut calibrations {
                calibration.add(&plan, number)?;
            }
        }
        for calibration in calibrations {
            calibration.round(original, host)?;
        }
    }
    observe(Progress::Working { task: "rounding layers", done: total, total });
    Ok(harms)
}
