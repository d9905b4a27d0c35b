//! Prefix caching for models that can't go back: those with a recurrent state, or with a sliding window.

use mila::prelude::*;
use mila::{Completion, Engine, EngineOptions, LanguageModel, Sampling};
use serde_json::{Value, json};

use crate::common::*;

const CONTEXT: usize = 4000;

fn language_model(mixers: &[Value]) -> LanguageModel {
    let overrides =
        mixers.iter().enumerate().map(|(layer, mixer)| json!({"layers": [layer], "attention": mixer}));
    let config = json!({
        "vocab": VOCAB, "context": CONTEXT, "width": 8, "layers": mixers.len(), "embedding": "embedding",
        "block": {"attention": {"heads": 2, "rope": true}, "mlp": null}, "overrides": Vec::from_iter(overrides),
    });
    LanguageModel::new(model(&config, DType::F32, &threads(2)), None)
}

fn prompt(label: &str, length: usize) -> Vec<u32> {
    random_ids(label, length, VOCAB).into_iter().map(|id| id as u32).collect()
}

fn sampling(max_tokens: usize) -> Sampling {
    let mut sampling = Sampling::default();
    sampling.max_tokens = max_tokens;
    sampling
}

/// Answers `prompt` after `earlier`, in one engine, and gives the earlier reply to `prompt`.
fn second_turn(
    model: &mut LanguageModel,
    checkpoints: bool,
    earlier: &[u32],
    prompt: impl Fn(&[u32]) -> Vec<u32>,
) -> (Vec<u32>, Completion) {
    let mut options = EngineOptions::default();
    options.checkpoints = checkpoints;
    options.chunk = 100;
    let mut engine = Engine::new(model, &options).unwrap();
    let first = engine.add(earlier, &sampling(400)).unwrap();
    let mut reply = Vec::new();
    while !engine.is_idle() {
        reply.extend(engine.step().unwrap().filter_map(|update| Some(update.token?.id)));
    }
    let prompt = prompt(&reply);
    let second = engine.add(&prompt, &sampling(5)).unwrap();
    engine.remove(first);
    while !engine.is_idle() {
        engine.step().unwrap().for_each(drop);
    }
    (prompt, engine.remove(second).unwrap())
}

#[test]
fn a_next_turn_reuses_the_last_one_even_if_its_reply_was_rewritten() {
    let earlier = prompt("earlier", 500);
    let new = prompt("new", 30);
    let hybrid = [json!("gated_delta_net"), json!("short_conv"), json!({"window": 40}), json!({})];
    let windowed = [json!({"window": 40}), json!({})];
    // How much of the earlier prompt and of its reply the next prompt starts with, and whether there are checkpoints.
    // Then how much of it is reused, by the hybrid and by the model with only a window.
    let table = [
        (500, 400, true, [899, 899]),
        (500, 400, false, [899, 899]),
        (500, 390, true, [484, 890]),
        (500, 7, true, [484, 500]),
        (496, 0, true, [484, 496]),
        (496, 0, false, [0, 0]),
        (100, 0, true, [0, 0]),
    ];
    for (index, mixers) in [&hybrid[..], &windowed].into_iter().enumerate() {
        let mut model = language_model(mixers);
        for (of_prompt, of_reply, checkpoints, reused) in table {
            let next = |reply: &[u32]| {
                let whole = [&earlier[..], reply].concat();
                let kept = of_prompt + of_reply;
                let other = whole.get(kept).map_or(0, |id| (id + 1) % VOCAB as u32);
                [&whole[..kept], &[other], &new].concat()
            };
            let (prompt, got) = second_turn(&mut model, checkpoints, &earlier, next);
            let solo = alone(&mut model, &prompt, &sampling(5));
            let label = format!("model {index}, {of_prompt} + {of_reply} tokens, checkpoints {checkpoints}");
            assert_eq!(
                (got.reused, got.ids, got.logprobs),
                (reused[index], solo.ids, solo.logprobs),
                "{label}"
            );
        }
    }
}

#[test]
fn a_sliding_window_or_a_state_keeps_the_cache_from_growing() {
    let bytes = |mixer: &Value, prompt_tokens: usize, new_tokens: usize| {
        let mut engine =
            Engine::new(language_model(std::slice::from_ref(mixer)), &EngineOptions::default()).unwrap();
        engine.add(&prompt("prompt", prompt_tokens), &sampling(new_tokens)).unwrap();
        while !engine.is_idle() {
            engine.step().unwrap().for_each(drop);
        }
        engine.cache().bytes()
    };
    for mixer in [json!({"window": 100}), json!("gated_delta_net"), json!("short_conv")] {
        assert_eq!(bytes(&mixer, 1500, 500), bytes(&mixer, 2900, 1100), "{mixer}");
    }
    assert!(bytes(&json!({"window": 100}), 2900, 1100) < bytes(&json!({}), 2900, 1100) / 2);
}
