//! Packing for the integer GEMM: rounding a KC block of A or B to pairs of 16-bit integers, with a scale for each row
//! of A or column of B.

use std::ops::Range;

use mila_core::Element;
use mila_core::quantize::{Integers, dither};
use num_traits::{Float, Zero};

use super::microkernel::RoundedA;
use crate::gemm::pack::prefetch_row_ahead;
use crate::gemm::{MR, PACKED_A_STRIDE};
use crate::matrix::{Matrix, pieces};
use crate::simd::{MAX_LANES, Simd, Vector};

/// `[lines, depth]` of an operand. A *line* shares one scale: it is a row of A, or a column of B.
#[derive(Clone, Copy)]
pub struct Lines<'a, T> {
    values: Matrix<'a, T>,
    /// Where the first element is in the whole operand, so that stochastic rounding does not depend on the blocking.
    line: usize,
    depth: usize,
}

impl<'a, T: Element> Lines<'a, T> {
    pub fn new(whole: Matrix<'a, T>, lines: Range<usize>, k_block: Range<usize>) -> Self {
        Self { line: lines.start, depth: k_block.start, values: whole.block(lines, k_block) }
    }

    fn narrow(self, lines: Range<usize>) -> Self {
        Self { line: self.line + lines.start, values: self.values.row_block(lines), ..self }
    }
}

/// An element's random draw has the index `line * LINE_STRIDE + depth`. This is large and odd, to keep lines apart.
const LINE_STRIDE: u32 = 0x0100_0193;

/// Symmetric absmax quantization, to the nearest or stochastic.
pub struct Rounder<S> {
    s: S,
    /// The largest integer.
    largest: f64,
    /// The key of the random draws, if the rounding is stochastic.
    key: Option<u32>,
}

impl<S: Simd> Rounder<S> {
    pub fn new(s: S, integers: Integers) -> Self {
        Self { s, largest: f64::from((1 << (integers.bits() - 1)) - 1), key: integers.key() }
    }

    /// The scales for these largest magnitudes, and their inverses. `poison` is zero, or NaN where a line has a value
    /// that is not finite: no integer can carry that on, so the scale must.
    #[inline(always)]
    fn scales(&self, peaks: S::V, poison: S::V) -> (S::V, S::V) {
        let s = self.s;
        let peaks = peaks.at_least(self.s.constant(1e-30));
        (peaks.mul_add(s.constant(self.largest.recip()), poison), s.constant(self.largest) / peaks)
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
        let top = s.constant(self.largest);
        s.rounded(top.if_below(dithered, top, dithered).at_least(s.zero() - top))
    }

    /// Rounds lines that are contiguous in memory. Writes `[lines, stride]`, with zeros up to a multiple of 16 words.
    #[inline(never)]
    pub fn round_contiguous(
        &self,
        lines: Lines<'_, S::T>,
        words: &mut [i32],
        stride: usize,
        scales: &mut [S::T],
    ) {
        let s = self.s;
        let Lines { values, line: first, depth } = lines;
        let padded = values.cols().next_multiple_of(2 * MAX_LANES);
        assert!(padded <= 2 * stride && values.rows() * stride <= words.len());
        s.run(
            #[inline(always)]
            || {
                for line in 0..values.rows() {
                    prefetch_row_ahead(s, values, line);
                    let row = values.row(line);
                    let to = words[line * stride..].as_mut_ptr();
                    let (whole, rest) = row.split_at(row.len() / (2 * S::LANES) * (2 * S::LANES));
                    let tail = [s.load(rest, 0), s.load(rest, S::LANES.min(rest.len()))];
                    let mut peaks = [tail[0].abs(), tail[1].abs()];
                    let mut poison = [tail[0] * s.zero(), tail[1] * s.zero()];
                    for two in whole.chunks_exact(2 * S::LANES) {
                        for half in 0..2 {
                            let x = s.load(two, half * S::LANES);
                            peaks[half] = peaks[half].at_least(x.abs());
                            poison[half] = x.mul_add(s.zero(), poison[half]);
                        }
                    }
                    let peak = peaks[0].at_least(peaks[1]).largest().min(S::T::max_value());
                    let (scale, inverse) = self.scales(s.splat(peak), s.splat((poison[0] + poison[1]).sum()));
                    scales[line] = s.lanes(scale)[0];
                    for at in (0..padded).step_by(2 * S::LANES) {
                        let [low, high] = match whole.get(at..at + 2 * S::LANES) {
                            Some(two) => [s.load(two, 0), s.load(two, S::LANES)],
                            None if at == whole.len() => tail,
                            None => [s.zero(); 2],
                        };
                        let low = self.round(low, inverse, first + line, depth + at, 1);
                        let high = self.round(high, inverse, first + line, depth + at + S::LANES, 1);
                        // SAFETY: `padded / 2` words are within the line's stride, as checked.
                        unsafe { s.write_words(to.add(at / 2), s.pair_neighbours(low, high)) };
                    }
                }
            },
        );
    }

