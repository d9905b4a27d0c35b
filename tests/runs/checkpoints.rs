//! Damaged checkpoints and logs, the best checkpoint, and what a resume reports.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;

use mila::{Event, LanguageModel, Result};
use serde_json::json;

use crate::common::runs::{Scratch, TEXT, copy_folder};
use crate::common::*;

const OFTEN: [&str; 2] = ["train.checkpoint_every=3", "model.dropout=0.1"];

/// Carries a run on, and gives the step that it started from and its notes.
pub fn resume(scratch: &Scratch, out: &str, changes: &[&str]) -> Result<(u64, String)> {
    let mut options = scratch.options(out);
    let mut start = 0;
    let mut notes = String::new();
    options.resume = true;
    mila::train(&scratch.config(changes), &options, &cpu(), |event| match event {
        Event::Start { from, .. } => start = from,
        Event::Note(text) => notes += &format!("{text}\n"),
        _ => {}
    })?;
    Ok((start, notes))
}

#[test]
fn any_damage_falls_back_to_the_checkpoint_before() {
    let scratch = Scratch::new();
    let latest = "checkpoints/step-00000007";
    scratch.train("whole", &OFTEN).unwrap();
    scratch.resume("stopped", &OFTEN, Some(7)).unwrap();
    let names = scratch.list(&format!("stopped/{latest}"));
    assert!(names.len() >= 6);
    for name in names {
        let bytes = scratch.read(&format!("stopped/{latest}/{name}"));
        let flipped = |at: usize| Some([&bytes[..at], &[bytes[at] ^ 1], &bytes[at + 1..]].concat());
        let first_line = bytes.split_inclusive(|&byte| byte == b'\n').next().unwrap();
        let cut = first_line[..first_line.len().min(bytes.len() / 2)].to_vec();
        for (index, damage) in
            [None, Some(vec![]), Some(cut), flipped(3), flipped(bytes.len() - 4)].iter().enumerate()
        {
            let out = format!("{name}-{index}");
            copy_folder(&scratch.path("stopped"), &scratch.path(&out));
            let file = scratch.path(&format!("{out}/{latest}/{name}"));
            match damage {
                Some(bytes) => fs::write(&file, bytes).unwrap(),
                None => fs::remove_file(&file).unwrap(),
            }

            let (from, notes) = resume(&scratch, &out, &OFTEN).unwrap();
            let warning = notes.lines().find(|note| note.starts_with("warning")).unwrap();
            assert_eq!(from, 6, "{out}");
            assert!(
                [latest, &name, "damaged", "step-00000006"].iter().all(|part| warning.contains(part)),
                "{warning}"
            );
            scratch.assert_same_run(&out, "whole");
            assert!(scratch.path(&format!("{out}/{latest}.damaged")).is_dir());
        }
    }
}

#[test]
fn a_finished_run_whose_last_checkpoints_are_damaged_is_made_again() {
    let scratch = Scratch::new();
    scratch.train("whole", &OFTEN).unwrap();
    copy_folder(&scratch.path("whole"), &scratch.path("run"));
    for _ in 0..2 {
        for step in [9, 10] {
            scratch.write(&format!("run/checkpoints/step-{step:08}/optimizer.safetensors"), "");
        }
        let (from, notes) = resume(&scratch, "run", &OFTEN).unwrap();
        assert!(from < 9 && notes.matches("is damaged").count() == 2, "{notes}");
        scratch.assert_same_run("run", "whole");
    }
}

#[test]
fn a_refused_resume_moves_nothing() {
    let scratch = Scratch::new();
    scratch.resume("run", &OFTEN, Some(7)).unwrap();
    let state = || (scratch.list("run"), scratch.list("run/checkpoints"), scratch.read("run/metrics.jsonl"));
    let before = state();
    scratch.write("run/checkpoints/step-00000007/progress.json", "");
    assert_refused(resume(&scratch, "run", &[OFTEN[1], "train.seed=1"]), "`train.seed` was 1337");
    for name in &before.1 {
        scratch.write(&format!("run/checkpoints/{name}/model.safetensors"), "");
    }
    assert_refused(resume(&scratch, "run", &OFTEN), "no earlier one is sound");
    assert_eq!(state(), before);
}

