//! GEMM with weights in blocks, as GGUF has them: `code * scale + offset`.
//!
//! A block's codes are multiplied as integers (`lanes.rs`), and that sum times the block's scale is added to a float.
//! The offsets are a small float GEMM of their own, with the sum of each block's activations.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use mila_core::quantize::Blocks;

use super::codes::CodePanels;
use super::lanes::{Lanes, Pairs, Sums};
use super::quads::GROUP;
use super::{KC, kc_for};
use crate::gemm::few_rows::{FewRows, MAX_STREAMS, Tile, TileKernel, prefetch_stream, streams_at_once};
use crate::gemm::output::Output;
use crate::gemm::prefetch::Upcoming;
use crate::gemm::task::{Block, Method, Product, Side};
use crate::gemm::{Gemm, MAX_NR_VECTORS};
use crate::matrix::{Matrix, pieces};
use crate::pool::Scratch;
use crate::simd::math::read_stored;
use crate::simd::{Floats, Simd, Vector, with_best_dot};

/// The rows of the microkernel. Each needs registers for a block's integer sums and for its float sums.
const ROWS: usize = 3;
/// The most blocks in a KC block.
const MOST_BLOCKS: usize = KC / GROUP;

type Totals<S, const HEIGHT: usize> = [[<S as Floats>::V; MAX_NR_VECTORS]; HEIGHT];

/// Rounded rows of one KC block.
#[derive(Clone, Copy)]
struct Rows<'a, T> {
    /// `[rows, ROW_WORDS]`
    words: &'a [i32],
    scales: &'a [T],
    /// `[rows, MOST_BLOCKS]`: the sum of each block's activations, if the weights have offsets.
    sums: &'a [T],
}

/// The bytes of the three parts of this many [`Rows`].
fn row_bytes<S: Simd, L: Lanes<S>>(rows: usize) -> [usize; 3] {
    let float = size_of::<S::T>();
    [4 * L::ROW_WORDS, float, MOST_BLOCKS * float].map(|bytes| rows * bytes)
}

/// Rounds `values`, which is one KC block, into `to`, which has room for `room` rows.
fn round_rows<S: Simd, L: Lanes<S>>(
    s: S,
    gemm: &Gemm<'_, S::T>,
    blocks: Blocks,
    values: Matrix<'_, S::T>,
    (to, room): (&mut [u8], usize),
) {
    let [words, scales, _] = row_bytes::<S, L>(room);
    let (words, to) = to.split_at_mut(words);
    let (scales, sums) = to.split_at_mut(scales);
    L::round(s, gemm, values, cast_slice_mut(words), cast_slice_mut(scales));
    if !blocks.has_offsets {
        return;
    }
    let sums: &mut [S::T] = cast_slice_mut(sums);
    s.run(
        #[inline(always)]
        || {
            for (row, sums) in (0..values.rows()).zip(sums.chunks_exact_mut(MOST_BLOCKS)) {
                for (sum, block) in sums.iter_mut().zip(values.row(row).chunks_exact(blocks.size)) {
                    let mut lanes = s.zero();
                    for at in s.steps(block.len()) {
                        lanes = lanes + s.load(block, at);
                    }
                    *sum = lanes.sum();
                }
            }
        },
    );
}

impl<'a, T: bytemuck::Pod> Rows<'a, T> {
    /// The `HEIGHT` rows from `first` of those that [`round_rows`] wrote.
    #[inline(always)]
    fn of<S: Simd<T = T>, L: Lanes<S>, const HEIGHT: usize>(
        bytes: &'a [u8],
        room: usize,
        first: usize,
    ) -> Self {
        let [words, scales, sums] = row_bytes::<S, L>(room);
        Self {
            words: &cast_slice(&bytes[..words])[first * L::ROW_WORDS..][..HEIGHT * L::ROW_WORDS],
            scales: &cast_slice(&bytes[words..][..scales])[first..][..HEIGHT],
            sums: &cast_slice(&bytes[words + scales..][..sums])[first * MOST_BLOCKS..]
                [..HEIGHT * MOST_BLOCKS],
        }
    }
}

