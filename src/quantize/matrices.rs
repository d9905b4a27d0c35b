//! The weights that are quantized: their layouts, their codes, and the model that they make.

use std::sync::Arc;

use anyhow::{Context, Result};
use mila_core::quantize::{Codes, Format, Integers, Layout};
use mila_core::{DType, Device, Shape, Tensor};
use mila_nn::{Depth, Formats, ModuleExt, QuantizationProfile, Source, StateDict};

use crate::formats::gguf;
use crate::formats::mapping::pieces::usual_dtype;
use crate::model::{LanguageModel, declare_held};

/// The share of plain rounding's bytes that may be added, to give the matrices that matter most 8 bits.
const SPARE: f64 = 0.02;

/// What a matrix multiplies, which says how it is calibrated.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Role {
    /// The weight of the `Linear` of this name, in a block.
    Linear(String),
    /// The first or the second matrices of the experts of the MoE of this name.
    ExpertsUp(String),
    ExpertsDown(String),
    /// A table, or a weight whose inputs are not known. It gets searched steps alone.
    Uncalibrated,
}

pub(super) struct Matrix {
    pub name: String,
    pub role: Role,
    /// The number of its block, if it is in one.
    pub block: Option<usize>,
    pub shape: Shape,
    pub layout: Layout,
    /// Once it is rounded.
    pub codes: Option<Codes>,
}

impl Matrix {
    /// The layer whose output's gradient says how much this matters.
    pub fn layer(&self) -> Option<&str> {
        match &self.role {
            Role::Linear(name) | Role::ExpertsUp(name) | Role::ExpertsDown(name) => Some(name),
            Role::Uncalibrated => None,
        }
    }

    pub fn codes(&self) -> Result<&Codes> {
        self.codes.as_ref().with_context(|| format!("`{}` is not rounded yet", self.name))
    }

    /// Its values in `model`, as f32 on `host`.
    pub fn read(&self, model: &LanguageModel, host: &Device) -> Result<Tensor> {
        model.model.get_parameter(&self.name)?.to_tensor()?.to(host, DType::F32)
    }

    /// Rounds it as if its inputs were independent and alike.
    pub fn round_plainly(&mut self, model: &LanguageModel, host: &Device) -> Result<()> {
        let weights = self.read(model, host)?;
        let cols = self.layout.cols;
        let identity =
            Tensor::from_fn([cols, cols], DType::F32, host, |at| f64::from(at / cols == at % cols))?;
        let rounded = host.backend().quantize_calibrated(&weights, &identity, self.layout);
        self.codes = Some(rounded.with_context(|| format!("can't quantize `{}`", self.name))?.codes);
        Ok(())
    }
}

pub(super) struct Matrices {
    pub all: Vec<Matrix>,
    integers: Integers,
    /// The dtype that the codes stand for, which decides that of the KV cache and of a GPU's arithmetic.
    dtype: DType,
    /// The bytes of all weights, before any matrix gets more bits.
    bytes: usize,
    /// Those that have got more.
    widened: Vec<String>,
}

/// Codes in memory, as the source of a parameter.
struct InMemory {
    codes: Codes,
    device: Device,
}

impl Source for InMemory {
    fn shape(&self) -> Shape {
        self.codes.shape
    }

    fn dtype(&self) -> DType {
        self.codes.dtype
    }

    fn read(&self) -> Result<Tensor> {
        self.codes.to_tensor(&self.device)
    }

    fn code_layout(&self) -> Option<Layout> {
        Some(self.codes.layout)
    }

    fn read_codes(&self) -> Result<Codes> {
        Ok(self.codes.clone())
    }
}

