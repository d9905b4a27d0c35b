//! Norms of `[batch, channels, ..]`.

use anyhow::{Result, ensure};
use mila_core::lazy::LazyTensor;
use mila_core::{DType, Device, Mode, Shape};
use schemars::JsonSchema;

use crate::{Formula, Init, Module, Parameter, Trace, Visitor, config, limits};

fn expect_channels(x: &LazyTensor, channels: usize) -> Result<()> {
    ensure!(
        x.shape().get(1) == Some(&channels),
        "expected [batch, {channels}, ..], with the channels along axis 1"
    );
    Ok(())
}

/// A vector with an element for each channel of `x`, shaped to broadcast against it.
pub(super) fn per_channel(vector: &LazyTensor, x: &LazyTensor) -> Result<LazyTensor> {
    let channels = vector.size(0)?;
    expect_channels(x, channels)?;
    vector.reshape(Shape::try_from(&[1; 6][..x.shape().len()])?.with_size(1, channels))
}

/// `x` as `[batch, channels, length]`.
fn by_channel(x: &LazyTensor, channels: usize) -> Result<LazyTensor> {
    expect_channels(x, channels)?;
    x.unsqueeze(-1)?.flatten(2, -1)
}

/// The mean and the biased variance over `axes`.
fn moments(x: &LazyTensor, axes: &[isize]) -> Result<[LazyTensor; 2]> {
    let mean = x.mean_over(axes)?;
    // The variance is least at the mean, so no gradient flows that way.
    let variance = (x - mean.detach())?.square().mean_over(axes)?;
    Ok([mean, variance])
}

/// A vector of ones and one of zeros, each if it is wanted.
fn ones_and_zeros([ones, zeros]: [bool; 2], channels: usize, device: &Device) -> [Option<Parameter>; 2] {
    [(ones, Init::ONES), (zeros, Init::ZEROS)]
        .map(|(is_wanted, init)| is_wanted.then(|| Parameter::new([channels], init, device)))
}

/// `x` by its `mean` and `variance`, and then by the weight and the bias if there are any, whose channels get `shape`.
fn normalized(
    x: &LazyTensor,
    [mean, variance]: [LazyTensor; 2],
    eps: f64,
    pair: [&Option<Parameter>; 2],
    shape: &[usize],
    trace: &Trace,
) -> Result<LazyTensor> {
    let scale = (variance + eps)?.rsqrt()?;
    let [Some(weight), bias] = pair else { return (x - mean)? * scale };
    let shaped = |parameter| trace.parameter(parameter)?.unsqueeze(1)?.unflatten(0, shape);
    let scaled = ((x - mean)? * (scale * shaped(weight)?)?)?;
    let Some(bias) = bias else { return Ok(scaled) };
    scaled + shaped(bias)?
}

/// The settings of a `BatchNorm`.
#[config(new(num_features))]
#[derive(JsonSchema)]
pub struct BatchNormConfig {
    /// The channels.
    pub num_features: usize,
    /// What is added to the variance.
    #[config(default = 1e-5)]
    pub eps: f64,
    /// The share of each batch in the running statistics. With `null`, all batches count alike.
    #[config(default = Some(0.1))]
    pub momentum: Option<f64>,
    /// Whether it has a `weight` and a `bias`.
    #[config(default = true)]
    pub affine: bool,
    /// Without it, an `affine` norm has only the `weight`.
    #[config(default = true)]
    pub bias: bool,
    /// Whether it keeps running statistics, and uses those outside training.
    #[config(default = true)]
    pub track_running_stats: bool,
}

/// The settings of an `InstanceNorm`.
#[config(new(num_features))]
#[derive(JsonSchema)]
pub struct InstanceNormConfig {
    /// The channels.
    pub num_features: usize,
    /// What is added to the variance.
    #[config(default = 1e-5)]
    pub eps: f64,
    /// The share of each batch in the running statistics.
    #[config(default = 0.1)]
    pub momentum: f64,
    /// Whether it has a `weight` and a `bias`.
    pub affine: bool,
    /// Without it, an `affine` norm has only the `weight`.
    #[config(default = true)]
    pub bias: bool,
    /// Whether it keeps running statistics, and uses those outside training.
    pub track_running_stats: bool,
}

/// Normalizes each channel over the batch and all other axes: PyTorch's `BatchNorm1d`, `2d` and `3d`.
///
/// A training step uses the statistics of its micro-batch, and adds them to the buffers `running_mean` and
/// `running_var`, which all other passes use. See Ioffe and Szegedy, 2015, "Batch Normalization" (arXiv:1502.03167).
#[derive(Clone, Debug, Module)]
pub struct BatchNorm {
    weight: Option<Parameter>,
    bias: Option<Parameter>,
    #[module(buffer)]
    running_mean: Option<Parameter>,
    #[module(buffer)]
    running_var: Option<Parameter>,
    #[module(buffer)]
    num_batches_tracked: Option<Parameter>,
    config: BatchNormConfig,
}

