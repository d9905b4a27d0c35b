//! CUDA against the CPU. The ignored tests need a GPU, or the emulator: see `scripts/check-cuda`.

#[path = "../common/mod.rs"]
mod common;

mod choice;
mod custom;
mod documents;
mod dropout;
mod emulated;
mod engine;
mod lora;
mod models;
mod operations;
mod outputs;
mod parity;
mod ptx;
mod quantized;
mod refusals;
mod support;
