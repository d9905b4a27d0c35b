//! Every built-in layer, run forward, backward and decoding on both devices.

use mila::Result;
use mila::gradcheck::{Input, built_in_samples};
use mila::nn::*;
use mila::prelude::*;
use serde_json::{Value, json};

use crate::support::{Place, Results, disagreements, in_each_dtype, result};

type Declare = dyn Fn(&Device) -> Result<Box<dyn Layer>>;

struct Case {
    name: String,
    declare: Box<Declare>,
    /// `[batch, sequence, ..]`
    input: Input,
}

fn case<C: Component + Layer + 'static>(config: Value, input: impl Into<Input>) -> Case {
    let kind = std::any::type_name::<C>().rsplit("::").next().unwrap();
    let input = input.into();
    Case {
        name: format!("{kind} {config} on {input:?}"),
        declare: Box::new(move |device| {
            Ok(Box::new(C::declare(serde_json::from_value(config.clone())?, device)?))
        }),
        input,
    }
}

fn plain<L: Layer + 'static>(make: fn(&Device) -> L, input: [usize; 3]) -> Case {
    let name = format!("{} on {input:?}", std::any::type_name::<L>());
    Case { name, declare: Box::new(move |device| Ok(Box::new(make(device)))), input: input.into() }
}

/// Each built-in layer's sample configs, so that a new layer needs no row here. A width of 10 reaches the kernels that
/// take an element at a time. One of 280 reaches the 16-byte ones, and is more than a warp loads at once.
fn samples() -> Vec<Case> {
    let mut cases = Vec::new();
    for times in [1, 28] {
        for mut sample in built_in_samples() {
            sample.site.width *= times;
            if let Input::Values(shape) = &mut sample.input {
                *shape = shape.with_width(sample.site.width);
            }
            cases.push(Case {
                name: format!("{} at width {}", sample.name, sample.site.width),
                input: sample.input,
                declare: Box::new(move |device| sample.declare(device)),
            });
        }
    }
    cases
}

/// Odd widths reach the plain kernels, and multiples of 8 the 16-byte ones; 264 is more than a warp's worth.
fn edge_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for width in [13, 264] {
        let ids = Input::Ids([3, 23].into(), 11);
        let values = [3, 23, width];
        cases.extend([
            case::<Lpe>(json!({"vocab": 11, "context": 29, "width": width}), ids),
            case::<Embedding>(json!({"vocab": 11, "width": width, "padding": 4}), ids),
            case::<Linear>(json!({"inputs": width, "outputs": 19}), values),
            case::<Linear>(json!({"inputs": 7, "outputs": width, "bias": false}), [3, 23, 7]),
            case::<LayerNorm>(json!({"width": width}), values),
            case::<LayerNorm>(json!({"width": width, "gain": false}), values),
            case::<RmsNorm>(json!({"width": width}), values),
            case::<RmsNorm>(json!({"width": width, "gain": false}), values),
            case::<Dropout>(json!({"rate": 0.3}), values),
            case::<Activation>(json!({"function": "gelu", "gated": true}), [3, 5, 2 * width]),
            plain(Softmax::new, values),
            plain(LogSoftmax::new, values),
        ]);
    }
    // Wider than one block of the norm's backward pass.
    cases.push(case::<LayerNorm>(json!({"width": 515}), [2, 9, 515]));
    for function in ["gelu", "gelu_tanh", "relu", "relu_squared", "silu", "sigmoid", "tanh"] {
        cases.extend([13, 24].map(|width| case::<Activation>(json!({"function": function}), [2, 5, width])));
    }
    for (width, hidden) in [(13, 11), (24, 40), (24, 20)] {
        let values = [3, 7, width];
        let mlp = json!({"hidden": hidden, "activation": "silu"});
        let moe = |mut config: Value| {
            config["width"] = width.into();
            config["hidden"] = hidden.into();
            config
        };
        cases.extend([
            case::<Mlp>(json!({"width": width, "hidden": hidden, "activation": "relu_squared"}), values),
            case::<Mlp>(json!({"width": width, "hidden": hidden, "gated": true}), values),
            case::<Moe>(moe(json!({"experts": 5, "balance_loss": 7.0, "z_loss": 3.0})), values),
            case::<Moe>(moe(json!({"experts": 37, "top_k": 1, "gated": false, "shared_hidden": 9})), values),
            case::<Block>(
                json!({"width": width, "attention": {"heads": 2, "head_size": 8}, "mlp": mlp}),
                values,
            ),
            case::<Block>(
                json!({"width": width, "attention": null, "mlp": mlp, "dropout": 0.2, "residual_scale": 0.5}),
                values,
            ),
        ]);
    }
    // More picks than the few-row kernel takes, and than one pass of the sort.
    cases.push(case::<Moe>(
        json!({"width": 8, "hidden": 8, "experts": 6, "top_k": 3, "normalize": false}),
        [2, 90, 8],
    ));
    // An expert has several tiles of rows and of columns.
    cases.push(case::<Moe>(json!({"width": 136, "hidden": 72, "experts": 2, "top_k": 2}), [1, 133, 136]));
    cases.extend([
        case::<ShortConv>(json!({"width": 24, "kernel": 5}), [2, 70, 24]),
        // A chunk has 32 tokens, and a block 256 threads.
        case::<GatedDeltaNet>(json!({"width": 9, "heads": 4, "key_heads": 2, "head_size": 16}), [2, 67, 9]),
        case::<GatedDeltaNet>(json!({"width": 9, "heads": 1, "head_size": 261, "key_size": 37}), [1, 35, 9]),
        case::<Block>(json!({"width": 24, "parallel": true}), [2, 7, 24]),
        case::<Block>(json!({"width": 24, "norm_placement": "both", "parallel": true}), [2, 7, 24]),
        case::<Block>(json!({"width": 24, "norm_placement": "after", "norm": "rms_norm"}), [2, 7, 24]),
    ]);
    let per_pair = json!({"type": "per_pair", "factors": [1.5, 3], "magnitude": 1.25});
    let attention = [
        (json!({"heads": 3, "head_size": 5}), [2, 9]),
        (json!({"heads": 6, "kv_heads": 2, "head_size": 6, "rope": true, "qk_norm": true}), [3, 7]),
        (json!({"heads": 2, "kv_heads": 1, "head_size": 16, "rope": true, "qk_norm": true}), [2, 70]),
        (json!({"heads": 1, "head_size": 40, "window": 33}), [1, 135]),
        (json!({"heads": 2, "head_size": 3, "window": 2}), [2, 35]),
        (
            json!({"heads": 3, "kv_heads": 1, "head_size": 24, "rope": {"size": 16}, "output_gate": true}),
            [2, 9],
        ),
        (json!({"heads": 2, "head_size": 4, "rope": {"scaling": per_pair}}), [2, 9]),
        // In 16 bits, these are the flash kernels'.
        (json!({"heads": 6, "kv_heads": 2, "head_size": 64, "rope": true}), [2, 9]),
        (json!({"heads": 1, "head_size": 64}), [1, 131]),
        (json!({"heads": 1, "head_size": 64, "scale": 4.0}), [1, 200]),
        (json!({"heads": 2, "kv_heads": 1, "head_size": 128, "window": 50}), [1, 67]),
    ];
    for (mut config, [batch, sequence]) in attention {
        config["width"] = 9.into();
        config["bias"] = false.into();
        cases.push(case::<Attention>(config, [batch, sequence, 9]));
    }
    cases
}

