//! Muon, against its formula written out and against PyTorch's results.

use mila::nn::{Depth, Linear, LinearConfig, Model};
use mila::prelude::*;
use ndarray::Array2;
use serde_json::{Value, json};

use crate::common::*;
use crate::optimizers::{elements, optimizer, values};

fn orthogonalised(matrix: Array2<f64>, iterations: usize) -> Array2<f64> {
    let mut x = &matrix / matrix.pow2().sum().sqrt().max(1e-7);
    for _ in 0..iterations {
        let cubed = x.dot(&x.t()).dot(&x);
        let fifth = x.dot(&x.t()).dot(&cubed);
        x = 3.4445 * x - 4.775 * cubed + 2.0315 * fifth;
    }
    x
}

/// A model with tall, wide and square matrices, some large enough for several tasks, and stacks of tall and wide ones.
fn sparse_model(dtype: DType, device: &Device) -> Model {
    let config = json!({
        "vocab": 11, "context": 5, "width": 34, "layers": 2, "head": {"tied": false},
        "block": {"attention": {"heads": 2}, "mlp": {"hidden": 251}},
        "overrides": [{"layers": [1], "mlp": {"type": "moe", "experts": 3, "hidden": 19, "shared_hidden": 1}}]
    });
    let mut model = model(&config, dtype, device);
    model.build([1, 5]).unwrap();
    model
}

/// The steps' gradient scales and rate factors. Only the first gradient is within the clip.
const STEPS: [(f64, f64); 3] = [(0.1, 0.5), (1.0, 1.0), (0.5, 0.25)];
const CLIP: f64 = 30.0;

/// The first expert never gets a token, and the last one's gradient is far the smallest.
fn gradient(name: &str, count: usize, step: usize) -> Vec<f64> {
    let mut grad = noise(&format!("{name} {step}"), count, STEPS[step].0);
    if name.contains("experts") {
        grad[..count / 3].fill(0.0);
        for value in &mut grad[2 * count / 3..] {
            *value /= 1024.0;
        }
    }
    grad
}

fn settings(iterations: usize) -> Value {
    json!({
        "type": "muon", "lr": 0.2, "momentum": 0.8, "iterations": iterations, "weight_decay": 0.3, "adamw_lr": 0.05,
        "betas": [0.7, 0.9], "epsilon": 0.01, "exclude": ["*0.attention.qkv.*"],
        "groups": [{"match": "*.down*", "lr": 0.4}, {"match": "head.*", "lr": 0.1, "weight_decay": 0}]
    })
}

/// Each parameter after the steps.
fn trained(config: &Value, dtype: DType, device: &Device) -> Values {
    let model = sparse_model(dtype, device);
    let mut optimizer = optimizer(config, &model).unwrap().with_clip(CLIP).unwrap();
    let parameters = model.named_parameters(Depth::All);
    for (step, (_, factor)) in STEPS.into_iter().enumerate() {
        for (name, parameter) in &parameters {
            let shape = parameter.spec().shape;
            let grad = tensor(&gradient(name, shape.elements(), step), shape, dtype, device);
            parameter.grad_mut().unwrap().add_scaled(&grad, 1.0).unwrap();
        }
        optimizer.step_scaled(factor).unwrap();
    }
    parameters.into_iter().map(|(name, _)| (name.clone(), values(&model, &name))).collect()
}

