//! Sliding windows. A task takes whole volumes, and works on a vector of windows at a time.
//!
//! Lines are often shorter than a vector, so the loops load and store whole vectors across their ends, and mask lanes.

mod argmax;
mod columns;

use std::ops::Range;

pub use argmax::argmax;
pub use columns::{fold, unfold};
use mila_core::ops::Windows;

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
