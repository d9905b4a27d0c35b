//! What a model costs, worked out without allocating it.

use std::collections::HashSet;

use anyhow::{Context, Result};
use mila_core::DType;
use mila_nn::{Batch, Component, Depth, Model, ModuleExt, Optimizer, Parameter};
use serde::Serialize;

use crate::train::TrainConfig;

/// The size of a model, and of training it: what `mila inspect` prints.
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
    /// The elements of the parameters that are not frozen.
    pub trainable: usize,
    /// The weights, as inference holds them.
    pub weight_bytes: usize,
    /// The activations and scratch of a training step.
    pub workspace_bytes: usize,
    /// The optimizer's state and scratch.
    pub optimizer_bytes: usize,
    /// The weights as training holds them, the gradients, `workspace_bytes` and `optimizer_bytes`.
    pub train_bytes: usize,
    /// The ids and targets of all of a step's micro-batches, which training holds beside `train_bytes`.
    pub batch_bytes: usize,
}

/// A parameter in f32, with any gradient and any rounded copy; or if it is frozen, perhaps only its storage format.
fn training_bytes(parameter: &Parameter) -> usize {
    if parameter.trains_packed() {
        return parameter.stored_bytes();
    }
    let copies = 1 + usize::from(!parameter.is_frozen()) + usize::from(parameter.storage().is_some());
    parameter.spec().shape.elements().saturating_mul(copies * DType::F32.bytes())
}

impl Footprint {
    /// Plans a training step of `model`, whose parameters may be unbound.
    pub fn of(model: &Model, train: &TrainConfig) -> Result<Self> {
        let parameters = model.parameter_count();
        let named = model.named_parameters(Depth::All);
        let device = named.first().context("the model has no parameters")?.1.spec().device;
        // Freezing would change `model`'s own parameters.
        let mut planned = model.clone();
        if !(train.freeze.is_empty() && train.unfreeze.is_empty()) {
            planned = Model::declare(model.config().clone(), &device)?;
            let frozen: HashSet<_> = named
                .iter()
                .filter(|parameter| parameter.1.is_frozen())
                .map(|parameter| &parameter.0)
                .collect();
            for (name, copy) in planned.named_parameters(Depth::All) {
                copy.set_frozen(frozen.contains(&name));
            }
            train.freeze(&planned)?;
        }
        let train = train.without_data(model.config().context);
        let workspace_bytes = planned.estimate(train.build(&device)?)?.workspace_bytes;
        let optimizer_bytes = Optimizer::estimate(&train.optimizer, &planned).context("`train.optimizer`")?;
        let held =
            planned.named_parameters(Depth::All).into_iter().map(|(_, parameter)| training_bytes(&parameter));
        let parts = held.chain([optimizer_bytes, workspace_bytes]);
        Ok(Self {
            parameters,
            trainable: planned.trainable_count(),
            weight_bytes: named
                .iter()
                .fold(0, |sum, (_, parameter)| parameter.stored_bytes().saturating_add(sum)),
            workspace_bytes,
            optimizer_bytes,
            train_bytes: parts.fold(0, usize::saturating_add),
            batch_bytes: Batch::bytes(train.batch, train.sequence).saturating_mul(train.accumulate),
        })
    }
}
