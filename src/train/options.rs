//! What a run needs beside its config.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::ranks::Ranks;

/// What [`train`](crate::train) and a [`Trainer`](crate::Trainer) need beside a config.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// The run folder. By default, a fresh one under `runs/`.
    pub out: Option<PathBuf>,
    /// A model to fine-tune. The architecture, the weights and the tokenizer are then its own.
    pub init: Option<PathBuf>,
    /// Whether to carry on from the latest checkpoint in `out`, or from the start if there is none.
    pub resume: bool,
    /// A step at which to save and stop. The schedule stays that of the whole run.
    pub stop_after: Option<u64>,
    /// Once this is set, from any thread, the run finishes its step, saves and stops.
    pub interrupt: Arc<AtomicBool>,
    /// Whether Ctrl-C, SIGTERM and SIGUSR1 set `interrupt`, from the first step on and for the rest of the process. A
    /// second Ctrl-C ends the process at once.
    pub catch_signals: bool,
    /// The processes that divide each step's sequences. Each makes the same call.
    pub ranks: Ranks,
}
