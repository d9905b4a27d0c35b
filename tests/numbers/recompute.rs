//! Activation checkpointing, which runs each block again in the backward pass, changes the memory and nothing else.

use mila::nn::{Batch, Block, BlockConfig, Build, Model};
use mila::prelude::*;
use serde_json::json;

use crate::common::*;

/// Every layer that saves something, draws something or counts something.
fn busy(layers: usize, device: &Device) -> Model {
    let config = json!({
        "vocab": VOCAB, "context": 70, "width": 12, "layers": layers, "dropout": 0.2,
        "block": {"attention": {"heads": 2, "rope": true, "qk_norm": true}},
        "overrides": [{"layers": {"every": 2}, "mlp": {"type": "moe", "hidden": 5, "shared_hidden": 3, "z_loss": 0.2}},
                      {"layers": [2], "attention": null, "dropout": 0}, {"layers": [3], "dropout": 0}]
    });
    model(&config, DType::F32, device)
}

#[test]
fn a_model_gives_the_same_bits() {
    for (isa, device) in every_isa() {
        let batches = [3, 2].map(|size| {
            let [ids, targets] = ["ids", "targets"].map(|label| random_ids(label, size * 67, VOCAB));
            Batch::new(&ids, &targets, 67, &device).unwrap()
        });
        let [plain, recomputed] = [false, true].map(|recompute| {
            let mut model = busy(4, &device);
            model.build(Build::training([3, 70]).seed(1).poisoned().recompute(recompute)).unwrap();
            for _ in 0..2 {
                model.backpropagate(&batches).unwrap();
            }
            (model.take_metrics().unwrap().clone(), gradients(&model))
        });
        assert_eq!(plain.0, recomputed.0, "{isa}");
        assert!(plain.0.aux_loss > 0.0 && plain.1 == recomputed.1, "{isa}");
    }
}

/// Outside a model each dropout counts the sequences for itself, which a repeat must not add to.
#[test]
fn a_lone_block_draws_the_same_masks() {
    let device = cpu();
    let shape = [2, 5, 8];
    let [input, output_grad] =
        ["input", "grad"].map(|label| tensor(&noise(label, 80, 1.0), shape, DType::F32, &device));
    let [plain, recomputed] = [false, true].map(|recompute| {
        let mut config = BlockConfig::new(8);
        config.dropout = Some(0.5);
        let mut block = Block::declare(config, &device).unwrap();
        randomise(&block, DType::F32);
        let plan = block.build(Build::training(shape).seed(1).poisoned().recompute(recompute)).unwrap();
        let mut output = plan.new_output().unwrap();
        let mut input_grad = input.clone();
        for _ in 0..2 {
            block.forward(&input, &mut output).unwrap();
            block.backward(&input, &output_grad, Gradient::Add(&mut input_grad)).unwrap();
        }
        ([output, input_grad].map(|tensor| tensor.to_vec::<f32>().unwrap()), gradients(&block))
    });
    assert!(plain == recomputed);
}

#[test]
fn each_further_block_costs_only_its_input() {
    let bytes = |layers, build: Build| {
        let config = json!({"vocab": VOCAB, "context": 64, "width": 16, "layers": layers});
        model(&config, DType::F32, &cpu()).estimate(build).unwrap().workspace_bytes
    };
    let [training, evaluation] = [Build::training([2, 64]), Build::evaluation([2, 64])];
    let recomputing = training.clone().recompute(true);
    let input = 2 * 64 * 16 * size_of::<f32>();
    assert_eq!(bytes(7, recomputing.clone()) - bytes(2, recomputing), 5 * input);
    assert!(bytes(7, training.clone()) - bytes(2, training) > 5 * 10 * input);
    assert_eq!(bytes(7, evaluation.clone().recompute(true)), bytes(7, evaluation));
}
