//! The rates of prefill and of decoding.

use std::time::Instant;

use anyhow::{Result, ensure};
use mila_core::memory::Need;
use mila_core::{DType, Device, Random, Tensor};
use mila_nn::{Depth, ModuleExt, limits};
use serde::Serialize;

use super::median;
use crate::infer::{Engine, EngineOptions, Sampling};
use crate::model::LanguageModel;

/// The size of the bandwidth probe's buffer: far more than any processor's caches hold.
const PROBE_BYTES: usize = 512 << 20;

/// What [`decode`] runs: random prompts, continued greedily.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DecodeWorkload {
    /// The sequences that run at once.
    pub batch: usize,
    /// The tokens of each prompt.
    pub prompt_tokens: usize,
    /// The decoding steps that follow.
    pub new_tokens: usize,
    /// How often it is timed. The rates are the medians.
    pub runs: usize,
    /// The dtype of the KV cache, as in [`EngineOptions::cache`].
    pub cache: Option<DType>,
}

impl Default for DecodeWorkload {
    fn default() -> Self {
        Self { batch: 1, prompt_tokens: 256, new_tokens: 64, runs: 3, cache: None }
    }
}

/// The measured speed of a [`DecodeWorkload`]. Rates count the tokens of all sequences.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DecodeRates {
    /// The workload, with the cache's type filled in.
    #[serde(flatten)]
    pub workload: DecodeWorkload,
    /// Prompt tokens a second.
    pub prefill_tokens_per_s: f64,
    /// New tokens a second.
    pub decode_tokens_per_s: f64,
    /// The bytes of weights that one decoding step has to read.
    pub step_weight_bytes: usize,
    /// The bytes of KV cache that one decoding step has to read, on average.
    pub step_cache_bytes: usize,
    /// The device's memory bandwidth: the best result of a probe before and after each run.
    pub bandwidth_bytes_per_s: f64,
    /// The model bandwidth utilization (MBU): a step's bytes over its time, as a share of that bandwidth.
    pub bandwidth_share: f64,
}

/// Times prefill and decoding, in turn with a memory bandwidth probe. The workload must fit in the model's context.
pub fn decode(model: &mut LanguageModel, workload: &DecodeWorkload) -> Result<DecodeRates> {
    let DecodeWorkload { batch, prompt_tokens, new_tokens, runs, cache } = *workload;
    limits::sizes(&[
        ("batch", batch),
        ("prompt_tokens", prompt_tokens),
        ("new_tokens", new_tokens),
        ("runs", runs),
    ])?;
    let vocab = model.model.config().vocab as u64;
    let context = model.model.config().context;
    ensure!(
        prompt_tokens + new_tokens <= context,
        "{prompt_tokens} prompt tokens and {new_tokens} new ones do not fit in the model's context of {context}; ask for fewer"
    );
    let device = model.device()?;
    Need::new(PROBE_BYTES).expect_on(&device, "measuring the bandwidth", "free some memory")?;
    let mut probe = BandwidthProbe::new(&device)?;
    // Text that follows random tokens repeats itself, so guesses would flatter the rate.
    let options =
        EngineOptions { batch, cache, draft_tokens: Some(0), checkpoints: false, ..EngineOptions::default() };
    let mut engine = Engine::new(model, &options)?;
    let fix = "lower `--batch`, `--prompt-tokens` or `--new-tokens`";
    engine.cache().expect_room(batch, prompt_tokens + new_tokens, fix)?;
    let mut time = |prompt_tokens: usize, new_tokens: usize| {
        let prompt = |index| {
            Vec::from_iter((0..prompt_tokens as u64).map(|at| Random::new(index).below(at, vocab) as u32))
        };
        // Prefill yields the first new token, so `new_tokens` decoding steps take one more.
        let sampling = Sampling { ignore_eos: true, slide: true, ..Sampling::greedy(new_tokens + 1) };
        engine.generate(&Vec::from_iter((0..batch as u64).map(prompt)), &sampling, |_, _| Ok(()))
    };
    time(prompt_tokens.min(32), new_tokens.min(4))?;
    let mut prefill = Vec::new();
    let mut decode = Vec::new();
    let mut bandwidth = probe.rate()?;
    for _ in 0..runs {
        let generation = time(prompt_tokens, new_tokens)?;
        prefill.push(generation.prefill_s);
        decode.push(generation.decode_s);
        bandwidth = bandwidth.max(probe.rate()?);
    }

    let step_s = median(decode) / new_tokens as f64;
    let step_weight_bytes = engine.model().step_weight_bytes(batch);
    let cache_bytes: usize = (1..=new_tokens).map(|new| engine.cache().bytes_read(prompt_tokens + new)).sum();
    let step_cache_bytes = batch * cache_bytes / new_tokens;
    Ok(DecodeRates {
        workload: DecodeWorkload { cache: Some(engine.cache().dtype()), ..*workload },
        prefill_tokens_per_s: (batch * prompt_tokens) as f64 / median(prefill),
        decode_tokens_per_s: batch as f64 / step_s,
        step_weight_bytes,
        step_cache_bytes,
        bandwidth_bytes_per_s: bandwidth,
        bandwidth_share: (step_weight_bytes + step_cache_bytes) as f64 / step_s / bandwidth,
    })
}

impl LanguageModel {
    /// The bytes of weights that a decoding step reads. It leaves out embedding tables that are only indexed, and the
    /// share of experts that no token is expected to be routed to.
    fn step_weight_bytes(&self, batch: usize) -> usize {
        let config = self.model.config();
        let blocks = self.model.config().blocks().unwrap_or_default();
        let chosen = |name: &str, experts: usize| {
            let layer: usize = name.strip_prefix("blocks.")?.split('.').next()?.parse().ok()?;
            let top_k = serde_json::to_value(&blocks.get(layer)?.mlp).ok()?.get("top_k")?.as_f64()?;
            Some(1.0 - (1.0 - top_k / experts as f64).powi(batch as i32))
        };
        let read = self.model.named_parameters(Depth::All).into_iter().map(|(name, parameter)| {
            let spec = parameter.spec();
            let share = match *spec.shape {
                [rows, _] if name.starts_with("embedding.") => {
                    f64::from(config.head.tied && rows == config.vocab)
                }
                [experts, _, _] => chosen(&name, experts).unwrap_or(1.0),
                _ => 1.0,
            };
            (parameter.stored_bytes() as f64 * share) as usize
        });
        read.sum()
    }
}

/// A buffer on the device, which is read to measure memory bandwidth.
struct BandwidthProbe(Tensor);

impl BandwidthProbe {
    fn new(device: &Device) -> Result<Self> {
        let mut block = Tensor::zeros([PROBE_BYTES / size_of::<f32>()], DType::F32, device)?;
        // Pages that were never written would all map to the one zero page.
        block.clear()?;
        Ok(Self(block))
    }

    /// The best of three reads, in bytes a second.
    fn rate(&mut self) -> Result<f64> {
        let device = self.0.device().clone();
        let mut best = 0f64;
        for _ in 0..3 {
            device.synchronize()?;
            let start = Instant::now();
            let bytes = device.backend().probe_bandwidth(&mut self.0)?;
            device.synchronize()?;
            best = best.max(bytes as f64 / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}
