//! Forking, rewinding and resetting the cache, and holding it in 16 bits.

use mila::nn::{Model, Plan};
use mila::prelude::*;
use mila::{KvCache, Random};
use serde_json::json;

use crate::common::*;

const CONTEXT: usize = 300;

struct Built {
    model: Model,
    plan: Plan,
}

fn built(heads: usize, head_size: usize, dtype: DType, device: &Device) -> Built {
    let config = json!({
        "vocab": VOCAB, "context": CONTEXT, "width": 10, "layers": 2, "embedding": "embedding",
        "block": {"attention": {"heads": heads, "kv_heads": 1, "head_size": head_size, "rope": true}}
    });
    let mut model = model(&config, dtype, device);
    let plan = model.build(Build::evaluation([CONTEXT, 1]).poisoned()).unwrap();
    Built { model, plan }
}

/// Adds `ids` to a sequence, and gives their logits.
fn feed(Built { model, plan }: &mut Built, cache: &mut KvCache, sequence: usize, ids: &[i32]) -> Vec<f64> {
    let input = Tensor::from_slice(ids, [ids.len(), 1], &plan.device).unwrap();
    let mut logits = plan.new_output().unwrap();
    model.decode(&input, &mut logits, cache.advance(&[(sequence, ids.len())]).unwrap()).unwrap();
    logits.to_vec().unwrap()
}

#[test]
fn after_any_forks_and_rewinds_a_sequence_is_its_tokens() {
    let mut model = built(2, 6, DType::F32, &threads(2));
    for (seed, dtype) in [(1, DType::F32), (2, DType::F16)] {
        let mut cache = model.plan.new_cache_as(dtype).unwrap();
        let mut held = vec![Vec::<i32>::new(); 4];
        for step in 0..400 {
            let below =
                |label, bound: usize| Random::new(seed).fork(step).below(label, bound as u64) as usize;
            let this = below(0, 4);
            let other = below(1, 4);
            // Cuts fall anywhere, and often on the edge of a page.
            let cut = below(2, held[other].len() + 1) / [1, 64][below(3, 2)] * [1, 64][below(3, 2)];
            match below(4, 40) {
                0 => {
                    cache.reset();
                    held.fill(Vec::new());
                }
                1..=9 => {
                    cache.fork(other, this, cut).unwrap();
                    held[this] = held[other][..cut].to_vec();
                }
                10..=13 => {
                    cache.rewind(other, cut);
                    held[other].truncate(cut);
                }
                14..=16 => cache.reserve(this, below(5, CONTEXT)).unwrap(),
                _ if held[this].len() < CONTEXT => {
                    let count = 1 + below(5, [1, 90][below(6, 2)].min(CONTEXT - held[this].len()));
                    let ids = random_ids(&step.to_string(), count, VOCAB);
                    held[this].extend(&ids);
                    let mut fresh = model.plan.new_cache_as(dtype).unwrap();
                    let expected = feed(&mut model, &mut fresh, 0, &held[this]);
                    assert!(
                        expected.ends_with(&feed(&mut model, &mut cache, this, &ids)),
                        "step {step} in {dtype}"
                    );
                }
                _ => {}
            }
            assert!((0..4).all(|sequence| cache.tokens(sequence) == held[sequence].len()));
        }
        // Four sequences need 20 pages at most, and growth doubles: no page was lost.
        assert!(cache.bytes() <= 2 * 20 * 64 * cache.token_bytes());
    }
}

