//! A layer that is its formula.

use anyhow::Result;
use mila_core::lazy::LazyTensor;
use mila_core::{Device, Gradient, Position, Shape, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Trace;
use super::runner::{Body, Input, Runner};
use crate::derive_support::DerivedConfig;
use crate::{Layer, Module, Planner};

/// A layer's config, parameters and forward pass. [`Traced`] derives all the rest.
///
/// ```
/// use mila::lazy::LazyTensor;
/// use mila::nn::{Init, Parameter, Trace, Traced};
/// use mila::{Result, prelude::*};
///
/// #[config(new(width))]
/// struct SnakeConfig {
///     #[config(inherit)]
///     width: usize,
/// }
///
/// #[derive(Clone, Module)]
/// struct Snake {
///     frequency: Parameter,
/// }
///
/// impl Formula for Snake {
///     type Config = SnakeConfig;
///
///     fn declare(config: SnakeConfig, device: &Device) -> Result<Self> {
///         Ok(Self { frequency: Parameter::new([config.width], Init::ONES, device) })
///     }
///
///     fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
///         let frequency = trace.parameter(&self.frequency)?;
///         x + ((x * &frequency)?.sin().square() / frequency)?
///     }
/// }
///
/// let cpu = mila::CpuOptions::default().open()?;
/// let snake = Traced::<Snake>::new(SnakeConfig::new(5), &cpu)?;
/// assert!(mila::gradcheck::layer(snake, [2, 3, 5], &cpu)?.passed);
/// mila::nn::register::<Traced<Snake>>("snake")?; // for JSON
/// # Ok::<(), mila::Error>(())
/// ```
pub trait Formula: Module + Clone + 'static {
    /// Its settings: a [`#[config]`](macro@crate::config) struct, or [`NoSettings`](crate::NoSettings).
    type Config: DerivedConfig + Serialize + DeserializeOwned;

    /// Whether the input is i32 ids, as an embedding's is.
    const TAKES_IDS: bool = false;

    /// Checks the config, and declares the parameters and the children.
    fn declare(config: Self::Config, device: &Device) -> Result<Self>;

    /// The output for `x`, which is f32 in any precision, or f64 in a gradient check.
    ///
    /// This runs in `build`, and again when the input's shape changes. It never sees values. It may use the sizes of
    /// `x`, but must take the same steps for all.
    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor>;
}

/// The layer of a [`Formula`]. `build` traces it, derives the backward pass, fuses both and plans their memory.
///
/// It decodes if it treats each token of `[batch, time, ..]` alone, except through [`Trace::window`], [`Trace::scan`]
/// and its children. In a [`Model`](crate::Model), `build` refuses it otherwise.
#[derive(Clone)]
pub struct Traced<F> {
    formula: F,
    device: Device,
    runner: Runner,
}

super::traced_module!(impl[F: Formula] Traced<F> {});

struct OneInput<'a, F>(&'a F);

impl<F: Formula> Body for OneInput<'_, F> {
    fn module(&self) -> &dyn Module {
        self.0
    }

    fn output(&self, inputs: &[LazyTensor], trace: &Trace) -> Result<LazyTensor> {
        self.0.forward(&inputs[0], trace)
    }
}

impl<F: Formula> Traced<F> {
    fn make_plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let input = if F::TAKES_IDS { Input::integers(input) } else { Input::floats(input) };
        self.runner.plan(&OneInput(&self.formula), &[input], planner)
    }
}

impl<F: Formula> Layer for Traced<F> {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        self.runner.forward(&OneInput(&self.formula), &[input], output)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let input_grads = &mut [input_grad][..usize::from(!F::TAKES_IDS)];
        self.runner.backward(&OneInput(&self.formula), &[input], output_grad, input_grads)
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, position: &mut Position<'_>) -> Result<()> {
        self.runner.decode(&OneInput(&self.formula), input, output, position)
    }

    fn output_for(&mut self, input: Shape, _: [Shape; 2]) -> Result<Shape> {
        self.runner.output_for(&OneInput(&self.formula), input)
    }
}
