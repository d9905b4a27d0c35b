//! Unpacking quantized codes to 16-bit weights: into a panel for the microkernel, or on the fly in a GEMV.

use std::ops::Range;

use mila_core::Element;

use super::codes::{group_stride, group_words};
use super::microkernel::{RoundedB, with_best_dot};
use super::{QUANTIZED_KC, QUANTIZED_KC_WORDS, RoundedRow};
use crate::gemm::MAX_NR_VECTORS;
use crate::gemm::gemv::{Gemv, MAX_STREAMS, prefetch_stream};
use crate::matrix::pieces;
use crate::simd::{MAX_LANES, Simd};

/// The panels of one matrix of [`PackedCodes`](super::PackedCodes), each of `len` words and `width` rows.
#[derive(Clone, Copy)]
pub struct CodePanels<'a> {
    pub words: &'a [i32],
    pub len: usize,
    pub width: usize,
    /// The bits that a code takes up: 4 or 8.
    pub cell: usize,
}

impl<'a> CodePanels<'a> {
    /// A panel's groups of multipliers and codes, which follow its scales.
    #[inline(always)]
    pub fn groups(self, panel: usize) -> &'a [i32] {
        &self.words[panel * self.len..][self.width..self.len]
    }

    #[inline(always)]
    pub fn stored_scales(self, panel: usize) -> &'a [f32] {
        bytemuck::cast_slice(&self.words[panel * self.len..][..self.width])
    }

    /// A panel's scales in the arithmetic's type.
    #[inline(always)]
    pub fn scales<S: Simd>(self, panel: usize) -> [S::T; MAX_NR_VECTORS * MAX_LANES] {
        let mut widened = [bytemuck::Zeroable::zeroed(); MAX_NR_VECTORS * MAX_LANES];
        for (to, &scale) in widened.iter_mut().zip(&self.stored_scales(panel)[..S::NR]) {
            *to = S::T::from_f64(scale.into());
        }
        widened
    }

    /// Unpacks one KC block of a panel into `unpacked`. The block starts at a group.
    #[inline(always)]
    pub fn unpack<'e, S: Simd>(
        self,
        s: S,
        panel: usize,
        k_block: Range<usize>,
        unpacked: &'e mut [i32],
        scales: &'e [S::T],
    ) -> RoundedB<'e, S::T> {
        let (words, pairs) = match self.cell {
            4 => unpack_block::<S, 4>(s, self.groups(panel), k_block, unpacked),
            _ => unpack_block::<S, 8>(s, self.groups(panel), k_block, unpacked),
        };
        // The codes that follow come from memory while the microkernel works on these.
        let prefetch = words.as_ptr_range().end;
        let prefetch_words = QUANTIZED_KC / (4 * self.cell) * group_stride(self.cell, S::NR);
        RoundedB { words: unpacked, pairs, scales, prefetch, prefetch_words }
    }

    /// Runs a task's steps of a GEMV against these weights.
    ///
    /// # Safety
    /// As [`Gemv::run`].
    #[inline(never)]
    pub unsafe fn gemv<S: Simd>(self, rounded: RoundedRow<'_, S::T>, task: &Gemv<'_, S>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.cell {
                4 => with_best_dot!(task.s, gemv_kernel::<4>(self, rounded, task)),
                _ => with_best_dot!(task.s, gemv_kernel::<8>(self, rounded, task)),
            }
        }
    }
}

/// Unpacks one group of a panel. Calls `each` with a pair's index in the group, a vector's index in the panel, and
/// that vector of weights. With `PREFETCH` it prefetches later words as it goes.
///
/// # Safety
/// `group` must be valid for a group's words.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn unpack_group<S: Simd, const CELL: usize, const PREFETCH: bool>(
    s: S,
    group: *const i32,
    mut each: impl FnMut(usize, usize, S::W),
) {
    // SAFETY: a group is a panel's multipliers and then its words.
    unsafe {
        let mut multipliers = [s.splat_word(0); MAX_NR_VECTORS];
        let codes = group.add(S::NR / 4);
        for v in 0..S::NR_VECTORS {
            multipliers[v] = s.read_multipliers::<CELL>(group.cast::<i8>().add(v * S::LANES));
        }
        if PREFETCH {
            prefetch_stream(s, group, S::NR / 4);
        }
        for word in 0..group_words(CELL) {
            if PREFETCH {
                prefetch_stream(s, codes.add(word * S::NR), S::NR);
            }
            for v in 0..S::NR_VECTORS {
                let codes = s.read_words(codes.add(word * S::NR + v * S::LANES));
                for pair in 0..16 / CELL {
                    each(word * 16 / CELL + pair, v, s.expand::<CELL>(codes, pair, multipliers[v]));
                }
            }
        }
    }
}

