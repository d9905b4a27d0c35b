//! `mila completions`

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use serde_json::json;

use super::Cli;
use super::output::Output;

/// Names the usual values of the options whose parsers take more than a fixed list.
fn with_values(command: Command) -> Command {
    command.mut_subcommands(with_values).mut_args(|option| match option.get_id().as_str() {
        "weights" => option.value_parser(["f32", "bf16", "f16", "int8", "int4"]),
        "cache" => option.value_parser(["f32", "bf16", "f16"]),
        "device" => option.value_parser(["cpu", "cuda"]),
        _ => option,
    })
}

pub(super) fn run(shell: Shell, output: Output) -> Result<()> {
    // The generator panics if it can't write, as when its reader has left.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut with_values(Cli::command()), "mila", &mut script);
    let script = String::from_utf8(script)?;
    output.result(&json!({ "script": script }), || script.trim_end().into())
}
