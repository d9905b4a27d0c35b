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

        // The gradients are stored as the weights are, so they load as a checkpoint, which must use them all. One of
        // zeros shows what loading adds, as it does 1 to Gemma's gains.
        let loaded = |factor: f64| {
            let gradients = Checkpoint::of(family).map(|name, _| {
                let mut gradient = want.get(&format!("grad.{name}")).unwrap();
                gradient.scale(factor).unwrap();
                Some((name.into(), gradient))
            });
            gradients.open()?.model().state_dict()
        };
        let [gradients, added] = [loaded(1.0)?, loaded(0.0)?];
        for (name, parameter) in model.named_parameters(Depth::All) {
            let pairs = values(&gradients, &name).into_iter().zip(values(&added, &name));
            assert_close(
                &parameter.grad().unwrap().to_vec()?,
                &Vec::from_iter(pairs.map(|(gradient, added)| gradient - added)),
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
fn decoding_with_the_cache_gives_the_same_logits() -> Result<()> {
    for family in families() {
        let mut model = LanguageModel::open(fixture(family), &device())?.model().clone();
        let plan = model.build(Build::evaluation([1, 9]))?;
        let [ids, _] = ids_and_targets(family);
        let want = values(&expected(family), "logits");
        let mut cache = plan.new_cache()?;
        let mut logits = plan.new_output()?;
        let mut at = 0;
        for count in [9, 1, 1, 5, 2].into_iter().chain([1; 14]) {
            let input = Tensor::from_slice(&ids[at..at + count], [1, count], &device())?;
            model.decode(&input, &mut logits, cache.advance(&[(0, count)])?)?;
            assert_close(&logits.to_vec()?, &want[37 * at..37 * (at + count)], &format!("{family} at {at}"));
            at += count;
        }
    }
    Ok(())
}

#[test]
fn every_family_quantizes() -> Result<()> {
    for family in families() {
        let mut options = OpenOptions::default();
        options.weights = Some(mila::Format::INT8);
        let got = logits_of(&mut LanguageModel::open_with(fixture(family), &options, &device())?, family)?;
        let errors =
            got.iter().zip(values(&expected(family), "logits")).map(|(got, want)| (got - want).abs());
        let mean = errors.sum::<f32>() / got.len() as f32;
        assert!((TOLERANCE..0.05).contains(&mean), "{family}'s logits are off by {mean}");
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
