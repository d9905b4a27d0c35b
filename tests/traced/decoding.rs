//! Traced layers in a language model: they decode as they run forward, keep to documents, or are refused.

use mila::lazy::LazyTensor;
use mila::nn::{Batch, Init, Linear, LinearConfig, Model, ModelConfig, Parameter, Plan, Trace, Traced};
use mila::{Result, gradcheck, prelude::*};
use serde_json::json;

use crate::common::{
    VOCAB, assert_all_close, assert_close, assert_refused, cpu, gradients, model, random_ids, root, tensor,
};
use crate::formulas::hybrid;
use crate::random_graph::WIDTH;
use crate::rules::{config, graph};
use crate::values;

#[test]
fn the_example_convolves_causally_and_passes_its_check() -> Result<()> {
    let mut conv =
        mila::nn::Traced::<crate::example::Conv>::declare(crate::example::ConvConfig::new(2, 2), &cpu())?;
    conv.set_weights(&[&[1f32, 2.0, 10.0, 20.0]])?;
    let mut y = conv.build([2, 2, 2])?.new_output()?;
    conv.forward(&tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0], [2, 2, 2], DType::F32, &cpu()), &mut y)?;
    assert_eq!(y.to_vec::<f32>()?, [1.0, 4.0, 13.0, 48.0, 5.0, 12.0, 57.0, 136.0]);

    let [source, manual] = ["examples/custom_layer.rs", "docs/custom-layers.md"]
        .map(|path| std::fs::read_to_string(root().join(path)).unwrap());
    assert!(manual.contains(source.split_once("\n\n").unwrap().1), "the manual shows another example");

    let checks = gradcheck::model(&ModelConfig::from_json(&hybrid(VOCAB).to_string())?, &cpu())?;
    let names = Vec::from_iter(checks.iter().filter(|check| check.passed).map(|check| &*check.name));
    assert!(
        names.len() == checks.len() && names.contains(&"traced_conv") && names.contains(&"mixer"),
        "{checks:?}"
    );
    Ok(())
}

/// Decodes the two sequences of `x` in uneven steps, and gives the outputs in the order of a forward pass.
fn decoded(layer: &mut impl Layer, plan: &Plan, x: &Tensor) -> Result<Vec<f64>> {
    let inputs = x.to_vec::<f64>()?;
    let mut cache = plan.new_cache()?;
    let mut y = plan.new_output()?;
    let mut outputs = [Vec::new(), Vec::new()];
    for step in [&[(0, 2), (1, 1)][..], &[(1, 3)], &[(1, 1), (0, 1)], &[(0, 2)]] {
        let rows = step.iter().flat_map(|&(sequence, count)| {
            &inputs[sequence * 5 * WIDTH + outputs[sequence].len()..][..count * WIDTH]
        });
        let rows = Vec::from_iter(rows.copied());
        layer.decode(
            &tensor(&rows, [rows.len() / WIDTH, 1, WIDTH], x.dtype(), x.device()),
            &mut y,
            cache.advance(step)?,
        )?;
        let mut given = y.to_vec::<f64>()?.into_iter();
        for &(sequence, count) in step {
            outputs[sequence].extend(given.by_ref().take(count * WIDTH));
        }
    }
    Ok(outputs.concat())
}

#[test]
fn a_random_graph_decodes_as_it_runs_forward_unless_it_mixes_tokens() -> Result<()> {
    let x = values("x", [2, 5, WIDTH], DType::F64, &cpu());
    for seed in 0..300 {
        let mut graph = graph(config(seed), DType::F64, &cpu())?;
        let mut expected = graph.build(Build::evaluation(x.shape()))?.new_output()?;
        graph.forward(&x, &mut expected)?;
        let largest = [[2, 5, WIDTH], [1, 4, WIDTH], [3, 1, WIDTH]][seed as usize % 3];
        let plan = graph.build(Build::evaluation(largest).poisoned())?;
        match decoded(&mut graph, &plan, &x) {
            Ok(got) => assert_close(&got, &expected.to_vec()?, 1e-12, &format!("seed {seed}")),
            Err(error) => {
                assert!(config(seed).mixes, "seed {seed}: {error:#}");
                assert_refused::<()>(Err(error), "would not decode as its forward pass runs");
            }
        }
    }
    Ok(())
}

