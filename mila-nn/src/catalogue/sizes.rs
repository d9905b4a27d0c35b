//! Settings that are given once for all axes, or for each.

use anyhow::{Result, ensure};
use mila_core::lazy::Window;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits;

/// A setting of each spatial axis. In JSON it is a number or a list, and in Rust it converts from a number or an array.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a number, or a list with one for each axis; sizes are whole, and 0 or more"
)]
#[schemars(inline)]
#[non_exhaustive]
pub enum Sizes<T = usize> {
    /// The same for every axis.
    All(T),
    /// One for each axis, outermost first.
    Each(Vec<T>),
}

impl<T: Default> Default for Sizes<T> {
    fn default() -> Self {
        Self::All(T::default())
    }
}

macro_rules! conversions {
    ($($given:ty => $size:ty),*) => {$(
        impl From<$given> for Sizes<$size> {
            fn from(size: $given) -> Self {
                Self::All(size.into())
            }
        }

        impl<const AXES: usize> From<[$given; AXES]> for Sizes<$size> {
            fn from(sizes: [$given; AXES]) -> Self {
                Self::Each(sizes.map(Into::into).into())
            }
        }
    )*};
}
conversions!(usize => usize, f64 => f64, usize => Option<usize>, Option<usize> => Option<usize>);

impl<T: Copy> Sizes<T> {
    /// The value for `axis`, of `axes`. `key` is the setting's name.
    pub(super) fn along(&self, axis: usize, axes: usize, key: &str) -> Result<T> {
        match self {
            Self::All(size) => Ok(*size),
            Self::Each(sizes) => {
                ensure!(
                    sizes.len() == axes,
                    "`{key}` takes one number or a list of {axes}, got a list of {}",
                    sizes.len()
                );
                Ok(sizes[axis])
            }
        }
    }
}

impl Sizes {
    /// The value for each of `D` axes, which must be from 1 to 2^24.
    pub(super) fn positive<const D: usize>(&self, key: &str) -> Result<[usize; D]> {
        let sizes = self.or_zero(key)?;
        limits::sizes(&sizes.map(|size| (key, size)))?;
        Ok(sizes)
    }

    /// Like `positive`, and each may be 0.
    pub(super) fn or_zero<const D: usize>(&self, key: &str) -> Result<[usize; D]> {
        let mut sizes = [0; D];
        for (axis, size) in sizes.iter_mut().enumerate() {
            *size = self.along(axis, D, key)?;
            limits::sizes(&[(key, (*size).max(1))])?;
        }
        Ok(sizes)
    }
}

/// A window for each axis, from the settings that PyTorch gives these names.
pub(super) fn windows<const D: usize>(
    kernel_size: &Sizes,
    stride: &Sizes,
    padding: &Sizes,
    dilation: &Sizes,
) -> Result<[Window; D]> {
    let mut windows = kernel_size.positive::<D>("kernel_size")?.map(Window::new);
    let stride = stride.positive::<D>("stride")?;
    let padding = padding.or_zero::<D>("padding")?;
    let dilation = dilation.positive::<D>("dilation")?;
    for (axis, window) in windows.iter_mut().enumerate() {
        window.stride = stride[axis];
        window.padding = [padding[axis] as isize; 2];
        window.dilation = dilation[axis];
    }
    Ok(windows)
}

/// The last `D` sizes of `[batch, channels, ..]`, of which the batch may be left out.
pub(super) fn spatial<const D: usize>(shape: &[usize]) -> Result<[usize; D]> {
    ensure!(
        [D + 1, D + 2].contains(&shape.len()),
        "expected [batch, channels] or [channels], and then {D} spatial axes"
    );
    Ok(std::array::from_fn(|axis| shape[shape.len() - D + axis]))
}

/// The positions of the `windows` along each axis of `size`.
pub(super) fn positions<const D: usize>(windows: &[Window; D], mut size: [usize; D]) -> Result<[usize; D]> {
    for (window, length) in windows.iter().zip(&mut size) {
        *length = window.positions(*length)?;
    }
    Ok(size)
}
