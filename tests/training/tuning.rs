//! Runs with frozen weights and adapters.

use mila::nn::{Depth, StateDict};
use mila::prelude::*;
use mila::{Footprint, LanguageModel, Result, Tokens, Trained, read_safetensors};

use crate::common::runs::Scratch;
use crate::common::*;

const LORA: &str = r#"model.lora={"rank": 2, "dropout": 0.1}"#;

/// A scratch folder with a run in `base`, and other text to tune it on.
fn with_base() -> Scratch {
    let scratch = Scratch::new();
    // Adapters can't widen the range of the logits, which the head decides.
    scratch.train("base", &["model.init.std=0.3"]).unwrap();
    scratch.write("text.txt", "very odd ".repeat(30));
    scratch
}

fn tune(scratch: &Scratch, out: &str, changes: &[&str], stop_after: Option<u64>) -> Result<Trained> {
    let mut options = scratch.options(out);
    options.init = Some(scratch.path("base"));
    options.resume = true;
    options.stop_after = stop_after;
    mila::train(&scratch.config(changes), &options, &cpu(), |_| {})
}

fn weights(scratch: &Scratch, folder: &str) -> StateDict {
    read_safetensors(scratch.path(&format!("{folder}/model.safetensors")), &cpu()).unwrap()
}

fn loss(model: &mut LanguageModel) -> Result<f64> {
    let ids: Vec<u32> = (0..40).map(|at| at * at % 11).collect();
    Ok(model.evaluate(&Tokens::from(ids), None)?.loss)
}

