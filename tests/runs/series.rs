//! Random series of what a user does to one folder: training, resuming, changing settings and data, and killing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use mila::Random;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::command::{logged, start};
use crate::common::command::command;
use crate::common::runs::{Scratch, TEXT};

type Files = BTreeMap<PathBuf, Vec<u8>>;

/// Names that resemble mila's own. `STEP` is a checkpoint of the run.
const FOREIGN_NAMES: [&str; 9] = [
    "notes.txt",
    ".tmpA1b2C3",
    "model.safetensors.old",
    "chat_template.jinja",
    "tensorboard/events.out.tfevents.1.host",
    "checkpoints/incomplete/model.safetensors",
    "checkpoints/step-1/model.safetensors",
    "checkpoints/STEP.damaged/model.safetensors",
    "checkpoints/STEP/notes.txt",
];

/// Options for one `mila train`. A resume refuses the last three.
const CHANGES: [&str; 10] = [
    "",
    "--set train.keep_checkpoints=1",
    "--set train.keep_checkpoints=7",
    "--set train.checkpoint_every=0",
    "--set train.checkpoint_every=3",
    "--set train.eval_tokens=16",
    "--set report.tensorboard=true",
    "--set train.seed=2",
    "--set tokenizer=byte",
    "--init base",
];

/// The checkpoints among `files` by their steps, each with its files. All must match their checksums.
fn checkpoints(files: &Files) -> BTreeMap<u64, Files> {
    let mut found = BTreeMap::new();
    for (list, sums) in files.iter().filter(|(path, _)| path.ends_with("SHA256SUMS")) {
        let folder = list.parent().unwrap();
        let Some(step) = folder.to_str().unwrap().strip_prefix("checkpoints/step-") else { continue };
        let file = |line: &str| {
            let (sum, name) = line.split_once("  ").unwrap();
            let bytes = &files[&folder.join(name)];
            assert_eq!(format!("{:x}", Sha256::digest(bytes)), sum);
            (name.into(), bytes.clone())
        };
        found.insert(step.parse().unwrap(), str::from_utf8(sums).unwrap().lines().map(file).collect());
    }
    found
}

fn best_step(checkpoints: &BTreeMap<u64, Files>) -> Option<u64> {
    let progress = &checkpoints.last_key_value()?.1[Path::new("progress.json")];
    serde_json::from_slice::<Value>(progress).unwrap()["best"]["step"].as_u64()
}

/// How often each case came up, to show that the test reaches all of them.
#[derive(Debug, Default)]
struct Tally {
    refusals: usize,
    kills: usize,
    replaced: usize,
    foreign: usize,
}

struct Series {
    scratch: Scratch,
    foreign: Files,
    /// The checkpoints that there were after the last save that no kill cut short.
    least_checkpoints: usize,
}

impl Series {
    fn new() -> Self {
        let scratch = Scratch::new();
        scratch.train("base", &[]).unwrap();
        scratch.write("held.txt", TEXT);
        Self { scratch, foreign: Files::new(), least_checkpoints: 0 }
    }

    fn change_files(&mut self, random: Random) {
        let text = if random.below(0, 10) == 0 { TEXT.replace("cat", "act") } else { TEXT.into() };
        self.scratch.write("text.txt", text.repeat(2));
        match (random.below(1, 8), checkpoints(&self.scratch.snapshot("run")).first_key_value()) {
            (0, _) => self.scratch.write("held.txt", &TEXT[random.below(2, 30) as usize..]),
            (1, _) => self.scratch.write("held.txt", String::from_iter(TEXT.chars().rev())),
            (2 | 3, Some((step, _))) => {
                let name = FOREIGN_NAMES[random.below(2, FOREIGN_NAMES.len() as u64) as usize];
                let name = name.replace("STEP", &format!("step-{step:08}"));
                self.scratch.write(&format!("run/{name}"), &name);
                self.foreign.insert(name.clone().into(), name.into());
            }
            _ => {}
        }
    }

    /// Trains a few steps more, or none. It gives the command's line, and its status unless it was killed.
    fn train(&self, random: Random) -> (String, Option<i32>) {
        let has_begun = self.scratch.path("run/checkpoints").exists();
        let choices = CHANGES.len() as u64 - if has_begun { 0 } else { 3 };
        let line = format!(
            "train tiny.json --out run --device cpu --threads 1 --json --set data.validation=[\"held.txt\"] \
             --set train.schedule=constant --set train.eval_every=2 --set train.checkpoint_every=1 \
             --set report.sample_tokens=2 --set train.steps={} {} {}",
            logged(&self.scratch) as u64 + random.below(0, 8),
            CHANGES[random.below(1, choices) as usize],
            if random.below(2, 10) > 0 { "--resume" } else { "" },
        );
        let mut command = command(&self.scratch, &line);
        let mut child = start(
            command.stdout(Stdio::null()).stderr(Stdio::null()),
            &self.scratch,
            random.below(3, 3) as usize,
        );
        if random.below(4, 5) < 2 {
            sleep(Duration::from_micros(random.below(5, 8000)));
            child.kill().unwrap();
        }
        (line, child.wait().unwrap().code())
    }

    fn take_turn(&mut self, random: Random, label: &str, tally: &mut Tally) {
        self.change_files(random.fork(0));
        let files_before = self.scratch.snapshot("run");
        let (line, status) = self.train(random.fork(1));
        let label = format!("{label}: {line}");
        let files = self.scratch.snapshot("run");
        assert!(matches!(status, None | Some(0 | 1)), "{label}");
        assert!(status != Some(1) || files == files_before, "a refusal changed a file; {label}");
        for (name, contents) in &self.foreign {
            assert_eq!(files.get(name), Some(contents), "{name:?}; {label}");
        }

        let [before, after] = [&files_before, &files].map(checkpoints);
        let has_saved = after.keys().last() > before.keys().last();
        for (step, files) in &before {
            let is_replaced = has_saved && !after.contains_key(step);
            assert!(is_replaced || after.get(step) == Some(files), "step {step}; {label}");
            tally.replaced += usize::from(is_replaced);
        }
        assert!(best_step(&after) >= best_step(&before), "{label}");
        assert!(best_step(&after).is_none_or(|best| after.contains_key(&best)), "{label}");
        assert!(after.len() >= self.least_checkpoints, "{label}");
        if has_saved && status.is_some() {
            self.least_checkpoints = after.len();
        }
        tally.refusals += usize::from(status == Some(1));
        tally.kills += usize::from(status.is_none());
    }
}

#[test]
fn no_series_loses_a_checkpoint_or_touches_a_foreign_file() {
    let mut tally = Tally::default();
    for seed in 0..8 {
        let mut series = Series::new();
        for turn in 0..30 {
            series.take_turn(Random::new(seed).fork(turn), &format!("seed {seed}, turn {turn}"), &mut tally);
        }
        tally.foreign += series.foreign.len();
    }
    let Tally { refusals, kills, replaced, foreign } = tally;
    assert!([refusals, kills, replaced, foreign].iter().all(|&count| count >= 10), "{tally:?}");
}