fn expected(iterations: usize) -> Values {
    let model = sparse_model(DType::F64, &cpu());
    let config = settings(iterations);
    let shapes = Vec::from_iter(
        model
            .named_parameters(Depth::All)
            .into_iter()
            .map(|(name, parameter)| (name, parameter.spec().shape)),
    );
    let kept = [0, 1, 2].map(|step| {
        let grads = shapes.iter().flat_map(|(name, shape)| gradient(name, shape.elements(), step));
        (CLIP / (grads.map(|grad| grad * grad).sum::<f64>().sqrt() + 1e-6)).min(1.0)
    });
    assert!(kept[0] == 1.0 && kept[1] < 1.0);
    let follow = |(name, shape): (String, Shape)| {
        let hidden = shape.len() > 1
            && !["embedding", "head", "router", "0.attention.qkv"].iter().any(|part| name.contains(part));
        let (lr, decay) = match (&*name, if shape.len() > 1 { 0.3 } else { 0.0 }) {
            ("head.weight", _) => (0.1, 0.0),
            (_, decay) if name.contains(".down") => (0.4, decay),
            (_, decay) => (if hidden { 0.2 } else { 0.05 }, decay),
        };
        let mut elements = elements(&model, &name);
        let mut moment = vec![0.0; shape.elements()];
        for (step, (_, factor)) in STEPS.into_iter().enumerate() {
            let lr = lr * factor;
            let grads = gradient(&name, shape.elements(), step);
            let mut direction = Vec::new();
            for ((element, moment), grad) in elements.iter_mut().zip(&mut moment).zip(grads) {
                if hidden {
                    *moment = 0.8 * *moment + 0.2 * grad * kept[step];
                    direction.push(0.8 * *moment + 0.2 * grad * kept[step]);
                } else {
                    element.update(&config, grad * kept[step], step as i32 + 1, lr, decay);
                }
            }
            let [.., rows, cols] = *shape else { continue };
            let each = |matrix: &[f64]| {
                orthogonalised(Array2::from_shape_vec((rows, cols), matrix.into()).unwrap(), iterations)
            };
            for (element, update) in elements.iter_mut().zip(direction.chunks(rows * cols).flat_map(each)) {
                element.value -=
                    lr * (decay * element.value + (rows as f64 / cols as f64).max(1.0).sqrt() * update);
            }
        }
        (name, elements.iter().map(|element| element.value).collect())
    };
    shapes.into_iter().map(follow).collect()
}

#[test]
fn updates_follow_the_formula() {
    // The result ends in one of two buffers, by the count's parity.
    for iterations in [5, 2] {
        let config = settings(iterations);
        let expected = expected(iterations);
        assert_all_close(&trained(&config, DType::F64, &cpu()), &expected, 1e-12, "f64");
        for (isa, device) in every_isa() {
            assert_all_close(&trained(&config, DType::F32, &device), &expected, 2e-5, isa.name());
        }
    }
}

#[test]
fn the_thread_count_changes_no_bit() {
    let [one, others @ ..] = [1, 2, 7].map(|count| trained(&settings(5), DType::F32, &threads(count)));
    assert!(others.iter().all(|other| *other == one));
}

/// From `torch.optim.Muon(lr=0.5, momentum=0.8, weight_decay=0.3)` in PyTorch 2.13, which iterates in bf16.
#[test]
fn two_steps_match_pytorch() {
    let grads = [[3.0, -1.0, 0.5, 2.0, -2.0, 1.0], [-1.0, 4.0, 2.0, 0.5, 1.0, -3.0]];
    let table = [
        ([2, 3], [-0.1647, -0.2633, 0.0227, -0.0424, 0.3462, 0.3776]),
        ([3, 2], [-0.0637, -0.0987, -0.6537, -0.3687, 0.2132, 0.319]),
    ];
    for ([outputs, inputs], expected) in table {
        let mut linear =
            Linear::declare(LinearConfig::new(inputs, outputs).with_bias(false), &cpu()).unwrap();
        linear.set_weights(&[&[0.25f32; 6]]).unwrap();
        linear.build([1, inputs]).unwrap();
        let config = json!({"type": "muon", "lr": 0.5, "momentum": 0.8, "weight_decay": 0.3});
        let mut optimizer = optimizer(&config, &linear).unwrap();
        for grad in grads {
            linear.get_parameter("weight").unwrap().grad_mut().unwrap().write::<f32>(&grad).unwrap();
            optimizer.step().unwrap();
        }
        assert_close(&values(&linear, "weight"), &expected, 5e-2, &format!("{outputs} x {inputs}"));
    }
}
