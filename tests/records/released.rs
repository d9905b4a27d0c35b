//! A run that began with mila 0.1.0 resumes when its command is repeated. The samples are never regenerated.

use crate::common::runs::copy_folder;
use crate::*;

fn with_sample(name: &str, folder: &str) -> Scratch {
    let scratch = Scratch::new();
    copy_folder(&common::root().join("tests/fixtures/formats").join(name), &scratch.path(folder));
    scratch
}

/// The sample run was stopped at step 25 of 200, and a quarter of its records are longer than its sequence of 256.
#[test]
fn the_recipe_goes_on_with_its_own_steps_sequence_and_schedule() {
    let scratch = with_sample("version-1-recipe", "");
    let records = |last: usize| {
        lines((0..=last).map(|n| {
            pair(&format!("{n} {}", "ab ".repeat(if n % 4 == 0 { 100 } else { n })), &format!("c{n}"))
        }))
    };
    scratch.write("pairs.jsonl", records(11));
    let before = read_json(&scratch, "run/config.json");
    let line = "train smollm2-lora --init base --data pairs.jsonl --out run --resume";
    let said = succeed(&scratch, &format!("{line} --stop-after 30 --set train.schedule.warmup=5")).stderr;
    assert!(said.contains("in a new order") && said.contains("learnt in parts"), "{said}");
    assert!(scratch.path("run/checkpoints/step-00000025").exists());

    scratch.write("pairs.jsonl", records(12));
    assert!(fail(&scratch, line).contains("the training data has changed"));
    scratch.write("pairs.jsonl", records(11));
    assert!(!succeed(&scratch, line).stderr.contains("in a new order"));

    let after = read_json(&scratch, "run/config.json");
    let log = scratch.metrics("run");
    for key in ["/steps", "/sequence", "/schedule/warmup", "/schedule/final_lr"] {
        assert_eq!(after["train"].pointer(key), before["train"].pointer(key), "{key}");
    }
    let cosine = |step: f64| 1e-4 + 9e-4 * (1.0 + ((step - 5.0) / 195.0 * std::f64::consts::PI).cos()) / 2.0;
    let rates = Vec::from_iter(log[24..].iter().map(|step| number(&step["lr"])));
    common::assert_close(
        &rates,
        &Vec::from_iter((25..=200).map(|step| cosine(step.into()))),
        1e-9,
        "the rates",
    );
    assert!(number(&log[199]["val_loss"]) < number(&log[24]["val_loss"]));
}

/// The expected losses are those of mila 0.1.0, which read the table as text, and warmed up for 100 of its 8 steps.
#[test]
fn a_stream_goes_on_as_it_would_have() {
    let scratch = with_sample("version-1-defaults", "run");
    scratch.write("table.csv", format!("body,queue\n{}", "ab,c\nba,d\n".repeat(20)));
    let config = json!({"model": {"width": 4, "layers": 1, "block": {"attention": {"heads": 2}, "mlp": {"hidden": 2}}},
        "train": {"steps": 8, "batch": 2, "sequence": 8}});
    scratch.write("tiny.json", config.to_string());
    succeed(&scratch, "train tiny.json --data table.csv --out run --resume");
    let log = scratch.metrics("run");
    let losses = [&log[6]["loss"], &log[7]["loss"], &log[7]["val_loss"]].map(number);
    common::assert_close(&losses, &[2.386823, 2.3818757, 2.3766843], 1e-6, "the losses");
    assert_eq!(log[7]["lr"], 8e-5);
}

#[test]
fn prepared_tokens_of_the_release_are_examples() {
    let scratch = with_sample("version-1-tokens", "tokens");
    let said = succeed(&scratch, "train tiny.json --data tokens --set train.epochs=1 --out run").stderr;
    assert!(said.contains("2 records to train on and 1 to validate on"), "{said}");
    assert_eq!(scratch.metrics("run")[0]["targets"], 4);
}
