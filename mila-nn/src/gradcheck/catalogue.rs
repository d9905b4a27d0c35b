//! The sample configs of the catalogue, and their checks.

use anyhow::Result;
use mila_core::{DType, Device, Gradient, Random, Shape, Tensor};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Check;
use super::subjects::{check_layer, check_operator};
use crate::registry::Declared;
use crate::{Layer, LayerConfig, Loss, Module, Operator, Planner, Site, Visitor};

/// One config of a layer, an operator or a loss of the catalogue, with inputs that suit it.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CatalogueSample {
    /// Its name in PyTorch, and what sets this config apart.
    pub name: String,
    /// Its type in JSON.
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    settings: Map<String, Value>,
    #[serde(default = "one_input")]
    inputs: Vec<SampleInput>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
enum SampleInput {
    Any(Vec<usize>),
    Between { shape: Vec<usize>, from: f64, to: f64 },
    Classes { shape: Vec<usize>, classes: u64 },
}

fn one_input() -> Vec<SampleInput> {
    vec![SampleInput::Any(vec![2, 3, 8])]
}

/// Every type of the catalogue has at least one.
pub fn catalogue_samples() -> Result<Vec<CatalogueSample>> {
    Ok(serde_json::from_str(include_str!("../catalogue/samples.json"))?)
}

impl CatalogueSample {
    fn declared(&self, device: &Device) -> Result<Declared> {
        LayerConfig::new(&self.kind, &self.settings)?.declare_any(&Site::default(), device)
    }

    /// The module, with unbound parameters. A layer is an operator of one input, and a loss one of two.
    pub fn declare(&self, device: &Device) -> Result<Box<dyn Operator>> {
        let mut operator: Box<dyn Operator> = match self.declared(device)? {
            Declared::Layer(layer) => Box::new(AsOperator(layer)),
            Declared::Loss(loss) => Box::new(AsOperator(loss)),
            Declared::Operator(operator) => operator,
        };
        let shapes = self.inputs[1..].iter().map(SampleInput::shape);
        operator.set_other_shapes(&shapes.collect::<Result<Vec<_>>>()?);
        Ok(operator)
    }

    /// How many of its inputs get gradients: those of floats, but for a loss's targets.
    pub fn gradients(&self) -> usize {
        let floats = self.inputs.iter().filter(|input| !matches!(input, SampleInput::Classes { .. }));
        if self.kind.ends_with("_loss") { 1 } else { floats.count() }
    }

    /// Seeded inputs, whose floats are of `dtype`.
    pub fn inputs(&self, dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
        let make = |(input, random): (&SampleInput, Random)| {
            let dtype = if matches!(input, SampleInput::Classes { .. }) { DType::I32 } else { dtype };
            Tensor::from_fn(input.shape()?, dtype, device, |index| match *input {
                // Wide enough to reach every piece of a hard activation.
                SampleInput::Any(_) => 3.0 * random.normal(index as u64),
                SampleInput::Between { from, to, .. } => from + (to - from) * random.uniform(index as u64),
                SampleInput::Classes { classes, .. } => random.below(index as u64, classes) as f64,
            })
        };
        self.inputs.iter().zip((0..).map(Random::new)).map(make).collect()
    }

    pub(super) fn check(&self, device: &Device) -> Result<Check> {
        if let Declared::Layer(mut layer) = self.declared(device)? {
            return check_layer(&self.name, &mut *layer, self.inputs[0].shape()?.into(), device);
        }
        check_operator(
            &self.name,
            &mut *self.declare(device)?,
            self.inputs(DType::F64, device)?,
            self.gradients(),
        )
    }
}

impl SampleInput {
    fn shape(&self) -> Result<Shape> {
        let (Self::Any(shape) | Self::Between { shape, .. } | Self::Classes { shape, .. }) = self;
        Shape::try_from(&shape[..])
    }
}

struct AsOperator<M: ?Sized>(Box<M>);

impl<M: Module + ?Sized> Module for AsOperator<M> {
    fn kind(&self) -> &'static str {
        self.0.kind()
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.0.visit(visitor);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.0.plan(input, planner)
    }
}

impl Operator for AsOperator<dyn Layer> {
    fn set_other_shapes(&mut self, _: &[Shape]) {}

    fn apply(&mut self, inputs: &[&Tensor], output: &mut Tensor) -> Result<()> {
        self.0.forward(inputs[0], output)
    }

    fn apply_backward(
        &mut self,
        inputs: &[&Tensor],
        output_grad: &Tensor,
        grads: &mut [Gradient<'_>],
    ) -> Result<()> {
        self.0.backward(inputs[0], output_grad, grads[0].reborrow())
    }
}

impl Operator for AsOperator<dyn Loss> {
    fn set_other_shapes(&mut self, _: &[Shape]) {}

    fn apply(&mut self, inputs: &[&Tensor], output: &mut Tensor) -> Result<()> {
        self.0.forward(inputs[0], inputs[1], output)
    }

    fn apply_backward(
        &mut self,
        inputs: &[&Tensor],
        output_grad: &Tensor,
        grads: &mut [Gradient<'_>],
    ) -> Result<()> {
        self.0.backward_weighted(inputs[0], inputs[1], output_grad, grads[0].reborrow())
    }
}
