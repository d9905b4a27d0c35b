//! The macrokernel and the microkernel of the integer GEMM.

use super::QUANTIZED_KC_WORDS;
use crate::gemm::{Addend, MAX_NR_VECTORS, MR, PACKED_A_STRIDE};
use crate::matrix::MatrixMut;
use crate::simd::Simd;

/// A rounded block of A, as panels of `MR` rows. The strides are in words.
#[derive(Clone, Copy)]
pub struct RoundedA<'a, T> {
    pub words: &'a [i32],
    pub row_stride: usize,
    pub pair_stride: usize,
    pub panel_stride: usize,
    /// `[rows]`
    pub scales: &'a [T],
}

/// A rounded block of B, as whole panels of `[pairs, NR]`.
#[derive(Clone, Copy)]
pub struct RoundedB<'a, T> {
    pub words: &'a [i32],
    pub pairs: usize,
    /// `[cols]`
    pub scales: &'a [T],
    /// What to prefetch during the first panel. It moves on with the panels, and need not be valid.
    pub prefetch: *const i32,
    pub prefetch_words: usize,
}

/// Calls `$kernel` with VNNI's dot product if the machine has it.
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
    a: RoundedA<'_, S::T>,
    b: RoundedB<'_, S::T>,
    c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    assert!(
        (c.rows() - 1) / MR * a.panel_stride
            + (c.rows() - 1) % MR * a.row_stride
            + (b.pairs - 1) * a.pair_stride
            < a.words.len()
    );
    assert!(c.cols().next_multiple_of(S::NR) * b.pairs <= b.words.len());
    // SAFETY: the operands cover the output, as checked.
    unsafe { with_best_dot!(s, macrokernel(s, a, b, c, addend)) }
}

#[inline(always)]
unsafe fn macrokernel<S: Simd, const FUSED: bool>(
    s: S,
    a: RoundedA<'_, S::T>,
    b: RoundedB<'_, S::T>,
    mut c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    let rows = c.rows();
    let cols = c.cols();
    let (to, c_stride) = c.raw();
    let (from, addend_stride) = addend.raw(&mut c);
    // The microtiles of one panel share the prefetching.
    let prefetch_lines = b.prefetch_words.div_ceil(16 * rows.div_ceil(MR)).min(32);
    for col in (0..cols).step_by(S::NR) {
        let width = (cols - col).min(S::NR);
        let panel = b.words[col * b.pairs..].as_ptr();
        let mut target = Target::new(
            s,
            &b.scales[col..col + width],
            to.wrapping_add(col),
            c_stride,
            from.map(|from| from.wrapping_add(col)),
            addend_stride,
        );
        for (index, row) in (0..rows).step_by(MR).enumerate() {
            for line in index * prefetch_lines..(index + 1) * prefetch_lines {
                s.prefetch_l2(b.prefetch.wrapping_add(col * b.pairs + 16 * line));
            }
            let left = a.words.as_ptr().wrapping_add(index * a.panel_stride);
            let scales = &a.scales[row..rows];
            let operands = Operands { a: left, b: panel, pairs: b.pairs };
            // SAFETY: the caller's promise. Constant strides leave the hot loop little but its multiplications.
            unsafe {
                let RoundedA { row_stride, pair_stride, .. } = a;
                match (rows - row, row_stride, pair_stride) {
                    (1, ..) => {
                        target.store(microkernel::<S, 1, FUSED>(s, operands, row_stride, pair_stride), scales)
                    }
                    (2, ..) => {
                        target.store(microkernel::<S, 2, FUSED>(s, operands, row_stride, pair_stride), scales)
                    }
                    (3, ..) => {
                        target.store(microkernel::<S, 3, FUSED>(s, operands, row_stride, pair_stride), scales)
                    }
                    (4, ..) => {
                        target.store(microkernel::<S, 4, FUSED>(s, operands, row_stride, pair_stride), scales)
                    }
                    (5, ..) => {
                        target.store(microkernel::<S, 5, FUSED>(s, operands, row_stride, pair_stride), scales)
                    }
                    (_, PACKED_A_STRIDE, 1) => target
                        .prefetch()
                        .store(microkernel::<S, MR, FUSED>(s, operands, PACKED_A_STRIDE, 1), scales),
                    (_, QUANTIZED_KC_WORDS, 1) => target
                        .prefetch()
                        .store(microkernel::<S, MR, FUSED>(s, operands, QUANTIZED_KC_WORDS, 1), scales),
                    (_, 1, MR) => {
                        target.prefetch().store(microkernel::<S, MR, FUSED>(s, operands, 1, MR), scales)
                    }
                    _ => unreachable!("rows are rounded in one of those layouts"),
                }
            }
        }
    }
}

/// A panel of A and one of B, and their depth in pairs.
#[derive(Clone, Copy)]
struct Operands {
    a: *const i32,
    b: *const i32,
    pairs: usize,
}

