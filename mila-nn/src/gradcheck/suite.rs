//! The table of checks for everything built in.

use anyhow::Result;
use mila_core::{DType, Device, Random, Tensor};
use serde_json::json;

use super::branches::Branches;
use super::subjects::{check_documents, check_layer, check_loss, check_model};
use super::{Check, Input};
use crate::{
    Block, BlockConfig, Component, CrossEntropyLoss, LayerConfig, LoraConfig, Model, ModelConfig, Module,
    ModuleExt, MseLoss, Site, json,
};

/// What sets each case apart, and its config.
const LAYERS: &[(&str, &str)] = &[
    ("", r#"{"type": "lpe"}"#),
    ("", r#"{"type": "embedding"}"#),
    ("bias", r#"{"type": "linear", "outputs": 9}"#),
    ("no bias", r#"{"type": "linear", "outputs": 3, "bias": false}"#),
    ("", r#"{"type": "layer_norm"}"#),
    ("no gain or bias", r#"{"type": "layer_norm", "gain": false, "bias": false}"#),
    ("", r#"{"type": "rms_norm"}"#),
    ("no gain", r#"{"type": "rms_norm", "gain": false}"#),
    ("", r#"{"type": "dropout", "rate": 0.3}"#),
    ("gelu", r#"{"type": "activation", "function": "gelu"}"#),
    ("gelu_tanh", r#"{"type": "activation", "function": "gelu_tanh"}"#),
    ("relu", r#"{"type": "activation", "function": "relu"}"#),
    ("relu_squared", r#"{"type": "activation", "function": "relu_squared"}"#),
    ("silu", r#"{"type": "activation", "function": "silu"}"#),
    ("sigmoid", r#"{"type": "activation", "function": "sigmoid"}"#),
    ("tanh", r#"{"type": "activation", "function": "tanh"}"#),
    ("gated silu", r#"{"type": "activation", "function": "silu", "gated": true}"#),
    ("", r#"{"type": "sigmoid"}"#),
    ("", r#"{"type": "tanh"}"#),
    ("", r#"{"type": "softmax"}"#),
    ("", r#"{"type": "log_softmax"}"#),
    ("", r#"{"type": "identity"}"#),
    ("", r#"{"type": "flatten"}"#),
    ("plain", r#"{"type": "mlp", "hidden": 11}"#),
    ("gated", r#"{"type": "mlp", "hidden": 11, "gated": true, "bias": false}"#),
    ("multi-head", r#"{"type": "attention", "heads": 2}"#),
    ("grouped-query", r#"{"type": "attention", "heads": 6, "kv_heads": 2, "head_size": 3}"#),
    ("rope", r#"{"type": "attention", "heads": 3, "kv_heads": 1, "head_size": 6, "rope": true}"#),
    ("qk-norm, rope", r#"{"type": "attention", "heads": 2, "head_size": 4, "rope": true, "qk_norm": true}"#),
    ("window", r#"{"type": "attention", "heads": 2, "window": 3}"#),
    ("top 2", r#"{"type": "moe", "experts": 5, "hidden": 3, "balance_loss": 0}"#),
    (
        "balance loss, z-loss",
        r#"{"type": "moe", "experts": 5, "hidden": 3, "balance_loss": 0.7, "z_loss": 0.3}"#,
    ),
    ("top 1, plain", r#"{"type": "moe", "experts": 3, "top_k": 1, "hidden": 5, "gated": false}"#),
    (
        "shared expert",
        r#"{"type": "moe", "experts": 4, "hidden": 3, "shared_hidden": 5, "normalize": false}"#,
    ),
];

/// Layers, and where in them adapters go.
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
    let site = Site { width: 10, vocab: 11, context: 9, ..Site::default() };
    let ids = Input::Ids([3, 7].into(), site.vocab);
    let values = Input::from([3, 7, site.width]);
    let mut checks = Vec::new();
    for (detail, config) in LAYERS {
        let config: LayerConfig = serde_json::from_str(config)?;
        let input = if matches!(config.kind(), "lpe" | "embedding") { ids } else { values };
        checks.push(check_layer(
            &title(config.kind(), detail),
            &mut *config.declare(&site, device)?,
            input,
            device,
        )?);
    }
    for (config, targets) in ADAPTED {
        let mut layer = serde_json::from_str::<LayerConfig>(config)?.declare(&site, device)?;
        layer.add_adapters(&LoraConfig::new(3).with_targets(targets))?;
        let name = format!("lora ({} of {})", targets.join(", "), layer.kind());
        checks.push(check_layer(&name, &mut *layer, values, device)?);
    }
    let mut branches = Branches::new(site.width, device)?;
    checks.push(check_layer(branches.kind(), &mut branches, values, device)?);
    let wanted = Tensor::from_fn([3, 7, 5], DType::F64, device, |i| Random::new(6).normal(i as u64))?;
    checks.push(check_loss(&mut MseLoss::new(device), [3, 7, 5].into(), wanted)?);
    // From -1, which is not scored.
    let classes = Tensor::from_fn([3, 7], DType::I32, device, |i| (i % 6) as f64 - 1.0)?;
    checks.push(check_loss(&mut CrossEntropyLoss::new(device), [3, 7, 5].into(), classes)?);
    // Long enough for several pages and spans of keys, and for blocks of queries that the window cuts off.
    let long: LayerConfig =
        json::parse(&json!({"type": "attention", "heads": 2, "kv_heads": 1, "head_size": 2, "window": 70}))?;
    let mut long = long.declare(&Site { width: 1, ..site }, device)?;
    checks.push(check_layer("attention (270 tokens)", &mut *long, [1, 270, 1].into(), device)?);
    for (detail, config) in BLOCKS {
        let mut block =
            Block::declare(BlockConfig { width: site.width, ..serde_json::from_str(config)? }, device)?;
        checks.push(check_layer(&title("block", detail), &mut block, values, device)?);
    }
    for (detail, config) in MODELS {
        checks.push(check_model(&title("model", detail), ModelConfig::from_json(config)?.shrunk()?, device)?);
    }
    let config = ModelConfig::default().shrunk()?;
    checks.push(check_documents("model (attention masked at document borders)", config, &[2, 6, 7], device)?);
    for (detail, config) in [("through its logits", "{}"), ("soft cap, through its logits", CAPPED)] {
        let mut model = Model::declare(ModelConfig::from_json(config)?.shrunk()?, device)?;
        checks.push(check_layer(&title("model", detail), &mut model, ids, device)?);
    }
    Ok(checks)
}
