//! Running one layer as a model runs it.

use anyhow::{Context, Result};
use mila_core::{DType, Gradient, Random, Shape, Slot, Tensor};

use crate::{Layer, Module, Planner, Visitor};

/// How the residual is added to the layer's output.
#[derive(Clone, Copy)]
pub(super) enum Residual {
    /// By [`Layer::run`].
    Fused,
    /// After [`Layer::forward`].
    Separate,
}

/// A container of one layer. Every tensor that the layer gets is a buffer of the workspace, and between the passes
/// nothing holds them but the workspace.
pub(super) struct Harness<'a> {
    layer: &'a mut dyn Layer,
    input_dtype: DType,
    /// Random values of the output's shape, which `plan` makes.
    residual: Option<Tensor>,
    input: Slot,
    output: Slot,
    input_grad: Slot,
    output_grad: Slot,
    /// The scratch of a sibling, which overlaps all of the layer's.
    neighbour: Slot,
    neighbour_elements: usize,
}

impl<'a> Harness<'a> {
    pub fn new(layer: &'a mut dyn Layer, input_dtype: DType) -> Self {
        Self {
            layer,
            input_dtype,
            residual: None,
            input: Slot::default(),
            output: Slot::default(),
            input_grad: Slot::default(),
            output_grad: Slot::default(),
            neighbour: Slot::default(),
            neighbour_elements: 0,
        }
    }

    /// The layer's output for `given`, plus the residual.
    pub fn forward(&mut self, given: &Tensor, how: Residual) -> Result<Vec<f64>> {
        let residual = self.residual.as_ref().context("the harness is not built")?;
        let mut input = self.input.fresh(given.shape())?;
        input.copy_from(given)?;
        let mut output = self.output.fresh(residual.shape())?;
        match how {
            Residual::Fused => self.layer.run(&input, Some(residual), &mut output, None)?,
            Residual::Separate => {
                self.layer.forward(&input, &mut output)?;
                output.add_scaled(residual, 1.0)?;
            }
        }
        output.to_vec()
    }

    /// The layer's backward pass, which delivers the input's gradient to `wanted`. `slope` gives the gradient of an
    /// element of the output, from its index and its saved value.
    pub fn backward(&mut self, slope: impl Fn(usize, f64) -> f64, wanted: Gradient<'_>) -> Result<()> {
        self.neighbour.fresh([self.neighbour_elements])?;
        let output = self.output.kept()?;
        let slopes = output.to_vec::<f64>()?.into_iter().enumerate().map(|(index, y)| slope(index, y));
        let mut output_grad = self.output_grad.fresh(output.shape())?;
        output_grad.write(&Vec::from_iter(slopes))?;

        let input = self.input.kept()?;
        let mut input_grad = self.input_grad.fresh(input.shape())?;
        let (wanted, add) = wanted.open(input.shape())?;
        if add {
            input_grad.copy_from(wanted)?;
        }
        let target = if add { Gradient::Add(&mut input_grad) } else { Gradient::Overwrite(&mut input_grad) };
        self.layer.backward(&input, &output_grad, target)?;
        input_grad.expect_shape("an input gradient", input.shape())?;
        wanted.copy_from(&input_grad)
    }
}

impl Module for Harness<'_> {
    fn kind(&self) -> &'static str {
        self.layer.kind()
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.layer.visit(visitor);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let output = planner.child("", &mut *self.layer, input)?;
        // Twice what the layer asked for also covers the padding between its buffers, unless they are tiny.
        self.neighbour_elements = planner.workspace.requested_bytes() / 4 + 1024;
        planner.workspace.enter();
        self.neighbour = planner.scratch([self.neighbour_elements]);
        planner.workspace.leave();

        self.input = planner.workspace.saved(self.input_dtype, input);
        self.output = planner.saved(output);
        self.input_grad = planner.backward_scratch(input);
        self.output_grad = planner.backward_scratch(output);
        let noise = |index: usize| Random::new(6).normal(index as u64);
        self.residual = Some(Tensor::from_fn(output, DType::F64, planner.device(), noise)?);
        Ok(output)
    }
}
