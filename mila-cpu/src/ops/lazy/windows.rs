//! im2col, col2im and the largest of each window. A task takes whole volumes, and moves a vector of windows at a time.
//!
//! Lines are often shorter than a vector, so the loops load and store whole vectors across their ends, and mask lanes.

use std::ops::Range;

use anyhow::Result;
use mila_core::ops::Windows;
use mila_core::{Element, Tensor};

use super::loops::Lane;
use crate::engine::Engine;
use crate::matrix::{MatrixMut, pieces};
use crate::simd::{MAX_LANES, Real, Simd, Vector};

/// The lines that are gone through a column of vectors at a time. So few stay in L1.
const MOST_LINES: usize = 16;

/// One axis of a spec.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    taps: usize,
    windows: usize,
    stride: usize,
    dilation: usize,
    padding: isize,
}

impl Axis {
    fn of(spec: &Windows) -> [Self; 3] {
        [0, 1, 2].map(|axis| Self {
            size: spec.size[axis],
            taps: spec.taps[axis],
            windows: spec.windows[axis],
            stride: spec.stride[axis],
            dilation: spec.dilation[axis],
            padding: spec.padding[axis],
        })
    }

    /// Where `tap` of the first window is.
    #[inline(always)]
    fn shift(&self, tap: usize) -> isize {
        (tap * self.dilation) as isize - self.padding
    }

    /// The windows whose `tap` is within the volume.
    #[inline(always)]
    fn inside(&self, tap: usize) -> Range<usize> {
        let windows_before = |position: isize| {
            let distance = (position - self.shift(tap)).max(0) as usize;
            let windows = match self.stride {
                1 => distance,
                2 => distance.div_ceil(2),
                stride => distance.div_ceil(stride),
            };
            windows.min(self.windows)
        };
        windows_before(0)..windows_before(self.size as isize)
    }

    /// Where `tap` of `window` is. Before the volume, it wraps around.
    #[inline(always)]
    fn place(&self, tap: usize, window: usize) -> usize {
        (window * self.stride).wrapping_add_signed(self.shift(tap))
    }
}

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

/// `0, 1, 2, ..`
#[inline(always)]
fn lane_numbers<S: Simd>(s: S) -> S::V {
    s.load(&std::array::from_fn::<_, MAX_LANES, _>(|lane| S::T::from_f64(lane as f64)), 0)
}

/// A function that keeps the lanes whose `numbers`, counted from `first`, are in `range`, and has `fill` in the others.
#[inline(always)]
fn keeping<S: Simd>(
    s: S,
    numbers: S::V,
    first: usize,
    range: &Range<usize>,
    fill: S::V,
) -> impl Fn(S::V) -> S::V {
    let bound = |index: usize| s.constant(index.saturating_sub(first).min(MAX_LANES) as i32 as f64);
    // A lane before the range gets a number past it.
    let numbers = numbers.if_below(bound(range.start), s.constant(MAX_LANES as f64), numbers);
    let end = bound(range.end);
    #[inline(always)]
    move |vector| numbers.if_below(end, vector, fill)
}

/// Every `stride`th of `values` from `at` on. A lane whose place is outside them holds anything.
#[inline(always)]
fn load_every<S: Simd>(s: S, values: &[S::T], at: isize, stride: usize) -> S::V {
    match values.get(at as usize..).and_then(|rest| rest.get(..2 * S::LANES)) {
        Some(near) if stride == 1 => s.load(near, 0),
        Some(near) if stride == 2 => s.even_lanes([s.load(near, 0), s.load(near, S::LANES)]),
        _ => s.load(&gather(values, at, stride), 0),
    }
}

