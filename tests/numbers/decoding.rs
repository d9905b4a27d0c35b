//! Decoding from the cache gives the logits of the full forward pass.

use mila::nn::{Build, Model};
use mila::prelude::*;
use serde_json::{Value, json};

use crate::common::*;

fn full(config: &Value, ids: &[i32]) -> Vec<f64> {
    let device = cpu();
    let mut model = model(config, DType::F64, &device);
    let mut logits = model.build(Build::evaluation([1, ids.len()])).unwrap().new_output().unwrap();
    model.forward(&Tensor::from_slice(ids, [1, ids.len()], &device).unwrap(), &mut logits).unwrap();
    logits.to_vec().unwrap()
}

/// The logits of each sequence, where each step feeds `(sequence, tokens)` pairs.
fn cached(model: &mut Model, sequences: &[&[i32]], steps: &[Vec<(usize, usize)>]) -> Vec<Vec<f64>> {
    let rows = steps.iter().map(|step| step.iter().map(|addition| addition.1).sum()).max().unwrap();
    let plan = model.build(Build::evaluation([rows, 1]).poisoned()).unwrap();
    let mut cache = plan.new_cache().unwrap();
    let mut logits = plan.new_output().unwrap();
    let mut results = vec![Vec::new(); sequences.len()];
    for step in steps {
        let next = |&(index, tokens): &(usize, usize)| &sequences[index][cache.tokens(index)..][..tokens];
        let ids: Vec<i32> = step.iter().flat_map(next).copied().collect();
        let ids = Tensor::from_slice(&ids, [ids.len(), 1], &plan.device).unwrap();
        model.decode(&ids, &mut logits, cache.advance(step).unwrap()).unwrap();
        let mut values = logits.to_vec::<f64>().unwrap().into_iter();
        for &(index, tokens) in step {
            results[index].extend(values.by_ref().take(tokens * VOCAB));
        }
    }
    results
}

fn chunks(sizes: &[usize]) -> Vec<Vec<(usize, usize)>> {
    sizes.iter().map(|&size| vec![(0, size)]).collect()
}

/// Every recipe's model, one with all the ways to mix tokens, and one with a window, QK-norm, a shared expert and a soft cap.
fn architectures(context: usize) -> Vec<Value> {
    let windowed = json!({
        "vocab": VOCAB, "context": context, "width": 12, "layers": 2, "dropout": 0.5, "head": {"soft_cap": 2},
        "block": {"attention": {"heads": 6, "kv_heads": 2, "head_size": 6, "rope": true, "qk_norm": true, "window": 5}},
        "overrides": [{"layers": [1], "attention": {"window": 70}, "mlp": {"type": "moe", "shared_hidden": 7}}]
    });
    recipes().iter().map(|(_, recipe)| small(recipe, context)).chain([hybrid(context), windowed]).collect()
}

fn hybrid(context: usize) -> Value {
    json!({
        "vocab": VOCAB, "context": context, "width": 12, "layers": 3, "embedding": "embedding",
        "block": {"attention": {"heads": 2, "rope": {"size": 4}, "output_gate": true}, "parallel": true},
        "overrides": [
            {"layers": [0], "attention": {"type": "gated_delta_net", "key_heads": 2, "head_size": 35, "key_size": 9}},
            {"layers": [1], "attention": {"type": "short_conv", "kernel": 5}, "norm_placement": "both"},
        ]
    })
}

#[test]
fn a_recurrent_state_has_the_same_bits_however_the_tokens_are_cut() {
    let ids = random_ids("ids", 101, VOCAB);
    for (isa, device) in every_isa() {
        let mut model = model(&hybrid(ids.len()), DType::F32, &device);
        let whole = cached(&mut model, &[&ids], &chunks(&[101]));
        for sizes in [&[1; 101][..], &[31, 2, 31, 1, 36], &[3, 70, 7, 21]] {
            assert_eq!(cached(&mut model, &[&ids], &chunks(sizes)), whole, "{sizes:?} on {isa}");
        }
    }
}

