//! Where a kernel that sums whole panels puts its results.

use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::prefetch::CACHE_LINE;
use super::{Addend, MAX_NR_VECTORS};
use crate::matrix::MatrixMut;
use crate::simd::{Simd, prefetch, prefetch_to_write};

/// A block of C with its addend, which is written a microtile at a time.
#[derive(Clone, Copy)]
pub struct Output<'a, S: Simd> {
    s: S,
    rows: usize,
    cols: usize,
    c: *mut S::T,
    c_stride: usize,
    addend: Option<*const S::T>,
    addend_stride: usize,
    borrow: PhantomData<&'a mut [S::T]>,
}

impl<'a, S: Simd> Output<'a, S> {
    #[inline(always)]
    pub fn new(s: S, mut c: MatrixMut<'a, S::T>, addend: Addend<'a, S::T>) -> Self {
        let (addend, addend_stride) = addend.raw(&mut c);
        let (start, c_stride) = c.raw();
        Self {
            s,
            rows: c.rows(),
            cols: c.cols(),
            c: start,
            c_stride,
            addend,
            addend_stride,
            borrow: PhantomData,
        }
    }

    /// The same block, with what it holds as the addend.
    #[inline(always)]
    pub fn accumulating(self) -> Self {
        Self { addend: Some(self.c), addend_stride: self.c_stride, ..self }
    }

    /// Prefetches the microtile at row `first` and column `left`, which then arrives while its sums are being made.
    #[inline(always)]
    pub fn prefetch<const ROWS: usize>(&self, first: usize, left: usize) {
        let addend = self.addend.filter(|&addend| addend != self.c);
        for row in first..first + ROWS {
            for col in (left..left + S::NR).step_by(CACHE_LINE / size_of::<S::T>()) {
                prefetch_to_write(self.c.wrapping_add(row * self.c_stride + col));
                if let Some(addend) = addend {
                    prefetch(addend.wrapping_add(row * self.addend_stride + col));
                }
            }
        }
    }

    /// Writes `values` plus the addend to the microtile at row `first` and column `left`. What falls outside C is dropped.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub fn write<const ROWS: usize>(
        &self,
        first: usize,
        left: usize,
        values: [[S::V; MAX_NR_VECTORS]; ROWS],
    ) {
        let s = self.s;
        if first + ROWS > self.rows || left + S::NR > self.cols {
            return self.write_edge(first, left, &{ values });
        }
        for row in 0..ROWS {
            for v in 0..S::NR_VECTORS {
                // SAFETY: the microtile is within C, as checked, and the addend has C's shape.
                unsafe {
                    let before = match self.addend {
                        Some(addend) => {
                            s.read(addend.add((first + row) * self.addend_stride + left + v * S::LANES))
                        }
                        None => s.zero(),
                    };
                    s.write(
                        self.c.add((first + row) * self.c_stride + left + v * S::LANES),
                        values[row][v] + before,
                    );
                }
            }
        }
    }

    #[inline(never)]
    fn write_edge(self, first: usize, left: usize, values: &[[S::V; MAX_NR_VECTORS]]) {
        let s = self.s;
        s.run(
            #[inline(always)]
            || {
                for (row, values) in (first..self.rows).zip(values) {
                    for (col, &value) in (left..self.cols).step_by(S::LANES).zip(&values[..S::NR_VECTORS]) {
                        // SAFETY: a row of C. The addend is read before the output, which it may be, is borrowed.
                        unsafe {
                            let before = match self.addend {
                                Some(addend) => s.load(
                                    from_raw_parts(addend.add(row * self.addend_stride), self.cols),
                                    col,
                                ),
                                None => s.zero(),
                            };
                            s.store(
                                from_raw_parts_mut(self.c.add(row * self.c_stride), self.cols),
                                col,
                                value + before,
                            );
                        }
                    }
                }
            },
        );
    }
}
