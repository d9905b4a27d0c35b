//! Dropout.

use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use mila_core::ops::{DropoutSpec, MaskDraws, Op};
use mila_core::{Device, Gradient, Mode, Position, Random, Shape, Tensor};
use schemars::JsonSchema;

use crate::pass::Pass;
use crate::{Component, Layer, Module, Planner, component, config, limits};

const NO_FORWARD: &str = "Dropout: call `forward` before `backward`";

/// The settings of a [`Dropout`].
#[config(new(rate))]
#[derive(JsonSchema)]
pub struct DropoutConfig {
    /// The chance that an element is zeroed.
    pub rate: f64,
}

/// In training, zeroes elements at random and scales up the rest; otherwise it copies.
///
/// A mask depends on the seed, the layer's name and the sequence's number in the run, so neither splitting a batch into
/// micro-batches nor resuming changes it.
///
/// See Srivastava et al., 2014, "Dropout: A Simple Way to Prevent Neural Networks from Overfitting".
///
/// # Shapes
///
/// - input: any; the first dimension counts the sequences
/// - output: the same
///
/// # Example
///
/// ```
/// use mila::nn::{Dropout, DropoutConfig};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut dropout = Dropout::new(DropoutConfig::new(0.5), &device)?;
/// let mut y = dropout.build(Build::training([100]).seed(1))?.new_output()?;
/// dropout.forward(&Tensor::from_slice(&[1f32; 100], [100], &device)?, &mut y)?;
/// assert!(y.to_vec::<f32>()?.iter().all(|&y| y == 0.0 || y == 2.0));
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Module)]
#[module(plan = Self::make_plan)]
pub struct Dropout {
    device: Device,
    rate: f64,
    op: Op<DropoutSpec>,
    pass: Pass,
    /// A hash of the layer's name, which gives it a random stream of its own.
    label: u64,
    sequences_seen: u64,
    /// The elements of a sequence in the largest input.
    built_sequence_len: usize,
    /// The draws of the last forward pass.
    #[module(skip)]
    last: Option<MaskDraws>,
}

/// The elements of one sequence, or example, of an input.
fn sequence_len(input: Shape) -> usize {
    input.iter().skip(1).product::<usize>().max(1)
}

impl Dropout {
    /// A dropout layer, or `None` at a rate of 0.
    pub(crate) fn if_any(rate: f64, device: &Device) -> Result<Option<Self>> {
        if rate == 0.0 {
            return Ok(None);
        }
        Self::declare(DropoutConfig::new(rate), device).context("`dropout`").map(Some)
    }

    /// Whether it was built to drop anything.
    pub(crate) fn is_active(&self) -> bool {
        self.op.info().is_some_and(|info| info.mode == Mode::Training)
    }

    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.pass = planner.pass.share();
        self.label = Random::new(0).fork_named(&planner.path).bits(0);
        self.sequences_seen = 0;
        self.built_sequence_len = sequence_len(input);
        self.last = None;
        self.op = Op::new(DropoutSpec { rate: if planner.drops { self.rate } else { 0.0 } });
        planner.operation(&mut self.op, input)
    }
}

#[component]
impl Component for Dropout {
    type Config = DropoutConfig;

    fn declare(DropoutConfig { rate }: DropoutConfig, device: &Device) -> Result<Self> {
        limits::fractions(&[("rate", rate)])?;
        let op = Op::new(DropoutSpec { rate });
        Ok(Self {
            device: device.clone(),
            rate,
            op,
            pass: Pass::default(),
            label: 0,
            sequences_seen: 0,
            built_sequence_len: 0,
            last: None,
        })
    }
}

impl Layer for Dropout {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let active = self.is_active();
        let op = self.op.forward(input, output)?;
        let context = self.pass.context();
        let in_run = context.position_in_run.as_ref().map(|position| position.load(Ordering::Relaxed));
        if !active || !context.is_in_step() {
            self.last = None;
            return output.copy_from(input);
        }
        if !context.repeating {
            let shape = input.shape();
            let len = sequence_len(shape);
            // A trainer's batches of records are only as wide as they need, which depends on how a step is divided.
            let stride = if in_run.is_some() { self.built_sequence_len.max(len) } else { len };
            let sequence = in_run.or(context.first_sequence).unwrap_or(self.sequences_seen);
            self.sequences_seen += shape.first().copied().unwrap_or(1) as u64;
            self.last = Some(MaskDraws {
                random: context.random.fork(self.label),
                first: sequence.wrapping_mul(stride as u64),
                sequence_len: len,
                gap: (stride - len) as u64,
            });
        }
        op.apply(input, self.last.context(NO_FORWARD)?, Gradient::Overwrite(output))
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let op = self.op.backward(input, output_grad)?;
        op.apply(output_grad, self.last.context(NO_FORWARD)?, input_grad)
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, _: &mut Position<'_>) -> Result<()> {
        self.op.ready(input)?;
        output.copy_from(input)
    }
}
