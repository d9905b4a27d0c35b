//! The checks of everything built in. Those of single layers come from the table in `layers/mod.rs`, and from the
//! catalogue's samples.

use anyhow::{Context, Result};
use mila_core::{DType, Device, Random, Tensor};
use serde_json::{Value, json};

use super::branches::Branches;
use super::models::{Through, check_model, check_outputs};
use super::subjects::{check_layer, check_loss};
use super::{Check, Input, catalogue_samples};
use crate::layers::built_in_types;
use crate::layers::table::Takes;
use crate::{
    Block, BlockConfig, Component, CrossEntropyLoss, Layer, LayerConfig, LoraConfig, Model, ModelConfig,
    Module, ModuleExt, MseLoss, Site, json,
};

/// The sizes of the model that the layers are checked in. They are unequal, so that a mix-up shows.
const SITE: Site = Site { width: 10, vocab: 11, context: 9, bias: None, init: None, output_init: None };

/// One config of a built-in layer, with an input that suits it.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The layer's type, and what sets this config apart, as in `linear (no bias)`.
    pub name: String,
    /// The layer's JSON, with its `"type"`. Sizes that it leaves out are the site's.
    pub config: Value,
    /// The width, vocabulary and context that the layer inherits.
    pub site: Site,
    /// Values of `[batch, sequence, width]`, or token ids of `[batch, sequence]`.
    pub input: Input,
}

impl Sample {
    /// The layer, with unbound parameters.
    pub fn declare(&self, device: &Device) -> Result<Box<dyn Layer>> {
        json::parse::<LayerConfig>(&self.config)?.declare(&self.site, device)
    }
}

fn sample_input(takes: Takes) -> Input {
    match takes {
        Takes::Values => Input::from([3, 7, SITE.width]),
        Takes::Ids => Input::Ids([3, 7].into(), SITE.vocab),
    }
}

/// The sample configs of the built-in layer types. Every type has at least one.
pub fn built_in_samples() -> Vec<Sample> {
    let mut samples = Vec::new();
    for row in built_in_types() {
        for (detail, config) in row.samples {
            samples.push(Sample {
                name: title(row.kind, detail),
                config,
                site: SITE,
                input: sample_input(row.takes),
            });
        }
    }
    samples
}

