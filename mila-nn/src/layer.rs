//! The traits of things that run, and of things that are made from a config.

use anyhow::Result;
use dyn_clone::DynClone;
use mila_core::{Device, Gradient, Position, Shape, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{InitSpec, Module, ModuleExt, Site, fresh_seed};

/// A module with one input and one output. These methods are hot, so those of built-in layers never allocate.
///
/// A layer may write its output and its input's gradient in place, or assign to them, as in `*y = lazy.realize()?`.
///
/// `forward` gives its output the right shape, so the tensor only has to be large enough. A clone shares the
/// original's tensors and is built on its own: use one to apply a layer twice, or on several threads.
///
/// The short way to a layer of your own is a [`Formula`](crate::Formula). One that is written by hand derives `Clone`;
/// `examples/hand_written_layer.rs` has one with a parameter, a config and a state.
///
/// ```
/// use mila::{Position, Result, prelude::*};
///
/// #[derive(Clone, Module)]
/// #[module(chain())] // the output has the input's shape
/// struct Twice;
///
/// impl Layer for Twice {
///     fn forward(&mut self, x: &Tensor, y: &mut Tensor) -> Result<()> {
///         y.copy_from(x)?;
///         y.scale(2.0)
///     }
///
///     fn backward(&mut self, _: &Tensor, y_grad: &Tensor, x_grad: Gradient) -> Result<()> {
///         x_grad.put_scaled(y_grad, 2.0)
///     }
///
///     fn decode_at(&mut self, x: &Tensor, y: &mut Tensor, _: &mut Position) -> Result<()> {
///         self.forward(x, y)
///     }
/// }
///
/// let cpu = mila::CpuOptions::default().open()?;
/// assert!(mila::gradcheck::layer(Twice, [3, 5], &cpu)?.passed);
/// # Ok::<(), mila::Error>(())
/// ```
pub trait Layer: Module + DynClone {
    /// Runs whole sequences, from position 0. A training build saves what `backward` needs.
    ///
    /// # Shapes
    ///
    /// Each layer's page gives its own. The input may be as large as the one that the layer was built for.
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()>;

    /// Follows `forward` on the same `input`: adds into the parameters' gradients, and writes or adds the
    /// input's, as `input_grad` says.
    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()>;

    /// `backward`, after which `sum` is `addend` plus the input's gradient. A norm overrides this to save the copy.
    #[doc(hidden)]
    fn backward_onto(
        &mut self,
        input: &Tensor,
        output_grad: &Tensor,
        addend: &Tensor,
        sum: &mut Tensor,
    ) -> Result<()> {
        sum.copy_from(addend)?;
        self.backward(input, output_grad, Gradient::Add(sum))
    }

    /// What [`decode`](Self::decode) calls. A layer that treats each token alone just calls `forward`.
    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, position: &mut Position<'_>) -> Result<()>;

    /// Runs one token or a chunk at an absolute position: a `usize`, or what a cache's `advance` gives.
    fn decode<'a>(
        &mut self,
        input: &Tensor,
        output: &mut Tensor,
        position: impl Into<Position<'a>>,
    ) -> Result<()>
    where
        Self: Sized,
    {
        let mut position = position.into();
        let outcome = self.decode_at(input, output, &mut position);
        position.finish(outcome)
    }

    /// `decode_at` if there is a position, else `forward`; plus `residual`, if there is one. A layer
    /// overrides this to add the residual without another pass.
    fn run(
        &mut self,
        input: &Tensor,
        residual: Option<&Tensor>,
        output: &mut Tensor,
        position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        match position {
            Some(position) => self.decode_at(input, output, position)?,
            None => self.forward(input, output)?,
        }
        add_residual(output, residual)
    }

    /// The shape of its output for `input`, where `built` is the input and the output that it was planned with. A
    /// traced layer asks its children. Unless a layer says otherwise, the leading dimensions that it kept then follow
    /// the input, and the others stay.
    fn output_for(&mut self, input: Shape, built: [Shape; 2]) -> Result<Shape> {
        Ok(with_leading_of(input, built))
    }
}

