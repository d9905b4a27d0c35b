//! Each family gives transformers' logits, loss, gradients and training curve.

use mila::nn::{Batch, Depth, Model, Optimizer, OptimizerConfig, Residency};
use mila::{OpenOptions, Sampling};
use serde_json::json;

use crate::*;

fn for_training(family: &str) -> Result<(Model, [Batch; 1])> {
    let mut model = LanguageModel::open(fixture(family), &device())?.model().clone();
    model.build(Build::training([2, 32]).poisoned())?;
    let [ids, targets] = ids_and_targets(family);
    Ok((model, [Batch::new(&ids, &targets, 32, &device())?]))
}

#[test]
fn every_family_has_a_fixture_and_every_fixture_a_family() -> Result<()> {
    for family in families() {
        assert!(
            fixture(family).is_dir(),
            "`{family}` has no fixture; add it to scripts/make_fixtures.py, and run that"
        );
        assert_eq!(Checkpoint::of(family).config["model_type"], family);
    }
    let folders = fs::read_dir(fixture(""))?.flatten().filter(|entry| entry.path().is_dir());
    assert_eq!(folders.count(), families().count());
    Ok(())
}

#[test]
fn logits_match_however_the_weights_are_held() -> Result<()> {
    for family in families() {
        for residency in [Residency::Dense, Residency::Packed, Residency::OnDisk] {
            let mut options = OpenOptions::default();
            options.residency = residency;
            let mut model = LanguageModel::open_with(fixture(family), &options, &device())?;
            let want = expected(family);
            assert_close(&logits_of(&mut model, family)?, &values(&want, "logits"), family);

            model.model().evict_weights();
            assert_eq!(model.model().resident_bytes(), 0, "{family}");
            assert_close(&logits_of(&mut model, family)?, &values(&want, "logits"), family);
        }
    }
    Ok(())
}

#[test]
fn the_loss_and_every_gradient_match() -> Result<()> {
    for family in families() {
        let (mut model, batch) = for_training(family)?;
        let want = expected(family);
        model.backpropagate(&batch)?;
        let metrics = model.take_metrics()?;
        assert_close(&[(metrics.loss + metrics.aux_loss) as f32], &values(&want, "loss"), family);

        // The gradients are stored as the weights are, so they load as a checkpoint, which must use them all.
        let gradients = Checkpoint::of(family)
            .map(|name, _| Some((name.into(), want.get(&format!("grad.{name}")).unwrap())));
        let gradients = gradients.open()?.model().state_dict()?;
        for (name, parameter) in model.named_parameters(Depth::All) {
            assert_close(
                &parameter.grad().unwrap().to_vec()?,
                &values(&gradients, &name),
                &format!("{family} {name}"),
            );
        }
    }
    Ok(())
}

#[test]
fn five_steps_of_adamw_match() -> Result<()> {
    for family in families() {
        let (mut model, batch) = for_training(family)?;
        let mut optimizer = Optimizer::new(&OptimizerConfig::adamw(1e-2), &model)?;
        let mut losses = Vec::new();
        for _ in 0..5 {
            model.backpropagate(&batch)?;
            losses.push(model.take_metrics()?.loss as f32);
            optimizer.step()?;
        }
        assert_close(&losses, &values(&expected(family), "step_losses"), family);
    }
    Ok(())
}

#[test]
fn generation_picks_transformers_likeliest_token() -> Result<()> {
    let mut greedy = Sampling::default();
    greedy.temperature = 0.0;
    greedy.max_tokens = 1;
    greedy.ignore_eos = true;
    for family in families() {
        let ids: Vec<u32> = ids_and_targets(family)[0].iter().map(|&id| id as u32).collect();
        let prompts: Vec<_> = (1..=32).map(|length| ids[..length].to_vec()).collect();
        let generation =
            LanguageModel::open(fixture(family), &device())?.generate(&prompts, &greedy, |_, _| Ok(()))?;
        for (completion, row) in
            generation.completions.iter().zip(values(&expected(family), "logits").chunks(37))
        {
            let best = row.iter().copied().fold(f32::MIN, f32::max);
            assert_close(&[row[completion.ids[0] as usize]], &[best], family);
        }
    }
    Ok(())
}

#[test]
fn a_long_context_sizes_neither_the_workspace_nor_the_cache() -> Result<()> {
    let sizes = |context: usize| -> Result<_> {
        let mut model = Checkpoint::of("qwen3").with(json!({ "max_position_embeddings": context })).open()?;
        let training = model.model_mut().build([2, 32])?.workspace_bytes;
        let plan = model.model_mut().build(Build::evaluation([2, 32]))?;
        let mut cache = plan.new_cache()?;
        cache.advance(&[(0, 32)])?;
        Ok([training, plan.workspace_bytes, cache.bytes()])
    };
    assert_eq!(sizes(131_072)?, sizes(1024)?);
    Ok(())
}