/// The i32 sums of one microtile of `[ROWS, NR]`. The strides are those of A.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn microkernel<S: Simd, const ROWS: usize, const FUSED: bool>(
    s: S,
    operands: Operands,
    row_stride: usize,
    pair_stride: usize,
) -> [[S::W; MAX_NR_VECTORS]; ROWS] {
    let Operands { a: mut left, b: mut right, pairs } = operands;
    let mut sums = [[s.splat_word(0); MAX_NR_VECTORS]; ROWS];
    for _ in 0..pairs {
        // SAFETY: the caller's promise covers every pair of these rows and of this panel.
        unsafe {
            let mut columns = [s.splat_word(0); MAX_NR_VECTORS];
            for v in 0..S::NR_VECTORS {
                columns[v] = s.read_words(right.add(v * S::LANES));
            }
            for row in 0..ROWS {
                let pair = s.splat_word(*left.add(row * row_stride));
                for v in 0..S::NR_VECTORS {
                    sums[row][v] = s.dot_pairs::<FUSED>(sums[row][v], pair, columns[v]);
                }
            }
        }
        left = left.wrapping_add(pair_stride);
        right = right.wrapping_add(S::NR);
    }
    sums
}

/// Where the next microtile of a panel goes in C.
struct Target<S: Simd> {
    s: S,
    width: usize,
    column_scales: [S::V; MAX_NR_VECTORS],
    c: *mut S::T,
    c_stride: usize,
    addend: Option<*const S::T>,
    addend_stride: usize,
}

impl<S: Simd> Target<S> {
    #[inline(always)]
    fn new(
        s: S,
        scales: &[S::T],
        c: *mut S::T,
        c_stride: usize,
        addend: Option<*const S::T>,
        addend_stride: usize,
    ) -> Self {
        let mut column_scales = [s.zero(); MAX_NR_VECTORS];
        for (v, vector) in column_scales.iter_mut().enumerate().take(S::NR_VECTORS) {
            *vector = s.load(scales, (v * S::LANES).min(scales.len()));
        }
        Self { s, width: scales.len(), column_scales, c, c_stride, addend, addend_stride }
    }

    /// Prefetches the output's cache lines, which then arrive while the sums are being made.
    #[inline(always)]
    fn prefetch(&mut self) -> &mut Self {
        for row in 0..MR {
            for col in (0..S::NR).step_by(64 / size_of::<S::T>()) {
                self.s.prefetch(self.c.wrapping_add(row * self.c_stride + col));
            }
        }
        self
    }

    /// Scales a microtile's sums, adds the addend, stores the result, and moves down by `ROWS` rows.
    ///
    /// # Safety
    /// The output and the addend must have `ROWS` more rows of this width.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn store<const ROWS: usize>(&mut self, sums: [[S::W; MAX_NR_VECTORS]; ROWS], row_scales: &[S::T]) {
        let s = self.s;
        let row_scales = &row_scales[..ROWS];
        let mut values = [[self.s.zero(); MAX_NR_VECTORS]; ROWS];
        for row in 0..ROWS {
            for v in 0..S::NR_VECTORS {
                values[row][v] = s.to_floats(sums[row][v]) * self.column_scales[v] * s.splat(row_scales[row]);
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            match (self.width == S::NR, self.addend) {
                (false, _) => self.store_narrow(&{ values }),
                (true, from) => {
                    for row in 0..ROWS {
                        for v in 0..S::NR_VECTORS {
                            let addend = if let Some(from) = from {
                                s.read(from.add(row * self.addend_stride + v * S::LANES))
                            } else {
                                s.zero()
                            };
                            s.write(self.c.add(row * self.c_stride + v * S::LANES), values[row][v] + addend);
                        }
                    }
                }
            }
        }
        self.c = self.c.wrapping_add(ROWS * self.c_stride);
        self.addend = self.addend.map(|from| from.wrapping_add(ROWS * self.addend_stride));
    }

    /// Stores a microtile of fewer than NR columns.
    ///
    /// # Safety
    /// As `store`.
    #[inline(always)]
    unsafe fn store_narrow(&self, values: &[[S::V; MAX_NR_VECTORS]]) {
        let s = self.s;
        for (row, values) in values.iter().enumerate() {
            for (col, &value) in s.steps(self.width).zip(values) {
                // SAFETY: the caller's promise. The addend is read before the output, which it may be, is borrowed.
                unsafe {
                    let addend = match self.addend {
                        Some(from) => s.load(
                            std::slice::from_raw_parts(from.add(row * self.addend_stride), self.width),
                            col,
                        ),
                        None => s.zero(),
                    };
                    s.store(
                        std::slice::from_raw_parts_mut(self.c.add(row * self.c_stride), self.width),
                        col,
                        value + addend,
                    );
                }
            }
        }
    }
}
