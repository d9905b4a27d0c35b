//! CUDA against the CPU. The ignored tests need a GPU, or the emulator: see `scripts/check-cuda`.

#[path = "../common/mod.rs"]
mod common;
#[cfg(feature = "cli")]
#[allow(dead_code, reason = "only its layer is used")]
#[path = "../../examples/custom_layer.rs"]
mod example;
#[cfg(feature = "cli")]
#[path = "../traced/formulas.rs"]
mod formulas;
#[cfg(feature = "cli")]
#[path = "../traced/random_graph.rs"]
mod random_graph;

mod attention;
mod choice;
mod custom;
mod documents;
mod dropout;
mod emulated;
mod engine;
mod families;
mod few_rows;
mod lora;
mod mixed_precision;
mod models;
mod nccl;
mod objectives;
mod operations;
mod outputs;
mod parity;
mod ptx;
mod quantized;
mod refusals;
mod support;
#[cfg(feature = "cli")]
mod traced;
