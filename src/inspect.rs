//! What a model costs, worked out without allocating it.

use anyhow::{Context, Result};
use mila_core::DType;
use mila_nn::{Depth, Model, ModuleExt, Optimizer};
use serde::Serialize;

use crate::TrainConfig;

/// The size of a model, and of training it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Footprint {
    /// The elements of all parameters, tied ones counted once.
    pub parameters: usize,
    /// The weights, as inference holds them.
    pub weight_bytes: usize,
    /// The activations and scratch of a training step.
    pub workspace_bytes: usize,
    /// The optimizer's state and scratch.
    pub optimizer_bytes: usize,
    /// The weights in f32, their gradients and any rounded copies, that workspace and that optimizer.
    pub train_bytes: usize,
}

impl Footprint {
    /// Plans a training step of `model`, whose slots may be unbound.
    pub fn of(model: &Model, train: &TrainConfig) -> Result<Self> {
        let (parameters, slots) = (model.parameter_count(), model.named_parameters(Depth::All));
        let device = slots.first().context("the model has no parameters")?.1.spec().device;
        let workspace_bytes = model.clone().estimate(train.build(&device)?)?.workspace_bytes;
        let optimizer_bytes = Optimizer::estimate(&train.optimizer, model).context("`train.optimizer`")?;
        let rounded = slots
            .iter()
            .filter(|(_, slot)| slot.storage().is_some())
            .map(|(_, slot)| slot.spec().shape.elements());
        let floats = rounded.fold(parameters.saturating_mul(2), usize::saturating_add);
        let parts = [floats.saturating_mul(DType::F32.bytes()), optimizer_bytes, workspace_bytes];
        Ok(Self {
            parameters,
            weight_bytes: slots.iter().fold(0, |sum, (_, slot)| slot.stored_bytes().saturating_add(sum)),
            workspace_bytes,
            optimizer_bytes,
            train_bytes: parts.into_iter().fold(0, usize::saturating_add),
        })
    }
}

/// Bytes for people, as in `1.25 GB`.
pub(crate) fn show_bytes(bytes: usize) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|unit| bytes as f64 >= unit.0) {
        Some((size, unit)) => format!("{:.2} {unit}", bytes as f64 / size),
        None => format!("{bytes} B"),
    }
}
