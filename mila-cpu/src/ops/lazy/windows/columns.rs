//! im2col and col2im.

use std::ops::Range;

use anyhow::Result;
use mila_core::ops::Windows;
use mila_core::{Element, Tensor};

use super::{Axis, MOST_LINES, keeping, load_every};
use crate::engine::Engine;
use crate::matrix::MatrixMut;
use crate::simd::{MAX_LANES, Simd, Vector};

/// Adjacent lines of windows, whose one tap lies within the volume.
struct Band {
    /// Where the first starts in each volume.
    unfolded: usize,
    folded: usize,
    lines: usize,
    /// The column at which the first window has this tap.
    shift: isize,
    /// The windows of each line whose tap is within the volume.
    inside: Range<usize>,
}

/// Calls `visit` for each band, in the order of the unfolded volume.
#[inline(always)]
fn each_band([z, y, x]: &[Axis; 3], mut visit: impl FnMut(Band)) {
    let mut tap = 0;
    for tap_z in 0..z.taps {
        let slabs = z.inside(tap_z);
        for tap_y in 0..y.taps {
            let lines = y.inside(tap_y);
            for tap_x in 0..x.taps {
                let inside = x.inside(tap_x);
                for slab in slabs.clone().filter(|_| !inside.is_empty()) {
                    for first in lines.clone().step_by(MOST_LINES) {
                        visit(Band {
                            unfolded: ((tap * z.windows + slab) * y.windows + first) * x.windows,
                            folded: (z.place(tap_z, slab) * y.size + y.place(tap_y, first)) * x.size,
                            lines: (lines.end - first).min(MOST_LINES),
                            shift: x.shift(tap_x),
                            inside: inside.clone(),
                        });
                    }
                }
                tap += 1;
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
    let axes @ [_, y, x] = Axis::of(spec);
    let folded = &input.as_slice::<S::T>()?[..spec.folded()];
    let volume_size = spec.folded() / spec.volumes;
    engine.rows(
        MatrixMut::sized(output, spec.volumes, spec.unfolded() / spec.volumes)?,
        #[inline(always)]
        |volume, unfolded: &mut [S::T]| {
            let fill = s.constant(fill);
            let numbers = s.lane_numbers();
            // A store may overshoot its line, so the ends of all lines come first, and the bands come in order.
            let mut done = 0;
            each_band(
                &axes,
                #[inline(always)]
                |band| {
                    for at in s.steps(band.unfolded - done) {
                        s.store(unfolded, done + at, fill);
                    }
                    let mut start = x.windows.next_multiple_of(S::LANES);
                    while start > 0 {
                        start -= S::LANES;
                        let keep = keeping(s, numbers, start, &band.inside, fill);
                        let mut from =
                            (volume * volume_size + band.folded + start * x.stride) as isize + band.shift;
                        let mut to = band.unfolded + start;
                        for _ in 0..band.lines {
                            s.store(unfolded, to, keep(load_every(s, folded, from, x.stride)));
                            from += (y.stride * x.size) as isize;
                            to += x.windows;
                        }
                    }
                    done = band.unfolded + band.lines * x.windows;
                },
            );
            for at in s.steps(unfolded.len() - done) {
                s.store(unfolded, done + at, fill);
            }
        },
    );
    Ok(())
}

/// Adds a band of `unfolded`, where its volume starts at `origin`, to that volume in `folded`. The stride is 1 or 2.
#[inline(always)]
fn add_band<S: Simd>(
    s: S,
    [_, y, x]: &[Axis; 3],
    band: &Band,
    unfolded: &[S::T],
    origin: usize,
    folded: &mut [S::T],
) {
    let column = |window: usize| (window * x.stride).wrapping_add_signed(band.shift);
    let columns = column(band.inside.start)..column(band.inside.end - 1) + 1;
    let pitch = y.stride * x.size;
    // A load waits for any recent store that it overlaps in part, so lines that share a vector take turns.
    let turns = if pitch < S::LANES { S::LANES.div_ceil(pitch) } else { 1 };
    let odd_lanes =
        s.load(&std::array::from_fn::<_, MAX_LANES, _>(|lane| S::T::from_f64((lane % 2) as f64)), 0);
    for start in (columns.start / S::LANES * S::LANES..columns.end).step_by(S::LANES) {
        let mut numbers = s.lane_numbers();
        let mut window = start as isize - band.shift;
        if x.stride == 2 {
            // Each window goes to two lanes, of which one is left out.
            let past = s.constant(MAX_LANES as f64);
            let [even, odd] = if window % 2 == 0 { [numbers, past] } else { [past, numbers] };
            numbers = odd_lanes.if_below(s.constant(0.5), even, odd);
            window = (window + 1).div_euclid(2);
        }
        let keep = keeping(s, numbers, start, &columns, s.zero());
        for turn in 0..turns {
            let mut line = turn;
            while line < band.lines {
                let mut vector =
                    load_every(s, unfolded, (origin + band.unfolded + line * x.windows) as isize + window, 1);
                if x.stride == 2 {
                    let dense = s.lanes(vector);
                    let mut doubled = [num_traits::zero(); MAX_LANES];
                    (0..S::LANES).for_each(|lane| doubled[lane] = dense[lane / 2]);
                    vector = s.load(&doubled, 0);
                }
                s.put(folded, band.folded + line * pitch + start, keep(vector), true);
                line += turns;
            }
        }
    }
}

pub fn fold<S: Simd>(engine: &Engine<S>, spec: &Windows, input: &Tensor, output: &mut Tensor) -> Result<()> {
    let axes @ [_, y, x] = Axis::of(spec);
    let unfolded = &input.as_slice::<S::T>()?[..spec.unfolded()];
    let volume_size = spec.unfolded() / spec.volumes;
    engine.rows(
        MatrixMut::sized(output, spec.volumes, spec.folded() / spec.volumes)?,
        #[inline(always)]
        |volume, folded: &mut [S::T]| {
            let origin = volume * volume_size;
            folded.fill(num_traits::zero());
            each_band(
                &axes,
                #[inline(always)]
                |band| {
                    if x.stride <= 2 {
                        return add_band(engine.simd, &axes, &band, unfolded, origin, folded);
                    }
                    for line in 0..band.lines {
                        let to = &mut folded[band.folded + line * y.stride * x.size..];
                        let from = &unfolded[origin + band.unfolded + line * x.windows..];
                        for window in band.inside.clone() {
                            to[(window * x.stride).wrapping_add_signed(band.shift)] += from[window];
                        }
                    }
                },
            );
        },
    );
    Ok(())
}
