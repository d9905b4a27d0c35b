//! The engine: continuous batching, chunked prefill, prefix caching and context shifts.

use std::collections::BTreeMap;

use mila::prelude::*;
use mila::{Engine, EngineOptions, Finish, LanguageModel, Random, Sampling};
use serde_json::{Value, json};

use crate::common::*;

/// One layer of GQA with heads that are wide enough for every kernel, then one with a sliding window and MoE.
fn language_model(context: usize, dtype: DType, device: &Device) -> LanguageModel {
    let config = json!({
        "vocab": VOCAB, "context": context, "width": 20, "layers": 2, "embedding": "embedding",
        "block": {"attention": {"heads": 3, "kv_heads": 1, "head_size": 64, "rope": true}},
        "overrides": [{
            "layers": [1], "attention": {"heads": 8, "head_size": 6, "window": 150},
            "mlp": {"type": "moe", "shared_hidden": 7}
        }]
    });
    LanguageModel::new(model(&config, dtype, device), None)
}

fn prompt(label: &str, length: usize) -> Vec<u32> {
    random_ids(label, length, VOCAB).into_iter().map(|id| id as u32).collect()
}

fn options(batch: usize, chunk: usize) -> EngineOptions {
    let mut options = EngineOptions::default();
    options.batch = batch;
    options.chunk = chunk;
    options
}

fn run_until_idle(engine: &mut Engine<&mut LanguageModel>) {
    while !engine.is_idle() {
        engine.step().unwrap().for_each(drop);
    }
}

/// Prompts of many lengths, some of which share a prefix, each with its own settings.
fn requests() -> Vec<(Vec<u32>, Sampling)> {
    let prompts = [("a", 2), ("b", 250), ("c", 5), ("b", 130), ("d", 63), ("b", 250), ("e", 1), ("d", 70)];
    let request = |(index, (label, length))| {
        let mut sampling = Sampling::default();
        sampling.max_tokens = 4 + 5 * (index % 3);
        sampling.seed = index as u64;
        sampling.alternatives = index % 3;
        sampling.temperature = [1.0, 0.0, 1.5, 0.7][index % 4];
        sampling.top_k = [0, 0, 9][index % 3];
        sampling.top_p = [1.0, 0.9][index % 2];
        sampling.repetition_penalty = [1.3, 1.0, 1.0][index % 3];
        (prompt(label, length), sampling)
    };
    prompts.into_iter().enumerate().map(request).collect()
}

#[test]
fn whatever_joins_and_leaves_a_sequence_gets_the_bits_that_it_gets_alone() {
    let requests = requests();
    let mut reused = 0;
    for ((isa, device), dtype) in every_isa().flat_map(|isa| [(isa.clone(), DType::F32), (isa, DType::BF16)])
    {
        let single = mila::CpuOptions::default().isa(isa).threads(1).open().unwrap();
        let mut model = language_model(300, dtype, &single);
        let solo =
            Vec::from_iter(requests.iter().map(|(prompt, sampling)| alone(&mut model, prompt, sampling)));
        let mut model = language_model(300, dtype, &device);
        for (seed, (batch, chunk)) in (0..).zip([(1, 512), (3, 37), (8, 100), (2, 1)]) {
            let mut engine = Engine::new(&mut model, &options(batch, chunk)).unwrap();
            let random = Random::new(seed);
            let mut waiting = requests.iter().zip(&solo);
            let mut joined = BTreeMap::new();
            let mut checked = 0;
            for step in 0.. {
                if let Some(((prompt, sampling), solo)) =
                    (random.below(step, 3) == 0).then(|| waiting.next()).flatten()
                {
                    joined.insert(engine.add(prompt, sampling).unwrap(), (solo, Vec::new()));
                }
                let mut leaving = Vec::new();
                for update in engine.step().unwrap() {
                    let (solo, streamed) = joined.get_mut(&update.sequence).unwrap();
                    assert_eq!(
                        update.alternatives,
                        solo.alternatives.get(streamed.len()).map_or(&[][..], |row| row)
                    );
                    streamed.extend(update.token.map(|token| token.id));
                    let cancelled = random.fork(1).below(step, 20) == 0;
                    if update.finish.is_some() || cancelled {
                        leaving.push(update.sequence);
                    }
                }
                for id in leaving {
                    let got = engine.remove(id).unwrap();
                    let (solo, streamed) = &joined[&id];
                    let count = streamed.len();
                    let label = format!("{isa} {dtype}, {batch} x {chunk}, {id:?}");
                    assert_eq!((&got.ids[..], &got.ids), (&solo.ids[..count], streamed), "{label}");
                    assert_eq!(got.logprobs, solo.logprobs[..count], "{label}");
                    assert_eq!(
                        got.finish,
                        if count < solo.ids.len() { Finish::Cancelled } else { solo.finish }
                    );
                    assert!(engine.remove(id).is_none());
                    reused += got.reused;
                    checked += 1;
                }
                if checked == requests.len() {
                    break;
                }
            }
            assert!(engine.is_idle());
        }
    }
    assert!(reused > 0);
}

