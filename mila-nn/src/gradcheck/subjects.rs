//! Layers, operators and losses as scalar functions.

use anyhow::Result;
use mila_core::{DType, Device, Gradient, Random, Shape, Tensor};

use super::differences::{Subject, compare, noise};
use super::harness::{Harness, Residual};
use super::{Check, Input};
use crate::pass::Pass;
use crate::{Build, Depth, Init, InitSpec, Layer, Loss, Module, ModuleExt, Operator, Parameter};

/// Casts to f64 and gives the parameters values at which no gradient is zero or tiny by accident. It returns
/// those that are not frozen.
pub(super) fn randomise(module: &dyn Module, device: &Device) -> Result<Vec<(String, Parameter)>> {
    module.to((device, DType::F64))?;
    module.init_weights(&InitSpec::new(0))?;
    let mut parameters = module.named_parameters(Depth::All);
    for (name, parameter) in &parameters {
        let shape = parameter.spec().shape;
        let is_matrix = shape.len() > 1;
        let scale = if is_matrix { (shape.width() as f64).sqrt().recip() } else { 0.4 };
        let mean = if is_matrix { 0.0 } else { 0.6 };
        parameter.bind(noise(parameter, Random::new(2).fork_named(name), scale, mean)?)?;
    }
    parameters.retain(|(_, parameter)| !parameter.is_frozen());
    Ok(parameters)
}

pub(super) fn build(input: impl Into<Shape>, device: &Device) -> Build {
    Build::training(input).on(device).dtype(DType::F64).seed(0).poisoned()
}

/// `sum(weights * (y + y^2 / 2))` of the layer's output `y`, plus the routers' losses. As in a model, the gradient
/// that reaches the layer depends on the output that was saved.
struct Projected<'a> {
    harness: Harness<'a>,
    pass: Pass,
    /// The input is held as a parameter, so that it is checked as the others are.
    input: Parameter,
    weights: Vec<f64>,
}

impl Subject for Projected<'_> {
    fn value(&mut self) -> Result<f64> {
        let output = self.harness.forward(&self.input.dense()?, Residual::Separate)?;
        let terms = output.iter().zip(&self.weights).map(|(y, weight)| weight * (y + y * y / 2.0));
        Ok(terms.sum::<f64>() + self.pass.take_aux_loss()?)
    }

    fn add_gradients(&mut self, round: usize) -> Result<()> {
        self.harness
            .forward(&self.input.dense()?, if round == 0 { Residual::Fused } else { Residual::Separate })?;
        self.pass.take_aux_loss()?;
        let slope = |index: usize, y: f64| self.weights[index] * (1.0 + y);
        add_input_gradient(&self.input, round, |_, grad| self.harness.backward(slope, grad))
    }
}

/// Has `backward` add to the input's gradient in round 0, and overwrite NaNs in round 1.
fn add_input_gradient(
    parameter: &Parameter,
    round: usize,
    backward: impl FnOnce(&Tensor, Gradient<'_>) -> Result<()>,
) -> Result<()> {
    let input = parameter.dense()?;
    let mut total = parameter.grad_mut()?;
    if round == 0 {
        return backward(&input, Gradient::Add(&mut total));
    }
    let mut fresh = Tensor::from_fn(input.shape(), DType::F64, input.device(), |_| f64::NAN)?;
    backward(&input, Gradient::Overwrite(&mut fresh))?;
    total.add_scaled(&fresh, 1.0)
}

pub(super) fn check_layer(name: &str, layer: &mut dyn Layer, input: Input, device: &Device) -> Result<Check> {
    let mut parameters = randomise(layer, device)?;
    let buffers = layer.named_buffers(Depth::All);
    let random = Random::new(3);
    let tensor = match input {
        Input::Values(shape) => Tensor::from_fn(shape, DType::F64, device, |i| random.normal(i as u64))?,
        Input::Ids(shape, bound) => {
            Tensor::from_fn(shape, DType::I32, device, |i| random.below(i as u64, bound as u64) as f64)?
        }
    };
    let held_input = Parameter::of_dtype(tensor.shape(), tensor.dtype(), Init::ZEROS, device);
    held_input.set_grad(Some(Tensor::zeros(tensor.shape(), DType::F64, device)?));
    let mut harness = Harness::new(layer, tensor.dtype());
    let plan = harness.build(build(tensor.shape(), device))?;
    held_input.bind(tensor)?;
    if matches!(input, Input::Values(_)) {
        parameters.push(("input".into(), held_input.clone()));
    }
    // Every pass must see the same dropout mask.
    plan.pass.context().first_sequence = Some(0);
    let weights = (0..plan.output.elements() as u64).map(|i| random.fork(1).normal(i)).collect();
    compare(
        name,
        &mut Projected { harness, input: held_input, weights, pass: plan.pass },
        &parameters,
        &buffers,
    )
}

/// A loss against fixed targets.
struct Compared<'a> {
    loss: &'a mut dyn Loss,
    input: Parameter,
    targets: Tensor,
    output: Tensor,
}

