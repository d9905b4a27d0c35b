//! Setting weights from plain slices.

use anyhow::{Context, Result, ensure};
use mila_core::{Element, Tensor};

use super::{Depth, LoadOptions, Module, ModuleExt, Parameter, StateDict};

/// Sets each of `parameters` from the slice at its index in `values`.
pub(super) fn set<T: Element>(
    module: &(impl Module + ?Sized),
    parameters: Vec<(String, Parameter)>,
    values: &[&[T]],
) -> Result<()> {
    let names = parameters.iter().map(|parameter| &*parameter.0).collect::<Vec<_>>().join(", ");
    ensure!(
        parameters.len() == values.len(),
        "expected {} slices ({names}), got {}",
        parameters.len(),
        values.len()
    );
    let mut dict = StateDict::new();
    for ((name, parameter), values) in parameters.iter().zip(values) {
        let spec = parameter.spec();
        dict.insert(
            name,
            Tensor::from_slice(values, parameter.saved_shape(), &spec.device)
                .with_context(|| format!("`{name}`"))?,
        );
    }
    module.load_state_dict(&dict, &LoadOptions::strict().allow_missing("*"))
}

/// Sets the parameters from one list of slices for each module that has parameters of its own.
pub(super) fn set_by_layer<T: Element>(module: &(impl Module + ?Sized), layers: &[&[&[T]]]) -> Result<()> {
    let parameters = module.named_parameters(Depth::All);
    let mut owners: Vec<(&str, Vec<(String, Parameter)>)> = Vec::new();
    for parameter in &parameters {
        let owner = parameter.0.rsplit_once('.').map_or("", |(owner, _)| owner);
        match owners.iter_mut().find(|known| known.0 == owner) {
            Some(known) => known.1.push(parameter.clone()),
            None => owners.push((owner, vec![parameter.clone()])),
        }
    }
    let names = owners.iter().map(|owner| owner.0).collect::<Vec<_>>().join(", ");
    ensure!(
        owners.len() == layers.len(),
        "{} layers have parameters ({names}), but the list has {}",
        owners.len(),
        layers.len()
    );
    for ((owner, own), given) in owners.iter().zip(layers) {
        ensure!(
            own.len() == given.len(),
            "`{owner}` has {} parameters, but was given {}",
            own.len(),
            given.len()
        );
    }
    set(module, owners.into_iter().flat_map(|owner| owner.1).collect(), &layers.concat())
}