#[inline(never)]
fn gather<T: Real>(values: &[T], at: isize, stride: usize) -> [T; MAX_LANES] {
    std::array::from_fn(|lane| {
        values.get((lane * stride).wrapping_add_signed(at)).copied().unwrap_or(T::zero())
    })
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
            let numbers = lane_numbers(s);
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
        let mut numbers = lane_numbers(s);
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

/// For a vector of windows from `start` in each of the `lines` of a `slab`, how far each one's first largest element
/// is from its first tap. The volume starts at `origin` in `values`.
#[inline(always)]
fn largest_taps<S: Simd<T: Lane>>(
    s: S,
    [z, y, x]: &[Axis; 3],
    (values, origin): (&[S::T], usize),
    (slab, lines, start): (usize, Range<usize>, usize),
) -> [S::V; MOST_LINES] {
    let mut largest = [s.constant(f64::NEG_INFINITY); MOST_LINES];
    let mut distances = [s.zero(); MOST_LINES];
    // The first tap comes last, and wins a tie.
    for tap_z in (0..z.taps).rev() {
        for tap_y in (0..y.taps).rev().filter(|_| z.inside(tap_z).contains(&slab)) {
            let inside = y.inside(tap_y);
            for tap_x in (0..x.taps).rev() {
                let windows = x.inside(tap_x);
                let is_inside = keeping(s, lane_numbers(s), start, &windows, s.zero())(s.constant(1.0));
                let distance =
                    (tap_z * z.dilation * y.size + tap_y * y.dilation) * x.size + tap_x * x.dilation;
                let distance = s.splat(S::T::of_int(distance as i32));
                for line in lines.start.max(inside.start)..lines.end.min(inside.end) {
                    let row = origin + (z.place(tap_z, slab) * y.size + y.place(tap_y, line)) * x.size;
                    let value =
                        load_every(s, values, (row + start * x.stride) as isize + x.shift(tap_x), x.stride);
                    let value = s.zero().if_below(is_inside, value, s.constant(f64::NEG_INFINITY));
                    let own = line - lines.start;
                    let (best, old) = (largest[own], distances[own]);
                    let new = s.zero().if_below(is_inside, distance, old);
                    distances[own] =
                        if_nan(s, value, new, if_nan(s, best, old, value.if_below(best, old, new)));
                    largest[own] = if_nan(s, best, best, value.at_least(best));
                }
            }
        }
    }
    distances
}

#[inline(always)]
fn if_nan<S: Simd>(s: S, vector: S::V, then: S::V, otherwise: S::V) -> S::V {
    s.constant(-1.0).if_below(vector.abs(), otherwise, then)
}

pub fn argmax<S: Simd<T: Lane>>(
    engine: &Engine<S>,
    spec: &Windows,
    input: &Tensor,
    output: &mut Tensor,
) -> Result<()> {
    let s = engine.simd;
    let axes @ [z, y, x] = Axis::of(spec);
    let values = &input.as_slice::<S::T>()?[..spec.folded()];
    let volume_size = spec.folded() / spec.volumes;
    // Places in the padding may not fit i32, but wrap around to those that do.
    let steps: [i32; MAX_LANES] = std::array::from_fn(|lane| (lane * x.stride) as i32);
    engine.rows(
        MatrixMut::sized(output, spec.volumes, spec.positions() / spec.volumes)?,
        #[inline(always)]
        |volume, places: &mut [i32]| {
            // A store may overshoot its line, so the ends of all lines come first.
            for start in s.steps(x.windows).rev() {
                for slab in 0..z.windows {
                    for lines in pieces(0..y.windows, MOST_LINES) {
                        let block = (slab, lines.clone(), start);
                        let distances = largest_taps(s, &axes, (values, volume * volume_size), block);
                        for (line, &distances) in lines.zip(&distances) {
                            let row = z.place(0, slab).wrapping_mul(y.size).wrapping_add(y.place(0, line));
                            let first = row.wrapping_mul(x.size).wrapping_add(x.place(0, start)) as i32;
                            let mut found = steps;
                            for (place, distance) in found[..S::LANES].iter_mut().zip(s.lanes(distances)) {
                                *place = place.wrapping_add(first).wrapping_add(distance.int());
                            }
                            let to = &mut places[(slab * y.windows + line) * x.windows + start..];
                            match to.get_mut(..S::LANES) {
                                Some(to) => to.copy_from_slice(&found[..S::LANES]),
                                None => to.copy_from_slice(&found[..to.len()]),
                            }
                        }
                    }
                }
            }
        },
    );
    Ok(())
}
