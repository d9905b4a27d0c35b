//! The quantizer, the profile's rules, and rounded passes against references that round by hand.

use mila::nn::*;
use mila::prelude::*;
use mila::{Format, Integers, Rounding};
use ndarray::{Array2, Axis};
use serde_json::{Value, json};

use crate::common::*;

fn integers(bits: u32, rounding: Rounding) -> Format {
    Format::Integer(Integers::new(bits, rounding).unwrap())
}

/// What `format` makes of a matrix of `cols` columns.
fn stored(values: &[f64], cols: usize, format: Format, device: &Device) -> Vec<f64> {
    let rows = values.len() / cols;
    let layer = Linear::declare(LinearConfig::new(cols, rows).with_bias(false), device).unwrap();
    layer.set_weights(&[values]).unwrap();
    layer.quantize(&QuantizationProfile::new(Formats::weights(format))).unwrap();
    layer.pack_weights().unwrap();
    layer.state_dict().unwrap().get("weight").unwrap().to_vec().unwrap()
}

fn squared_error(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum()
}

#[test]
fn searched_scales_beat_plain_ones_at_any_width_and_on_every_instruction_set() {
    for (bits, cols) in [(2, 96), (3, 50), (4, 17), (4, 331), (6, 64), (8, 33), (8, 320)] {
        let values = noise("weights", 40 * cols, 0.1);
        let format = integers(bits, Rounding::Nearest);
        // The textbook way: each group's largest magnitude becomes the largest code.
        let plain = |group: &[f64]| {
            let step =
                group.iter().fold(0.0, |peak: f64, x| peak.max(x.abs())) / f64::from((1 << (bits - 1)) - 1);
            group.iter().map(|x| (x / step).round() * step).collect::<Vec<_>>()
        };
        let plain: Vec<f64> = values
            .chunks(cols)
            .flat_map(|row| row.chunks(if bits <= 4 { 16 } else { 32 }).flat_map(plain))
            .collect();
        let ours = stored(&values, cols, format, &cpu());
        // Eight bits leave a multiplier only eight values, which costs a little.
        let ratio = squared_error(&ours, &values) / squared_error(&plain, &values);
        let most = if bits == 8 { 1.2 } else { 0.9 };
        assert!(ratio < most && ratio > 0.1, "{bits} bits at width {cols}: {ratio}");
        for (isa, device) in every_isa() {
            assert!(stored(&values, cols, format, &device) == ours, "{isa}");
        }
    }
}

#[test]
fn rows_of_zeros_stay_zero_and_a_non_finite_one_is_not_hidden() {
    let ours = stored(&[0.0, 0.0, 1.0, f64::NAN, 1e-42, 0.0, f64::INFINITY, 1.0], 2, Format::INT4, &cpu());
    assert_eq!(
        format!("{:?}", ours.iter().map(|x| x.abs()).collect::<Vec<_>>()),
        "[0.0, 0.0, NaN, NaN, 0.0, 0.0, NaN, NaN]"
    );
}

#[test]
fn stochastic_storage_is_right_on_average() {
    // One large weight fixes the step, so that the small ones are zero to the nearest.
    let values: Vec<f64> = (0..16 * 4000).map(|at| if at % 16 == 0 { 1.0 } else { 0.03 }).collect();
    let mean = |rounding| {
        let all = stored(&values, 16, integers(4, rounding), &cpu());
        all.chunks(16).flat_map(|group| &group[1..]).sum::<f64>() / 60_000.0
    };
    let by_seed = [1, 2].map(|seed| mean(Rounding::Stochastic(seed)));
    assert!(mean(Rounding::Nearest) == 0.0 && by_seed[0] != by_seed[1]);
    assert!(by_seed.iter().all(|mean| (mean - 0.03).abs() < 1e-3), "{by_seed:?}");
}

/// `a * b^T`, with each row of both rounded to `bits`.
fn rounded_matmul(a: &Array2<f64>, b: &Array2<f64>, bits: Option<u32>) -> Array2<f64> {
    let round = |matrix: &Array2<f64>| {
        let mut matrix = matrix.clone();
        for (mut row, bits) in matrix.axis_iter_mut(Axis(0)).zip(bits.into_iter().cycle()) {
            let step = row.fold(0.0, |peak: f64, x| peak.max(x.abs())) / f64::from((1 << (bits - 1)) - 1);
            row.mapv_inplace(|x| (x / step).round() * step);
        }
        matrix
    };
    round(a).dot(&round(b).t())
}

