//! Attention's matmuls for a few rows, such as the query heads of one token's GQA group. They are memory-bound, so
//! they read the KV cache where it is, in the type that it has.

use std::ops::Range;

use mila_core::Element;
use mila_core::backend::PAGE;

use super::pages::{KeyBlock, Page};
use crate::gemm::CACHE_LINE;
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::math::read_stored;
use crate::simd::{Simd, Vector, prefetch};

/// A microtile has up to twelve accumulators, which is what hides the latency of an FMA.
const MOST_ROWS: usize = 3;
const VECTORS: usize = 4;

/// Whether this is the way to attend with `rows` queries of this head size.
pub fn suits<S: Simd>(rows: usize, head_size: usize) -> bool {
    rows <= 4 * MOST_ROWS && head_size.is_multiple_of(VECTORS * S::LANES)
}

/// The pages of a key block in the KV cache. Each matmul prefetches the page that comes next.
pub struct Streamed<'a, S, W> {
    pub s: S,
    pub pages: &'a [Page<'a, W>],
    /// What this thread will probably read after the block. It need not be valid.
    pub after: *const W,
}

impl<S: Simd, W: Element> KeyBlock<S::T> for Streamed<'_, S, W> {
    fn unit(&self) -> usize {
        VECTORS * S::LANES
    }

    fn score(&self, queries: Matrix<'_, S::T>, keys: Range<usize>, scores: MatrixMut<'_, S::T>) {
        let page = keys.start / PAGE;
        let next = self.pages.get(page + 1).map_or(self.pages[0].values, |next| next.keys);
        multiply(self.s, queries, self.pages[page].keys.columns(0..keys.len()), scores, false, next.raw().0);
    }

    fn weigh(&self, weights: Matrix<'_, S::T>, keys: Range<usize>, output: MatrixMut<'_, S::T>, add: bool) {
        let page = keys.start / PAGE;
        let next = self.pages.get(page + 1).map_or(self.after, |next| next.values.raw().0);
        multiply(self.s, weights, self.pages[page].values.row_block(0..keys.len()), output, add, next);
    }
}

/// `c = a * b`, or with `add`, `c += a * b`. Meanwhile it prefetches as much from `next` as it reads of `b`.
#[inline(never)]
fn multiply<S: Simd, W: Element>(
    s: S,
    a: Matrix<'_, S::T>,
    b: Matrix<'_, W>,
    mut c: MatrixMut<'_, S::T>,
    add: bool,
    next: *const W,
) {
    s.run(
        #[inline(always)]
        || {
            for rows in pieces(0..a.rows(), if a.rows() == 4 { 2 } else { MOST_ROWS }) {
                let a = a.row_block(rows.clone());
                let c = c.row_block(rows);
                match a.rows() {
                    1 => microkernel::<S, W, 1>(s, a, b, c, add, next),
                    2 => microkernel::<S, W, 2>(s, a, b, c, add, next),
                    _ => microkernel::<S, W, MOST_ROWS>(s, a, b, c, add, next),
                }
            }
        },
    );
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn microkernel<S: Simd, W: Element, const ROWS: usize>(
    s: S,
    a: Matrix<'_, S::T>,
    b: Matrix<'_, W>,
    mut c: MatrixMut<'_, S::T>,
    add: bool,
    mut next: *const W,
) {
    let width = VECTORS * S::LANES;
    assert!((a.rows(), a.cols(), b.cols()) == (ROWS, b.rows(), c.cols()) && b.cols().is_multiple_of(width));
    assert!(a.is_row_major() && b.is_row_major());
    let (left, left_stride, _) = a.raw();
    let (right, right_stride, _) = b.raw();
    for col in (0..b.cols()).step_by(width) {
        let mut sums = [[s.zero(); VECTORS]; ROWS];
        for step in 0..b.rows() {
            for ahead in (0..width).step_by(CACHE_LINE / size_of::<W>()) {
                prefetch(next.wrapping_add(ahead));
            }
            next = next.wrapping_add(width);
            let mut factors = [s.zero(); ROWS];
            for row in 0..ROWS {
                // SAFETY: within `a`, whose shape was checked.
                factors[row] = s.splat(unsafe { *left.add(row * left_stride + step) });
            }
            for v in 0..VECTORS {
                // SAFETY: a whole vector within `b`.
                let values = unsafe { read_stored(s, right.add(step * right_stride + col + v * S::LANES)) };
                for row in 0..ROWS {
                    sums[row][v] = factors[row].mul_add(values, sums[row][v]);
                }
            }
        }
        for row in 0..ROWS {
            let to = &mut c.row(row)[col..col + width];
            for v in 0..VECTORS {
                s.put(to, v * S::LANES, sums[row][v], add);
            }
        }
    }
}
