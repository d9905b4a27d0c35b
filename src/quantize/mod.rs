//! Calibrated quantization: a few bits a weight, chosen to change the model's predictions the least.
//!
//! | File | Stage |
//! |---|---|
//! | `text.rs` | the text to calibrate on, and to measure on |
//! | `matrices.rs` | which weights get which layout, and which of them more bits |
//! | `sensitivity.rs` | one backward pass, for how much each token and each output of a matrix matters |
//! | `rounding.rs`, `hessian.rs` | second-order rounding, a layer at a time |
//! | `tuning.rs` | distillation through the rounding |

mod hessian;
mod matrices;
mod rounding;
mod sensitivity;
mod text;
mod tuning;

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use matrices::Matrices;
use mila_core::quantize::{Format, Layout, Rounding};
use mila_core::{DType, Device};
use mila_cpu::CpuOptions;
use mila_nn::{Build, Depth, Metrics, ModuleExt, limits};
use serde::Serialize;
use text::Text;

use crate::data::DataConfig;
use crate::formats::mapping::pieces::common_dtype;
use crate::formats::{gguf, locate};
use crate::io::files;
use crate::io::progress::Progress;
use crate::model::{LanguageModel, Teacher};

/// How [`LanguageModel::quantize`] works.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizeOptions {
    /// Integers of 2 to 8 bits; for GGUF, 4 or 8. The default is `int4`.
    pub weights: Format,
    /// The text or records to calibrate on, in its `train`. The model samples whatever they lack of `tokens`.
    pub data: DataConfig,
    /// About the tokens to calibrate on. The time grows with them.
    pub tokens: usize,
    /// The passes over those tokens that distil the original into the rounded model, or 0 for none.
    pub distill_epochs: usize,
    /// Decides the text that is sampled.
    pub seed: u64,
}

impl Default for QuantizeOptions {
    fn default() -> Self {
        Self {
            weights: Format::INT4,
            data: DataConfig::default(),
            tokens: 16_384,
            distill_epochs: 0,
            seed: 0,
        }
    }
}

/// What [`LanguageModel::quantize`] wrote, and how near it is to the original.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Quantized {
    /// The bytes of all weights.
    pub weight_bytes: usize,
    /// The mean of `KL(original, quantized)` a token, on text that was not calibrated on.
    pub kl: f64,
    /// The same for plain rounding, as [`OpenOptions::weights`](crate::OpenOptions::weights) does it.
    pub plain_kl: f64,
    /// The share of those tokens at which the original and the quantized model find the same one likeliest.
    pub top1_agreement: f64,
    /// The tokens that those figures cover.
    pub tokens: usize,
    /// The matrices that matter most, and so have 8 bits.
    pub eight_bit: Vec<String>,
    /// The seconds that it all took.
    pub elapsed_s: f64,
}

/// `model` in floats, with its adapters merged: what the result is to be near.
fn original(model: &LanguageModel) -> Result<LanguageModel> {
    let stored = model.model.merged_state_dict()?;
    let floats =
        stored.iter().map(|(_, own)| if own.code_layout().is_some() { DType::F32 } else { own.dtype() });
    let dtype = common_dtype(floats.filter(|dtype| dtype.is_float()));
    let original = model.merged(Some(if dtype == DType::F64 { DType::F32 } else { dtype }.into()))?;
    original.model.freeze("*")?;
    Ok(original)
}

/// A build in f32 for a backward pass with no dropout. The CPU's integer math is exact enough for it, and faster.
fn training_build(shape: [usize; 2], device: &Device) -> Build {
    Build::training(shape)
        .dtype(DType::F32)
        .default_math(device.backend().fastest_training_math())
        .without_dropout()
}

/// `model` against `original`, on the text that is held out.
fn compare(model: &LanguageModel, original: &LanguageModel, text: &Text) -> Result<Metrics> {
    let mut teacher = Teacher::new(original, model, "")?;
    let mut model = model.model.clone();
    teacher.build_beside(&mut model, Build::evaluation(text.shape), text.shape)?;
    for batch in &text.held_out {
        model.evaluate_against(batch, &teacher.teach(batch)?)?;
    }
    model.take_metrics().cloned()
}

pub(crate) fn run(
    model: &LanguageModel,
    out: &Path,
    options: &QuantizeOptions,
    observe: &mut dyn FnMut(Progress<'_>),
) -> Result<Quantized> {
    let started = Instant::now();
    let weights = options.weights;
    let integers = weights.integers().filter(|integers| integers.rounding() == Rounding::Nearest);
    let integers = integers.with_context(|| {
        format!(
            "quantizing takes integers such as int4 or int8, not {weights}; for floats, use `mila export`"
        )
    })?;
    Layout::new(integers.bits(), 0)?;
    limits::sizes(&[("tokens", options.tokens)])?;
    let is_gguf = gguf::has_extension(out);
    let original = original(model)?;
    if is_gguf {
        gguf::expect_new_file(out)?;
        original.exporter()?.outline_gguf(Some(weights))?;
    } else {
        files::expect_empty(out, "choose another `--out`")?;
    }
    locate::expect_not_best(out)?;
    files::expect_writable(out)?;
    let device = original.device()?;
    let host = if device.backend().is_host() { device.clone() } else { CpuOptions::default().open()? };
    let mut matrices = Matrices::of(&original, model, integers, is_gguf)?;
    ensure!(
        !matrices.all.is_empty(),
        "the model has no matrix whose rows GGUF's blocks fit; write a folder instead"
    );

    if options.distill_epochs > 0 {
        tuning::expect_room(&original)?;
    }

    let text = Text::gather(&original, options, observe)?;
    let survey = sensitivity::survey(&original, &matrices, &text, observe)?;
    let harms = rounding::round_layers(&original, &mut matrices, &text, &survey, &host, observe)?;
    let eight_bit = matrices.spend_spare_bytes(&harms, &original, &host)?;
    observe(Progress::Working { task: "measuring models", done: 0, total: 2 });
    let plain_kl = compare(&original.merged(Some(weights))?, &original, &text)?.kl;
    observe(Progress::Working { task: "measuring models", done: 1, total: 2 });
    let mut stored = original.model.state_dict()?;
    let mut quantized = matrices.assemble(&original, stored.clone())?;
    let mut metrics = compare(&quantized, &original, &text)?;
    observe(Progress::Working { task: "measuring models", done: 2, total: 2 });
    if options.distill_epochs > 0 {
        tuning::distill(
            &original,
            (&mut matrices, &mut stored),
            &text,
            &survey,
            options.distill_epochs,
            observe,
        )?;
        let distilled = matrices.assemble(&original, stored)?;
        let after = compare(&distilled, &original, &text)?;
        let mut note = format!("distilling took the KL from {:.4} to {:.4}", metrics.kl, after.kl);
        if after.kl < metrics.kl {
            quantized = distilled;
            metrics = after;
        } else {
            note += ", so its result is not kept; more `--tokens` would help it";
        }
        observe(Progress::Note(&note));
    }

    let weight_bytes = if is_gguf {
        let exported = quantized.export_gguf(out, None)?;
        exported.notes.iter().for_each(|note| observe(Progress::Note(note)));
        exported.weight_bytes
    } else {
        quantized.save(out)?;
        quantized.model.named_parameters(Depth::All).iter().map(|(_, own)| own.stored_bytes()).sum()
    };
    let Metrics { kl, top1_agreement, tokens, .. } = metrics;
    let elapsed_s = started.elapsed().as_secs_f64();
    Ok(Quantized { weight_bytes, kl, plain_kl, top1_agreement, tokens, eight_bit, elapsed_s })
}
