//! Quantized weights on 16-bit lanes: each code times its multiplier is half of a word. They are unpacked to a panel
//! for the integer GEMM, or for few rows in registers.

use std::ops::Range;

use super::codes::{CodePanels, flipped_bits, group_stride, group_words};
use super::{KC, activation_rounder, kc_for};
use crate::gemm::few_rows::{FewRows, MAX_STREAMS, Tile, TileKernel, prefetch_stream, streams_at_once};
use crate::gemm::integer::Origin;
use crate::gemm::{MAX_NR_VECTORS, pack};
use crate::matrix::pieces;
use crate::pool::Scratch;
use crate::simd::{Simd, with_best_dot};

/// Unpacks one group of a panel. Calls `each` with a pair's index in the group and its row of weights. `reading`
/// gets the address and the length of each run of words before it is read.
///
/// # Safety
/// `group` must be valid for a group's words.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn unpack_group<S: Simd, const CELL: usize>(
    s: S,
    group: *const i32,
    reading: impl Fn(*const i32, usize),
    mut each: impl FnMut(usize, [S::W; MAX_NR_VECTORS]),
) {
    // SAFETY: a group is a panel's multipliers and then its words.
    unsafe {
        let mut multipliers = [s.splat_word(0); MAX_NR_VECTORS];
        for v in 0..S::NR_VECTORS {
            multipliers[v] = s.read_multipliers::<CELL>(group.cast::<i8>().add(v * S::LANES));
        }
        reading(group, S::NR / 4);
        for word in 0..group_words(CELL) {
            let codes = group.add(S::NR / 4 + word * S::NR);
            reading(codes, S::NR);
            for pair in 0..16 / CELL {
                let mut weights = multipliers;
                for v in 0..S::NR_VECTORS {
                    let codes =
                        s.xor(s.read_words(codes.add(v * S::LANES)), s.splat_word(flipped_bits(CELL)));
                    weights[v] = s.expand::<CELL>(codes, pair, multipliers[v]);
                }
                each(word * 16 / CELL + pair, weights);
            }
        }
    }
}

impl CodePanels<'_> {
    /// Unpacks the groups of a panel that cover `depth`, which starts at one, to `[pairs, NR]`.
    pub fn unpack_pairs<S: Simd>(self, s: S, panel: usize, depth: &Range<usize>, to: &mut [i32]) {
        match self.cell {
            4 => unpack_groups::<S, 4>(s, self.groups_of(panel, depth), to),
            _ => unpack_groups::<S, 8>(s, self.groups_of(panel, depth), to),
        }
    }

    /// [`unpack_floats`](super::unpack_floats) for weights with multipliers.
    #[inline(never)]
    pub(super) fn unpack_floats<S: Simd>(
        self,
        s: S,
        panel: usize,
        inputs: &Range<usize>,
        to: &mut [S::T],
        spare: &mut [i32],
    ) {
        self.unpack_pairs(s, panel, inputs, spare);
        let pairs = spare.chunks_exact(S::NR).take(inputs.len().div_ceil(2));
        s.run(
            #[inline(always)]
            || {
                let scales = self.scales(s, panel);
                for (pair, to) in pairs.zip(to.chunks_exact_mut(2 * S::NR)) {
                    for (half, one) in [1, 1 << 16].into_iter().enumerate() {
                        for (at, scales) in s.steps(S::NR).zip(scales) {
                            // SAFETY: the chunk is NR words, and this dot product is not the fused one.
                            let weights = unsafe {
                                s.dot_pairs::<false>(
                                    s.splat_word(0),
                                    s.read_words(pair.as_ptr().add(at)),
                                    s.splat_word(one),
                                )
                            };
                            s.store(to, half * S::NR + at, s.to_floats(weights) * scales);
                        }
                    }
                }
            },
        );
    }
}

#[inline(never)]
#[allow(clippy::needless_range_loop)]
fn unpack_groups<S: Simd, const CELL: usize>(s: S, groups: &[i32], to: &mut [i32]) {
    let groups = groups.chunks_exact(group_stride(CELL, S::NR));
    let to = to[..groups.len() * 2 * CELL * S::NR].chunks_exact_mut(2 * CELL * S::NR);
    s.run(
        #[inline(always)]
        || {
            for (group, to) in groups.zip(to) {
                // SAFETY: a whole group, and the room for its pairs.
                unsafe {
                    unpack_group::<S, CELL>(
                        s,
                        group.as_ptr(),
                        |_, _| {},
                        #[inline(always)]
                        |pair, weights| {
                            for v in 0..S::NR_VECTORS {
                                s.write_words(to.as_mut_ptr().add(pair * S::NR + v * S::LANES), weights[v]);
                            }
                        },
                    )
                }
            }
        },
    );
}