#[test]
fn chunked_prefill_holds_up_no_running_sequence_and_a_full_batch_makes_others_wait() {
    let mut model = language_model(300, DType::F32, &cpu());
    let mut engine = Engine::new(&mut model, &options(2, 11)).unwrap();
    let ids = [("a", 1, 6), ("b", 25, 2), ("c", 3, 1), ("d", 3, 0)]
        .map(|(label, length, new)| engine.add(&prompt(label, length), &Sampling::greedy(new)).unwrap());
    let mut steps = Vec::new();
    while !engine.is_idle() {
        let index = |update: mila::Update<'_>| ids.iter().position(|&id| id == update.sequence).unwrap();
        steps.push(Vec::from_iter(engine.step().unwrap().map(index)));
    }
    assert_eq!(steps, [&[0, 3][..], &[0], &[0, 1], &[0, 1], &[0, 2], &[0]]);
    assert_eq!(engine.step().unwrap().count(), 0);
}

#[test]
fn a_prompt_reuses_the_longest_cached_prefix_and_memory_stays_flat() {
    let mut model = language_model(300, DType::F32, &cpu());
    let greedy = Sampling::greedy(3);
    let first = prompt("a", 140);
    let reply = alone(&mut model, &first, &greedy).ids;
    // The last token of a reply is never in the KV cache, and the last of a prompt is always computed.
    let table = [
        ([&first[..], &reply, &[1, 2]].concat(), 142),
        (first.clone(), 139),
        (first[..65].to_vec(), 64),
        ([&first[..70], &[(first[70] + 1) % 37, 5]].concat(), 70),
        (vec![(first[0] + 1) % 37, first[1]], 0),
    ];
    let solo = table.each_ref().map(|(prompt, _)| alone(&mut model, prompt, &greedy));
    let mut engine = Engine::new(&mut model, &EngineOptions::default()).unwrap();
    engine.add(&first, &greedy).unwrap();
    run_until_idle(&mut engine);
    let sizes = [(); 4].map(|()| {
        for ((prompt, reused), solo) in table.iter().zip(&solo) {
            let id = engine.add(prompt, &greedy).unwrap();
            run_until_idle(&mut engine);
            let got = engine.remove(id).unwrap();
            assert_eq!((got.reused, &got.ids, &got.logprobs), (*reused, &solo.ids, &solo.logprobs));
        }
        engine.cache().bytes()
    });
    assert_eq!(sizes, [sizes[0]; 4]);
}

#[test]
fn a_sliding_context_carries_on_from_its_latest_half() {
    let mut model = language_model(9, DType::F32, &cpu());
    for length in [3, 9, 10, 30] {
        let mut tokens = prompt("a", length);
        let mut sampling = Sampling::greedy(20);
        sampling.slide = true;
        let got = alone(&mut model, &tokens, &sampling);
        let mut start = 0;
        assert_eq!((got.ids.len(), got.finish), (20, Finish::Length));
        for (&id, &logprob) in got.ids.iter().zip(&got.logprobs) {
            start = if tokens.len() - start > 9 { tokens.len() - 5 } else { start };
            // These weights are the same, since no table depends on the context.
            let expected =
                alone(&mut language_model(99, DType::F32, &cpu()), &tokens[start..], &Sampling::greedy(1));
            assert_eq!(
                (id, logprob),
                (expected.ids[0], expected.logprobs[0]),
                "after {} tokens",
                tokens.len()
            );
            tokens.push(id);
        }
    }
}

