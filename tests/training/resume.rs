//! Stopping, being killed, and carrying on.

use std::fs;

use mila::prelude::*;
use mila::{Config, Event, LanguageModel};

use crate::common::runs::{Scratch, TEXT, copy_folder};
use crate::common::*;

/// An epoch of the 118 training tokens is 13 sequences, so it ends within step 7.
const BUSY: [&str; 4] = [
    "model.dropout=0.2",
    "train.schedule.warmup=8",
    "train.checkpoint_every=2",
    r#"model.overrides=[{"layers": [0], "mlp": {"type": "moe", "hidden": 5}}]"#,
];

#[test]
fn stopping_anywhere_changes_no_bit() {
    for optimizer in [
        "train.optimizer.type=adamw",
        r#"train.optimizer={"type": "sgd", "momentum": 0.9}"#,
        "train.optimizer=muon",
    ] {
        let scratch = Scratch::new();
        let changes = [&BUSY[..], &[optimizer]].concat();
        let whole = scratch.train("whole", &changes).unwrap();
        for stops in [&[7][..], &[0, 1, 4, 4, 9], &[10]] {
            let out = format!("{stops:?}");
            for &stop in stops {
                assert_eq!(scratch.resume(&out, &changes, Some(stop)).unwrap().steps, stop);
            }
            assert_eq!(scratch.resume(&out, &changes, None).unwrap().val_loss, whole.val_loss);
            scratch.assert_same_run(&out, "whole");
            let clock: Vec<f64> =
                scratch.metrics(&out).iter().map(|line| line["elapsed_s"].as_f64().unwrap()).collect();
            assert!(clock.is_sorted());
        }
    }
}

#[test]
fn activation_checkpointing_may_change_at_any_stop() {
    let scratch = Scratch::new();
    scratch.train("whole", &BUSY).unwrap();
    for (recompute, stop) in [(true, 3), (false, 6), (true, 10)] {
        scratch
            .resume("run", &[&BUSY[..], &[&format!("train.recompute={recompute}")]].concat(), Some(stop))
            .unwrap();
    }
    scratch.assert_same_run("run", "whole");
}

#[test]
fn a_run_resumes_from_its_own_config() {
    let scratch = Scratch::new();
    scratch.train("whole", &BUSY).unwrap();
    scratch.resume("run", &BUSY, Some(3)).unwrap();
    let mut options = scratch.options("run");
    options.resume = true;
    mila::train(&Config::load(scratch.path("run/config.json"), &[]).unwrap(), &options, &cpu(), |_| {})
        .unwrap();
    scratch.assert_same_run("run", "whole");
}

/// What a kill leaves: lines of the log, whole checkpoints, and the files of a half-made or half-deleted one.
struct KilledRun {
    lines: usize,
    checkpoints: &'static [u64],
    incomplete: usize,
}

impl KilledRun {
    /// Lays it out in `out`, from the run `whole`, with a torn line and a torn draft wherever one can be.
    fn lay_out(&self, scratch: &Scratch, out: &str) {
        let copy = |from: &str, to: &str| {
            scratch.write(&format!("{out}/{to}"), scratch.read(&format!("whole/{from}")))
        };
        let log = String::from_utf8(scratch.read("whole/metrics.jsonl")).unwrap();
        let torn = if self.lines < 10 { r#"{"step":"# } else { "" };
        scratch.write(
            &format!("{out}/metrics.jsonl"),
            log.split_inclusive('\n').take(self.lines).collect::<String>() + torn,
        );
        scratch.write(&format!("{out}/.mila-draft-a"), "torn");
        copy("config.json", "config.json");
        for step in self.checkpoints {
            let name = format!("checkpoints/step-{step:08}");
            copy_folder(&scratch.path("whole").join(&name), &scratch.path(out).join(&name));
        }
        let files =
            ["config.json", "tokenizer.json", "model.safetensors", "optimizer.safetensors", "progress.json"];
        for name in &files[..self.incomplete] {
            copy(&format!("checkpoints/step-00000006/{name}"), &format!("checkpoints/.mila-draft-b/{name}"));
            scratch.write(&format!("{out}/checkpoints/.mila-draft-b/.mila-draft-c"), "torn");
        }
    }
}

#[test]
fn after_a_kill_at_any_write_the_last_whole_checkpoint_is_used() {
    let scratch = Scratch::new();
    let device = cpu();
    // Each checkpoint is copied as soon as the next step shows that it is whole.
    let keep = |event: Event<'_>| match event {
        Event::Step(report) if report.step > 2 => {
            copy_folder(&scratch.path("whole/checkpoints"), &scratch.path("all/checkpoints"))
        }
        _ => {}
    };
    mila::train(&scratch.config(&BUSY), &scratch.options("whole"), &device, keep).unwrap();
    copy_folder(&scratch.path("all"), &scratch.path("whole"));
    let mut killed_runs = vec![
        KilledRun { lines: 0, checkpoints: &[], incomplete: 0 },
        KilledRun { lines: 1, checkpoints: &[], incomplete: 0 },
        KilledRun { lines: 2, checkpoints: &[], incomplete: 3 },
        KilledRun { lines: 5, checkpoints: &[2, 4], incomplete: 0 },
        // Before and while the oldest is pruned, and before the final weights are written.
        KilledRun { lines: 8, checkpoints: &[2, 4, 6, 8], incomplete: 0 },
        KilledRun { lines: 8, checkpoints: &[4, 6, 8], incomplete: 2 },
        KilledRun { lines: 10, checkpoints: &[6, 8, 10], incomplete: 0 },
    ];
    killed_runs.extend((1..=5).map(|incomplete| KilledRun { lines: 6, checkpoints: &[2, 4], incomplete }));
    let table = |folder: String| {
        let model = LanguageModel::open(scratch.path(&folder), &device)?;
        model.model().get_parameter("embedding.wte")?.to_tensor()?.to_vec::<f32>()
    };
    for (index, killed) in killed_runs.iter().enumerate() {
        let out = format!("killed-{index}");
        let last = killed.checkpoints.last();
        killed.lay_out(&scratch, &out);
        let expected = last.map(|step| table(format!("whole/checkpoints/step-{step:08}")).unwrap());
        assert_eq!(table(out.clone()).ok(), expected, "{out}");

        let mut options = scratch.options(&out);
        let mut start = None;
        options.resume = true;
        let observe = |event: Event<'_>| {
            if let Event::Start { from, .. } = event {
                start = Some(from);
            }
        };
        mila::train(&scratch.config(&BUSY), &options, &device, observe).unwrap();
        assert_eq!(start, Some(*last.unwrap_or(&0)), "{out}");
        scratch.assert_same_run(&out, "whole");
        assert_eq!(
            scratch.list(&format!("{out}/checkpoints")),
            ["step-00000006", "step-00000008", "step-00000010"]
        );
    }
}

