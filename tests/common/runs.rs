//! Tiny training runs in a scratch folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use mila::{Config, Result, TrainOptions, Trained};
use serde_json::{Value, json};
use tempfile::TempDir;

/// 24 distinct characters.
pub const TEXT: &str = "the cat sat on the mat.\nthe dog dug in the fog.\na bird was by every park.\n";

/// A chat as `u:hello;a:`.
pub const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}";

/// A folder with `text.txt` and `tiny.json`, which trains on it for 10 steps of 2 x 8 tokens.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        let config = json!({
            "model": {"width": 12, "layers": 2, "block": {"attention": {"heads": 2}, "mlp": {"hidden": 14}}},
            "data": {"train": ["text.txt"], "validation": 0.2},
            "train": {
                "steps": 10, "batch": 2, "sequence": 8, "eval_every": 4, "checkpoint_every": 0,
                "optimizer": {"lr": 0.02}, "schedule": {"type": "cosine", "warmup": 4}
            }
        });
        scratch.write("text.txt", TEXT.repeat(2));
        scratch.write("tiny.json", config.to_string());
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// The names in a folder, sorted.
    pub fn list(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The bytes of every file under a folder, by its path from there.
    pub fn snapshot(&self, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let root = self.path(name);
        let files = walkdir::WalkDir::new(&root).into_iter().flatten().filter(|entry| entry.path().is_file());
        files
            .map(|file| (file.path().strip_prefix(&root).unwrap().into(), fs::read(file.path()).unwrap()))
            .collect()
    }

    pub fn config(&self, changes: &[&str]) -> Config {
        Config::load(self.path("tiny.json"), changes).unwrap()
    }

    pub fn options(&self, out: &str) -> TrainOptions {
        let mut options = TrainOptions::default();
        options.out = Some(self.path(out));
        options
    }

    pub fn train(&self, out: &str, changes: &[&str]) -> Result<Trained> {
        mila::train(
            &Config::load(self.path("tiny.json"), changes)?,
            &self.options(out),
            &super::cpu(),
            |_| {},
        )
    }

    /// Starts or carries on the run in `out`.
    pub fn resume(&self, out: &str, changes: &[&str], stop_after: Option<u64>) -> Result<Trained> {
        let mut options = self.options(out);
        options.resume = true;
        options.stop_after = stop_after;
        mila::train(&self.config(changes), &options, &super::cpu(), |_| {})
    }

    /// The lines of a run's `metrics.jsonl`.
    pub fn metrics(&self, run: &str) -> Vec<Value> {
        json_lines(&String::from_utf8(self.read(&format!("{run}/metrics.jsonl"))).unwrap())
    }

    /// Two runs have the same weights and, but for the clock, the same log.
    #[track_caller]
    pub fn assert_same_run(&self, run: &str, other: &str) {
        let untimed = |run| {
            let mut lines = self.metrics(run);
            for line in &mut lines {
                line["elapsed_s"] = Value::Null;
            }
            lines
        };
        assert_eq!(untimed(run), untimed(other), "{run}");
        let weights = |run| self.read(&format!("{run}/model.safetensors"));
        assert!(weights(run) == weights(other), "the weights of {run} are not those of {other}");
    }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
        .collect()
}

/// A `.bin` file's bytes.
pub fn id_file(ids: impl IntoIterator<Item = u16>) -> Vec<u8> {
    ids.into_iter().flat_map(u16::to_le_bytes).collect()
}

pub fn copy_folder(from: &Path, to: &Path) {
    for entry in walkdir::WalkDir::new(from).into_iter().map(Result::unwrap) {
        let target = to.join(entry.path().strip_prefix(from).unwrap());
        if entry.file_type().is_dir() {
            fs::create_dir_all(target).unwrap();
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}
