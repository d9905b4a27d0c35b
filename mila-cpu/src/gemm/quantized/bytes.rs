//! Four-bit weights on 8-bit lanes, which do twice the multiplications of 16-bit ones in an instruction.
//!
//! The activations are rounded in groups (`quads.rs`), and each adds `(multiplier << shift) * dot(codes, group)` to an
//! i32.

use bytemuck::{cast_slice, cast_slice_mut};

use super::codes::{CodePanels, group_stride};
use super::kc_for;
use super::quads::{CORRECTION, GROUP, GROUPS, QUADS, ROW_WORDS, SCALE, SHIFT, round_rows};
use crate::gemm::few_rows::{FewRows, MAX_STREAMS, Tile, TileKernel, prefetch_stream, streams_at_once};
use crate::gemm::output::Output;
use crate::gemm::prefetch::{Region, Stream, Upcoming};
use crate::gemm::task::{Block, Method, Product, Side};
use crate::gemm::{Gemm, MAX_NR_VECTORS};
use crate::matrix::pieces;
use crate::pool::Scratch;
use crate::simd::{Simd, with_best_dot};

/// An unpacked group of a panel is `[QUADS + 1, NR]`: its quads, and then its multipliers.
const UNPACKED_GROUP: usize = QUADS + 1;
/// The rows of the microkernel. Each needs registers for its dot products and for its sums.
const ROWS: usize = 3;

/// Adds one group to the sums of `HEIGHT` rows. `quad` gives a quad of the codes, by its index and the vector's.
///
/// # Safety
/// `rows` must point at the group within the first of `HEIGHT` rounded rows, and `FUSED` is as for `dot_quads`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) unsafe fn add_group<S: Simd, const HEIGHT: usize, const FUSED: bool>(
    s: S,
    rows: *const i32,
    quad: impl Fn(usize, usize) -> S::W,
    multipliers: impl Fn(usize) -> S::W,
    sums: &mut [[S::W; MAX_NR_VECTORS]; HEIGHT],
) {
    // SAFETY: the caller's promise.
    unsafe {
        let field = |row: usize, field: usize| *rows.add(row * ROW_WORDS + field * GROUPS);
        let mut dots = [[s.splat_word(0); MAX_NR_VECTORS]; HEIGHT];
        for row in 0..HEIGHT {
            dots[row] = [s.splat_word(field(row, CORRECTION)); MAX_NR_VECTORS];
        }
        for index in 0..QUADS {
            let mut codes = [s.splat_word(0); MAX_NR_VECTORS];
            for v in 0..S::NR_VECTORS {
                codes[v] = quad(index, v);
            }
            for row in 0..HEIGHT {
                let activations = s.splat_word(field(row, index));
                for v in 0..S::NR_VECTORS {
                    dots[row][v] = s.dot_quads::<FUSED>(dots[row][v], codes[v], activations);
                }
            }
        }
        for row in 0..HEIGHT {
            let shift = field(row, SHIFT);
            for v in 0..S::NR_VECTORS {
                sums[row][v] = s.weigh_quads::<FUSED>(sums[row][v], dots[row][v], multipliers(v), shift);
            }
        }
    }
}

/// A block's `sums` times the scales of their rows and `columns`.
///
/// # Safety
/// `rows` must point at the first of `HEIGHT` rounded rows.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn scaled<S: Simd, const HEIGHT: usize>(
    s: S,
    sums: [[S::W; MAX_NR_VECTORS]; HEIGHT],
    rows: *const i32,
    columns: impl Fn(usize) -> S::V,
) -> [[S::V; MAX_NR_VECTORS]; HEIGHT] {
    let mut values = [[s.zero(); MAX_NR_VECTORS]; HEIGHT];
    for row in 0..HEIGHT {
        // SAFETY: the caller's promise.
        let scale = s.constant(unsafe { *rows.add(row * ROW_WORDS + SCALE).cast::<f32>() }.into());
        for v in 0..S::NR_VECTORS {
            values[row][v] = s.to_floats(sums[row][v]) * columns(v) * scale;
        }
    }
    values
}

/// Quad `index` of vector `v`, in a group as the panel has it.
///
/// # Safety
/// `group` must be valid for a group's words.
#[inline(always)]
unsafe fn stored_quad<S: Simd>(s: S, group: *const i32, index: usize, v: usize) -> S::W {
    // SAFETY: the caller's promise.
    s.nibbles(
        unsafe { s.read_words(group.add(S::NR / 4 + index / 2 * S::NR + v * S::LANES)) },
        index % 2 == 1,
    )
}

