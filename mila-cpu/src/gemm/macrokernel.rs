//! The macrokernel: the two loops around the microkernel, over one block of A and one of B.

use mila_core::Element;

use super::MR;
use super::microkernel::{Microtile, Series, Steps};
use super::operands::{APanels, Addend, BPanels};
use crate::matrix::MatrixMut;
use crate::simd::Simd;

/// `c = addend + a * b` on this thread. Each element is summed from zero in order of depth, whatever the microtile
/// that it falls in, and the addend comes last.
#[inline(always)]
pub fn multiply<'a, S: Simd, W: Element>(
    s: S,
    a: impl Into<APanels<'a, S::T>>,
    b: BPanels<'_, W>,
    c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    macrokernel(s, a.into(), b, c, addend);
}

/// Loops over the panels of B, and within each over the panels of A. Microtiles at the edges get narrower kernels.
#[inline(never)]
fn macrokernel<S: Simd, W: Element>(
    s: S,
    a: APanels<'_, S::T>,
    b: BPanels<'_, W>,
    mut c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    let rows = c.rows();
    let cols = c.cols();
    let depth = a.first.cols();
    assert!(a.rows == rows && b.first.rows() == depth && b.cols == cols);
    let (addend, addend_row_stride) = addend.raw(&mut c);
    let (a_start, a_row_stride, a_k_stride) = a.first.raw();
    let (b_start, b_k_stride, _) = b.first.raw();
    let (c, c_row_stride) = c.raw();
    // If B is packed, the microtiles of one panel share the prefetching of the next.
    let panel_lines = if b.stride > S::NR && rows > MR { depth * S::NR * size_of::<W>() / 64 } else { 0 };
    let prefetch_lines = if panel_lines > 0 { panel_lines.div_ceil(rows.div_ceil(MR)).min(32) } else { 0 };
    s.run(
        #[inline(always)]
        || {
            let mut col = 0;
            while col < cols {
                let vectors = ((cols - col) / S::LANES).min(S::NR_VECTORS);
                let panel = b_start.wrapping_add(b.skipped + col / S::NR * b.stride + col % S::NR);
                let mut microtile = Microtile {
                    depth,
                    a: a_start,
                    a_row_stride,
                    a_k_stride,
                    b: panel,
                    b_k_stride,
                    c: c.wrapping_add(col),
                    c_row_stride,
                    addend: addend.map_or(std::ptr::null(), |start| start.wrapping_add(col)),
                    addend_row_stride,
                    partial_cols: cols - col,
                };
                let down = Steps { a: a.stride, b: 0, c: MR * c_row_stride, addend: MR * addend_row_stride };
                let addend_step = if addend.is_some() { S::NR } else { 0 };
                let across = Steps { a: 0, b: b.stride, c: S::NR, addend: addend_step };
                let whole = if vectors == S::NR_VECTORS { rows / MR } else { 0 };
                let series = Series {
                    count: whole,
                    steps: down,
                    next_panel: panel.wrapping_add(b.stride),
                    prefetch_lines,
                };
                // SAFETY: the shapes were checked above, and each microtile is cut to what is left of them.
                unsafe {
                    if whole > 0 && rows == MR {
                        microtile.run_series(s, Series { count: cols / S::NR, steps: across, ..series });
                        col = cols / S::NR * S::NR;
                        continue;
                    }
                    if whole > 0 {
                        microtile.run_series(s, series);
                        microtile.advance(down.times(whole));
                    }
                    for row in (whole * MR..rows).step_by(MR) {
                        match rows - row {
                            1 => microtile.run_edge::<S, 1>(s, vectors),
                            2 => microtile.run_edge::<S, 2>(s, vectors),
                            3 => microtile.run_edge::<S, 3>(s, vectors),
                            4 => microtile.run_edge::<S, 4>(s, vectors),
                            5 => microtile.run_edge::<S, 5>(s, vectors),
                            _ => microtile.run_edge::<S, MR>(s, vectors),
                        }
                        microtile.advance(down);
                    }
                }
                col += vectors.max(1) * S::LANES;
            }
        },
    );
}
