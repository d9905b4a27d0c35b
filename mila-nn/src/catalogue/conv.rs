//! Convolutions, as im2col and a matmul.

use anyhow::{Context, Result, ensure};
use mila_core::lazy::{LazyTensor, Window};
use mila_core::{Device, Shape};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::macros::formulas;
use super::norms::per_channel;
use super::padding::PaddingMode;
use super::sizes::{Sizes, positions, spatial, windows};
use crate::{Formula, Init, Module, Parameter, Trace, config, limits};

/// The padding of a convolution. In Rust it converts from a number or an array.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "snake_case",
    expecting = "expected \"same\", \"valid\", a whole number or a list of them"
)]
#[non_exhaustive]
pub enum ConvPadding {
    /// None.
    #[default]
    Valid,
    /// What keeps the input's size, at a stride of 1.
    Same,
    /// This much on both sides of each axis.
    #[serde(untagged)]
    Sizes(Sizes),
}

impl<S: Into<Sizes>> From<S> for ConvPadding {
    fn from(sizes: S) -> Self {
        Self::Sizes(sizes.into())
    }
}

/// The settings of a `Conv1d`, a `Conv2d` or a `Conv3d`.
#[config(new(in_channels, out_channels, kernel_size))]
#[derive(JsonSchema)]
pub struct ConvConfig {
    /// The input's channels.
    pub in_channels: usize,
    /// The output's channels.
    pub out_channels: usize,
    /// The taps along each axis.
    #[config(into)]
    pub kernel_size: Sizes,
    /// How far the kernel moves at a time.
    #[config(into, default = 1.into())]
    pub stride: Sizes,
    /// What is added on both sides of each axis.
    #[config(into)]
    pub padding: ConvPadding,
    /// How far apart the taps are.
    #[config(into, default = 1.into())]
    pub dilation: Sizes,
    /// The groups of channels, each of which sees only its own.
    #[config(default = 1)]
    pub groups: usize,
    /// Whether there is a bias.
    #[config(default = true)]
    pub bias: bool,
    /// What the padding holds.
    pub padding_mode: PaddingMode,
}

/// The settings of a `ConvTranspose1d`, a `ConvTranspose2d` or a `ConvTranspose3d`.
#[config(new(in_channels, out_channels, kernel_size))]
#[derive(JsonSchema)]
pub struct ConvTransposeConfig {
    /// The input's channels.
    pub in_channels: usize,
    /// The output's channels.
    pub out_channels: usize,
    /// The taps along each axis.
    #[config(into)]
    pub kernel_size: Sizes,
    /// How far the kernel moves in the output, for each element of the input.
    #[config(into, default = 1.into())]
    pub stride: Sizes,
    /// What is cut off both sides of each axis of the output.
    #[config(into)]
    pub padding: Sizes,
    /// What is then added at the end of each.
    #[config(into)]
    pub output_padding: Sizes,
    /// How far apart the taps are.
    #[config(into, default = 1.into())]
    pub dilation: Sizes,
    /// The groups of channels, each of which sees only its own.
    #[config(default = 1)]
    pub groups: usize,
    /// Whether there is a bias.
    #[config(default = true)]
    pub bias: bool,
}

/// The input and output channels of one group.
fn per_group(in_channels: usize, out_channels: usize, groups: usize) -> Result<[usize; 2]> {
    limits::sizes(&[("in_channels", in_channels), ("out_channels", out_channels), ("groups", groups)])?;
    ensure!(
        in_channels.is_multiple_of(groups) && out_channels.is_multiple_of(groups),
        "`groups` must divide `in_channels` and `out_channels`, got {groups}, {in_channels} and {out_channels}"
    );
    Ok([in_channels / groups, out_channels / groups])
}

/// A weight of `matrices` that state dicts have as `saved`, and a bias if there are `biases`. Both start as PyTorch's do.
fn parameters(
    matrices: [usize; 3],
    saved: Shape,
    is_transposed: bool,
    biases: Option<usize>,
    device: &Device,
) -> Result<(Parameter, Option<Parameter>)> {
    let init = Init::Uniform { bound: (saved.with_size(0, 1).elements() as f64).sqrt().recip() };
    let weight = Parameter::new(matrices, init, device).quantizable().saved_as(saved, is_transposed)?;
    Ok((weight, biases.map(|count| Parameter::new([count], init, device).quantizable())))
}