/// A panel's blocks within one KC block, stored or unpacked.
///
/// # Safety
/// Each method must be given a block that the panel has.
trait Panel<S: Simd>: Copy {
    /// Unpacked vector `index` of a block's `group`, for the columns of vector `v`.
    unsafe fn codes(self, s: S, block: usize, group: usize, index: usize, v: usize) -> S::W;
    unsafe fn scales(self, s: S, block: usize, v: usize) -> S::V;
    /// What is added to `code * scale`, with codes as the lanes count them.
    unsafe fn offsets(self, s: S, block: usize, v: usize) -> S::V;
}

struct StoredPanel<L> {
    words: *const i32,
    blocks: Blocks,
    stride: usize,
    /// The words of a block's floats, which its codes follow.
    floats: usize,
    lanes: PhantomData<L>,
}

impl<L> Clone for StoredPanel<L> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<L> Copy for StoredPanel<L> {}

impl<L> StoredPanel<L> {
    #[inline(always)]
    fn new(panels: CodePanels<'_>, blocks: Blocks, panel: usize, depth: &Range<usize>) -> Self {
        let words = panels.groups_of(panel, depth).as_ptr();
        Self { words, blocks, stride: panels.stride(), floats: panels.factor_words(), lanes: PhantomData }
    }

    /// A vector of a block's floats, from the one at `at`.
    #[inline(always)]
    unsafe fn read<S: Simd>(self, s: S, block: usize, at: usize) -> S::V {
        // SAFETY: the caller's promise.
        unsafe {
            let floats = self.words.add(block * self.stride);
            if self.blocks.is_half {
                read_stored(s, floats.cast::<f16>().add(at))
            } else {
                read_stored(s, floats.cast::<f32>().add(at))
            }
        }
    }
}

impl<S: Simd, L: Lanes<S>> Panel<S> for StoredPanel<L> {
    #[inline(always)]
    unsafe fn codes(self, s: S, block: usize, group: usize, index: usize, v: usize) -> S::W {
        let at = block * self.stride + self.floats + group * GROUP * L::CELL / 32 * S::NR + v * S::LANES;
        // SAFETY: the caller's promise.
        unsafe { L::unpack(s, self.words.add(at), index) }
    }

    #[inline(always)]
    unsafe fn scales(self, s: S, block: usize, v: usize) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { self.read(s, block, v * S::LANES) }
    }

    #[inline(always)]
    unsafe fn offsets(self, s: S, block: usize, v: usize) -> S::V {
        // SAFETY: the caller's promise.
        let (scales, offsets) =
            unsafe { (self.read(s, block, v * S::LANES), self.read(s, block, S::NR + v * S::LANES)) };
        if L::CELL == 4 { scales.mul_add(s.constant(8.0), offsets) } else { offsets }
    }
}

/// A panel as [`InBlocks::pack`] leaves it.
#[derive(Clone, Copy)]
struct UnpackedPanel<T> {
    /// `[blocks, 2, NR]`: scales and offsets.
    floats: *const T,
    /// `[blocks, groups, unpacked, NR]`
    codes: *const i32,
    groups: usize,
    unpacked: usize,
}

impl<S: Simd> Panel<S> for UnpackedPanel<S::T> {
    #[inline(always)]
    unsafe fn codes(self, s: S, block: usize, group: usize, index: usize, v: usize) -> S::W {
        let vector = (block * self.groups + group) * self.unpacked + index;
        // SAFETY: the caller's promise.
        unsafe { s.read_words(self.codes.add(vector * S::NR + v * S::LANES)) }
    }

    #[inline(always)]
    unsafe fn scales(self, s: S, block: usize, v: usize) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { s.read(self.floats.add(2 * block * S::NR + v * S::LANES)) }
    }

    #[inline(always)]
    unsafe fn offsets(self, s: S, block: usize, v: usize) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { s.read(self.floats.add((2 * block + 1) * S::NR + v * S::LANES)) }
    }
}

