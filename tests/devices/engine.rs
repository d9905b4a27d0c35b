//! The paged KV cache's types and its forks, and the engine's continuous batching and prefix caching.

use mila::nn::{Attention, InitSpec, Model};
use mila::prelude::*;
use mila::{Engine, EngineOptions, LanguageModel, Result, Sampling};
use serde_json::json;

use crate::models::architectures;
use crate::support::*;

/// A prompt, and then steps of it and of two forks, each of which copies the page that it was cut in.
fn forks(place: &Place, cache: DType, head_size: usize) -> Result<Results> {
    let config = json!({"width": 16, "heads": 2, "kv_heads": 1, "head_size": head_size});
    let mut layer = Attention::declare(serde_json::from_value(config)?, &place.device)?;
    layer.init_weights(&InitSpec::new(1))?;
    layer.to(place.dtype)?;
    for (name, parameter) in layer.named_parameters(mila::nn::Depth::All) {
        parameter.bind(place.noise(parameter.spec().shape, place.dtype, &name, 0.25)?)?;
    }
    let plan = layer.build(place.build(Build::evaluation([1, 70, 16])))?;
    let mut cache = plan.new_cache_as(cache)?;
    let mut results = Vec::new();
    for (index, step) in [&[(0, 70)][..], &[(1, 3), (2, 1)], &[(0, 1), (1, 1), (2, 1)]].iter().enumerate() {
        let rows = step.iter().map(|(_, tokens)| tokens).sum();
        let mut output = place.poison(plan.output)?;
        let input = place.values([1, rows, 16], &index.to_string())?;
        layer.decode_at(&input, &mut output, &mut cache.advance(step)?)?;
        results.push(result(format!("step {index}"), &output));
        if index == 0 {
            cache.fork(0, 1, 66)?;
            cache.fork(0, 2, 2)?;
        }
    }
    Ok(results)
}

in_each_dtype!(caches_of_each_type, |dtype| {
    let run = |cache, head_size| {
        let [expected, got] = [(&*CPU, DType::F32), (&*CUDA, dtype)].map(|(device, arithmetic)| {
            forks(&Place { device: device.clone(), arithmetic, dtype }, cache, head_size).unwrap()
        });
        // A key on the edge between two 16-bit values may round either way.
        differences(&got, &expected, tolerance(dtype).max(tolerance(cache)))
    };
    [DType::F32, DType::F16, DType::BF16]
        .into_iter()
        .flat_map(|cache| [run(cache, 16), run(cache, 5)].concat())
        .collect()
});

#[test]
#[ignore = "needs CUDA"]
fn a_sequence_in_a_changing_batch_stays_near_its_solo_result() -> Result<()> {
    let long = Vec::from_iter((0..67).map(|at| at * at % 19));
    let prompts = [long.clone(), vec![4, 2], [&long[..65], &[1, 1]].concat()];
    for (name, mut config) in architectures() {
        config["vocab"] = 19.into();
        let mut model = LanguageModel::new(Model::new(serde_json::from_value(config)?, &CUDA)?, None);
        let mut options = EngineOptions::default();
        let mut sampling = Sampling::greedy(5);
        options.batch = 2;
        options.chunk = 40;
        sampling.repetition_penalty = 1.5;
        let mut engine = Engine::new(&mut model, &options)?;
        let mut ids = Vec::new();
        for prompt in &prompts {
            ids.push(engine.add(prompt, &sampling)?);
            engine.step()?.for_each(drop);
        }
        while !engine.is_idle() {
            engine.step()?.for_each(drop);
        }
        let together = Vec::from_iter(ids.into_iter().filter_map(|id| engine.remove(id)));
        assert_eq!(together[2].reused, 65);
        for (prompt, together) in prompts.clone().into_iter().zip(together) {
            let alone = model.generate(&[prompt], &sampling, |_, _| Ok(()))?.completions.remove(0);
            assert_eq!(together.ids, alone.ids, "{name}");
            let [got, expected] =
                [together, alone].map(|completion| vec![(name.to_owned(), completion.logprobs)]);
            assert_eq!(differences(&got, &expected, 2e-5), [""; 0]);
        }
    }
    Ok(())
}
