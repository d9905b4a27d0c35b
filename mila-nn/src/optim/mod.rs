//! Optimizers and learning-rate schedules.

mod config;
mod members;
mod optimizer;
mod schedule;

pub use config::{AdamWConfig, MuonConfig, OptimizerConfig, ParameterGroup, SgdConfig};
pub use optimizer::Optimizer;
pub use schedule::{Schedule, ScheduleKind};
