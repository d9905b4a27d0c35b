//! Objectives that `train.objective` names.

use mila::nn::NoSettings;
use mila::{Config, LanguageModel, NextToken, Sampling};
use serde_json::json;

use crate::common::command::{fail, object, succeed};
use crate::common::ranks::{as_ranks, assert_follows, weights};
use crate::common::runs::Scratch;
use crate::common::{assert_close, cpu};
use crate::{FOCAL, assert_fails, register_focal};

fn focal_and(changes: &[&'static str]) -> Vec<&'static str> {
    register_focal();
    [&FOCAL, changes].concat()
}

/// Pairs of several lengths, so that the micro-batches of a step have unequal counts of targets.
fn write_records(scratch: &Scratch) {
    let record = |index: usize| json!({"prompt": "ab".repeat(1 + index % 3), "completion": "c".repeat(index % 7) + &index.to_string()});
    scratch.write("pairs.jsonl", String::from_iter((0..60).map(|index| format!("{}\n", record(index)))));
}

#[test]
fn focal_loss_with_no_focus_is_next_token_loss() -> mila::Result<()> {
    let scratch = Scratch::new();
    write_records(&scratch);
    let records = format!("data.train={}", json!([scratch.path("pairs.jsonl")]));
    for (name, data) in [("stream", vec![]), ("records", vec![&records, "train.sequence=20"])] {
        let common = [&focal_and(&["train.batch=2", "train.accumulate=3"])[..], &data].concat();
        let [own, stock] = ["train.objective.gamma=0", "train.objective=next_token"].map(|objective| {
            let out = format!("{name}-{objective}");
            (scratch.train(&out, &[&common[..], &[objective]].concat()).unwrap(), scratch.metrics(&out))
        });
        for key in ["loss", "grad_norm", "val_loss", "targets"] {
            let [own, stock] = [&own.1, &stock.1]
                .map(|log| Vec::from_iter(log.iter().filter_map(|line| line[key].as_f64())));
            assert_eq!(own.is_empty(), name == "stream" && key == "targets");
            assert_close(&own, &stock, 1e-4, &format!("{name}: {key}"));
        }
    }
    Ok(())
}

/// With plain SGD and no clipping, a small step lowers the loss by the rate times the squared norm of its gradient.
#[test]
fn the_examples_gradient_is_that_of_its_loss() -> mila::Result<()> {
    let scratch = Scratch::new();
    // Every window of this text is the same, so both steps see the same batch.
    scratch.write("text.txt", "a".repeat(200));
    let sgd = r#"train.optimizer={"type": "sgd", "lr": 0.00005, "momentum": 0, "weight_decay": 0}"#;
    let flat = r#"train.schedule={"type": "constant", "warmup": 0}"#;
    register_focal();
    scratch.train("run", &[FOCAL[0], sgd, flat, "model.vocab=3", "train.clip=0", "train.steps=2"])?;
    let log = scratch.metrics("run");
    let value = |step: usize, key: &str| log[step][key].as_f64().unwrap();
    let predicted = 0.00005 * value(0, "grad_norm") * value(1, "grad_norm");
    let fall = value(0, "loss") - value(1, "loss");
    assert!((fall / predicted - 1.0).abs() < 0.01, "the loss fell by {fall}, not {predicted}");
    Ok(())
}

#[test]
fn its_run_resumes_shows_its_metric_and_opens_without_it() -> mila::Result<()> {
    let scratch = Scratch::new();
    let changes = focal_and(&["report.tensorboard=true"]);
    let mut whole = scratch.train("whole", &changes)?;
    for stop in [Some(3), Some(4), None] {
        scratch.resume("parts", &changes, stop)?;
    }
    scratch.assert_same_run("parts", "whole");
    assert!(
        scratch
            .metrics("whole")
            .iter()
            .all(|line| (0.0..=1.0).contains(&line["hard_tokens"].as_f64().unwrap()))
    );
    assert!(String::from_utf8(scratch.read("whole/report.html"))?.contains("<figcaption>hard_tokens"));
    let events = scratch.snapshot("whole/tensorboard").into_values().next().unwrap();
    assert!(String::from_utf8_lossy(&events).contains("hard_tokens/train"));

    let opened = LanguageModel::open(scratch.path("whole"), &cpu())?;
    assert_eq!(Config::of_run(&opened)?.unwrap().train.objective, scratch.config(&changes).train.objective);
    // The command has no such objective, and needs none to use the model.
    let text = whole.model.complete("the", &Sampling::greedy(5))?;
    assert_eq!(object(&scratch, "generate whole --prompt the --temperature 0 --max-tokens 5")["text"], text);
    for line in [
        "inspect whole",
        "eval whole --data text.txt",
        "report whole",
        "train tiny.json --init whole --out next",
    ] {
        succeed(&scratch, line);
    }
    assert!(fail(&scratch, "train tiny.json --out whole --resume").contains("register_objective"));
    Ok(())
}

#[test]
fn ranks_follow_one_process() -> mila::Result<()> {
    let scratch = Scratch::new();
    let config = scratch.config(&focal_and(&[]));
    scratch.train("alone", &FOCAL)?;
    let trained = as_ranks(2, |ranks| {
        let mut options = scratch.options("two");
        options.ranks = ranks;
        weights(&mila::train(&config, &options, &cpu(), |_| {}).unwrap())
    });
    assert!(trained[0] == trained[1]);
    assert_follows(&scratch, "two", "alone");
    Ok(())
}

/// A batch of records is only as wide as its fullest sequence, so the width depends on how the step is divided.
#[test]
fn dropout_on_records_does_not_depend_on_the_micro_batches() -> mila::Result<()> {
    let scratch = Scratch::new();
    write_records(&scratch);
    let records = format!("data.train={}", json!([scratch.path("pairs.jsonl")]));
    let common = [&records, "train.sequence=20", "model.dropout=0.3", "train.optimizer.lr=0.003"];
    scratch.train("whole", &[&common[..], &["train.batch=6"]].concat())?;
    scratch.train("parts", &[&common[..], &["train.batch=1", "train.accumulate=6"]].concat())?;
    assert_follows(&scratch, "parts", "whole");
    Ok(())
}

#[test]
fn mistakes_are_named_before_any_folder_is_made() {
    let scratch = Scratch::new();
    register_focal();
    mila::register_objective("refusing", |_: NoSettings, _| -> mila::Result<NextToken> {
        anyhow::bail!("no teacher")
    })
    .unwrap();
    for (objective, expected) in [
        ("focel", "`train.objective`: unknown objective `focel`; did you mean `focal`?"),
        (
            r#"{"type": "focal", "gamma": 1, "gama": 1}"#,
            "`train.objective.gama`: unknown key `gama`; did you mean `gamma`?",
        ),
        ("focal", "missing field `gamma`"),
        (r#"{"gamma": 1}"#, "unknown key `gamma`; this section takes none"),
        (r#"{"type": 3}"#, "`train.objective.type`: expected a name"),
        ("refusing", "`train.objective` `refusing`: no teacher"),
    ] {
        assert_fails(scratch.train("run", &[&format!("train.objective={objective}")]), expected);
        assert!(!scratch.path("run").exists());
    }
    assert_fails(
        mila::register_objective("next_token", |_: NoSettings, task| Ok(NextToken::new(task))),
        "exists already",
    );

    scratch.resume("run", &FOCAL, Some(2)).unwrap();
    let changed = focal_and(&["train.objective.gamma=1"]);
    assert_fails(scratch.resume("run", &changed, None), "`train.objective.gamma` was 2.0 and is now 1.0");
}

#[test]
fn next_token_loss_needs_only_what_is_public() -> mila::Result<()> {
    let scratch = Scratch::new();
    mila::register_objective("copied", |_: NoSettings, task| Ok(crate::next_token::NextToken::new(task)))?;
    for objective in ["next_token", "copied"] {
        let named = format!("train.objective={objective}");
        scratch.train(objective, &[&FOCAL[1..], &[&named]].concat())?;
    }
    scratch.assert_same_run("copied", "next_token");
    Ok(())
}
