//! Components, the language model and the optimizers of mila. Use them through the `mila` crate.
#![forbid(unsafe_code)]

mod build;
mod layer;
mod layers;
mod lora;
mod model;
mod optim;
mod pass;
mod registry;
mod tree;

pub mod gradcheck;
#[doc(hidden)]
pub mod json;
#[doc(hidden)]
pub mod limits;
#[doc(hidden)]
pub mod pattern;
#[doc(hidden)]
pub mod schema;

pub use api::*;
#[doc(hidden)]
pub use lora::{LowRank, low_ranks};
pub(crate) use tree::{Lent, Listing, Usage, fresh_seed};

/// What `mila::nn` exports.
#[doc(hidden)]
pub mod api {
    pub use crate::build::{Build, Plan, Planner};
    pub use crate::layer::{Component, Layer};
    pub use crate::layers::*;
    pub use crate::lora::LoraConfig;
    pub use crate::model::*;
    pub use crate::optim::*;
    pub use crate::registry::{LayerConfig, Site, register};
    pub use crate::tree::*;
}
