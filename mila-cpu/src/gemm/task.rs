//! One thread's block of a GEMM: the loops that pack the operands and multiply them, in any arithmetic.
//!
//! The operand with more lines is the *outer* one. Its blocks are packed one at a time, and each stays in L2 while
//! all blocks of the *inner* operand stream past. Those are packed on first use and kept, so each element of either
//! operand is packed once.

use std::ops::Range;

use mila_core::Element;

use super::prefetch::{CACHE_LINE, Region, Upcoming};
use super::{Addend, EpilogueFn, Gemm, MR};
use crate::matrix::{MatrixMut, pieces};
use crate::pool::Scratch;
use crate::processor::PROCESSOR;

/// The most rows of a block of A, and the most columns of a block of B.
pub const MAX_BLOCK_ROWS: usize = 24 * MR;
pub const MAX_BLOCK_COLS: usize = 256;
/// The lines of a block of the inner operand.
const INNER_ROWS: usize = 8 * MR;
const INNER_COLS: usize = 128;
/// Blocks of A are cut at multiples of this, and blocks of B at multiples of [`column_unit`].
pub const ROW_UNIT: usize = 2 * MR;

/// A thread's room for the inner operand, for one block of the outer, and for packing.
pub const INNER_BYTES: usize = 4 << 20;
const OUTER_BYTES: usize = 512 << 10;
const SPARE_BYTES: usize = 320 << 10;
pub const SCRATCH_BYTES: usize = INNER_BYTES + OUTER_BYTES + SPARE_BYTES;

/// Two panels of B, and whole groups of quantized weights.
pub fn column_unit(nr: usize) -> usize {
    (2 * nr).max(32)
}

/// One of the two operands. Its *lines* are the rows of A, or the columns of B.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    A,
    B,
}

/// Some lines of an operand, within one KC block.
#[derive(Clone)]
pub struct Block {
    pub side: Side,
    pub lines: Range<usize>,
    pub depth: Range<usize>,
}

/// A block of each operand, as [`Method::pack`] left it, and where their product goes.
pub struct Product<'a, T> {
    pub rows: Range<usize>,
    pub depth: Range<usize>,
    pub a: &'a [u8],
    pub b: &'a [u8],
    pub c: MatrixMut<'a, T>,
    pub addend: Addend<'a, T>,
}

/// A way to multiply the blocks of one GEMM: in floats, or on integer lanes.
pub trait Method<T> {
    /// The depth of a KC block.
    fn kc(&self) -> usize;
    /// The most bytes that a packed line takes.
    fn line_bytes(&self, side: Side) -> usize;
    /// Packs `block` into `to`, which has room for whole panels.
    fn pack(&self, block: &Block, to: &mut [u8], spare: &mut [u8]);
    /// `c = addend + a * b`
    fn multiply(&self, product: Product<'_, T>, upcoming: &mut Upcoming);
}

/// How a GEMM is cut into blocks.
#[derive(Clone, Copy)]
pub struct Blocking {
    pub outer: Side,
    inner: Side,
    /// The lines of a block of each operand.
    pub outer_lines: usize,
    inner_lines: usize,
    /// The bytes of a packed block of the inner operand.
    slot_bytes: usize,
    k_blocks: usize,
    nr: usize,
}

impl Blocking {
    pub fn new<T>(method: &dyn Method<T>, outer: Side, depth: usize, nr: usize) -> Self {
        let (inner, inner_lines, unit, most) = match outer {
            Side::A => (Side::B, INNER_COLS, ROW_UNIT, MAX_BLOCK_ROWS),
            Side::B => (Side::A, INNER_ROWS, column_unit(nr), MAX_BLOCK_COLS),
        };
        // The rest of L2 is for the next block's source, the inner operand and C.
        let room = (PROCESSOR.l2_bytes * 5 / 16).min(OUTER_BYTES);
        Self {
            outer,
            inner,
            outer_lines: (room / method.line_bytes(outer) / unit * unit).clamp(unit, most),
            inner_lines,
            slot_bytes: (inner_lines * method.line_bytes(inner)).next_multiple_of(CACHE_LINE),
            k_blocks: depth.div_ceil(method.kc()),
            nr,
        }
    }

    /// Whether a thread can keep this many lines of the inner operand at their whole depth.
    pub fn keeps(&self, lines: usize) -> bool {
        lines.div_ceil(self.inner_lines) * self.k_blocks * self.slot_bytes <= INNER_BYTES
    }
}

/// One block of one GEMM's output.
pub struct Task<'a, T> {
    pub method: &'a dyn Method<T>,
    pub blocking: Blocking,
    pub gemm: Gemm<'a, T>,
    pub epilogue: Option<&'a EpilogueFn<'a, T>>,
    /// The row at which this GEMM starts in the output of a grouped GEMM. `rows` count from there.
    pub first_row: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    /// The lines of the whole outer operand. Those after the task's own are probably this thread's next.
    pub outer_end: usize,
    /// Whether the thread's last task had the same lines of the inner operand.
    pub has_same_inner: bool,
}

