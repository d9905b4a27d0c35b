//! Cutting a GEMM's output into tasks.

use std::ops::Range;

use super::MR;
use super::task::{Blocking, ROW_UNIT, Side, column_unit};

/// About the multiplications that make a task worth handing over.
const MIN_TASK_WORK: usize = 64 << 10;
/// The most tasks that one thread's share is cut into, for other threads to steal.
const MAX_TASKS_PER_SHARE: usize = 12;

/// A grid of `down` by `across` tasks.
#[derive(Clone, Copy)]
pub struct Grid {
    down: usize,
    across: usize,
    pub outer: Side,
    column_unit: usize,
}

/// Part `index` of `count` about equal parts of `0..len`, which are cut at multiples of `unit`.
fn part(index: usize, count: usize, len: usize, unit: usize) -> Range<usize> {
    let edge = |index: usize| (index * len.div_ceil(unit) / count * unit).min(len);
    edge(index)..edge(index + 1)
}

impl Grid {
    /// A share for each of `threads`. A thread packs its rows of A and its columns of B, so of the grids that keep
    /// the threads busy, this is the one with the fewest of those.
    pub fn for_threads(rows: usize, cols: usize, depth: usize, nr: usize, threads: usize) -> Self {
        /// Packing a line costs about as much as multiplying it with this many others.
        const PACKING: usize = 24;
        let column_unit = column_unit(nr);
        let threads = threads.min(rows.max(MR) * cols * depth / MIN_TASK_WORK).max(1);
        let cost = |&(down, across): &(usize, usize)| {
            let height = rows.div_ceil(down).next_multiple_of(ROW_UNIT);
            let width = cols.div_ceil(across).next_multiple_of(column_unit).min(cols);
            height * width + PACKING * (height + width)
        };
        // Of equal grids this takes the tallest, as other operations give each thread rows of its own too.
        let grids = (1..=threads).map(|across| (threads / across, across));
        let (down, across) = grids.min_by_key(cost).unwrap_or((1, 1));
        let outer = if rows >= cols { Side::A } else { Side::B };
        Self { down, across, outer, column_unit }
    }

    /// Cuts each share along the outer operand, if a thread can keep the packed inner one from task to task. That
    /// costs no more packing, and a slow thread then holds nobody up.
    pub fn refined(self, rows: usize, cols: usize, blocking: &Blocking) -> Self {
        let height = rows.div_ceil(self.down);
        let width = cols.div_ceil(self.across);
        let parts = |lines: usize| lines.div_ceil(blocking.outer_lines).clamp(1, MAX_TASKS_PER_SHARE);
        match self.outer {
            Side::A if blocking.keeps(width) => Self { down: self.down * parts(height), ..self },
            Side::B if blocking.keeps(height) => Self { across: self.across * parts(width), ..self },
            _ => self,
        }
    }

    pub fn tasks(&self) -> usize {
        self.down * self.across
    }

    /// The rows and the columns of a task. Consecutive tasks go along the outer operand.
    pub fn block(&self, task: usize, rows: usize, cols: usize) -> (Range<usize>, Range<usize>) {
        let (row, col) = match self.outer {
            Side::A => (task % self.down, task / self.down),
            Side::B => (task / self.across, task % self.across),
        };
        (part(row, self.down, rows, ROW_UNIT), part(col, self.across, cols, self.column_unit))
    }

    /// The first of the tasks that have the same lines of the inner operand as `task`.
    pub fn first_with_same_inner(&self, task: usize) -> usize {
        task - task % if self.outer == Side::A { self.down } else { self.across }
    }
}