/// Unpacks a KC block to `[pairs, NR]`. Returns the words that it read, and the number of pairs.
#[inline(never)]
fn unpack_block<'a, S: Simd, const CELL: usize>(
    s: S,
    panel: &'a [i32],
    k_block: Range<usize>,
    unpacked: &mut [i32],
) -> (&'a [i32], usize) {
    let groups = k_block.start / (4 * CELL)..k_block.end.div_ceil(4 * CELL);
    let stride = group_stride(CELL, S::NR);
    let words = &panel[groups.start * stride..groups.end * stride];
    let pairs = groups.len() * 2 * CELL;
    let unpacked = &mut unpacked[..pairs * S::NR];
    s.run(
        #[inline(always)]
        || {
            for (group, to) in words.chunks_exact(stride).zip(unpacked.chunks_exact_mut(2 * CELL * S::NR)) {
                // SAFETY: a whole group, and the room for its pairs.
                unsafe {
                    unpack_group::<S, CELL, false>(
                        s,
                        group.as_ptr(),
                        #[inline(always)]
                        |pair, v, weights| {
                            s.write_words(to.as_mut_ptr().add(pair * S::NR + v * S::LANES), weights)
                        },
                    )
                }
            }
        },
    );
    (words, pairs)
}

/// The GEMV kernel for quantized weights, which go from their codes to the dot product in registers.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn gemv_kernel<S: Simd, const CELL: usize, const FUSED: bool>(
    panels: CodePanels<'_>,
    rounded: RoundedRow<'_, S::T>,
    task: &Gemv<'_, S>,
) {
    let s = task.s;
    let RoundedRow { words: left, scales: row_scales } = rounded;
    let stride = group_stride(CELL, S::NR);
    let groups = (panels.len - S::NR) / stride;
    assert!(groups * 2 * CELL <= left.len());
    // SAFETY: the caller's promise; and the panels and the row have every group, as checked.
    unsafe {
        task.each_step(
            #[inline(always)]
            |indices, totals| {
                let mut words = [left.as_ptr(); MAX_STREAMS];
                let mut scales = [[s.zero(); MAX_NR_VECTORS]; MAX_STREAMS];
                for stream in 0..S::STREAMS {
                    words[stream] = panels.groups(indices[stream]).as_ptr();
                    prefetch_stream(s, words[stream].sub(S::NR), S::NR);
                    let own = panels.scales::<S>(indices[stream]);
                    for v in 0..S::NR_VECTORS {
                        scales[stream][v] = s.load(&own, v * S::LANES);
                    }
                }
                for (k_block, &row_scale) in
                    pieces(0..groups, QUANTIZED_KC_WORDS / (2 * CELL)).zip(row_scales)
                {
                    let mut sums = [[s.splat_word(0); MAX_NR_VECTORS]; MAX_STREAMS];
                    for group in k_block {
                        let left = left.as_ptr().add(group * 2 * CELL);
                        for stream in 0..S::STREAMS {
                            let sums = &mut sums[stream];
                            unpack_group::<S, CELL, true>(
                                s,
                                words[stream].add(group * stride),
                                #[inline(always)]
                                |pair, v, weights| {
                                    sums[v] =
                                        s.dot_pairs::<FUSED>(sums[v], s.splat_word(*left.add(pair)), weights);
                                },
                            );
                        }
                    }
                    for stream in 0..S::STREAMS {
                        for v in 0..S::NR_VECTORS {
                            let sum = s.to_floats(sums[stream][v]) * scales[stream][v] * s.splat(row_scale);
                            totals[stream][v] = sum + totals[stream][v];
                        }
                    }
                }
            },
        )
    }
}
