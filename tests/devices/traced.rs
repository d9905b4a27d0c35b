//! Traced layers on both devices: the catalogue, random graphs, and a model that trains and decodes.

use mila::Result;
use mila::gradcheck::{CatalogueSample, catalogue_samples};
use mila::lazy::{LazyTensor, Window};
use mila::nn::{
    Batch, Conv2d, ConvConfig, Depth, Formats, InitSpec, Model, ModelConfig, QuantizationProfile, Traced,
};
use mila::{Format, prelude::*};

use crate::common::{VOCAB, assert_refused, random_ids};
use crate::formulas::hybrid;
use crate::random_graph::{GraphConfig, RandomGraph, WIDTH};
use crate::support::{CPU, CUDA, Named, Place, Results, disagreements, in_each_dtype, result};

fn fill(module: &dyn Module, place: &Place) -> Result<()> {
    for (name, parameter) in module.named_parameters(Depth::All) {
        parameter.bind(place.noise(parameter.spec().shape, DType::F32, &name, 0.5)?)?;
    }
    // A count that no pass changes must not be zero, or there is nothing to compare.
    for (_, count) in module.named_buffers(Depth::All).iter().filter(|(_, own)| !own.spec().dtype.is_float())
    {
        count.bind(Tensor::from_fn(count.spec().shape, DType::I32, &place.device, |_| 3.0)?)?;
    }
    module.init_weights(&InitSpec::new(0))
}

/// All in one, as a single gradient may cancel to zero.
fn gradients(module: &dyn Module, inputs: &[Tensor]) -> Named {
    let own = module.named_parameters(Depth::All).into_iter().map(|(_, parameter)| parameter.grad().unwrap());
    let all = inputs.iter().cloned().chain(own).flat_map(|grad| grad.to_vec::<f32>().unwrap());
    ("gradients".into(), all.collect())
}

fn run_sample(sample: &CatalogueSample, place: &Place) -> Result<Results> {
    let mut module = sample.declare(&place.device)?;
    fill(&*module, place)?;
    // Both devices get values that the type under test holds.
    let moved = |input: Tensor| {
        input.to(&place.device, if input.dtype().is_float() { place.arithmetic } else { DType::I32 })
    };
    let inputs = sample.inputs(place.dtype, &CPU)?.into_iter().map(moved).collect::<Result<Vec<_>>>()?;
    let inputs = Vec::from_iter(&inputs);
    let plan = module.build(place.build(Build::training(inputs[0].shape())))?;
    let mut output = place.poison(plan.output)?;
    let mut grads = (0..sample.gradients()).map(|_| place.poison([1000])).collect::<Result<Vec<_>>>()?;
    module.apply(&inputs, &mut output)?;
    module.apply_backward(
        &inputs,
        &place.values(plan.output, "first")?,
        &mut Vec::from_iter(grads.iter_mut().map(Gradient::Overwrite)),
    )?;
    module.apply(&inputs, &mut output)?;
    module.apply_backward(
        &inputs,
        &place.values(plan.output, "second")?,
        &mut Vec::from_iter(grads.iter_mut().map(Gradient::Add)),
    )?;
    let mut results = vec![result("output", &output), gradients(&*module, &grads)];
    for (name, buffer) in module.named_buffers(Depth::All) {
        results.push(result(name, &buffer.to_tensor()?));
    }
    module.build(place.build(Build::evaluation(inputs[0].shape())))?;
    module.apply(&inputs, &mut output)?;
    results.push(result("evaluation", &output));
    Ok(results)
}

in_each_dtype!(the_catalogue, |dtype| {
    let faults = |sample: CatalogueSample| {
        let faults = disagreements(dtype, |place| run_sample(&sample, place));
        faults.into_iter().map(move |fault| format!("{}: {fault}", sample.name))
    };
    catalogue_samples().unwrap().into_iter().flat_map(faults).collect::<Vec<_>>()
});

#[test]
#[ignore = "needs CUDA"]
fn random_graphs() {
    for seed in 0..60 {
        let faults = disagreements(DType::F32, |place| {
            let config = GraphConfig::default().with_seed(seed).with_mixes(seed % 2 == 0).with_portable(true);
            let mut graph = Traced::<RandomGraph>::declare(config, &place.device)?;
            fill(&graph, place)?;
            graph.build(place.build(Build::training([3, 50, WIDTH])))?;
            let x = place.values([2, 47, WIDTH], "x")?;
            let mut y = place.poison(x.shape())?;
            let mut x_grad = place.poison(x.shape())?;
            graph.forward(&x, &mut y)?;
            graph.backward(&x, &place.values(x.shape(), "y_grad")?, Gradient::Overwrite(&mut x_grad))?;
            Ok(vec![result("output", &y), gradients(&graph, &[x_grad])])
        });
        assert!(faults.is_empty(), "seed {seed}: {faults:?}");
    }
}

