//! Log-probabilities and hidden states, and their backward passes, on a GPU.

use mila::nn::*;
use mila::prelude::*;
use mila::{Mode, Result};
use mila_core::backend::Workspace;
use mila_core::ops::{HeadGrads, HeadOutput, HeadScalar, HeadSpec, Math, Op};
use serde_json::{Value, json};

use crate::common::assert_refused;
use crate::support::{CPU, CUDA, Place, Results, disagreements, in_each_dtype, result};

const SHAPE: [usize; 2] = [2, 19];
const WIDTH: usize = 24;
/// It is not a multiple of 64, so the head takes two GEMMs.
const VOCAB: usize = 71;

fn model(place: &Place, lora: Value) -> Result<Model> {
    // Every token meets every expert, so rounding can't change the choice.
    let moe = json!({"type": "moe", "experts": 3, "top_k": 3, "hidden": 8, "z_loss": 0.1});
    let soft_cap = lora.is_object().then_some(1.5);
    let config = json!({"vocab": VOCAB, "context": 19, "width": WIDTH, "layers": 1, "dropout": 0.1,
        "init": {"std": 0.1}, "head": {"scale": 0.75, "soft_cap": soft_cap}, "lora": lora,
        "block": {"attention": {"heads": 2}, "mlp": moe}});
    let model = Model::declare(serde_json::from_value(config)?, &place.device)?;
    model.init_weights(&InitSpec::new(1))?;
    for (name, parameter) in model.named_parameters(Depth::All) {
        if name.ends_with("lora_b") {
            parameter.bind(place.noise(parameter.spec().shape, DType::F32, &name, 0.125)?)?;
        }
    }
    Ok(model)
}

/// All trainable parameters' gradients in one list, as some of them are zero but for rounding. It clears them.
fn take_gradients(name: &str, model: &Model) -> Result<(String, Vec<f32>)> {
    let mut values = Vec::new();
    for (_, parameter) in model.named_parameters(Depth::All) {
        if !parameter.is_frozen() {
            values.extend(parameter.grad().unwrap().to_vec::<f32>()?);
        }
    }
    model.clear_gradients()?;
    Ok((format!("gradients from {name}"), values))
}

fn run(place: &Place, lora: Value) -> Result<Results> {
    let device = &place.device;
    let mut model = model(place, lora)?;
    model.build(place.build(Build::training(SHAPE)))?;
    let ids = place.ids([39], "ids", VOCAB)?.to_vec::<i32>()?;
    let mut targets = ids[1..].to_vec();
    let mut weights = place.noise(SHAPE, DType::F32, "weights", 1.0)?.to_vec::<f32>()?;
    for token in [0, 5, 20, 36, 37] {
        targets[token] = Batch::IGNORE;
        weights[token] = f32::NAN;
    }
    let mut batch = Batch::new(&ids[..38], &targets, SHAPE[1], device)?;
    batch.separate_examples(&Vec::from_iter((0..38).map(|token| token % 11 == 7)))?;
    let weights = Tensor::from_slice(&weights, SHAPE, device)?;
    let hidden_grad = place.values([SHAPE[0], SHAPE[1], WIDTH], "grad")?;
    let unwritten = || Tensor::from_fn(SHAPE, DType::F32, device, |_| f64::NAN);
    let mut log_probs = unwritten()?;
    let mut hidden = place.poison(hidden_grad.shape())?;

    model.log_probs(&batch, &mut log_probs)?;
    model.log_probs_backward(&batch, &weights)?;
    assert_eq!(log_probs.to_vec::<f32>()?[5].to_bits(), 0, "an unscored target has a log-probability of +0");
    let mut results = vec![result("log_probs", &log_probs), take_gradients("log_probs", &model)?];
    model.hidden_states(&batch, &mut hidden)?;
    model.hidden_states_backward(&batch, &hidden_grad)?;
    results.extend([result("hidden", &hidden), take_gradients("hidden", &model)?]);
    model.log_probs_and_hidden_states(&batch, &mut log_probs, &mut hidden)?;
    model.log_probs_and_hidden_states_backward(&batch, &weights, &hidden_grad)?;
    results.push(take_gradients("both", &model)?);
    results.push(("aux_loss".into(), vec![model.take_metrics()?.aux_loss as f32]));

    model.build(place.build(Build::evaluation(SHAPE)))?;
    let mut log_probs = unwritten()?;
    model.log_probs(&batch, &mut log_probs)?;
    results.push(result("log_probs in evaluation", &log_probs));
    Ok(results)
}

in_each_dtype!(follow_the_cpu, |dtype| {
    let lora = json!({"rank": 3, "alpha": 2, "dropout": 0.25, "targets": ["head", "q_proj"]});
    [Value::Null, lora].map(|lora| disagreements(dtype, |place| run(place, lora.clone()))).concat()
});

#[test]
#[ignore = "needs CUDA"]
fn tensors_of_another_device_are_refused() -> Result<()> {
    let place = Place { device: CUDA.clone(), arithmetic: DType::F32, dtype: DType::F32 };
    let mut model = model(&place, Value::Null)?;
    model.build(place.build(Build::training([1, 3])))?;
    let batch = Batch::new(&[1, 2, 3], &[2, 3, 4], 3, &CUDA)?;
    let mut on_cpu = Tensor::zeros([1, 3], DType::F32, &CPU)?;
    let mut on_gpu = on_cpu.to(&CUDA, DType::F32)?;
    assert_refused(model.log_probs(&batch, &mut on_cpu), "`log_probs` must be f32 on the model's device");
    assert_refused(model.log_probs(&Batch::new(&[1; 3], &[2; 3], 3, &CPU)?, &mut on_gpu), "input is on cpu");
    model.log_probs(&batch, &mut on_gpu)?;
    assert_refused(model.log_probs_backward(&batch, &on_cpu), "`weights` must be f32 on the model's device");
    Ok(())
}

/// The logits are too many for one chunk, so the second chunk must find its own weights and log-probabilities.
#[test]
#[ignore = "needs CUDA"]
fn large_batches_take_two_chunks() {
    let faults = disagreements(DType::BF16, |place| {
        let rows = 3901;
        let spec = HeadSpec { width: 8, vocab: 70_001, soft_cap: None, math: Math::default(), teacher: None };
        let input = place.values([rows, spec.width], "input")?;
        let table = Weights::Dense(place.noise([spec.vocab, spec.width], DType::F32, "table", 0.5)?);
        // Few rows are scored, to keep the emulator's time down.
        let target = |row: usize| if row.is_multiple_of(39) { (17 * row) as f64 } else { -1.0 };
        let targets = Tensor::from_fn([rows], DType::I32, &place.device, target)?;
        let weights = place.noise([rows], DType::F32, "weights", 1.0)?;
        let mut log_probs = Tensor::from_fn([rows], DType::F32, &place.device, |_| f64::NAN)?;
        let mut input_grad = place.poison(input.shape())?;

        let mut op = Op::new(spec);
        let mut workspace = Workspace::new(&place.device, place.arithmetic, Mode::Training, true);
        op.build(input.shape(), &mut workspace)?;
        workspace.finish(false)?;
        let grads =
            HeadGrads { of: HeadScalar::WeightedLogProbs(&weights), weight: None, input: &mut input_grad };
        op.get()?.run(&input, &table, &targets, HeadOutput::LogProbs(&mut log_probs), Some(grads), None)?;
        Ok(vec![result("log_probs", &log_probs), result("input gradient", &input_grad)])
    });
    assert_eq!(faults, [""; 0]);
}
