//! LoRA adapters, and the frozen weights beneath them, on a GPU.

use mila::nn::*;
use mila::prelude::*;
use mila::{Format, Result};
use serde_json::json;

use crate::support::{CPU, CUDA, Place, Results, differences, in_each_dtype, result, tolerance};

/// Adapters on slices, on whole layers, on a router and on the head, over weights that are held as `storage`.
fn model(place: &Place, width: usize, storage: Format) -> Result<Model> {
    // Every token goes to every expert, so rounding can't change the choice.
    let moe = json!({"type": "moe", "experts": 3, "top_k": 3, "hidden": 8, "balance_loss": 0});
    // The reference keeps 14 bits of each activation, where 4-bit weights would take 8 in decoding.
    let math = (place.device.backend().is_host() && storage.integers().is_some()).then_some("int14");
    let config = json!({"vocab": 71, "context": 40, "width": width, "layers": 2, "init": {"std": 0.1},
        "block": {"attention": {"heads": 2, "kv_heads": 1, "head_size": width}, "mlp": {"gated": true, "hidden": width + 8}},
        "overrides": [{"layers": [1], "mlp": moe}], "quantization": {"weight_storage": storage, "forward_math": math},
        "lora": {"rank": 3, "alpha": 2, "dropout": 0.25, "targets": ["*", "1.attention.qkv"]}});
    let model = Model::declare(serde_json::from_value(config)?, &place.device)?;
    model.init_weights(&InitSpec::new(1).with("*.lora_b", Init::Normal { std: 0.1 }))?;
    for (_, parameter) in model.named_parameters(Depth::All) {
        parameter.adopt_float_storage()?;
    }
    Ok(model)
}

/// Two passes, so that gradients must add; and then decoding, on cuBLAS and on the kernel for few rows.
fn run(place: &Place, width: usize, storage: Format) -> Result<Results> {
    let mut model = model(place, width, storage)?;
    let ids = place.ids([39], "ids", 71)?.to_vec::<i32>()?;
    model.build(place.build(Build::training([2, 19])))?;
    for _ in 0..2 {
        model.backpropagate(&[Batch::new(&ids[..38], &ids[1..], 19, &place.device)?])?;
    }
    let mut results = vec![("loss".into(), vec![model.take_metrics()?.loss as f32])];
    // One factor's gradient can be a small difference of large terms, so each is measured against all of its kind.
    for factor in ["lora_a", "lora_b"] {
        let parameters =
            model.named_parameters(Depth::All).into_iter().filter(|(name, _)| name.ends_with(factor));
        results.push((
            factor.into(),
            parameters.flat_map(|(_, parameter)| result("", &parameter.grad().unwrap()).1).collect(),
        ));
    }

    let plan = model.build(place.build(Build::evaluation([1, 30])))?;
    let mut cache = plan.new_cache()?;
    let mut logits = plan.new_output()?;
    for tokens in [30, 3, 1] {
        model.decode(&place.ids([1, tokens], "ids", 71)?, &mut logits, cache.advance(&[(0, tokens)])?)?;
        results.push(result(format!("{tokens} tokens"), &logits));
    }
    Ok(results)
}

in_each_dtype!(training_and_decoding, |dtype| {
    let compare = |(width, storage): (usize, &str)| {
        let format: Format = storage.parse().unwrap();
        let [expected, got] = [(&*CPU, DType::F32), (&*CUDA, dtype)].map(|(device, arithmetic)| {
            run(&Place { device: device.clone(), arithmetic, dtype }, width, format).unwrap()
        });
        // The CPU rounds activations to 14 bits beside quantized weights, and a GPU does not.
        let faults = differences(&got, &expected, tolerance(dtype) + format.integers().map_or(0.0, |_| 1e-3));
        faults.into_iter().map(|fault| format!("{storage} at width {width}: {fault}")).collect::<Vec<_>>()
    };
    [(13, "f32"), (24, "f32"), (24, "bf16"), (13, "int4"), (24, "int8")]
        .into_iter()
        .flat_map(compare)
        .collect()
});
