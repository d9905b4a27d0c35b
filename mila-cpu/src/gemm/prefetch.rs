//! Prefetching a GEMM's next blocks while the microkernel works on the current ones.
//!
//! A core has room for only about twenty cache misses at once, and a burst of more stalls it. So the prefetches are
//! spread over the microtiles of a block. Nothing here is dereferenced, and no address need be valid.

use mila_core::Element;

use crate::matrix::Matrix;
use crate::simd::prefetch_l2;

pub const CACHE_LINE: usize = 64;

/// Rows of bytes that are still to be prefetched.
#[derive(Clone, Copy)]
pub struct Region {
    /// The current row.
    start: *const u8,
    rows: usize,
    row_bytes: usize,
    stride: usize,
    /// The bytes of the current row that are done.
    done: usize,
    /// The cache lines that a microtile prefetches.
    pace: usize,
}

impl Region {
    pub const EMPTY: Self =
        Self { start: std::ptr::null(), rows: 0, row_bytes: 0, stride: 0, done: 0, pace: 0 };

    /// `rows` of `len` values, which start `stride` values apart.
    pub fn new<T>(start: *const T, rows: usize, len: usize, stride: usize) -> Self {
        let stride = stride * size_of::<T>();
        // A row that starts within a cache line may end in one more.
        let slack = if (start.addr() | stride).is_multiple_of(CACHE_LINE) { 0 } else { CACHE_LINE - 1 };
        Self { start: start.cast(), rows, row_bytes: len * size_of::<T>() + slack, stride, ..Self::EMPTY }
    }

    pub fn of<T: Element>(matrix: Matrix<'_, T>) -> Self {
        let matrix = if matrix.is_row_major() { matrix } else { matrix.transposed() };
        Self::new(matrix.raw().0, matrix.rows(), matrix.cols(), matrix.raw().1)
    }

    /// The address of the first row, and the bytes from one row to the next.
    pub fn start_and_stride(self) -> (usize, usize) {
        (self.start.addr(), self.stride)
    }

    /// Paces it to be done after this many microtiles, if that takes no burst.
    pub fn over(self, microtiles: usize) -> Self {
        const LONGEST_BURST: usize = 32;
        let lines = self.rows * self.row_bytes.div_ceil(CACHE_LINE);
        Self { pace: lines.div_ceil(microtiles.max(1)).min(LONGEST_BURST), ..self }
    }

    /// Prefetches one microtile's share.
    #[inline(always)]
    pub fn advance(&mut self) {
        if self.rows == 0 {
            return;
        }
        let Self { mut start, mut rows, mut done, .. } = *self;
        for _ in 0..self.pace {
            if rows == 0 {
                break;
            }
            prefetch_l2(start.wrapping_add(done));
            done += CACHE_LINE;
            if done >= self.row_bytes {
                start = start.wrapping_add(self.stride);
                rows -= 1;
                done = 0;
            }
        }
        *self = Self { start, rows, done, ..*self };
    }
}

/// Consecutive bytes, which are prefetched from within the microkernel's loop.
#[derive(Clone, Copy)]
pub struct Stream {
    next: *const u8,
    step: usize,
}

impl Stream {
    /// Prefetches one iteration's share.
    #[inline(always)]
    pub fn advance(&mut self) {
        prefetch_l2(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}

/// What to prefetch during one block of a GEMM.
pub struct Upcoming {
    /// The packed bytes that will be multiplied next, and how many.
    pub packed: *const u8,
    pub packed_bytes: usize,
    /// What will be packed next.
    pub source: Region,
}

impl Upcoming {
    /// Nothing new: `cached` is in the cache already.
    pub fn nothing<T>(cached: *const T) -> Self {
        Self { packed: cached.cast(), packed_bytes: 0, source: Region::EMPTY }
    }

    /// The packed bytes, paced over this many iterations.
    #[inline(always)]
    pub fn stream(&self, iterations: usize) -> Stream {
        let step = if self.packed_bytes == 0 { 0 } else { self.packed_bytes.div_ceil(iterations.max(1)) };
        Stream { next: self.packed, step: step.min(CACHE_LINE) }
    }
}
