//! The CUDA sources of mila, embedded as text so that they travel inside the binary.
//!
//! This crate is a part of [`mila`](https://docs.rs/mila). Nothing in it is a promise: it may change in any release.

/// A file of `cuda/`.
#[derive(Clone, Copy, Debug)]
pub struct File {
    /// As an `#include` spells it.
    pub name: &'static str,
    /// Its contents.
    pub text: &'static str,
}

macro_rules! files {
    ($($name:literal)*) => {
        &[$(File { name: $name, text: include_str!(concat!("../cuda/", $name)) }),*]
    };
}

/// The files with kernels, each of which is compiled alone.
pub const SOURCES: &[File] = files!(
    "array.cu" "attention.cu" "cross_entropy.cu" "elementwise.cu" "embedding.cu" "epilogue.cu" "experts.cu"
    "few_rows.cu" "flash_backward.cu" "flash_forward.cu" "map.cu" "norm.cu" "optimizer.cu" "ptx_probe.cu"
    "quantize.cu" "rope.cu" "router.cu" "sampler.cu" "softmax.cu"
);

/// What they include.
pub const HEADERS: &[File] =
    files!("attention.cuh" "flash.cuh" "functions.cuh" "prelude.cuh" "ptx.cuh" "reduce.cuh" "weights.cuh");