fn make(case: &Case, place: &Place) -> Result<Box<dyn Layer>> {
    let layer = (case.declare)(&place.device)?;
    for (name, parameter) in layer.named_parameters(Depth::All) {
        let shape = parameter.spec().shape;
        parameter.bind(place.noise(shape, DType::F32, &name, if shape.len() > 1 { 0.25 } else { 1.0 })?)?;
    }
    Ok(layer)
}

/// The case's input, or some with another `[batch, sequence]`.
fn input(case: &Case, place: &Place, rows: Option<[usize; 2]>, seed: &str) -> Result<Tensor> {
    match case.input {
        Input::Ids(shape, bound) => place.ids(rows.map_or(shape, Shape::from), seed, bound),
        Input::Values(shape) => {
            place.values(rows.map_or(shape, |[batch, length]| [batch, length, shape.width()].into()), seed)
        }
        _ => unreachable!(),
    }
}

/// Twice, so that gradients must add: first overwriting the input's, and then adding to it.
fn train(case: &Case, place: &Place) -> Result<Results> {
    let mut layer = make(case, place)?;
    let input = input(case, place, None, "input")?;
    let plan = layer.build(place.build(Build::training(input.shape())))?;
    let mut output = place.poison(plan.output)?;
    let mut input_grad = place.poison(input.shape())?;
    layer.forward(&input, &mut output)?;
    layer.backward(&input, &place.values(plan.output, "first")?, Gradient::Overwrite(&mut input_grad))?;
    layer.forward(&input, &mut output)?;
    layer.backward(&input, &place.values(plan.output, "second")?, Gradient::Add(&mut input_grad))?;

    let mut results = vec![result("output", &output)];
    results.extend(input.dtype().is_float().then(|| result("input gradient", &input_grad)));
    let parameters = layer.named_parameters(Depth::All);
    results.extend(
        parameters
            .iter()
            .map(|(name, parameter)| result(format!("gradient of {name}"), &parameter.grad().unwrap())),
    );
    Ok(results)
}

/// With weights in the type under test: whole sequences, and then ragged steps on the cache.
fn infer(case: &Case, place: &Place) -> Result<Results> {
    let mut layer = make(case, place)?;
    let whole = input(case, place, None, "input")?;
    layer.to(place.dtype)?;
    let plan = layer.build(place.build(Build::evaluation(whole.shape())))?;
    let mut output = place.poison(plan.output)?;
    let mut cache = plan.new_cache()?;
    layer.forward(&whole, &mut output)?;
    let mut results = vec![result("output", &output)];
    let long = whole.shape()[1] - 3;
    for (index, step) in
        [&[(1, long), (0, 2)][..], &[(1, 1)], &[(0, 3), (1, 1), (2, 1)], &[(0, 1), (1, 1)]].iter().enumerate()
    {
        let rows = step.iter().map(|(_, tokens)| tokens).sum();
        let mut output = place.poison(plan.output)?;
        layer.decode_at(
            &input(case, place, Some([1, rows]), &index.to_string())?,
            &mut output,
            &mut cache.advance(step)?,
        )?;
        results.push(result(format!("step {index}"), &output));
    }
    Ok(results)
}

fn over_all_cases(dtype: DType, scenario: fn(&Case, &Place) -> Result<Results>) -> Vec<String> {
    let faults = |case: Case| {
        let faults = disagreements(dtype, |place| scenario(&case, place));
        faults.into_iter().map(move |fault| format!("{}: {fault}", case.name))
    };
    samples().into_iter().chain(edge_cases()).flat_map(faults).collect()
}

in_each_dtype!(forward_and_backward, |dtype| over_all_cases(dtype, train));
in_each_dtype!(inference_and_decoding, |dtype| over_all_cases(dtype, infer));
