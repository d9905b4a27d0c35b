//! What a model allows of the sequences that it is given.

use anyhow::Result;
use mila_core::Device;
use mila_nn::{Model, ModelConfig};

#[derive(Clone, Copy)]
pub(crate) struct SequenceLimits {
    pub context: usize,
    /// Whether several examples may share a sequence.
    pub can_pack: bool,
}

impl SequenceLimits {
    pub fn of(config: &ModelConfig, device: &Device) -> Result<Self> {
        Ok(Self { context: config.context, can_pack: Model::can_pack(config, device)? })
    }

    /// What two models both allow.
    pub fn and(self, other: Self) -> Self {
        Self { context: self.context.min(other.context), can_pack: self.can_pack && other.can_pack }
    }
}
