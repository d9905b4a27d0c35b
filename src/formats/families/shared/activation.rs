//! The MLP's activation function, under transformers' names.

use anyhow::Result;
use mila_core::ActivationFunction;
use mila_nn::json;

use super::outline::Outline;
use super::settings::Settings;

/// An export writes the first name of each function.
const NAMES: [(&str, ActivationFunction); 13] = [
    ("gelu", ActivationFunction::Gelu),
    ("gelu_python", ActivationFunction::Gelu),
    ("gelu_new", ActivationFunction::GeluTanh),
    ("gelu_pytorch_tanh", ActivationFunction::GeluTanh),
    ("gelu_python_tanh", ActivationFunction::GeluTanh),
    ("gelu_fast", ActivationFunction::GeluTanh),
    ("gelu_accurate", ActivationFunction::GeluTanh),
    ("silu", ActivationFunction::Silu),
    ("swish", ActivationFunction::Silu),
    ("relu", ActivationFunction::Relu),
    ("relu2", ActivationFunction::ReluSquared),
    ("sigmoid", ActivationFunction::Sigmoid),
    ("tanh", ActivationFunction::Tanh),
];

/// The function that `key` names.
pub(crate) fn import(settings: &Settings, key: &str) -> Result<ActivationFunction> {
    let name = settings.text(key)?;
    let known = NAMES.iter().find(|pair| pair.0 == name).map(|pair| pair.1);
    known.ok_or_else(|| settings.refuse(key, &format!("mila has {}", NAMES.map(|pair| pair.0).join(", "))))
}

/// transformers' name for the activation of the model's first MLP.
pub(crate) fn export(outline: &Outline) -> Result<&'static str> {
    let function: ActivationFunction = json::parse(&outline.first_or("block.mlp.activation", "gelu"))?;
    Ok(NAMES.iter().find(|pair| pair.1 == function).map_or("gelu", |pair| pair.0))
}
