//! The register tile of an integer product.

use super::CODES_ROOM;
use crate::gemm::{Addend, MOST_VECTORS, ROW_ROOM, TILE_ROWS};
use crate::matrix::MatrixMut;
use crate::simd::Simd;

/// Rounded rows: pair `p` of row `r` of tile `t` is word `t * tile + r * row + p * step`.
#[derive(Clone, Copy)]
pub struct Left<'a, T> {
    pub words: &'a [i32],
    pub row: usize,
    pub step: usize,
    pub tile: usize,
    pub scales: &'a [T],
}

/// Rounded columns, as whole panels of `[pairs, PANEL]`.
#[derive(Clone, Copy)]
pub struct Right<'a, T> {
    pub words: &'a [i32],
    pub pairs: usize,
    pub scales: &'a [T],
    /// What to fetch during the first panel, and its words. It moves on with the panels, and need not be valid.
    pub ahead: (*const i32, usize),
}

/// Calls `$kernel` with the best dot product that the machine has.
macro_rules! with_best_dot {
    ($s:expr, $kernel:ident $(::<$($generic:tt),*>)? ($($argument:expr),*)) => {
        if $s.has_fused_dot() {
            $s.run_fused(#[inline(always)] || $kernel::<S, $($($generic,)*)? true>($($argument),*))
        } else {
            $s.run(#[inline(always)] || $kernel::<S, $($($generic,)*)? false>($($argument),*))
        }
    };
}
pub(super) use with_best_dot;

/// `c = addend + row scale * column scale * sum`, on this thread.
#[inline(never)]
pub fn multiply<S: Simd>(
    s: S,
    a: Left<'_, S::T>,
    b: Right<'_, S::T>,
    c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    assert!(
        (c.rows() - 1) / TILE_ROWS * a.tile + (c.rows() - 1) % TILE_ROWS * a.row + (b.pairs - 1) * a.step
            < a.words.len()
    );
    assert!(c.cols().next_multiple_of(S::PANEL) * b.pairs <= b.words.len());
    // SAFETY: the operands cover the output, as checked.
    unsafe { with_best_dot!(s, tiles(s, a, b, c, addend)) }
}

#[inline(always)]
unsafe fn tiles<S: Simd, const FUSED: bool>(
    s: S,
    a: Left<'_, S::T>,
    b: Right<'_, S::T>,
    mut c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    let rows = c.rows();
    let cols = c.cols();
    let (to, to_row) = c.raw();
    let (from, from_row) = addend.raw(&mut c);
    // The tiles of one panel share the fetching.
    let share = b.ahead.1.div_ceil(16 * rows.div_ceil(TILE_ROWS)).min(32);
    for col in (0..cols).step_by(S::PANEL) {
        let width = (cols - col).min(S::PANEL);
        let panel = b.words[col * b.pairs..].as_ptr();
        let mut target = Target::new(
            s,
            &b.scales[col..col + width],
            (to.wrapping_add(col), to_row),
            (from.map(|from| from.wrapping_add(col)), from_row),
        );
        for (index, row) in (0..rows).step_by(TILE_ROWS).enumerate() {
            for line in index * share..(index + 1) * share {
                s.prefetch_far(b.ahead.0.wrapping_add(col * b.pairs + 16 * line));
            }
            let left = a.words.as_ptr().wrapping_add(index * a.tile);
            let scales = &a.scales[row..rows];
            let strides = [a.row, a.step];
            let operands = (left, panel, b.pairs);
            // SAFETY: the caller's promise. Constant strides leave the hot loop little but its multiplications.
            unsafe {
                match (rows - row, strides) {
                    (1, _) => target.put(sums::<S, 1, FUSED>(s, operands, strides), scales),
                    (2, _) => target.put(sums::<S, 2, FUSED>(s, operands, strides), scales),
                    (3, _) => target.put(sums::<S, 3, FUSED>(s, operands, strides), scales),
                    (4, _) => target.put(sums::<S, 4, FUSED>(s, operands, strides), scales),
                    (5, _) => target.put(sums::<S, 5, FUSED>(s, operands, strides), scales),
                    (_, [ROW_ROOM, 1]) => {
                        target.fetch().put(sums::<S, TILE_ROWS, FUSED>(s, operands, [ROW_ROOM, 1]), scales)
                    }
                    (_, [CODES_ROOM, 1]) => {
                        target.fetch().put(sums::<S, TILE_ROWS, FUSED>(s, operands, [CODES_ROOM, 1]), scales)
                    }
                    (_, [1, TILE_ROWS]) => {
                        target.fetch().put(sums::<S, TILE_ROWS, FUSED>(s, operands, [1, TILE_ROWS]), scales)
                    }
                    _ => unreachable!("rows are rounded in one of those layouts"),
                }
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn sums<S: Simd, const ROWS: usize, const FUSED: bool>(
    s: S,
    (mut left, mut right, pairs): (*const i32, *const i32, usize),
    [row_stride, step]: [usize; 2],
) -> [[S::W; MOST_VECTORS]; ROWS] {
    let mut sums = [[s.splat_word(0); MOST_VECTORS]; ROWS];
    for _ in 0..pairs {
        // SAFETY: the caller's promise covers every pair of these rows and of this panel.
        unsafe {
            let mut columns = [s.splat_word(0); MOST_VECTORS];
            for v in 0..S::TILE_VECTORS {
                columns[v] = s.read_words(right.add(v * S::LANES));
            }
            for row in 0..ROWS {
                let pair = s.splat_word(*left.add(row * row_stride));
                for v in 0..S::TILE_VECTORS {
                    sums[row][v] = s.dot_pairs::<FUSED>(sums[row][v], pair, columns[v]);
                }
            }
        }
        left = left.wrapping_add(step);
        right = right.wrapping_add(S::PANEL);
    }
    sums
}

/// Where the next tile of a panel goes.
struct Target<S: Simd> {
    s: S,
    width: usize,
    column_scales: [S::V; MOST_VECTORS],
    /// The output and the addend, each with its row stride.
    to: (*mut S::T, usize),
    from: (Option<*const S::T>, usize),
}

impl<S: Simd> Target<S> {
    #[inline(always)]
    fn new(s: S, scales: &[S::T], to: (*mut S::T, usize), from: (Option<*const S::T>, usize)) -> Self {
        let mut column_scales = [s.zero(); MOST_VECTORS];
        for (v, vector) in column_scales.iter_mut().enumerate().take(S::TILE_VECTORS) {
            *vector = s.load(scales, (v * S::LANES).min(scales.len()));
        }
        Self { s, width: scales.len(), column_scales, to, from }
    }

    /// Asks for the output's lines, which then arrive while the sums are being made.
    #[inline(always)]
    fn fetch(&mut self) -> &mut Self {
        for row in 0..TILE_ROWS {
            for col in (0..S::PANEL).step_by(64 / size_of::<S::T>()) {
                self.s.prefetch(self.to.0.wrapping_add(row * self.to.1 + col));
            }
        }
        self
    }

    /// Scales a tile's sums, puts them, and moves down.
    ///
    /// # Safety
    /// The output and the addend must have `ROWS` more rows of this width.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn put<const ROWS: usize>(&mut self, sums: [[S::W; MOST_VECTORS]; ROWS], row_scales: &[S::T]) {
        let s = self.s;
        let row_scales = &row_scales[..ROWS];
        let mut values = [[self.s.zero(); MOST_VECTORS]; ROWS];
        for row in 0..ROWS {
            for v in 0..S::TILE_VECTORS {
                values[row][v] = s.to_floats(sums[row][v]) * self.column_scales[v] * s.splat(row_scales[row]);
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            match (self.width == S::PANEL, self.from.0) {
                (false, _) => self.put_narrow(&{ values }),
                (true, from) => {
                    for row in 0..ROWS {
                        for v in 0..S::TILE_VECTORS {
                            let addend = if let Some(from) = from {
                                s.read(from.add(row * self.from.1 + v * S::LANES))
                            } else {
                                s.zero()
                            };
                            s.write(self.to.0.add(row * self.to.1 + v * S::LANES), values[row][v] + addend);
                        }
                    }
                }
            }
        }
        self.to.0 = self.to.0.wrapping_add(ROWS * self.to.1);
        self.from.0 = self.from.0.map(|from| from.wrapping_add(ROWS * self.from.1));
    }

    /// # Safety
    /// As `put`.
    #[inline(always)]
    unsafe fn put_narrow(&self, values: &[[S::V; MOST_VECTORS]]) {
        let s = self.s;
        for (row, values) in values.iter().enumerate() {
            for (col, &value) in s.steps(self.width).zip(values) {
                // SAFETY: the caller's promise. The addend is read before the output, which it may be, is borrowed.
                unsafe {
                    let addend = match self.from.0 {
                        Some(from) => {
                            s.load(std::slice::from_raw_parts(from.add(row * self.from.1), self.width), col)
                        }
                        None => s.zero(),
                    };
                    s.store(
                        std::slice::from_raw_parts_mut(self.to.0.add(row * self.to.1), self.width),
                        col,
                        value + addend,
                    );
                }
            }
        }
    }
}