#[test]
fn a_sliding_window_that_gives_pages_back_changes_no_bit() {
    const LONG: usize = 900;
    let config = json!({
        "vocab": VOCAB, "context": LONG, "width": 6, "layers": 3, "embedding": "embedding",
        "block": {"attention": {"heads": 1, "rope": true}, "mlp": null},
        "overrides": [{"layers": [0], "attention": {"window": 9}}, {"layers": [2], "attention": {"window": 129}}]
    });
    let mut model = model(&config, DType::F32, &threads(2));
    let plan = model.build(Build::evaluation([LONG, 1]).poisoned()).unwrap();
    let mut model = Built { model, plan };
    let mut plain = model.plan.new_cache().unwrap();
    let mut sliding = model.plan.new_cache().unwrap();
    sliding.slide_windows(100);
    let mut refused = 0;
    // The most tokens that each sequence has had before a step.
    let mut furthest = [0; 3];
    for step in 0..600 {
        let below = |label, bound: usize| Random::new(3).fork(step).below(label, bound as u64) as usize;
        let [this, other] = [0, 1].map(|label| below(label, 3));
        let held = plain.tokens(other);
        let cut = held - below(2, held.min([64, LONG][below(3, 2)]) + 1);
        match below(4, 12) {
            0 if sliding.fork(other, this, cut).is_ok() => {
                plain.fork(other, this, cut).unwrap();
                furthest[this] = furthest[other];
            }
            0 => {
                assert!(cut + 64 < furthest[other], "step {step}");
                refused += 1;
            }
            1 => {
                sliding.rewind(other, cut);
                assert!(
                    sliding.tokens(other) == cut
                        || (sliding.tokens(other) == 0 && cut + 64 < furthest[other])
                );
                plain.rewind(other, sliding.tokens(other));
            }
            _ if held < LONG => {
                let ids = random_ids(
                    &step.to_string(),
                    1 + below(5, [1, 150][below(6, 2)].min(LONG - held)),
                    VOCAB,
                );
                furthest[other] = if held == 0 { 0 } else { held.max(furthest[other]) };
                let expected = feed(&mut model, &mut plain, other, &ids);
                assert_eq!(feed(&mut model, &mut sliding, other, &ids), expected, "step {step}");
            }
            _ => {}
        }
    }
    assert!(refused > 0 && sliding.bytes() < plain.bytes());
}

#[test]
fn a_fork_takes_no_memory_until_it_writes() {
    let mut model = built(2, 6, DType::F32, &cpu());
    let mut cache = model.plan.new_cache().unwrap();
    feed(&mut model, &mut cache, 0, &[1; 250]);
    let bytes = cache.bytes();
    assert_eq!((bytes, cache.token_bytes()), (256 * 96, 2 * 2 * 6 * 4));
    for sequence in 1..100 {
        cache.fork(0, sequence, 250).unwrap();
    }
    assert_eq!(cache.bytes(), bytes);
    // Each copies only the last page.
    for sequence in 1..5 {
        feed(&mut model, &mut cache, sequence, &[2]);
    }
    assert_eq!(cache.bytes(), 2 * bytes);
    assert_refused(cache.fork(0, 1, 251), "which holds 250");
}

#[test]
fn single_tokens_get_the_bits_of_a_prompt_in_each_type_and_16_bits_stay_near() {
    let ids = random_ids("ids", 270, VOCAB);
    // Each GQA group size has its own kernel.
    for (heads, head_size) in [(1, 64), (2, 32), (3, 64), (4, 128), (5, 64), (7, 64), (3, 22)] {
        let mut exact = built(heads, head_size, DType::F64, &cpu());
        let mut cache = exact.plan.new_cache().unwrap();
        let expected = feed(&mut exact, &mut cache, 0, &ids);
        for (isa, device) in every_isa() {
            let mut model = built(heads, head_size, DType::F32, &device);
            for (dtype, tolerance) in [(DType::F32, 2e-5), (DType::F16, 3e-3), (DType::BF16, 2e-2)] {
                let mut cache = model.plan.new_cache_as(dtype).unwrap();
                let label = format!("{heads} heads, {dtype}, {isa}");
                let whole = feed(&mut model, &mut cache, 0, &ids);
                assert_close(&whole, &expected, tolerance, &label);
                for at in [269, 256, 255, 129, 128, 127, 64, 33, 0] {
                    cache.rewind(0, at);
                    assert_eq!(
                        feed(&mut model, &mut cache, 0, &ids[at..=at]),
                        whole[at * VOCAB..][..VOCAB],
                        "{label}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_step_that_is_refused_leaves_no_unwritten_tokens_in_the_cache() -> mila::Result<()> {
    let device = cpu();
    let Built { mut model, plan } = built(2, 4, DType::F32, &device);
    let mut cache = plan.new_cache()?;
    let mut logits = plan.new_output()?;
    let ids = |count| Tensor::from_slice(&vec![1; count], [count, 1], &device);
    model.decode(&ids(3)?, &mut logits, cache.advance(&[(0, 3)])?)?;
    assert!(model.decode(&ids(2)?, &mut logits, cache.advance(&[(0, 1), (1, 3)])?).is_err());
    assert_eq!([cache.tokens(0), cache.tokens(1)], [3, 0]);
    Ok(())
}
