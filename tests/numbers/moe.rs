//! What a router reports, and how it learns.

use mila::nn::{Build, Moe, MoeConfig, RouterStats};
use mila::prelude::*;
use ndarray::{Array1, Array2};

use crate::common::*;
use crate::reference::{Rows, softmax, top};

/// Four experts, with a router whose logits are its input.
fn transparent(top_k: usize, balance_loss: f64, device: &Device) -> Moe {
    let mut config = MoeConfig::new(4, 7, 4, top_k);
    config.balance_loss = balance_loss;
    let moe = Moe::declare(config, device).unwrap();
    randomise(&moe, DType::F32);
    let identity = Tensor::from_array(&Array2::<f32>::eye(4), device).unwrap();
    moe.get_parameter("router.weight").unwrap().bind(identity).unwrap();
    moe
}

/// A forward and a backward pass over `batch` sequences, in a poisoned workspace.
fn pass(moe: &mut Moe, logits: &[f64], batch: usize, device: &Device) -> RouterStats {
    let input = tensor(logits, [batch, logits.len() / 4 / batch, 4], DType::F32, device);
    let mut output = moe.build(Build::training(input.shape()).poisoned()).unwrap().new_output().unwrap();
    moe.forward(&input, &mut output).unwrap();
    moe.backward(&input, &output, Gradient::Overwrite(&mut input.clone())).unwrap();
    moe.take_stats().unwrap()
}

fn gradient(moe: &Moe, name: &str) -> Vec<f64> {
    moe.get_parameter(name).unwrap().grad().unwrap().to_vec().unwrap()
}

#[test]
fn the_balance_loss_is_top_k_when_even_and_the_experts_when_collapsed() {
    let device = cpu();
    let even =
        pass(&mut transparent(2, 0.01, &device), &[3.0, 2.0, 0.0, 0.0, 0.0, 0.0, 3.0, 2.0], 1, &device);
    let collapsed = pass(&mut transparent(2, 0.01, &device), &[20.0, 19.0, 0.0, 0.0].repeat(5), 1, &device);
    assert_close(&[even.balance_loss, collapsed.balance_loss], &[2.0, 4.0], 1e-6, "balance");
    assert_eq!([even.load, collapsed.load], [[0.25; 4], [0.5, 0.5, 0.0, 0.0]]);
}

#[test]
fn the_metrics_are_means_over_sequences() {
    let batch = 3;
    let length = 5;
    let logits = noise("logits", batch * length * 4, 2.0);
    let mut balance = 0.0;
    let mut z = 0.0;
    let mut load = Array1::zeros(4);
    for sequence in logits.chunks(length * 4) {
        let mut chosen = Array1::<f64>::zeros(4);
        let mut mass = Array1::zeros(4);
        for row in Rows::from_shape_vec((length, 4), sequence.to_vec()).unwrap().rows() {
            for expert in top(&softmax(row), 2) {
                chosen[expert] += 1.0 / length as f64;
            }
            mass += &(softmax(row) / length as f64);
            z += row.exp().sum().ln().powi(2) / (batch * length) as f64;
        }
        balance += 4.0 * chosen.dot(&mass) / batch as f64;
        load += &(chosen / (2 * batch) as f64);
    }
    for (isa, device) in every_isa() {
        let stats = pass(&mut transparent(2, 0.01, &device), &logits, batch, &device);
        assert_close(&[stats.balance_loss, stats.z_loss], &[balance, z], 1e-6, isa.name());
        assert_close(&stats.load, &load.to_vec(), 1e-12, isa.name());
    }
}

#[test]
fn a_top_1_router_learns_without_a_balance_loss() {
    let device = cpu();
    let mut moe = transparent(1, 0.0, &device);
    pass(&mut moe, &noise("logits", 36, 1.0), 1, &device);
    assert!(gradient(&moe, "router.weight").iter().all(|grad| grad.abs() > 1e-6));

    let mut normalised = MoeConfig::new(4, 7, 4, 1);
    normalised.normalize = Some(true);
    assert_refused(Moe::new(normalised, &device), "the router would never learn");
}

#[test]
fn an_expert_with_no_token_has_a_gradient_of_exactly_zero() {
    for (isa, device) in every_isa() {
        let mut moe = transparent(2, 0.01, &device);
        pass(&mut moe, &[-1.0, 2.0, -3.0, 1.0].repeat(9), 1, &device);
        for name in ["experts.up", "experts.down"] {
            let grad = gradient(&moe, name);
            let idle: Vec<bool> =
                grad.chunks(grad.len() / 4).map(|own| own.iter().all(|&grad| grad == 0.0)).collect();
            assert!(grad.iter().all(|grad| grad.is_finite()), "{name} on {isa}");
            assert_eq!(idle, [true, false, true, false], "{name} on {isa}");
        }
    }
}