#[test]
fn a_finished_run_can_be_made_longer() {
    let scratch = Scratch::new();
    let constant = "train.schedule=constant";
    scratch.train("whole", &[constant]).unwrap();
    scratch.train("run", &[constant, "train.steps=4"]).unwrap();
    scratch.resume("run", &[constant], None).unwrap();
    scratch.assert_same_run("run", "whole");
}

#[test]
fn a_resume_that_would_differ_is_refused_and_harms_nothing() {
    let scratch = Scratch::new();
    scratch.train("whole", &[]).unwrap();
    scratch.resume("run", &[], Some(5)).unwrap();
    let table = [
        ("train.batch=3", "`train.batch` was 2 and is now 3"),
        ("train.optimizer.lr=0.5", "`train.optimizer.lr` was 0.02 and is now 0.5"),
        ("model.block.mlp.hidden=9", "`model.block.mlp.hidden` was 14"),
        ("tokenizer=byte", "`tokenizer.type`"),
        ("data.validation=0.3", "`data.validation` was 0.2 and is now 0.3"),
        ("train.steps=4", "already at step 5"),
    ];
    for (change, cause) in table {
        assert_refused(scratch.resume("run", &[change], None), cause);
    }
    assert_refused(scratch.train("run", &[]), "add `--resume`");
    assert_refused(scratch.resume(".", &[], None), "choose another `--out`");
    scratch.write("text.txt", TEXT.replace("cat", "act").repeat(2));
    assert_refused(scratch.resume("run", &[], None), "the training data has changed");
    scratch.write("text.txt", TEXT.repeat(2));
    scratch.resume("run", &[], None).unwrap();
    scratch.assert_same_run("run", "whole");
}

#[test]
fn weights_whose_checkpoints_were_deleted_are_not_overwritten() {
    let scratch = Scratch::new();
    scratch.train("whole", &[]).unwrap();
    copy_folder(&scratch.path("whole"), &scratch.path("run"));
    fs::remove_dir_all(scratch.path("run/checkpoints")).unwrap();
    assert_refused(scratch.resume("run", &[], Some(1)), "start a new run with `--init`");
    scratch.assert_same_run("run", "whole");
}

#[test]
fn the_run_of_another_program_is_not_taken_over() {
    let scratch = Scratch::new();
    scratch.train("ours", &[]).unwrap();
    let config = String::from_utf8(scratch.read("ours/config.json")).unwrap();
    let table: [&[(&str, &str)]; 8] = [
        &[("metrics.jsonl", r#"{"acc":0.93}"#), ("tokenizer.json", "{}")],
        &[("metrics.jsonl", "")],
        &[("metrics.jsonl", "{\"step\": 1}\n"), ("config.json", "{}")],
        &[("metrics.jsonl", ""), ("config.json", r#"{"format_version": 1}"#)],
        &[("checkpoints/step-100/model.safetensors", "theirs")],
        &[("checkpoints/step-00000100/model.safetensors", "theirs")],
        // A copy of a run's config does not make the files beside it mila's.
        &[("config.json", &config), ("tokenizer.json", "{}")],
        &[("config.json", &config), ("metrics.jsonl", r#"{"acc":0.93}"#)],
    ];
    for (index, files) in table.into_iter().enumerate() {
        let out = index.to_string();
        for (name, contents) in files {
            scratch.write(&format!("{out}/{name}"), contents);
        }
        let before = scratch.snapshot(&out);
        assert_refused(scratch.resume(&out, &[], None), "choose another `--out`");
        assert_eq!(scratch.snapshot(&out), before, "{files:?}");
    }
}

#[test]
fn a_restart_keeps_nothing_of_the_earlier_tokenizer() {
    let scratch = Scratch::new();
    let diverging = ["tokenizer=bpe", r#"train.optimizer={"type": "sgd", "lr": 1e30}"#];
    assert_refused(scratch.train("run", &diverging), "non-finite");
    scratch.resume("run", &[], None).unwrap();
    scratch.train("whole", &[]).unwrap();
    assert_eq!(scratch.list("run"), scratch.list("whole"));
}

#[test]
fn two_processes_cannot_train_in_one_folder() {
    let scratch = Scratch::new();
    let mut tries = 0;
    let intrude = |event: Event<'_>| {
        if let Event::Step(_) = event {
            assert_refused(scratch.resume("run", &[], None), "another process is training");
            tries += 1;
        }
    };
    mila::train(&scratch.config(&[]), &scratch.options("run"), &cpu(), intrude).unwrap();
    assert_eq!(tries, 10);
}
