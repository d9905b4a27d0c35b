//! Low-rank adapters, against their definition and against the merged weights.

use mila::Result;
use mila::nn::*;
use mila::prelude::*;
use ndarray::{Array2, Ix2, s};
use serde_json::{Value, json};

use crate::common::*;

fn matrix(module: &dyn Module, name: &str) -> Array2<f64> {
    let values = module.get_parameter(name).unwrap().to_tensor().unwrap().to_array().unwrap();
    values.into_dimensionality::<Ix2>().unwrap()
}

fn config(lora: Value) -> Value {
    json!({
        "vocab": VOCAB, "context": 9, "width": 12, "layers": 2, "lora": lora,
        "block": {"attention": {"heads": 6, "kv_heads": 2, "head_size": 3}, "mlp": {"gated": true, "hidden": 7}},
        "overrides": [{"layers": [1], "mlp": {"type": "moe", "experts": 3, "hidden": 5, "shared_hidden": 3}}]
    })
}

fn declare(config: &Value, device: &Device) -> Result<Model> {
    Model::declare(ModelConfig::from_json(&config.to_string())?, device)
}

/// The logits of whole sequences, those of decoding, and the fused loss.
fn outputs(model: &mut Model, device: &Device) -> Result<Values> {
    let ids = random_ids("ids", 8, VOCAB);
    let plan = model.build(Build::evaluation([1, 9]).poisoned())?;
    let mut logits = plan.new_output()?;
    let mut cache = plan.new_cache()?;
    let mut decoded = Vec::new();
    for chunk in [&ids[..4], &ids[4..5]] {
        let step = Tensor::from_slice(chunk, [1, chunk.len()], device)?;
        model.decode(&step, &mut logits, cache.advance(&[(0, chunk.len())])?)?;
        decoded.extend(logits.to_vec::<f64>()?);
    }
    model.forward(&Tensor::from_slice(&ids, [1, 8], device)?, &mut logits)?;
    model.evaluate(&Batch::new(&ids[..7], &ids[1..], 7, device)?)?;
    let loss = vec![model.take_metrics()?.loss];
    Ok(vec![("logits".into(), logits.to_vec()?), ("decoded".into(), decoded), ("loss".into(), loss)])
}

#[test]
fn merging_adds_the_scaled_low_rank_update_to_the_named_rows() -> Result<()> {
    let lora = json!({"rank": 2, "alpha": 5, "targets": ["0.attention.qkv", "0.*.k_proj", "0.*.up_proj"]});
    let model = model(&config(lora), DType::F64, &cpu());
    let merged = model.merged_state_dict()?;
    let cases = [
        ("blocks.0.attention.qkv", &[("whole", 0..30), ("k_proj", 18..24)][..]),
        ("blocks.0.mlp.up", &[("up_proj", 7..14)]),
        ("blocks.1.attention.qkv", &[]),
    ];
    for (layer, adapters) in cases {
        let mut expected = matrix(&model, &format!("{layer}.weight"));
        for (slice, rows) in adapters {
            let [a, b] = ["a", "b"].map(|factor| matrix(&model, &format!("{layer}.{slice}.lora_{factor}")));
            expected.slice_mut(s![rows.clone(), ..]).scaled_add(2.5, &b.dot(&a));
        }
        let got = merged.get(&format!("{layer}.weight"))?.to_vec::<f64>()?;
        assert_close(&got, expected.as_slice().unwrap(), 1e-14, layer);
    }
    assert_eq!(model.trainable_count(), 2 * (12 + 30) + 2 * (12 + 6) + 2 * (12 + 7));
    Ok(())
}

