//! Advice for what people often type.

use anyhow::{Result, anyhow};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use mila_core::quantize::Format;

/// Reads `--weights`, and points from other programs' names to ours.
pub(super) fn weights(name: &str) -> Result<Format> {
    name.parse().map_err(|error| {
        let ours = match &*name.to_ascii_lowercase() {
            "fp32" | "float32" | "float" => "f32",
            "fp16" | "float16" | "half" => "f16",
            "bfloat16" => "bf16",
            name if ["q8", "i8", "8"].iter().any(|start| name.starts_with(start)) => "int8",
            name if ["q4", "i4", "4", "nf4"].iter().any(|start| name.starts_with(start)) => "int4",
            _ => return error,
        };
        anyhow!("did you mean `{ours}`? Use f32, bf16, f16, int8 or int4")
    })
}

/// Adds a tip for an unquoted glob after `--data`, which the shell expands to several paths. The flag takes only one,
/// so that it may come before the config or the model.
pub(super) fn explain(mut error: clap::Error) -> clap::Error {
    let is_bare = matches!(error.get(ContextKind::InvalidArg), Some(ContextValue::String(word)) if !word.starts_with('-'));
    if error.kind() == ErrorKind::UnknownArgument
        && is_bare
        && std::env::args_os().any(|word| word == "--data")
    {
        let tip =
            "`--data` takes one path; quote a glob, as in --data '*.txt', or repeat `--data` for each file";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
