//! The command, on first use and on GPUs that are not as they should be.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::models::{architectures, write_config};

pub struct Outcome {
    pub succeeded: bool,
    pub json: Value,
    pub errors: String,
}

pub fn mila(arguments: &[&str], settings: &[(&str, &str)]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mila"));
    let output = command
        .args(arguments)
        .arg("--json")
        .env_remove("DEV")
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let json = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{errors}");
    Outcome { succeeded: output.status.success(), json, errors }
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Trains the small GPT-2 for two steps, into `run` within `folder`.
fn train(folder: &TempDir, run: &str, precision: &str, settings: &[(&str, &str)]) -> Outcome {
    let config = write_config(folder.path(), &architectures()[0].1);
    let out = folder.path().join(run);
    let precision = format!("train.precision={precision}");
    mila(
        &["train", text(&config), "--out", text(&out), "--set", "train.steps=2", "--set", &precision],
        settings,
    )
}

fn loss(outcome: &Outcome) -> f64 {
    outcome.json["val_loss"].as_f64().unwrap_or_else(|| panic!("{}", outcome.errors))
}

/// A cache with the compiled kernels but no verdicts.
fn fresh_cache(folder: &TempDir) -> PathBuf {
    assert!(mila(&["doctor"], &[]).succeeded);
    let cache = folder.path().join("cache");
    let shared = PathBuf::from(std::env::var("MILA_CACHE").unwrap());
    fs::create_dir_all(cache.join("cuda")).unwrap();
    for entry in fs::read_dir(shared.join("cuda")).unwrap().map(Result::unwrap) {
        if entry.file_name().to_str().unwrap().contains(".cu-") {
            fs::copy(entry.path(), cache.join("cuda").join(entry.file_name())).unwrap();
        }
    }
    cache
}

/// The kernels that `doctor` reports as wrong.
fn faults(outcome: &Outcome) -> Vec<String> {
    let checks = outcome.json["cuda"]["cards"][0]["checks"].as_array().unwrap();
    assert!(checks.len() > 40, "{}", outcome.json);
    checks
        .iter()
        .filter(|check| !check["fault"].is_null())
        .map(|check| format!("{} {}", check["kernel"], check["dtype"]))
        .collect()
}

#[test]
#[ignore = "needs the emulator"]
fn a_sound_gpu_is_the_default_and_passes_every_check() {
    let outcome = mila(&["doctor"], &[]);
    assert_eq!((faults(&outcome), outcome.json["device"].as_str()), (vec![], Some("cuda:0")));
    assert_eq!(mila(&["doctor"], &[]).errors, "");
    assert_eq!(mila(&["doctor"], &[("DEV", "cpu")]).json["device"], "cpu");
    assert_eq!(mila(&["doctor", "--device", "cuda"], &[("DEV", "cpu")]).json["device"], "cuda:0");
    assert!(mila(&["inspect", "bench/char", "--device", "cuda:1"], &[("CUDA_HOST_GPUS", "2")]).succeeded);
    assert!(mila(&["inspect", "bench/char", "--device", "cuda:1"], &[]).errors.contains("numbered from 0"));
    // Only the CPU has f64.
    assert!(mila(&["gradcheck", "bench/char"], &[]).succeeded);
}

#[test]
#[ignore = "needs the emulator"]
fn a_wrong_kernel_falls_back_with_a_warning_and_is_remembered() {
    let folder = tempfile::tempdir().unwrap();
    let cache = fresh_cache(&folder);
    let sound = train(&folder, "sound", "bf16", &[]);
    let broken = train(
        &folder,
        "broken",
        "bf16",
        &[("MILA_CACHE", text(&cache)), ("CUDA_HOST_BREAK", "flash_forward")],
    );
    assert!(
        broken.errors.contains("warning: FlashAttention in bf16 is wrong on cuda:0"),
        "{}",
        broken.errors
    );
    assert!((loss(&broken) - loss(&sound)).abs() < 0.01 && !sound.errors.contains("warning"));
    assert_eq!(faults(&mila(&["doctor"], &[("MILA_CACHE", text(&cache))])), [r#""FlashAttention" "bf16""#]);
}

#[test]
#[ignore = "needs the emulator"]
fn a_kernel_that_fails_to_compile_is_tried_again_in_the_next_run() {
    let folder = tempfile::tempdir().unwrap();
    let cache = fresh_cache(&folder);
    for file in fs::read_dir(cache.join("cuda")).unwrap().map(|entry| entry.unwrap().path()) {
        if text(&file).contains("flash_forward.cu") {
            fs::remove_file(file).unwrap();
        }
    }
    let compiler = folder.path().join("g++");
    fs::write(&compiler, "#!/bin/sh\n[ -e flash_forward.cu ] && exit 1\nPATH=${PATH#*:} exec g++ \"$@\"\n")
        .unwrap();
    fs::set_permissions(&compiler, PermissionsExt::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", text(folder.path()), std::env::var("PATH").unwrap());
    let broken = train(&folder, "broken", "bf16", &[("MILA_CACHE", text(&cache)), ("PATH", &path)]);
    assert!(
        broken.succeeded && broken.errors.contains("can't compile flash_forward.cu"),
        "{}",
        broken.errors
    );
    let mended = train(&folder, "mended", "bf16", &[("MILA_CACHE", text(&cache))]);
    assert!(mended.succeeded && !mended.errors.contains("warning"), "{}", mended.errors);
}

#[test]
#[ignore = "needs the emulator"]
fn a_sampler_whose_filter_does_nothing_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let cache = fresh_cache(&folder);
    assert!(train(&folder, "run", "f32", &[("DEV", "cpu")]).succeeded);
    let settings = [("MILA_CACHE", text(&cache)), ("CUDA_HOST_BREAK", "sample_filter")];
    let outcome = mila(&["generate", text(&folder.path().join("run")), "--prompt", "7"], &settings);
    assert!(
        !outcome.succeeded && outcome.errors.contains("a filter that keeps one token"),
        "{}",
        outcome.errors
    );
}

#[test]
#[ignore = "needs the emulator"]
fn a_damaged_kernel_is_compiled_again_and_the_others_are_not() {
    let folder = tempfile::tempdir().unwrap();
    let cache = fresh_cache(&folder);
    let mut files: Vec<PathBuf> =
        fs::read_dir(cache.join("cuda")).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| text(file).contains("optimizer.cu") || text(file).contains("norm.cu"));
    for file in files.iter().filter(|file| text(file).contains("optimizer.cu")) {
        fs::write(file, &fs::read(file).unwrap()[..999]).unwrap();
    }
    let written =
        || files.iter().map(|file| file.metadata().unwrap().modified().unwrap()).collect::<Vec<_>>();
    let before = written();
    let outcome = train(&folder, "run", "f32", &[("MILA_CACHE", text(&cache))]);
    assert!(outcome.succeeded && !outcome.errors.contains("warning"), "{}", outcome.errors);
    let again: Vec<_> =
        files.iter().zip(before).zip(written()).filter(|((_, before), after)| before != after).collect();
    assert!(
        again.len() == 2 && again.iter().all(|((file, _), _)| text(file).contains("optimizer.cu")),
        "{again:?}"
    );
}

#[test]
#[ignore = "needs the emulator"]
fn a_gpu_before_sm_80_works_in_f32() {
    let folder = tempfile::tempdir().unwrap();
    let old = [("CUDA_HOST_ARCH", "75")];
    assert!(train(&folder, "refused", "bf16", &old).errors.contains("needs a CUDA GPU from sm_80"));
    let on_gpu = train(&folder, "gpu", "auto", &old);
    let on_cpu = train(&folder, "cpu", "f32", &[("DEV", "cpu")]);
    assert!((loss(&on_gpu) - loss(&on_cpu)).abs() < 1e-4);

    let run = folder.path().join("gpu");
    let generate = [
        "generate",
        text(&run),
        "--prompt",
        "7 times seven",
        "--temperature",
        "0",
        "--max-tokens",
        "5",
        "--weights",
        "bf16",
    ];
    let on_gpu = mila(&generate, &old);
    let on_cpu = mila(&generate, &[("DEV", "cpu")]);
    assert!(on_gpu.json["ids"].is_array() && on_gpu.json["ids"] == on_cpu.json["ids"], "{}", on_gpu.errors);
}

#[test]
#[ignore = "needs the emulator"]
fn first_use_compiles_what_the_model_needs_all_at_once_and_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path().join("cache");
    let settings = [("MILA_CACHE", text(&cache))];
    let first = train(&folder, "first", "f32", &settings);
    assert!(first.errors.contains("compiling CUDA kernels for sm_90"), "{}", first.errors);
    let names = fs::read_dir(cache.join("cuda"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names = Vec::from_iter(names.filter_map(|name| Some(name.split_once(".cu-")?.0.to_owned())));
    for unused in ["experts", "flash_forward", "grouped", "muon", "router", "softmax"] {
        assert!(!names.iter().any(|name| name == unused), "{unused} is among {names:?}");
    }
    let announced = first
        .errors
        .lines()
        .filter_map(|line| line.strip_suffix(" files")?.rsplit(' ').next()?.parse::<usize>().ok());
    assert!(announced.sum::<usize>() + 1 >= names.len(), "{names:?} against {}", first.errors);
    let second = train(&folder, "second", "f32", &settings);
    assert!(second.succeeded && !second.errors.contains("compiling"), "{}", second.errors);
}

#[test]
#[ignore = "needs the emulator"]
fn the_profile_lists_each_kernel_but_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let errors = train(&folder, "run", "f32", &[("MILA_CUDA_PROFILE", "1")]).errors;
    let calls =
        |name: &str| errors.lines().find(|line| line.starts_with(name))?.split_whitespace().rev().nth(3);
    assert_eq!((calls("finish_norm, 1 blocks"), calls("delay")), (Some("2"), None), "{errors}");
}

/// The emulator's settings are read once, so this runs another test in a process of its own.
#[test]
#[ignore = "needs the emulator"]
fn a_lost_rank_is_an_error_rather_than_a_wait_without_end() {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    let output =
        tests.args(["--ignored", "nccl::one_rank"]).env("CUDA_HOST_BREAK", "ncclAllReduce").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("the all-reduce of gradients failed: remote process exited"), "{report}");
}

#[test]
#[ignore = "needs the emulator"]
fn a_run_that_does_not_fit_says_what_it_needs_and_what_to_reduce() {
    let folder = tempfile::tempdir().unwrap();
    let config = write_config(folder.path(), &architectures()[0].1);
    let out = folder.path().join("run");
    let outcome = mila(
        &["train", text(&config), "--out", text(&out), "--set", "train.batch=5000"],
        &[("CUDA_HOST_MEMORY", "60000000")],
    );
    assert!(
        ["needs about", "free on cuda:0", "lower `train.batch`"]
            .iter()
            .all(|part| outcome.errors.contains(part)),
        "{}",
        outcome.errors
    );
    assert!(!out.exists());
}
