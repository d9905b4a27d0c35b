//! An operator that is its formula.

use anyhow::{Result, ensure};
use mila_core::lazy::LazyTensor;
use mila_core::{Device, Gradient, Shape, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Trace;
use super::runner::{Body, Input, Runner};
use crate::derive_support::DerivedConfig;
use crate::{Module, Operator, Planner};

/// Like a [`Formula`](super::Formula), with `N` inputs. [`TracedOperator`] runs it.
pub trait OperatorFormula<const N: usize>: Module + Clone + 'static {
    /// Its settings: a [`#[config]`](macro@crate::config) struct, or [`NoSettings`](crate::NoSettings).
    type Config: DerivedConfig + Serialize + DeserializeOwned;

    /// Which inputs are i32. The others are floats, and get gradients.
    const TAKES_INTEGERS: [bool; N] = [false; N];

    /// Checks the config, and declares the parameters and the children.
    fn declare(config: Self::Config, device: &Device) -> Result<Self>;

    /// The output for the `inputs`.
    fn forward(&self, inputs: [&LazyTensor; N], trace: &Trace) -> Result<LazyTensor>;
}

/// The [`Operator`] of an [`OperatorFormula`].
#[derive(Clone)]
pub struct TracedOperator<F, const N: usize> {
    formula: F,
    device: Device,
    runner: Runner,
    other_shapes: Vec<Shape>,
}

super::traced_module!(impl[F: OperatorFormula<N>, const N: usize] TracedOperator<F, N> { other_shapes });

struct Inputs<'a, F, const N: usize>(&'a F);

impl<F: OperatorFormula<N>, const N: usize> Body for Inputs<'_, F, N> {
    fn module(&self) -> &dyn Module {
        self.0
    }

    fn output(&self, inputs: &[LazyTensor], trace: &Trace) -> Result<LazyTensor> {
        self.0.forward(std::array::from_fn(|index| &inputs[index]), trace)
    }
}

impl<F: OperatorFormula<N>, const N: usize> TracedOperator<F, N> {
    fn make_plan(&mut self, first: Shape, planner: &mut Planner) -> Result<Shape> {
        let others = self.other_shapes.len();
        ensure!(
            others < N,
            "`{}` takes {N} inputs, but has shapes for {others} after the first",
            self.kind()
        );
        let inputs: [Input; N] = std::array::from_fn(|index| {
            let shape = index.checked_sub(1).and_then(|other| self.other_shapes.get(other)).unwrap_or(&first);
            if F::TAKES_INTEGERS[index] { Input::integers(*shape) } else { Input::floats(*shape) }
        });
        self.runner.plan(&Inputs(&self.formula), &inputs, planner)
    }
}

impl<F: OperatorFormula<N>, const N: usize> Operator for TracedOperator<F, N> {
    fn set_other_shapes(&mut self, shapes: &[Shape]) {
        self.other_shapes = shapes.into();
    }

    fn apply(&mut self, inputs: &[&Tensor], output: &mut Tensor) -> Result<()> {
        self.runner.forward(&Inputs(&self.formula), inputs, output)
    }

    fn apply_backward(
        &mut self,
        inputs: &[&Tensor],
        output_grad: &Tensor,
        input_grads: &mut [Gradient<'_>],
    ) -> Result<()> {
        self.runner.backward(&Inputs(&self.formula), inputs, output_grad, input_grads)
    }
}
