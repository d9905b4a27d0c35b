//! Speculative decoding gives the tokens that plain decoding does, whatever is guessed.

use mila::prelude::*;
use mila::{Completion, Engine, EngineOptions, LanguageModel, Sampling};
use serde_json::json;

use crate::common::runs::Scratch;
use crate::common::*;

/// Models with the same names for their parameters share weights, so one with a layer fewer often agrees.
fn language_model(layers: usize, context: usize, weights: &str, device: &Device) -> LanguageModel {
    let config = json!({
        "vocab": VOCAB, "context": context, "width": 40, "layers": layers, "embedding": "embedding",
        "block": {"attention": {"heads": 3, "kv_heads": 1, "head_size": 64, "rope": true}},
        "quantization": {"weight_storage": weights}
    });
    LanguageModel::new(model(&config, DType::F32, device), None)
}

/// Prompts that repeat themselves and one that does not, with settings that end a sequence in every way.
fn requests() -> Vec<(Vec<u32>, Sampling)> {
    let request = |index: usize| {
        let phrase = random_ids("phrase", [3, 20, 125][index % 3], VOCAB).into_iter().map(|id| id as u32);
        let mut sampling = Sampling::default();
        sampling.max_tokens = 30 + index;
        sampling.seed = index as u64;
        sampling.temperature = [0.0, 0.2, 0.0, 1.0][index % 4];
        sampling.repetition_penalty = [1.0, 1.0, 1.1][index % 3];
        sampling.alternatives = index % 3;
        sampling.slide = index % 2 == 1;
        sampling.end_tokens.extend((index == 7).then_some(5));
        (phrase.cycle().take([7, 50, 125][index % 3]).collect(), sampling)
    };
    (0..9).map(request).collect()
}

/// Runs all requests, and checks that no step gives a sequence more than one token.
fn complete_all(model: &mut LanguageModel, batch: usize, draft_tokens: usize) -> Vec<Completion> {
    let mut options = EngineOptions::default();
    options.batch = batch;
    options.chunk = 50;
    options.draft_tokens = Some(draft_tokens);
    let mut engine = Engine::new(model, &options).unwrap();
    let mut ids = Vec::new();
    let mut waiting = requests().into_iter().peekable();
    while waiting.peek().is_some() || !engine.is_idle() {
        // A request that joins while others have tokens in hand takes its prefix from them.
        ids.extend(waiting.next().map(|(prompt, sampling)| engine.add(&prompt, &sampling).unwrap()));
        for _ in 0..11 {
            let updated = Vec::from_iter(engine.step().unwrap().map(|update| update.sequence));
            assert!(updated.is_sorted_by(|first, second| first < second));
        }
    }
    let without_reuse = |mut completion: Completion| {
        completion.reused = 0;
        completion
    };
    ids.into_iter().map(|id| without_reuse(engine.remove(id).unwrap())).collect()
}

#[test]
fn guesses_change_no_token_and_no_log_probability() {
    for (weights, device) in [("f32", threads(1)), ("bf16", cpu()), ("int8", cpu()), ("int4", threads(3))] {
        let model = || language_model(2, 140, weights, &device);
        let plain = complete_all(&mut model(), 1, 0);
        // The last draft's context ends before some sequences do.
        for draft in [None, Some((2, 140)), Some((1, 140)), Some((1, 60))] {
            let mut model = match draft {
                Some((layers, context)) => {
                    model().with_draft(language_model(layers, context, "int4", &device)).unwrap()
                }
                None => model(),
            };
            for (batch, draft_tokens) in [(1, 7), (3, 7), (2, 1), (1, 64)] {
                let label = format!("{weights}, draft {draft:?}, {batch} x {draft_tokens}");
                assert!(complete_all(&mut model, batch, draft_tokens) == plain, "{label}");
            }
        }
    }
}

#[test]
fn text_that_repeats_is_guessed_and_random_text_hardly() {
    let mut model = language_model(2, 300, "f32", &cpu());
    let mut generate = |temperature| {
        let mut sampling = Sampling::greedy(200);
        sampling.temperature = temperature;
        let generation = model.generate(&[vec![1, 2, 3]], &sampling, |_, _| Ok(())).unwrap();
        (generation.guessed, generation.accepted)
    };
    // Greedy decoding of a random model soon goes round in a circle.
    let (guessed, accepted) = generate(0.0);
    assert!(accepted > 120 && accepted <= guessed, "{accepted} of {guessed}");
    let (guessed, _) = generate(100.0);
    assert!(guessed < 10, "{guessed}");
}

#[test]
fn a_draft_that_agrees_is_accepted_also_in_sampling() {
    let device = cpu();
    let mut sampling = Sampling::default();
    sampling.max_tokens = 100;
    // Its weights are a fourth of the model's, and nearly the same.
    let draft = language_model(2, 300, "int8", &device);
    let mut model = language_model(2, 300, "f32", &device).with_draft(draft).unwrap();
    let generation = model.generate(&[vec![1, 2, 3]], &sampling, |_, _| Ok(())).unwrap();
    assert!(generation.accepted > 50, "{} of {}", generation.accepted, generation.guessed);
}

#[test]
fn a_draft_with_other_tokens_and_too_many_guesses_are_refused() {
    let scratch = Scratch::new();
    let trained = |out, changes| scratch.train(out, changes).unwrap().model;
    let with_characters = trained("characters", &[]);
    assert_refused(
        with_characters.clone().with_draft(trained("bytes", &["tokenizer=byte"])),
        "another tokenizer",
    );
    let mut bare = language_model(1, 8, "f32", &cpu());
    assert_refused(with_characters.with_draft(bare.clone()), "token ids");
    let mut options = EngineOptions::default();
    options.draft_tokens = Some(65);
    assert_refused(Engine::new(&mut bare, &options), "`draft_tokens` must be from 0 to 64");
}
