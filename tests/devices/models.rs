//! Whole models: training, generating, and checkpoints that change device.

use std::fs;
use std::path::{Path, PathBuf};

use mila::prelude::*;
use mila::{Config, Event, LanguageModel, OpenOptions, Result, Sampling, TrainOptions};
use serde_json::{Value, json};

use crate::support::{CPU, CUDA, differences};

const BF16: &str = "train.precision=bf16";

pub fn architectures() -> [(&'static str, Value); 3] {
    let llama = |mlp| {
        let attention = json!({"heads": 4, "kv_heads": 2, "head_size": 16, "rope": true});
        json!({"width": 24, "layers": 2, "context": 80, "bias": false, "embedding": "embedding", "head": {"tied": false},
            "init": {"std": 0.2}, "block": {"norm": "rms_norm", "attention": attention, "mlp": mlp}})
    };
    let gpt2 = json!({"width": 24, "layers": 2, "context": 80, "dropout": 0.1, "init": {"std": 0.2},
        "block": {"attention": {"heads": 1, "head_size": 64}, "mlp": {"activation": "gelu_tanh"}}});
    [
        ("gpt2", gpt2),
        ("llama", llama(json!({"gated": true, "hidden": 40}))),
        ("moe", llama(json!({"type": "moe", "experts": 4, "hidden": 16, "z_loss": 0.001}))),
    ]
}

/// Writes a config of ten steps, and its text.
pub fn write_config(folder: &Path, model: &Value) -> PathBuf {
    let text: String = (0..40).map(|i| format!("{i} times seven is {}. ", 7 * i)).collect();
    let train = json!({"steps": 10, "batch": 2, "accumulate": 2, "sequence": 11, "optimizer": {"lr": 0.01}, "schedule": {"warmup": 2}});
    let config = json!({"model": model, "data": {"train": ["text.txt"], "validation": 0.05}, "train": train});
    fs::write(folder.join("text.txt"), text).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    folder.join("config.json")
}

/// Trains in the folder `run` beside the config, up to `stop`. Gives each step's loss and gradient norm.
fn train(
    config: &Path,
    run: &str,
    device: &Device,
    changes: &[&str],
    stop: u64,
) -> Result<Vec<(String, Vec<f32>)>> {
    let mut options = TrainOptions::default();
    let mut steps = Vec::new();
    options.out = Some(config.with_file_name(run));
    options.resume = true;
    options.stop_after = Some(stop);
    mila::train(&Config::load(config, changes)?, &options, device, |event| {
        if let Event::Step(report) = event {
            let metrics = [Some(report.loss), Some(report.grad_norm), report.balance_loss, report.val_loss];
            steps.push((
                format!("step {}", report.step),
                metrics.into_iter().flatten().map(|value| value as f32).collect(),
            ));
        }
    })?;
    Ok(steps)
}

fn generate(
    run: &Path,
    device: &Device,
    weights: DType,
    sampling: &Sampling,
) -> Result<(Vec<u32>, Vec<f32>)> {
    let mut options = OpenOptions::default();
    options.weights = Some(weights.into());
    let mut model = LanguageModel::open_with(run, &options, device)?;
    // The longer prompt crosses into a second page of the cache as it goes on.
    let prompts = [model.encode("3 times")?, model.encode(&"7 times seven is 49. ".repeat(3)[..59])?];
    let completions = model.generate(&prompts, sampling, |_, _| Ok(()))?.completions;
    Ok(completions
        .into_iter()
        .flat_map(|completion| completion.ids.into_iter().zip(completion.logprobs))
        .unzip())
}

fn follows_the_cpu(name: &str) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (_, model) = architectures().into_iter().find(|known| known.0 == name).unwrap();
    let config = write_config(folder.path(), &model);
    let expected = train(&config, "cpu", &CPU, &[], 10)?;
    let got = train(&config, "cuda", &CUDA, &[], 10)?;
    assert_eq!((got.len(), differences(&got, &expected, 1e-4)), (10, vec![]));

    // A run moves to the GPU and back, and is the same run.
    let legs = [(&*CPU, 3), (&*CUDA, 7), (&*CPU, 10)]
        .map(|(device, stop)| train(&config, "moved", device, &[], stop));
    assert_eq!(
        differences(&legs.into_iter().collect::<Result<Vec<_>>>()?.concat(), &expected, 1e-4),
        [""; 0]
    );

    // Mixed precision stays near, and resumes bit for bit.
    let losses =
        |steps: &[(String, Vec<f32>)]| steps.iter().map(|(step, all)| (step.clone(), vec![all[0]])).collect();
    let mixed = train(&config, "bf16", &CUDA, &[BF16], 10)?;
    assert_eq!(differences(&losses(&mixed), &losses(&expected), 1e-2), [""; 0]);
    assert_ne!(mixed, got);
    assert_eq!(
        mixed,
        [
            train(&config, "again", &CUDA, &["train.precision=auto"], 4)?,
            train(&config, "again", &CUDA, &[BF16], 10)?
        ]
        .concat()
    );

    let run = folder.path().join("cuda");
    let mut sampled = Sampling::default();
    sampled.max_tokens = 9;
    sampled.top_k = 12;
    sampled.top_p = 0.9;
    sampled.seed = 4;
    for sampling in [Sampling::greedy(9), sampled] {
        let [expected, got] =
            [&*CPU, &*CUDA].map(|device| generate(&run, device, DType::F32, &sampling).unwrap());
        assert_eq!((got.0.len(), &got.0), (18, &expected.0));
        assert_eq!(
            differences(&vec![("logprobs".into(), got.1)], &vec![(String::new(), expected.1)], 1e-4),
            [""; 0]
        );
    }
    // In 16 bits a near tie may fall either way, so only the first token's likelihood is compared.
    for weights in [DType::BF16, DType::F16] {
        let [expected, got] =
            [&*CPU, &*CUDA].map(|device| generate(&run, device, weights, &Sampling::greedy(4)).unwrap());
        assert!((got.1[0] - expected.1[0]).abs() < 0.05, "{weights}: {got:?} against {expected:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn gpt2_follows_the_cpu() -> Result<()> {
    follows_the_cpu("gpt2")
}

#[test]
#[ignore = "needs CUDA"]
fn llama_follows_the_cpu() -> Result<()> {
    follows_the_cpu("llama")
}

#[test]
#[ignore = "needs CUDA"]
fn moe_follows_the_cpu() -> Result<()> {
    follows_the_cpu("moe")
}

#[test]
#[ignore = "needs CUDA"]
fn muon_and_a_soft_cap_follow_the_cpu() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [_, _, (_, moe)] = architectures();
    let config = write_config(folder.path(), &moe);
    let changes = ["train.optimizer=muon", "model.head.soft_cap=2"];
    let expected = train(&config, "cpu", &CPU, &changes, 5)?;
    let got = train(&config, "cuda", &CUDA, &changes, 5)?;
    assert_eq!((got.len(), differences(&got, &expected, 1e-4)), (5, vec![]));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn activation_checkpointing_changes_no_bit() -> Result<()> {
    for (name, model) in architectures() {
        let folder = tempfile::tempdir()?;
        let config = write_config(folder.path(), &model);
        for (index, precision) in ["train.precision=f32", BF16].into_iter().enumerate() {
            let run = |recompute: bool| {
                let run = format!("{index}-{recompute}");
                let change = format!("train.recompute={recompute}");
                let steps = train(&config, &run, &CUDA, &[precision, &change], 3).unwrap();
                (steps, fs::read(folder.path().join(run).join("model.safetensors")).unwrap())
            };
            assert!(run(false) == run(true), "{name}, {precision}");
        }
    }
    Ok(())
}
