//! A child that knows its place in the tree.

use std::fmt;
use std::ops::{Deref, DerefMut};

use anyhow::Result;
use mila_core::custom::catch;
use mila_core::{DType, Device, Gradient, Position, Shape, Tensor};

use crate::layer::add_residual;
use crate::{Instance, Layer, Module, Planner, Tap, Visitor};

/// Wraps a child so that its errors and panics come back under its dotted name, and so that its output and its
/// input can be captured. If the child assigns to a tensor that came from a [`Slot`](mila_core::Slot), or swaps it,
/// that workspace buffer keeps the new one. It is otherwise the layer itself.
///
/// A model and a [`Sequential`](crate::Sequential) wrap their parts by themselves.
pub struct Named<L: ?Sized> {
    layer: Box<L>,
    name: String,
    input: Tap,
    output: Tap,
}

/// Marks an error that names its module, so that the modules around that one add nothing.
#[derive(Debug)]
struct Within {
    name: String,
    kind: &'static str,
}

impl fmt::Display for Within {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, kind } = self;
        if name.is_empty() { write!(f, "in `{kind}`") } else { write!(f, "in `{name}` ({kind})") }
    }
}

impl<L: Layer> Named<L> {
    /// Wraps `layer`, which gets its name when its parent plans it.
    pub fn new(layer: L) -> Self {
        Self::of(Box::new(layer))
    }
}

impl Named<dyn Layer> {
    pub(crate) fn boxed(layer: Box<dyn Layer>) -> Box<dyn Layer> {
        Box::new(Self::of(layer))
    }
}

impl<L: Layer + ?Sized> Named<L> {
    fn of(layer: Box<L>) -> Self {
        Self { layer, name: String::new(), input: Tap::default(), output: Tap::default() }
    }

    /// Adds this module's name to `error`, unless a module within it has added its own.
    fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        if error.is::<Within>() {
            return error;
        }
        error.context(Within { name: self.name.clone(), kind: self.layer.kind() })
    }

    /// `backward`, with `work` in place of the layer's own method.
    pub(crate) fn backward_with(
        &mut self,
        input: &Tensor,
        output_grad: &Tensor,
        mut input_grad: Gradient<'_>,
        work: impl FnOnce(&mut L, Gradient<'_>) -> Result<()>,
    ) -> Result<()> {
        let loan = input_grad.reborrow().into_tensor().take_loan();
        let outcome = catch(|| {
            let input_grad = input_grad.reborrow();
            self.output.record_gradient(output_grad)?;
            if !(self.input.is_on() && input.dtype().is_float()) {
                return work(&mut self.layer, input_grad);
            }
            // `input_grad` may hold what other users of the input gave.
            self.input.fill_gradient(input, |own| {
                work(&mut self.layer, Gradient::Overwrite(own))?;
                input_grad.put_scaled(own, 1.0)
            })
        });
        input_grad.into_tensor().set_loan(loan);
        outcome.map_err(|error| self.blame(error))
    }
}

impl<L: Layer + ?Sized> Clone for Named<L> {
    fn clone(&self) -> Self {
        Self::of(dyn_clone::clone_box(&*self.layer))
    }
}

impl<L: ?Sized> Deref for Named<L> {
    type Target = L;

    fn deref(&self) -> &L {
        &self.layer
    }
}

impl<L: ?Sized> DerefMut for Named<L> {
    fn deref_mut(&mut self) -> &mut L {
        &mut self.layer
    }
}

impl<L: Layer + ?Sized> Module for Named<L> {
    fn kind(&self) -> &'static str {
        self.layer.kind()
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.layer.visit(visitor);
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.name = planner.path.clone();
        self.input = planner.tap("input");
        let output = self.layer.plan(input, planner)?;
        self.output = planner.captures.offer(|| self.name.clone());
        Ok(output)
    }

    fn check_cast(&self, device: Option<&Device>, dtype: Option<DType>) -> Result<()> {
        catch(|| self.layer.check_cast(device, dtype))
    }

    fn instance(&self) -> Instance {
        self.layer.instance()
    }
}

impl<L: Layer + ?Sized> Layer for Named<L> {
    crate::layers::through_run!();

    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        let loan = output.take_loan();
        let outcome = catch(|| {
            self.input.record(input)?;
            if !self.output.is_on() {
                self.layer.run(input, residual, output, position)?;
                return output.expect_written();
            }
            self.layer.run(input, None, output, position)?;
            self.output.record(output)?;
            add_residual(output, residual)
        });
        output.set_loan(loan);
        outcome.map_err(|error| self.blame(error))
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        self.backward_with(input, output_grad, input_grad, |layer, input_grad| {
            layer.backward(input, output_grad, input_grad)
        })
    }

    fn backward_onto(
        &mut self,
        input: &Tensor,
        output_grad: &Tensor,
        addend: &Tensor,
        sum: &mut Tensor,
    ) -> Result<()> {
        if self.input.is_on() {
            sum.copy_from(addend)?;
            return self.backward(input, output_grad, Gradient::Add(sum));
        }
        self.backward_with(input, output_grad, Gradient::Overwrite(sum), |layer, sum| {
            layer.backward_onto(input, output_grad, addend, sum.into_tensor())
        })
    }

    fn output_for(&mut self, input: Shape, built: [Shape; 2]) -> Result<Shape> {
        self.layer.output_for(input, built).map_err(|error| self.blame(error))
    }
}
