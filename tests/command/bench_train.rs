//! `mila bench train` counts right. What it times is no test's business.

use crate::common::command::fail;
use crate::common::runs::Scratch;
use crate::{object, succeed};

#[test]
fn it_reports_rates_that_follow_from_its_steps_and_the_model() {
    let scratch = Scratch::new();
    let speed = object(&scratch, "bench train tiny.json --steps 3 --device cpu --set train.accumulate=2");
    let mut steps: Vec<f64> =
        speed["step_s"].as_array().unwrap().iter().map(|step| step.as_f64().unwrap()).collect();
    steps.sort_by(f64::total_cmp);
    let per_step = |key: &str| (speed[key].as_f64().unwrap() * steps[1]).round();
    // For each token: four matrices and on average 4.5 keys in each of two layers, and the head.
    let vocab = crate::common::runs::TEXT.chars().collect::<std::collections::HashSet<_>>().len();
    let matmul_weights = 12 * (36 + 12 + 2 * 14);
    let forward = 2.0 * (2.0 * (f64::from(matmul_weights) + 2.0 * 4.5 * 12.0) + 12.0 * vocab as f64);
    assert_eq!(
        (steps.len(), per_step("tokens_per_s"), per_step("flops_per_s")),
        (3, 32.0, 3.0 * 32.0 * forward)
    );

    let operations = speed["operations"].as_array().unwrap();
    let passes = |kind: &str| {
        operations
            .iter()
            .find(|time| time["kind"] == kind)
            .map(|time| ["forward_s", "backward_s"].map(|key| time[key] != 0.0))
    };
    assert_eq!(
        ["attention", "optimizer", "experts"].map(passes),
        [Some([true, true]), Some([true, false]), None]
    );
    assert!(speed["ceiling_share"].is_f64() && scratch.list("") == ["text.txt", "tiny.json"]);
    assert!(succeed(&scratch, "bench train tiny.json --steps 1 --device cpu").stdout.contains("LayerNorm"));
}

#[test]
fn with_init_it_times_the_fine_tuning_of_that_model() {
    let scratch = Scratch::new();
    let trained = object(&scratch, "train tiny.json --out base --device cpu");
    let speed = object(&scratch, "bench train smollm2-lora --init base --steps 1 --device cpu");
    // In each of two layers, a rank of 8 times the inputs and outputs of four projections and of the MLP's two.
    let adapters = 2 * 8 * (4 * (12 + 12) + 2 * (12 + 14));
    assert_eq!(speed["trainable"], adapters);
    assert_eq!(speed["parameters"], trained["parameters"].as_u64().unwrap() + adapters);
    assert_eq!(speed["step_tokens"], 2 * 8);
    assert!(fail(&scratch, "bench train smollm2-lora --steps 1").contains("name one with `--init`"));
}
