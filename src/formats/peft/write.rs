//! Writing a model's adapters in the format of Hugging Face's PEFT.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use mila_core::{DType, Device, Tensor};
use mila_nn::{Component, Depth, LowRank, Model, ModuleExt, StateDict, low_ranks};
use serde_json::json;

use super::PREFIX;
use crate::formats::export::{Exported, Exporter};
use crate::formats::families::shared::names::Storage;
use crate::formats::folder::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG};
use crate::formats::gguf::is_gguf;
use crate::formats::hf::config::{WRAPPER, is_config};
use crate::formats::hf::names::{Naming, WRAPPED};
use crate::formats::hf::target::TRANSFORMERS;
use crate::formats::mapping::Swap;
use crate::formats::tensor_file::write_safetensors;
use crate::io::files;
use crate::tokenizer::files::SOURCE_CONFIG;

/// One of transformers' linear layers. It may be only a part of one of ours, as `q_proj` is of `qkv`.
struct Layer<'a> {
    name: String,
    /// Its rows within our weight.
    rows: Range<usize>,
    /// How it orders them.
    swaps: Vec<Swap>,
    /// Our adapters on any of those rows.
    adapters: Vec<&'a LowRank>,
}

impl Layer<'_> {
    fn rank(&self) -> usize {
        self.adapters.iter().map(|adapter| adapter.a.shape().rows()).sum()
    }

    /// The factors A `[rank, inputs]` and B `[rows, rank]` of one adapter that equals the sum of this layer's adapters:
    /// their factors side by side, padded with zeros to `rank`, for a product that is multiplied by `scale`.
    fn factors(&self, rank: usize, scale: f64, device: &Device) -> Result<[Tensor; 2]> {
        let inputs = self.adapters[0].a.shape().width();
        let mut a = Vec::new();
        let mut b = vec![0f32; self.rows.len() * rank];
        for adapter in &self.adapters {
            let first = a.len() / inputs;
            let own = adapter.a.shape().rows();
            a.extend(adapter.a.to_vec::<f32>()?);
            let values = adapter.b.to_vec::<f64>()?;
            let rows = self.rows.clone().map(|row| Swap::origin(&self.swaps, row));
            for (row, to) in rows.zip(b.chunks_exact_mut(rank)).filter(|(row, _)| adapter.rows.contains(row))
            {
                for (to, value) in
                    to[first..].iter_mut().zip(&values[(row - adapter.rows.start) * own..][..own])
                {
                    *to = (value * (adapter.scale / scale)) as f32;
                }
            }
        }
        a.resize(rank * inputs, 0.0);
        Ok([
            Tensor::from_slice(&a, [rank, inputs], device)?,
            Tensor::from_slice(&b, [self.rows.len(), rank], device)?,
        ])
    }

    fn leaf(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }
}

/// Every weight of `target` under the family's name for its module, adapted or not.
fn layers<'a>(naming: &Naming, target: &Model, adapters: &'a [LowRank]) -> Result<Vec<Layer<'a>>> {
    let layer = |ours: &str, theirs: &str, rows: Range<usize>, swaps: &[Swap]| {
        let overlaps = |adapter: &&LowRank| {
            adapter.weight == ours && adapter.rows.start < rows.end && rows.start < adapter.rows.end
        };
        let adapters = adapters.iter().filter(overlaps).collect();
        Some(Layer { name: theirs.strip_suffix(".weight")?.into(), rows, swaps: swaps.into(), adapters })
    };
    // A tied head has no mapping, but may have an adapter.
    let mut layers = Vec::from_iter(layer("head.weight", &naming.head, 0..target.config().vocab, &[]));
    for mapping in naming.mappings(target, &|_| true)?.iter().filter(|mapping| mapping.ours != "head.weight")
    {
        layers.extend(
            mapping.outputs().filter_map(|(theirs, rows)| layer(&mapping.ours, theirs, rows, &mapping.rows)),
        );
    }
    Ok(layers)
}