/// Layer configs, each with the targets of its LoRA adapters.
const ADAPTED: &[(&str, &[&str])] = &[
    (r#"{"type": "linear", "outputs": 7}"#, &["*"]),
    (r#"{"type": "attention", "heads": 6, "kv_heads": 2, "head_size": 3}"#, &["qkv", "k_proj"]),
    (r#"{"type": "mlp", "hidden": 11, "gated": true}"#, &["up_proj"]),
    (r#"{"type": "mlp", "hidden": 11}"#, &["down_proj"]),
];

const BLOCKS: &[(&str, &str)] = &[
    ("", r#"{"attention": {"heads": 2}, "mlp": {"hidden": 7}}"#),
    (
        "one branch, dropout, scale",
        r#"{"attention": null, "mlp": {"hidden": 7}, "dropout": 0.2, "residual_scale": 0.4}"#,
    ),
];

/// The cap is low enough to bend the logits.
const CAPPED: &str = r#"{"layers": 1, "head": {"scale": 1.3, "soft_cap": 0.8}}"#;

const MODELS: &[(&str, &str)] = &[
    ("gpt2", r#"{"block": {"mlp": {"activation": "gelu_tanh"}}}"#),
    (
        "llama",
        r#"{"bias": false, "embedding": "embedding", "head": {"tied": false}, "block": {"norm": "rms_norm",
            "attention": {"kv_heads": 2, "rope": true}, "mlp": {"gated": true}}}"#,
    ),
    ("soft cap", CAPPED),
    (
        "lpe, rms_norm, moe in every second layer, dropout, scales",
        r#"{"dropout": 0.2, "embedding_scale": 1.7, "head": {"scale": 0.6},
            "block": {"norm": "rms_norm", "attention": {"window": 3, "qk_norm": true}, "residual_scale": 0.8},
            "overrides": [{"layers": {"every": 2}, "mlp": {"type": "moe", "balance_loss": 0.5, "z_loss": 0.1}}]}"#,
    ),
    (
        "lora on every linear layer, dropout, soft cap",
        r#"{"head": {"soft_cap": 0.8}, "lora": {"alpha": 5, "dropout": 0.2}, "block": {"mlp": {"gated": true}},
            "overrides": [{"layers": {"every": 2}, "mlp": {"type": "moe", "shared_hidden": 3}}]}"#,
    ),
];

fn title(kind: &str, detail: &str) -> String {
    if detail.is_empty() { kind.into() } else { format!("{kind} ({detail})") }
}

/// Checks every built-in component, and whole models of each style.
pub fn suite(device: &Device) -> Result<Vec<Check>> {
    let ids = sample_input(Takes::Ids);
    let values = sample_input(Takes::Values);
    let mut checks = Vec::new();
    for sample in built_in_samples() {
        checks.push(check_layer(&sample.name, &mut *sample.declare(device)?, sample.input, device)?);
    }
    for sample in catalogue_samples()? {
        checks.push(sample.check(device).with_context(|| format!("in {}", sample.name))?);
    }
    for (config, targets) in ADAPTED {
        let mut layer = serde_json::from_str::<LayerConfig>(config)?.declare(&SITE, device)?;
        layer.add_adapters(&LoraConfig::new(3).with_targets(targets))?;
        let name = format!("lora ({} of {})", targets.join(", "), layer.kind());
        checks.push(check_layer(&name, &mut *layer, values, device)?);
    }
    let mut branches = Branches::new(SITE.width, device)?;
    checks.push(check_layer(branches.kind(), &mut branches, values, device)?);
    let wanted = Tensor::from_fn([3, 7, 5], DType::F64, device, |i| Random::new(6).normal(i as u64))?;
    checks.push(check_loss(&mut MseLoss::new(device), [3, 7, 5].into(), wanted)?);
    // The classes start at -1, which is not scored.
    let classes = Tensor::from_fn([3, 7], DType::I32, device, |i| (i % 6) as f64 - 1.0)?;
    checks.push(check_loss(&mut CrossEntropyLoss::new(device), [3, 7, 5].into(), classes)?);
    // Long enough for several pages and spans of keys, and for blocks of queries that the window cuts off.
    let long: LayerConfig =
        json::parse(&json!({"type": "attention", "heads": 2, "kv_heads": 1, "head_size": 2, "window": 70}))?;
    let mut long = long.declare(&Site { width: 1, ..SITE }, device)?;
    checks.push(check_layer("attention (270 tokens)", &mut *long, [1, 270, 1].into(), device)?);
    for (detail, config) in BLOCKS {
        let mut block =
            Block::declare(BlockConfig { width: SITE.width, ..serde_json::from_str(config)? }, device)?;
        checks.push(check_layer(&title("block", detail), &mut block, values, device)?);
    }
    for (detail, config) in MODELS {
        let config = ModelConfig::from_json(config)?.shrunk()?;
        checks.push(check_model(&title("model", detail), config, Through::NextTokenLoss, &[], device)?);
    }
    let config = ModelConfig::default().shrunk()?;
    let name = "model (attention masked at document boundaries)";
    checks.push(check_model(name, config, Through::NextTokenLoss, &[2, 6, 7], device)?);
    checks.extend(check_outputs(device)?);
    for (detail, config) in [("through its logits", "{}"), ("soft cap, through its logits", CAPPED)] {
        let mut model = Model::declare(ModelConfig::from_json(config)?.shrunk()?, device)?;
        checks.push(check_layer(&title("model", detail), &mut model, ids, device)?);
    }
    Ok(checks)
}
