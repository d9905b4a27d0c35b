//! The top of the stack: the config and its recipes, `train`, the benchmarks, the server and the command.

pub mod bench;
#[cfg(feature = "cli")]
pub mod cli;
pub(crate) mod config;
pub(crate) mod declare;
pub mod doctor;
pub(crate) mod event;
mod fitting;
mod observed;
pub(crate) mod prepare;
pub(crate) mod run;
#[cfg(feature = "serve")]
pub(crate) mod serve;
mod tuning;
