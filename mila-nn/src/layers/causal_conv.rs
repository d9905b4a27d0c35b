//! The filters of a short causal convolution: the part that `ShortConv` and `GatedDeltaNet` have in common.

use anyhow::{Result, ensure};
use mila_core::ops::{Filters, Op, ShortConvGrads, ShortConvSpec};
use mila_core::{Device, Position, SequenceState, Shape, Tensor};

use super::unfrozen_grad;
use crate::pass::Pass;
use crate::{Init, Module, Parameter, Planner, Tap};

/// The longest filter. Its cost grows with its length, and a long one wants an FFT.
const LONGEST_KERNEL: usize = 64;

#[derive(Clone, Module)]
#[module(kind = "causal_conv", plan = Self::make_plan)]
pub(super) struct CausalConv {
    /// `[kernel, channels]`. The last row weighs the present token.
    weight: Parameter,
    bias: Option<Parameter>,
    op: Op<ShortConvSpec>,
    #[module(skip)]
    state: SequenceState,
    pass: Pass,
    tap: Tap,
}

impl CausalConv {
    /// The weight starts as that of PyTorch's `Conv1d` does.
    pub fn declare(spec: ShortConvSpec, bias: bool, device: &Device) -> Result<Self> {
        let ShortConvSpec { channels, kernel, .. } = spec;
        ensure!(
            (2..=LONGEST_KERNEL).contains(&kernel),
            "`kernel` must be from 2 to {LONGEST_KERNEL}, got {kernel}"
        );
        let init = Init::Uniform { bound: (kernel as f64).sqrt().recip() };
        Ok(Self {
            weight: Parameter::new([kernel, channels], init, device),
            bias: bias.then(|| Parameter::new([channels], Init::ZEROS, device)),
            op: Op::new(spec),
            state: SequenceState::default(),
            pass: Pass::default(),
            tap: Tap::default(),
        })
    }

    pub fn spec(&self) -> ShortConvSpec {
        self.op.spec
    }

    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.state = planner.recurrent_state(self.op.spec.state_width());
        self.pass = planner.pass.share();
        self.tap = planner.tap("output");
        planner.operation(&mut self.op, input)
    }

    pub fn run(
        &mut self,
        input: &Tensor,
        output: &mut Tensor,
        position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        if position.is_none() {
            self.op.expect_sequences(input)?;
        }
        let weight = self.weight.dense()?;
        let bias = self.bias.as_ref().map(Parameter::dense).transpose()?;
        let filters = Filters { weight: &weight, bias: bias.as_ref() };
        let op = self.op.forward(input, output)?;
        match position {
            Some(position) => op.decode(input, filters, position.state(&self.state)?, output)?,
            None => op.forward(input, filters, self.pass.context().starts.as_ref(), output)?,
        }
        self.tap.record(output)
    }

    /// Overwrites the columns of `input_grad` that the convolution reads.
    pub fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: &mut Tensor) -> Result<()> {
        self.tap.record_gradient(output_grad)?;
        let op = self.op.backward(input, output_grad)?;
        let weight = self.weight.dense()?;
        let bias = self.bias.as_ref().map(Parameter::dense).transpose()?;
        let mut weight_grad = self.weight.grad_unless_frozen()?;
        let mut bias_grad = unfrozen_grad(&self.bias)?;
        let filters = Filters { weight: &weight, bias: bias.as_ref() };
        let grads = ShortConvGrads {
            weight: weight_grad.as_deref_mut(),
            bias: bias_grad.as_deref_mut(),
            input: input_grad,
        };
        op.backward(input, filters, self.pass.context().starts.as_ref(), output_grad, grads)
    }
}
