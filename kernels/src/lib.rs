//! The CUDA sources of mila, embedded as text so that they travel inside the binary.
//!
//! This crate is a part of [`mila`](https://docs.rs/mila). Nothing in it is a promise: it may change in any release.

/// A file of `cuda/`.
#[derive(Clone, Copy, Debug)]
pub struct File {
    /// Its name, as an `#include` spells it.
    pub name: &'static str,
    /// Its contents.
    pub text: &'static str,
}

/// The `.cu` files, each of which is compiled alone. `build.rs` lists them, by name.
pub const SOURCES: &[File] = include!(concat!(env!("OUT_DIR"), "/cu.rs"));

/// The `.cuh` files that the sources include.
pub const HEADERS: &[File] = include!(concat!(env!("OUT_DIR"), "/cuh.rs"));