/// Adds one block, which is `groups` groups, to the `totals` of `HEIGHT` rows.
///
/// # Safety
/// The panel and the rows must have the block, and `FUSED` is as for `dot_pairs`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_block<S: Simd, L: Lanes<S>, const HEIGHT: usize, const FUSED: bool>(
    s: S,
    rows: Rows<'_, S::T>,
    panel: impl Panel<S>,
    [block, groups]: [usize; 2],
    totals: &mut Totals<S, HEIGHT>,
) {
    let mut sums: Sums<S, HEIGHT> = [[s.splat_word(0); MAX_NR_VECTORS]; HEIGHT];
    // SAFETY: the caller's promise.
    unsafe {
        for group in 0..groups {
            L::add_group::<HEIGHT, FUSED>(
                s,
                rows.words.as_ptr(),
                block * groups + group,
                #[inline(always)]
                |index, v| panel.codes(s, block, group, index, v),
                &mut sums,
            );
        }
        for v in 0..S::NR_VECTORS {
            let scales = panel.scales(s, block, v);
            for row in 0..HEIGHT {
                totals[row][v] = s.to_floats(sums[row][v]).mul_add(scales, totals[row][v]);
            }
        }
    }
}

/// Scales the `totals` of a KC block by their rows, and adds the offsets of its first `with_offsets` blocks.
///
/// # Safety
/// The panel must have those blocks.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn finished<S: Simd, const HEIGHT: usize>(
    s: S,
    rows: Rows<'_, S::T>,
    panel: impl Panel<S>,
    with_offsets: usize,
    mut totals: Totals<S, HEIGHT>,
) -> Totals<S, HEIGHT> {
    for row in 0..HEIGHT {
        for v in 0..S::NR_VECTORS {
            totals[row][v] = totals[row][v] * s.splat(rows.scales[row]);
        }
    }
    for block in 0..with_offsets.min(MOST_BLOCKS) {
        for v in 0..S::NR_VECTORS {
            // SAFETY: the caller's promise.
            let offsets = unsafe { panel.offsets(s, block, v) };
            for row in 0..HEIGHT {
                totals[row][v] =
                    offsets.mul_add(s.splat(rows.sums[row * MOST_BLOCKS + block]), totals[row][v]);
            }
        }
    }
    totals
}

/// Multiplies blocks of many rows, for which the codes are unpacked first.
pub struct InBlocks<'a, S: Simd, L> {
    s: S,
    gemm: Gemm<'a, S::T>,
    panels: CodePanels<'a>,
    blocks: Blocks,
    kc: usize,
    lanes: PhantomData<L>,
}

impl<'a, S: Simd, L: Lanes<S>> InBlocks<'a, S, L> {
    pub fn new(s: S, gemm: Gemm<'a, S::T>, panels: CodePanels<'a>, blocks: Blocks) -> Self {
        Self { s, gemm, panels, blocks, kc: kc_for(gemm.a.cols()), lanes: PhantomData }
    }

    /// The bytes of the floats and of the codes of an [`UnpackedPanel`].
    fn panel_bytes(&self) -> [usize; 2] {
        let floats = self.kc / self.blocks.size * 2 * size_of::<S::T>();
        [floats, self.kc / GROUP * L::UNPACKED * size_of::<i32>()].map(|bytes| bytes * S::NR)
    }

    #[inline(never)]
    fn unpack(&self, panel: usize, depth: &Range<usize>, to: &mut [u8]) {
        let Self { s, blocks, .. } = *self;
        let stored = StoredPanel::<L>::new(self.panels, blocks, panel, depth);
        let (floats, codes) = to.split_at_mut(self.panel_bytes()[0]);
        let groups = blocks.size / GROUP;
        let floats = cast_slice_mut::<u8, S::T>(floats).chunks_exact_mut(2 * S::NR);
        let codes = cast_slice_mut::<u8, i32>(codes).chunks_exact_mut(groups * L::UNPACKED * S::NR);
        s.run(
            #[inline(always)]
            || {
                for (block, (floats, codes)) in floats.zip(codes).take(depth.len() / blocks.size).enumerate()
                {
                    for v in 0..S::NR_VECTORS {
                        // SAFETY: the panel has the blocks of `depth`, and the chunks have room for one.
                        unsafe {
                            s.store(floats, v * S::LANES, stored.scales(s, block, v));
                            if blocks.has_offsets {
                                s.store(floats, S::NR + v * S::LANES, stored.offsets(s, block, v));
                            }
                            for group in 0..groups {
                                for index in 0..L::UNPACKED {
                                    let at = (group * L::UNPACKED + index) * S::NR + v * S::LANES;
                                    s.write_words(
                                        codes.as_mut_ptr().add(at),
                                        stored.codes(s, block, group, index, v),
                                    );
                                }
                            }
                        }
                    }
                }
            },
        );
    }
}

