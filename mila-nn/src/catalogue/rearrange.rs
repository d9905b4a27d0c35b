//! Layers that only move elements.

use anyhow::{Result, bail, ensure};
use mila_core::Shape;
use mila_core::lazy::LazyTensor;
use schemars::JsonSchema;

use super::macros::formulas;
use crate::{config, limits};

/// The settings of a `PixelShuffle`.
#[config(new(upscale_factor))]
#[derive(JsonSchema)]
pub struct PixelShuffleConfig {
    /// What the height and the width are multiplied by.
    pub upscale_factor: usize,
}

/// The settings of a `PixelUnshuffle`.
#[config(new(downscale_factor))]
#[derive(JsonSchema)]
pub struct PixelUnshuffleConfig {
    /// What the height and the width are divided by.
    pub downscale_factor: usize,
}

/// The settings of an `Unflatten`.
#[config(new(dim, unflattened_size))]
#[derive(JsonSchema)]
pub struct UnflattenConfig {
    /// The axis that is split.
    #[config(default = 1)]
    pub dim: isize,
    /// The sizes that take its place. One may be -1, for what is left.
    #[config(into)]
    pub unflattened_size: Vec<isize>,
}

/// The outer sizes of images, and their channels, height and width.
fn images(shape: &Shape) -> Result<(&[usize], [usize; 3])> {
    let Some((outer, image)) = shape.split_last_chunk() else {
        bail!("expected [.., channels, height, width]")
    };
    Ok((outer, *image))
}

fn check_sizes(sizes: &[isize]) -> Result<()> {
    let is_valid = sizes.iter().all(|&size| size > 0 || size == -1)
        && sizes.iter().filter(|&&size| size < 0).count() < 2;
    ensure!(
        is_valid && (1..=6).contains(&sizes.len()),
        "`unflattened_size` takes 1 to 6 sizes above 0, of which one may be -1"
    );
    Ok(())
}

formulas! {
    /// Sub-pixel upsampling: `[.., channels * r * r, height, width]` gives `[.., channels, height * r, width * r]`.
    PixelShuffle(PixelShuffleConfig { upscale_factor: r }) where limits::sizes(&[("upscale_factor", r)]) => |x| {
        let shape = x.shape();
        let (outer, [channels, height, width]) = images(&shape)?;
        ensure!(channels.is_multiple_of(r * r), "the channels must be a multiple of {}", r * r);
        let blocks = x.reshape([shape.elements() / (r * r * height * width), r, r, height, width])?;
        blocks.permute(&[0, 3, 1, 4, 2])?.reshape(Shape::joined(&[outer, &[channels / (r * r), height * r, width * r]])?)
    };

    /// The reverse of a [`PixelShuffle`].
    PixelUnshuffle(PixelUnshuffleConfig { downscale_factor: r }) where limits::sizes(&[("downscale_factor", r)]) => |x| {
        let shape = x.shape();
        let (outer, [channels, height, width]) = images(&shape)?;
        ensure!(height.is_multiple_of(r) && width.is_multiple_of(r), "the height and the width must be multiples of {r}");
        let blocks = x.reshape([shape.elements() / (height * width), height / r, r, width / r, r])?;
        blocks.permute(&[0, 2, 4, 1, 3])?.reshape(Shape::joined(&[outer, &[channels * r * r, height / r, width / r]])?)
    };

    /// Splits one axis into several: `[batch, 784]` gives `[batch, 1, 28, 28]`.
    Unflatten(UnflattenConfig { dim, ref unflattened_size }) where check_sizes(unflattened_size) => |x| {
        let known = unflattened_size.iter().fold(1usize, |product, size| product.saturating_mul(size.unsigned_abs()));
        let mut sizes = [x.size(dim)? / known; 6];
        for (size, given) in sizes.iter_mut().zip(unflattened_size) {
            *size = usize::try_from(*given).unwrap_or(*size);
        }
        x.unflatten(dim, &sizes[..unflattened_size.len()])
    };
}
