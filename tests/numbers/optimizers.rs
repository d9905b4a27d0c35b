//! The optimizers, against PyTorch's documented formulas written out.

use mila::nn::{Batch, Depth, Linear, LinearConfig, Optimizer, OptimizerConfig};
use mila::prelude::*;
use serde_json::{Value, json};

use crate::common::*;

/// One element of one parameter, and its moments.
#[derive(Clone, Copy, Default)]
pub struct Element {
    pub value: f64,
    first: f64,
    second: f64,
}

impl Element {
    pub fn update(&mut self, config: &Value, grad: f64, step: i32, lr: f64, decay: f64) {
        let number = |value: &Value| value.as_f64().unwrap();
        if config["type"] == "sgd" {
            self.first = number(&config["momentum"]) * self.first + grad + decay * self.value;
            self.value -= lr * self.first;
        } else {
            let beta1 = number(&config["betas"][0]);
            let beta2 = number(&config["betas"][1]);
            self.first = beta1 * self.first + (1.0 - beta1) * grad;
            self.second = beta2 * self.second + (1.0 - beta2) * grad * grad;
            let mean = self.first / (1.0 - beta1.powi(step));
            let square = self.second / (1.0 - beta2.powi(step));
            self.value -= lr * decay * self.value + lr * mean / (square.sqrt() + number(&config["epsilon"]));
        }
    }
}

pub fn values(module: &dyn Module, name: &str) -> Vec<f64> {
    module.get_parameter(name).unwrap().to_tensor().unwrap().to_vec().unwrap()
}

pub fn elements(module: &dyn Module, name: &str) -> Vec<Element> {
    values(module, name).into_iter().map(|value| Element { value, ..Element::default() }).collect()
}

pub fn optimizer(config: &Value, module: &dyn Module) -> mila::Result<Optimizer> {
    Optimizer::new(&serde_json::from_value::<OptimizerConfig>(config.clone())?, module)
}

/// A layer whose weight is large enough for its update to be split into several tasks.
fn linear(dtype: DType, device: &Device) -> Linear {
    let mut linear = Linear::declare(LinearConfig::new(131, 67), device).unwrap();
    randomise(&linear, dtype);
    linear.build([1, 131]).unwrap();
    linear
}

#[test]
fn updates_follow_the_formulas() {
    let groups = json!([{"match": "*", "lr": 0.3}, {"match": "b*s", "lr": 0.02, "weight_decay": 0.5}]);
    // The config, the clip, and the rate and the decay of the weight and of the bias.
    let table = [
        (
            json!({"type": "adamw", "lr": 0.1, "betas": [0.8, 0.95], "epsilon": 0.01}),
            0.0,
            [(0.1, 0.1), (0.1, 0.0)],
        ),
        (
            json!({"type": "adamw", "betas": [0.9, 0.99], "epsilon": 1e-3, "groups": groups}),
            30.0,
            [(0.3, 0.1), (0.02, 0.5)],
        ),
        (json!({"type": "sgd", "lr": 1.0, "momentum": 0}), 0.0, [(1.0, 0.0), (1.0, 0.0)]),
        (
            json!({"type": "sgd", "lr": 0.1, "momentum": 0.7, "weight_decay": 0.2}),
            30.0,
            [(0.1, 0.2), (0.1, 0.0)],
        ),
    ];
    let paths = every_isa().map(|(_, device)| (device, DType::F32, 2e-6));
    for (device, dtype, tolerance) in paths.chain([(cpu(), DType::F64, 1e-13)]) {
        for (config, clip, settings) in &table {
            let linear = linear(dtype, &device);
            let names = ["weight", "bias"];
            let label = format!("{config} in {dtype}");
            let mut optimizer = optimizer(config, &linear).unwrap().with_clip(*clip).unwrap();
            let mut expected = names.map(|name| elements(&linear, name));
            // The first norm is below the clip, and the others are above it.
            for (step, scale, factor) in [(1, 0.1, 0.5), (2, 1.0, 1.0), (3, 0.5, 0.25)] {
                let grads = [0, 1].map(|i| noise(&format!("{i} {step}"), expected[i].len(), scale));
                let norm = grads.iter().flatten().map(|grad| grad * grad).sum::<f64>().sqrt();
                let kept = if *clip > 0.0 { (clip / (norm + 1e-6)).min(1.0) } else { 1.0 };
                for (i, (_, parameter)) in linear.named_parameters(Depth::All).iter().enumerate() {
                    let grad = tensor(&grads[i], parameter.spec().shape, dtype, &device);
                    parameter.grad_mut().unwrap().add_scaled(&grad, 1.0).unwrap();
                    for (element, grad) in expected[i].iter_mut().zip(&grads[i]) {
                        element.update(config, grad * kept, step, settings[i].0 * factor, settings[i].1);
                    }
                }
                optimizer.step_scaled(factor).unwrap();
                assert_close(&[optimizer.grad_norm().unwrap()], &[norm], tolerance, &label);
            }
            for (name, expected) in names.iter().zip(expected) {
                let expected: Vec<f64> = expected.iter().map(|element| element.value).collect();
                assert_close(&values(&linear, name), &expected, tolerance, &label);
            }
        }
    }
}