#[test]
#[ignore = "needs CUDA"]
fn windows_break_ties_alike() -> Result<()> {
    let choices = [f32::NEG_INFINITY, f32::NEG_INFINITY, 0.0, 0.0, 1.0, f32::INFINITY, f32::NAN];
    let values =
        Vec::from_iter(random_ids("x", 3 * 9 * 37, 7).into_iter().map(|pick| choices[pick as usize]));
    let mut window = Window::new(2);
    window.padding = [1, 1];
    let places = |device| {
        LazyTensor::from_slice(&values, [3, 9, 37], device)?.argmax_windows(&[window; 2])?.to_vec::<i32>()
    };
    assert_eq!(places(&CUDA)?, places(&CPU)?);
    Ok(())
}

/// Two steps on packed examples, and then ragged decoding, whose logits must be the forward pass's.
fn train_and_decode(place: &Place) -> Result<Results> {
    let device = &place.device;
    let mut model = Model::declare(ModelConfig::from_json(&hybrid(VOCAB).to_string())?, device)?;
    fill(&model, place)?;
    model.build(place.build(Build::training([2, 9]).recompute(true)))?;
    let ids = random_ids("ids", 18, VOCAB);
    for boundary in [4, 7] {
        let mut batch = Batch::new(&ids, &random_ids("next", 18, VOCAB), 9, device)?;
        batch.separate_examples(&Vec::from_iter((0..18).map(|token| token % boundary == 0)))?;
        model.backpropagate(&[batch])?;
    }
    let mut results = vec![("loss".into(), vec![model.take_metrics()?.loss as f32]), gradients(&model, &[])];

    let plan = model.build(place.build(Build::evaluation([2, 9])))?;
    let mut logits = place.poison(plan.output)?;
    model.forward(&Tensor::from_slice(&ids, [2, 9], device)?, &mut logits)?;
    let whole = result("logits", &logits);
    let mut cache = plan.new_cache()?;
    let mut decoded = [Vec::new(), Vec::new()];
    // Steps of one shape follow each other, so that a GPU replays them as a graph.
    for counts in [[4, 2], [1, 1], [1, 1], [1, 1], [1, 1], [1, 3]] {
        let step =
            [0, 1].map(|sequence| &ids[9 * sequence + cache.tokens(sequence)..][..counts[sequence]]).concat();
        let position = cache.advance(&[(0, counts[0]), (1, counts[1])])?;
        model.decode(&Tensor::from_slice(&step, [1, step.len()], device)?, &mut logits, position)?;
        let rows = logits.to_vec::<f32>()?;
        let (first, second) = rows.split_at(counts[0] * VOCAB);
        decoded[0].extend(first);
        decoded[1].extend(second);
    }
    let decoded = vec![("decoded".into(), decoded.concat())];
    let faults = crate::support::differences(
        &decoded,
        &vec![whole.clone()],
        crate::support::tolerance(place.arithmetic),
    );
    anyhow::ensure!(faults.is_empty(), "{faults:?}");
    results.push(whole);
    Ok(results)
}

in_each_dtype!(a_model_trains_and_decodes, |dtype| disagreements(dtype, train_and_decode));

fn quantized_conv(formats: Formats, place: &Place) -> Result<Results> {
    let mut conv = Conv2d::declare(ConvConfig::new(16, 10, 3).with_groups(2), &place.device)?;
    fill(&conv, place)?;
    conv.quantize(&QuantizationProfile::new(formats))?;
    // In inference the CPU rounds the activations too. In training it multiplies the same weights in floats.
    let build = if place.device == *CPU { Build::training } else { Build::evaluation };
    let plan = conv.build(place.build(build([2, 16, 5, 6])))?;
    let mut output = place.poison(plan.output)?;
    conv.forward(&place.values([2, 16, 5, 6], "x")?, &mut output)?;
    Ok(vec![result("output", &output)])
}

in_each_dtype!(a_quantized_convolution, |dtype| {
    let faults = |format| disagreements(dtype, |place| quantized_conv(Formats::weights(format), place));
    [Format::INT8, Format::INT4].map(faults).concat()
});

#[test]
#[ignore = "needs CUDA"]
fn integer_activations_are_for_the_cpu() {
    let mut formats = Formats::weights(Format::INT8);
    formats.forward_math = Some(Format::INT8);
    let place = Place { device: CUDA.clone(), arithmetic: DType::F32, dtype: DType::F32 };
    assert_refused(quantized_conv(formats, &place), "only the CPU has integer math");
}
