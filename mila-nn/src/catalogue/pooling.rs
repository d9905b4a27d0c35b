//! Pooling over the last one to three axes of `[batch, channels, ..]`, of which the batch may be left out.

use anyhow::{Result, ensure};
use mila_core::Shape;
use mila_core::lazy::{LazyTensor, Window};
use schemars::JsonSchema;

use super::macros::formulas;
use super::sizes::{Sizes, positions, spatial, windows};
use crate::{config, limits};

/// The settings of a `MaxPool1d`, a `MaxPool2d` or a `MaxPool3d`.
#[config(new(kernel_size))]
#[derive(JsonSchema)]
pub struct MaxPoolConfig {
    /// The size of a window.
    #[config(into)]
    pub kernel_size: Sizes,
    /// How far it moves at a time. The default is its size.
    #[config(into)]
    pub stride: Option<Sizes>,
    /// How far it may reach past both ends of each axis.
    #[config(into)]
    pub padding: Sizes,
    /// How far apart its elements are.
    #[config(into, default = 1.into())]
    pub dilation: Sizes,
    /// Whether a last window that is cut short counts too.
    pub ceil_mode: bool,
}

/// The settings of an `AvgPool1d`, an `AvgPool2d` or an `AvgPool3d`.
#[config(new(kernel_size))]
#[derive(JsonSchema)]
pub struct AvgPoolConfig {
    /// The size of a window.
    #[config(into)]
    pub kernel_size: Sizes,
    /// How far it moves at a time. The default is its size.
    #[config(into)]
    pub stride: Option<Sizes>,
    /// The zeros on both sides of each axis.
    #[config(into)]
    pub padding: Sizes,
    /// Whether a last window that is cut short counts too.
    pub ceil_mode: bool,
    /// Whether the padding counts in the mean.
    #[config(default = true)]
    pub count_include_pad: bool,
    /// What each sum is divided by, in place of its count.
    pub divisor_override: Option<usize>,
}

/// The settings of an adaptive pool.
#[config(new(output_size))]
#[derive(JsonSchema)]
pub struct AdaptivePoolConfig {
    /// The output's size along each axis. `null` is the input's.
    #[config(into, default = Sizes::All(Some(0)))]
    pub output_size: Sizes<Option<usize>>,
}

/// The windows of a pool, none of which is all padding.
fn pool_windows<const D: usize>(
    kernel_size: &Sizes,
    stride: &Option<Sizes>,
    padding: &Sizes,
    dilation: &Sizes,
) -> Result<[Window; D]> {
    let windows = windows::<D>(kernel_size, stride.as_ref().unwrap_or(kernel_size), padding, dilation)?;
    let fits = windows.iter().all(|window| window.padding[0] as usize <= window.size / 2);
    ensure!(fits, "`padding` must be at most half of `kernel_size`");
    Ok(windows)
}

/// With more padding after each axis, so that there is room for a last window that starts before the end of `size`.
fn rounded_up<const D: usize>(mut windows: [Window; D], size: [usize; D]) -> [Window; D] {
    for (window, length) in windows.iter_mut().zip(size) {
        let end = length as isize + window.padding[0];
        let room = end + window.padding[1] - window.span() as isize;
        let extra = (-room).rem_euclid(window.stride as isize);
        if room + extra < end {
            window.padding[1] += extra;
        }
    }
    windows
}

/// For each of the `windows` over `size`, how many of its elements are in the input or in its `counted` padding.
fn counts<const D: usize>(
    like: &LazyTensor,
    mut size: [usize; D],
    mut windows: [Window; D],
    counted: [isize; D],
) -> Result<LazyTensor> {
    for ((length, window), padding) in size.iter_mut().zip(&mut windows).zip(counted) {
        *length += 2 * padding as usize;
        window.padding = window.padding.map(|side| side - padding);
    }
    LazyTensor::full(1.0, Shape::from(size), like.dtype(), like.device()).unfold(&windows, 0.0)?.sum(-2)
}

/// What an adaptive pool takes of each window.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pooled {
    Max,
    Mean,
}

