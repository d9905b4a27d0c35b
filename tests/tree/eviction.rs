//! Weights that a file backs can leave memory, and come back as they were.

use std::fs;

use tempfile::TempDir;

use crate::*;

fn loaded(residency: Residency) -> Result<(Model, TempDir)> {
    let (dict, folder) = on_disk(&randomised(model(), 1))?;
    let model = model();
    model.load_state_dict(&dict, &LoadOptions::strict().residency(residency))?;
    Ok((model, folder))
}

#[test]
fn evicted_weights_come_back_when_used_or_prefetched() -> Result<()> {
    let want = logits(&mut randomised(model(), 1))?;
    let bytes = 4 * model().parameter_count();
    for residency in [Residency::Dense, Residency::Packed, Residency::OnDisk] {
        let (mut model, _folder) = loaded(residency)?;
        assert_eq!(model.resident_bytes() == 0, residency == Residency::OnDisk);
        assert_eq!(logits(&mut model)?, want);

        let resident = model.resident_bytes();
        assert_eq!((model.evict_weights(), model.resident_bytes()), (resident, 0));
        assert_eq!(contents(&model), contents(&randomised(crate::model(), 1)));
        assert_eq!(model.resident_bytes(), 0);
        assert_eq!((logits(&mut model)?, model.resident_bytes()), (want.clone(), resident));

        model.evict_weights();
        model.prefetch_weights()?;
        assert_eq!(model.resident_bytes(), bytes);
    }
    Ok(())
}

#[test]
fn weights_that_no_file_holds_stay() -> Result<()> {
    let copy = model();
    let model = randomised(model(), 1);
    copy.load_state_dict(&model.state_dict()?, &LoadOptions::strict().residency(Residency::OnDisk))?;
    assert_eq!((model.evict_weights(), copy.evict_weights()), (0, 0));
    assert_eq!(contents(&copy), contents(&model));
    Ok(())
}

/// Any history of changes and evictions ends where the same changes alone do.
#[test]
fn an_outdated_weight_never_comes_back() -> Result<()> {
    let changes: [fn(&mut Model) -> Result<()>; 9] = [
        train_a_step,
        infer,
        |model| model.get_parameter("head.weight")?.update(|table| table.scale(0.5)),
        |model| model.get_parameter("norm.weight")?.bind(filled([20], 2.0)),
        |model| model.init_weights(&InitSpec::new(3).refill()),
        |model| {
            model.release_parameter("norm.bias")?;
            model.init_weights(&InitSpec::new(4))
        },
        |model| {
            model.to(DType::BF16)?;
            model.to(DType::F32)
        },
        |model| model.load_state_dict(&randomised(crate::model(), 5).state_dict()?, &LoadOptions::strict()),
        |model| model.load_state_dict(&on_disk(&randomised(crate::model(), 6))?.0, &LoadOptions::strict()),
    ];
    for random in (0..120).map(Random::new) {
        let (mut evicted, _folder) = loaded(Residency::Packed)?;
        let mut kept = randomised(model(), 1);
        let history = [0, 1, 2, 3].map(|step| random.below(step, 9) as usize);
        for (step, &change) in history.iter().enumerate() {
            changes[change](&mut evicted)?;
            changes[change](&mut kept)?;
            if step == 3 || random.below(9 + step as u64, 2) == 0 {
                evicted.evict_weights();
            }
        }
        assert!(contents(&evicted) == contents(&kept), "{history:?}");
    }
    Ok(())
}

#[test]
#[cfg(unix)]
fn a_file_that_is_replaced_still_serves_and_one_that_is_rewritten_is_refused() -> Result<()> {
    let (mut model, folder) = loaded(Residency::OnDisk)?;
    mila::write_safetensors(folder.path().join("state"), &randomised(crate::model(), 2).state_dict()?)?;
    assert_eq!(logits(&mut model)?, logits(&mut randomised(crate::model(), 1))?);

    let (mut model, folder) = loaded(Residency::OnDisk)?;
    fs::write(folder.path().join("state"), "something else")?;
    assert_refused(model.prefetch_weights(), &["`embedding.wte`", "has changed since it was opened"]);
    assert_refused(logits(&mut model), &["has changed since it was opened"]);
    Ok(())
}
