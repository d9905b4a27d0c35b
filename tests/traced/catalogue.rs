//! The catalogue against what `scripts/record_catalogue.py` recorded of PyTorch.

use mila::gradcheck::{CatalogueSample, catalogue_samples};
use mila::nn::{BceLoss, BceLossConfig, Depth, LayerConfig, LoadOptions, Site, StateDict};
use mila::{Result, prelude::*};

use serde_json::json;

use crate::common::{assert_all_close, assert_close, cpu, every_isa, root, tensor};

/// The entries of `dict` under `prefix`, without it.
fn within(dict: &StateDict, prefix: &str) -> StateDict {
    let mut part = StateDict::new();
    for (name, source) in dict.iter().filter_map(|(name, source)| Some((name.strip_prefix(prefix)?, source)))
    {
        part.insert_source(name, source.clone());
    }
    part
}

/// Each element must be within `tolerance` of the larger of itself and the mean magnitude, as some inputs are huge.
#[track_caller]
fn assert_equal(got: &Tensor, expected: &Tensor, tolerance: f64, label: &str) {
    assert_eq!(got.shape(), expected.shape(), "{label}");
    let expected = expected.to_vec::<f64>().unwrap();
    let usual = expected.iter().map(|value| value.abs().min(10.0)).sum::<f64>() / expected.len() as f64;
    for (index, (got, expected)) in got.to_vec::<f64>().unwrap().into_iter().zip(expected).enumerate() {
        assert!(
            (got - expected).abs() <= tolerance * expected.abs().max(usual),
            "{label}[{index}] is {got}, not {expected}"
        );
    }
}

fn compare(
    sample: &CatalogueSample,
    recorded: &StateDict,
    dtype: DType,
    device: &Device,
    tolerance: f64,
) -> Result<()> {
    let read = |name: &str| {
        let tensor = recorded.get(name)?;
        tensor.to(device, if tensor.dtype().is_float() { dtype } else { DType::I32 })
    };
    let check = |got: &Tensor, name: &str| {
        assert_equal(got, &read(name)?, tolerance, &format!("{} in {dtype}: {name}", sample.name));
        anyhow::Ok(())
    };
    let mut module = sample.declare(device)?;
    module.to(dtype)?;
    module.load_state_dict(&within(recorded, "before/"), &LoadOptions::strict())?;
    let saved = module.state_dict()?;
    saved.names().try_for_each(|name| check(&saved.get(name)?, &format!("before/{name}")))?;

    let count = within(recorded, "input.").len();
    let inputs = (0..count).map(|index| read(&format!("input.{index}"))).collect::<Result<Vec<_>>>()?;
    let inputs = Vec::from_iter(&inputs);
    let mut output =
        module.build(Build::training(inputs[0].shape()).dtype(dtype).poisoned())?.new_output()?;
    module.apply(&inputs, &mut output)?;
    check(&output, "output")?;

    assert_eq!(sample.gradients(), within(recorded, "input_grad.").len());
    let mut grads = vec![Tensor::zeros([1000], dtype, device)?; sample.gradients()];
    module.apply_backward(
        &inputs,
        &read("output_grad")?,
        &mut Vec::from_iter(grads.iter_mut().map(Gradient::Overwrite)),
    )?;
    grads.iter().enumerate().try_for_each(|(index, grad)| check(grad, &format!("input_grad.{index}")))?;

    if recorded.source("evaluation").is_some() {
        for (name, buffer) in module.named_buffers(Depth::All) {
            check(&buffer.to_tensor()?, &format!("after/{name}"))?;
        }
        module.build(Build::evaluation(inputs[0].shape()).dtype(dtype))?;
        module.apply(&inputs, &mut output)?;
        check(&output, "evaluation")?;
    }
    // As a parameter's value, its gradient gets the layout that PyTorch has.
    for (name, parameter) in module.named_parameters(Depth::All) {
        parameter.bind(parameter.grad().unwrap())?;
        check(&module.state_dict()?.get(&name)?, &format!("grad/{name}"))?;
    }
    Ok(())
}

#[test]
fn every_sample_equals_pytorch_forward_and_backward() -> Result<()> {
    let all = mila::read_safetensors(root().join("tests/fixtures/catalogue.safetensors"), &cpu())?;
    let devices = Vec::from_iter(every_isa());
    for sample in catalogue_samples()? {
        let recorded = within(&all, &format!("{}/", sample.name));
        let named = |error: mila::Error| error.context(sample.name.clone());
        // The records are rounded to f32.
        compare(&sample, &recorded, DType::F64, &cpu(), 2e-7).map_err(named)?;
        for (_, device) in &devices {
            compare(&sample, &recorded, DType::F32, device, 2e-5).map_err(named)?;
        }
    }
    Ok(())
}

