//! What the trainer does for a module that is no language model.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::rc::Rc;

use mila::nn::InitSpec;
use mila::prelude::*;
use mila::{LanguageModel, Outcome, Ranks, Result, TrainConfig, TrainOptions, Trainer};

use crate::assert_fails;
use crate::classifier::{Classifier, EXAMPLES, config};
use crate::common::cpu;
use crate::common::ranks::{as_ranks, assert_follows};
use crate::common::runs::Scratch;

fn resuming(scratch: &Scratch, out: &str, stop_after: Option<u64>) -> TrainOptions {
    let mut options = scratch.options(out);
    options.resume = true;
    options.stop_after = stop_after;
    options
}

fn run(train: &TrainConfig, options: &TrainOptions) -> Result<Outcome> {
    Trainer::new(&mut Classifier::new(), train, options).run()
}

#[test]
fn it_learns_and_keeps_a_log_a_page_and_its_best_checkpoint() -> Result<()> {
    let scratch = Scratch::new();
    let mut train = config();
    train.epochs = Some(10.0);
    let mut classifier = Classifier::new();
    let outcome = Trainer::new(&mut classifier, &train, &scratch.options("run")).run()?;

    let log = scratch.metrics("run");
    assert_eq!((outcome.steps, log.len()), (100, 100));
    assert!(log[99]["val_accuracy"].as_f64() > Some(0.9) && log[98]["val_accuracy"].is_null(), "{}", log[99]);
    assert_eq!(outcome.val_loss, log[99]["val_loss"].as_f64());
    let validated = log.iter().filter_map(|line| Some((line["val_loss"].as_f64()?, line["step"].as_u64()?)));
    let (_, best) = validated.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    assert!(outcome.best.unwrap().ends_with(format!("step-{best:08}")));
    assert!(scratch.list("run/checkpoints").len() <= train.keep_checkpoints + 1);

    let page = String::from_utf8(scratch.read("run/report.html"))?;
    assert!(page.contains("<figcaption>accuracy") && !page.contains("<figcaption>Tokens a second"));
    let saved = mila::read_safetensors(scratch.path("run/model.safetensors"), &cpu())?;
    let loaded = Classifier::new().network;
    loaded.load_state_dict(&saved, &mila::nn::LoadOptions::strict())?;
    let weight =
        |network: &mila::nn::Sequential| network.get_parameter("3.weight")?.to_tensor()?.to_vec::<f32>();
    assert_eq!(weight(&loaded)?, weight(&classifier.network)?);
    assert_fails(LanguageModel::open(scratch.path("run"), &cpu()), "holds no language model");
    Ok(())
}

#[test]
fn resuming_accumulating_and_ranks_change_neither_examples_nor_dropout() -> Result<()> {
    let scratch = Scratch::new();
    run(&config(), &scratch.options("whole"))?;
    for stop in [Some(0), Some(3), Some(4), Some(11), None, None] {
        run(&config(), &resuming(&scratch, "parts", stop))?;
    }
    scratch.assert_same_run("parts", "whole");

    let mut accumulating = config();
    accumulating.batch = 3;
    accumulating.accumulate = 3;
    run(&accumulating, &scratch.options("accumulated"))?;
    assert_follows(&scratch, "accumulated", "whole");

    for (count, stop) in [(2, Some(7)), (4, None)] {
        as_ranks(count, |ranks| {
            let mut options = resuming(&scratch, "ranks", stop);
            options.ranks = ranks;
            run(&accumulating, &options).unwrap();
        });
    }
    assert_follows(&scratch, "ranks", "whole");
    Ok(())
}

#[test]
fn each_epoch_takes_every_example_once_in_a_new_order() -> Result<()> {
    let scratch = Scratch::new();
    let taken = Rc::new(RefCell::new(Vec::new()));
    let mut classifier = Classifier::new();
    let seen = taken.clone();
    classifier.extra = Box::new(move |micro| {
        seen.borrow_mut().extend(micro.shuffled(EXAMPLES));
        Ok(())
    });
    Trainer::new(&mut classifier, &config(), &scratch.options("run")).run()?;
    let mut taken = taken.take();
    let (first, second) = taken.split_at_mut(EXAMPLES);
    assert_ne!(first, second);
    for epoch in [first, second] {
        epoch.sort();
        assert_eq!(epoch, Vec::from_iter(0..EXAMPLES));
    }
    Ok(())
}

#[test]
fn a_callback_on_any_rank_stops_all_with_the_run_saved() -> Result<()> {
    let scratch = Scratch::new();
    let stop_early = |out: &str, ranks: Ranks| {
        let is_last = ranks.rank() + 1 == ranks.count();
        let mut options = resuming(&scratch, out, None);
        options.ranks = ranks;
        let mut seen = Vec::new();
        let outcome = Trainer::new(&mut Classifier::new(), &config(), &options)
            .on_step(|report, _| {
                if is_last && report.step == 7 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })
            .on_step(|report, _| {
                seen.push((report.step, report.metrics.get("accuracy").unwrap()));
                ControlFlow::Continue(())
            })
            .run()
            .unwrap();
        assert!(outcome.steps == 7 && !outcome.interrupted && outcome.val_loss.is_some());
        seen
    };
    let seen = stop_early("run", Ranks::default());
    let logged = scratch
        .metrics("run")
        .into_iter()
        .map(|line| (line["step"].as_u64().unwrap(), line["accuracy"].as_f64().unwrap()));
    assert_eq!(seen, Vec::from_iter(logged));
    as_ranks(2, |ranks| stop_early("two", ranks));

    run(&config(), &resuming(&scratch, "run", None))?;
    run(&config(), &scratch.options("whole"))?;
    scratch.assert_same_run("run", "whole");
    Ok(())
}

