//! The chain of trust: finite differences and a plain reference check f64, and f64 checks each f32 path.

#[path = "../common/mod.rs"]
mod common;

mod cache;
mod components;
mod contracts;
mod decoding;
mod documents;
mod freezing;
mod gradients;
mod lora;
mod loss;
mod moe;
mod muon;
mod optimizers;
mod outputs;
mod quantization;
mod recompute;
mod reference;
mod subject;
mod tall;