impl BatchNorm {
    /// Normalizes over `axes` of `[batch, channels, length]`.
    fn normalize(&self, input: &LazyTensor, axes: &[isize], trace: &Trace) -> Result<LazyTensor> {
        let x = by_channel(input, self.config.num_features)?;
        let mut statistics = moments(&x, axes)?;
        let count = x.shape().elements() / statistics[0].shape().elements();
        let uses_own = trace.mode() == Mode::Training || self.running_mean.is_none();
        ensure!(count > 1 || !uses_own, "a single value has no variance; give each channel more than one");
        if let (Some(mean), Some(variance), Some(batches)) =
            (&self.running_mean, &self.running_var, &self.num_batches_tracked)
        {
            let seen = (trace.parameter(batches)? + 1)?;
            // As in PyTorch, an instance norm has the count, but leaves it as it is.
            if axes.contains(&0) {
                trace.update(batches, &seen)?;
            }
            let unbiased = count as f64 / (count as f64 - 1.0);
            for ((own, buffer), correction) in
                statistics.iter_mut().zip([mean, variance]).zip([1.0, unbiased])
            {
                let running = trace.parameter(buffer)?;
                let change = ((own.mean(0)?.squeeze(-1)? * correction)? - &running)?;
                let step =
                    self.config.momentum.map_or_else(|| &change / &seen, |momentum| &change * momentum)?;
                trace.update(buffer, &(&running + step)?)?;
                *own = trace.if_training(own, &per_channel(&running, &x)?)?;
            }
        }
        let BatchNormConfig { num_features, eps, .. } = self.config;
        normalized(&x, statistics, eps, [&self.weight, &self.bias], &[num_features], trace)?
            .reshape(input.shape())
    }
}

impl Formula for BatchNorm {
    type Config = BatchNormConfig;

    fn declare(config: BatchNormConfig, device: &Device) -> Result<Self> {
        let BatchNormConfig { num_features, eps, momentum, affine, bias, track_running_stats } = config;
        limits::sizes(&[("num_features", num_features)])?;
        limits::positive(&[("eps", eps)])?;
        ensure!((0.0..=1.0).contains(&momentum.unwrap_or(0.0)), "`momentum` must be from 0 to 1");
        let [weight, bias] = ones_and_zeros([affine, affine && bias], num_features, device);
        let [running_var, running_mean] = ones_and_zeros([track_running_stats; 2], num_features, device);
        let num_batches_tracked =
            track_running_stats.then(|| Parameter::of_dtype([], DType::I32, Init::ZEROS, device));
        Ok(Self { weight, bias, running_mean, running_var, num_batches_tracked, config })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        self.normalize(x, &[0, 2], trace)
    }
}

/// Normalizes each channel of each example over the other axes: PyTorch's `InstanceNorm1d`, `2d` and `3d`.
#[derive(Clone, Debug)]
pub struct InstanceNorm(BatchNorm);

impl Module for InstanceNorm {
    fn kind(&self) -> &'static str {
        "instance_norm"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.0.visit(visitor);
    }
}

impl Formula for InstanceNorm {
    type Config = InstanceNormConfig;

    fn declare(config: InstanceNormConfig, device: &Device) -> Result<Self> {
        let InstanceNormConfig { num_features, eps, momentum, affine, bias, track_running_stats } = config;
        let config = BatchNormConfig {
            num_features,
            eps,
            momentum: Some(momentum),
            affine,
            bias,
            track_running_stats,
        };
        BatchNorm::declare(config, device).map(Self)
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        self.0.normalize(x, &[2], trace)
    }
}

/// The settings of a `GroupNorm`.
#[config(new(num_groups, num_channels))]
#[derive(JsonSchema)]
pub struct GroupNormConfig {
    /// The groups that the channels are divided into.
    pub num_groups: usize,
    /// The channels.
    pub num_channels: usize,
    /// What is added to the variance.
    #[config(default = 1e-5)]
    pub eps: f64,
    /// Whether it has a `weight` and a `bias`.
    #[config(default = true)]
    pub affine: bool,
    /// Without it, an `affine` norm has only the `weight`.
    #[config(default = true)]
    pub bias: bool,
}

/// Normalizes each group of channels of each example. See Wu and He, 2018, "Group Normalization" (arXiv:1803.08494).
#[derive(Clone, Debug, Module)]
pub struct GroupNorm {
    weight: Option<Parameter>,
    bias: Option<Parameter>,
    config: GroupNormConfig,
}

impl Formula for GroupNorm {
    type Config = GroupNormConfig;

    fn declare(config: GroupNormConfig, device: &Device) -> Result<Self> {
        let GroupNormConfig { num_groups, num_channels, eps, affine, bias } = config;
        limits::sizes(&[("num_groups", num_groups), ("num_channels", num_channels)])?;
        limits::positive(&[("eps", eps)])?;
        ensure!(
            num_channels.is_multiple_of(num_groups),
            "`num_groups` must divide the {num_channels} channels, got {num_groups}"
        );
        let [weight, bias] = ones_and_zeros([affine, affine && bias], num_channels, device);
        Ok(Self { weight, bias, config })
    }

    fn forward(&self, input: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let GroupNormConfig { num_groups, num_channels, eps, .. } = self.config;
        let groups = [num_groups, num_channels / num_groups];
        let x = by_channel(input, num_channels)?.unflatten(1, &groups)?;
        normalized(&x, moments(&x, &[2, 3])?, eps, [&self.weight, &self.bias], &groups, trace)?
            .reshape(input.shape())
    }
}
