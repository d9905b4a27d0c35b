//! Runs that meet trouble, and runs of several ranks.

#[path = "../common/mod.rs"]
mod common;

mod checkpoints;
#[cfg(all(unix, feature = "cli"))]
mod command;
mod keeping;
#[cfg(all(target_os = "linux", feature = "cli", feature = "mpi"))]
mod mpi;
mod non_finite;
mod probe;
mod ranks;
#[cfg(all(unix, feature = "cli"))]
mod series;

/// Dropout, a warm-up and routers, over 7 sequences a step, which no number of ranks divides evenly.
const BUSY: [&str; 6] = [
    "model.dropout=0.1",
    r#"model.overrides=[{"layers": [1], "mlp": {"type": "moe", "hidden": 9, "z_loss": 0.01}}]"#,
    "train.batch=7",
    "train.optimizer.lr=0.003",
    "train.steps=30",
    "report.sample_tokens=3",
];