impl<T: Element> Task<'_, T> {
    pub fn run(&self, mut c: MatrixMut<'_, T>, mut scratch: Scratch<'_>) {
        let Self { method, blocking, .. } = *self;
        let slots = scratch.take::<u8>(INNER_BYTES);
        let packed_outer = scratch.take::<u8>(OUTER_BYTES);
        let spare = scratch.take::<u8>(SPARE_BYTES);
        let is_kept = blocking.keeps(self.lines(blocking.inner).len());
        let is_packed = is_kept && self.has_same_inner;
        // An inner block of B is read once, in order. One of A is read again for each panel of B.
        let lead = if blocking.inner == Side::B {
            2 * blocking.nr * method.line_bytes(Side::B)
        } else {
            blocking.slot_bytes
        };

        for span in
            pieces(self.lines(blocking.inner), INNER_BYTES / blocking.slot_bytes * blocking.inner_lines)
        {
            for (k_index, depth) in pieces(0..self.depth(), method.kc()).enumerate() {
                let first_slot =
                    if is_kept { k_index * span.len().div_ceil(blocking.inner_lines) } else { 0 };
                for (outer_index, lines) in
                    pieces(self.lines(blocking.outer), blocking.outer_lines).enumerate()
                {
                    let outer = Block { side: blocking.outer, lines, depth: depth.clone() };
                    method.pack(&outer, packed_outer, spare);
                    let microtiles = outer.lines.len() * span.len() / (MR * blocking.nr);
                    let mut upcoming = Upcoming::nothing(slots.as_ptr());
                    upcoming.source = self.source_after(&outer).over(microtiles);

                    for (index, lines) in pieces(span.clone(), blocking.inner_lines).enumerate() {
                        let inner = Block { side: blocking.inner, lines, depth: depth.clone() };
                        let slot =
                            &mut slots[(first_slot + index) * blocking.slot_bytes..][..blocking.slot_bytes];
                        if outer_index == 0 && !is_packed {
                            method.pack(&inner, slot, spare);
                        }
                        upcoming.packed = slot.as_ptr().wrapping_add(lead);
                        upcoming.packed_bytes = inner.lines.len() * method.line_bytes(inner.side);
                        let operands = [(&outer, &*packed_outer), (&inner, &*slot)];
                        self.multiply(operands, &mut c, &mut upcoming);
                    }
                }
            }
        }
    }

    fn depth(&self) -> usize {
        self.gemm.a.cols()
    }

    fn lines(&self, side: Side) -> Range<usize> {
        if side == Side::A { self.rows.clone() } else { self.cols.clone() }
    }

    /// The source of the outer block that this thread will probably pack after `block`.
    fn source_after(&self, block: &Block) -> Region {
        let own = self.lines(block.side);
        let (line, k) = match (block.lines.end < own.end, block.depth.end < self.depth()) {
            (true, _) => (block.lines.end, block.depth.start),
            (false, true) => (own.start, block.depth.end),
            (false, false) => (own.end, 0),
        };
        if line == self.outer_end {
            return Region::EMPTY;
        }
        let lines = line..self.outer_end.min(line + self.blocking.outer_lines);
        self.gemm.source(&Block { side: block.side, lines, depth: k..self.depth().min(k + self.method.kc()) })
    }

    /// Adds the product of two packed blocks to `c`, the task's block of the output. After the last KC block, the
    /// epilogue gets that part while it is in the cache.
    fn multiply(
        &self,
        mut operands: [(&Block, &[u8]); 2],
        c: &mut MatrixMut<'_, T>,
        upcoming: &mut Upcoming,
    ) {
        if operands[0].0.side == Side::B {
            operands.reverse();
        }
        let [(Block { lines: rows, depth, .. }, a), (Block { lines: cols, .. }, b)] = operands;
        let addend = if depth.start == 0 {
            self.gemm.addend.block(rows.clone(), cols.clone())
        } else {
            Addend::Output
        };
        let top = self.rows.start;
        let left = self.cols.start;
        let mut c = c.block(rows.start - top..rows.end - top, cols.start - left..cols.end - left);
        let product = Product { rows: rows.clone(), depth: depth.clone(), a, b, c: c.reborrow(), addend };
        self.method.multiply(product, upcoming);
        if let Some(epilogue) = self.epilogue
            && depth.end == self.depth()
        {
            epilogue(self.first_row + rows.start..self.first_row + rows.end, cols.clone(), c);
        }
    }
}