#[config(new(idiom))]
struct IdiomConfig {
    idiom: usize,
}

#[derive(Clone, Module)]
struct Idiomatic {
    weight: Parameter,
    #[module(buffer)]
    mean: Parameter,
    input: Linear,
    idiom: usize,
}

type Idiom = fn(&Idiomatic, &LazyTensor, &Trace) -> Result<LazyTensor>;

/// `value` for each token of `x`.
fn per_token(value: f64, x: &LazyTensor) -> LazyTensor {
    LazyTensor::full(value, x.shape().with_width(1), x.dtype(), x.device())
}

/// Each with whether it decodes.
const IDIOMS: &[(Idiom, bool)] = &[
    (|own, x, trace| trace.call(&own.input, x)?.sin() * x.mean_over(&[-1])?, true),
    (|_, x, trace| trace.scan(&per_token(0.9, x), x), true),
    (
        |_, x, trace| {
            trace.scan(&per_token(1.0, x), x)? / trace.scan(&per_token(1.0, x), &per_token(1.0, x))?
        },
        true,
    ),
    (
        |own, x, trace| {
            let [first, second] = trace.parameter(&own.weight)?.broadcast(x.shape())?.chunk(-1)?;
            x * LazyTensor::concatenate([&second, &first], -1)?
        },
        true,
    ),
    (
        |own, x, trace| {
            let mean = trace.parameter(&own.mean)?;
            trace.update(&own.mean, &((&mean * 0.9)? + x.mean(0)?.mean(0)?)?)?;
            (x - mean)?.sin() * 2
        },
        true,
    ),
    (|_, x, _| x * per_token(1.0 / x.size(1)? as f64, x), false),
    (|_, x, _| x * per_token(1.0, x).sum_over(&[1])?, false),
    (
        |_, x, _| {
            let rising = LazyTensor::concatenate([&per_token(1.0, x), &per_token(2.0, x)], 1)?;
            x * rising.slice(1, 1..=x.size(1)?)?
        },
        false,
    ),
];

impl Formula for Idiomatic {
    type Config = IdiomConfig;

    fn declare(IdiomConfig { idiom }: IdiomConfig, device: &Device) -> Result<Self> {
        let [weight, mean] = [(); 2].map(|()| Parameter::new([WIDTH], Init::ONES, device));
        Ok(Self { weight, mean, input: Linear::declare(LinearConfig::new(WIDTH, WIDTH), device)?, idiom })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        IDIOMS[self.idiom].0(self, x, trace)
    }
}

#[test]
fn constants_and_buffers_pass_their_checks_and_decode_unless_they_count_tokens() -> Result<()> {
    let x = values("x", [2, 5, WIDTH], DType::F64, &cpu());
    for (idiom, &(_, decodes)) in IDIOMS.iter().enumerate() {
        let declare = || Traced::<Idiomatic>::declare(IdiomConfig::new(idiom), &cpu());
        let check = gradcheck::layer(declare()?, x.shape(), &cpu())?;
        assert!(check.passed, "idiom {idiom}: {check:?}");

        let mut layer = declare()?;
        crate::common::randomise(&layer, DType::F64);
        let plan = layer.build(Build::evaluation(x.shape()))?;
        let mut expected = plan.new_output()?;
        layer.forward(&x, &mut expected)?;
        let got = decoded(&mut layer, &plan, &x);
        if decodes {
            assert_close(&got?, &expected.to_vec()?, 1e-12, &format!("idiom {idiom}"));
        } else {
            assert_refused(got, "would not decode as its forward pass runs");
        }
    }
    Ok(())
}

#[test]
fn a_child_named_input_is_captured_beside_the_layers_own_input() -> Result<()> {
    let mut network =
        mila::nn::Sequential::new().then(Traced::<Idiomatic>::new(IdiomConfig::new(0), &cpu())?);
    let x = values("x", [2, 5, WIDTH], DType::F32, &cpu());
    let plan = network.build(Build::evaluation(x.shape()).capture(["0.input", "0.input#2"]))?;
    network.forward(&x, &mut plan.new_output()?)?;
    assert_eq!(plan.activation("0.input")?.to_vec::<f32>()?, x.to_vec::<f32>()?);
    assert_ne!(plan.activation("0.input#2")?.to_vec::<f32>()?, x.to_vec::<f32>()?);
    Ok(())
}