/// What `convolve` gives for `x` as a batch of `channels`, which it need not be.
fn batched<const D: usize>(
    x: &LazyTensor,
    channels: usize,
    convolve: impl FnOnce(&LazyTensor) -> Result<LazyTensor>,
) -> Result<LazyTensor> {
    let shape = x.shape();
    spatial::<D>(&shape)?;
    let given = shape[shape.len() - D - 1];
    ensure!(given == channels, "that has {given} channels, and `in_channels` is {channels}");
    if shape.len() == D + 2 { convolve(x) } else { convolve(&x.unsqueeze(0)?)?.squeeze(0) }
}

fn with_bias(y: LazyTensor, bias: &Option<Parameter>, trace: &Trace) -> Result<LazyTensor> {
    let Some(bias) = bias else { return Ok(y) };
    &y + per_channel(&trace.parameter(bias)?, &y)?
}

/// A convolution over `D` axes, which as in PyTorch does not flip its kernel.
///
/// # Shapes
///
/// - input: `[batch, in_channels, ..]`, with or without the batch
/// - output: `[batch, out_channels, ..]`
/// - `weight`: `[groups, out_channels / groups, in_channels / groups * taps]`. In a state dict and in `set_weights` it
///   is PyTorch's `[out_channels, in_channels / groups, ..]`.
#[derive(Clone, Debug, Module)]
#[module(kind = ["conv1d", "conv2d", "conv3d"][D - 1])]
pub struct Conv<const D: usize> {
    weight: Parameter,
    bias: Option<Parameter>,
    config: ConvConfig,
    #[module(skip)]
    windows: [Window; D],
}

impl<const D: usize> Formula for Conv<D> {
    type Config = ConvConfig;

    fn declare(config: ConvConfig, device: &Device) -> Result<Self> {
        let ConvConfig { in_channels, out_channels, groups, .. } = config;
        let [inputs, outputs] = per_group(in_channels, out_channels, groups)?;
        let padding = if let ConvPadding::Sizes(sizes) = &config.padding { sizes } else { &Sizes::All(0) };
        let mut windows = windows::<D>(&config.kernel_size, &config.stride, padding, &config.dilation)?;
        for window in windows.iter_mut().filter(|_| config.padding == ConvPadding::Same) {
            ensure!(window.stride == 1, "a `padding` of \"same\" needs a `stride` of 1; give it as a number");
            window.padding = [(window.span() - 1) / 2, window.span() / 2].map(|side| side as isize);
        }
        let saved = Shape::joined(&[&[out_channels, inputs], &windows.map(|window| window.size)])?;
        let fan_in = saved.with_size(0, 1).elements();
        let biases = config.bias.then_some(out_channels);
        let (weight, bias) = parameters([groups, outputs, fan_in], saved, false, biases, device)?;
        Ok(Self { weight, bias, config, windows })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let ConvConfig { in_channels, groups, padding_mode, .. } = self.config;
        batched::<D>(x, in_channels, |x| {
            let mut x = x.clone();
            let mut windows = self.windows;
            for (axis, window) in (2..).zip(&mut windows).filter(|_| padding_mode != PaddingMode::Zeros) {
                x = padding_mode.pad(&x, axis, std::mem::take(&mut window.padding))?;
            }
            let size = positions(&windows, spatial(&x.shape())?)?;
            let columns =
                x.unfold(&windows, 0.0)?.unflatten(1, &[groups, in_channels / groups])?.flatten(2, 3)?;
            let y = trace.project(&self.weight, &columns)?.flatten(1, 2)?;
            with_bias(y, &self.bias, trace)?.unflatten(-1, &size)
        })
    }
}

/// A transposed convolution over `D` axes: the gradient of a convolution by its input.
///
/// # Shapes
///
/// - input: `[batch, in_channels, ..]`, with or without the batch
/// - output: `[batch, out_channels, ..]`
/// - `weight`: `[groups, out_channels / groups * taps, in_channels / groups]`. In a state dict and in `set_weights` it
///   is PyTorch's `[in_channels, out_channels / groups, ..]`.
#[derive(Clone, Debug, Module)]
#[module(kind = ["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"][D - 1])]
pub struct ConvTranspose<const D: usize> {
    weight: Parameter,
    bias: Option<Parameter>,
    config: ConvTransposeConfig,
    /// They slide over the output. Its padding has been taken off theirs.
    #[module(skip)]
    windows: [Window; D],
}

