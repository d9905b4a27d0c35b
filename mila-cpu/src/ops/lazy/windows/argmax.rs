//! The place of each window's largest element, as max pools need it.

use std::ops::Range;

use anyhow::Result;
use mila_core::Tensor;
use mila_core::ops::Windows;

use super::{Axis, MOST_LINES, keeping, load_every};
use crate::engine::Engine;
use crate::matrix::{MatrixMut, pieces};
use crate::ops::lazy::loops::Lane;
use crate::simd::{MAX_LANES, Simd, Vector};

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
                let is_inside = keeping(s, s.lane_numbers(), start, &windows, s.zero())(s.constant(1.0));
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
