//! The whole job through the library: configs, runs, their folders, evaluation and generation.

#[path = "../common/mod.rs"]
mod common;

mod checkpoints;
mod config;
mod constraints;
mod engine;
mod evaluation;
mod formats;
mod generation;
mod manual;
mod precision;
mod quantized;
mod resume;
mod runs;
mod speculation;
mod tuning;