#[test]
fn a_tied_table_is_updated_once_with_the_summed_gradient() {
    let device = cpu();
    let [mut tied, mut untied] = [true, false].map(|tied| {
        let config = json!({"vocab": 7, "context": 5, "width": 8, "layers": 1, "head": {"tied": tied}});
        model(&config, DType::F64, &device)
    });
    let table = tied.get_parameter("embedding.wte").unwrap().to_tensor().unwrap();
    untied.get_parameter("head.weight").unwrap().bind(table).unwrap();
    for model in [&mut tied, &mut untied] {
        model.build([1, 5]).unwrap();
        model.backpropagate(&[Batch::new(&[1, 2, 3, 1, 4], &[2, 3, 1, 4, 0], 5, &device).unwrap()]).unwrap();
    }
    let [input, output] = ["embedding.wte", "head.weight"]
        .map(|name| untied.get_parameter(name).unwrap().grad().unwrap().to_vec::<f64>().unwrap());
    let config = json!({"type": "adamw", "lr": 0.1, "betas": [0.9, 0.99], "epsilon": 0.01});
    let update = |(i, mut element): (usize, Element)| {
        element.update(&config, input[i] + output[i], 1, 0.1, 0.1);
        element.value
    };
    let expected: Vec<f64> = elements(&tied, "embedding.wte").into_iter().enumerate().map(update).collect();
    optimizer(&config, &tied).unwrap().step().unwrap();
    assert_close(&values(&tied, "head.weight"), &expected, 1e-12, "the table");
}

#[test]
fn a_non_finite_gradient_changes_no_weight() {
    for (kind, bad) in [("adamw", f32::NAN), ("adamw", f32::INFINITY), ("muon", f32::NAN)] {
        let linear = linear(DType::F32, &cpu());
        let before = values(&linear, "weight");
        let mut optimizer = optimizer(&json!({"type": kind, "weight_decay": 0.1}), &linear).unwrap();
        linear.get_parameter("bias").unwrap().grad_mut().unwrap().write(&[bad; 67]).unwrap();
        optimizer.step().unwrap();
        assert!(!optimizer.grad_norm().unwrap().is_finite());
        assert_eq!(values(&linear, "weight"), before);
    }
}

#[test]
fn a_group_that_matches_nothing_is_refused() {
    let group = json!({"type": "sgd", "groups": [{"match": "wieght", "lr": 1}]});
    for config in [group, json!({"type": "muon", "exclude": ["wieght"]})] {
        assert_refused(optimizer(&config, &linear(DType::F32, &cpu())), "did you mean `weight`?");
    }
}