/// The words from one rounded row to the next, within a KC block.
const ROW_STRIDE: usize = pack::row_stride(KC / 2);

/// The kernel for few rows, with those rows rounded.
#[derive(Clone, Copy)]
struct WordKernel<'a, T, const CELL: usize> {
    panels: CodePanels<'a>,
    rows: usize,
    depth: usize,
    /// `[KC blocks, rows, ROW_STRIDE]`
    words: &'a [i32],
    /// `[KC blocks, rows]`
    scales: &'a [T],
}

pub fn run_few_rows<S: Simd>(
    task: &FewRows<'_, S>,
    panels: CodePanels<'_>,
    mut scratch: Scratch<'_>,
    are_rounded: bool,
) {
    let a = task.gemm.a;
    let rows = a.rows();
    let depth = a.cols();
    let lines = depth.div_ceil(kc_for(depth)) * rows;
    let words = scratch.take::<i32>(lines * ROW_STRIDE);
    let scales = scratch.take::<S::T>(lines);
    if !are_rounded {
        let rounder = activation_rounder(task.s, &task.gemm);
        for (index, k_block) in pieces(0..depth, kc_for(depth)).enumerate() {
            let origin = Origin { line: 0, depth: k_block.start };
            let words = &mut words[index * rows * ROW_STRIDE..];
            rounder.round_lines(a.columns(k_block), origin, words, ROW_STRIDE, &mut scales[index * rows..]);
        }
    }
    match panels.cell {
        4 => task.run_with(&WordKernel::<_, 4> { panels, rows, depth, words, scales }),
        _ => task.run_with(&WordKernel::<_, 8> { panels, rows, depth, words, scales }),
    }
}

impl<S: Simd, const CELL: usize> TileKernel<S> for WordKernel<'_, S::T, CELL> {
    const HAS_TALL_TILES: bool = CELL == 8;

    #[inline(never)]
    fn run<const ROWS: usize>(&self, s: S, tile: Tile<'_, S>) {
        assert!(tile.first_row + ROWS <= self.rows);
        // SAFETY: the tile's rows are among the rounded ones, as checked.
        unsafe { with_best_dot!(s, add_products::<CELL, ROWS>(s, *self, tile)) }
    }
}

/// # Safety
/// The tile's rows must be among the kernel's.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_products<S: Simd, const CELL: usize, const ROWS: usize, const FUSED: bool>(
    s: S,
    kernel: WordKernel<'_, S::T, CELL>,
    tile: Tile<'_, S>,
) {
    let streams = const { streams_at_once::<S>(ROWS) };
    let stride = group_stride(CELL, S::NR);
    for (index, k_block) in pieces(0..kernel.depth, kc_for(kernel.depth)).enumerate() {
        let line = index * kernel.rows + tile.first_row;
        let left = kernel.words[line * ROW_STRIDE..].as_ptr();
        let mut codes = [left; MAX_STREAMS];
        for stream in 0..streams {
            codes[stream] = kernel.panels.groups_of(tile.panels[stream], &k_block).as_ptr();
        }
        let mut sums = [[[s.splat_word(0); MAX_NR_VECTORS]; ROWS]; MAX_STREAMS];
        for group in 0..k_block.len().div_ceil(4 * CELL) {
            for stream in 0..streams {
                let sums = &mut sums[stream];
                // SAFETY: the caller's promise. The panel has the block's groups, and the rows are padded to whole ones.
                unsafe {
                    unpack_group::<S, CELL>(
                        s,
                        codes[stream].add(group * stride),
                        prefetch_stream::<S, i32, ROWS>,
                        #[inline(always)]
                        |pair, weights| {
                            for row in 0..ROWS {
                                let pair =
                                    s.splat_word(*left.add(row * ROW_STRIDE + group * 2 * CELL + pair));
                                for v in 0..S::NR_VECTORS {
                                    sums[row][v] = s.dot_pairs::<FUSED>(sums[row][v], pair, weights[v]);
                                }
                            }
                        },
                    );
                }
            }
        }
        for stream in 0..streams {
            let scales = kernel.panels.scales(s, tile.panels[stream]);
            let mut values = [[s.zero(); MAX_NR_VECTORS]; ROWS];
            for row in 0..ROWS {
                let row_scale = s.splat(kernel.scales[line + row]);
                for v in 0..S::NR_VECTORS {
                    values[row][v] = s.to_floats(sums[stream][row][v]) * scales[v] * row_scale;
                }
            }
            tile.add(&k_block, stream, values);
        }
    }
}
