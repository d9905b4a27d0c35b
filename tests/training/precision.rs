//! `train.precision: "auto"` on the CPU.

use mila::{CpuOptions, Device, Isa};
use serde_json::{Value, json};

use crate::common::runs::Scratch;
use crate::common::*;

/// Every matmul but the head's is large enough for integers.
const LARGE: [&str; 6] = [
    "model.width=96",
    "model.layers=1",
    "model.block.mlp.hidden=96",
    "train.batch=12",
    "train.steps=4",
    "train.optimizer.lr=0.003",
];
const AUTO: &str = "train.precision=auto";
const INT12: &str = r#"model.quantization={"overrides": [{"match": "blocks", "forward_math": "int12", "backward_math": "int12"}]}"#;

/// Starts or carries on a run, and gives its training losses.
fn losses(
    scratch: &Scratch,
    out: &str,
    changes: &[&str],
    stop_after: Option<u64>,
    device: &Device,
) -> Vec<Value> {
    let mut options = scratch.options(out);
    options.resume = true;
    options.stop_after = stop_after;
    mila::train(&scratch.config(&[&LARGE, changes].concat()), &options, device, |_| {}).unwrap();
    scratch.metrics(out).iter().filter_map(|line| line.get("loss").cloned()).collect()
}

fn progress_file(scratch: &Scratch, run: &str) -> String {
    format!("{run}/checkpoints/{}/progress.json", scratch.list(&format!("{run}/checkpoints")).pop().unwrap())
}

fn progress(scratch: &Scratch, run: &str) -> Value {
    serde_json::from_slice(&scratch.read(&progress_file(scratch, run))).unwrap()
}

#[test]
fn auto_is_the_math_that_the_checkpoint_names_on_any_number_of_threads() {
    for (isa, device) in every_isa() {
        let scratch = Scratch::new();
        let auto = losses(&scratch, "auto", &[AUTO], None, &device);
        let floats = losses(&scratch, "f32", &[], None, &device);
        let integers = losses(&scratch, "int12", &[INT12], None, &device);
        assert_ne!(floats, integers);
        let chosen = progress(&scratch, "auto")["auto_math"].clone();
        assert_eq!(&auto, if chosen == "int12" { &integers } else { &floats }, "{isa}");
        assert!(chosen.is_null() || matches!(isa, Isa::Avx2 | Isa::Avx512), "{isa}");
        let alone = CpuOptions::default().isa(isa).threads(1).open().unwrap();
        assert_eq!(losses(&scratch, "alone", &[AUTO], None, &alone), auto, "{isa}");
    }
}

#[test]
fn small_matmuls_and_those_with_a_math_of_their_own_stay_as_they_are() {
    let scratch = Scratch::new();
    let changes = [
        "model.width=12",
        "train.batch=2",
        r#"model.quantization={"forward_math": "f32", "backward_math": "f32"}"#,
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let auto = losses(&scratch, &format!("auto-{index}"), &[change, AUTO], None, &cpu());
        assert_eq!(auto, losses(&scratch, &format!("f32-{index}"), &[change], None, &cpu()), "{change}");
    }
}

#[test]
fn experts_train_where_only_one_of_their_matmuls_would_take_integers() {
    let scratch = Scratch::new();
    let moe = |hidden| {
        format!(
            r#"model.block.mlp={{"type": "moe", "experts": 2, "top_k": 2, "gated": true, "hidden": {hidden}}}"#
        )
    };
    let up_in_floats = r#"model.quantization={"overrides": [{"match": "*.experts.up", "all": "f32"}]}"#;
    for (out, changes) in [("narrow", [&moe(64), AUTO, AUTO]), ("profile", [&moe(96), AUTO, up_in_floats])] {
        assert_eq!(losses(&scratch, out, &changes, None, &cpu()).len(), 4);
    }
}

/// The checkpoints are made to look as if another processor had written them.
#[test]
fn a_resume_keeps_the_math_that_the_run_began_with() {
    for (math, explicit) in [(json!("int12"), &[INT12][..]), (Value::Null, &[])] {
        let scratch = Scratch::new();
        let expected = losses(&scratch, "whole", explicit, None, &cpu());
        losses(&scratch, "auto", &[AUTO], Some(0), &cpu());
        let mut state = progress(&scratch, "auto");
        state["auto_math"] = math.clone();
        let file = progress_file(&scratch, "auto");
        let before = sha256(&scratch.read(&file));
        scratch.write(&file, state.to_string());
        let sums = file.replace("progress.json", "SHA256SUMS");
        let listed = String::from_utf8(scratch.read(&sums)).unwrap();
        scratch.write(&sums, listed.replace(&before, &sha256(&scratch.read(&file))));

        losses(&scratch, "auto", &[AUTO], Some(2), &cpu());
        assert_eq!(losses(&scratch, "auto", &[AUTO], None, &cpu()), expected, "{math}");
    }
}

fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", <sha2::Sha256 as sha2::Digest>::digest(bytes))
}
