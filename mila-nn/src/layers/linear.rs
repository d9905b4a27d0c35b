//! The fully connected layer.

use std::ops::Range;

use anyhow::{Result, bail};
use mila_core::ops::{Epilogue, LinearGrads, LinearSpec, Math, Op, Spec, Through};
use mila_core::{Device, Gradient, Mode, Position, Shape, Tensor, Weights};
use schemars::JsonSchema;

use crate::lora::{Adapter, AdapterTarget};
use crate::{
    Component, GradGuard, Init, Layer, Module, Parameter, Planner, Usage, Visitor, component, config, limits,
};

/// The settings of a [`Linear`]. In a model, sizes left at 0 are the model's width.
#[config(new(inputs, outputs))]
#[derive(JsonSchema)]
pub struct LinearConfig {
    /// The input's width.
    #[config(inherit = width)]
    pub inputs: usize,
    /// The output's width.
    #[config(inherit = width)]
    pub outputs: usize,
    /// Whether there is a bias. By default the model decides; alone, there is one.
    #[config(inherit)]
    pub bias: Option<bool>,
    /// How the weight is initialised. Outside a model, it is Kaiming-uniform. The bias starts at zero.
    #[config(inherit = output_init)]
    pub init: Option<Init>,
}

/// A fully connected layer: `input * weight^T + bias`, with a weight of `[outputs, inputs]`.
///
/// # Shapes
///
/// - input: `[.., inputs]`
/// - output: `[.., outputs]`
///
/// # Example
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
    /// Where LoRA adapters can go: on all the outputs, and then on each named slice of them.
    targets: Vec<AdapterTarget>,
}

/// A weight in the form that `op` was built for: packed for evaluation, dense for training.
pub(crate) fn weights_for<S: Spec>(op: &Op<S>, weight: &Parameter) -> Result<Weights> {
    match op.info().map(|info| info.mode) {
        Some(Mode::Evaluation) => weight.packed(),
        _ => trained_form(weight),
    }
}

/// A weight as training uses it: packed if it is frozen and under 32 bits, else dense and rounded to its storage format.
pub(crate) fn trained_form(weight: &Parameter) -> Result<Weights> {
    if weight.trains_packed() { weight.packed() } else { weight.rounded().map(Weights::Dense) }
}

/// The gradient of a parameter that may be absent or frozen.
pub(crate) fn unfrozen_grad(parameter: &Option<Parameter>) -> Result<Option<GradGuard<'_>>> {
    match parameter {
        Some(parameter) => parameter.grad_unless_frozen(),
        None => Ok(None),
    }
}

impl Linear {
    /// A layer without a bias that shares an existing weight of `[outputs, inputs]`.
    pub fn tied(weight: &Parameter) -> Result<Self> {
        let [outputs, inputs] = *weight.spec().shape else {
            bail!("Linear: the weight must be a matrix, got {weight:?}")
        };
        let usage = if weight.usage() == Usage::Other { Usage::Weight } else { weight.usage() };
        Ok(Self {
            weight: weight.clone().for_matmuls().used_as(usage),
            bias: None,
            op: Op::new(LinearSpec { inputs, outputs, math: Math::default() }),
            targets: vec![AdapterTarget::new("whole", 0..outputs)],
        })
    }

    /// Sets the role of its weight, by which a quantization profile chooses its formats.
    pub(crate) fn used_as(self, usage: Usage) -> Self {
        Self { weight: self.weight.used_as(usage), ..self }
    }

    pub(crate) fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// The bias, as `forward` adds it.
    pub(crate) fn bias_value(&self) -> Result<Option<Tensor>> {
        self.bias.as_ref().map(Parameter::rounded).transpose()
    }

    /// Names its outputs, in slices of these widths, so that each can have an adapter of its own.
    pub(crate) fn sliced(mut self, slices: &[(&'static str, usize)]) -> Self {
        // A lone slice is the whole.
        self.targets.truncate(usize::from(slices.len() > 1));
        let mut columns: Range<usize> = 0..0;
        for &(name, width) in slices {
            columns = columns.end..columns.end + width;
            self.targets.push(AdapterTarget::new(name, columns.clone()));
        }
        self
    }

    pub(crate) fn targets(&self) -> &[AdapterTarget] {
        &self.targets
    }

    pub(crate) fn adapters(&self) -> impl Iterator<Item = &Adapter> {
        self.targets.iter().filter_map(|target| target.adapter.get())
    }

    pub(crate) fn adapters_mut(&mut self) -> impl Iterator<Item = &mut Adapter> {
        self.targets.iter_mut().filter_map(|target| target.adapter.get_mut())
    }

    /// Adapters add to the matmul's result afterwards, so no activation can be fused with it.
    pub(crate) fn is_adapted(&self) -> bool {
        self.adapters().next().is_some()
    }

    /// `forward`, with an activation or a residual fused into the matmul as its `epilogue`.
    pub(crate) fn apply(
        &mut self,
        input: &Tensor,
        epilogue: Epilogue<'_>,
        output: &mut Tensor,
    ) -> Result<()> {
        self.op.ready(input)?;
        let weight = weights_for(&self.op, &self.weight)?;
        let bias = self.bias_value()?;
        self.op.forward(input, output)?.forward(input, &weight, bias.as_ref(), epilogue, output)?;
        for adapter in self.adapters_mut() {
            adapter.forward(input, output)?;
        }
        Ok(())
    }

    /// `backward`, optionally fused with that of the activation before this layer. If `input` is `f(x)`, and
    /// `through` has `f` and `x`, then `input_grad` receives the gradient of `x`.
    pub(crate) fn backward_fused(
        &mut self,
        input: &Tensor,
        output_grad: &Tensor,
        through: Option<Through<'_>>,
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
        drop(weight_grad);
        drop(bias_grad);
        let input_grad = input_grad.into_tensor();
        for adapter in self.adapters_mut() {
            adapter.backward(input, output_grad, input_grad)?;
        }
        Ok(())
    }
}

#[component]
impl Component for Linear {
    type Config = LinearConfig;

    fn declare(LinearConfig { inputs, outputs, bias, init }: LinearConfig, device: &Device) -> Result<Self> {
        limits::sizes(&[("inputs", inputs), ("outputs", outputs)])?;
        let weight = Parameter::new([outputs, inputs], init.unwrap_or(Init::KaimingUniform), device);
        let bias =
            bias.unwrap_or(true).then(|| Parameter::new([outputs], Init::ZEROS, device).used_as(Usage::Bias));
        Ok(Self { bias, ..Self::tied(&weight)? })
    }
}

// Not derived, as its adapters take their names from its slices.
impl Module for Linear {
    fn kind(&self) -> &'static str {
        "linear"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.parameter("weight", &self.weight);
        if let Some(bias) = &self.bias {
            visitor.parameter("bias", bias);
        }
        for target in &self.targets {
            if let Some(adapter) = target.adapter.get() {
                visitor.child(target.name, adapter);
            }
        }
        visitor.operation(&self.op);
        visitor.linear = Some(self);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.op.spec.math = planner.math(&self.weight, input.rows())?;
        let output = planner.operation(&mut self.op, input)?;
        for AdapterTarget { name, adapter, .. } in &mut self.targets {
            if let Some(adapter) = adapter.get_mut() {
                planner.child(name, adapter, input)?;
            }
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
