//! Resizing by interpolation, one axis at a time.

use anyhow::{Result, bail, ensure};
use mila_core::lazy::LazyTensor;
use mila_core::{DType, Device};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pooling::{Pooled, adaptive};
use super::sizes::Sizes;
use crate::{Formula, Module, Trace, config, limits};

/// How an `Upsample` interpolates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum UpsampleMode {
    /// The element in which an output starts.
    #[default]
    Nearest,
    /// The element in which an output has its centre.
    NearestExact,
    /// Linearly, along one axis.
    Linear,
    /// Linearly, along two axes.
    Bilinear,
    /// Linearly, along three axes.
    Trilinear,
    /// By cubic convolution, along two axes.
    Bicubic,
    /// The mean of the elements that an output covers.
    Area,
}

/// The settings of an `Upsample`. It takes either `size` or `scale_factor`.
#[config]
#[derive(JsonSchema)]
pub struct UpsampleConfig {
    /// The output's size along each spatial axis.
    #[config(into)]
    pub size: Option<Sizes>,
    /// What each spatial size is multiplied by, and then rounded down.
    #[config(into)]
    pub scale_factor: Option<Sizes<f64>>,
    /// How it interpolates.
    pub mode: UpsampleMode,
    /// In the linear and cubic modes, whether the centres of the first and last elements stay in place.
    pub align_corners: bool,
    /// Whether the scale is taken from the rounded sizes, rather than from `scale_factor`.
    pub recompute_scale_factor: bool,
}

const ONE_SIZE: &str = "give one of `size` and `scale_factor`";

/// The parameter of PyTorch's cubic kernel.
const CUBIC_A: f64 = -0.75;

impl UpsampleMode {
    /// The spatial axes that it takes, if it blends neighbours.
    fn blended_axes(self) -> Option<usize> {
        match self {
            Self::Linear => Some(1),
            Self::Bilinear | Self::Bicubic => Some(2),
            Self::Trilinear => Some(3),
            Self::Nearest | Self::NearestExact | Self::Area => None,
        }
    }
}

/// The cubic kernel at a `distance` of up to 1 if it `is_near`, and else of 1 to 2.
fn cubic(distance: &LazyTensor, is_near: bool) -> Result<LazyTensor> {
    let a = CUBIC_A;
    let [first, rest @ ..] =
        if is_near { [a + 2.0, -a - 3.0, 0.0, 1.0] } else { [a, -5.0 * a, 8.0 * a, -4.0 * a] };
    rest[1..].iter().try_fold(((distance * first)? + rest[0])?, |sum, &next| (sum * distance)? + next)
}

impl UpsampleConfig {
    /// For the spatial `axis` of `axes`, which has `length`: the outputs, and how far apart they lie in the input.
    fn grid(&self, axis: usize, axes: usize, length: usize) -> Result<(usize, f64)> {
        let (outputs, factor) = match (&self.size, &self.scale_factor) {
            (Some(size), _) => (size.along(axis, axes, "size")?, None),
            (_, Some(factors)) => {
                let factor = factors.along(axis, axes, "scale_factor")?;
                ((length as f64 * factor) as usize, Some(factor).filter(|_| !self.recompute_scale_factor))
            }
            _ => bail!(ONE_SIZE),
        };
        limits::sizes(&[("size", outputs)])?;
        let is_linear = self.mode.blended_axes().is_some() && self.mode != UpsampleMode::Bicubic;
        let step = match factor {
            // PyTorch copies such an axis, whatever its `scale_factor`.
            _ if is_linear && outputs == length => 1.0,
            _ if self.align_corners => (length - 1) as f64 / (outputs - 1).max(1) as f64,
            Some(factor) => factor.recip(),
            None => length as f64 / outputs as f64,
        };
        Ok((outputs, step))
    }

    /// With a `scale_factor`, the most inputs to an output along the negative `axis`, at any length. A shorter input can
    /// have more than that of the build, and must not need more memory.
    fn widest_area(&self, x: &LazyTensor, axis: isize) -> Result<usize> {
        let Some(factors) = &self.scale_factor else { return Ok(0) };
        let axes = x.shape().len() - 2;
        Ok((2.0 / factors.along(axes - axis.unsigned_abs(), axes, "scale_factor")?).ceil() as usize)
    }

    /// `x`, resized along the negative `axis` to `outputs` that lie `step` apart.
    fn resize(&self, x: &LazyTensor, axis: isize, outputs: usize, step: f64) -> Result<LazyTensor> {
        let last = x.size(axis)? as i32 - 1;
        let pick = |places: &LazyTensor| x.index_select(axis, &places.clamp(0, last)?);
        let weigh = |places: LazyTensor, weights: LazyTensor| {
            pick(&places)? * (axis..-1).try_fold(weights, |weights, _| weights.unsqueeze(-1))?
        };
        let indices = LazyTensor::arange(outputs, x.device())?;
        let centres = || match self.align_corners {
            true => indices.cast(x.dtype()) * step,
            false => ((indices.cast(x.dtype()) + 0.5)? * step)? - 0.5,
        };
        match self.mode {
            UpsampleMode::Area => adaptive(x, axis, outputs, self.widest_area(x, axis)?, Pooled::Mean),
            UpsampleMode::Nearest => pick(&(&indices * step)?.cast(DType::I32)),
            UpsampleMode::NearestExact => pick(&((&indices + 0.5)? * step)?.cast(DType::I32)),
            UpsampleMode::Bicubic => {
                // A centre is above -1, so this rounds down.
                let centres = centres()?;
                let before = ((&centres + 1)?.cast(DType::I32) - 1)?;
                let past = (centres - &before)?;
                let term =
                    |tap: i32| weigh((&before + tap)?, cubic(&(&past - tap)?.abs(), matches!(tap, 0 | 1))?);
                (0..3).try_fold(term(-1)?, |sum, tap| sum + term(tap)?)
            }
            UpsampleMode::Linear | UpsampleMode::Bilinear | UpsampleMode::Trilinear => {
                let centres = centres()?.maximum(0)?;
                let before = centres.cast(DType::I32);
                let past = (centres - &before)?;
                weigh((&before + 1)?, past.clone())? + weigh(before, (1 - past)?)?
            }
        }
    }
}

/// Resizes the one to three spatial axes of `[batch, channels, ..]`.
#[derive(Clone, Debug, Module)]
pub struct Upsample {
    config: UpsampleConfig,
}

impl Formula for Upsample {
    type Config = UpsampleConfig;

    fn declare(config: UpsampleConfig, _: &Device) -> Result<Self> {
        ensure!(config.size.is_some() != config.scale_factor.is_some(), ONE_SIZE);
        let blends = config.mode.blended_axes().is_some();
        ensure!(blends || !config.align_corners, "`align_corners` is only for the linear and cubic modes");
        Ok(Self { config })
    }

    fn forward(&self, x: &LazyTensor, _: &Trace) -> Result<LazyTensor> {
        let shape = x.shape();
        ensure!((3..=5).contains(&shape.len()), "expected [batch, channels], and then 1 to 3 spatial axes");
        let axes = shape.len() - 2;
        let wanted = self.config.mode.blended_axes().unwrap_or(axes);
        ensure!(axes == wanted, "that has {axes} spatial axes, and this `mode` is for {wanted}");
        (0..axes).rev().try_fold(x.clone(), |x, axis| {
            let (outputs, step) = self.config.grid(axis, axes, shape[2 + axis])?;
            self.config.resize(&x, axis as isize - axes as isize, outputs, step)
        })
    }
}
