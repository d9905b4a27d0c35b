//! The SIMD CPU back end of mila.
//!
//! This crate is a part of [`mila`](https://docs.rs/mila), and is to be used through it. Only what `mila` exports and
//! documents is a promise: all else here joins mila's own crates, and may change in any release.
//!
//! Kernels are written once against `simd::Simd` and instantiated for each instruction set. Every sum
//! has an order that depends on the shapes alone, so the thread count never changes a bit.

mod backend;
mod bandwidth;
mod calibrated;
mod ceiling;
mod engine;
mod gemm;
mod isa;
mod matrix;
mod ops;
mod pool;
mod processor;
mod read_ahead;
mod simd;
mod slab;

pub use backend::CpuOptions;
pub use isa::Isa;
