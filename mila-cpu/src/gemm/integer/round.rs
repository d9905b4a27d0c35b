//! Packing for the integer GEMM: rounding a KC block of A or B to pairs of 16-bit integers, with a scale for each row
//! of A or column of B.

use mila_core::Element;
use mila_core::quantize::dither;
use num_traits::Float;

use crate::gemm::MAX_NR_VECTORS;
use crate::gemm::pack::prefetch_row_ahead;
use crate::matrix::{Matrix, pieces};
use crate::simd::math::read_stored;
use crate::simd::{Floats, Four, MAX_LANES, Simd, Vector};

/// Where a block's first element is in the whole operand, so that stochastic rounding does not depend on the blocking.
#[derive(Clone, Copy)]
pub struct Origin {
    pub line: usize,
    pub depth: usize,
}

/// An element's random draw has the index `line * LINE_STRIDE + depth`. This is large and odd, to keep lines apart.
const LINE_STRIDE: u32 = 0x0100_0193;

/// Symmetric absmax quantization, to the nearest or stochastic.
pub struct Rounder<S> {
    s: S,
    /// The largest integer.
    pub largest: usize,
    /// The key of the random draws, if the rounding is stochastic.
    key: Option<u32>,
}

impl<S: Simd> Rounder<S> {
    pub fn new(s: S, largest: usize, key: Option<u32>) -> Self {
        Self { s, largest, key }
    }

    /// The scales for these largest magnitudes, and their inverses. `poison` is zero, or NaN where a line has a value
    /// that is not finite: no integer can carry that on, so the scale must.
    #[inline(always)]
    fn scales(&self, peaks: S::V, poison: S::V) -> (S::V, S::V) {
        let s = self.s;
        let largest = self.largest as f64;
        let peaks = peaks.at_least(self.s.constant(1e-30));
        (peaks.mul_add(s.constant(largest.recip()), poison), s.constant(largest) / peaks)
    }

    /// Scales and rounds a vector whose first lane is at `line` and `depth`. The indices of its lanes' random draws
    /// are `stride` apart.
    #[inline(always)]
    fn round(&self, values: S::V, inverse: S::V, line: usize, depth: usize, stride: u32) -> S::W {
        let s = self.s;
        let scaled = values * inverse;
        let Some(key) = self.key else { return s.rounded(scaled) };
        let mut lanes = s.lanes(values);
        let first = (line as u32).wrapping_mul(LINE_STRIDE).wrapping_add(depth as u32);
        for (lane, value) in lanes[..S::LANES].iter_mut().enumerate() {
            let index = first.wrapping_add(stride.wrapping_mul(lane as u32));
            *value = S::T::from_f64(dither(key, index, value.into_f64() as f32).into());
        }
        let dithered = scaled + s.load(&lanes, 0);
        let top = s.constant(self.largest as f64);
        s.rounded(top.if_below(dithered, top, dithered).at_least(s.zero() - top))
    }

    /// Rounds `values` of `[lines, depth]` to `[lines, stride]`, with zeros up to a multiple of 16 words.
    #[inline(never)]
    #[allow(clippy::needless_range_loop)]
    pub fn round_lines(
        &self,
        values: Matrix<'_, S::T>,
        origin: Origin,
        words: &mut [i32],
        stride: usize,
        scales: &mut [S::T],
    ) {
        /// The lines whose scales are found together, so that one's long chain of operations overlaps the next's.
        const AT_ONCE: usize = 4;
        let s = self.s;
        let padded = values.cols().next_multiple_of(2 * MAX_LANES);
        assert!(padded <= 2 * stride && values.rows() * stride <= words.len());
        let whole = values.cols() / (2 * S::LANES) * (2 * S::LANES);
        s.run(
            #[inline(always)]
            || {
                for lines in pieces(0..values.rows(), AT_ONCE) {
                    let mut inverses = [s.zero(); AT_ONCE];
                    for (line, inverse) in lines.clone().zip(&mut inverses) {
                        prefetch_row_ahead(values, line);
                        let scale;
                        (scale, *inverse) = self.line_scales(values.row(line));
                        scales[line] = s.lanes(scale)[0];
                    }
                    for (line, inverse) in lines.zip(inverses) {
                        let row = values.row(line);
                        let to = words[line * stride..].as_mut_ptr();
                        for at in (0..padded / (2 * S::LANES)).map(|index| index * 2 * S::LANES) {
                            let [low, high] = if at < whole {
                                // SAFETY: two whole vectors of the row.
                                unsafe {
                                    [s.read(row.as_ptr().add(at)), s.read(row.as_ptr().add(at + S::LANES))]
                                }
                            } else {
                                [s.load(row, at.min(row.len())), s.load(row, (at + S::LANES).min(row.len()))]
                            };
                            let low = self.round(low, inverse, origin.line + line, origin.depth + at, 1);
                            let high = self.round(
                                high,
                                inverse,
                                origin.line + line,
                                origin.depth + at + S::LANES,
                                1,
                            );
                            // SAFETY: `padded / 2` words are within the line's stride, as checked.
                            unsafe { s.write_words(to.add(at / 2), s.pair_neighbours(low, high)) };
                        }
                    }
                }
            },
        );
    }

