//! Hugging Face checkpoints in and out, against what transformers computed for the fixtures.

#[cfg(feature = "cli")]
mod command;
mod export;
mod files;
mod gguf;
#[cfg(all(feature = "cli", feature = "hub"))]
mod hub;
#[cfg(all(feature = "cli", feature = "hub"))]
mod mock;
#[cfg(all(feature = "cli", feature = "hub"))]
mod network;
mod parity;
mod peft_in;
mod peft_out;
#[cfg(all(feature = "cli", feature = "hub"))]
mod proxy;
mod settings;
mod tokenizers;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use mila::nn::StateDict;
use mila::prelude::*;
use mila::{LanguageModel, Result, read_safetensors, write_safetensors};
use serde_json::Value;
use tempfile::TempDir;

const TOLERANCE: f32 = 1e-4;

/// The CPU, unless `DEV` names another. The `parity` tests hold on any device.
fn device() -> Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| {
        let name = std::env::var("DEV").unwrap_or("cpu".into());
        mila::open_device(Some(&name), Default::default()).unwrap()
    });
    DEVICE.clone()
}

fn fixture(family: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/hf").join(family)
}

/// Every `model_type` that mila reads, as it lists them when it refuses another. So no family can go untested.
fn families() -> impl Iterator<Item = &'static str> {
    static LIST: LazyLock<String> = LazyLock::new(|| {
        let unknown = Checkpoint::of("llama").with(serde_json::json!({ "model_type": "unknown" }));
        let message = format!("{:#}", unknown.open().unwrap_err());
        message.split_once("mila reads ").expect(&message).1.into()
    });
    LIST.split(", ")
}

fn expected(family: &str) -> StateDict {
    read_safetensors(fixture(family).join("expected.safetensors"), &device()).unwrap()
}

fn values(dict: &StateDict, name: &str) -> Vec<f32> {
    dict.get(name).unwrap().to_vec().unwrap()
}

/// The fixture's two sequences of 32 ids, and their targets.
fn ids_and_targets(family: &str) -> [Vec<i32>; 2] {
    let ids = expected(family).get("ids").unwrap().to_vec::<i32>().unwrap();
    [0, 1].map(|skip| ids.chunks(33).flat_map(|row| &row[skip..skip + 32]).copied().collect())
}

fn logits_of(model: &mut LanguageModel, family: &str) -> Result<Vec<f32>> {
    let mut logits = model.model_mut().build(Build::evaluation([2, 32]))?.new_output()?;
    model
        .model_mut()
        .forward(&Tensor::from_slice(&ids_and_targets(family)[0], [2, 32], &device())?, &mut logits)?;
    logits.to_vec()
}

/// The logits of the model in `folder` for the ids of a family's fixture.
fn logits(folder: &Path, family: &str) -> Result<Vec<f32>> {
    logits_of(&mut LanguageModel::open(folder, &device())?, family)
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32], what: &str) {
    assert_eq!(got.len(), want.len(), "{what}");
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= TOLERANCE, "{what}[{index}] is {got}, not {want}");
    }
}

#[track_caller]
fn assert_says(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, parts: &[&str]) {
    let Err(error) = result else { panic!("expected a refusal with {parts:?}") };
    assert_says(&format!("{error:#}"), parts);
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A fixture, to be changed and then written to a folder of its own.
struct Checkpoint {
    family: &'static str,
    config: Value,
    weights: StateDict,
}

impl Checkpoint {
    fn of(family: &'static str) -> Self {
        let weights = read_safetensors(fixture(family).join("model.safetensors"), &device()).unwrap();
        Self { family, config: read_json(&fixture(family).join("config.json")), weights }
    }

    /// Replaces keys of the config. The value `"absent"` removes one.
    fn with(mut self, changes: Value) -> Self {
        let config = self.config.as_object_mut().unwrap();
        config.extend(changes.as_object().unwrap().clone());
        config.retain(|_, value| value != "absent");
        self
    }

    /// Replaces each tensor with what `change` makes of it.
    fn map(mut self, change: impl Fn(&str, Tensor) -> Option<(String, Tensor)>) -> Self {
        let old = std::mem::take(&mut self.weights);
        for (name, tensor) in old.names().filter_map(|name| change(name, old.get(name).unwrap())) {
            self.weights.insert(name, tensor);
        }
        self
    }

    fn write(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        write_safetensors(folder.path().join("model.safetensors"), &self.weights).unwrap();
        folder
    }

    /// Distributes the tensors over three shards, so that the parts of one parameter lie in different files.
    fn write_sharded(&self) -> TempDir {
        let folder = self.write();
        let mut index = Value::Null;
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        for shard in 0..3 {
            let file = format!("model-0000{}-of-00003.safetensors", shard + 1);
            let mut part = StateDict::new();
            for (name, source) in self.weights.iter().skip(shard).step_by(3) {
                index["weight_map"][name] = file.clone().into();
                part.insert_source(name, source.clone());
            }
            write_safetensors(folder.path().join(file), &part).unwrap();
        }
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        folder
    }

    fn open(&self) -> Result<LanguageModel> {
        LanguageModel::open(self.write().path(), &device())
    }

    fn logits(&self) -> Result<Vec<f32>> {
        logits_of(&mut self.open()?, self.family)
    }

    /// Checks that the changes made no difference to the logits.
    #[track_caller]
    fn assert_unchanged(&self) {
        let what = format!("{} with {}", self.family, self.config);
        assert_close(&self.logits().expect(&what), &values(&expected(self.family), "logits"), &what);
    }
}