#[test]
fn any_chunks_give_the_logits_of_the_whole() {
    // The long ones end on, and step over, the edges of pages and of a span of keys.
    let table: [&[usize]; 5] = [&[7], &[3, 4], &[1; 7], &[63, 1, 1, 2, 70], &[255, 1, 1, 1, 13]];
    let ids = random_ids("ids", 271, VOCAB);
    let devices = Vec::from_iter(every_isa());
    for config in architectures(ids.len()) {
        let expected = full(&config, &ids);
        let paths = devices.iter().map(|(isa, device)| (isa.name(), device.clone(), DType::F32, 2e-5));
        for (name, device, dtype, tolerance) in paths.chain([("f64", cpu(), DType::F64, 1e-12)]) {
            let mut model = model(&config, dtype, &device);
            for sizes in table {
                let got = cached(&mut model, &[&ids], &chunks(sizes)).remove(0);
                let expected = &expected[..sizes.iter().sum::<usize>() * VOCAB];
                assert_close(&got, expected, tolerance, &format!("{sizes:?} on {name}: {config}"));
            }
        }
    }
}

#[test]
fn sequences_in_a_batch_match_their_solo_logits() {
    let sequences = [("a", 5), ("b", 8), ("c", 70)].map(|(label, length)| random_ids(label, length, VOCAB));
    let steps =
        [vec![(0, 2), (1, 5)], vec![(2, 66), (0, 1), (1, 1)], vec![(1, 2), (2, 3)], vec![(0, 2), (2, 1)]];
    for config in architectures(70) {
        let mut model = model(&config, DType::F64, &threads(3));
        for (got, ids) in
            cached(&mut model, &sequences.each_ref().map(Vec::as_slice), &steps).iter().zip(&sequences)
        {
            assert_close(got, &full(&config, ids), 1e-12, &config.to_string());
        }
    }
}

#[test]
fn bf16_weights_keep_neighbouring_positions_apart() {
    // One token among like ones: only RoPE tells the later positions how far back it is.
    let config = json!({
        "vocab": VOCAB, "context": 258, "width": 8, "layers": 1, "embedding": "embedding",
        "block": {"attention": {"heads": 1, "rope": true, "window": 6}}
    });
    let device = cpu();
    let mut ids = vec![3; 258];
    ids[254] = 9;
    let mut halved = model(&config, DType::BF16, &device);
    let got = cached(&mut halved, &[&ids], &chunks(&[256, 1, 1])).remove(0);
    halved.to(DType::F64).unwrap();
    assert_close(&got, &cached(&mut halved, &[&ids], &chunks(&[258]))[0], 2e-5, "bf16");
    let (at_256, at_257) = got[256 * VOCAB..].split_at(VOCAB);
    assert!(at_256.iter().zip(at_257).any(|(a, b)| (a - b).abs() > 1e-2));
}

#[test]
fn the_cache_ends_at_the_context_and_can_rewind() {
    let device = cpu();
    let config = architectures(8).pop().unwrap();
    let mut model = model(&config, DType::F64, &device);
    let plan = model.build(Build::evaluation([1, 8])).unwrap();
    let mut cache = plan.new_cache().unwrap();
    let mut logits = plan.new_output().unwrap();
    let row = |ids: &[i32]| Tensor::from_slice(ids, [1, ids.len()], &device).unwrap();
    assert_refused(model.decode(&row(&[1]), &mut logits, 0), "decodes with a cache");
    assert_refused(cache.advance(&[(0, 9)]), "9 tokens do not fit in the context of 8");
    model.decode(&row(&[1, 2, 3, 4, 5, 6, 7, 8]), &mut logits, cache.advance(&[(0, 8)]).unwrap()).unwrap();
    assert_refused(cache.advance(&[(0, 1)]), "9 tokens do not fit");

    cache.rewind(0, 2);
    model.decode(&row(&[30]), &mut logits, cache.advance(&[(0, 1)]).unwrap()).unwrap();
    assert_close(&logits.to_vec().unwrap(), &full(&config, &[1, 2, 30])[2 * VOCAB..], 1e-12, "rewound");
}
