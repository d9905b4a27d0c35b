//! What one model needs to decode: its KV cache, a step's inputs, and a sampler.

use anyhow::Result;
use mila_core::memory::total;
use mila_core::{DType, KvCache};
use mila_nn::{Build, Depth, Formats, Model, ModuleExt, Plan};

use super::EngineOptions;
use super::ragged_batch::RaggedBatch;
use super::sampler::Sampler;
use crate::model::LanguageModel;

/// Roughly the bytes that the sampler and the ragged batch reserve for each sampled row, beside its logits.
const ROW_BYTES: usize = 256;

pub(super) struct Decoder {
    pub cache: KvCache,
    pub inputs: RaggedBatch,
    pub sampler: Sampler,
}

/// Whether any weights are in GGUF's blocks, which no kernel for tensor cores reads.
fn has_blocks(model: &Model) -> bool {
    let mut layouts = model.named_parameters(Depth::All).into_iter().filter_map(|(_, own)| own.code_layout());
    layouts.any(|layout| layout.blocks.is_some())
}

/// Whether a model that would compute in f32 decodes in bf16 instead. Beside quantized weights a GPU does, since only
/// then does it use its tensor cores. A profile that names its `forward_math` keeps it.
fn gains_from_bf16(model: &Model, plan: &Plan) -> bool {
    let formats =
        Vec::from_iter(model.named_parameters(Depth::All).iter().map(|(_, parameter)| parameter.formats()));
    let is_quantized =
        |formats: &Formats| formats.weight_storage.is_some_and(|format| format.integers().is_some());
    plan.dtype == DType::F32
        && plan.device.backend().arithmetic(DType::BF16) == DType::BF16
        && !plan.has_hand_written()
        && formats.iter().any(is_quantized)
        && !has_blocks(model)
        && formats.iter().all(|formats| formats.forward_math.is_none())
}

impl Decoder {
    /// Builds `model` for steps that sample up to `rows` tokens, all below `real_vocab`, and packs its weights.
    pub fn new(
        model: &mut LanguageModel,
        options: &EngineOptions,
        rows: usize,
        real_vocab: usize,
    ) -> Result<Self> {
        let mut build = Build::evaluation([options.chunk.max(options.batch), 1]);
        let mut estimate = model.model.estimate(build.clone())?;
        if gains_from_bf16(&model.model, &estimate) {
            build = build.dtype(DType::BF16);
            estimate = model.model.estimate(build.clone())?;
        }
        let row_bytes = estimate.output.width() * estimate.dtype.bytes() + ROW_BYTES;
        model.expect_room_to_run(
            total([estimate.workspace_bytes, rows.saturating_mul(row_bytes)]),
            &format!("decoding with a batch of {}", options.batch),
            "lower the batch, as with `--batch`, or take a smaller model",
        )?;
        let network = &mut model.model;
        let plan = network.build(build)?;
        network.pack_weights()?;
        // Weights of 16 bits or fewer get a 16-bit KV cache, even if activations are f32.
        let parameters = network.named_parameters(Depth::All);
        let weight_bytes: usize = parameters.iter().map(|(_, parameter)| parameter.spec().bytes()).sum();
        let has_narrow_weights = weight_bytes < 3 * network.parameter_count() || has_blocks(network);
        let default_dtype =
            if plan.dtype == DType::F32 && has_narrow_weights { DType::F16 } else { plan.dtype };
        let inputs = RaggedBatch::new(&plan, rows)?;
        let mut cache = plan.new_cache_as(options.cache.unwrap_or(default_dtype))?;
        cache.slide_windows(inputs.room());
        Ok(Self { cache, sampler: Sampler::new(&inputs.logits, real_vocab)?, inputs })
    }
}
