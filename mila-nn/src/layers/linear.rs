//! The fully connected layer.

use std::ops::Range;

use anyhow::{Result, bail};
use mila_core::ops::{ActivationSpec, Epilogue, LinearGrads, LinearSpec, Math, Op, Spec};
use mila_core::quantize::Format;
use mila_core::{Device, Gradient, Mode, Position, Shape, Tensor, Weights};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::is_unset;
use crate::lora::{Adapter, Place};
use crate::registry::fill;
use crate::{
    Component, Formats, GradGuard, Init, Layer, Module, Parameter, Planner, Site, Usage, Visitor, limits,
};

/// The settings of a [`Linear`]. In a model, sizes left at 0 are the model's width.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LinearConfig {
    /// The input's width.
    #[serde(skip_serializing_if = "is_unset")]
    pub inputs: usize,
    /// The output's width.
    #[serde(skip_serializing_if = "is_unset")]
    pub outputs: usize,
    /// Whether there is a bias. By default the model decides; alone, there is one.
    pub bias: Option<bool>,
    /// How the weight starts. Alone, it is Kaiming-uniform. The bias starts at zero.
    pub init: Option<Init>,
}

impl LinearConfig {
    /// A weight of `[outputs, inputs]`.
    pub fn new(inputs: usize, outputs: usize) -> Self {
        Self { inputs, outputs, ..Self::default() }
    }

    /// Turns the bias on or off.
    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias: Some(bias), ..self }
    }
}

/// `input * weight^T + bias`: `[.., inputs]` gives `[.., outputs]`.
///
/// ```
/// use mila::nn::{Linear, LinearConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut linear = Linear::new(LinearConfig::new(2, 1), &device)?;
/// linear.set_weights(&[&[2f32, 3.0], &[0.5]])?; // `weight` and `bias`
/// let mut y = linear.build([1, 2])?.new_output()?;
///
/// let x = Tensor::from_slice(&[1f32, 10.0], [1, 2], &device)?;
/// linear.forward(&x, &mut y)?;
/// assert_eq!(y.to_vec::<f32>()?, [32.5]);
///
/// let y_grad = Tensor::from_slice(&[1f32], [1, 1], &device)?;
/// let mut x_grad = Tensor::zeros([1, 2], DType::F32, &device)?;
/// linear.backward(&x, &y_grad, Gradient::Overwrite(&mut x_grad))?;
/// assert_eq!(x_grad.to_vec::<f32>()?, [2.0, 3.0]);
/// assert_eq!(linear.get_parameter("weight")?.grad_mut()?.to_vec::<f32>()?, [1.0, 10.0]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Linear {
    weight: Parameter,
    bias: Option<Parameter>,
    op: Op<LinearSpec>,
    /// Where adapters can go: all its outputs, and then each named slice of them.
    places: Vec<Place>,
}

/// A weight in the form that `op` was built for: packed for evaluation, dense for training.
pub(crate) fn weights_for<S: Spec>(op: &Op<S>, weight: &Parameter) -> Result<Weights> {
    // Integer math rounds float weights afresh in each product, from their dense form.
    let rounds = |formats: Formats| {
        formats.forward_math.and_then(Format::integers).is_some() && weight.storage().is_none()
    };
    match op.info().map(|info| info.mode) {
        Some(Mode::Evaluation) if !rounds(weight.formats()) => weight.packed(),
        _ => trained_form(weight),
    }
}

/// A weight as training uses it.
pub(crate) fn trained_form(weight: &Parameter) -> Result<Weights> {
    if weight.trains_packed() { weight.packed() } else { weight.rounded().map(Weights::Dense) }
}

/// The gradient of a parameter that may be absent or frozen.
pub(crate) fn unfrozen_grad(parameter: &Option<Parameter>) -> Result<Option<GradGuard<'_>>> {
    parameter.as_ref().map_or(Ok(None), Parameter::grad_unless_frozen)
}

impl Linear {
    /// A layer without a bias on an existing `[outputs, inputs]` slot, which it shares.
    pub fn tied(weight: &Parameter) -> Result<Self> {
        let [outputs, inputs] = *weight.spec().shape else {
            bail!("Linear: the weight must be a matrix, got {weight:?}")
        };
        let usage = if weight.usage() == Usage::Other { Usage::Weight } else { weight.usage() };
        Ok(Self {
            weight: weight.clone().for_matmuls().used_as(usage),
            bias: None,
            op: Op::new(LinearSpec { inputs, outputs, math: Math::default() }),
            places: vec![Place::new("whole", 0..outputs)],
        })
    }

    /// Says what its weight is to a quantization profile.
    pub(crate) fn used_as(self, usage: Usage) -> Self {
        Self { weight: self.weight.used_as(usage), ..self }
    }

