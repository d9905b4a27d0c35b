//! Running the `mila` command.
#![cfg(feature = "cli")]

use std::process::Command;

use super::runs::{Scratch, json_lines};
use serde_json::Value;

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// The command in `scratch`, untouched by the variables of whoever runs the tests. `line` is cut at spaces.
pub fn command(scratch: &Scratch, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mila"));
    command.args(line.split_whitespace()).current_dir(scratch.path(""));
    command.env("MILA_CACHE", scratch.path("cache")).env_remove("DEV");
    command
}

pub fn outcome(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { status: output.status.code(), stdout, stderr }
}

#[track_caller]
pub fn succeed(scratch: &Scratch, line: &str) -> Outcome {
    let outcome = outcome(&mut command(scratch, line));
    assert_eq!(outcome.status, Some(0), "{line}: {}", outcome.stderr);
    outcome
}

/// All that the command prints with `--json`.
#[track_caller]
pub fn objects(scratch: &Scratch, line: &str) -> Vec<Value> {
    json_lines(&succeed(scratch, &format!("{line} --json")).stdout)
}

#[track_caller]
pub fn object(scratch: &Scratch, line: &str) -> Value {
    let [only] = objects(scratch, line).try_into().unwrap();
    only
}

/// What the command says as it fails with status 1.
#[track_caller]
pub fn fail(scratch: &Scratch, line: &str) -> String {
    let outcome = outcome(&mut command(scratch, line));
    assert_eq!(outcome.status, Some(1), "{line}: {}", outcome.stderr);
    outcome.stderr
}
