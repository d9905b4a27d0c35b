//! Layers that are written as their formula: autograd, decoding, and the catalogue against PyTorch.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "only its layer is used")]
#[path = "../../examples/custom_layer.rs"]
mod example;

mod catalogue;
mod decoding;
mod formulas;
mod quantized;
mod random_graph;
mod refusals;
mod rules;
mod training;
mod windows;

use mila::Result;
use mila::prelude::*;

use common::{Values, gradients, noise, tensor};

/// Seeded values of this shape.
fn values(label: &str, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Tensor {
    let shape = shape.into();
    tensor(&noise(label, shape.elements(), 1.0), shape, dtype, device)
}

/// The output and all gradients of a built layer, for a seeded input of `shape`.
fn both_passes(layer: &mut dyn Layer, plan: &mila::nn::Plan, shape: impl Into<Shape>) -> Result<Values> {
    let x = values("x", shape, plan.dtype, &plan.device);
    let mut y = plan.new_output()?;
    let mut x_grad = x.clone();
    layer.clear_gradients()?;
    layer.forward(&x, &mut y)?;
    layer.backward(
        &x,
        &values("y_grad", y.shape(), plan.dtype, &plan.device),
        Gradient::Overwrite(&mut x_grad),
    )?;
    Ok([vec![("output".into(), y.to_vec()?), ("input".into(), x_grad.to_vec()?)], gradients(layer)].concat())
}