#[test]
fn linear_rounds_each_matmul_as_its_profile_says_and_passes_gradients_straight_through() {
    let [rows, inputs, outputs] = [23, 37, 19];
    let flat = |matrix: Array2<f64>| matrix.iter().copied().collect::<Vec<_>>();
    let matrix = |values: &[f64], rows, cols| Array2::from_shape_vec((rows, cols), values.to_vec()).unwrap();
    let x = noise("x", rows * inputs, 1.0);
    let w = noise("w", outputs * inputs, 0.2);
    let b = noise("b", outputs, 1.0);
    let dy = noise("dy", rows * outputs, 1.0);
    let table = [
        (Some(5), None, None),
        (None, Some(4), None),
        (Some(3), Some(6), None),
        (None, None, Some(Format::INT4)),
        (None, None, Some(DType::BF16.into())),
    ];
    for ((forward, backward, storage), (isa, device)) in
        table.into_iter().flat_map(|row| every_isa().map(move |isa| (row, isa)))
    {
        let mut formats = Formats::default();
        let label = format!("{forward:?} {backward:?} {storage:?} on {isa}");
        formats.forward_math = forward.map(|bits| integers(bits, Rounding::Nearest));
        formats.backward_math = backward.map(|bits| integers(bits, Rounding::Nearest));
        formats.weight_storage = storage;
        formats.bias_storage = storage;
        let mut layer = Linear::declare(LinearConfig::new(inputs, outputs), &device).unwrap();
        layer.set_weights(&[&w, &b]).unwrap();
        layer.quantize(&QuantizationProfile::new(formats)).unwrap();
        let mut output = layer.build([rows, inputs]).unwrap().new_output().unwrap();
        let input = tensor(&x, [rows, inputs], DType::F32, &device);
        let mut input_grad = tensor(&x, [rows, inputs], DType::F32, &device);
        layer.forward(&input, &mut output).unwrap();
        layer
            .backward(
                &input,
                &tensor(&dy, [rows, outputs], DType::F32, &device),
                Gradient::Overwrite(&mut input_grad),
            )
            .unwrap();

        let held = |values: &[f64], cols| match storage {
            Some(Format::Float(_)) => values.iter().map(|&x| mila::bf16::from_f64(x).into()).collect(),
            Some(format) => stored(values, cols, format, &device),
            None => values.to_vec(),
        };
        let x = matrix(&x, rows, inputs);
        let seen = matrix(&held(&w, inputs), outputs, inputs);
        let dy = matrix(&dy, rows, outputs);
        let expected = rounded_matmul(&x, &seen, forward) + matrix(&held(&b, outputs), 1, outputs);
        assert_close(&output.to_vec().unwrap(), &flat(expected), 1e-5, &label);
        assert_close(
            &input_grad.to_vec().unwrap(),
            &flat(rounded_matmul(&dy, &seen.t().to_owned(), backward)),
            1e-5,
            &label,
        );
        assert_close(
            &gradients(&layer)[0].1,
            &flat(rounded_matmul(&dy.t().to_owned(), &x.t().to_owned(), backward)),
            1e-5,
            &label,
        );
        assert!(
            layer.state_dict().unwrap().get("weight").unwrap().to_vec::<f64>().unwrap() == w,
            "{label}: the master changed"
        );
    }
}

fn mixed(profile: Value) -> Value {
    json!({"vocab": VOCAB, "context": 20, "width": 22, "layers": 2, "head": {"tied": false}, "quantization": profile,
        "block": {"attention": {"heads": 2}, "mlp": {"hidden": 35}},
        "overrides": [{"layers": [1], "mlp": {"type": "moe", "experts": 3, "top_k": 3, "hidden": 19}}]})
}

fn step(model: &mut Model, device: &Device) -> Values {
    let ids = random_ids("ids", 41, VOCAB);
    model.build([2, 20]).unwrap();
    model.backpropagate(&[Batch::new(&ids[..40], &ids[1..], 20, device).unwrap()]).unwrap();
    [vec![("loss".into(), vec![model.take_metrics().unwrap().loss])], gradients(model)].concat()
}

#[test]
fn a_model_in_integer_math_nears_f32_as_the_bits_grow() {
    for (isa, device) in every_isa() {
        let exact = step(&mut model(&mixed(Value::Null), DType::F32, &device), &device);
        let rounded = |bits| {
            step(
                &mut model(&mixed(json!({"forward_math": bits, "backward_math": bits})), DType::F32, &device),
                &device,
            )
        };
        assert_all_close(&rounded("int14"), &exact, 4e-3, &isa.to_string());
        // No matmul is left in floats: with few bits, every matrix's gradient is visibly off.
        let coarse = step(&mut model(&mixed(json!({"backward_math": "int5"})), DType::F32, &device), &device);
        assert_eq!(coarse[0], exact[0]);
        for ((name, got), (_, expected)) in
            coarse.iter().zip(&exact).filter(|((_, values), _)| values.len() > 100)
        {
            assert!(
                squared_error(got, expected) > 1e-4 * squared_error(expected, &vec![0.0; got.len()]),
                "{name} on {isa}"
            );
        }
    }
}

