//! The language model that a config composes.

mod batch;
mod block;
mod branch;
mod config;
mod loss;
mod network;
mod outputs;
mod passes;
mod scoring;
mod teaching;

pub use batch::{Batch, Counts};
pub use block::{Block, BlockConfig, NormPlacement};
pub use config::{BlockChoice, BlockOverride, HeadConfig, ModelConfig, ModelInit};
pub use loss::Metrics;
pub use network::Model;
pub(crate) use teaching::TeacherHead;
pub use teaching::Teaching;
