//! What a model costs, worked out without allocating it.

use std::collections::HashSet;

use anyhow::{Context, Result};
use mila_core::DType;
use mila_nn::{Batch, Component, Depth, Model, ModuleExt, Optimizer, Parameter};
use serde::Serialize;

use crate::train::TrainConfig;

/// The size of a model, and of training it: the figures of `mila inspect`.
///
/// ```
/// use mila::{Config, DeclareOptions, Footprint};
///
/// let config = Config::load("bench/gpt2", &[])?;
/// let model = config.declare_model(&DeclareOptions::default(), &mila::default_device()?, |_| {})?;
/// let footprint = Footprint::of(&model, &config.train)?;
/// assert_eq!(footprint.parameters, 124_439_808);
/// assert_eq!(footprint.weight_bytes, 4 * footprint.parameters);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Footprint {
    /// The elements of all parameters, tied ones counted once.
    pub parameters: usize,
    /// Those of the parameters that are not frozen.
    pub trainable: usize,
    /// The weights, as inference holds them.
    pub weight_bytes: usize,
    /// The activations and scratch of a training step.
    pub workspace_bytes: usize,
    /// The optimizer's state and scratch.
    pub optimizer_bytes: usize,
    /// The weights as training holds them, the gradients, that workspace and that optimizer.
    pub train_bytes: usize,
    /// The ids and targets of all of a step's micro-batches, which training holds beside that.
    pub batch_bytes: usize,
}

/// A parameter in f32, with any gradient and any rounded copy; or if it is frozen, perhaps only its storage format.
fn training_bytes(slot: &Parameter) -> usize {
    if slot.trains_packed() {
        return slot.stored_bytes();
    }
    let copies = 1 + usize::from(!slot.is_frozen()) + usize::from(slot.storage().is_some());
    slot.spec().shape.elements().saturating_mul(copies * DType::F32.bytes())
}

impl Footprint {
    /// Plans a training step of `model`, whose slots may be unbound.
    pub fn of(model: &Model, train: &TrainConfig) -> Result<Self> {
        let parameters = model.parameter_count();
        let slots = model.named_parameters(Depth::All);
        let device = slots.first().context("the model has no parameters")?.1.spec().device;
        // Freezing would change `model`'s own slots.
        let mut twin = model.clone();
        if !(train.freeze.is_empty() && train.unfreeze.is_empty()) {
            twin = Model::declare(model.config().clone(), &device)?;
            let frozen: HashSet<_> =
                slots.iter().filter(|slot| slot.1.is_frozen()).map(|slot| &slot.0).collect();
            twin.named_parameters(Depth::All)
                .iter()
                .for_each(|(name, copy)| copy.set_frozen(frozen.contains(name)));
            train.freeze(&twin)?;
        }
        let train = train.without_data(model.config().context);
        let workspace_bytes = twin.estimate(train.build(&device)?)?.workspace_bytes;
        let optimizer_bytes = Optimizer::estimate(&train.optimizer, &twin).context("`train.optimizer`")?;
        let held = twin.named_parameters(Depth::All).into_iter().map(|(_, slot)| training_bytes(&slot));
        let parts = held.chain([optimizer_bytes, workspace_bytes]);
        Ok(Self {
            parameters,
            trainable: twin.trainable_count(),
            weight_bytes: slots.iter().fold(0, |sum, (_, slot)| slot.stored_bytes().saturating_add(sum)),
            workspace_bytes,
            optimizer_bytes,
            train_bytes: parts.fold(0, usize::saturating_add),
            batch_bytes: Batch::bytes(train.batch, train.sequence).saturating_mul(train.accumulate),
        })
    }
}
