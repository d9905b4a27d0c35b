//! Weights pack once, and exist once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use crate::*;

fn packed(module: &dyn Module) -> Vec<String> {
    names(
        module
            .named_parameters(Depth::All)
            .into_iter()
            .filter(|(_, parameter)| parameter.is_packed())
            .collect(),
    )
}

#[test]
fn weights_pack_at_first_use_or_on_request_and_read_back_exactly() -> Result<()> {
    let ways: [fn(&mut Model) -> Result<()>; 3] = [
        infer,
        |model| model.pack_weights(),
        |model| {
            model.load_state_dict(&on_disk(model)?.0, &LoadOptions::strict().residency(Residency::Packed))
        },
    ];
    for (way, dtype) in
        ways.into_iter().flat_map(|way| [DType::F32, DType::BF16, DType::F16].map(|dtype| (way, dtype)))
    {
        let mut model = randomised(model(), 1);
        model.to(dtype)?;
        let before = contents(&model);
        let dense = model.state_dict()?;
        model.build(Build::evaluation([1, 6]))?;
        assert!(packed(&model).is_empty());
        way(&mut model)?;
        let matrices =
            before.iter().filter(|parameter| parameter.1.shape.len() > 1 && parameter.0 != "embedding.wpe");
        let matrices: Vec<_> = matrices.map(|parameter| parameter.0.clone()).collect();
        for (name, source) in model.state_dict()?.iter() {
            assert_eq!(
                (source.dtype(), source.read()?.to_vec::<f32>()?),
                (dtype, dense.get(name)?.to_vec()?),
                "{name}"
            );
        }
        assert_eq!(packed(&model), matrices);
    }
    Ok(())
}

#[test]
fn training_after_inference_is_as_if_there_had_been_none() -> Result<()> {
    let mut used = randomised(model(), 1);
    let mut fresh = randomised(model(), 1);
    for _ in 0..2 {
        let before = logits(&mut used)?;
        train_a_step(&mut used)?;
        train_a_step(&mut fresh)?;
        assert_eq!(contents(&used), contents(&fresh));
        assert_ne!(logits(&mut used)?, before);
    }
    assert_eq!(logits(&mut used)?, logits(&mut fresh)?);
    Ok(())
}

/// A user's packing: the values backwards.
struct Reversed(Vec<f32>, Shape);

impl Packed for Reversed {
    fn unpack(&self) -> Result<Tensor> {
        Tensor::from_slice(&self.0.iter().rev().copied().collect::<Vec<_>>(), self.1, &device())
    }

    fn bytes(&self) -> usize {
        4 * self.0.len()
    }
}

/// Gives the count of packings.
fn pack_reversed(parameter: &Parameter) -> impl Fn() -> usize + use<> {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    parameter.set_packing(move |dense| {
        counter.fetch_add(1, Ordering::Relaxed);
        // Gives a second thread its chance to start packing too.
        std::thread::yield_now();
        Ok(Reversed(dense.to_vec()?.into_iter().rev().collect(), dense.shape()))
    });
    move || count.load(Ordering::Relaxed)
}

#[test]
fn a_users_packing_runs_once_for_each_value_on_any_number_of_threads() -> Result<()> {
    let custom = Custom::new(1);
    let packings = pack_reversed(&custom.gain);
    let bytes = custom.gain.resident_bytes();
    for round in 1..=20 {
        custom.gain.bind(Tensor::from_slice(&[1.0, 2.0, round as f32], [3], &device())?)?;
        let start = Barrier::new(8);
        let gain = &custom.gain;
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    start.wait();
                    assert_eq!(
                        gain.packed().unwrap().packed::<Reversed>().unwrap().0,
                        [round as f32, 2.0, 1.0]
                    );
                });
            }
        });
        custom.pack_weights()?;
        assert_eq!(custom.state_dict()?.get("gain")?.to_vec::<f32>()?, [1.0, 2.0, round as f32]);
        assert_eq!((packings(), gain.is_packed(), gain.resident_bytes()), (round, true, bytes));
    }
    Ok(())
}

#[test]
fn a_packing_that_comes_late_still_applies() -> Result<()> {
    let layer = randomised(linear(3, 5), 1);
    let weight = layer.get_parameter("weight")?;
    let before = contents(&layer);
    layer.pack_weights()?;
    let _ = pack_reversed(&weight);
    assert!(weight.packed()?.packed::<Reversed>().is_some());
    assert_eq!(contents(&layer), before);

    let table = Embedding::new(EmbeddingConfig::new(5, 3), &device())?;
    table.pack_weights()?;
    Linear::tied(&table.get_parameter("weight")?)?.pack_weights()?;
    assert_eq!(packed(&table), ["weight"]);
    Ok(())
}

#[test]
fn clones_infer_on_several_threads_from_one_set_of_weights() -> Result<()> {
    let shared = randomised(model(), 1);
    let want = logits(&mut randomised(model(), 1))?;
    let threads =
        [(); 4].map(|()| shared.clone()).map(|mut clone| std::thread::spawn(move || logits(&mut clone)));
    for thread in threads {
        assert_eq!(thread.join().unwrap()?, want);
    }
    Ok(())
}
