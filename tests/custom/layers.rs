//! The hand-written example's convolution, wherever a built-in layer can go.

use std::sync::Once;

use mila::nn::{Model, ModelConfig};
use mila::prelude::*;
use mila::{Engine, EngineOptions, LanguageModel, Result, Sampling, custom, gradcheck};
use serde_json::{Value, json};

use crate::common::runs::Scratch;
use crate::common::{VOCAB, assert_close, assert_refused, cpu, model, random_ids, tensor};
use crate::example::Conv;

/// Convolutions, with attention in the second block.
fn hybrid() -> Value {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| mila::nn::register::<Conv>("conv").unwrap());
    json!({"vocab": VOCAB, "context": 40, "width": 12, "layers": 3, "block": {"attention": {"type": "conv", "taps": 3}},
           "overrides": [{"layers": [1], "attention": {"type": "attention", "heads": 2}}]})
}

#[test]
fn it_convolves_causally() -> Result<()> {
    let mut conv = Conv::declare(serde_json::from_value(json!({"taps": 2, "width": 2}))?, &cpu())?;
    conv.set_weights(&[&[1f32, 2.0, 10.0, 20.0]])?;
    let mut y = conv.build([2, 2, 2])?.new_output()?;
    conv.forward(&tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0], [2, 2, 2], DType::F32, &cpu()), &mut y)?;
    assert_eq!(y.to_vec::<f32>()?, [1.0, 4.0, 13.0, 48.0, 5.0, 12.0, 57.0, 136.0]);
    assert_refused(conv.build([2, 2, 3]), "`Convolve`: f32 [2, 2, 3] and f32 [2, 2] differ in width");
    Ok(())
}

#[test]
fn its_gradient_is_checked_and_its_call_is_traced() -> Result<()> {
    let config = ModelConfig::from_json(&hybrid().to_string())?;
    let checks = gradcheck::model(&config, &cpu())?;
    assert!(
        checks.iter().any(|check| check.name == "conv") && checks.iter().all(|check| check.passed),
        "{checks:?}"
    );
    let (_, calls) = custom::trace(|| Model::declare(config, &cpu())?.estimate([2, 5]))?;
    let own = calls.iter().filter(|call| call.operation == "Convolve").map(|call| &*call.module);
    assert_eq!(Vec::from_iter(own), ["blocks.0.attention", "blocks.2.attention"]);
    Ok(())
}

#[test]
fn it_takes_a_name_of_the_catalogue_and_keeps_examples_from_being_packed() -> Result<()> {
    mila::nn::register::<Conv>("conv1d")?;
    assert_refused(mila::nn::register::<Conv>("conv1d"), "exists already");
    assert_refused(mila::nn::register::<Conv>("linear"), "exists already");
    let config =
        json!({"vocab": 5, "context": 8, "width": 4, "block": {"attention": {"type": "conv1d", "taps": 3}}});
    let model = model(&config, DType::F32, &cpu());
    assert_eq!(*model.parameter_spec("blocks.0.attention.weight")?.shape, [3, 4]);
    assert!(!Model::can_pack(model.config(), &cpu())?);
    Ok(())
}

#[test]
fn it_trains_resumes_and_loads() -> Result<()> {
    let scratch = Scratch::new();
    let block = format!("model.block={}", hybrid()["block"]);
    let changes = [&*block, "train.steps=40", "train.recompute=true"];
    scratch.train("whole", &changes)?;
    scratch.resume("parts", &changes, Some(7))?;
    let mut trained = scratch.resume("parts", &changes, None)?.model;
    assert_eq!(scratch.read("whole/model.safetensors"), scratch.read("parts/model.safetensors"));
    let losses = Vec::from_iter(scratch.metrics("whole").iter().map(|line| line["loss"].as_f64().unwrap()));
    assert!(losses[39] < 0.7 * losses[0], "{losses:?}");
    let mut loaded = LanguageModel::open(scratch.path("whole"), &cpu())?;
    let greedy = Sampling::greedy(5);
    assert_eq!(loaded.complete("the", &greedy)?, trained.complete("the", &greedy)?);
    Ok(())
}

#[test]
fn its_state_follows_each_sequence_through_forks_and_restarts() -> Result<()> {
    let mut model = model(&hybrid(), DType::F32, &cpu());
    let device = cpu();
    let plan = model.build(Build::evaluation([1, 20]))?;
    let mut cache = plan.new_cache()?;
    let mut logits = plan.new_output()?;
    let mut texts = vec![Vec::<i32>::new(); 6];
    // Each step adds to some sequences. Sequence 5 makes the state grow, and 1 becomes a copy of 0.
    let steps: [&[(usize, usize)]; 5] =
        [&[(0, 4), (1, 1)], &[(1, 2), (5, 3), (0, 1)], &[(0, 1), (1, 3)], &[(5, 2), (0, 1)], &[(1, 1)]];
    for (number, step) in steps.into_iter().enumerate() {
        if number == 2 {
            assert_refused(cache.fork(0, 1, 3), "fork all 5 tokens of sequence 0, or none");
            cache.fork(0, 1, 5)?;
            cache.rewind(5, 2);
            assert_eq!(cache.tokens(5), 0);
            texts[1] = texts[0].clone();
            texts[5] = Vec::new();
        }
        let mut ids = Vec::new();
        let mut expected = Vec::new();
        for &(sequence, count) in step {
            let text = &mut texts[sequence];
            let new = random_ids(&format!("{number} {sequence}"), count, VOCAB);
            text.extend(&new);
            ids.extend(new);
            model.forward(&Tensor::from_slice(text, [1, text.len()], &device)?, &mut logits)?;
            expected.extend(&logits.to_vec::<f64>()?[(text.len() - count) * VOCAB..]);
        }
        model.decode(
            &Tensor::from_slice(&ids, [ids.len(), 1], &device)?,
            &mut logits,
            cache.advance(step)?,
        )?;
        assert_close(&logits.to_vec()?, &expected, 2e-5, &format!("step {number}"));
    }
    let one = Tensor::from_slice(&[1], [1, 1], &device)?;
    assert_refused(
        model.decode(&one, &mut logits, 3),
        "`blocks.0.attention` (conv): a layer with a state decodes with a cache",
    );
    Ok(())
}

#[test]
fn an_engine_shares_only_whole_sequences_of_it() -> Result<()> {
    let mut model = LanguageModel::new(model(&hybrid(), DType::F32, &cpu()), None);
    let finish = |engine: &mut Engine<&mut LanguageModel>, prompt: &[u32]| {
        let id = engine.add(prompt, &Sampling::greedy(3))?;
        while !engine.is_idle() {
            engine.step()?.for_each(drop);
        }
        anyhow::Ok(id)
    };
    let mut alone = |prompt: &[u32]| {
        let mut engine = Engine::new(&mut model, &EngineOptions::default())?;
        finish(&mut engine, prompt).map(|id| engine.remove(id).unwrap())
    };
    let first = [1, 2, 3, 4];
    let prompts = [[&first[..], &alone(&first)?.ids, &[9]].concat(), vec![1, 2, 3, 8, 8]];
    let expected = [alone(&prompts[0])?, alone(&prompts[1])?];
    let mut engine = Engine::new(&mut model, &EngineOptions::default())?;
    finish(&mut engine, &first)?;
    for ((prompt, expected), reused) in prompts.iter().zip(expected).zip([6, 0]) {
        let got = finish(&mut engine, prompt).map(|id| engine.remove(id).unwrap())?;
        assert_eq!((got.reused, got.ids, got.logprobs), (reused, expected.ids, expected.logprobs));
    }
    Ok(())
}