#[test]
fn a_damaged_or_deleted_log_costs_only_its_own_lines() {
    let scratch = Scratch::new();
    scratch.train("whole", &OFTEN).unwrap();
    let log = String::from_utf8(scratch.read("whole/metrics.jsonl")).unwrap();
    let lines: Vec<&str> = log.split_inclusive('\n').collect();
    let table = [
        (None, vec![]),
        (Some(lines[3..].concat()), vec![4, 5, 6]),
        (Some(lines[..2].concat() + &lines[2][..20]), vec![1, 2]),
        (Some([lines[0], "\0\0\n", lines[5], lines[6]].concat()), vec![1, 6]),
    ];
    for (index, (log, kept)) in table.into_iter().enumerate() {
        let out = index.to_string();
        let file = scratch.path(&format!("{index}/metrics.jsonl"));
        scratch.resume(&out, &OFTEN, Some(6)).unwrap();
        match log {
            Some(log) => fs::write(&file, log).unwrap(),
            None => fs::remove_file(&file).unwrap(),
        }
        assert_eq!(resume(&scratch, &out, &OFTEN).unwrap().0, 6);
        let step = |line: &str| serde_json::from_str::<serde_json::Value>(line).ok()?["step"].as_u64();
        let steps: Vec<u64> = fs::read_to_string(file).unwrap().lines().filter_map(step).collect();
        assert_eq!(steps, [kept, vec![7, 8, 9, 10]].concat());
    }
}

#[test]
fn the_best_checkpoint_outlives_the_latest_few_across_resumes() {
    let scratch = Scratch::new();
    // It learns the training text by heart, which makes it worse at the other.
    scratch.write("other.txt", TEXT.chars().rev().collect::<String>());
    let validation = format!("data.validation={}", json!([scratch.path("other.txt")]));
    let changes = [
        &validation,
        "train.steps=60",
        "train.eval_every=1",
        "train.checkpoint_every=25",
        "train.keep_checkpoints=2",
    ];
    scratch.resume("run", &changes, Some(45)).unwrap();
    let trained = scratch.resume("run", &changes, None).unwrap();

    let losses: Vec<f64> =
        scratch.metrics("run").iter().map(|line| line["val_loss"].as_f64().unwrap()).collect();
    let lowest = (0..60).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap();
    assert!((1..44).contains(&lowest), "{losses:?}");
    let name = format!("step-{:08}", lowest + 1);
    assert_eq!(scratch.list("run/checkpoints"), [&name, "step-00000050", "step-00000060"]);
    assert_eq!(trained.best, Some(scratch.path("run/checkpoints").join(name)));
    let mut best = LanguageModel::open(trained.best.unwrap(), &cpu()).unwrap();
    let tokens = best.encode(&String::from_utf8(scratch.read("other.txt")).unwrap()).unwrap();
    assert_close(&[best.evaluate(&tokens.into(), None).unwrap().loss], &[losses[lowest]], 1e-6, "the best");
}

#[test]
fn a_change_that_is_allowed_is_reported() {
    let scratch = Scratch::new();
    scratch.resume("run", &[], Some(2)).unwrap();
    let (_, notes) = resume(&scratch, "run", &["train.steps=12", "train.eval_every=5"]).unwrap();
    for change in ["`train.steps` was 10 and is now 12", "`train.eval_every` was 4 and is now 5"] {
        assert!(notes.contains(change), "{notes}");
    }
    assert_eq!(notes.matches(" was ").count(), 2, "{notes}");
}

#[test]
fn an_interrupt_saves_the_step_that_was_under_way() {
    let scratch = Scratch::new();
    scratch.train("whole", &OFTEN).unwrap();
    for (step, interrupted) in [(0, true), (4, true), (5, true), (10, false)] {
        let mut options = scratch.options("run");
        options.resume = true;
        options.interrupt.store(step == 0, Relaxed);
        let trained = mila::train(&scratch.config(&OFTEN), &options, &cpu(), |event| {
            options.interrupt.fetch_or(matches!(event, Event::Step(report) if report.step == step), Relaxed);
        });
        assert_eq!(trained.map(|trained| (trained.steps, trained.interrupted)).unwrap(), (step, interrupted));
        assert_eq!(scratch.list("run/checkpoints").pop(), Some(format!("step-{step:08}")));
    }
    scratch.assert_same_run("run", "whole");
}
