//! Choosing a device, on a machine that shows no GPU.

use std::process::{Command, Output};

/// Runs the command with every GPU hidden, so that these tests mean the same on any machine.
fn mila(arguments: &[&str], dev: &str) -> (Output, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mila"));
    command.args(arguments).env("DEV", dev).env("CUDA_VISIBLE_DEVICES", "").env("CUDA_HOST_GPUS", "0");
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    (output, stderr)
}

#[test]
fn a_gpu_that_was_asked_for_is_an_error_that_says_what_is_missing() {
    for (arguments, dev) in
        [(&["inspect", "bench/char", "--device", "cuda"][..], "cpu"), (&["inspect", "bench/char"], "cuda:1")]
    {
        let (output, stderr) = mila(arguments, dev);
        assert_eq!(output.status.code(), Some(1), "{stderr}");
        let names_the_cause = stderr.contains("install NVIDIA's driver") || stderr.contains("sees no GPU");
        assert!(names_the_cause && stderr.contains("`--device cpu` needs no GPU"), "{stderr}");
    }
}

#[test]
fn with_no_gpu_the_cpu_is_used_without_a_word() {
    let (output, stderr) = mila(&["doctor", "--json"], "");
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((report["device"].as_str(), stderr.as_str()), (Some("cpu"), ""));
    assert_eq!(report["instruction_sets"][0], mila::Isa::available()[0].to_string());
    assert!(report["cuda"]["problem"].is_string() && report["cuda"]["cards"] == serde_json::json!([]));
}

#[test]
fn mixed_precision_is_refused_on_the_cpu() {
    let (output, stderr) = mila(&["train", "bench/char", "--set", "train.precision=bf16"], "cpu");
    assert!(!output.status.success() && stderr.contains("set it to f32 or auto"), "{stderr}");
}