/// The `output` that a layer gave for `largest`, with the sizes of `input` along the leading axes that it kept.
pub(crate) fn with_leading_of(input: Shape, [largest, output]: [Shape; 2]) -> Shape {
    let kept = largest.iter().zip(&*output).take_while(|(taken, given)| taken == given).count();
    input.iter().take(kept).enumerate().fold(output, |output, (axis, &size)| output.with_size(axis, size))
}

/// Adds `residual` to `output`, if there is one.
pub(crate) fn add_residual(output: &mut Tensor, residual: Option<&Tensor>) -> Result<()> {
    if let Some(residual) = residual {
        output.add_scaled(residual, 1.0)?;
    }
    Ok(())
}

dyn_clone::clone_trait_object!(Layer);

/// A module with several inputs and one output, such as [`Add`](crate::catalogue::Add). It is built for its largest
/// first input. These methods are hot.
///
/// ```
/// use mila::nn::{Mul, NoSettings, Operator};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut mul = Mul::new(NoSettings {}, &device)?;
/// mul.set_other_shapes(&[[2].into()]);
/// let mut y = mul.build([2, 2])?.new_output()?;
///
/// let x = Tensor::from_slice(&[1f32, 2.0, 3.0, 4.0], [2, 2], &device)?;
/// mul.apply(&[&x, &Tensor::from_slice(&[10f32, 100.0], [2], &device)?], &mut y)?;
/// assert_eq!(y.to_vec::<f32>()?, [10.0, 200.0, 30.0, 400.0]);
/// # Ok::<(), mila::Error>(())
/// ```
pub trait Operator: Module {
    /// Gives the next build the largest shapes of the inputs after the first. Those left out have the first one's.
    fn set_other_shapes(&mut self, shapes: &[Shape]);

    /// The forward pass.
    fn apply(&mut self, inputs: &[&Tensor], output: &mut Tensor) -> Result<()>;

    /// Follows `apply` on the same `inputs`. `input_grads` has a place for each input of floats, in order.
    fn apply_backward(
        &mut self,
        inputs: &[&Tensor],
        output_grad: &Tensor,
        input_grads: &mut [Gradient<'_>],
    ) -> Result<()>;
}

/// A module that is made from a config. [`register`](crate::register) one to use it in JSON.
///
/// [`#[component]`](macro@crate::component) writes `inherit` and `shrink` for a
/// [`#[config]`](macro@crate::config) struct.
///
/// ```
/// use mila::nn::{Init, Parameter, Site};
/// use mila::prelude::*;
///
/// #[config(new(width))]
/// struct GainConfig {
///     #[config(inherit)]
///     width: usize,
///     #[config(default = 1.0)]
///     start: f64,
/// }
///
/// #[derive(Module)]
/// struct Gain {
///     weight: Parameter,
/// }
///
/// #[component]
/// impl Component for Gain {
///     type Config = GainConfig;
///
///     fn declare(config: GainConfig, device: &Device) -> mila::Result<Self> {
///         Ok(Self { weight: Parameter::new([config.width], Init::Constant { value: config.start }, device) })
///     }
/// }
///
/// let mut site = Site::default();
/// site.width = 8;
/// let mut config = GainConfig::default().with_start(0.1);
/// Gain::inherit(&mut config, &site);
/// assert_eq!(config, GainConfig::new(8).with_start(0.1));
/// ```
pub trait Component: Module + Sized {
    /// Its settings.
    type Config: Serialize + DeserializeOwned;

    /// Checks the config and makes the module with unbound parameters, which take no memory.
    fn declare(config: Self::Config, device: &Device) -> Result<Self>;

    /// Declares the module and initialises its parameters. Each call draws other values; for a chosen seed, call
    /// `declare` and then [`init_weights`](ModuleExt::init_weights).
    fn new(config: Self::Config, device: &Device) -> Result<Self> {
        let module = Self::declare(config, device)?;
        module.init_weights(&InitSpec::new(fresh_seed()))?;
        Ok(module)
    }

    /// Fills in what the config leaves to the model around it, such as the width.
    fn inherit(config: &mut Self::Config, site: &Site) {
        let _ = (config, site);
    }

    /// Makes the config's own sizes small enough for a gradient check, keeping its architecture.
    fn shrink(config: &mut Self::Config) {
        let _ = config;
    }
}
