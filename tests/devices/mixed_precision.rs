//! What a training step in bf16 keeps from one kernel for another, and must not keep too long.

use mila::Result;
use mila::nn::*;
use mila::prelude::*;
use mila_core::Mode;
use mila_core::backend::Workspace;
use mila_core::ops::{Affine, LinearGrads, LinearSpec, Math, NormSpec, Op};

use crate::support::{CPU, CUDA, Place, Results, differences, disagreements, result};

#[test]
#[ignore = "needs CUDA"]
fn cast_weights_follow_every_way_of_changing_them() -> Result<()> {
    let mut linear = Linear::new(LinearConfig::new(1, 1).with_bias(false), &CUDA)?;
    let mut output = linear.build(Build::training([1, 1]).dtype(DType::BF16))?.new_output()?;
    let one = Tensor::from_fn([1, 1], DType::BF16, &CUDA, |_| 1.0)?;
    let weight = linear.get_parameter("weight")?;
    let mut optimizer = Optimizer::new(&OptimizerConfig::sgd(1.0), &linear)?;
    let mut seen = Vec::new();
    for change in 0..5 {
        match change {
            0 => linear.set_weights(&[&[2f32]])?,
            1 => {}
            2 => weight.bind(Tensor::from_slice(&[3f32], [1, 1], &CUDA)?)?,
            3 => weight.update(|value| value.scale(2.0))?,
            _ => {
                linear.backward(&one, &one, Gradient::Overwrite(&mut output))?;
                optimizer.step()?;
            }
        }
        linear.forward(&one, &mut output)?;
        seen.extend(output.to_vec::<f32>()?);
    }
    assert_eq!(seen, [2.0, 2.0, 3.0, 6.0, 5.0]);
    Ok(())
}

/// A bias's gradient from a norm's input gradient, which is multiplied by `factor` in between.
fn bias_after_a_norm(place: &Place, factor: f64) -> Result<Results> {
    let input = place.values([40, 16], "input")?;
    let mut norm =
        Op::new(NormSpec { centred: true, epsilon: 1e-5, width: 16, groups: 1, offset: 0, stride: 16 });
    let mut linear = Op::new(LinearSpec { inputs: 16, outputs: 16, math: Math::default() });
    let mut workspace = Workspace::new(&place.device, place.arithmetic, Mode::Training, true);
    norm.build(input.shape(), &mut workspace)?;
    linear.build(input.shape(), &mut workspace)?;
    workspace.finish(true)?;
    let mut bias_grad = Tensor::zeros([16], DType::F32, &place.device)?;
    let mut grad = place.poison(input.shape())?;
    let grads = Affine { gain: None, bias: Some(&mut bias_grad) };
    norm.get()?.backward(
        &input,
        None,
        &place.values([40, 16], "grad")?,
        grads,
        Gradient::Overwrite(&mut grad),
    )?;
    grad.scale(factor)?;
    bias_grad.clear()?;
    let weight = Weights::Dense(place.noise([16, 16], DType::F32, "weight", 1.0)?);
    let mut input_grad = place.poison(input.shape())?;
    let target = Gradient::Overwrite(&mut input_grad);
    linear.get()?.backward(
        &input,
        &weight,
        &grad,
        LinearGrads { weight: None, bias: Some(&mut bias_grad), input: target, through: None },
    )?;
    Ok(vec![result(format!("times {factor}"), &bias_grad)])
}

#[test]
#[ignore = "needs CUDA"]
fn a_bias_gets_the_sums_of_the_gradient_as_it_is_now() {
    let faults =
        [1.0, -2.0].map(|factor| disagreements(DType::BF16, |place| bias_after_a_norm(place, factor)));
    assert_eq!(faults.concat(), [""; 0]);
}

/// One update by Muon of three matrices that start at zero, the first two of which are a batch.
fn muon_update(device: &Device, dtype: DType) -> Result<Results> {
    let linear = |inputs, outputs| Linear::new(LinearConfig::new(inputs, outputs).with_bias(false), device);
    let mut layers = Sequential::new().then(linear(96, 96)?).then(linear(96, 96)?).then(linear(96, 200)?);
    layers.build(Build::training([1, 96]).dtype(dtype))?;
    let mut optimizer = Optimizer::new(&OptimizerConfig::muon(1.0), &layers)?;
    let place = Place { device: device.clone(), arithmetic: DType::F32, dtype: DType::F32 };
    let parameters = layers.named_parameters(Depth::All);
    for (name, parameter) in &parameters {
        parameter.update(Tensor::clear)?;
        parameter.grad_mut()?.copy_from(&place.values(parameter.spec().shape, name)?)?;
    }
    optimizer.step()?;
    parameters.iter().map(|(name, parameter)| Ok(result(name, &parameter.to_tensor()?))).collect()
}

#[test]
#[ignore = "needs CUDA"]
fn muon_iterates_in_the_builds_type() -> Result<()> {
    let expected = muon_update(&CPU, DType::F32)?;
    assert_eq!(differences(&muon_update(&CUDA, DType::F32)?, &expected, 2e-5), [""; 0]);
    for ((name, got), (_, expected)) in muon_update(&CUDA, DType::BF16)?.iter().zip(&expected) {
        let norm =
            |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
        let error =
            norm(&mut got.iter().zip(expected).map(|(a, b)| a - b)) / norm(&mut expected.iter().copied());
        // The iteration is built to magnify small singular values, and magnifies their rounding with them.
        assert!((1e-3..0.04).contains(&error), "{name} is off by {error}");
    }
    Ok(())
}