#[test]
fn qat_is_training_on_the_rounded_weights_and_inference_agrees() {
    for (isa, device) in every_isa() {
        let mut aware =
            model(&mixed(json!({"weight_storage": "int4", "bias_storage": "int8"})), DType::F32, &device);
        let mut rounded_copy = model(&mixed(Value::Null), DType::F32, &device);
        rounded_copy.load_state_dict(&aware.stored_state_dict().unwrap(), &LoadOptions::strict()).unwrap();
        // Left to themselves, 4-bit weights take activations of 8 bits, which the GEMM's own tests cover.
        let profile = json!({"weight_storage": "int4", "bias_storage": "int8", "forward_math": "int14"});
        let mut served =
            Model::declare(ModelConfig::from_json(&mixed(profile).to_string()).unwrap(), &device).unwrap();
        served
            .load_state_dict(
                &aware.state_dict().unwrap(),
                &LoadOptions::strict().residency(Residency::Packed),
            )
            .unwrap();
        assert!(step(&mut aware, &device) == step(&mut rounded_copy, &device), "{isa}");

        let ids = Tensor::from_slice(&random_ids("ids", 20, VOCAB), [1, 20], &device).unwrap();
        let [aware, rounded_copy, served_logits] =
            [&mut aware, &mut rounded_copy, &mut served].map(|model| {
                let mut logits = model.build(Build::evaluation([1, 20])).unwrap().new_output().unwrap();
                model.forward(&ids, &mut logits).map(|()| logits.to_vec::<f64>().unwrap()).unwrap()
            });
        assert!(aware == rounded_copy && served_logits != rounded_copy);
        assert_close(&served_logits, &rounded_copy, 2e-3, &isa.to_string());
        assert!(served.get_parameter("blocks.1.mlp.experts.up").unwrap().is_packed());
    }
}

#[test]
fn overrides_and_the_spared_layers_decide_each_format() {
    let profile = json!({"all": "int4", "forward_math": "int12", "overrides": [
        {"match": "blocks.0", "weight_storage": "f16"}, {"match": "*.out", "all": "int6", "bias_storage": "f32"}, {"match": "embedding.wpe", "weight_storage": "int3"}]});
    let model = Model::declare(ModelConfig::from_json(&mixed(profile).to_string()).unwrap(), &cpu()).unwrap();
    let table = [
        ("blocks.1.attention.qkv.weight", "int12 int4"),
        ("blocks.1.attention.qkv.bias", "int12 int4"),
        ("blocks.1.mlp.experts.down", "int12 int4"),
        ("blocks.0.mlp.up.weight", "int12 f16"),
        ("blocks.0.attention.out.weight", "int6 int6"),
        ("blocks.0.attention.out.bias", "int6 -"),
        ("blocks.1.mlp.router.weight", "- -"),
        ("blocks.0.mlp_norm.weight", "- -"),
        ("embedding.wte", "int12 int8"),
        ("embedding.wpe", "int12 int3"),
        ("head.weight", "int12 int8"),
    ];
    for (name, expected) in table {
        let parameter = model.get_parameter(name).unwrap();
        let shown = [parameter.formats().forward_math, parameter.storage()]
            .map(|format| format.map_or("-".into(), |format| format.to_string()));
        assert_eq!(shown.join(" "), expected, "{name}");
    }
    assert_eq!(ModelConfig::from_json(&json!(model.config()).to_string()).unwrap(), *model.config());
    let uniform = ModelConfig::from_json(r#"{"quantization": "INT8"}"#).unwrap();
    assert_eq!(uniform.quantization, QuantizationProfile::new(Formats::all(Format::INT8)));
}

#[test]
fn what_cannot_be_served_is_refused_by_layer_and_field() {
    let build = |profile: Value| -> mila::Result<()> {
        let mut model = Model::new(ModelConfig::from_json(&mixed(profile).to_string())?, &cpu())?;
        model.build([1, 4])?;
        Ok(())
    };
    let only =
        |layer: &str, field: &str, format: &str| json!({"overrides": [{"match": layer, field: format}]});
    let table = [
        (
            only("blocks.1.attention.out", "forward_math", "bf16"),
            "`blocks.1.attention.out`: `forward_math` is bf16",
        ),
        (only("head", "backward_math", "f16"), "`head`: `backward_math` is f16"),
        (
            only("*.experts.up", "forward_math", "int8"),
            "`blocks.1.mlp.experts`: `up` and `down` must have the same",
        ),
        (
            only("blocks.0.mlp.up", "bias_storage", "int12"),
            "`blocks.0.mlp.up.bias` can't take its `bias_storage`: integer storage has from 2 to 8 bits",
        ),
        (only("blocks.0.mpl.up", "all", "int8"), "did you mean `blocks.0.mlp.up`"),
        (json!({"forward_math": "int17"}), "from 2 to 16 bits"),
        (json!({"weight_storge": "int4"}), "did you mean `weight_storage`"),
        (json!({"all": {"bits": 4, "rounding": "up"}}), "stochastic"),
        (json!("fp8"), "unknown format `fp8`"),
    ];
    for (profile, cause) in table {
        assert_refused(build(profile), cause);
    }
    // An embedding has no matmul, so it does not read the profile's math fields.
    build(only("embedding", "forward_math", "bf16")).unwrap();

    let quantized = Model::new(
        ModelConfig::from_json(&mixed(only("*.1.*.qkv", "weight_storage", "int4")).to_string()).unwrap(),
        &cpu(),
    )
    .unwrap();
    assert_refused(quantized.to(DType::BF16), "`blocks.1.attention.qkv.weight` is quantized to int4");
    assert_eq!(quantized.parameter_spec("embedding.wte").unwrap().dtype, DType::F32);
}
