//! The CUDA back end of mila: hand-written kernels and cuBLAS.
//!
//! This crate is a part of [`mila`](https://docs.rs/mila), and is to be used through it. Only what `mila` exports and
//! documents is a promise: all else here joins mila's own crates, and may change in any release.
//!
//! NVIDIA's libraries are loaded at run time, so this builds with no toolkit and runs with no GPU.

mod backend;
mod blas;
mod context;
mod custom;
mod gpu;
mod kernel;
mod libraries;
mod memory;
mod modules;
mod nccl;
mod ops;
mod profile;
mod queue;
mod report;
mod self_check;
mod store;

#[doc(hidden)]
pub mod compile;

use std::io::Write;

pub use backend::CudaOptions;
#[doc(hidden)]
pub use libraries::{NoGpu, count_gpus};
pub use report::{CardReport, CudaReport, LibraryReport};
pub use self_check::KernelCheck;

/// Prints a warning on stderr. Unlike `eprintln!`, it does not panic if stderr is closed.
#[doc(hidden)]
pub fn warn(text: &str) {
    let _ = writeln!(std::io::stderr(), "warning: {text}");
}
