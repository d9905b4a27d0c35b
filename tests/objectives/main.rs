//! Objectives of a user's own, on the stock trainer.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "only its objective is used")]
#[path = "../../examples/custom_objective.rs"]
mod example;
// The built-in objective's own source, compiled here, where it can reach only what `mila` exports.
#[path = "../../src/train/next_token.rs"]
mod next_token;
use {mila as language_task, mila as model, mila as objective, mila as step};

mod classifier;
mod failures;
mod metrics;
#[cfg(unix)]
mod processes;
mod registered;
mod statistics;
mod trainer;

use std::sync::Once;

/// The example's objective, with dropout, routers and 7 sequences a step, which two ranks do not divide evenly.
const FOCAL: [&str; 5] = [
    r#"train.objective={"type": "focal", "gamma": 2}"#,
    "model.dropout=0.1",
    r#"model.overrides=[{"layers": [1], "mlp": {"type": "moe", "hidden": 9, "z_loss": 0.01}}]"#,
    "train.batch=7",
    "train.optimizer.lr=0.003",
];

fn register_focal() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        mila::register_objective("focal", |settings, task| Ok(example::Focal { settings, task })).unwrap();
    });
}

#[track_caller]
fn assert_fails<T>(outcome: mila::Result<T>, expected: &str) {
    let Err(error) = outcome else { panic!("no error, in place of `{expected}`") };
    let message = format!("{error:#}");
    assert!(message.contains(expected), "`{message}` lacks `{expected}`");
}
