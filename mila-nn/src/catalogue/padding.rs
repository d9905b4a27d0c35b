//! Padding the last axes.

use anyhow::{Result, ensure};
use mila_core::lazy::LazyTensor;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::macros::formulas;
use crate::config;

/// The settings of a `ZeroPad`, a `ReflectionPad`, a `ReplicationPad` or a `CircularPad`.
#[config(new(padding))]
#[derive(JsonSchema)]
pub struct PadConfig {
    /// How much goes before and after each axis, from the last backwards: `[left, right, top, bottom]` for an image. A
    /// negative number cuts some off.
    #[config(into)]
    pub padding: Vec<isize>,
}

/// The settings of a `ConstantPad`.
#[config(new(padding, value))]
#[derive(JsonSchema)]
pub struct ConstantPadConfig {
    /// How much goes before and after each axis, from the last backwards: `[left, right, top, bottom]` for an image. A
    /// negative number cuts some off.
    #[config(into)]
    pub padding: Vec<isize>,
    /// What it holds.
    pub value: f64,
}

/// What a convolution's padding holds. The examples pad `1 2 3` by two on each side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PaddingMode {
    /// `0 0 1 2 3 0 0`
    #[default]
    Zeros,
    /// `3 2 1 2 3 2 1`
    Reflect,
    /// `1 1 1 2 3 3 3`
    Replicate,
    /// `2 3 1 2 3 1 2`
    Circular,
}

impl PaddingMode {
    pub(super) fn pad(self, x: &LazyTensor, axis: isize, [before, after]: [isize; 2]) -> Result<LazyTensor> {
        let length = x.size(axis)? as isize;
        let padded = length + before + after;
        ensure!((1..=1 << 30).contains(&padded), "can't pad an axis of {length} by {before} and {after}");
        let most = before.max(after);
        let last = length as i32 - 1;
        let places = || LazyTensor::arange(padded as usize, x.device())? - before as i32;
        let sources = match self {
            Self::Zeros => return x.pad(axis, before, after, 0.0),
            Self::Replicate => places()?.clamp(0, last),
            Self::Reflect => {
                ensure!(
                    most < length,
                    "an axis of {length} can't be reflected by {most}; pad it by less than its size"
                );
                last - (last - places()?.abs())?.abs()
            }
            Self::Circular => {
                // It wraps around what is left after any cut.
                let start = -before.min(0) as i32;
                let kept = length + before.min(0) + after.min(0);
                ensure!(
                    most <= kept && kept > 0,
                    "an axis of {kept} can't be wrapped by {most}; pad it by at most its size"
                );
                ((places()? + (kept as i32 - start))? % kept as i32)? + start
            }
        };
        x.index_select(axis, &sources?)
    }
}

fn check(padding: &[isize]) -> Result<()> {
    ensure!(
        (2..=12).contains(&padding.len()) && padding.len().is_multiple_of(2),
        "`padding` takes two numbers for each axis, from the last backwards, as in [left, right, top, bottom]"
    );
    ensure!(padding.iter().all(|side| side.unsigned_abs() <= 1 << 24), "`padding` must be at most 16777216");
    Ok(())
}

/// `x`, after `pad` has had each axis and its two sides.
fn pad_each(
    x: &LazyTensor,
    padding: &[isize],
    pad: impl Fn(&LazyTensor, isize, [isize; 2]) -> Result<LazyTensor>,
) -> Result<LazyTensor> {
    (1..).zip(padding.as_chunks().0).try_fold(x.clone(), |x, (back, &sides)| pad(&x, -back, sides))
}

formulas! {
    /// Pads the last axes with `value`.
    ConstantPad(ConstantPadConfig { ref padding, value }) where check(padding)
        => |x| pad_each(x, padding, |x, axis, [before, after]| x.pad(axis, before, after, value));

    /// Pads the last axes with zeros.
    ZeroPad(PadConfig { ref padding }) where check(padding)
        => |x| pad_each(x, padding, |x, axis, sides| PaddingMode::Zeros.pad(x, axis, sides));

    /// Pads the last axes with their mirror images, without the element at the edge.
    ReflectionPad(PadConfig { ref padding }) where check(padding)
        => |x| pad_each(x, padding, |x, axis, sides| PaddingMode::Reflect.pad(x, axis, sides));

    /// Pads the last axes with the element at each edge.
    ReplicationPad(PadConfig { ref padding }) where check(padding)
        => |x| pad_each(x, padding, |x, axis, sides| PaddingMode::Replicate.pad(x, axis, sides));

    /// Pads the last axes with the elements at their other ends.
    CircularPad(PadConfig { ref padding }) where check(padding)
        => |x| pad_each(x, padding, |x, axis, sides| PaddingMode::Circular.pad(x, axis, sides));
}