    /// Rounds lines that are interleaved in memory. Writes panels of `[pairs, width]`.
    #[inline(always)]
    fn round_interleaved(
        &self,
        lines: Lines<'_, S::T>,
        words: &mut [i32],
        width: usize,
        scales: &mut [S::T],
    ) {
        /// The lines that are done together, so few that they are still in the cache when they are read again.
        const CHUNK: usize = 192;
        let s = self.s;
        let values = lines.values.transposed();
        let depth = values.rows();
        let pairs = values.rows().div_ceil(2);
        assert!(CHUNK.is_multiple_of(width) && values.cols().next_multiple_of(width) * pairs <= words.len());
        for chunk in pieces(0..values.cols(), CHUNK) {
            let values = values.columns(chunk.clone());
            let zeros = [S::T::zero(); CHUNK];
            let mut peaks = zeros;
            let mut poison = zeros;
            for rows in pieces(0..depth, 8) {
                for row in rows.clone() {
                    prefetch_row_ahead(s, values, row);
                }
                for at in s.steps(chunk.len()) {
                    let mut peak = s.load(&peaks, at);
                    let mut spoiled = s.load(&poison, at);
                    for row in rows.clone() {
                        let x = s.load(values.row(row), at);
                        peak = peak.at_least(x.abs());
                        spoiled = x.mul_add(s.zero(), spoiled);
                    }
                    s.store(&mut peaks, at, peak);
                    s.store(&mut poison, at, spoiled);
                }
            }
            for at in s.steps(chunk.len()) {
                let (scale, inverse) = self.scales(s.load(&peaks, at), s.load(&poison, at));
                s.store(&mut scales[chunk.clone()], at, scale);
                s.store(&mut peaks, at, inverse);
            }
            let inverses = peaks;
            let mut rounded = [[0; CHUNK]; 4];
            for four in pieces(0..pairs, 4) {
                for (pair, to) in four.clone().zip(&mut rounded) {
                    let first = values.row(2 * pair);
                    let second =
                        if 2 * pair + 1 < depth { values.row(2 * pair + 1) } else { &zeros[..chunk.len()] };
                    prefetch_row_ahead(s, values, 2 * pair);
                    prefetch_row_ahead(s, values, 2 * pair + 1);
                    for at in s.steps(chunk.len()) {
                        let inverse = s.load(&inverses, at);
                        let line = lines.line + chunk.start + at;
                        let depth = lines.depth + 2 * pair;
                        let low = self.round(s.load(first, at), inverse, line, depth, LINE_STRIDE);
                        let high = self.round(s.load(second, at), inverse, line, depth + 1, LINE_STRIDE);
                        // SAFETY: `CHUNK` is whole vectors.
                        unsafe { s.write_words(to.as_mut_ptr().add(at), s.pair_lanes(low, high)) };
                    }
                }
                for at in (0..chunk.len()).step_by(width) {
                    let panel =
                        &mut words[(chunk.start + at) * pairs + four.start * width..][..four.len() * width];
                    for (to, from) in panel.chunks_exact_mut(width).zip(&rounded) {
                        to.copy_from_slice(&from[at..at + width]);
                    }
                }
            }
        }
    }

    /// Rounds a block of A, into whichever layout needs no transpose.
    #[inline(never)]
    pub fn pack_a<'w>(
        &self,
        lines: Lines<'_, S::T>,
        words: &'w mut [i32],
        scales: &'w mut [S::T],
    ) -> RoundedA<'w, S::T> {
        let pairs = lines.values.cols().div_ceil(2);
        if lines.values.is_row_major() {
            self.round_contiguous(lines, words, PACKED_A_STRIDE, scales);
            return RoundedA {
                words,
                row_stride: PACKED_A_STRIDE,
                pair_stride: 1,
                panel_stride: MR * PACKED_A_STRIDE,
                scales,
            };
        }
        self.s.run(
            #[inline(always)]
            || self.round_interleaved(lines, words, MR, scales),
        );
        RoundedA { words, row_stride: 1, pair_stride: MR, panel_stride: MR * pairs, scales }
    }

    /// Rounds a block of B into panels of `[pairs, NR]`. `spare` has room for eight lines.
    #[inline(never)]
    pub fn pack_b(&self, lines: Lines<'_, S::T>, words: &mut [i32], scales: &mut [S::T], spare: &mut [i32]) {
        if !lines.values.is_row_major() {
            return self.s.run(
                #[inline(always)]
                || self.round_interleaved(lines, words, S::NR, scales),
            );
        }
        let s = self.s;
        let count = lines.values.rows();
        let pairs = lines.values.cols().div_ceil(2);
        let stride = pairs.next_multiple_of(MAX_LANES);
        assert!(8 * stride <= spare.len() && count.next_multiple_of(S::NR) * pairs <= words.len());
        for eight in pieces(0..count, 8) {
            self.round_contiguous(lines.narrow(eight.clone()), spare, stride, &mut scales[eight.clone()]);
            let to = &mut words[eight.start / S::NR * pairs * S::NR + eight.start % S::NR..];
            let whole = if eight.len() == 8 { pairs / 8 * 8 } else { 0 };
            s.run(
                #[inline(always)]
                || {
                    for pair in (0..whole).step_by(8) {
                        // SAFETY: the block is within the eight lines and their panel, as checked.
                        unsafe {
                            s.transpose_words(
                                spare.as_ptr().add(pair),
                                stride,
                                to.as_mut_ptr().add(pair * S::NR),
                                S::NR,
                            )
                        };
                    }
                },
            );
            for pair in whole..pairs {
                // Columns past the last are multiplied too, and thrown away.
                for line in 0..8 {
                    to[pair * S::NR + line] =
                        if line < eight.len() { spare[line * stride + pair] } else { 0 };
                }
            }
        }
    }
}
