//! Serving a compiled formula its tensors and its children, for one pass.

use anyhow::{Context, Result};
use mila_core::lazy::tracing::{Direction, Host};
use mila_core::ops::History;
use mila_core::{Gradient, Position, Tensor};

use super::members::{Given, Members};
use crate::pass::Pass;

/// One pass of a formula.
pub(super) struct Visit<'a, 'g, 'p> {
    pub members: &'a mut Members,
    pub pass: &'a Pass,
    pub direction: Direction,
    pub inputs: &'a [&'a Tensor],
    pub output_grad: Option<&'a Tensor>,
    /// The output, or the gradient of each input that has one.
    pub targets: &'a mut [Gradient<'g>],
    /// For each input, how many of those before it have a gradient.
    pub target_of: &'a [usize],
    pub position: Option<&'a mut Position<'p>>,
    pub in_step: bool,
    /// Whether buffers take their new values.
    pub updates: bool,
}

impl Host for Visit<'_, '_, '_> {
    fn given(&mut self, index: usize) -> Result<Tensor> {
        let tensor = match Given::at(index) {
            Given::Input(input) => Some(self.inputs[input]),
            Given::OutputGrad => self.output_grad,
            Given::InStep => self.members.flags.as_ref().map(|flags| &flags[usize::from(self.in_step)]),
            Given::Tensor(tensor) => {
                let member = &self.members.tensors[tensor];
                let value = member.before.clone().map_or_else(|| member.parameter.rounded(), Ok);
                return value.with_context(|| format!("`{}`", member.name));
            }
        };
        tensor.cloned().context("a kernel reads what this pass does not have")
    }

    fn with_target(&mut self, index: usize, work: &mut dyn FnMut(Gradient<'_>) -> Result<()>) -> Result<()> {
        match (self.direction, Given::at(index)) {
            (Direction::Backward, Given::Tensor(tensor)) => {
                let member = &self.members.tensors[tensor];
                work(Gradient::Add(
                    &mut *member.parameter.grad_mut().with_context(|| format!("`{}`", member.name))?,
                ))
            }
            (Direction::Backward, Given::Input(input)) => {
                work(self.targets[self.target_of[input]].reborrow())
            }
            _ => work(self.targets[0].reborrow()),
        }
    }

    fn receive(&mut self, index: usize, value: &Tensor) -> Result<()> {
        if !self.updates {
            return Ok(());
        }
        self.members.tensors[index].parameter.update(|buffer| buffer.copy_from(value))
    }

    fn child_forward(&mut self, child: usize, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let callee = &mut self.members.callees[child];
        let position = self.position.as_deref_mut().filter(|_| !callee.is_fixed);
        callee.layer.run(input, None, output, position)
    }

    fn child_backward(
        &mut self,
        child: usize,
        input: &Tensor,
        output_grad: &Tensor,
        input_grad: &mut Tensor,
    ) -> Result<()> {
        self.members.callees[child].layer.backward(input, output_grad, Gradient::Overwrite(input_grad))
    }

    fn with_history(
        &mut self,
        state: usize,
        time: usize,
        work: &mut dyn FnMut(History<'_>) -> Result<()>,
    ) -> Result<()> {
        match &mut self.position {
            Some(position) => {
                let step = position.state(&self.members.states[state])?;
                work(History::Step { sequences: step.sequences, state: step.state })
            }
            None => work(History::Whole { time, starts: self.pass.context().starts.as_ref() }),
        }
    }
}
