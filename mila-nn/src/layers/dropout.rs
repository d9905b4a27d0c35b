//! Dropout.

use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use mila_core::ops::{DropoutSpec, Op};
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
    op: Op<DropoutSpec>,
    pass: Pass,
    /// A hash of the layer's name, which gives it a random stream of its own.
    label: u64,
    sequences_seen: u64,
    /// The stream and the first counter of the last forward pass.
    #[module(skip)]
    last: Option<(Random, u64)>,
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
        self.last = None;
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
            op,
            pass: Pass::default(),
            label: 0,
            sequences_seen: 0,
            last: None,
        })
    }
}

impl Layer for Dropout {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let active = self.is_active();
        let op = self.op.forward(input, output)?;
        if !active {
            return output.copy_from(input);
        }
        let shape = input.shape();
        let context = self.pass.context();
        if !context.repeating {
            let sequences = shape.first().copied().unwrap_or(1);
            let in_run = context.position_in_run.as_ref().map(|position| position.load(Ordering::Relaxed));
            let first = in_run
                .or(context.first_sequence)
                .unwrap_or(self.sequences_seen)
                .wrapping_mul((shape.elements() / sequences) as u64);
            self.sequences_seen += sequences as u64;
            self.last = Some((context.random.fork(self.label), first));
        }
        let (random, first) = self.last.context(NO_FORWARD)?;
        op.apply(input, random, first, Gradient::Overwrite(output))
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let op = self.op.backward(input, output_grad)?;
        let (random, first) = self.last.context(NO_FORWARD)?;
        op.apply(output_grad, random, first, input_grad)
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, _: &mut Position<'_>) -> Result<()> {
        self.op.ready(input)?;
        output.copy_from(input)
    }
}