    pub(crate) fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// Names its outputs, in slices of these widths, so that each can have an adapter of its own.
    pub(crate) fn sliced(mut self, slices: &[(&'static str, usize)]) -> Self {
        // A lone slice is the whole.
        self.places.truncate(usize::from(slices.len() > 1));
        let mut columns: Range<usize> = 0..0;
        for &(name, width) in slices {
            columns = columns.end..columns.end + width;
            self.places.push(Place::new(name, columns.clone()));
        }
        self
    }

    pub(crate) fn places(&self) -> &[Place] {
        &self.places
    }

    pub(crate) fn adapters(&self) -> impl Iterator<Item = &Adapter> {
        self.places.iter().filter_map(|place| place.adapter.get())
    }

    pub(crate) fn adapters_mut(&mut self) -> impl Iterator<Item = &mut Adapter> {
        self.places.iter_mut().filter_map(|place| place.adapter.get_mut())
    }

    /// Adapters add to the product afterwards, so no activation can be fused with it.
    pub(crate) fn is_adapted(&self) -> bool {
        self.adapters().next().is_some()
    }

    pub(crate) fn apply(
        &mut self,
        input: &Tensor,
        epilogue: Epilogue<'_>,
        output: &mut Tensor,
    ) -> Result<()> {
        self.op.ready(input)?;
        let weight = weights_for(&self.op, &self.weight)?;
        let bias = self.bias.as_ref().map(Parameter::rounded).transpose()?;
        self.op.forward(input, output)?.forward(input, &weight, bias.as_ref(), epilogue, output)?;
        self.adapters_mut().try_for_each(|adapter| adapter.forward(input, output))
    }

    /// With `through`, `input_grad` is that of what the activation that made `input` was given.
    pub(crate) fn backward_fused(
        &mut self,
        input: &Tensor,
        output_grad: &Tensor,
        through: Option<(ActivationSpec, &Tensor)>,
        mut input_grad: Gradient<'_>,
    ) -> Result<()> {
        let op = self.op.backward(input, output_grad)?;
        let weight = trained_form(&self.weight)?;
        let mut weight_grad = self.weight.grad_unless_frozen()?;
        let mut bias_grad = unfrozen_grad(&self.bias)?;
        let grads = LinearGrads {
            weight: weight_grad.as_deref_mut(),
            bias: bias_grad.as_deref_mut(),
            input: input_grad.reborrow(),
            through,
        };
        op.backward(input, &weight, output_grad, grads)?;
        drop((weight_grad, bias_grad));
        let input_grad = input_grad.into_tensor();
        self.adapters_mut().try_for_each(|adapter| adapter.backward(input, output_grad, input_grad))
    }
}

impl Component for Linear {
    type Config = LinearConfig;

    fn declare(LinearConfig { inputs, outputs, bias, init }: LinearConfig, device: &Device) -> Result<Self> {
        limits::sizes(&[("inputs", inputs), ("outputs", outputs)])?;
        let weight = Parameter::new([outputs, inputs], init.unwrap_or(Init::KaimingUniform), device);
        let bias =
            bias.unwrap_or(true).then(|| Parameter::new([outputs], Init::ZEROS, device).used_as(Usage::Bias));
        Ok(Self { bias, ..Self::tied(&weight)? })
    }

    fn inherit(config: &mut LinearConfig, site: &Site) {
        fill(&mut config.inputs, site.width);
        fill(&mut config.outputs, site.width);
        config.bias = config.bias.or(site.bias);
        config.init = config.init.or(site.output_init);
    }

    fn shrink(config: &mut LinearConfig) {
        config.inputs = 0;
        config.outputs = 0;
    }
}

impl Module for Linear {
    fn kind(&self) -> &'static str {
        "linear"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.parameter("weight", &self.weight);
        visitor.optional_parameter("bias", &self.bias);
        for place in &self.places {
            place.adapter.get().into_iter().for_each(|adapter| visitor.child(place.name, adapter));
        }
        visitor.operation(&self.op);
        visitor.linear = Some(self);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.op.spec.math = planner.math(&self.weight)?;
        let output = planner.operation(&mut self.op, input)?;
        for Place { name, adapter, .. } in &mut self.places {
            adapter.get_mut().map(|adapter| planner.child(name, adapter, input)).transpose()?;
        }
        Ok(output)
    }
}

impl Layer for Linear {
    super::through_run!();

    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        _: Option<&mut Position<'_>>,
    ) -> Result<()> {
        self.apply(input, residual.map_or(Epilogue::None, Epilogue::Residual), output)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        self.backward_fused(input, output_grad, None, input_grad)
    }
}
