//! Training: a [`Trainer`] does what every run needs, and an [`Objective`] what differs between runs.
//!
//! | File | Holds |
//! |---|---|
//! | `objective.rs`, `step.rs` | the trait, and what the trainer hands to its methods |
//! | `next_token.rs`, `dpo.rs`, `distill.rs` | the built-in objectives; a new one is a file beside them and a line in `registry.rs` |
//! | `score_config.rs`, `scored.rs` | a score that each validation also takes |
//! | `language_task.rs` | a language model with its token batches, from which such an objective is made |
//! | `trainer.rs`, `session.rs`, `training_loop/` | the trainer: its settings, its start and its loop |

pub(crate) mod checkpoint;
mod config;
mod distill;
mod dpo;
mod footprint;
pub(crate) mod language_task;
mod metrics;
mod next_token;
mod non_finite;
mod objective;
mod options;
pub(crate) mod ranks;
mod registry;
pub(crate) mod report;
pub(crate) mod resume;
mod run_folder;
mod run_model;
pub(crate) mod sample;
mod score_config;
pub(crate) mod scored;
pub(crate) mod session;
mod statistics;
mod step;
mod trainer;
pub(crate) mod training_loop;

pub use config::{Precision, TrainConfig};
pub use footprint::Footprint;
pub use language_task::LanguageTask;
pub use metrics::{NamedMetrics, StepReport};
pub use next_token::NextToken;
pub use objective::{AsModule, Objective};
pub use options::TrainOptions;
pub(crate) use registry::LanguageObjective;
pub use registry::{ObjectiveConfig, register_objective};
pub use score_config::{BestBy, ScoreConfig, ScoreKind};
pub use step::{MicroBatch, Preparation, Step, TrainingBuild, ValidationPass};
pub use trainer::Trainer;
pub use training_loop::Outcome;
