//! A loss that is its formula.

use anyhow::{Context, Result, ensure};
use mila_core::lazy::LazyTensor;
use mila_core::ops::OutOfRange;
use mila_core::{DType, Device, Gradient, Mode, Shape, Slot, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Trace;
use super::runner::{Body, Input, Runner};
use crate::derive_support::DerivedConfig;
use crate::{Loss, Module, Planner};

/// Like a [`Formula`](super::Formula), of predictions and their targets. [`TracedLoss`] runs it.
pub trait LossFormula: Module + Clone + 'static {
    /// Its settings: a [`#[config]`](macro@crate::config) struct, or [`NoSettings`](crate::NoSettings).
    type Config: DerivedConfig + Serialize + DeserializeOwned;

    /// Checks the config, and declares any buffers.
    fn declare(config: Self::Config, device: &Device) -> Result<Self>;

    /// If the targets are i32 classes, their shape for these predictions. Otherwise they are floats of the same shape.
    fn classes(&self, input: Shape) -> Result<Option<Shape>> {
        let _ = input;
        Ok(None)
    }

    /// The loss. A scalar becomes `[1]`. The targets get no gradient.
    fn forward(&self, input: &LazyTensor, targets: &LazyTensor, trace: &Trace) -> Result<LazyTensor>;
}

/// The [`Loss`] of a [`LossFormula`].
#[derive(Clone)]
pub struct TracedLoss<F> {
    formula: F,
    device: Device,
    runner: Runner,
    /// The output of the forward pass that a backward pass starts with.
    output: Slot,
    /// In training, the gradient of the sum of the largest output.
    ones: Option<Tensor>,
}

super::traced_module!(impl[F: LossFormula] TracedLoss<F> { output, ones });

struct Scored<'a, F>(&'a F);

impl<F: LossFormula> Body for Scored<'_, F> {
    fn module(&self) -> &dyn Module {
        self.0
    }

    fn output(&self, inputs: &[LazyTensor], trace: &Trace) -> Result<LazyTensor> {
        let loss = self.0.forward(&inputs[0], &inputs[1], trace)?;
        if loss.shape().is_empty() { loss.reshape([1]) } else { Ok(loss) }
    }
}

impl<F: LossFormula> TracedLoss<F> {
    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let classes = self.formula.classes(input).with_context(|| format!("`{}`", self.kind()))?;
        let targets = classes.map_or(Input::targets(input), Input::integers);
        let output = self.runner.plan(&Scored(&self.formula), &[Input::floats(input), targets], planner)?;
        // `backward` runs the forward pass again.
        ensure!(
            !self.runner.updates_buffers(),
            "`{}` is a loss, so it can't `update` a buffer; do that in a layer",
            self.kind()
        );
        let dtype = planner.dtype();
        let is_training = planner.mode() == Mode::Training;
        self.output = planner.backward_scratch(output);
        self.ones = is_training.then(|| planner.workspace.table(dtype, output, |_| 1.0)).transpose()?;
        Ok(output)
    }

    /// Runs the forward pass, and explains a class that is out of range.
    fn score(
        formula: &F,
        runner: &mut Runner,
        [input, targets]: [&Tensor; 2],
        output: &mut Tensor,
    ) -> Result<()> {
        let kind = formula.kind();
        runner.forward(&Scored(formula), &[input, targets], output).map_err(|error| match error.downcast_ref() {
            Some(&OutOfRange { index, length }) if targets.dtype() == DType::I32 => error.context(format!(
                "`{kind}`: the target {index} is not one of {length} classes; to leave it out, make it the `ignore_index`"
            )),
            _ => error,
        })
    }

    /// Targets that only broadcast would give a wrong loss in silence.
    fn check_targets(&self, input: &Tensor, targets: &Tensor) -> Result<()> {
        let kind = self.kind();
        let classes = self.formula.classes(input.shape()).with_context(|| format!("`{kind}`"))?;
        let expected = classes.unwrap_or(input.shape());
        ensure!(
            classes.is_none() || targets.dtype() == DType::I32,
            "`{kind}`: the targets must be i32 classes of {expected}, got {targets:?}; probabilities need a \
             `cross_entropy_loss` with `soft_targets`"
        );
        ensure!(
            targets.shape() == expected,
            "`{kind}`: the targets must be {expected}, got {}",
            targets.shape()
        );
        Ok(())
    }

    /// A backward pass from `output_grad`, or else from ones.
    fn differentiate(
        &mut self,
        inputs: &[&Tensor; 2],
        output_grad: Option<&Tensor>,
        input_grad: Gradient<'_>,
    ) -> Result<()> {
        self.check_targets(inputs[0], inputs[1])?;
        let body = Scored(&self.formula);
        let shape = self.runner.prepare_backward(&body, inputs)?;
        Self::score(&self.formula, &mut self.runner, *inputs, &mut self.output.fresh(shape)?)?;
        let mut ones = self.ones.clone().context("build for training to call `backward`")?;
        ones.fit(shape)?;
        self.runner.backward(&body, inputs, output_grad.unwrap_or(&ones), &mut [input_grad])
    }
}

impl<F: LossFormula> Loss for TracedLoss<F> {
    fn forward(&mut self, input: &Tensor, targets: &Tensor, output: &mut Tensor) -> Result<()> {
        self.check_targets(input, targets)?;
        Self::score(&self.formula, &mut self.runner, [input, targets], output)
    }

    fn backward(&mut self, input: &Tensor, targets: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        self.differentiate(&[input, targets], None, input_grad)
    }

    fn backward_weighted(
        &mut self,
        input: &Tensor,
        targets: &Tensor,
        weights: &Tensor,
        input_grad: Gradient<'_>,
    ) -> Result<()> {
        self.differentiate(&[input, targets], Some(weights), input_grad)
    }
}
