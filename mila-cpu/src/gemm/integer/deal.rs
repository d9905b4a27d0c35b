//! Dealing packed codes out as 16-bit weights: into a panel for the tiles, or straight into one row's sums.

use std::ops::Range;

use mila_core::Element;

use super::codes::{group_stride, group_words};
use super::tile::{Right, with_best_dot};
use super::{CODES_ROOM, CODES_SPAN};
use crate::gemm::MOST_VECTORS;
use crate::gemm::row::{MOST_STREAMS, Row, fetch};
use crate::matrix::pieces;
use crate::simd::{MAX_LANES, Simd};

/// The panels of one matrix of [`PackedCodes`](super::PackedCodes), each of `len` words and `width` rows.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub words: &'a [i32],
    pub len: usize,
    pub width: usize,
    pub cell: usize,
}

impl<'a> Panels<'a> {
    /// A panel's groups.
    #[inline(always)]
    pub fn one(self, panel: usize) -> &'a [i32] {
        &self.words[panel * self.len..][self.width..self.len]
    }

    #[inline(always)]
    pub fn stored_scales(self, panel: usize) -> &'a [f32] {
        bytemuck::cast_slice(&self.words[panel * self.len..][..self.width])
    }

    #[inline(always)]
    pub fn scales<S: Simd>(self, panel: usize) -> [S::T; MOST_VECTORS * MAX_LANES] {
        let mut widened = [bytemuck::Zeroable::zeroed(); MOST_VECTORS * MAX_LANES];
        for (to, &scale) in widened.iter_mut().zip(&self.stored_scales(panel)[..S::PANEL]) {
            *to = S::T::from_f64(scale.into());
        }
        widened
    }

    /// Deals a span of one panel, which starts at a group, into `expanded`.
    #[inline(always)]
    pub fn expand<'e, S: Simd>(
        self,
        s: S,
        (panel, span): (usize, Range<usize>),
        expanded: &'e mut [i32],
        scales: &'e [S::T],
    ) -> Right<'e, S::T> {
        let (words, pairs) = match self.cell {
            4 => expand::<S, 4>(s, self.one(panel), span, expanded),
            _ => expand::<S, 8>(s, self.one(panel), span, expanded),
        };
        // The codes that follow come from memory while the tiles work on these.
        let ahead =
            (words.as_ptr_range().end, CODES_SPAN / (4 * self.cell) * group_stride(self.cell, S::PANEL));
        Right { words: expanded, pairs, scales, ahead }
    }

    /// `rounded` has the row's pairs, and the scale of each span.
    ///
    /// # Safety
    /// As [`Row::run`].
    #[inline(never)]
    pub unsafe fn multiply_row<S: Simd>(self, rounded: (&[i32], &[S::T]), row: &Row<'_, S>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.cell {
                4 => with_best_dot!(row.s, one_row::<4>(self, rounded, row)),
                _ => with_best_dot!(row.s, one_row::<8>(self, rounded, row)),
            }
        }
    }
}

/// Gives `each` every pair's number within the group, a vector's number within the panel, and its weights.
/// With `FETCH` it asks for later words as it goes.
///
/// # Safety
/// `group` must be valid for a group's words.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn deal<S: Simd, const CELL: usize, const FETCH: bool>(
    s: S,
    group: *const i32,
    mut each: impl FnMut(usize, usize, S::W),
) {
    // SAFETY: a group is a panel's multipliers and then its words.
    unsafe {
        let mut multipliers = [s.splat_word(0); MOST_VECTORS];
        let codes = group.add(S::PANEL / 4);
        for v in 0..S::TILE_VECTORS {
            multipliers[v] = s.read_multipliers::<CELL>(group.cast::<i8>().add(v * S::LANES));
        }
        if FETCH {
            fetch(s, group, S::PANEL / 4);
        }
        for word in 0..group_words(CELL) {
            if FETCH {
                fetch(s, codes.add(word * S::PANEL), S::PANEL);
            }
            for v in 0..S::TILE_VECTORS {
                let codes = s.read_words(codes.add(word * S::PANEL + v * S::LANES));
                for pair in 0..16 / CELL {
                    each(word * 16 / CELL + pair, v, s.expand::<CELL>(codes, pair, multipliers[v]));
                }
            }
        }
    }
}

/// Gives the words that it read, and the pairs that they held.
#[inline(never)]
fn expand<'a, S: Simd, const CELL: usize>(
    s: S,
    panel: &'a [i32],
    span: Range<usize>,
    expanded: &mut [i32],
) -> (&'a [i32], usize) {
    let groups = span.start / (4 * CELL)..span.end.div_ceil(4 * CELL);
    let stride = group_stride(CELL, S::PANEL);
    let words = &panel[groups.start * stride..groups.end * stride];
    let pairs = groups.len() * 2 * CELL;
    let expanded = &mut expanded[..pairs * S::PANEL];
    s.run(
        #[inline(always)]
        || {
            for (group, to) in words.chunks_exact(stride).zip(expanded.chunks_exact_mut(2 * CELL * S::PANEL))
            {
                // SAFETY: a whole group, and the room for its pairs.
                unsafe {
                    deal::<S, CELL, false>(
                        s,
                        group.as_ptr(),
                        #[inline(always)]
                        |pair, v, weights| {
                            s.write_words(to.as_mut_ptr().add(pair * S::PANEL + v * S::LANES), weights)
                        },
                    )
                }
            }
        },
    );
    (words, pairs)
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn one_row<S: Simd, const CELL: usize, const FUSED: bool>(
    panels: Panels<'_>,
    (left, row_scales): (&[i32], &[S::T]),
    row: &Row<'_, S>,
) {
    let s = row.s;
    let stride = group_stride(CELL, S::PANEL);
    let groups = (panels.len - S::PANEL) / stride;
    assert!(groups * 2 * CELL <= left.len());
    // SAFETY: the caller's promise; and the panels and the row have every group, as checked.
    unsafe {
        row.each_step(
            #[inline(always)]
            |numbers, totals| {
                let mut words = [left.as_ptr(); MOST_STREAMS];
                let mut scales = [[s.zero(); MOST_VECTORS]; MOST_STREAMS];
                for stream in 0..S::STREAMS {
                    words[stream] = panels.one(numbers[stream]).as_ptr();
                    fetch(s, words[stream].sub(S::PANEL), S::PANEL);
                    let own = panels.scales::<S>(numbers[stream]);
                    for v in 0..S::TILE_VECTORS {
                        scales[stream][v] = s.load(&own, v * S::LANES);
                    }
                }
                for (span, &row_scale) in pieces(0..groups, CODES_ROOM / (2 * CELL)).zip(row_scales) {
                    let mut sums = [[s.splat_word(0); MOST_VECTORS]; MOST_STREAMS];
                    for group in span {
                        let left = left.as_ptr().add(group * 2 * CELL);
                        for stream in 0..S::STREAMS {
                            let sums = &mut sums[stream];
                            deal::<S, CELL, true>(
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
                        for v in 0..S::TILE_VECTORS {
                            let sum = s.to_floats(sums[stream][v]) * scales[stream][v] * s.splat(row_scale);
                            totals[stream][v] = sum + totals[stream][v];
                        }
                    }
                }
            },
        )
    }
}
