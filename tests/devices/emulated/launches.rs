//! Which kernels a step launches, and how many.

use std::ffi::CStr;

use mila::nn::*;
use mila::prelude::*;
use mila::{Config, Engine, EngineOptions, LanguageModel, Result, Sampling};
use serde_json::{Value, json};

use super::count;
use crate::support::open_gpu;

/// How much `work` adds to each counter. A pass counts only the first two times: after that it is a graph.
fn added<const N: usize>(names: [&CStr; N], work: impl FnOnce() -> Result<()>) -> Result<[u64; N]> {
    let before = names.map(count);
    work()?;
    Ok(std::array::from_fn(|i| count(names[i]) - before[i]))
}

/// All that `work` puts on the stream, but for copies to and from the host.
fn launches(work: impl FnOnce() -> Result<()>) -> Result<u64> {
    Ok(added([c"launches", c"matmuls", c"copies", c"fills"], work)?.iter().sum())
}

fn model(mut config: Value, device: &Device) -> Result<Model> {
    config["vocab"] = 64.into();
    config["context"] = 64.into();
    Model::new(serde_json::from_value(config)?, device)
}

/// The model of a recipe, with one block: the first that has attention.
fn recipe(name: &str) -> Result<Value> {
    let mut model = Config::load(name, &[] as &[&str])?.model;
    let attends = |block: &BlockConfig| block.attention.iter().any(|mixer| mixer.kind() == "attention");
    model.block = model.blocks()?.into_iter().find(attends).expect(name);
    model.overrides.clear();
    let mut config = serde_json::to_value(model)?;
    config["layers"] = 1.into();
    Ok(config)
}

fn batch(tokens: usize, device: &Device) -> Result<Batch> {
    let ids = Vec::from_iter((0..tokens as i32).map(|at| at % 7));
    Batch::new(&ids, &ids, tokens, device)
}

