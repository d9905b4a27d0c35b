//! Saying where a run has left the finite numbers.

use anyhow::{Error, Result, anyhow};
use mila_core::{DType, Tensor};
use mila_nn::{Depth, Module, ModuleExt};

/// The largest magnitude, or infinity if any element is not finite.
fn largest(tensor: &Tensor) -> Result<f32> {
    let magnitude = |value: &f32| if value.is_nan() { f32::INFINITY } else { value.abs() };
    tensor
        .to(tensor.device(), DType::F32)?
        .read_with(|values| Ok(values.iter().map(magnitude).fold(0.0, f32::max)))
}

/// Whether a parameter that is being trained is not finite.
pub(super) fn any_weight(model: &dyn Module) -> Result<bool> {
    for (_, parameter) in model.named_parameters(Depth::All) {
        if parameter.grad().is_some() && largest(&parameter.to_tensor()?)?.is_infinite() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn first_bad_tensor(model: &dyn Module) -> Result<String> {
    let parameters = model.named_parameters(Depth::All);
    for (name, parameter) in &parameters {
        if largest(&parameter.to_tensor()?)?.is_infinite() {
            return Ok(format!("the first bad tensor is the weight `{name}`"));
        }
    }
    // In the order of the backward pass, which hands a bad value on to every earlier layer.
    let mut steepest = (0.0, "");
    for (name, parameter) in parameters.iter().rev() {
        match parameter.grad().as_ref().map_or(Ok(0.0), largest)? {
            f32::INFINITY => return Ok(format!("the first bad tensor is the gradient of `{name}`")),
            size if size > steepest.0 => steepest = (size, name),
            _ => {}
        }
    }
    Ok(format!("a sum overflowed, and the largest gradient is {:e} in `{}`", steepest.0, steepest.1))
}

/// The error that ends a run whose `what` is not finite.
pub(super) fn stop(step: u64, what: &str, model: &dyn Module) -> Error {
    let cause = first_bad_tensor(model).unwrap_or_else(|error| format!("{error:#}"));
    anyhow!(
        "step {step} has a non-finite {what}: {cause}. Nothing of this step is saved, and the checkpoints are \
         unharmed; lower `train.optimizer.lr` in a new run, which can start from any checkpoint with `--init`"
    )
}
