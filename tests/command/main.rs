//! The `mila` command, as a script would use it.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

mod bench_train;
mod chat;
mod completions;
mod data;
#[cfg(target_os = "linux")]
mod interrupts;
mod leaks;
#[cfg(target_os = "linux")]
mod memory;
mod models;
mod refusals;
mod report;
#[cfg(feature = "serve")]
mod serve;
mod templates;
#[cfg(unix)]
mod terminal;
mod train;

use common::command::{command, object, objects, outcome, succeed};
use common::runs::{Scratch, json_lines};
