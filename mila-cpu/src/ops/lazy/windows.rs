//! im2col and col2im. A task takes whole volumes, and moves a line of windows at a time.

use std::ops::Range;

use anyhow::Result;
use mila_core::ops::Windows;
use mila_core::{Element, Tensor};

use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

/// Along `axis`, the windows whose `tap` is within the volume, and where it is for the first of them.
#[inline(always)]
fn inside(spec: &Windows, axis: usize, tap: usize) -> (Range<usize>, usize) {
    let stride = spec.stride[axis];
    let shift = (tap * spec.dilation[axis]) as isize - spec.padding[axis];
    let windows_before = |position: isize| {
        let distance = (position - shift).max(0) as usize;
        (if stride == 1 { distance } else { distance.div_ceil(stride) }).min(spec.windows[axis])
    };
    let windows = windows_before(0)..windows_before(spec.size[axis] as isize);
    let first = (windows.start * stride).wrapping_add_signed(shift);
    (windows, first)
}

/// Calls `visit` for each line of taps that lie within a volume: with their range in the unfolded volume, and where the
/// first is in the folded one.
#[inline(always)]
fn each_line(spec: &Windows, mut visit: impl FnMut(Range<usize>, usize)) {
    let [depth, height, width] = spec.windows;
    let mut plane = 0;
    for tap_z in 0..spec.taps[0] {
        let (zs, first_z) = inside(spec, 0, tap_z);
        for tap_y in 0..spec.taps[1] {
            let (ys, first_y) = inside(spec, 1, tap_y);
            for tap_x in 0..spec.taps[2] {
                let (xs, first_x) = inside(spec, 2, tap_x);
                for z in zs.clone().filter(|_| !xs.is_empty()) {
                    let slab = (first_z + (z - zs.start) * spec.stride[0]) * spec.size[1];
                    for y in ys.clone() {
                        let line = plane + (z * height + y) * width;
                        let folded =
                            (slab + first_y + (y - ys.start) * spec.stride[1]) * spec.size[2] + first_x;
                        visit(line + xs.start..line + xs.end, folded);
                    }
                }
                plane += depth * height * width;
            }
        }
    }
}

pub fn unfold<S: Simd>(
    engine: &Engine<S>,
    spec: &Windows,
    fill: f64,
    input: &Tensor,
    output: &mut Tensor,
) -> Result<()> {
    let s = engine.simd;
    let stride = spec.stride[2];
    let input = Matrix::<S::T>::sized(input, spec.volumes, spec.folded() / spec.volumes)?;
    let is_padded = (0..3).any(|axis| {
        [0, spec.taps[axis] - 1].iter().any(|&tap| inside(spec, axis, tap).0.len() < spec.windows[axis])
    });
    engine.rows(
        MatrixMut::sized(output, spec.volumes, spec.unfolded() / spec.volumes)?,
        #[inline(always)]
        |volume, unfolded: &mut [S::T]| {
            if is_padded {
                unfolded.fill(S::T::from_f64(fill));
            }
            let folded = input.row(volume);
            each_line(
                spec,
                #[inline(always)]
                |line, first| {
                    let to = &mut unfolded[line];
                    if stride == 1 {
                        let from = &folded[first..][..to.len()];
                        for at in s.steps(to.len()) {
                            s.store(to, at, s.load(from, at));
                        }
                    } else {
                        to.iter_mut()
                            .zip(folded[first..].chunks(stride))
                            .for_each(|(to, from)| *to = from[0]);
                    }
                },
            );
        },
    );
    Ok(())
}

pub fn fold<S: Simd>(engine: &Engine<S>, spec: &Windows, input: &Tensor, output: &mut Tensor) -> Result<()> {
    let s = engine.simd;
    let stride = spec.stride[2];
    let input = Matrix::<S::T>::sized(input, spec.volumes, spec.unfolded() / spec.volumes)?;
    engine.rows(
        MatrixMut::sized(output, spec.volumes, spec.folded() / spec.volumes)?,
        #[inline(always)]
        |volume, folded: &mut [S::T]| {
            folded.fill(num_traits::zero());
            let unfolded = input.row(volume);
            each_line(
                spec,
                #[inline(always)]
                |line, first| {
                    let from = &unfolded[line];
                    if stride == 1 {
                        let to = &mut folded[first..][..from.len()];
                        for at in s.steps(from.len()) {
                            s.put(to, at, s.load(from, at), true);
                        }
                    } else {
                        folded[first..].chunks_mut(stride).zip(from).for_each(|(to, &from)| to[0] += from);
                    }
                },
            );
        },
    );
    Ok(())
}
