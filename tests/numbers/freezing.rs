//! Freezing takes away a parameter's gradient and its state, and changes nothing for the others.

use mila::nn::*;
use mila::prelude::*;
use mila::{Format, Result};
use serde_json::{Value, json};

use crate::common::*;

/// Every layer that has parameters.
fn config() -> Value {
    json!({
        "vocab": VOCAB, "context": 9, "width": 20, "layers": 3, "dropout": 0.1, "head": {"tied": false},
        "block": {"attention": {"heads": 2, "qk_norm": true}, "mlp": {"gated": true, "hidden": 13}},
        "overrides": [{"layers": [1], "mlp": {"type": "moe", "experts": 3, "hidden": 5, "shared_hidden": 3}}]
    })
}

/// One pass through the fused loss, and one through the logits.
fn learn(model: &mut Model, device: &Device) -> Result<Values> {
    let [ids, targets] = ["ids", "targets"].map(|label| random_ids(label, 3 * 7, VOCAB));
    let mut logits = model.build(Build::training([3, 9]).seed(1).poisoned())?.new_output()?;
    model.backpropagate(&[Batch::new(&ids, &targets, 7, device)?])?;
    let ids = Tensor::from_slice(&ids, [3, 7], device)?;
    model.forward(&ids, &mut logits)?;
    model.backward(&ids, &tensor(&noise("grad", 21 * VOCAB, 0.01), logits.shape(), DType::F32, device))?;
    Ok(gradients(model))
}

#[test]
fn the_rest_learns_as_before() -> Result<()> {
    let cases: [&[&str]; 9] = [
        &["embedding.wte"],
        &["embedding.wpe", "head"],
        &["embedding"],
        &["embedding", "blocks.0"],
        &["embedding", "blocks.0", "blocks.1"],
        &["embedding", "blocks"],
        &["*.bias", "*.experts.up"],
        &["*.weight", "*.experts.down"],
        &["*norm", "*.router"],
    ];
    for (patterns, cap) in cases.into_iter().zip([None, Some(2.0)].into_iter().cycle()) {
        let device = cpu();
        let mut config = config();
        config["head"]["soft_cap"] = cap.into();
        let mut expected = learn(&mut model(&config, DType::F32, &device), &device)?;
        let mut model = model(&config, DType::F32, &device);
        let all = expected.len();
        for pattern in patterns {
            model.freeze(pattern)?;
        }
        expected.retain(|(name, _)| !model.get_parameter(name).unwrap().is_frozen());
        assert!(expected.len() < all && learn(&mut model, &device)? == expected, "{patterns:?}");

        let before = model.state_dict()?;
        let mut optimizer = Optimizer::new(&OptimizerConfig::default(), &model)?;
        optimizer.step()?;
        assert_eq!(optimizer.state_dict()?.len(), 1 + 2 * expected.len());
        for (name, parameter) in model.named_parameters(Depth::All) {
            let unchanged = before.get(&name)?.to_vec::<f32>()? == parameter.to_tensor()?.to_vec::<f32>()?;
            assert_eq!([unchanged, parameter.grad().is_none()], [parameter.is_frozen(); 2], "{name}");
        }
    }
    Ok(())
}

#[test]
fn patterns_cover_modules_and_any_name_of_a_tied_weight() -> Result<()> {
    let mut model = model(&json!({"vocab": 5, "context": 4, "width": 8, "layers": 11}), DType::F32, &cpu());
    let all = model.parameter_count();
    let block = 12 * 8 * 8 + 13 * 8;
    model.build([1, 4])?;
    model.freeze("blocks.1")?;
    assert_eq!(all - model.trainable_count(), block, "not blocks.10");
    model.freeze("head")?;
    let table = model.get_parameter("embedding.wte")?;
    assert!(table.is_frozen() && table.grad().is_none());
    assert_refused(table.grad_mut(), "it is frozen");
    assert_refused(model.freeze("blocks.1.atention"), "did you mean `blocks.1.attention.");
    model.freeze("*")?;
    assert_refused(Optimizer::new(&OptimizerConfig::default(), &model), "every parameter is frozen");
    model.unfreeze("blocks.*")?;
    assert_eq!(model.trainable_count(), 11 * block);
    Ok(())
}

