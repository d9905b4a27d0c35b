//! Quantized weights on a GPU.

use mila::nn::*;
use mila::prelude::*;
use mila::{Format, Integers, Result, Rounding};
use serde_json::json;

use crate::support::{
    CPU, CUDA, Place, Results, differences, disagreements, in_each_dtype, result, tolerance,
};

#[test]
#[ignore = "needs CUDA"]
fn both_devices_choose_the_same_codes() -> Result<()> {
    for (bits, cols, dtype) in [
        (4, 1100, DType::F32),
        (4, 37, DType::BF16),
        (8, 77, DType::F32),
        (8, 64, DType::F16),
        (2, 19, DType::F32),
        (6, 5, DType::F32),
    ] {
        for rounding in [Rounding::Nearest, Rounding::Stochastic(9)] {
            let integers = Integers::new(bits, rounding)?;
            let random = mila::Random::new(bits.into());
            // The first row is zeros, and the others have groups of very different sizes.
            let value = |at: usize| {
                if at < cols { 0.0 } else { random.normal(at as u64) * 0.3f64.powi((at / 24 % 5) as i32) }
            };
            let [expected, got] = [&*CPU, &*CUDA].map(|device| {
                let dense = Tensor::from_fn([7, cols], dtype, device, value).unwrap();
                let backend = device.backend();
                let rounded =
                    [Format::Integer(integers), DType::BF16.into(), DType::F16.into()].map(|format| {
                        let mut rounded = dense.clone();
                        backend
                            .round(&dense, format, &mut rounded)
                            .and_then(|()| rounded.to_vec::<f32>())
                            .unwrap()
                    });
                (backend.quantize(&dense, integers).unwrap(), rounded)
            });
            assert!(got == expected, "{integers:?} on {cols} of {dtype}");
        }
    }
    Ok(())
}

fn model(place: &Place, width: usize, storage: &str) -> Result<Model> {
    // Every token goes to every expert, so rounding can't change the choice.
    let moe = json!({"type": "moe", "experts": 3, "top_k": 3, "hidden": width + 8});
    let config = json!({"vocab": 29, "context": 100, "width": width, "layers": 2, "init": {"std": 0.15},
        "block": {"attention": {"heads": 1}}, "overrides": [{"layers": [1], "mlp": moe}],
        "quantization": {"weight_storage": storage, "bias_storage": storage}});
    Model::declare(serde_json::from_value(config)?, &place.device)
}

/// A long prompt goes through cuBLAS, and a short one through the kernel for few rows.
fn decode(place: &Place, width: usize, storage: &str) -> Result<Results> {
    let mut model = model(place, width, storage)?;
    if place.device.backend().is_host() {
        // The reference keeps 14 bits of each activation, where 4-bit weights would take 8.
        let profile = json!({"weight_storage": storage, "bias_storage": storage, "forward_math": "int14"});
        model.quantize(&serde_json::from_value(profile)?)?;
    }
    model.to(place.dtype)?;
    model.init_weights(&InitSpec::new(1))?;
    let plan = model.build(place.build(Build::evaluation([1, 90])))?;
    let mut cache = plan.new_cache()?;
    let mut logits = plan.new_output()?;
    let mut feed = |tokens| -> Result<_> {
        model.decode(&place.ids([1, tokens], "ids", 29)?, &mut logits, cache.advance(&[(0, tokens)])?)?;
        Ok(result(format!("{tokens} tokens of {storage} at width {width}"), &logits))
    };
    [90, 5, 1].into_iter().map(&mut feed).collect()
}

// The CPU rounds activations to 14 bits beside quantized weights, and a GPU does not.
in_each_dtype!(decoding, |dtype| {
    let compare = |(width, storage)| {
        let [expected, got] = [(&*CPU, DType::F32), (&*CUDA, dtype)].map(|(device, arithmetic)| {
            decode(&Place { device: device.clone(), arithmetic, dtype }, width, storage).unwrap()
        });
        differences(&got, &expected, tolerance(dtype) + 1e-3)
    };
    [(13, "int4"), (40, "int4"), (13, "int8"), (40, "int8")].into_iter().flat_map(compare).collect()
});

#[test]
#[ignore = "needs CUDA"]
fn qat_follows_the_cpu_and_its_codes_move_back() {
    let train = |place: &Place| -> Result<Results> {
        let mut model = model(place, 24, "int4")?;
        let ids = [3, 1, 4, 1, 5, 9, 2, 6];
        model.init_weights(&InitSpec::new(1))?;
        model.build([1, 7])?;
        model.backpropagate(&[Batch::new(&ids[..7], &ids[1..], 7, &place.device)?])?;
        let matrices = model
            .named_parameters(Depth::All)
            .into_iter()
            .filter(|(_, parameter)| parameter.spec().shape.len() > 1);
        let mut results: Results =
            matrices.map(|(name, parameter)| result(name, &parameter.grad().unwrap())).collect();

        let served = Model::declare(model.config().clone(), &place.device)?;
        served.load_state_dict(&model.stored_state_dict()?, &LoadOptions::strict())?;
        served.to(&*CPU)?;
        let parameter = served.get_parameter("blocks.0.mlp.up.weight")?;
        assert!(parameter.is_packed());
        results.push(result("moved", &parameter.to_tensor()?));
        Ok(results)
    };
    assert_eq!(disagreements(DType::F32, train), [""; 0]);
}

#[test]
#[ignore = "needs CUDA"]
fn integer_math_is_refused_by_layer_and_profile_field() -> Result<()> {
    let config = r#"{"vocab": 5, "context": 4, "width": 8, "quantization": {"backward_math": "int12"}}"#;
    let error =
        format!("{:#}", Model::new(ModelConfig::from_json(config)?, &CUDA)?.build([1, 4]).unwrap_err());
    assert!(
        error.contains("`blocks.0.attention.qkv`: `backward_math` is int12, and only the CPU has"),
        "{error}"
    );
    Ok(())
}