/// The rows that a block of A has room for: whole microtiles, and whole floats of any type.
fn room_for(rows: usize) -> usize {
    rows.next_multiple_of(2 * ROWS)
}

impl<S: Simd, L: Lanes<S>> Method<S::T> for InBlocks<'_, S, L> {
    fn kc(&self) -> usize {
        self.kc
    }

    fn line_bytes(&self, side: Side) -> usize {
        match side {
            Side::A => row_bytes::<S, L>(1).iter().sum(),
            Side::B => self.panel_bytes().iter().sum::<usize>() / S::NR,
        }
    }

    fn pack(&self, block: &Block, to: &mut [u8], _: &mut [u8]) {
        let Block { side, lines, depth } = block.clone();
        if side == Side::A {
            let to = (to, room_for(lines.len()));
            return round_rows::<S, L>(self.s, &self.gemm, self.blocks, self.gemm.a.block(lines, depth), to);
        }
        for (cols, to) in pieces(lines, S::NR).zip(to.chunks_exact_mut(self.panel_bytes().iter().sum())) {
            self.unpack(cols.start / S::NR, &depth, to);
        }
    }

    fn multiply(&self, product: Product<'_, S::T>, upcoming: &mut Upcoming) {
        let s = self.s;
        let Product { depth, a, b, mut c, addend, .. } = product;
        let rows = c.rows();
        assert!(depth.len() <= self.kc);
        let count = depth.len() / self.blocks.size;
        let [floats, codes] = self.panel_bytes();
        for (cols, panel) in pieces(0..c.cols(), S::NR).zip(b.chunks_exact(floats + codes)) {
            let output = Output::new(s, c.block(0..rows, cols.clone()), addend.block(0..rows, cols));
            let panel = (cast_slice(&panel[..floats]), cast_slice(&panel[floats..]));
            // SAFETY: the panel and the rows have the blocks of `depth`, as checked.
            unsafe {
                with_best_dot!(
                    s,
                    microkernel::<L>(s, (a, rows), panel, (self.blocks, count), output, upcoming)
                )
            };
        }
    }
}

/// Multiplies rounded rows with the first `count` blocks of an unpacked panel.
///
/// # Safety
/// Both must have that many blocks, and `FUSED` is as for `dot_pairs`.
#[inline(always)]
unsafe fn microkernel<S: Simd, L: Lanes<S>, const FUSED: bool>(
    s: S,
    (a, height): (&[u8], usize),
    (floats, codes): (&[S::T], &[i32]),
    (blocks, count): (Blocks, usize),
    output: Output<'_, S>,
    upcoming: &mut Upcoming,
) {
    let groups = blocks.size / GROUP;
    let panel =
        UnpackedPanel { floats: floats.as_ptr(), codes: codes.as_ptr(), groups, unpacked: L::UNPACKED };
    for first in (0..height).step_by(ROWS) {
        upcoming.source.advance();
        output.prefetch::<ROWS>(first, 0);
        let rows = Rows::of::<S, L, ROWS>(a, room_for(height), first);
        let mut totals = [[s.zero(); MAX_NR_VECTORS]; ROWS];
        // SAFETY: the caller's promise.
        unsafe {
            for block in 0..count {
                add_block::<S, L, ROWS, FUSED>(s, rows, panel, [block, groups], &mut totals);
            }
            output.write(first, 0, finished(s, rows, panel, count * usize::from(blocks.has_offsets), totals));
        }
    }
}

/// The kernel for few rows, with those rows rounded.
struct BlockKernel<'a, L> {
    panels: CodePanels<'a>,
    blocks: Blocks,
    depth: usize,
    /// The rows that each KC block of `rounded` has room for.
    room: usize,
    rounded: &'a [u8],
    lanes: PhantomData<L>,
}