/// Training in bf16, and then evaluating and reading a prompt in each 16-bit type.
fn assert_takes_flash_attention(config: Value, what: &str, types: &[DType], device: &Device) -> Result<()> {
    const PLAIN: [&CStr; 4] = [
        c"attention_forward",
        c"attention_queries_backward",
        c"attention_keys_backward",
        c"attention_decode",
    ];
    const FLASH: [&CStr; 4] =
        [c"flash_forward", c"flash_queries_backward", c"flash_keys_backward", c"flash_prefill"];
    let names: [&CStr; 8] = [PLAIN, FLASH].concat().try_into().unwrap();
    let mut model = model(config, device)?;
    let batch = batch(16, device)?;
    model.build(Build::training([1, 16]).dtype(DType::BF16))?;
    let launched = added(names, || model.backpropagate(&[batch]).map(drop))?;
    assert_eq!(launched, [0, 0, 0, 0, 1, 1, 1, 0], "training {what}");
    for &dtype in types {
        model.to(dtype)?;
        let plan = model.build(Build::evaluation([1, 16]))?;
        let ids = Tensor::from_slice(&[3; 16], [1, 16], device)?;
        let mut logits = plan.new_output()?;
        let mut cache = plan.new_cache()?;
        let launched = added(names, || {
            model.forward(&ids, &mut logits)?;
            model.decode(&ids, &mut logits, cache.advance(&[(0, 16)])?)
        })?;
        assert_eq!(launched, [0, 0, 0, 0, 1, 0, 0, 1], "{what} in {dtype}");
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn large_table_of_recipes_takes_no_plain_attention() -> Result<()> {
    let device = open_gpu();
    let mut checked = 0;
    for folder in ["", "bench/"] {
        for entry in std::fs::read_dir(format!("{}/configs/{folder}", env!("CARGO_MANIFEST_DIR")))? {
            let path = entry?.path();
            let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".json")) else {
                continue;
            };
            // A recipe that fine-tunes has no model of its own.
            if serde_json::from_slice::<Value>(&std::fs::read(&path)?)?["model"]["width"].is_null() {
                continue;
            }
            let mut config = recipe(&format!("{folder}{name}"))?;
            // Integer math is the CPU's, and the MLP has no bearing on attention.
            config["quantization"] = json!({});
            config["block"]["mlp"] = Value::Null;
            assert_takes_flash_attention(config, name, &[DType::BF16, DType::F16], &device)?;
            checked += 1;
        }
    }
    assert!(checked >= 12, "only {checked} recipes were found");
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn large_table_of_head_sizes_takes_no_plain_attention() -> Result<()> {
    let device = open_gpu();
    for size in (8..=256).step_by(8) {
        let attention = json!({"heads": 2, "kv_heads": 1, "head_size": size, "window": 9});
        let config = json!({"width": 8, "layers": 1, "block": {"attention": attention, "mlp": null}});
        assert_takes_flash_attention(
            config,
            &format!("heads of {size}"),
            &[DType::BF16, DType::F16],
            &device,
        )?;
    }
    Ok(())
}

fn gpt2(layers: usize) -> Value {
    json!({"width": 64, "layers": layers, "block": {"attention": {"heads": 1}}})
}

fn llama(layers: usize) -> Value {
    let block = json!({"norm": "rms_norm", "attention": {"heads": 2, "kv_heads": 1, "rope": true}, "mlp": {"gated": true}});
    json!({"width": 64, "layers": layers, "bias": false, "embedding": "embedding", "block": block})
}

#[test]
#[ignore = "needs the emulator"]
fn a_decoded_token_is_five_kernels_a_layer() -> Result<()> {
    let device = open_gpu();
    for architecture in [gpt2, llama] {
        for (dtype, storage) in [(DType::F32, None), (DType::BF16, None), (DType::BF16, Some("int4"))] {
            let mut model = model(architecture(3), &device)?;
            model.to(dtype)?;
            model.quantize(&serde_json::from_value(json!({"weight_storage": storage}))?)?;
            let plan = model.build(Build::evaluation([1, 1]))?;
            model.pack_weights()?;
            let id = Tensor::from_slice(&[3], [1, 1], &device)?;
            let mut logits = plan.new_output()?;
            let mut cache = plan.new_cache()?;
            let position = cache.advance(&[(0, 1)])?;
            // The embedding comes first, and the head with its norm last.
            assert_eq!(
                launches(|| model.decode(&id, &mut logits, position))?,
                1 + 3 * 5 + 1,
                "{dtype} {storage:?}"
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn a_gpt2_step_casts_weights_once_and_makes_no_pass_for_a_bias() -> Result<()> {
    let device = open_gpu();
    let mut model = model(gpt2(3), &device)?;
    model.build(Build::training([1, 16]).dtype(DType::BF16))?;
    let micro_batches = [batch(16, &device)?, batch(16, &device)?];
    let names = [c"convert_weights", c"sum_columns", c"copies"];
    assert_eq!(added(names, || model.backpropagate(&micro_batches).map(drop))?, [3 * 4 + 1, 0, 0]);
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn muon_takes_the_same_launches_for_any_number_of_layers() -> Result<()> {
    let device = open_gpu();
    let step = |layers| {
        let mut model = model(gpt2(layers), &device)?;
        model.build(Build::training([1, 16]).dtype(DType::BF16))?;
        let mut optimizer = Optimizer::new(&OptimizerConfig::muon(0.01), &model)?;
        launches(|| optimizer.step())
    };
    // For each of four shapes, three kernels, and five iterations of three GEMMs and a kernel. AdamW has three.
    assert_eq!([step(1)?, step(4)?], [4 * (3 + 5 * 4) + 3; 2]);
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn quantized_weights_from_f32_decode_on_tensor_cores() -> Result<()> {
    for (profile, expected) in [
        (json!({"weight_storage": "int8"}), [true, true, false]),
        (json!({"weight_storage": "int8", "forward_math": "f32"}), [false, false, true]),
        (json!({}), [false, false, true]),
    ] {
        let mut config = llama(1);
        config["quantization"] = profile.clone();
        let model = LanguageModel::new(model(config, &open_gpu())?, None);
        let mut engine = Engine::new(model, &EngineOptions::default())?;
        engine.add(&[1; 50], &Sampling::greedy(2))?;
        let launched = added([c"flash_prefill", c"few_rows_int8", c"few_rows"], || {
            while !engine.is_idle() {
                engine.step()?.for_each(drop);
            }
            Ok(())
        })?;
        assert_eq!(launched.map(|count| count > 0), expected, "{profile}");
    }
    Ok(())
}