    /// The scale of a contiguous line and its inverse, in every lane.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub fn line_scales(&self, line: &[S::T]) -> (S::V, S::V) {
        let s = self.s;
        let four = Four(s);
        let mut fours = line.chunks_exact(4 * S::LANES);
        let mut peaks = four.zero();
        let mut poison = four.zero();
        for values in &mut fours {
            let values = four.load(values, 0);
            peaks = peaks.at_least(values.abs());
            poison = values.mul_add(four.zero(), poison);
        }
        for at in s.steps(fours.remainder().len()) {
            let values = s.load(fours.remainder(), at);
            peaks.0[0] = peaks.0[0].at_least(values.abs());
            poison.0[0] = values.mul_add(s.zero(), poison.0[0]);
        }
        self.scales(s.splat(peaks.largest().min(S::T::max_value())), s.splat(poison.sum()))
    }

    /// Rounds a panel of `[depth, NR]` to `[pairs, NR]`, and writes the scales of as many columns as `scales` has.
    #[inline(never)]
    pub fn round_panel<W: Element>(
        &self,
        panel: &[W],
        origin: Origin,
        words: &mut [i32],
        scales: &mut [S::T],
    ) {
        let s = self.s;
        assert!(panel.len().is_multiple_of(S::NR));
        let pairs = panel.len().div_ceil(2 * S::NR);
        let to = words[..pairs * S::NR].as_mut_ptr();
        // SAFETY: a pair has one or two whole rows of the panel, and `to` has room for all pairs.
        unsafe {
            self.round_pairs(
                #[inline(always)]
                |pair, at| {
                    let second = (2 * pair + 1) * S::NR;
                    let high = if second < panel.len() {
                        read_stored(s, panel.as_ptr().add(second + at))
                    } else {
                        s.zero()
                    };
                    [read_stored(s, panel.as_ptr().add(2 * pair * S::NR + at)), high]
                },
                pairs,
                origin,
                to,
                scales,
            )
        }
    }

    /// Like `round_panel`, but in place: each of `words`, which is `[pairs, NR]`, starts as a pair of bf16.
    #[inline(never)]
    pub fn round_bf16_pairs(&self, origin: Origin, words: &mut [i32], scales: &mut [S::T]) {
        let s = self.s;
        let pairs = words.len() / S::NR;
        let words = words.as_mut_ptr();
        // SAFETY: it has that many pairs, and each is read before it is written.
        unsafe {
            self.round_pairs(
                #[inline(always)]
                |pair, at| s.bf16_halves(s.read_words(words.add(pair * S::NR + at))),
                pairs,
                origin,
                words,
                scales,
            )
        }
    }

    /// `read` gives the two vectors of a pair of rows, from a column.
    ///
    /// # Safety
    /// `to` must be valid for `[pairs, NR]`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn round_pairs(
        &self,
        read: impl Fn(usize, usize) -> [S::V; 2],
        pairs: usize,
        origin: Origin,
        to: *mut i32,
        scales: &mut [S::T],
    ) {
        let s = self.s;
        s.run(
            #[inline(always)]
            move || {
                // Even and odd rows are measured apart, so that twice as many operations overlap.
                let mut peaks = [[s.zero(); MAX_NR_VECTORS]; 2];
                let mut poison = peaks;
                for pair in 0..pairs {
                    for v in 0..S::NR_VECTORS {
                        let halves = read(pair, v * S::LANES);
                        for half in 0..2 {
                            peaks[half][v] = peaks[half][v].at_least(halves[half].abs());
                            poison[half][v] = halves[half].mul_add(s.zero(), poison[half][v]);
                        }
                    }
                }
                let mut inverses = [s.zero(); MAX_NR_VECTORS];
                for v in 0..S::NR_VECTORS {
                    let scale;
                    (scale, inverses[v]) =
                        self.scales(peaks[0][v].at_least(peaks[1][v]), poison[0][v] + poison[1][v]);
                    s.store(scales, (v * S::LANES).min(scales.len()), scale);
                }
                let is_nearest = self.key.is_none();
                for pair in 0..pairs {
                    let depth = origin.depth + 2 * pair;
                    // SAFETY: the caller's promise.
                    let to = unsafe { to.add(pair * S::NR) };
                    // Without the random draws, this loop is short enough to be unrolled.
                    if is_nearest {
                        for v in 0..S::NR_VECTORS {
                            let [low, high] = read(pair, v * S::LANES);
                            let words =
                                s.pair_lanes(s.rounded(low * inverses[v]), s.rounded(high * inverses[v]));
                            // SAFETY: within that row.
                            unsafe { s.write_words(to.add(v * S::LANES), words) };
                        }
                        continue;
                    }
                    for (at, inverse) in s.steps(S::NR).zip(inverses) {
                        let [low, high] = read(pair, at);
                        let low = self.round(low, inverse, origin.line + at, depth, LINE_STRIDE);
                        let high = self.round(high, inverse, origin.line + at, depth + 1, LINE_STRIDE);
                        // SAFETY: within that row.
                        unsafe { s.write_words(to.add(at), s.pair_lanes(low, high)) };
                    }
                }
            },
        );
    }
}
