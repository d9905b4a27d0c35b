//! Optimizers and learning-rate schedules.

mod config;
mod optimizer;
mod schedule;

pub use config::{AdamWConfig, OptimizerConfig, ParameterGroup, SgdConfig};
pub use optimizer::Optimizer;
pub use schedule::{Schedule, ScheduleKind};
