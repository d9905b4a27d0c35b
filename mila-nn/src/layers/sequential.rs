//! Layers in a row.

use anyhow::{Result, ensure};
use mila_core::{Gradient, Mode, Position, Shape, Slot, Tensor};

use crate::layer::add_residual;
use crate::{Layer, Module, Named, Planner, Visitor};

/// Layers that feed each other, named `0`, `1` and so on. With none, it copies its input.
///
/// # Shapes
///
/// - input: the first layer's
/// - output: the last layer's
///
/// # Example
///
/// ```
/// use mila::nn::{Linear, LinearConfig, Sequential, Tanh};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut network = Sequential::new()
///     .then(Linear::new(LinearConfig::new(4, 16), &device)?)
///     .then(Tanh::new(&device))
///     .then(Linear::new(LinearConfig::new(16, 3), &device)?);
/// assert_eq!(*network.parameter_spec("2.weight")?.shape, [3, 16]);
/// assert_eq!(*network.build([32, 4])?.output, [32, 3]);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Sequential {
    layers: Vec<Box<dyn Layer>>,
    /// The largest output of each layer.
    shapes: Vec<Shape>,
    /// The activations between the layers: a buffer for each in training, and two used in turn in evaluation.
    links: Vec<Slot>,
    /// Their gradients, in two buffers used in turn.
    grads: [Slot; 2],
    /// How many of the first layers `backward` skips, as they are frozen. If any, the input gets no gradient.
    pub(crate) idle: usize,
}

impl Sequential {
    /// A sequence of no layers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a layer.
    pub fn then(mut self, layer: impl Layer + 'static) -> Self {
        self.push(Box::new(layer));
        self
    }

    /// Appends a layer of any type. Build again afterwards.
    pub fn push(&mut self, layer: Box<dyn Layer>) {
        self.layers.push(Named::boxed(layer));
    }

    /// The layers, in order.
    pub fn layers(&self) -> &[Box<dyn Layer>] {
        &self.layers
    }

    pub(crate) fn layers_mut(&mut self) -> &mut [Box<dyn Layer>] {
        &mut self.layers
    }

    /// `backward`, which after each layer calls `on_layer_done` with the number of layers still to come.
    pub(crate) fn backward_each(
        &mut self,
        input: &Tensor,
        output_grad: &Tensor,
        input_grad: Gradient<'_>,
        on_layer_done: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        self.expect_built()?;
        let Some((first, later)) = self.layers.split_first_mut() else {
            return input_grad.put_scaled(output_grad, 1.0);
        };
        let mut current = None;
        for (index, layer) in later.iter_mut().enumerate().skip(self.idle.saturating_sub(1)).rev() {
            let mut grad = self.grads[index % 2].fresh(self.shapes[index])?;
            layer.backward(
                &self.links[index].kept()?,
                current.as_ref().unwrap_or(output_grad),
                Gradient::Overwrite(&mut grad),
            )?;
            current = Some(grad);
            on_layer_done(index + 1)?;
        }
        if self.idle > 0 {
            return Ok(());
        }
        first.backward(input, current.as_ref().unwrap_or(output_grad), input_grad)?;
        on_layer_done(0)
    }

    fn expect_built(&self) -> Result<()> {
        ensure!(
            self.shapes.len() == self.layers.len(),
            "Sequential: not built; call `build` with the largest input shape first"
        );
        Ok(())
    }
}

impl Module for Sequential {
    fn kind(&self) -> &'static str {
        "sequential"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        for (index, layer) in self.layers.iter().enumerate() {
            visitor.child(&index.to_string(), &**layer);
        }
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let mut shape = input;
        self.shapes.clear();
        for (index, layer) in self.layers.iter_mut().enumerate() {
            // A block that `backward` skips need save nothing, just as under activation checkpointing.
            let recompute = planner.recompute;
            planner.recompute |= index < self.idle && planner.mode() == Mode::Training;
            shape = planner.child(&index.to_string(), &mut **layer, shape)?;
            planner.recompute = recompute;
            self.shapes.push(shape);
        }
        let between = &self.shapes[..self.shapes.len().saturating_sub(1)];
        let largest = [between.iter().map(Shape::elements).max().unwrap_or(0)];
        self.links = match planner.mode() {
            Mode::Training => between.iter().map(|&shape| planner.saved(shape)).collect(),
            _ => vec![planner.scratch(largest), planner.scratch(largest)],
        };
        self.grads = [planner.backward_scratch(largest), planner.backward_scratch(largest)];
        Ok(shape)
    }
}

impl Layer for Sequential {
    super::through_run!();

    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        mut position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        self.expect_built()?;
        let Some((last, earlier)) = self.layers.split_last_mut() else {
            output.copy_from(input)?;
            return add_residual(output, residual);
        };
        let mut current = None;
        for (index, layer) in earlier.iter_mut().enumerate() {
            let mut next = self.links[index % self.links.len()].fresh(self.shapes[index])?;
            layer.run(current.as_ref().unwrap_or(input), None, &mut next, position.as_deref_mut())?;
            current = Some(next);
        }
        last.run(current.as_ref().unwrap_or(input), residual, output, position)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        self.backward_each(input, output_grad, input_grad, &mut |_| Ok(()))
    }

    fn output_for(&mut self, mut shape: Shape, [mut largest, _]: [Shape; 2]) -> Result<Shape> {
        for (layer, &output) in self.layers.iter_mut().zip(&self.shapes) {
            shape = layer.output_for(shape, [largest, output])?;
            largest = output;
        }
        Ok(shape)
    }
}