/// Multiplies blocks of many rows, for which the codes are unpacked first.
pub struct InBytes<'a, S: Simd> {
    s: S,
    gemm: Gemm<'a, S::T>,
    panels: CodePanels<'a>,
    kc: usize,
}

impl<'a, S: Simd> InBytes<'a, S> {
    pub fn new(s: S, gemm: Gemm<'a, S::T>, panels: CodePanels<'a>) -> Self {
        Self { s, gemm, panels, kc: kc_for(gemm.a.cols()) }
    }

    /// The words of an unpacked panel: its groups, and then its scales.
    fn panel_words(&self) -> usize {
        (self.kc / GROUP * UNPACKED_GROUP + 1) * S::NR
    }
}

impl<S: Simd> Method<S::T> for InBytes<'_, S> {
    fn kc(&self) -> usize {
        self.kc
    }

    fn line_bytes(&self, side: Side) -> usize {
        4 * if side == Side::A { ROW_WORDS } else { self.panel_words() / S::NR }
    }

    fn pack(&self, block: &Block, to: &mut [u8], _: &mut [u8]) {
        let s = self.s;
        let Block { side, lines, depth } = block.clone();
        let to = cast_slice_mut(to);
        if side == Side::A {
            return round_rows(s, self.gemm.a.block(lines, depth), to);
        }
        for (cols, to) in pieces(lines, S::NR).zip(to.chunks_exact_mut(self.panel_words())) {
            let (groups, scales) = to.split_at_mut(self.panel_words() - S::NR);
            self.panels.write_scales::<S::T>(&cols, cast_slice_mut(scales));
            let stored = self.panels.groups_of(cols.start / S::NR, &depth);
            // SAFETY: it needs only the fused instructions, which the macro sees to.
            unsafe { with_best_dot!(s, unpack_groups(s, stored, groups)) }
        }
    }

    fn multiply(&self, product: Product<'_, S::T>, upcoming: &mut Upcoming) {
        let s = self.s;
        let Product { depth, a, b, mut c, addend, .. } = product;
        let rows = c.rows();
        let groups = depth.len().div_ceil(GROUP);
        let microtiles = rows.div_ceil(ROWS);
        let a = &cast_slice(a)[..microtiles * ROWS * ROW_WORDS];
        let mut stream = upcoming.stream(groups * microtiles * c.cols().div_ceil(S::NR));
        for (cols, panel) in pieces(0..c.cols(), S::NR).zip(cast_slice(b).chunks_exact(self.panel_words())) {
            let output = Output::new(s, c.block(0..rows, cols.clone()), addend.block(0..rows, cols));
            let (codes, scales) = panel.split_at(self.panel_words() - S::NR);
            let codes = &codes[..groups * UNPACKED_GROUP * S::NR];
            // SAFETY: it needs only the fused instructions, which the macro sees to.
            unsafe {
                with_best_dot!(
                    s,
                    microkernel(s, a, codes, cast_slice(scales), output, &mut stream, &mut upcoming.source)
                )
            };
        }
    }
}

/// # Safety
/// `FUSED` is as for `dot_quads`.
#[inline(always)]
unsafe fn unpack_groups<S: Simd, const FUSED: bool>(s: S, stored: &[i32], to: &mut [i32]) {
    for (group, to) in
        stored.chunks_exact(group_stride(4, S::NR)).zip(to.chunks_exact_mut(UNPACKED_GROUP * S::NR))
    {
        for v in 0..S::NR_VECTORS {
            // SAFETY: both chunks are whole groups.
            unsafe {
                let to = to.as_mut_ptr().add(v * S::LANES);
                for index in 0..QUADS {
                    s.write_words(to.add(index * S::NR), stored_quad(s, group.as_ptr(), index, v));
                }
                let multipliers = s.read_quad_weights::<FUSED>(group.as_ptr().cast::<i8>().add(v * S::LANES));
                s.write_words(to.add(QUADS * S::NR), multipliers);
            }
        }
    }
}

