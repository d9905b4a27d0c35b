//! Log-probabilities and hidden states, from which users make losses of their own, and their backward passes.

use mila::Result;
use mila::nn::{Batch, Build, Counts, Metrics, Model};
use mila::prelude::*;
use serde_json::{Value, json};

use crate::common::*;
use crate::reference::{Rows, softmax};

/// More rows than the 512 that one chunk of the head has at this vocabulary.
const SHAPE: [usize; 2] = [23, 25];
const TOKENS: usize = SHAPE[0] * SHAPE[1];
const LARGE_VOCAB: usize = 521;
const WIDTH: usize = 20;

/// A one-layer model, with the keys of `changes` added.
fn config(changes: Value) -> Value {
    let mut config = json!({"vocab": LARGE_VOCAB, "context": SHAPE[1], "width": WIDTH, "layers": 1});
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn moe() -> Value {
    json!({"mlp": {"type": "moe", "hidden": 5, "balance_loss": 0.6, "z_loss": 0.2}})
}

/// Ids and targets. Every seventh target is not scored, and the second sequence is all padding.
fn tokens() -> (Vec<i32>, Vec<i32>) {
    let mut targets = random_ids("targets", TOKENS, LARGE_VOCAB);
    for target in targets.iter_mut().step_by(7) {
        *target = Batch::IGNORE;
    }
    targets[SHAPE[1]..2 * SHAPE[1]].fill(Batch::IGNORE);
    (random_ids("ids", TOKENS, LARGE_VOCAB), targets)
}

/// `weight(token)` for each token that is scored, and NaN for the others.
fn weights(batch: &Batch, dtype: DType, weight: impl Fn(usize) -> f64) -> Result<Tensor> {
    let targets = batch.targets().to_vec::<i32>()?;
    let value = |token: usize| if targets[token] < 0 { f64::NAN } else { weight(token) };
    Tensor::from_fn(batch.ids().shape(), dtype, batch.ids().device(), value)
}

/// An output with room to spare, which shows any element that is left unwritten.
fn unwritten(elements: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::from_fn([elements + 3], dtype, device, |_| f64::NAN)
}

/// The log-probabilities, and then the gradients for random weights.
fn weighted_pass(config: &Value, dtype: DType, device: &Device) -> Result<Values> {
    let (ids, targets) = tokens();
    let batch = Batch::new(&ids, &targets, SHAPE[1], device)?;
    let mut model = model(config, dtype, device);
    model.build(Build::training(SHAPE).poisoned())?;
    let mut log_probs = unwritten(TOKENS, dtype, device)?;
    model.log_probs(&batch, &mut log_probs)?;
    assert_eq!(*log_probs.shape(), SHAPE);
    let random = noise("weights", TOKENS, 1.0);
    model.log_probs_backward(&batch, &weights(&batch, dtype, |token| random[token])?)?;
    let mut values = vec![("log_probs".into(), log_probs.to_vec()?)];
    values.extend(gradients(&model));

    model.build(Build::evaluation(SHAPE).poisoned())?;
    let mut log_probs = unwritten(TOKENS, dtype, device)?;
    model.log_probs(&batch, &mut log_probs)?;
    values.push(("log_probs in evaluation".into(), log_probs.to_vec()?));
    Ok(values)
}

#[test]
fn log_probs_and_their_gradients_are_those_of_the_full_logits() -> Result<()> {
    let device = cpu();
    let (ids, targets) = tokens();
    let random = noise("weights", TOKENS, 1.0);
    for head in [json!({"tied": true}), json!({"tied": false, "soft_cap": 1.5, "scale": 2})] {
        let config = config(json!({"head": head}));
        let mut plain = model(&config, DType::F64, &device);
        let input = Tensor::from_slice(&ids, SHAPE, &device)?;
        let mut logits = plain.build(SHAPE)?.new_output()?;
        plain.forward(&input, &mut logits)?;
        let mut rows = Rows::from_shape_vec((TOKENS, LARGE_VOCAB), logits.to_vec()?)?;
        let mut log_probs = vec![0.0; TOKENS];
        for (token, mut row) in rows.rows_mut().into_iter().enumerate() {
            let probabilities = softmax(row.view());
            row.fill(0.0);
            if let Ok(target) = usize::try_from(targets[token]) {
                log_probs[token] = probabilities[target].ln();
                row.scaled_add(-random[token], &probabilities);
                row[target] += random[token];
            }
        }
        logits.write(rows.as_slice().unwrap())?;
        plain.backward(&input, &logits)?;
        let mut expected = vec![("log_probs".into(), log_probs.clone())];
        expected.extend(gradients(&plain));
        expected.push(("log_probs in evaluation".into(), log_probs));

        let paths = every_isa().map(|(isa, device)| (isa.name(), device, DType::F32, 2e-5));
        for (name, device, dtype, tolerance) in paths.chain([("f64", cpu(), DType::F64, 1e-12)]) {
            let got = weighted_pass(&config, dtype, &device)?;
            assert_all_close(&got, &expected, tolerance, name);
            assert_eq!(got[0].1[7].to_bits(), 0, "an unscored target has a log-probability of +0");
        }
    }
    Ok(())
}

/// A step of two micro-batches of packed examples, with `pass` run on each. It gives the metrics and the gradients.
fn step(
    config: &Value,
    recompute: bool,
    mut pass: impl FnMut(&mut Model, &Batch) -> Result<()>,
) -> Result<(Metrics, Values)> {
    let device = cpu();
    let (ids, targets) = tokens();
    let mut model = model(config, DType::F32, &device);
    model.build(Build::training([3, SHAPE[1]]).recompute(recompute).poisoned())?;
    model.seek_dropout(5, 11);
    let mut batches = Vec::new();
    for tokens in [0..75, 75..125] {
        let mut batch = Batch::new(&ids[tokens.clone()], &targets[tokens.clone()], SHAPE[1], &device)?;
        batch.separate_examples(&Vec::from_iter(tokens.map(|token| token % 9 == 4)))?;
        batches.push(batch);
    }
    let counts = Counts::of(&batches);
    for batch in &mut batches {
        batch.set_step_counts(counts);
        pass(&mut model, batch)?;
    }
    Ok((model.take_metrics()?.clone(), gradients(&model)))
}

#[test]
fn equal_weights_give_the_bits_of_the_next_token_loss() -> Result<()> {
    let lora = json!({"rank": 3, "dropout": 0.3, "targets": ["head", "q_proj"]});
    let cases = [
        json!({"dropout": 0.2, "layers": 2, "block": moe(), "head": {"scale": 0.7}}),
        json!({"lora": lora, "head": {"tied": false, "soft_cap": 1.5}}),
        json!({"lora": lora, "quantization": {"weight_storage": "int4"}}),
        json!({"quantization": {"all": "int8"}}),
    ];
    for config in cases.map(config) {
        let (fused, expected) =
            step(&config, false, |model, batch| model.backpropagate_micro_batch(batch, &mut |_| Ok(())))?;
        assert!(expected.iter().all(|(_, grad)| grad.iter().any(|&value| value != 0.0)), "{config}");
        for recompute in [false, true] {
            let mut loss = 0.0;
            let (metrics, got) = step(&config, recompute, |model, batch| {
                let weight = -1.0 / batch.step_counts().targets as f64;
                let mut log_probs = unwritten(75, DType::F32, batch.ids().device())?;
                model.log_probs(batch, &mut log_probs)?;
                loss += weight * log_probs.to_vec::<f64>()?.iter().sum::<f64>();
                model.log_probs_backward(batch, &weights(batch, DType::F32, |_| weight)?)
            })?;
            assert!(got == expected, "{config}");
            assert_close(&[loss], &[fused.loss], 1e-6, "loss");
            assert_eq!((metrics.aux_loss, &metrics.routers), (fused.aux_loss, &fused.routers));
            assert_eq!((metrics.loss, metrics.tokens), (0.0, 0));
        }
    }
    Ok(())
}

#[test]
fn hidden_states_are_the_final_norms_output_before_the_heads_scale() -> Result<()> {
    let device = cpu();
    let (ids, _) = tokens();
    let batch = Batch::new(&ids, &[Batch::IGNORE; TOKENS], SHAPE[1], &device)?;
    let mut model = model(&config(json!({"head": {"scale": 3}})), DType::F64, &device);
    let plan = model.build(Build::evaluation(SHAPE).capture(["norm"]))?;
    model.forward(batch.ids(), &mut plan.new_output()?)?;
    let expected = plan.activation("norm")?;
    for build in [Build::training(SHAPE), Build::evaluation(SHAPE)] {
        model.build(build.poisoned())?;
        let mut hidden = unwritten(TOKENS * WIDTH, DType::F64, &device)?;
        model.hidden_states(&batch, &mut hidden)?;
        assert_eq!(hidden.shape(), expected.shape());
        assert_close(&hidden.to_vec()?, &expected.to_vec()?, 1e-13, "hidden states");
    }
    Ok(())
}

/// Both outputs, and the gradients of one backward pass from both.
fn joint_pass(dtype: DType, device: &Device) -> Result<Values> {
    let (ids, targets) = tokens();
    let batch = Batch::new(&ids, &targets, SHAPE[1], device)?;
    let mut model = model(&config(json!({"dropout": 0.1, "head": {"scale": 0.7}})), dtype, device);
    model.build(Build::training(SHAPE).seed(1).poisoned())?;
    let mut log_probs = unwritten(TOKENS, dtype, device)?;
    let mut hidden = unwritten(TOKENS * WIDTH, dtype, device)?;
    model.log_probs_and_hidden_states(&batch, &mut log_probs, &mut hidden)?;
    let random = noise("weights", TOKENS, 1.0);
    let weights = weights(&batch, dtype, |token| random[token])?;
    let hidden_grad = tensor(&noise("grad", TOKENS * WIDTH, 1.0), hidden.shape(), dtype, device);
    model.log_probs_and_hidden_states_backward(&batch, &weights, &hidden_grad)?;
    let mut values = vec![("log_probs".into(), log_probs.to_vec()?), ("hidden".into(), hidden.to_vec()?)];
    values.extend(gradients(&model));
    Ok(values)
}

#[test]
fn f32_follows_f64_with_the_same_bits_at_any_thread_count() -> Result<()> {
    let expected = joint_pass(DType::F64, &cpu())?;
    for (isa, device) in every_isa() {
        assert_all_close(&joint_pass(DType::F32, &device)?, &expected, 2e-5, isa.name());
    }
    let alone = joint_pass(DType::F32, &threads(1))?;
    for count in [2, 3, 5] {
        assert!(joint_pass(DType::F32, &threads(count))? == alone, "{count} threads");
    }
    Ok(())
}

#[test]
fn lengths_mark_the_padding_of_a_batch_without_targets() -> Result<()> {
    let device = cpu();
    let ids = random_ids("ids", 18, LARGE_VOCAB);
    let run = |batches: &[Batch]| -> Result<Values> {
        let mut model = model(&config(json!({"block": moe()})), DType::F64, &device);
        model.build(Build::training([3, 6]).poisoned())?;
        for batch in batches {
            let mut hidden = unwritten(18 * WIDTH, DType::F64, &device)?;
            model.hidden_states(batch, &mut hidden)?;
            // With this gradient at zero, all that is left is that of the routers' losses.
            hidden.clear()?;
            model.hidden_states_backward(batch, &hidden)?;
        }
        let metrics = model.take_metrics()?;
        assert!(metrics.aux_loss > 0.0);
        let mut values =
            vec![("aux".into(), vec![metrics.aux_loss]), ("load".into(), metrics.routers[0].load.clone())];
        values.push(("gradients".into(), gradients(&model).into_iter().flat_map(|grad| grad.1).collect()));
        Ok(values)
    };
    let unscored = |ids: &[i32]| Batch::new(ids, &vec![Batch::IGNORE; ids.len()], 6, &device);

    // With neither targets nor lengths, no token is padding.
    assert_all_close(
        &run(&[unscored(&ids)?])?,
        &run(&[Batch::new(&ids, &ids, 6, &device)?])?,
        1e-13,
        "whole",
    );

    let lengths = [4, 0, 6];
    let target = |token: usize| if token % 6 < lengths[token / 6] { 1 } else { Batch::IGNORE };
    let expected = run(&[Batch::new(&ids, &Vec::from_iter((0..18).map(target)), 6, &device)?])?;
    let mut split = [unscored(&ids[..12])?, unscored(&ids[12..])?];
    split[0].set_step_counts(Counts::default());
    assert_refused(run(&split), "call `Batch::set_lengths`");
    split[0].set_lengths(&lengths[..2])?;
    split[1].set_lengths(&lengths[2..])?;
    let counts = Counts::of(&split);
    assert_eq!([counts.targets, counts.sequences, counts.tokens], [0, 2, 10]);
    for batch in &mut split {
        batch.set_step_counts(counts);
    }
    assert_all_close(&run(&split)?, &expected, 1e-12, "split");

    let mut batch = Batch::new(&ids[..3], &[1, 2, Batch::IGNORE], 3, &device)?;
    assert_refused(batch.set_lengths(&[3, 3]), "a length for each of the batch's 1 sequences, got 2");
    assert_refused(batch.set_lengths(&[1]), "must be from 2, which covers its targets, to 3, not 1");
    assert_refused(batch.set_lengths(&[4]), "to 3, not 4");
    Ok(())
}

#[test]
fn a_batch_that_scores_nothing_gives_zeros() -> Result<()> {
    let device = cpu();
    let mut model = model(&config(json!({"block": moe()})), DType::F32, &device);
    model.build(Build::training([2, 3]).poisoned())?;
    let unfilled = Batch::with_capacity(2, 3, &device)?;
    for batch in [unfilled, Batch::new(&[4; 6], &[Batch::IGNORE; 6], 3, &device)?] {
        let mut log_probs = unwritten(6, DType::F32, &device)?;
        model.log_probs(&batch, &mut log_probs)?;
        model.log_probs_backward(&batch, &weights(&batch, DType::F32, |_| 1.0)?)?;
        assert_eq!(log_probs.to_vec::<f32>()?, [0.0; 6]);
        assert!(gradients(&model).iter().flat_map(|grad| &grad.1).all(|&value| value == 0.0));
    }
    Ok(())
}

#[test]
fn misuse_is_refused() -> Result<()> {
    const NO_FORWARD: &str = "has no forward pass to follow";
    let device = cpu();
    let zeros =
        |shape: &[usize], dtype| Tensor::zeros(Shape::try_from(shape).unwrap(), dtype, &device).unwrap();
    let mut model = model(&config(json!({})), DType::F32, &device);
    let mut batch = Batch::new(&[1, 2, 3], &[2, 3, 4], 3, &device)?;
    let mut log_probs = zeros(&[1, 3], DType::F32);
    let mut hidden = zeros(&[1, 3, WIDTH], DType::F32);
    let weights = zeros(&[1, 3], DType::F32);
    assert_refused(model.log_probs(&batch, &mut log_probs), "not built");
    assert_refused(model.log_probs_backward(&batch, &weights), "not built");

    model.build(Build::evaluation([1, 3]))?;
    model.log_probs_and_hidden_states(&batch, &mut log_probs, &mut hidden)?;
    assert_refused(
        model.log_probs_backward(&batch, &weights),
        "build for training to call `log_probs_backward`",
    );
    assert_refused(model.hidden_states_backward(&batch, &hidden), "built for evaluation");

    let mut logits = model.build([1, 3])?.new_output()?;
    assert_refused(model.log_probs_backward(&batch, &weights), NO_FORWARD);
    assert_refused(model.log_probs(&batch, &mut zeros(&[1, 3], DType::F64)), "`log_probs` must be f32");
    assert_refused(model.log_probs(&batch, &mut zeros(&[2], DType::F32)), "`log_probs` is too small");
    assert_refused(model.hidden_states(&batch, &mut zeros(&[60], DType::BF16)), "`hidden` must be f32");
    assert_refused(model.hidden_states(&batch, &mut zeros(&[59], DType::F32)), "`hidden` is too small");
    let beyond = Batch::new(&[1, 2, 3], &[2, 3, 521], 3, &device)?;
    assert_refused(model.log_probs(&beyond, &mut log_probs), "target id 521 is out of range");
    assert_refused(model.log_probs_backward(&beyond, &weights), NO_FORWARD);

    // A refusal leaves the forward pass for the right call, and that call uses it up.
    model.log_probs(&batch, &mut log_probs)?;
    assert_refused(model.log_probs_backward(&batch, &zeros(&[3], DType::F32)), "`weights` of shape [1, 3]");
    assert_refused(model.log_probs_backward(&batch, &zeros(&[1, 3], DType::F64)), "`weights` must be f32");
    assert_refused(model.log_probs_backward(&beyond, &weights), "got another batch");
    assert_refused(model.hidden_states_backward(&batch, &hidden), "call `hidden_states` before");
    assert_refused(model.clone().log_probs_backward(&batch, &weights), "not built");
    model.log_probs_backward(&batch, &weights)?;
    assert_refused(model.log_probs_backward(&batch, &weights), NO_FORWARD);

    model.hidden_states(&batch, &mut hidden)?;
    assert_refused(model.hidden_states_backward(&batch, &weights), "gradient of shape [1, 3, 20]");
    assert_refused(model.log_probs_and_hidden_states_backward(&batch, &weights, &hidden), NO_FORWARD);
    batch.mask_documents(&[true; 3])?;
    assert_refused(model.hidden_states_backward(&batch, &hidden), "the batch has changed");
    model.hidden_states(&batch, &mut hidden)?;
    batch.fill(&[1, 2, 3], &[2, 3, 4], 3)?;
    assert_refused(model.hidden_states_backward(&batch, &hidden), "the batch has changed");

    // Any other pass overwrites the activations.
    model.log_probs(&batch, &mut log_probs)?;
    model.forward(batch.ids(), &mut logits)?;
    assert_refused(model.log_probs_backward(&batch, &weights), NO_FORWARD);
    model.log_probs(&batch, &mut log_probs)?;
    model.evaluate(&batch)?;
    assert_refused(model.log_probs_backward(&batch, &weights), NO_FORWARD);
    Ok(())
}