pub fn run_few_rows<S: Simd, L: Lanes<S>>(
    task: &FewRows<'_, S>,
    (panels, blocks): (CodePanels<'_>, Blocks),
    mut scratch: Scratch<'_>,
    are_rounded: bool,
) {
    let a = task.gemm.a;
    let depth = a.cols();
    let room = a.rows().next_multiple_of(2);
    let bytes = row_bytes::<S, L>(room).iter().sum();
    let rounded = scratch.take::<u8>(depth.div_ceil(kc_for(depth)) * bytes);
    if !are_rounded {
        for (k_block, to) in pieces(0..depth, kc_for(depth)).zip(rounded.chunks_exact_mut(bytes)) {
            round_rows::<S, L>(task.s, &task.gemm, blocks, a.columns(k_block), (to, room));
        }
    }
    task.run_with(&BlockKernel::<L> { panels, blocks, depth, room, rounded, lanes: PhantomData });
}

impl<S: Simd, L: Lanes<S>> TileKernel<S> for BlockKernel<'_, L> {
    const HAS_TALL_TILES: bool = L::IS_HOT;

    #[inline(never)]
    fn run<const HEIGHT: usize>(&self, s: S, tile: Tile<'_, S>) {
        // SAFETY: it needs only the fused instructions, which the macro sees to.
        unsafe { with_best_dot!(s, add_products::<L, HEIGHT>(s, self, tile)) }
    }
}

/// # Safety
/// `FUSED` is as for `dot_pairs`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_products<S: Simd, L: Lanes<S>, const HEIGHT: usize, const FUSED: bool>(
    s: S,
    kernel: &BlockKernel<'_, L>,
    tile: Tile<'_, S>,
) {
    let &BlockKernel { panels, blocks, depth, room, rounded, .. } = kernel;
    let streams = const { streams_at_once::<S>(HEIGHT) };
    let groups = blocks.size / GROUP;
    let bytes = row_bytes::<S, L>(room).iter().sum();
    for (k_block, rounded) in pieces(0..depth, kc_for(depth)).zip(rounded.chunks_exact(bytes)) {
        let rows = Rows::of::<S, L, HEIGHT>(rounded, room, tile.first_row);
        let count = k_block.len() / blocks.size;
        let mut stored = [StoredPanel::<L>::new(panels, blocks, tile.panels[0], &k_block); MAX_STREAMS];
        for stream in 1..streams {
            stored[stream] = StoredPanel::new(panels, blocks, tile.panels[stream], &k_block);
        }
        let mut totals = [[[s.zero(); MAX_NR_VECTORS]; HEIGHT]; MAX_STREAMS];
        // SAFETY: the caller's promise. The panels and the rows have the blocks of `k_block`.
        unsafe {
            for block in 0..count {
                for stream in 0..streams {
                    let panel = stored[stream];
                    prefetch_stream::<S, i32, HEIGHT>(panel.words.add(block * panel.stride), panel.stride);
                    add_block::<S, L, HEIGHT, FUSED>(s, rows, panel, [block, groups], &mut totals[stream]);
                }
            }
            for stream in 0..streams {
                let with_offsets = count * usize::from(blocks.has_offsets);
                tile.add(&k_block, stream, finished(s, rows, stored[stream], with_offsets, totals[stream]));
            }
        }
    }
}

/// Writes the weights of a panel's `inputs`, which start at a block, as floats of `[inputs, NR]`.
#[inline(never)]
pub fn unpack_floats<S: Simd, const CELL: usize>(
    s: S,
    (panels, blocks): (CodePanels<'_>, Blocks),
    panel: usize,
    inputs: &Range<usize>,
    to: &mut [S::T],
) {
    let stored = StoredPanel::<Pairs<CELL>>::new(panels, blocks, panel, inputs);
    let groups = blocks.size / GROUP;
    let least = s.constant(if CELL == 4 && blocks.has_offsets { 8.0 } else { 0.0 });
    s.run(
        #[inline(always)]
        || {
            for (at, to) in to.chunks_exact_mut(GROUP * S::NR).take(inputs.len().div_ceil(GROUP)).enumerate()
            {
                let block = at / groups;
                for v in 0..S::NR_VECTORS {
                    // SAFETY: the panel has the blocks of `inputs`, and this dot product is not the fused one.
                    unsafe {
                        let scales = stored.scales(s, block, v);
                        let offsets = if blocks.has_offsets {
                            stored.read(s, block, S::NR + v * S::LANES)
                        } else {
                            s.zero()
                        };
                        for input in 0..GROUP {
                            let pair = stored.codes(s, block, at % groups, input / 2, v);
                            let half = s.splat_word(1 << (input % 2 * 16));
                            let codes =
                                s.to_floats(s.dot_pairs::<false>(s.splat_word(0), pair, half)) + least;
                            s.store(to, input * S::NR + v * S::LANES, codes * scales + offsets);
                        }
                    }
                }
            }
        },
    );
}