#[test]
fn a_model_decodes_each_sequence_through_forks() -> Result<()> {
    let device = cpu();
    let mut model = model(&hybrid(VOCAB), DType::F32, &device);
    let plan = model.build(Build::evaluation([1, 20]).poisoned())?;
    let mut cache = plan.new_cache()?;
    let mut logits = plan.new_output()?;
    let mut texts = vec![Vec::<i32>::new(); 6];
    for (number, step) in [&[(0, 4), (1, 1)][..], &[(1, 2), (5, 3), (0, 1)], &[(0, 1), (1, 6)], &[(1, 1)]]
        .into_iter()
        .enumerate()
    {
        if number == 2 {
            cache.fork(0, 1, 5)?;
            texts[1] = texts[0].clone();
        }
        let mut ids = Vec::new();
        let mut expected = Vec::new();
        for &(sequence, count) in step {
            let text = &mut texts[sequence];
            text.extend(random_ids(&format!("{number} {sequence}"), count, VOCAB));
            ids.extend(&text[text.len() - count..]);
            model.forward(&Tensor::from_slice(text, [1, text.len()], &device)?, &mut logits)?;
            expected.extend(&logits.to_vec::<f64>()?[(text.len() - count) * VOCAB..]);
        }
        model.decode(
            &Tensor::from_slice::<i32>(&ids, [ids.len(), 1], &device)?,
            &mut logits,
            cache.advance(step)?,
        )?;
        assert_close(&logits.to_vec()?, &expected, 2e-5, &format!("step {number}"));
    }
    Ok(())
}

#[test]
fn packed_examples_give_the_loss_and_gradients_of_separate_ones() -> Result<()> {
    let device = cpu();
    let sizes = [1, 2, 9, 5, 1, 6];
    let ids = random_ids("ids", 24, VOCAB);
    let targets = random_ids("next", 24, VOCAB);
    let run = |batches: &[Batch], recompute| {
        let mut model = model(&hybrid(VOCAB), DType::F64, &device);
        model.build(Build::training([2, 12]).recompute(recompute).poisoned())?;
        model.backpropagate(batches)?;
        let all = Vec::from_iter(gradients(&model).into_iter().flat_map(|(_, values)| values));
        anyhow::Ok(vec![("loss".into(), vec![model.take_metrics()?.loss]), ("gradients".into(), all)])
    };
    let mut end = 0;
    let separate = sizes.map(|size| {
        end += size;
        Batch::new(&ids[end - size..end], &targets[end - size..end], size, &device).unwrap()
    });
    let expected = run(&separate, false)?;
    for recompute in [false, true] {
        let mut packed = Batch::new(&ids, &targets, 12, &device)?;
        packed.separate_examples(&Vec::from_iter(
            sizes.iter().flat_map(|&size| (0..size).map(|token| token == 0)),
        ))?;
        assert_all_close(&run(&[packed], recompute)?, &expected, 1e-11, "packed");
    }
    assert!(Model::can_pack(&ModelConfig::from_json(&hybrid(VOCAB).to_string())?, &device)?);
    Ok(())
}

#[test]
fn a_model_refuses_at_build_a_layer_that_mixes_tokens() -> Result<()> {
    for (layer, cause) in [
        (json!({"type": "softmin", "dim": 1}), "a reduction from [2, 4, 4] to [2, 1, 4] mixes tokens"),
        (json!({"type": "batch_norm", "num_features": 4}), "`batch_norm` would not decode"),
        (json!({"type": "prelu", "num_parameters": 4}), "`prelu` would not decode"),
        (
            json!({"type": "conv1d", "in_channels": 4, "out_channels": 4, "kernel_size": 1}),
            "`conv1d` would not decode",
        ),
        (json!({"type": "zero_pad", "padding": [0, 0, -1, 1]}), "`zero_pad` would not decode"),
    ] {
        let config =
            json!({"vocab": 5, "context": 8, "width": 4, "layers": 1, "block": {"attention": layer}});
        let mut model = model(&config, DType::F32, &cpu());
        assert_refused(model.build([2, 4]), cause);
        assert_refused(model.build(Build::evaluation([1, 1])), "can't build `blocks.0.attention`");
    }
    Ok(())
}