/// Multiplies rounded rows with an unpacked panel, whose columns have these `scales`.
///
/// # Safety
/// `FUSED` is as for `dot_quads`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn microkernel<S: Simd, const FUSED: bool>(
    s: S,
    a: &[i32],
    codes: &[i32],
    scales: &[S::T],
    output: Output<'_, S>,
    ahead: &mut Stream,
    source: &mut Region,
) {
    let mut stream = *ahead;
    assert!(codes.len() <= GROUPS * UNPACKED_GROUP * S::NR);
    let scales = &scales[..S::NR];
    for (index, rows) in a.chunks_exact(ROWS * ROW_WORDS).enumerate() {
        source.advance();
        output.prefetch::<ROWS>(index * ROWS, 0);
        let mut sums = [[s.splat_word(0); MAX_NR_VECTORS]; ROWS];
        for (group, codes) in codes.chunks_exact(UNPACKED_GROUP * S::NR).enumerate() {
            stream.advance();
            // SAFETY: the chunks are whole rows and a whole group, and a row has every group, as checked.
            unsafe {
                add_group::<S, ROWS, FUSED>(
                    s,
                    rows.as_ptr().add(group),
                    #[inline(always)]
                    |index, v| s.read_words(codes.as_ptr().add(index * S::NR + v * S::LANES)),
                    #[inline(always)]
                    |v| s.read_words(codes.as_ptr().add(QUADS * S::NR + v * S::LANES)),
                    &mut sums,
                );
            }
        }
        // SAFETY: the chunk is whole rows.
        let values = unsafe {
            scaled(
                s,
                sums,
                rows.as_ptr(),
                #[inline(always)]
                |v| s.load(scales, v * S::LANES),
            )
        };
        output.write(index * ROWS, 0, values);
    }
    *ahead = stream;
}

/// The kernel for few rows, with those rows rounded.
#[derive(Clone, Copy)]
struct ByteKernel<'a> {
    panels: CodePanels<'a>,
    rows: usize,
    depth: usize,
    /// `[KC blocks, rows, ROW_WORDS]`
    words: &'a [i32],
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
    let words = scratch.take::<i32>(depth.div_ceil(kc_for(depth)) * rows * ROW_WORDS);
    if !are_rounded {
        for (k_block, words) in pieces(0..depth, kc_for(depth)).zip(words.chunks_exact_mut(rows * ROW_WORDS))
        {
            round_rows(task.s, a.columns(k_block), words);
        }
    }
    task.run_with(&ByteKernel { panels, rows, depth, words });
}

impl<S: Simd> TileKernel<S> for ByteKernel<'_> {
    #[inline(never)]
    fn run<const HEIGHT: usize>(&self, s: S, tile: Tile<'_, S>) {
        assert!(tile.first_row + HEIGHT <= self.rows);
        // SAFETY: the tile's rows are among the rounded ones, as checked.
        unsafe { with_best_dot!(s, add_products::<HEIGHT>(s, *self, tile)) }
    }
}

/// # Safety
/// The tile's rows must be among the kernel's, and `FUSED` is as for `dot_quads`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_products<S: Simd, const HEIGHT: usize, const FUSED: bool>(
    s: S,
    kernel: ByteKernel<'_>,
    tile: Tile<'_, S>,
) {
    let streams = const { streams_at_once::<S>(HEIGHT) };
    let stride = group_stride(4, S::NR);
    for (index, k_block) in pieces(0..kernel.depth, kc_for(kernel.depth)).enumerate() {
        let rows = kernel.words[(index * kernel.rows + tile.first_row) * ROW_WORDS..].as_ptr();
        let mut codes = [rows; MAX_STREAMS];
        for stream in 0..streams {
            codes[stream] = kernel.panels.groups_of(tile.panels[stream], &k_block).as_ptr();
        }
        let mut sums = [[[s.splat_word(0); MAX_NR_VECTORS]; HEIGHT]; MAX_STREAMS];
        for group in 0..k_block.len().div_ceil(GROUP) {
            for stream in 0..streams {
                // SAFETY: the caller's promise. The panel and the rows have the block's groups.
                unsafe {
                    let codes = codes[stream].add(group * stride);
                    prefetch_stream::<S, i32, HEIGHT>(codes, stride);
                    add_group::<S, HEIGHT, FUSED>(
                        s,
                        rows.add(group),
                        #[inline(always)]
                        |index, v| stored_quad(s, codes, index, v),
                        #[inline(always)]
                        |v| s.read_quad_weights::<FUSED>(codes.cast::<i8>().add(v * S::LANES)),
                        &mut sums[stream],
                    );
                }
            }
        }
        for stream in 0..streams {
            let scales = kernel.panels.scales(s, tile.panels[stream]);
            // SAFETY: the caller's promise.
            tile.add(&k_block, stream, unsafe { scaled(s, sums[stream], rows, |v| scales[v]) });
        }
    }
}