impl Matrices {
    /// The weights of `original` that plain rounding to `integers` would quantize. `given` is the model as it was opened.
    pub fn of(
        original: &LanguageModel,
        given: &LanguageModel,
        integers: Integers,
        is_gguf: bool,
    ) -> Result<Self> {
        let dtype = usual_dtype(&given.model.stored_state_dict()?);
        let dtype = if dtype == DType::F64 { DType::F32 } else { dtype };
        let config = original.model.config().clone();
        let plain = declare_held(config, Some(Format::Integer(integers)), dtype, &original.device()?)?;
        let children = plain.named_children(Depth::All);
        let is_kind = |name: &&str, kind| children.iter().any(|own| own.0 == *name && own.1.kind() == kind);
        let mut matrices = Self { all: Vec::new(), integers, dtype, bytes: 0, widened: Vec::new() };
        for (name, parameter) in plain.named_parameters(Depth::All) {
            let shape = parameter.spec().shape;
            let layout = parameter.code_layout();
            let layout = if is_gguf {
                layout.and_then(|own| gguf::block_layout(&name, own.bits, own.cols))
            } else {
                layout
            };
            let Some(layout) = layout else {
                matrices.bytes += parameter.spec().bytes();
                continue;
            };
            matrices.bytes += layout.bytes(shape.rows());
            let block = name.strip_prefix("blocks.").and_then(|rest| rest.split('.').next()?.parse().ok());
            let within =
                |end: &str, kind| name.strip_suffix(end).filter(|own| block.is_some() && is_kind(own, kind));
            let role = (within(".weight", "linear").map(|layer| Role::Linear(layer.into())))
                .or(within(".experts.up", "moe").map(|layer| Role::ExpertsUp(layer.into())))
                .or(within(".experts.down", "moe").map(|layer| Role::ExpertsDown(layer.into())))
                .unwrap_or(Role::Uncalibrated);
            matrices.all.push(Matrix { name, role, block, shape, layout, codes: None });
        }
        Ok(matrices)
    }

    /// The bits of most matrices.
    pub fn bits(&self) -> u32 {
        self.integers.bits()
    }

    /// Gives 8 bits to the matrices that spare the most harm for each byte, and returns their names. `harms` has the KL
    /// that each matrix's rounding is estimated to add.
    pub fn spend_spare_bytes(
        &mut self,
        harms: &[f64],
        original: &LanguageModel,
        host: &Device,
    ) -> Result<Vec<String>> {
        let wide = |matrix: &Matrix| Layout { bits: 8, ..matrix.layout };
        let cost = |matrix: &Matrix| {
            wide(matrix).bytes(matrix.shape.rows()) - matrix.layout.bytes(matrix.shape.rows())
        };
        let mut candidates = Vec::from_iter(self.all.iter_mut().zip(harms));
        candidates.retain(|(matrix, harm)| matrix.layout.cell() < 8 && **harm > 0.0);
        let gain = |(matrix, harm): &(&mut Matrix, &f64)| **harm / cost(matrix) as f64;
        candidates.sort_by(|a, b| gain(b).total_cmp(&gain(a)));
        let mut spare = (SPARE * self.bytes as f64) as usize;
        for (matrix, _) in candidates {
            if let Some(left) = spare.checked_sub(cost(matrix)) {
                spare = left;
                matrix.layout = wide(matrix);
                matrix.round_plainly(original, host)?;
                self.widened.push(matrix.name.clone());
            }
        }
        Ok(self.widened.clone())
    }

    /// `original` with the codes in place of its matrices, and with the other weights of `stored`.
    pub fn assemble(&self, original: &LanguageModel, mut stored: StateDict) -> Result<LanguageModel> {
        let device = original.device()?;
        for matrix in &self.all {
            let codes = Codes { dtype: self.dtype, ..matrix.codes()?.clone() };
            stored.insert_source(&*matrix.name, Arc::new(InMemory { codes, device: device.clone() }));
        }
        let mut config = original.model.config().clone();
        // Blocks stay as they are with no profile.
        if self.all.iter().all(|matrix| matrix.layout.blocks.is_none()) {
            let profile = QuantizationProfile::new(Formats::weights(Format::Integer(self.integers)));
            let widen = |profile: QuantizationProfile, name: &String| {
                profile.with(name, Formats::weights(Format::INT8))
            };
            config.quantization = self.widened.iter().fold(profile, widen);
        }
        original.with_weights(config, None, stored)
    }
}