impl Exporter<'_> {
    /// Writes the adapters alone. `base_changed` says whether the run trained other parameters too.
    pub fn write_peft(&self, folder: &Path, base_changed: bool) -> Result<Exported> {
        let adapters = low_ranks(self.model)?;
        let device = self.device.clone();
        ensure!(
            !adapters.is_empty(),
            "the model has no adapters; train it with `model.lora`, or use `--format hf`"
        );
        let lora = self.model.config().lora.clone().unwrap_or_default();
        ensure!(
            !lora.base_changed && !base_changed,
            "more than its adapters has changed, through `train.unfreeze` or the saved modules of a PEFT adapter; use `--format hf`, which merges them"
        );
        ensure!(
            adapters.iter().all(|adapter| !adapter.weight.ends_with(".router.weight")),
            "PEFT has no adapter for a router; use `--format hf`, which merges it"
        );
        let origin = self.origin()?;
        let text = self.exported_text()?;
        let target = self.target(&TRANSFORMERS)?;
        let family = target.family;
        let mut naming = Naming::standard(family);
        naming.head = family.tensors.heads[family.tensors.heads.len() - 1].into();
        // `AutoModelForCausalLM` opens Qwen3.5 without its vision tower, and any other wrapper whole.
        let wrapper = self.text.companion_json(SOURCE_CONFIG)?[WRAPPER].take();
        let is_wrapped = wrapper.is_string() && wrapper != "qwen3_5";
        if is_wrapped {
            naming.prefix = WRAPPED[0];
        }
        let layers = layers(&naming, &Model::declare(target.model, &device)?, &adapters)?;

        // One rank for all, as not every reader honours `rank_pattern`.
        let rank = layers.iter().map(Layer::rank).max().unwrap_or(0);
        let mut weights = StateDict::new();
        let mut targets = BTreeSet::new();
        for layer in layers.iter().filter(|layer| layer.rank() > 0) {
            for (letter, factor) in
                ["A", "B"].into_iter().zip(layer.factors(rank, adapters[0].scale, &device)?)
            {
                weights.insert(format!("{PREFIX}{}.lora_{letter}.weight", layer.name), factor);
            }
            let everywhere = layers.iter().all(|other| other.leaf() != layer.leaf() || other.rank() > 0);
            targets.insert(if everywhere && !is_wrapped { layer.leaf() } else { &layer.name });
        }
        let alpha = adapters[0].scale * rank as f64;
        let is_whole = (alpha - alpha.round()).abs() <= 1e-12 * alpha;
        // A folder is named by its absolute path, which may hold an `@` of its own.
        let on_hub = lora
            .base
            .as_deref()
            .filter(|base| !Path::new(base).is_absolute())
            .and_then(|base| base.split_once('@'));
        let (base, revision) =
            on_hub.map_or((lora.base.as_deref(), None), |(name, revision)| (Some(name), Some(revision)));
        let config = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "revision": revision,
            "r": rank, "lora_alpha": if is_whole { json!(alpha.round() as u64) } else { json!(alpha) },
            "lora_dropout": lora.dropout, "target_modules": targets, "fan_in_fan_out": family.tensors.storage == Storage::Conv1d,
            "bias": "none", "inference_mode": true,
        });

        files::write_new_folder(folder, ADAPTER_CONFIG, |draft| {
            write_safetensors(draft.join(ADAPTER_WEIGHTS), &weights)?;
            // Tuning may have given the model a template, or a token to stop at.
            text.write(draft)?;
            files::write_json(&draft.join(ADAPTER_CONFIG), &config)
        })?;

        let mut notes = Vec::new();
        let base_config = base.map(|base| Path::new(base).join(CONFIG)).filter(|config| config.exists());
        let is_file = base.is_some_and(|base| is_gguf(Path::new(base)));
        if origin.is_none() || is_file || base_config.is_some_and(|config| !is_config(&config)) {
            notes.push(
                "the base model is not in transformers' format; give PEFT what `mila export --format hf` makes of it".into(),
            );
        }
        let parameters = self.model.named_parameters(Depth::All);
        if parameters.iter().any(|(_, parameter)| parameter.code_layout().is_some()) {
            notes.push("the adapters were trained over quantized weights, so over the floats their logits differ a little".into());
        }
        let source = self.text.companion_json(SOURCE_CONFIG)?;
        let stated = ["dtype", "torch_dtype"].into_iter().find_map(|key| source[key].as_str());
        if let Some(stated) = stated.filter(|&stated| stated != "bfloat16")
            && parameters
                .iter()
                .any(|(_, parameter)| parameter.formats().weight_storage == Some(DType::BF16.into()))
        {
            notes.push(format!("the adapters were trained over bf16 weights, so over the base model's {stated} their logits differ a little"));
        }
        Ok(Exported::of(family, &weights, notes))
    }
}