#[test]
fn a_sliding_context_keeps_the_beginning_of_text() {
    let single =
        json!([{"SpecialToken": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let adds_it = json!({"type": "TemplateProcessing", "single": single, "pair": single,
        "special_tokens": {"A": {"id": "A", "ids": [0], "tokens": ["A"]}}});
    // The context, the post-processor, the `bos_token`, the prompt's first id, and the first and latest ids that stay.
    let table = [
        (9, &adds_it, None, 0, [1, 5]),
        (9, &Value::Null, Some("A"), 0, [1, 5]),
        (9, &adds_it, None, 1, [0, 5]),
        (9, &Value::Null, None, 0, [0, 5]),
        (2, &adds_it, None, 0, [1, 1]),
        (1, &adds_it, None, 0, [0, 1]),
    ];
    for (context, post_processor, bos_token, first, [opening, latest]) in table {
        let scratch = runs::Scratch::new();
        language_model(context, DType::F32, &cpu()).save(scratch.path("model")).unwrap();
        let vocab: Value = ('A'..).map(String::from).zip(0..VOCAB).collect();
        let tokenizer =
            json!({"post_processor": post_processor, "model": {"type": "BPE", "vocab": vocab, "merges": []}});
        scratch.write("model/tokenizer.json", tokenizer.to_string());
        scratch.write("model/tokenizer_config.json", json!({"bos_token": bos_token}).to_string());
        let mut model = LanguageModel::open(scratch.path("model"), &cpu()).unwrap();
        let mut reference = language_model(99, DType::F32, &cpu());
        for length in [2, 30] {
            let mut window = [vec![first], prompt("a", length)].concat();
            let mut sampling = Sampling::greedy(20);
            sampling.slide = true;
            let got = alone(&mut model, &window, &sampling);
            assert_eq!(got.ids.len(), 20);
            for (&id, &logprob) in got.ids.iter().zip(&got.logprobs) {
                if window.len() > context {
                    window = [&window[..opening], &window[window.len() - latest..]].concat();
                }
                let expected = alone(&mut reference, &window, &Sampling::greedy(1));
                assert_eq!((id, logprob), (expected.ids[0], expected.logprobs[0]), "{window:?}");
                window.push(id);
            }
        }
    }
}

#[test]
fn the_cache_is_f32_beside_f32_weights_and_otherwise_16_bits() {
    let table = [
        (DType::F32, None, DType::F32),
        (DType::BF16, None, DType::F16),
        (DType::F16, Some(DType::F32), DType::F32),
        (DType::F32, Some(DType::BF16), DType::BF16),
    ];
    for (weights, asked, held) in table {
        let mut options = EngineOptions::default();
        options.cache = asked;
        assert_eq!(Engine::new(language_model(8, weights, &cpu()), &options).unwrap().cache().dtype(), held);
    }
}

#[test]
fn bad_settings_are_refused_and_a_failed_step_can_be_repeated() {
    let mut model = language_model(8, DType::F32, &cpu());
    let mut wrong = [options(0, 1), options(1, 0), options(1, 1), options(1, 1)];
    wrong[2].context = Some(9);
    wrong[3].cache = Some(DType::I32);
    for (options, cause) in wrong.iter().zip(["`batch`", "`chunk`", "the model's 8", "can't hold i32"]) {
        assert_refused(Engine::new(&mut model, options), cause);
    }

    let solo = alone(&mut model, &[1, 2], &Sampling::greedy(3));
    let gain = model.model().get_parameter("norm.weight").unwrap();
    let mut engine = Engine::new(&mut model, &EngineOptions::default()).unwrap();
    let id = engine.add(&[1, 2], &Sampling::greedy(3)).unwrap();
    engine.step().unwrap().for_each(drop);
    gain.bind(tensor(&[f64::NAN; 20], [20], DType::F32, &cpu())).unwrap();
    assert_refused(engine.step(), "non-finite");
    gain.bind(tensor(&noise("norm.weight", 20, 1.0), [20], DType::F32, &cpu())).unwrap();
    run_until_idle(&mut engine);
    assert_eq!(engine.remove(id), Some(solo));
}

#[test]
fn more_prompts_than_a_batch_take_turns_and_each_gets_what_it_would_alone() {
    let mut model = language_model(12, DType::F32, &cpu());
    // The context ends the longer ones sooner, so places in the batch come free at different steps.
    let prompts = Vec::from_iter((0..150).map(|index| prompt(&(index % 40).to_string(), 1 + index % 11)));
    let sampling = Sampling::greedy(6);
    let mut order = Vec::new();
    let record = |index, _: &str| {
        order.push(index);
        Ok(())
    };
    let completions = model.generate(&prompts, &sampling, record).unwrap().completions;
    assert!(order.iter().rposition(|&index| index == 0) < order.iter().position(|&index| index == 149));
    assert_eq!(completions.len(), prompts.len());
    for (prompt, completion) in prompts.iter().zip(completions) {
        assert_eq!(completion.logprobs, alone(&mut model, prompt, &sampling).logprobs);
    }
}
