//! The matmuls of one token's attention: the query heads of one GQA group against a page. Like a GEMV, they are
//! memory-bound.

use mila_core::Element;

use crate::gemm::{MR, read_stored};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, Vector};

const CACHE_LINE: usize = 64;

/// What the columns of `b` must be a multiple of.
pub fn columns<S: Simd>() -> usize {
    4 * S::LANES
}

/// `c = a * b`, or with `add`, `c += a * b`, to the bits that `gemm::multiply` gives. Meanwhile it prefetches as
/// much from `next`, which need not be valid, as it reads of `b`.
#[inline(never)]
pub fn multiply<S: Simd, W: Element>(
    s: S,
    a: Matrix<'_, S::T>,
    b: Matrix<'_, W>,
    c: MatrixMut<'_, S::T>,
    add: bool,
    next: *const W,
) {
    s.run(
        #[inline(always)]
        || match a.rows() {
            // Up to twelve accumulators, which is what hides the latency of an FMA.
            1 => microkernel::<S, W, 1, 4>(s, a, b, c, add, next),
            2 => microkernel::<S, W, 2, 4>(s, a, b, c, add, next),
            3 => microkernel::<S, W, 3, 4>(s, a, b, c, add, next),
            4 => microkernel::<S, W, 4, 2>(s, a, b, c, add, next),
            5 => microkernel::<S, W, 5, 2>(s, a, b, c, add, next),
            _ => microkernel::<S, W, MR, 2>(s, a, b, c, add, next),
        },
    );
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn microkernel<S: Simd, W: Element, const ROWS: usize, const VECTORS: usize>(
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
                s.prefetch(next.wrapping_add(ahead));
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
