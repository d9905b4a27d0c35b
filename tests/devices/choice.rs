//! Choosing a device, on a machine that shows no card.

use std::process::{Command, Output};

/// Runs the command with every card hidden, so that these tests mean the same on any machine.
fn mila(arguments: &[&str], dev: &str) -> (Output, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mila"));
    command.args(arguments).env("DEV", dev).env("CUDA_VISIBLE_DEVICES", "").env("CUDA_HOST_CARDS", "0");
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    (output, said)
}

#[test]
fn a_card_that_was_asked_for_is_an_error_that_says_what_is_missing() {
    for (arguments, dev) in
        [(&["inspect", "bench/char", "--device", "cuda"][..], "cpu"), (&["inspect", "bench/char"], "cuda:1")]
    {
        let (output, said) = mila(arguments, dev);
        assert_eq!(output.status.code(), Some(1), "{said}");
        let names_the_cause = said.contains("install NVIDIA's driver") || said.contains("sees no card");
        assert!(names_the_cause && said.contains("`--device cpu` needs no GPU"), "{said}");
    }
}

#[test]
fn with_no_card_the_cpu_is_used_without_a_word() {
    let (output, said) = mila(&["doctor", "--json"], "");
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((report["device"].as_str(), said.as_str()), (Some("cpu"), ""));
    assert_eq!(report["instruction_sets"][0], mila::Isa::available()[0].to_string());
    assert!(report["cuda"]["problem"].is_string() && report["cuda"]["cards"] == serde_json::json!([]));
}

#[test]
fn mixed_precision_is_refused_on_the_cpu() {
    let (output, said) = mila(&["train", "bench/char", "--set", "train.precision=bf16"], "cpu");
    assert!(!output.status.success() && said.contains("set it to f32 or auto"), "{said}");
}