/// Pools the negative `axis` down to `outputs`. Output `i` covers `i * length / outputs` to `(i + 1) * length / outputs`,
/// both rounded outwards. The steps have room for at least `widest` inputs to an output.
pub(super) fn adaptive(
    x: &LazyTensor,
    axis: isize,
    outputs: usize,
    widest: usize,
    pooled: Pooled,
) -> Result<LazyTensor> {
    let length = x.size(axis)?;
    ensure!(
        (length + 1).saturating_mul(outputs) <= i32::MAX as usize,
        "can't pool {length} elements into {outputs}"
    );
    let scaled = (LazyTensor::arange(outputs, x.device())?.unsqueeze(1)? * length as i32)?;
    let start = (&scaled / outputs as i32)?;
    let end = ((scaled + (length + outputs - 1) as i32)? / outputs as i32)?;
    // `[outputs, longest]`, in which a shorter window repeats its last element.
    let places = (&start + LazyTensor::arange(length.div_ceil(outputs).max(widest) + 1, x.device())?)?;
    let picked = x.index_select(axis, &places.minimum((&end - 1)?)?)?;
    if pooled == Pooled::Max {
        return picked.max(axis);
    }
    let aligned = |table: LazyTensor| (axis..-1).try_fold(table, |table, _| table.unsqueeze(-1));
    let total = aligned(places.lt(&end)?)?.where_(picked, 0)?.sum_over(&[axis])?;
    (total / aligned((end - start)?)?)?.squeeze(axis)
}

fn output_sizes<const D: usize>(output_size: &Sizes<Option<usize>>) -> Result<[Option<usize>; D]> {
    let mut sizes = [None; D];
    for (axis, size) in sizes.iter_mut().enumerate() {
        *size = output_size.along(axis, D, "output_size")?;
        limits::sizes(&[("output_size", size.unwrap_or(1))])?;
    }
    Ok(sizes)
}

fn adaptive_pool<const D: usize>(
    x: &LazyTensor,
    sizes: [Option<usize>; D],
    pooled: Pooled,
) -> Result<LazyTensor> {
    spatial::<D>(&x.shape())?;
    if sizes == [Some(1); D] {
        let all = x.flatten(-(D as isize), -1)?;
        return if pooled == Pooled::Max { all.max(-1) } else { all.mean(-1) }?
            .unsqueeze(-1)?
            .unflatten(-1, &[1; D]);
    }
    // With the last axis first, the first of equal maxima is the one that PyTorch picks.
    let mut axes = (-(D as isize)..0).zip(sizes).rev();
    axes.try_fold(x.clone(), |x, (axis, size)| {
        size.map_or(Ok(x.clone()), |size| adaptive(&x, axis, size, 0, pooled))
    })
}

formulas! {
    /// The largest element of each window over the last `D` axes.
    #[module(kind = ["max_pool1d", "max_pool2d", "max_pool3d"][D - 1])]
    MaxPool<D>(MaxPoolConfig { ref kernel_size, ref stride, ref padding, ref dilation, ceil_mode })
        where pool_windows::<D>(kernel_size, stride, padding, dilation)
        => |x| {
            let windows = pool_windows::<D>(kernel_size, stride, padding, dilation)?;
            let input = spatial(&x.shape())?;
            let windows = if ceil_mode { rounded_up(windows, input) } else { windows };
            let largest = x.flatten(-(D as isize), -1)?.gather(-1, &x.argmax_windows(&windows)?)?;
            largest.unflatten(-1, &positions(&windows, input)?)
        };

    /// The mean of each window over the last `D` axes.
    #[module(kind = ["avg_pool1d", "avg_pool2d", "avg_pool3d"][D - 1])]
    AvgPool<D>(AvgPoolConfig { ref kernel_size, ref stride, ref padding, ceil_mode, count_include_pad, divisor_override })
        where pool_windows::<D>(kernel_size, stride, padding, &1.into())
            .and(limits::sizes(&[("divisor_override", divisor_override.unwrap_or(1))]))
        => |x| {
            let input = spatial(&x.shape())?;
            let windows = pool_windows::<D>(kernel_size, stride, padding, &1.into())?;
            let counted = windows.map(|window| if count_include_pad { window.padding[0] } else { 0 });
            let windows = if ceil_mode { rounded_up(windows, input) } else { windows };
            let taps = x.unfold(&windows, 0.0)?;
            let mean = match divisor_override {
                Some(divisor) => taps.sum(-2)? / divisor as f64,
                None if count_include_pad && !ceil_mode => taps.mean(-2),
                None => taps.sum(-2)? / counts(x, input, windows, counted)?,
            };
            mean?.unflatten(-1, &positions(&windows, input)?)
        };

    /// The largest element of each window over the last `D` axes, which are cut to give `output_size`.
    #[module(kind = ["adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"][D - 1])]
    AdaptiveMaxPool<D>(AdaptivePoolConfig { ref output_size }) where output_sizes::<D>(output_size)
        => |x| adaptive_pool(x, output_sizes::<D>(output_size)?, Pooled::Max);

    /// The mean of each window over the last `D` axes, which are cut to give `output_size`.
    #[module(kind = ["adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"][D - 1])]
    AdaptiveAvgPool<D>(AdaptivePoolConfig { ref output_size }) where output_sizes::<D>(output_size)
        => |x| adaptive_pool(x, output_sizes::<D>(output_size)?, Pooled::Mean);
}
