//! The macrokernel: covers a block of C with microtiles, the largest that fit first.

use super::MR;
use super::microkernel::Microtiles;
use super::operands::{APanels, Addend, BPanels};
use super::prefetch::Upcoming;
use crate::matrix::MatrixMut;
use crate::simd::Simd;

/// `c = addend + a * b` on this thread. Each element is summed from zero in order of depth, whatever the microtile
/// that it falls in, and the addend comes last.
#[inline(always)]
pub fn multiply<'a, S: Simd>(
    s: S,
    a: impl Into<APanels<'a, S::T>>,
    b: BPanels<'_, S::T>,
    c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    multiply_prefetching(s, a.into(), b, c, addend, &mut Upcoming::nothing(b.first.raw().0));
}

/// Like [`multiply`], and meanwhile prefetches what is `upcoming`.
#[inline(never)]
pub fn multiply_prefetching<S: Simd>(
    s: S,
    a: APanels<'_, S::T>,
    b: BPanels<'_, S::T>,
    mut c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
    upcoming: &mut Upcoming,
) {
    let rows = c.rows();
    let cols = c.cols();
    let depth = a.first.cols();
    assert!(a.rows == rows && b.first.rows() == depth && b.cols == cols);
    let (addend, addend_row_stride) = addend.raw(&mut c);
    let (a_start, a_row_stride, a_k_stride) = a.first.raw();
    let (b_start, b_k_stride, _) = b.first.raw();
    let (c, c_row_stride) = c.raw();
    let mut row = 0;
    while row < rows {
        let height = [MR, 4, 2].into_iter().find(|&height| height <= rows - row).unwrap_or(1);
        let down = if height == MR { rows / MR } else { 1 };
        let mut col = 0;
        while col < cols {
            let width = [S::NR, 2 * S::LANES, S::LANES].into_iter().find(|&width| width <= cols - col);
            let width = width.unwrap_or(cols - col);
            let across = if width == S::NR { cols / S::NR } else { 1 };
            let microtiles = Microtiles {
                down,
                across,
                width,
                depth,
                a: a_start.wrapping_add(row / MR * a.stride + row % MR * a_row_stride),
                a_row_stride,
                a_k_stride,
                a_panel_stride: a.stride,
                b: b_start.wrapping_add(col / S::NR * b.stride + col % S::NR),
                b_k_stride,
                b_panel_stride: b.stride,
                c: c.wrapping_add(row * c_row_stride + col),
                c_row_stride,
                addend: addend.map(|start| start.wrapping_add(row * addend_row_stride + col)),
                addend_row_stride,
            };
            // SAFETY: the shapes were checked above, and the microtiles are cut to what is left of them.
            unsafe {
                match height {
                    MR => microtiles.run::<S, MR>(s, upcoming),
                    4 => microtiles.run::<S, 4>(s, upcoming),
                    2 => microtiles.run::<S, 2>(s, upcoming),
                    _ => microtiles.run::<S, 1>(s, upcoming),
                }
            }
            col += across * width;
        }
        row += down * height;
    }
}
