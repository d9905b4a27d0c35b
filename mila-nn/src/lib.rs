//! Components, the language model and the optimizers of mila. Use them through the `mila` crate.
#![forbid(unsafe_code)]

mod build;
mod capture;
mod layer;
mod layers;
mod lora;
mod model;
mod named;
mod optim;
mod pass;
mod pattern;
mod planner;
mod registry;
mod tree;

pub mod gradcheck;
#[doc(hidden)]
pub mod json;
#[doc(hidden)]
pub mod limits;

#[doc(hidden)]
pub mod schema;

pub use api::*;
#[doc(hidden)]
pub use lora::{LowRank, low_ranks};
pub(crate) use tree::{Lent, Listing, Usage, fresh_seed};

/// What `mila::nn` exports.
#[doc(hidden)]
pub mod api {
    pub use crate::build::{Build, Plan};
    pub use crate::capture::Tap;
    pub use crate::layer::{Component, Layer};
    pub use crate::layers::*;
    pub use crate::lora::LoraConfig;
    pub use crate::model::*;
    pub use crate::named::Named;
    pub use crate::optim::*;
    pub use crate::planner::Planner;
    pub use crate::registry::{LayerConfig, Site, register};
    pub use crate::tree::*;
}
