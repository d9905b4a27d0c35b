//! What users add and probe with: their own operations and layers, captures, and lazy tensors.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "only its layer is used")]
#[path = "../../examples/hand_written_layer.rs"]
mod example;

mod assigning;
mod capture;
mod faults;
mod graphs;
mod layers;
mod lazy;
mod operations;
mod scheduling;