impl Subject for Compared<'_> {
    fn value(&mut self) -> Result<f64> {
        self.loss.forward(&self.input.dense()?, &self.targets, &mut self.output)?;
        Ok(self.output.to_vec()?[0])
    }

    fn add_gradients(&mut self, round: usize) -> Result<()> {
        add_input_gradient(&self.input, round, |input, grad| self.loss.backward(input, &self.targets, grad))
    }
}

pub(super) fn check_loss(loss: &mut dyn Loss, shape: Shape, targets: Tensor) -> Result<Check> {
    let input = Parameter::of_dtype(shape, DType::F64, Init::ZEROS, targets.device());
    input.bind(noise(&input, Random::new(3), 1.0, 0.0)?)?;
    let name = loss.kind();
    let output = loss.build(build(shape, targets.device()))?.new_output()?;
    compare(
        name,
        &mut Compared { loss, input: input.clone(), targets, output },
        &[("input".into(), input)],
        &[],
    )
}

/// A weighted sum of an operator's output.
struct Applied<'a> {
    operator: &'a mut dyn Operator,
    inputs: Vec<Parameter>,
    /// Those of them that get gradients.
    differentiated: Vec<Parameter>,
    output: Tensor,
    weights: Tensor,
}

impl Subject for Applied<'_> {
    fn value(&mut self) -> Result<f64> {
        let inputs = self.inputs.iter().map(Parameter::dense).collect::<Result<Vec<_>>>()?;
        self.operator.apply(&Vec::from_iter(&inputs), &mut self.output)?;
        Ok(self
            .output
            .to_vec::<f64>()?
            .iter()
            .zip(self.weights.to_vec::<f64>()?)
            .map(|(y, weight)| y * weight)
            .sum())
    }

    /// As for a layer, round 0 adds to the gradients, and round 1 overwrites NaNs.
    fn add_gradients(&mut self, round: usize) -> Result<()> {
        self.value()?;
        let inputs = self.inputs.iter().map(Parameter::dense).collect::<Result<Vec<_>>>()?;
        let mut totals = self.differentiated.iter().map(Parameter::grad_mut).collect::<Result<Vec<_>>>()?;
        if round == 0 {
            let mut grads = Vec::from_iter(totals.iter_mut().map(|total| Gradient::Add(total)));
            return self.operator.apply_backward(&Vec::from_iter(&inputs), &self.weights, &mut grads);
        }
        let spoiled = totals
            .iter()
            .map(|total| Tensor::from_fn(total.shape(), DType::F64, total.device(), |_| f64::NAN));
        let mut fresh = spoiled.collect::<Result<Vec<_>>>()?;
        let mut grads = Vec::from_iter(fresh.iter_mut().map(Gradient::Overwrite));
        self.operator.apply_backward(&Vec::from_iter(&inputs), &self.weights, &mut grads)?;
        totals.iter_mut().zip(&fresh).try_for_each(|(total, fresh)| total.add_scaled(fresh, 1.0))
    }
}

/// Checks an operator, whose first `gradients` inputs of floats get gradients.
pub(super) fn check_operator(
    name: &str,
    operator: &mut dyn Operator,
    tensors: Vec<Tensor>,
    gradients: usize,
) -> Result<Check> {
    let device = tensors[0].device().clone();
    let mut parameters = randomise(operator, &device)?;
    let buffers = operator.named_buffers(Depth::All);
    let output = operator.build(build(tensors[0].shape(), &device))?.new_output()?;
    let mut inputs = Vec::new();
    for tensor in tensors {
        let input = Parameter::of_dtype(tensor.shape(), tensor.dtype(), Init::ZEROS, &device);
        input.bind(tensor)?;
        inputs.push(input);
    }
    let floats = inputs.iter().filter(|input| input.spec().dtype.is_float());
    let differentiated = Vec::from_iter(floats.take(gradients).cloned());
    parameters.extend(
        differentiated.iter().enumerate().map(|(index, input)| (format!("input {index}"), input.clone())),
    );
    let weights = Tensor::from_fn(output.shape(), DType::F64, &device, |i| Random::new(4).normal(i as u64))?;
    compare(name, &mut Applied { operator, inputs, differentiated, output, weights }, &parameters, &buffers)
}