#[test]
fn adapters_compute_what_the_merged_weights_do() -> Result<()> {
    let cases: [&[&str]; 5] =
        [&["*"], &["q_proj"], &["qkv", "v_proj", "gate_proj"], &["down_proj"], &["head"]];
    for (isa, device) in every_isa() {
        for targets in cases {
            let mut adapted = model(
                &config(json!({"rank": 3, "alpha": 2, "dropout": 0.5, "targets": targets})),
                DType::F32,
                &device,
            );
            let dict = adapted.merged_state_dict()?;
            let mut plain = config(Value::Null);
            plain["head"]["tied"] = dict.source("head.weight").is_none().into();
            let mut merged = declare(&plain, &device)?;
            merged.load_state_dict(&dict, &LoadOptions::strict())?;
            let got = outputs(&mut adapted, &device)?;
            let expected = outputs(&mut merged, &device)?;
            assert_all_close(&got, &expected, 2e-5, &format!("{isa}, {targets:?}"));
        }
    }
    Ok(())
}

#[test]
fn new_adapters_change_nothing_and_then_all_learn() -> Result<()> {
    let device = cpu();
    let mut model = model(&config(Value::Null), DType::F32, &device);
    let before = outputs(&mut model, &device)?;
    model.add_adapters(&LoraConfig::new(2).with_targets(&["*"]))?;
    model.init_weights(&InitSpec::new(1))?;
    assert_all_close(&outputs(&mut model, &device)?, &before, 1e-6, "new adapters");

    let ids = random_ids("ids", 8, VOCAB);
    let batch = [Batch::new(&ids[..7], &ids[1..], 7, &device)?];
    model.build(Build::training([1, 7]).poisoned())?;
    model.backpropagate(&batch)?;
    Optimizer::new(&OptimizerConfig::default(), &model)?.step()?;
    model.backpropagate(&batch)?;
    let all = gradients(&model);
    assert_eq!(all.len(), 2 * (7 + 8 + 1));
    for (name, values) in all {
        assert!(name.contains(".lora_") && values.iter().any(|value| value.abs() > 0.0), "{name}");
    }
    Ok(())
}

#[test]
fn adapters_keep_their_precision() -> Result<()> {
    let mut config = config(json!(true));
    config["quantization"] = json!({"weight_storage": "int4"});
    let model = declare(&config, &cpu())?;
    model.to(DType::BF16)?;
    let parameter = model.get_parameter("blocks.0.attention.out.o_proj.lora_b")?;
    assert_eq!((parameter.spec().dtype, parameter.storage()), (DType::F32, None));
    Ok(())
}

#[test]
fn a_layer_that_is_used_twice_has_one_adapter() -> Result<()> {
    let layer = Linear::new(LinearConfig::new(5, 5), &cpu())?;
    let twice = Sequential::new().then(layer.clone()).then(layer);
    twice.add_adapters(&LoraConfig::new(2).with_targets(&["*"]))?;
    assert_eq!(twice.trainable_count(), 2 * 5 * 2);
    Ok(())
}

#[test]
fn bad_settings_are_refused_and_change_nothing() -> Result<()> {
    let cases = [
        (json!({"rank": 0}), "`model.lora`: `rank` must be from 1"),
        (json!({"alpha": 0}), "`alpha` must be above 0"),
        (json!({"dropout": 1}), "`dropout` must be at least 0 and below 1"),
        (json!({"targets": []}), "`targets` is empty"),
        (
            json!({"targets": ["c_attn"]}),
            "target `c_attn`; their names end in qkv, q_proj, k_proj, v_proj, out,",
        ),
        (json!({"targets": ["proj"]}), "no linear layer matches the target `proj`"),
    ];
    for (lora, cause) in cases {
        assert_refused(declare(&config(lora), &cpu()), cause);
    }
    let model = declare(&config(Value::Null), &cpu())?;
    let all = model.parameter_count();
    assert_refused(model.add_adapters(&LoraConfig::new(2).with_targets(&["q_proj", "none"])), "`none`");
    assert_eq!([model.parameter_count(), model.trainable_count()], [all; 2]);
    model.add_adapters(&LoraConfig::default())?;
    assert_refused(model.add_adapters(&LoraConfig::default()), "has adapters already");
    Ok(())
}
