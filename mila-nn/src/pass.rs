//! What the root of a build tells the few layers that need more than their input.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use mila_core::{Random, Tensor};
use parking_lot::{Mutex, MutexGuard};

use crate::Build;

/// What the layers of one build know about the current micro-batch.
pub(crate) struct StepContext {
    /// The random stream of dropout.
    pub random: Random,
    /// The number, within the whole run, of the batch's first sequence. If unset, each dropout counts for itself.
    pub first_sequence: Option<u64>,
    /// The same number as a trainer keeps it, which takes precedence.
    pub position_in_run: Option<Arc<AtomicU64>>,
    /// i32 `[batch]`: the tokens of each sequence that are not padding.
    pub lengths: Option<Tensor>,
    /// i32 `[batch, sequence]`: where each token's document starts. If unset, each sequence is one.
    pub starts: Option<Tensor>,
    /// i32 `[batch, sequence]`: each token's position within its example. If unset, each sequence counts from 0.
    pub positions: Option<Tensor>,
    /// The sequences that the routers' losses are averaged over. If unset, those of the batch.
    pub sequences: Option<usize>,
    /// Whether `forward` is being repeated for activation checkpointing, so that it must draw and count nothing anew.
    pub repeating: bool,
    /// Each router's totals since they were last taken.
    pub tallies: Vec<Tensor>,
}

impl StepContext {
    /// False while a trainer validates with a build for training.
    pub fn is_in_step(&self) -> bool {
        let position = self.position_in_run.as_ref();
        position.is_none_or(|position| position.load(Ordering::Relaxed) != Build::NOT_IN_A_STEP)
    }
}

/// A handle to the `StepContext` of one build. `share` gives another; the default, and any clone, has its own context.
pub(crate) struct Pass(Arc<Mutex<StepContext>>);

impl Pass {
    pub fn new(seed: u64) -> Self {
        let random = Random::new(seed);
        let tallies = Vec::new();
        Self(Arc::new(Mutex::new(StepContext {
            random,
            first_sequence: None,
            position_in_run: None,
            lengths: None,
            starts: None,
            positions: None,
            sequences: None,
            repeating: false,
            tallies,
        })))
    }

    pub fn share(&self) -> Self {
        Self(self.0.clone())
    }

    pub fn context(&self) -> MutexGuard<'_, StepContext> {
        self.0.lock()
    }

    /// Runs `forward` as a repeat of the last one.
    pub fn repeat(&self, forward: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = std::mem::replace(&mut self.context().repeating, true);
        let outcome = forward();
        self.context().repeating = before;
        outcome
    }

    /// The routers' weighted losses since the last call.
    pub fn take_aux_loss(&self) -> Result<f64> {
        let mut total = 0.0;
        for tally in &mut self.context().tallies {
            total += tally.to_vec::<f64>()?[0];
            tally.clear()?;
        }
        Ok(total)
    }
}

impl Default for Pass {
    fn default() -> Self {
        Self::new(0)
    }
}

impl Clone for Pass {
    fn clone(&self) -> Self {
        Self::default()
    }
}