#[test]
fn frozen_first_blocks_save_only_their_outputs() -> Result<()> {
    let bytes = |layers: usize| -> Result<usize> {
        let config = json!({"vocab": VOCAB, "context": 64, "width": 16, "layers": layers});
        let mut model = model(&config, DType::F32, &cpu());
        model.freeze("*")?;
        model.unfreeze(&format!("blocks.{}", layers - 1))?;
        Ok(model.estimate([2, 64])?.workspace_bytes)
    };
    assert_eq!(bytes(8)? - bytes(3)?, 5 * 2 * 64 * 16 * size_of::<f32>());
    Ok(())
}

/// A module whose frozen weights are held in `format`, as in a run, and a dense copy with the same rounded values.
fn held_and_dense<M: Module>(make: impl Fn() -> M, format: Format, trained: &str) -> Result<[M; 2]> {
    let [held, dense] = [make(), make()];
    held.quantize(&QuantizationProfile::new(Formats::weights(format)))?;
    for module in [&held, &dense] {
        module.freeze("*")?;
        module.unfreeze(trained)?;
    }
    for (_, parameter) in held.named_parameters(Depth::All) {
        parameter.adopt_float_storage()?;
    }
    dense.load_state_dict(&held.stored_state_dict()?, &LoadOptions::strict())?;
    Ok([held, dense])
}

/// The CPU rounds activations to 14 bits beside integer weights.
fn formats() -> [(Format, f64); 4] {
    [("int4", 5e-3), ("int8", 5e-3), ("bf16", 2e-5), ("f16", 2e-5)]
        .map(|(name, close)| (name.parse().unwrap(), close))
}

#[test]
fn frozen_weights_stay_packed_and_pass_the_same_gradient() -> Result<()> {
    for ((isa, device), cap) in every_isa().zip([Some(2.0), None].into_iter().cycle()) {
        for (format, tolerance) in formats() {
            let mut config = config();
            // Every token meets every expert, so rounding can't change the choice.
            config["head"]["soft_cap"] = cap.into();
            config["overrides"][0]["mlp"]["top_k"] = 3.into();
            let [mut held, mut dense] =
                held_and_dense(|| model(&config, DType::F32, &device), format, "*_norm")?;
            let got = learn(&mut held, &device)?;
            let expected = learn(&mut dense, &device)?;
            // A small gradient is a difference of large terms, so each is measured against the largest of all.
            let [got, expected] =
                [got, expected].map(|all| Vec::from_iter(all.into_iter().flat_map(|own| own.1)));
            assert_close(&got, &expected, tolerance, &format!("{isa}, {format:?}"));
            for name in ["head.weight", "blocks.1.mlp.experts.up", "blocks.2.attention.qkv.weight"] {
                assert!(held.get_parameter(name)?.is_packed(), "{name}");
            }
        }
    }
    Ok(())
}

/// Each weight is over a million values, and is unpacked in two row blocks.
#[test]
fn large_frozen_weights_pass_the_same_gradient() -> Result<()> {
    let device = threads(2);
    let shape = [1, 3, 1031];
    let [input, grad] =
        ["input", "grad"].map(|label| tensor(&noise(label, 3 * 1031, 1.0), shape, DType::F32, &device));
    let original = Mlp::new(MlpConfig::new(1031, 1021), &device)?.state_dict()?;
    let make = || {
        let mlp = Mlp::declare(MlpConfig::new(1031, 1021), &device).unwrap();
        mlp.load_state_dict(&original, &LoadOptions::strict()).map(|()| mlp).unwrap()
    };
    for (format, tolerance) in [formats()[0], formats()[2]] {
        let [got, expected] = held_and_dense(make, format, "*.bias")?.map(|mut mlp| {
            let mut output = mlp.build(Build::training(shape).poisoned()).unwrap().new_output().unwrap();
            let mut input_grad = input.clone();
            mlp.forward(&input, &mut output).unwrap();
            mlp.backward(&input, &grad, Gradient::Add(&mut input_grad)).unwrap();
            input_grad.add_scaled(&input, -1.0).unwrap();
            (input_grad.to_vec::<f64>().unwrap(), mlp.resident_bytes())
        });
        assert_close(&got.0, &expected.0, tolerance, &format!("{format:?}"));
        let bits = 32.0 * got.1 as f64 / expected.1 as f64;
        let most = format.integers().map_or(17.0, |_| 5.0);
        assert!(bits < most, "{format:?} takes {bits} bits a weight");
    }
    Ok(())
}