#[test]
fn only_what_is_not_frozen_changes() -> Result<()> {
    let scratch = with_base();
    type Learns = fn(&str) -> bool;
    let cases: [(&[&str], Learns); 3] = [
        (&[r#"train.freeze=["embedding", "blocks.0"]"#], |name| {
            name.starts_with("blocks.1") || name.starts_with("norm")
        }),
        (&[r#"train.freeze=["*"]"#, r#"train.unfreeze=["*.mlp.up"]"#], |name| name.contains(".mlp.up.")),
        (&[LORA, r#"train.unfreeze=["norm"]"#], |name| name.starts_with("norm")),
    ];
    for (index, (changes, learns)) in cases.into_iter().enumerate() {
        let run = index.to_string();
        tune(&scratch, &run, changes, None)?;
        let before = weights(&scratch, "base");
        let after = weights(&scratch, &run);
        for name in before.names() {
            let changed = before.get(name)?.to_vec::<f32>()? != after.get(name)?.to_vec::<f32>()?;
            assert_eq!(changed, learns(name), "{changes:?}: {name}");
        }
    }
    Ok(())
}

#[test]
fn the_configs_dropout_takes_the_place_of_the_models() -> Result<()> {
    let scratch = Scratch::new();
    scratch.train("base", &["model.block.dropout=0.1"])?;
    let rates = |trained: Trained| {
        let config = trained.model.model().config();
        (config.dropout, config.blocks().unwrap()[1].dropout)
    };
    assert_eq!(rates(tune(&scratch, "kept", &[], None)?), (0.0, Some(0.1)));
    tune(&scratch, "run", &["model.dropout=0.3"], Some(4))?;
    assert_refused(tune(&scratch, "run", &["model.dropout=0.2"], None), "`model.dropout` was 0.3");
    assert_eq!(rates(tune(&scratch, "run", &["model.dropout=0.3"], None)?), (0.3, Some(0.3)));
    assert_ne!(scratch.metrics("run")[0]["loss"], scratch.metrics("kept")[0]["loss"]);
    Ok(())
}

#[test]
fn adapters_learn_resume_reopen_and_merge_over_any_storage() -> Result<()> {
    let scratch = with_base();
    for storage in ["f32", "bf16", "int8", "int4"] {
        let held = format!("model.quantization.weight_storage={storage}");
        let changes = [LORA, &held, "train.steps=20"];
        let broken = format!("{storage}-broken");
        let mut trained = tune(&scratch, storage, &changes, None)?;
        let log = scratch.metrics(storage);
        let [first, last] = [&log[0]["loss"], &log[19]["val_loss"]].map(|loss| loss.as_f64().unwrap());
        assert!(last < 0.9 * first, "{storage}: from {first} to {last}");

        tune(&scratch, &broken, &changes, Some(7))?;
        tune(&scratch, &broken, &changes, None)?;
        scratch.assert_same_run(&broken, storage);

        let expected = loss(&mut trained.model)?;
        let mut opened = LanguageModel::open(scratch.path(storage), &cpu())?;
        assert_close(&[loss(&mut opened)?], &[expected], 1e-6, storage);
        let saved = scratch.path(&format!("{storage}-merged"));
        opened.merged(None)?.save(&saved)?;
        let mut merged = LanguageModel::open(saved, &cpu())?;
        assert!(merged.model().named_parameters(Depth::All).iter().all(|(name, _)| !name.contains("lora")));
        // The CPU rounds activations to 14 bits beside integer weights.
        assert_close(
            &[loss(&mut merged)?],
            &[expected],
            if storage.starts_with("int") { 1e-3 } else { 1e-5 },
            storage,
        );
    }
    Ok(())
}

#[test]
fn the_estimate_counts_what_a_run_holds() -> Result<()> {
    let scratch = with_base();
    let cases: [&[&str]; 4] = [
        &[r#"train.freeze=["blocks.0", "*.bias"]"#],
        &[LORA],
        &[LORA, "model.quantization.weight_storage=bf16"],
        &[LORA, "model.quantization.weight_storage=int4", r#"train.unfreeze=["blocks.1.mlp"]"#],
    ];
    for (index, changes) in cases.into_iter().enumerate() {
        let run = index.to_string();
        let train = scratch.config(changes).train;
        let trained = tune(&scratch, &run, changes, None)?;
        let parameters = trained.model.model().named_parameters(Depth::All);
        let gradients: usize =
            parameters.iter().filter_map(|(_, parameter)| Some(parameter.grad()?.bytes())).sum();
        let opened = LanguageModel::inspect(scratch.path(&run), None, &cpu())?;
        let Footprint { trainable, train_bytes, workspace_bytes, optimizer_bytes, .. } =
            Footprint::of(opened.model(), &train)?;
        let state = read_safetensors(
            scratch.path(&format!("{run}/checkpoints/step-00000010/optimizer.safetensors")),
            &cpu(),
        )?;
        let moments: usize =
            state.iter().filter(|entry| entry.0 != "steps").map(|entry| entry.1.shape().elements()).sum();
        assert_eq!([gradients, moments], [4 * trainable, 2 * trainable], "{changes:?}");
        assert!((4 * moments..4 * moments + 4096).contains(&optimizer_bytes), "{changes:?}");

        // As they are stored, without the padding of a packed panel.
        let value = |parameter: &mila::nn::Parameter| match parameter.storage() {
            _ if parameter.is_frozen() => parameter.stored_bytes(),
            Some(_) => parameter.resident_bytes(),
            None => parameter.spec().bytes(),
        };
        let values: usize = parameters.iter().map(|(_, parameter)| value(parameter)).sum();
        assert_eq!(train_bytes - workspace_bytes - optimizer_bytes, values + gradients, "{changes:?}");
    }
    Ok(())
}

#[test]
fn mistakes_are_refused_before_any_folder_is_made() -> Result<()> {
    let scratch = with_base();
    assert_refused(scratch.train("run", &[LORA]), "name one with `--init`");
    for (change, cause) in [
        (r#"train.freeze=["block.0"]"#, "`train.freeze`: no parameter matches `block.0`; did you mean"),
        (r#"train.unfreeze=["lora"]"#, "`train.unfreeze`: no parameter matches `lora`"),
        (r#"train.freeze=["*"]"#, "leaves nothing to train"),
        (r#"model.lora.targets=["gate_proj"]"#, "no linear layer matches the target `gate_proj`"),
    ] {
        assert_refused(tune(&scratch, "run", &[change], None), cause);
    }
    assert!(!scratch.path("run").exists());

    tune(&scratch, "run", &[LORA], Some(2))?;
    assert_refused(tune(&scratch, "run", &["model.lora.rank=3"], None), "other settings than `model.lora`");
    assert_refused(
        tune(&scratch, "run", &[LORA, r#"train.freeze=["*.lora_a"]"#], None),
        "`train.freeze` was []",
    );
    Ok(())
}
