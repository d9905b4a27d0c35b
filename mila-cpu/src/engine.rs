//! An instruction set and a pool together: how a kernel is spread over the cores.

use std::ops::Range;
use std::sync::Arc;

use mila_core::Element;

use crate::matrix::{Matrix, MatrixMut, piece};
use crate::pool::{Pool, Scratch};
use crate::simd::{Simd, math};

/// About the elements that make a task worth handing to another thread.
pub const GRAIN: usize = 8192;

#[derive(Clone)]
pub struct Engine<S> {
    pub simd: S,
    pub pool: Arc<Pool>,
}

/// Outputs that can be split among tasks, each of which gets a part of its own.
pub trait Split: Sync {
    type Part<'p>
    where
        Self: 'p;

    fn tasks(&self) -> usize;

    /// # Safety
    /// Each task's part may be taken once.
    unsafe fn part(&self, task: usize) -> Self::Part<'_>;
}

/// A matrix in blocks of this many rows. A part is the block's rows within the whole, and the block.
pub struct RowBlocks<'a, T>(pub MatrixMut<'a, T>, pub usize);

impl<T: Element> Split for RowBlocks<'_, T> {
    type Part<'p>
        = (Range<usize>, MatrixMut<'p, T>)
    where
        Self: 'p;

    fn tasks(&self) -> usize {
        self.0.rows().div_ceil(self.1)
    }

    #[inline(always)]
    unsafe fn part(&self, task: usize) -> Self::Part<'_> {
        let rows = piece(task, self.1, self.0.rows());
        // SAFETY: the blocks of different tasks do not overlap.
        (rows.clone(), unsafe { self.0.claim(rows, 0..self.0.cols()) })
    }
}

/// A matrix in blocks of this many columns. A part is the block's columns within the whole, and the block.
pub struct ColumnBlocks<'a, T>(pub MatrixMut<'a, T>, pub usize);

impl<T: Element> Split for ColumnBlocks<'_, T> {
    type Part<'p>
        = (Range<usize>, MatrixMut<'p, T>)
    where
        Self: 'p;

    fn tasks(&self) -> usize {
        self.0.cols().div_ceil(self.1)
    }

    #[inline(always)]
    unsafe fn part(&self, task: usize) -> Self::Part<'_> {
        let cols = piece(task, self.1, self.0.cols());
        // SAFETY: the blocks of different tasks do not overlap.
        (cols.clone(), unsafe { self.0.claim(0..self.0.rows(), cols) })
    }
}

/// A slice in chunks of [`GRAIN`] elements. A part is the chunk's range within the whole, and the chunk.
pub struct Runs<'a, T>(ColumnBlocks<'a, T>);

impl<'a, T: Element> Runs<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        let len = values.len();
        Self(ColumnBlocks(MatrixMut::new(values, 1, len), GRAIN))
    }
}

impl<T: Element> Split for Runs<'_, T> {
    type Part<'p>
        = (Range<usize>, &'p mut [T])
    where
        Self: 'p;

    fn tasks(&self) -> usize {
        self.0.tasks()
    }

    #[inline(always)]
    unsafe fn part(&self, task: usize) -> Self::Part<'_> {
        // SAFETY: the caller's promise.
        let (range, run) = unsafe { self.0.part(task) };
        (range, run.into_row(0))
    }
}

/// Two outputs at once. The first decides the number of tasks.
impl<A: Split, B: Split> Split for (A, B) {
    type Part<'p>
        = (A::Part<'p>, B::Part<'p>)
    where
        Self: 'p;

    fn tasks(&self) -> usize {
        self.0.tasks()
    }

    #[inline(always)]
    unsafe fn part(&self, task: usize) -> Self::Part<'_> {
        // SAFETY: the caller's promise.
        unsafe { (self.0.part(task), self.1.part(task)) }
    }
}

/// The rows of `width` that make up a task.
pub fn rows_per_task(width: usize) -> usize {
    (GRAIN / width.max(1)).max(1)
}

impl<S: Simd> Engine<S> {
    /// Runs `task` for each index. Here, in `split` and in `rows`, mark the closure `#[inline(always)]`, or it is
    /// compiled without the instruction set.
    pub fn tasks(&self, count: usize, task: impl Fn(usize, Scratch<'_>) + Sync) {
        self.pool.run(count, &|index, scratch| {
            self.simd.run(
                #[inline(always)]
                || task(index, scratch),
            )
        });
    }

    /// Runs `task` on each part of `outputs`.
    pub fn split<'p, P: Split>(&self, outputs: &'p mut P, task: impl Fn(P::Part<'p>) + Sync) {
        let outputs: &'p P = outputs;
        self.tasks(
            outputs.tasks(),
            // SAFETY: the pool gives out each index once, and `outputs` stays borrowed for `'p`.
            #[inline(always)]
            |index, _| task(unsafe { outputs.part(index) }),
        );
    }

    /// Runs `task` on each row of `output`.
    pub fn rows<T: Element>(&self, output: MatrixMut<'_, T>, task: impl Fn(usize, &mut [T]) + Sync) {
        let grain = rows_per_task(output.cols());
        self.split(
            &mut RowBlocks(output, grain),
            #[inline(always)]
            |(rows, mut block)| {
                for (within, row) in rows.enumerate() {
                    task(row, block.row(within));
                }
            },
        );
    }

    /// Adds the rows of `matrix`, in order, to `total`.
    pub fn add_rows(&self, matrix: Matrix<'_, S::T>, total: &mut [S::T]) {
        let s = self.simd;
        let share = total.len().div_ceil(self.pool.threads()).max(GRAIN / matrix.rows().max(1));
        self.split(
            &mut ColumnBlocks(MatrixMut::new(total, 1, matrix.cols()), share.next_multiple_of(64)),
            #[inline(always)]
            |(cols, total)| math::add_rows(s, matrix.columns(cols), total.into_row(0)),
        );
    }
}