impl<const D: usize> Formula for ConvTranspose<D> {
    type Config = ConvTransposeConfig;

    fn declare(config: ConvTransposeConfig, device: &Device) -> Result<Self> {
        let ConvTransposeConfig { in_channels, out_channels, groups, .. } = config;
        let [inputs, outputs] = per_group(in_channels, out_channels, groups)?;
        let mut windows =
            windows::<D>(&config.kernel_size, &config.stride, &config.padding, &config.dilation)?;
        for (window, extra) in windows.iter_mut().zip(config.output_padding.or_zero::<D>("output_padding")?) {
            ensure!(
                extra < window.stride.max(window.dilation),
                "`output_padding` must be below `stride` or `dilation`, got {extra}"
            );
            window.padding[1] -= extra as isize;
        }
        let saved = Shape::joined(&[&[in_channels, outputs], &windows.map(|window| window.size)])?;
        let fan_out = saved.with_size(0, 1).elements();
        let biases = config.bias.then_some(out_channels);
        let (weight, bias) = parameters([groups, fan_out, inputs], saved, true, biases, device)?;
        Ok(Self { weight, bias, config, windows })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let ConvTransposeConfig { in_channels, out_channels, groups, .. } = self.config;
        batched::<D>(x, in_channels, |x| {
            let mut size = spatial::<D>(&x.shape())?;
            for (length, window) in size.iter_mut().zip(&self.windows) {
                let whole = (*length - 1).saturating_mul(window.stride).saturating_add(window.span());
                let cut =
                    whole.checked_add_signed(-window.padding[0] - window.padding[1]).filter(|&cut| cut > 0);
                *length =
                    cut.with_context(|| format!("the `padding` leaves nothing of an output of {whole}"))?;
            }
            let columns = x.flatten(2, -1)?.unflatten(1, &[groups, in_channels / groups])?;
            let spread = trace.project(&self.weight, &columns)?.flatten(1, 2)?;
            let taps = spread.size(1)? / out_channels;
            with_bias(
                spread.unflatten(1, &[out_channels, taps])?.fold(&self.windows, &size)?,
                &self.bias,
                trace,
            )
        })
    }
}

/// The settings of an `Unfold`.
#[config(new(kernel_size))]
#[derive(JsonSchema)]
pub struct UnfoldConfig {
    /// The size of a patch.
    #[config(into)]
    pub kernel_size: Sizes,
    /// How far apart a patch's elements are.
    #[config(into, default = 1.into())]
    pub dilation: Sizes,
    /// The zeros on both sides of each axis.
    #[config(into)]
    pub padding: Sizes,
    /// How far apart the patches are.
    #[config(into, default = 1.into())]
    pub stride: Sizes,
}

/// The settings of a `Fold`.
#[config(new(output_size, kernel_size))]
#[derive(JsonSchema)]
pub struct FoldConfig {
    /// The output's height and width.
    #[config(into)]
    pub output_size: Sizes,
    /// The size of a patch.
    #[config(into)]
    pub kernel_size: Sizes,
    /// How far apart a patch's elements are.
    #[config(into, default = 1.into())]
    pub dilation: Sizes,
    /// What is cut off both sides of each axis.
    #[config(into)]
    pub padding: Sizes,
    /// How far apart the patches are.
    #[config(into, default = 1.into())]
    pub stride: Sizes,
}

formulas! {
    /// The patches of an image: `[batch, channels, height, width]` gives `[batch, channels * taps, patches]`.
    Unfold(UnfoldConfig { ref kernel_size, ref dilation, ref padding, ref stride })
        where windows::<2>(kernel_size, stride, padding, dilation)
        => |x| {
            spatial::<2>(&x.shape())?;
            x.unfold(&windows::<2>(kernel_size, stride, padding, dilation)?, 0.0)?.flatten(-3, -2)
        };

    /// Patches, added into an image: `[batch, channels * taps, patches]` gives `[batch, channels, height, width]`.
    Fold(FoldConfig { ref output_size, ref kernel_size, ref dilation, ref padding, ref stride })
        where windows::<2>(kernel_size, stride, padding, dilation).and(output_size.positive::<2>("output_size"))
        => |x| {
            let windows = windows::<2>(kernel_size, stride, padding, dilation)?;
            let taps = windows[0].size * windows[1].size;
            x.unflatten(-2, &[x.size(-2)? / taps, taps])?.fold(&windows, &output_size.positive::<2>("output_size")?)
        };
}
