//! What the test binaries share.
#![allow(dead_code, reason = "each binary uses a part")]

pub mod command;
pub mod gguf;
pub mod http;
pub mod ranks;
pub mod runs;

use std::path::{Path, PathBuf};

use mila::nn::{Depth, InitSpec, Model, ModelConfig};
use mila::prelude::*;
use mila::{Completion, Config, CpuOptions, Isa, LanguageModel, Random, Result, Sampling};
use serde_json::{Value, json};

/// The vocabulary size of a [`small`] model.
pub const VOCAB: usize = 37;

/// Named tensors, flat.
pub type Values = Vec<(String, Vec<f64>)>;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn cpu() -> Device {
    threads(1)
}

pub fn threads(count: usize) -> Device {
    CpuOptions::default().threads(count).open().unwrap()
}

/// The CPU on each instruction set that it has.
pub fn every_isa() -> impl Iterator<Item = (Isa, Device)> {
    Isa::available().into_iter().map(|isa| (isa, CpuOptions::default().isa(isa).threads(2).open().unwrap()))
}

/// Normal numbers that f32 holds exactly, so that both float types start from the same values.
pub fn noise(label: &str, count: usize, scale: f64) -> Vec<f64> {
    let random = Random::new(7).fork_named(label);
    (0..count as u64).map(|i| f64::from((scale * random.normal(i)) as f32)).collect()
}

pub fn random_ids(label: &str, count: usize, bound: usize) -> Vec<i32> {
    let random = Random::new(7).fork_named(label);
    (0..count as u64).map(|i| random.below(i, bound as u64) as i32).collect()
}

pub fn tensor(values: &[f64], shape: impl Into<Shape>, dtype: DType, device: &Device) -> Tensor {
    let shape = shape.into();
    assert_eq!(values.len(), shape.elements());
    Tensor::from_fn(shape, dtype, device, |i| values[i]).unwrap()
}

/// Casts to `dtype`, and gives every parameter values large enough for any mistake to show.
pub fn randomise(module: &dyn Module, dtype: DType) {
    module.to(dtype).unwrap();
    module.init_weights(&InitSpec::new(0)).unwrap();
    for (name, parameter) in module.named_parameters(Depth::All) {
        let spec = parameter.spec();
        let scale = if spec.shape.len() > 1 { (spec.shape.width() as f64).sqrt().recip() } else { 1.0 };
        let values = noise(&name, spec.shape.elements(), scale);
        parameter.bind(tensor(&values, spec.shape, dtype, &spec.device)).unwrap();
    }
}

/// A [`randomise`]d model from the JSON of a `model` section.
pub fn model(config: &Value, dtype: DType, device: &Device) -> Model {
    let model = Model::declare(ModelConfig::from_json(&config.to_string()).unwrap(), device).unwrap();
    randomise(&model, dtype);
    model
}

/// The gradients of the parameters that are not frozen.
pub fn gradients(module: &dyn Module) -> Values {
    let parameters =
        module.named_parameters(Depth::All).into_iter().filter(|(_, parameter)| !parameter.is_frozen());
    parameters.map(|(name, parameter)| (name, parameter.grad().unwrap().to_vec().unwrap())).collect()
}

/// The recipes that have a model of their own.
pub fn recipes() -> Vec<(PathBuf, Config)> {
    all_recipes().into_iter().filter(|(_, recipe)| recipe.model.lora.is_none()).collect()
}

/// Every file in `configs/`.
pub fn all_recipes() -> Vec<(PathBuf, Config)> {
    let pattern = format!("{}/configs/**/*.json", glob::Pattern::escape(&root().to_string_lossy()));
    let paths: Vec<PathBuf> = glob::glob(&pattern).unwrap().map(Result::unwrap).collect();
    assert!(paths.len() >= 9);
    paths.into_iter().map(|path| (path.clone(), Config::load(path, &[]).unwrap())).collect()
}

/// A recipe's architecture with two narrow layers, and with its own heads and experts. It computes in floats:
/// rounded paths have references of their own.
pub fn small(recipe: &Config, context: usize) -> Value {
    let mut model = json!(recipe.model);
    let width = 6 * model["block"]["attention"]["heads"].as_u64().unwrap() as usize;
    for (key, size) in [("vocab", VOCAB), ("context", context), ("width", width), ("layers", 2)] {
        model[key] = size.into();
    }
    model["block"]["mlp"]["hidden"] = 19.into();
    model["quantization"] = json!({});
    model
}

/// The completion of a prompt that has the engine to itself.
pub fn alone(model: &mut LanguageModel, prompt: &[u32], sampling: &Sampling) -> Completion {
    model.generate(&[prompt.to_vec()], sampling, |_, _| Ok(())).unwrap().completions.remove(0)
}

/// Compares within `tolerance`, relative to the largest expected value. A NaN fails.
#[track_caller]
pub fn assert_close(got: &[f64], expected: &[f64], tolerance: f64, label: &str) {
    assert_eq!(got.len(), expected.len(), "{label}");
    let largest = expected.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        let close = approx::abs_diff_eq!(got, expected, epsilon = tolerance * largest);
        assert!(close, "{label}[{index}] is {got}, not {expected}; the largest is {largest}");
    }
}

#[track_caller]
pub fn assert_all_close(got: &Values, expected: &Values, tolerance: f64, label: &str) {
    assert_eq!(got.len(), expected.len(), "{label}");
    for ((name, got), (_, expected)) in got.iter().zip(expected) {
        assert_close(got, expected, tolerance, &format!("{label}: {name}"));
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("it was accepted; expected: {cause}") };
    assert!(format!("{error:#}").contains(cause), "expected `{cause}` in: {error:#}");
}
