//! The guarantees of the module tree, for built-in and user-written modules alike.

mod casts;
mod derived;
mod eviction;
mod init;
mod layers;
#[cfg(target_os = "linux")]
mod memory;
mod naming;
mod packing;
mod state;

use std::sync::LazyLock;

use mila::nn::*;
use mila::prelude::*;
use mila::{CpuOptions, Random, Result};

fn device() -> Device {
    static CPU: LazyLock<Device> = LazyLock::new(|| CpuOptions::default().open().unwrap());
    CPU.clone()
}

/// The whole message of a call that must fail.
#[track_caller]
fn refusal<T>(result: Result<T>) -> String {
    format!("{:#}", result.err().expect("it was not refused"))
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, parts: &[&str]) {
    let message = refusal(result);
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
}

fn names<T>(listing: Vec<(String, T)>) -> Vec<String> {
    listing.into_iter().map(|entry| entry.0).collect()
}

fn filled(shape: impl Into<Shape>, value: f64) -> Tensor {
    Tensor::from_fn(shape, DType::F32, &device(), |_| value).unwrap()
}

fn linear(inputs: usize, outputs: usize) -> Linear {
    Linear::declare(LinearConfig::new(inputs, outputs), &device()).unwrap()
}

/// Fills every parameter at random, the biases too.
fn randomised<M: Module>(module: M, seed: u64) -> M {
    module.init_weights(&InitSpec::new(seed).with("*", Init::Normal { std: 0.3 })).unwrap();
    module
}

/// A module that a user might write, with a member of each kind.
#[derive(Clone)]
struct Custom {
    gain: Parameter,
    steps: Parameter,
    inner: Linear,
    table: Parameter,
    offset: Parameter,
    /// What it refuses to be cast to.
    refuses: Option<DType>,
}

impl Custom {
    fn declare() -> Self {
        Self {
            gain: Parameter::new([3], Init::ONES, &device()),
            steps: Parameter::of_dtype([1], DType::I32, Init::Constant { value: 7.0 }, &device()),
            inner: linear(3, 5),
            table: Parameter::new([2, 3], Init::Uniform { bound: 1.0 }, &device()),
            offset: Parameter::new([5], Init::Normal { std: 1.0 }, &device()),
            refuses: None,
        }
    }

    fn new(seed: u64) -> Self {
        let module = Self::declare();
        module.init_weights(&InitSpec::new(seed)).unwrap();
        module
    }
}

impl Module for Custom {
    fn kind(&self) -> &'static str {
        "custom"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.parameter("gain", &self.gain);
        visitor.buffer("steps", &self.steps, true);
        visitor.child("inner", &self.inner);
        visitor.buffer("table", &self.table, false);
        visitor.parameter("offset", &self.offset);
    }

    fn check_cast(&self, _: Option<&Device>, dtype: Option<DType>) -> Result<()> {
        anyhow::ensure!(dtype.is_none() || dtype != self.refuses, "its table needs every bit");
        Ok(())
    }
}

/// A small language model with a tied head, an MLP and experts. Its parameters are unbound.
fn model() -> Model {
    let config = r#"{"vocab": 37, "context": 9, "width": 20, "layers": 2,
        "overrides": [{"layers": [1], "mlp": {"type": "moe", "experts": 3, "hidden": 7}}]}"#;
    Model::declare(ModelConfig::from_json(config).unwrap(), &device()).unwrap()
}

const IDS: [i32; 6] = [5, 36, 0, 11, 5, 23];

fn logits(model: &mut Model) -> Result<Vec<f32>> {
    let plan = model.build(Build::evaluation([1, 6]))?;
    let mut logits = plan.new_output()?;
    model.forward(&Tensor::from_slice(&IDS, [1, 6], &plan.device)?, &mut logits)?;
    logits.to_vec()
}

fn infer(model: &mut Model) -> Result<()> {
    logits(model)?;
    Ok(())
}

fn train_a_step(model: &mut Model) -> Result<()> {
    model.build([1, 5])?;
    model.backpropagate(&[Batch::new(&IDS[..5], &IDS[1..], 5, &device())?])?;
    Optimizer::new(&OptimizerConfig::sgd(0.1), model)?.step()
}

/// Each parameter's name, spec and values, if it is bound.
fn contents(module: &dyn Module) -> Vec<(String, ParameterSpec, Option<Vec<f64>>)> {
    let parameters = module.named_parameters(Depth::All).into_iter().chain(module.named_buffers(Depth::All));
    let values = |parameter: &Parameter| {
        parameter.is_bound().then(|| parameter.to_tensor().unwrap().to_vec().unwrap())
    };
    parameters.map(|(name, parameter)| (name, parameter.spec(), values(&parameter))).collect()
}

/// A module's state, in a file that lasts as long as the folder.
fn on_disk(module: &dyn Module) -> Result<(StateDict, tempfile::TempDir)> {
    let folder = tempfile::tempdir()?;
    mila::write_safetensors(folder.path().join("state"), &module.state_dict()?)?;
    Ok((mila::read_safetensors(folder.path().join("state"), &device())?, folder))
}
