//! The fused head and cross-entropy, and a step's division into micro-batches.

use mila::nn::{Batch, Build, Depth, Metrics, Model, Optimizer};
use mila::prelude::*;
use serde_json::{Value, json};

use crate::common::*;
use crate::reference::{Rows, softmax};

/// One step over `sizes` sequences at a time, from cleared gradients.
fn step(
    model: &mut Model,
    ids: &[i32],
    targets: &[i32],
    sizes: &[usize],
    device: &Device,
) -> (Metrics, Values) {
    let length = ids.len() / sizes.iter().sum::<usize>();
    let mut end = 0;
    model.build(Build::training([*sizes.iter().max().unwrap(), length]).poisoned()).unwrap();
    model.clear_gradients().unwrap();
    model.seek_dropout(5, 0);
    let batch = |size: &usize| {
        let rows = end..end + size * length;
        end = rows.end;
        Batch::new(&ids[rows.clone()], &targets[rows], length, device).unwrap()
    };
    model.backpropagate(&sizes.iter().map(batch).collect::<Vec<_>>()).unwrap();
    (model.take_metrics().unwrap().clone(), gradients(model))
}

#[test]
fn the_fused_loss_is_the_cross_entropy_of_the_logits() {
    // More rows than the 512 that one chunk has at this vocabulary.
    let device = cpu();
    let shape @ [batch, length] = [23, 25];
    let vocab = 521;
    let ids = random_ids("ids", batch * length, vocab);
    let mut targets = random_ids("targets", batch * length, vocab);
    for target in targets.iter_mut().step_by(7) {
        *target = Batch::IGNORE;
    }
    let scored = targets.iter().filter(|&&target| target >= 0).count();
    for head in [json!({"tied": true}), json!({"tied": false}), json!({"soft_cap": 1.5, "scale": 2})] {
        let config = json!({"vocab": vocab, "context": length, "width": 20, "layers": 1, "head": head});
        let mut plain = model(&config, DType::F64, &device);
        let input = Tensor::from_slice(&ids, shape, &device).unwrap();
        let mut logits = plain.build(shape).unwrap().new_output().unwrap();
        plain.forward(&input, &mut logits).unwrap();
        let mut rows = Rows::from_shape_vec((ids.len(), vocab), logits.to_vec().unwrap()).unwrap();
        let mut loss = 0.0;
        for (mut row, &target) in rows.rows_mut().into_iter().zip(&targets) {
            let mut slope = softmax(row.view());
            if let Ok(target) = usize::try_from(target) {
                loss -= slope[target].ln() / scored as f64;
                slope[target] -= 1.0;
            } else {
                slope.fill(0.0);
            }
            row.assign(&(slope / scored as f64));
        }
        logits.write(rows.as_slice().unwrap()).unwrap();
        plain.backward(&input, &logits).unwrap();

        let paths = every_isa().map(|(isa, device)| (isa.name(), device, DType::F32, 2e-5));
        for (name, device, dtype, tolerance) in paths.chain([("f64", cpu(), DType::F64, 1e-12)]) {
            let mut fused = model(&config, dtype, &device);
            let (metrics, grads) = step(&mut fused, &ids, &targets, &[batch], &device);
            assert_all_close(&grads, &gradients(&plain), tolerance, name);
            fused.build(Build::evaluation(shape).poisoned()).unwrap();
            fused.evaluate(&Batch::new(&ids, &targets, length, &device).unwrap()).unwrap();
            assert_close(&[metrics.loss, fused.take_metrics().unwrap().loss], &[loss; 2], tolerance, name);
            assert_eq!(metrics.tokens, scored);
        }
    }
}

/// A model with dropout, and with MoE in two of its three layers.
fn mixed() -> Value {
    json!({
        "vocab": VOCAB, "context": 8, "width": 8, "layers": 3, "dropout": 0.2,
        "overrides": [{"layers": [0, 2], "mlp": {"type": "moe", "hidden": 5, "balance_loss": 0.6, "z_loss": 0.2}}]
    })
}

/// Sequences of 8, of which only the first `counts` targets are scored.
fn masked(counts: &[usize]) -> (Vec<i32>, Vec<i32>) {
    let ids = random_ids("ids", 8 * counts.len(), VOCAB);
    let mut targets = random_ids("next", 8 * counts.len(), VOCAB);
    for (row, &count) in targets.chunks_mut(8).zip(counts) {
        row[count..].fill(Batch::IGNORE);
    }
    (ids, targets)
}

/// Every number in `metrics`, in one list.
fn flattened(metrics: &Metrics) -> Vec<f64> {
    let routers = metrics
        .routers
        .iter()
        .flat_map(|router| [&[router.balance_loss, router.z_loss], &router.load[..]].concat());
    [metrics.loss, metrics.aux_loss, metrics.tokens as f64].into_iter().chain(routers).collect()
}

#[test]
fn splitting_a_batch_changes_no_loss_and_no_gradient() {
    let device = cpu();
    let (ids, targets) = masked(&[1, 7, 0, 8, 3]);
    let mut model = model(&mixed(), DType::F64, &device);
    let (joint, expected) = step(&mut model, &ids, &targets, &[5], &device);
    assert_eq!((joint.tokens, joint.routers.len()), (19, 2));
    for sizes in [&[1, 1, 1, 1, 1][..], &[1, 4], &[2, 1, 2]] {
        let (metrics, grads) = step(&mut model, &ids, &targets, sizes, &device);
        assert_all_close(&grads, &expected, 1e-12, &format!("{sizes:?}"));
        assert_close(&flattened(&metrics), &flattened(&joint), 1e-13, &format!("{sizes:?}"));
    }
}

