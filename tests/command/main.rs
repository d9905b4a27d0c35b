//! The `mila` command, as a script would use it.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

mod bench_train;
mod chat;
mod completions;
mod data;
mod models;
mod refusals;
mod report;
#[cfg(feature = "serve")]
mod serve;
mod train;

use std::process::Command;

use common::runs::{Scratch, json_lines};
use serde_json::Value;

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

/// The command in `scratch`, untouched by the variables of whoever runs the tests. `line` is cut at spaces.
fn command(scratch: &Scratch, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mila"));
    command.args(line.split_whitespace()).current_dir(scratch.path(""));
    command.env("MILA_CACHE", scratch.path("cache")).env_remove("DEV");
    command
}

fn outcome(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { status: output.status.code(), stdout, stderr }
}

#[track_caller]
fn succeed(scratch: &Scratch, line: &str) -> Outcome {
    let outcome = outcome(&mut command(scratch, line));
    assert_eq!(outcome.status, Some(0), "{line}: {}", outcome.stderr);
    outcome
}

/// All that the command prints with `--json`.
#[track_caller]
fn objects(scratch: &Scratch, line: &str) -> Vec<Value> {
    json_lines(&succeed(scratch, &format!("{line} --json")).stdout)
}

#[track_caller]
fn object(scratch: &Scratch, line: &str) -> Value {
    let [only] = objects(scratch, line).try_into().unwrap();
    only
}