#[test]
fn every_type_has_a_sample_and_its_own_kind() -> Result<()> {
    let table = std::fs::read_to_string(root().join("mila-nn/src/catalogue/mod.rs"))?;
    let samples = catalogue_samples()?;
    let kinds =
        Vec::from_iter(table.lines().filter_map(|line| line.trim().strip_prefix('"')?.split_once("\" => ")));
    assert!(kinds.len() > 70);
    for (kind, _) in kinds {
        let sample = samples
            .iter()
            .find(|sample| sample.kind == kind)
            .unwrap_or_else(|| panic!("`{kind}` has no sample"));
        assert_eq!(sample.declare(&cpu())?.kind(), kind);
    }
    Ok(())
}

#[test]
fn every_sample_takes_a_smaller_batch() -> Result<()> {
    let device = cpu();
    for sample in catalogue_samples()? {
        let inputs = sample.inputs(DType::F64, &device)?;
        let shapes = Vec::from_iter(inputs.iter().map(Tensor::shape));
        if sample.name.contains("no batch") {
            continue;
        }
        let run = |times: usize| {
            let is_batched = |shape: &Shape| {
                sample.kind.ends_with("_loss") || (shape.len(), shape[0]) == (shapes[0].len(), shapes[0][0])
            };
            let largest = Vec::from_iter(
                shapes
                    .iter()
                    .map(|&shape| shape.with_size(0, shape[0] * if is_batched(&shape) { times } else { 1 })),
            );
            let mut module = sample.declare(&device)?;
            crate::common::randomise(&*module, DType::F64);
            module.set_other_shapes(&largest[1..]);
            let mut output =
                module.build(Build::training(largest[0]).dtype(DType::F64).poisoned())?.new_output()?;
            let mut grads = vec![Tensor::zeros([1000], DType::F64, &device)?; sample.gradients()];
            let inputs = Vec::from_iter(&inputs);
            module.apply(&inputs, &mut output)?;
            module.apply_backward(
                &inputs,
                &output,
                &mut Vec::from_iter(grads.iter_mut().map(Gradient::Overwrite)),
            )?;
            Ok([output].iter().chain(&grads).map(Tensor::to_vec::<f64>).collect::<Result<Vec<_>>>()?.concat())
        };
        let named = |error: mila::Error| error.context(sample.name.clone());
        assert_close(&run(3).map_err(named)?, &run(1)?, 1e-12, &sample.name);
    }
    Ok(())
}

/// The values are PyTorch's.
#[test]
fn a_saturated_probability_is_still_pushed_back() -> Result<()> {
    let device = cpu();
    let mut loss = BceLoss::new(BceLossConfig::default(), &device)?;
    let mut output = loss.build([4])?.new_output()?;
    let [p, targets] =
        [[0.0, 1.0, 0.0, 1.0], [1.0, 0.0, 0.0, 1.0]].map(|values| tensor(&values, [4], DType::F32, &device));
    let mut grad = p.clone();
    loss.forward(&p, &targets, &mut output)?;
    loss.backward(&p, &targets, Gradient::Overwrite(&mut grad))?;
    assert_eq!(output.to_vec::<f32>()?, [50.0]);
    assert_close(&grad.to_vec()?, &[-2.5e11, 2.5e11, 0.0, 0.0], 1e-6, "the gradient");
    Ok(())
}

#[test]
fn a_shorter_input_gives_what_its_own_build_gives() -> Result<()> {
    for config in [
        json!({"type": "upsample", "mode": "area", "scale_factor": 0.5}),
        json!({"type": "upsample", "mode": "area", "scale_factor": 0.3}),
        json!({"type": "upsample", "mode": "area", "scale_factor": 1.4}),
        json!({"type": "upsample", "mode": "linear", "scale_factor": 1.1}),
        json!({"type": "adaptive_avg_pool1d", "output_size": 5}),
        json!({"type": "max_pool1d", "kernel_size": 3, "stride": 2, "ceil_mode": true}),
        json!({"type": "avg_pool1d", "kernel_size": 3, "stride": 2, "ceil_mode": true}),
    ] {
        let run = |built: usize, length: usize| {
            let mut layer =
                serde_json::from_value::<LayerConfig>(config.clone())?.declare(&Site::default(), &cpu())?;
            let plan = layer.build(Build::training([2, 3, built]).poisoned())?;
            crate::both_passes(&mut *layer, &plan, [2, 3, length])
        };
        for length in 4..20 {
            assert_all_close(
                &run(20, length)?,
                &run(length, length)?,
                1e-6,
                &format!("{config} on {length}"),
            );
        }
    }
    Ok(())
}
