//! im2col and col2im. A task takes whole volumes, and moves a line of windows at a time.

use std::ops::Range;

use anyhow::Result;
use mila_core::ops::Windows;
use mila_core::{Element, Tensor};

use crate::engine::{Engine, RowBlocks, rows_per_task};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{MAX_LANES, Simd};

/// The volumes that a fold takes line by line. In one alone, each load would wait for the overlapping store before it.
const MOST_TOGETHER: usize = 16;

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

/// Every `stride`th element of `row` from `at` on. Past the row's end, the lanes hold anything.
#[inline(always)]
fn load_every<S: Simd>(s: S, row: &[S::T], at: usize, stride: usize) -> S::V {
    let mut lanes = [num_traits::zero(); MAX_LANES];
    match (stride, row.get(at..at + 2 * S::LANES)) {
        (1, _) => return s.load(row, at),
        // With constant indices, this becomes one shuffle.
        (2, Some(pairs)) => (0..S::LANES).for_each(|lane| lanes[lane] = pairs[2 * lane]),
        _ => lanes[..S::LANES]
            .iter_mut()
            .zip(row[at..].chunks(stride))
            .for_each(|(lane, from)| *lane = from[0]),
    }
    s.load(&lanes, 0)
}

/// Adds `from` to every `stride`th element of `to`.
#[inline(always)]
fn add_every<S: Simd>(s: S, to: &mut [S::T], from: &[S::T], stride: usize) {
    let to = &mut to[..(from.len() - 1) * stride + 1];
    if stride > 2 {
        return to.chunks_mut(stride).zip(from).for_each(|(to, &from)| to[0] += from);
    }
    for at in s.steps(to.len()) {
        let mut vector = s.load(from, if stride == 1 { at } else { at / 2 });
        if stride == 2 {
            let dense = s.lanes(vector);
            let mut spread = [num_traits::zero(); MAX_LANES];
            (0..S::LANES / 2).for_each(|lane| spread[2 * lane] = dense[lane]);
            vector = s.load(&spread, 0);
        }
        s.put(to, at, vector, true);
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
    engine.rows(
        MatrixMut::sized(output, spec.volumes, spec.unfolded() / spec.volumes)?,
        #[inline(always)]
        |volume, unfolded: &mut [S::T]| {
            let folded = input.row(volume);
            // All is written in order and in whole vectors, so what one overshoots, the next one replaces.
            let mut done = 0;
            each_line(
                spec,
                #[inline(always)]
                |line, first| {
                    for at in s.steps(line.start - done) {
                        s.store(unfolded, done + at, s.constant(fill));
                    }
                    for at in s.steps(line.len()) {
                        s.store(
                            unfolded,
                            line.start + at,
                            load_every(s, folded, first + at * stride, stride),
                        );
                    }
                    done = line.end;
                },
            );
            unfolded[done..].fill(S::T::from_f64(fill));
        },
    );
    Ok(())
}

pub fn fold<S: Simd>(engine: &Engine<S>, spec: &Windows, input: &Tensor, output: &mut Tensor) -> Result<()> {
    let s = engine.simd;
    let input = Matrix::<S::T>::sized(input, spec.volumes, spec.unfolded() / spec.volumes)?;
    let output = MatrixMut::<S::T>::sized(output, spec.volumes, spec.folded() / spec.volumes)?;
    let together = rows_per_task(output.cols()).min(MOST_TOGETHER);
    engine.split(
        &mut RowBlocks(output, together),
        #[inline(always)]
        |(volumes, mut block)| {
            for within in 0..volumes.len() {
                block.row(within).fill(num_traits::zero());
            }
            each_line(
                spec,
                #[inline(always)]
                |line, first| {
                    for (within, volume) in volumes.clone().enumerate() {
                        add_every(
                            s,
                            &mut block.row(within)[first..],
                            &input.row(volume)[line.clone()],
                            spec.stride[2],
                        );
                    }
                },
            );
        },
    );
    Ok(())
}
