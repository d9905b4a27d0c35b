//! Components, the language model and the optimizers of mila.
//!
//! This crate is a part of [`mila`](https://docs.rs/mila), and is to be used through it. Only what `mila` exports and
//! documents is a promise: all else here joins mila's own crates, and may change in any release.
#![forbid(unsafe_code)]

mod build;
mod capture;
mod layer;
mod lora;
mod model;
mod named;
mod optim;
mod pass;
mod pattern;
mod planner;
mod registry;
mod traced;
mod tree;

pub mod catalogue;
#[doc(hidden)]
pub mod derive_support;
pub mod gradcheck;
#[doc(hidden)]
pub mod json;
pub mod layers;
#[doc(hidden)]
pub mod limits;
#[doc(hidden)]
pub mod number_or_auto;
#[doc(hidden)]
pub mod schema;

pub use build::{Build, Plan};
pub use capture::Tap;
pub use catalogue::*;
pub use layer::{Component, Layer, Operator};
pub use layers::*;
pub use lora::{LoraConfig, LoraOverride};
#[doc(hidden)]
pub use lora::{LowRank, linear_slices, low_ranks};
pub use mila_derive::{Module, component, config};
pub use model::*;
pub use named::Named;
pub use optim::*;
pub use planner::Planner;
pub use registry::{LayerConfig, Site, register};
pub use traced::*;
pub use tree::*;

// Derived code names `::mila::nn::derive_support`, as a user's crate sees it. These two items give that path here too.
extern crate self as mila;
mod nn {
    pub(crate) use crate::derive_support;
}