#[test]
fn masked_batches_and_padding_add_nothing() {
    let device = cpu();
    let (mut ids, targets) = masked(&[5, 0]);
    let mut model = model(&mixed(), DType::F64, &device);
    let (alone, expected) = step(&mut model, &ids[..8], &targets[..8], &[1], &device);
    ids[5..].fill(0);
    for sizes in [&[1, 1][..], &[2]] {
        let (metrics, grads) = step(&mut model, &ids, &targets, sizes, &device);
        assert_all_close(&grads, &expected, 1e-12, "gradient");
        assert_close(&flattened(&metrics), &flattened(&alone), 1e-13, "metrics");
    }
    let (metrics, grads) = step(&mut model, &ids[8..], &targets[8..], &[1], &device);
    assert!(
        flattened(&metrics).iter().chain(grads.iter().flat_map(|grad| &grad.1)).all(|&value| value == 0.0)
    );
}

#[test]
fn the_reported_loss_leaves_out_the_routers() {
    let device = cpu();
    let (ids, targets) = masked(&[8, 6]);
    let mut config = mixed();
    let weighted = step(&mut model(&config, DType::F64, &device), &ids, &targets, &[2], &device).0;
    config["overrides"][0]["mlp"] = json!({"type": "moe", "hidden": 5, "balance_loss": 0});
    let unweighted = step(&mut model(&config, DType::F64, &device), &ids, &targets, &[2], &device).0;
    assert_eq!((weighted.loss, unweighted.aux_loss), (unweighted.loss, 0.0));
    let mean =
        weighted.routers.iter().map(|router| 0.6 * router.balance_loss + 0.2 * router.z_loss).sum::<f64>()
            / 2.0;
    assert_close(&[weighted.aux_loss], &[mean], 1e-13, "aux_loss");
}

#[test]
fn every_parameter_of_every_recipe_gets_a_gradient() {
    let ids = random_ids("ids", 64, VOCAB);
    let targets = random_ids("targets", 64, VOCAB);
    for (isa, device) in every_isa() {
        for (path, recipe) in recipes() {
            // From the recipe's own initial values.
            let mut model = Model::new(serde_json::from_value(small(&recipe, 16)).unwrap(), &device).unwrap();
            // A matrix of zeros passes no gradient on until it has moved: first the head, then the branches' outputs.
            for _ in 0..if recipe.model.init.zero_outputs { 2 } else { 0 } {
                step(&mut model, &ids, &targets, &[4], &device);
                Optimizer::new(&recipe.train.optimizer, &model).unwrap().step().unwrap();
            }
            for (name, grad) in step(&mut model, &ids, &targets, &[4], &device).1 {
                let alive =
                    grad.iter().all(|value| value.is_finite()) && grad.iter().any(|&value| value != 0.0);
                assert!(alive, "{name} of {path:?} on {isa}");
            }
        }
    }
}

#[test]
fn zero_outputs_are_the_residual_projections_and_an_untied_head() {
    let mut config = mixed();
    config["init"] = json!({"zero_outputs": true});
    config["layers"] = 2.into();
    config["overrides"][0]["layers"] = json!([1]);
    let branches =
        ["0.attention.out.weight", "0.mlp.down.weight", "1.attention.out.weight", "1.mlp.experts.down"];
    let drawn = json!({"type": "normal", "std": 1});
    for (head, zero) in
        [(json!({"tied": false}), true), (json!({}), false), (json!({"tied": false, "init": drawn}), false)]
    {
        config["head"] = head;
        let model = Model::new(serde_json::from_value(config.clone()).unwrap(), &cpu()).unwrap();
        let mut zeros = model.named_parameters(Depth::All);
        zeros.retain(|(_, parameter)| {
            parameter.spec().shape.len() > 1
                && parameter.to_tensor().unwrap().to_vec::<f32>().unwrap().iter().all(|&value| value == 0.0)
        });
        let expected =
            branches.iter().map(|name| format!("blocks.{name}")).chain(zero.then(|| "head.weight".into()));
        assert_eq!(Vec::from_iter(zeros.into_iter().map(|parameter| parameter.0)), Vec::from_iter(expected));
    }
}

#[test]
fn bad_batches_are_refused() {
    let device = cpu();
    let mut model = model(&mixed(), DType::F32, &device);
    model.build([1, 2]).unwrap();
    let table: [(&[i32], &[i32], &str); 5] = [
        (&[1, 2], &[1, 37], "target id 37 is out of range"),
        (&[1, 37], &[1, 2], "token id 37 is out of range"),
        (&[1, 2], &[1], "not whole sequences"),
        (&[1, 2, 3], &[1, 2, 3], "not whole sequences"),
        (&[1; 4], &[1; 4], "larger than"),
    ];
    for (ids, targets, cause) in table {
        assert_refused(
            Batch::new(ids, targets, 2, &device).and_then(|batch| model.backpropagate(&[batch])),
            cause,
        );
    }
}
