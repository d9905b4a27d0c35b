//! What a resumed run keeps: its checkpoints, its origin, and what a user has put in its folder.

use std::fs;

use mila::{Event, LanguageModel, Result, Trained};
use serde_json::json;

use crate::checkpoints::resume;
use crate::common::runs::{Scratch, TEXT, copy_folder, id_file};
use crate::common::*;

fn steps(scratch: &Scratch) -> Vec<u64> {
    scratch.list("run/checkpoints").iter().map(|name| name["step-".len()..].parse().unwrap()).collect()
}

#[test]
fn the_best_checkpoint_stays_until_a_later_one_beats_it_on_the_same_data() -> Result<()> {
    let scratch = Scratch::new();
    // It learns the training text by heart, which makes it worse at the other.
    let reversed = String::from_iter(TEXT.chars().rev());
    scratch.write("other.txt", &reversed);
    let validation = format!("data.validation={}", json!([scratch.path("other.txt")]));
    let changes =
        |steps: &'static str| [&validation, steps, "train.eval_every=1", "train.checkpoint_every=99"];
    let best = scratch.train("run", &changes("train.steps=60"))?.best.unwrap();
    assert!(!best.ends_with("step-00000060"));

    let before = scratch.snapshot("run/checkpoints");
    scratch.write("other.txt", reversed + "a");
    let (_, notes) = resume(&scratch, "run", &changes("train.steps=60"))?;
    assert!(notes.contains("the validation data has changed"), "{notes}");
    assert!(scratch.snapshot("run/checkpoints") == before);
    assert_eq!(scratch.resume("run", &changes("train.steps=70"), None)?.best.as_ref(), Some(&best));
    assert!(best.exists());

    scratch.write("other.txt", TEXT);
    let best = scratch.resume("run", &changes("train.steps=71"), None)?.best.unwrap();
    assert!(best.ends_with("step-00000071"));
    Ok(())
}

#[test]
fn each_new_checkpoint_replaces_at_most_one_of_those_that_a_resume_found() -> Result<()> {
    let scratch = Scratch::new();
    let usual = ["train.checkpoint_every=1", "data.validation=0"];
    scratch.train("run", &[&usual[..], &["train.keep_checkpoints=10"]].concat())?;
    for last in [10, 11, 14] {
        scratch.resume("run", &[&usual[..], &[&format!("train.steps={last}")]].concat(), None)?;
        assert_eq!(steps(&scratch), Vec::from_iter(last - 9..=last));
    }
    Ok(())
}

#[test]
fn a_resume_from_another_model_is_refused() -> Result<()> {
    let scratch = Scratch::new();
    let tune = |out: &str, init: Option<&str>, stop: u64| -> Result<Trained> {
        let mut options = scratch.options(out);
        options.resume = true;
        options.init = init.map(|init| scratch.path(init));
        options.stop_after = Some(stop);
        mila::train(&scratch.config(&[]), &options, &cpu(), |_| {})
    };
    scratch.train("base", &[])?;
    scratch.train("other", &["train.seed=2"])?;
    tune("run", Some("base"), 2)?;
    tune("fresh", None, 2)?;

    let before = scratch.snapshot("");
    assert_refused(tune("run", Some("other"), 3), "which has other weights");
    assert_refused(tune("run", Some("missing"), 3), "`--init` was");
    assert_refused(tune("fresh", Some("base"), 3), "began with no `--init`");
    assert!(scratch.snapshot("") == before);

    // A resume reads only its checkpoint, so the model may have moved.
    fs::rename(scratch.path("base"), scratch.path("moved"))?;
    tune("run", Some("moved"), 3)?;
    tune("run", Some("base"), 4)?;
    copy_folder(&scratch.path("other"), &scratch.path("base"));
    assert_refused(tune("run", Some("base"), 5), "which has other weights");
    Ok(())
}

#[test]
fn a_users_files_under_the_names_of_a_runs_own_are_kept() -> Result<()> {
    let scratch = Scratch::new();
    scratch.train("whole", &[])?;
    scratch.train("other", &["train.seed=2"])?;
    let table = [
        ("model.safetensors", scratch.read("other/model.safetensors"), "model.safetensors.old"),
        ("config.json", b"{}".into(), "config.json.old"),
        ("generation_config.json", br#"{"top_k": 3}"#.into(), "generation_config.json"),
        ("chat_template.jinja", b"mine".into(), "chat_template.jinja"),
        ("report.html", b"mine".into(), "report.html"),
        ("samples.jsonl", b"mine\n".into(), "samples.jsonl"),
        ("checkpoints/step-00000010/notes.txt", b"mine".into(), "checkpoints/step-00000010.old/notes.txt"),
    ];
    for (index, (name, contents, kept_as)) in table.into_iter().enumerate() {
        let out = index.to_string();
        scratch.resume(&out, &[], Some(5))?;
        scratch.write(&format!("{out}/{name}"), &contents);
        scratch.resume(&out, &[], None)?;
        assert!(scratch.read(&format!("{out}/{kept_as}")) == contents, "{name}");
        scratch.assert_same_run(&out, "whole");
    }
    Ok(())
}

#[test]
fn ids_that_change_during_a_run_end_it_with_its_work_saved() -> Result<()> {
    let scratch = Scratch::new();
    let ids = id_file((0..20_000).map(|index| index % 23));
    scratch.write("ids.bin", &ids);
    let data = format!("data.train={}", json!([scratch.path("ids.bin")]));
    scratch.train("whole", &[&data])?;

    let cut = |event: Event<'_>| {
        if matches!(event, Event::Step(report) if report.step == 5) {
            scratch.write("ids.bin", &ids[..100]);
        }
    };
    let outcome = mila::train(&scratch.config(&[&data]), &scratch.options("run"), &cpu(), cut);
    assert_refused(outcome, "ids.bin has changed since it was opened");
    assert_eq!(steps(&scratch), [5]);
    LanguageModel::open(scratch.path("run"), &cpu())?;

    scratch.write("ids.bin", &ids);
    scratch.resume("run", &[&data], None)?;
    scratch.assert_same_run("run", "whole");
    Ok(())
}

#[test]
fn the_last_step_is_not_the_best_for_being_scored_on_easier_tokens() -> Result<()> {
    let scratch = Scratch::new();
    // The earlier validations see only the hard start, and the last sees the easy rest too.
    scratch.write("other.txt", String::from_iter(TEXT.chars().rev().take(9)) + &TEXT.repeat(3));
    let validation = format!("data.validation={}", json!([scratch.path("other.txt")]));
    let changes =
        ["train.steps=60", "train.eval_every=1", "train.eval_tokens=8", "train.checkpoint_every=99"];
    let best = scratch.train("run", &[&changes[..], &[&validation]].concat())?.best.unwrap();
    let losses = Vec::from_iter(scratch.metrics("run").iter().map(|line| line["val_loss"].as_f64().unwrap()));
    let lowest = (0..59).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap();
    assert!(losses[59] < losses[lowest]);
    assert!(best.ends_with(format!("step-{:08}", lowest + 1)), "{best:?}");
    Ok(())
}