#[test]
fn early_stopping_by_the_best_step_survives_a_resume() -> Result<()> {
    let scratch = Scratch::new();
    let mut train = config();
    train.steps = 1000;
    let steps = |out: &str, stop_after| -> Result<u64> {
        let outcome = Trainer::new(&mut Classifier::new(), &train, &resuming(&scratch, out, stop_after))
            .on_step(|report, _| match report.best_step {
                Some(best) if report.step >= best + 12 => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            })
            .run()?;
        Ok(outcome.steps)
    };
    let end = steps("whole", None)?;
    assert!(end < 1000);
    steps("parts", Some(end - 2))?;
    assert_eq!(steps("parts", None)?, end);
    Ok(())
}

#[test]
fn dropout_is_off_in_validation_whatever_the_module_is_built_for() -> Result<()> {
    let scratch = Scratch::new();
    let mut train = config();
    train.batch = 50;
    run(&train, &scratch.options("rebuilt"))?;
    let mut classifier = Classifier::new();
    classifier.builds_for_evaluation = false;
    Trainer::new(&mut classifier, &train, &scratch.options("as it is")).run()?;
    assert_follows(&scratch, "as it is", "rebuilt");
    Ok(())
}

#[test]
fn a_resume_that_would_be_another_run_is_refused() -> Result<()> {
    let scratch = Scratch::new();
    let options = resuming(&scratch, "run", Some(2));
    let attempt = |mut classifier: Classifier, train: &TrainConfig, smoothing: f64| {
        Trainer::new(&mut classifier, train, &options)
            .settings(&serde_json::json!({"smoothing": smoothing}))
            .run()
    };
    attempt(Classifier::new(), &config(), 0.1)?;
    let before = scratch.snapshot("run");
    let mut other_seed = config();
    other_seed.seed = 1;
    assert_fails(attempt(Classifier::new(), &other_seed, 0.1), "`train.seed` was 1337 and is now 1");
    assert_fails(
        attempt(Classifier::new(), &config(), 0.2),
        "`train.objective.smoothing` was 0.1 and is now 0.2",
    );
    assert_fails(
        attempt(Classifier::of_width(5), &config(), 0.1),
        "the module is not that of the checkpoint",
    );
    let mut fewer = Classifier::new();
    fewer.examples = 80;
    assert_fails(attempt(fewer, &config(), 0.1), "`dataset_size` was 90 and is now 80");
    assert_fails(scratch.resume("run", &[], None), "a `Trainer` of its own wrote the checkpoint");
    assert_fails(run(&config(), &scratch.options("run")), "--resume");
    assert!(scratch.snapshot("run") == before);
    Ok(())
}

#[test]
fn a_url_among_the_settings_is_saved_without_its_secret_and_still_resumes() -> Result<()> {
    let scratch = Scratch::new();
    let settings = serde_json::json!({"url": "https://example.com/points?token=hunter2"});
    for stop in [2, 4] {
        let options = resuming(&scratch, "run", Some(stop));
        assert_eq!(
            Trainer::new(&mut Classifier::new(), &config(), &options).settings(&settings).run()?.steps,
            stop
        );
    }
    assert!(!String::from_utf8(scratch.read("run/config.json"))?.contains("hunter2"));
    Ok(())
}

#[test]
fn ranks_that_start_from_different_weights_are_refused() {
    let scratch = Scratch::new();
    as_ranks(2, |ranks| {
        let mut classifier = Classifier::new();
        classifier.network.init_weights(&InitSpec::new(ranks.rank() as u64)).unwrap();
        let mut options = scratch.options("run");
        options.ranks = ranks;
        assert_fails(
            Trainer::new(&mut classifier, &config(), &options).run(),
            "differ in their first weights",
        );
    });
}

#[test]
fn frozen_parameters_keep_their_values() -> Result<()> {
    let scratch = Scratch::new();
    let mut train = config();
    train.freeze = vec!["0.*".into()];
    let mut classifier = Classifier::new();
    classifier.network.init_weights(&InitSpec::new(3))?;
    let weights = |classifier: &Classifier| {
        ["0.weight", "3.weight"].map(|name| {
            classifier.network.get_parameter(name).unwrap().to_tensor().unwrap().to_vec::<f32>().unwrap()
        })
    };
    let before = weights(&classifier);
    Trainer::new(&mut classifier, &train, &scratch.options("run")).run()?;
    let after = weights(&classifier);
    assert!(after[0] == before[0] && after[1] != before[1]);
    Ok(())
}
