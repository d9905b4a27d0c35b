//! The microkernel, which sums one microtile of C, at most `[MR, NR]`, in registers.

use half::{bf16, f16};
use mila_core::{DType, Element};

use super::{MR, PACKED_A_STRIDE};
use crate::simd::{Simd, Vector};

/// The microkernel's arguments: where one microtile starts in every operand, and the strides in elements.
#[derive(Clone, Copy)]
pub struct Microtile<T, W> {
    pub depth: usize,
    pub a: *const T,
    pub a_row_stride: usize,
    pub a_k_stride: usize,
    pub b: *const W,
    pub b_k_stride: usize,
    pub c: *mut T,
    pub c_row_stride: usize,
    /// Null if there is no addend.
    pub addend: *const T,
    pub addend_row_stride: usize,
    /// The columns of a microtile that is narrower than one vector.
    pub partial_cols: usize,
}

/// A stride that is known only at run time.
const ANY: usize = 0;

/// The elements from one microtile to the next, in each operand.
#[derive(Clone, Copy)]
pub struct Steps {
    pub a: usize,
    pub b: usize,
    pub c: usize,
    /// Zero if there is no addend, so that its pointer stays null.
    pub addend: usize,
}

impl Steps {
    #[inline(always)]
    pub fn times(self, count: usize) -> Self {
        Self { a: count * self.a, b: count * self.b, c: count * self.c, addend: count * self.addend }
    }
}

/// Full microtiles in a line: down a panel of B, or across a block that has only `MR` rows.
#[derive(Clone, Copy)]
pub struct Series<W> {
    pub count: usize,
    pub steps: Steps,
    /// The next panel of B, which is prefetched meanwhile.
    pub next_panel: *const W,
    /// The cache lines of that panel that each microtile prefetches.
    pub prefetch_lines: usize,
}

/// Reads a vector of values that are stored as `W`, and converts it to the arithmetic's type.
///
/// # Safety
/// `from` must be valid for `S::LANES` reads.
#[inline(always)]
pub unsafe fn read_stored<S: Simd, W: Element>(s: S, from: *const W) -> S::V {
    // SAFETY: the caller's promise; the dtype identifies the type.
    unsafe {
        match W::DTYPE {
            DType::BF16 => s.read_bf16(from.cast::<bf16>()),
            DType::F16 => s.read_f16(from.cast::<f16>()),
            same if same == S::T::DTYPE => s.read(from.cast()),
            _ => s.widen(std::slice::from_raw_parts(from, S::LANES)),
        }
    }
}

impl<T: Element, W: Element> Microtile<T, W> {
    #[inline(always)]
    pub fn advance(&mut self, steps: Steps) {
        self.a = self.a.wrapping_add(steps.a);
        self.b = self.b.wrapping_add(steps.b);
        self.c = self.c.wrapping_add(steps.c);
        self.addend = self.addend.wrapping_add(steps.addend);
    }

    /// Computes every microtile of `series`, with a copy of the microkernel that is compiled for these strides.
    ///
    /// # Safety
    /// As `microkernel`, for every microtile of the series.
    #[inline(always)]
    pub unsafe fn run_series<S: Simd<T = T>>(self, s: S, series: Series<W>) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.a_row_stride, self.a_k_stride, self.b_k_stride == S::NR) {
                (PACKED_A_STRIDE, 1, true) => self.with_strides::<S, PACKED_A_STRIDE, 1, true>(s, series),
                (1, MR, true) => self.with_strides::<S, 1, MR, true>(s, series),
                (_, 1, true) => self.with_strides::<S, ANY, 1, true>(s, series),
                (_, 1, _) => self.with_strides::<S, ANY, 1, false>(s, series),
                (1, ..) => self.with_strides::<S, 1, ANY, false>(s, series),
                _ => unreachable!("a matrix is contiguous one way or the other"),
            }
        }
    }

    /// The hot loop. With its strides as constants, it is little but loads and multiplications.
    ///
    /// # Safety
    /// As `run_series`; and the constants must be the microtile's strides.
    #[inline(never)]
    unsafe fn with_strides<
        S: Simd<T = T>,
        const A_ROW_STRIDE: usize,
        const A_K_STRIDE: usize,
        const PACKED: bool,
    >(
        self,
        s: S,
        series: Series<W>,
    ) {
        s.run(
            #[inline(always)]
            move || {
                let known = |constant, stride| if constant == ANY { stride } else { constant };
                let a_row_stride = known(A_ROW_STRIDE, self.a_row_stride);
                let a_k_stride = known(A_K_STRIDE, self.a_k_stride);
                let mut microtile = Self {
                    a_row_stride,
                    a_k_stride,
                    b_k_stride: if PACKED { S::NR } else { self.b_k_stride },
                    ..self
                };
                for index in 0..series.count {
                    for line in index * series.prefetch_lines..(index + 1) * series.prefetch_lines {
                        s.prefetch_l2(series.next_panel.wrapping_byte_add(64 * line));
                    }
                    // SAFETY: the caller's promise.
                    unsafe {
                        match S::NR_VECTORS {
                            2 => microtile.microkernel::<S, MR, 2, false, 4>(s),
                            _ => microtile.microkernel::<S, MR, 4, false, 2>(s),
                        }
                    }
                    microtile.advance(series.steps);
                }
            },
        );
    }

    /// Computes one microtile at an edge of C: `ROWS` rows by `vectors` vectors, or by `partial_cols` if that is 0.
    ///
    /// # Safety
    /// As `microkernel`.
    #[inline(always)]
    pub unsafe fn run_edge<S: Simd<T = T>, const ROWS: usize>(self, s: S, vectors: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match vectors {
                0 => self.microkernel::<S, ROWS, 1, true, 1>(s),
                1 => self.microkernel::<S, ROWS, 1, false, 1>(s),
                3 if S::NR_VECTORS > 2 => self.microkernel::<S, ROWS, 3, false, 1>(s),
                4 if S::NR_VECTORS > 2 => self.microkernel::<S, ROWS, 4, false, 1>(s),
                _ => self.microkernel::<S, ROWS, 2, false, 1>(s),
            }
        }
    }

    /// One rank-1 update: adds a column of A times a row of B to the accumulators.
    ///
    /// # Safety
    /// As `microkernel`, for one step of depth.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn step<S: Simd<T = T>, const ROWS: usize, const VECTORS: usize, const PARTIAL: bool>(
        &self,
        s: S,
        a: *const T,
        b: *const W,
        sums: &mut [[S::V; VECTORS]; ROWS],
    ) {
        use std::slice::from_raw_parts;
        let mut b_row = [s.zero(); VECTORS];
        // SAFETY: the caller's promise.
        unsafe {
            for v in 0..VECTORS {
                b_row[v] = match (PARTIAL, W::DTYPE == T::DTYPE) {
                    (false, _) => read_stored(s, b.add(v * S::LANES)),
                    (true, true) => s.load_part(from_raw_parts(b.cast(), self.partial_cols), T::zeroed()),
                    (true, false) => s.widen(from_raw_parts(b, self.partial_cols)),
                };
            }
            // With so few rows the kernel is memory-bound, so it prefetches B.
            if ROWS <= 2 {
                s.prefetch(b.wrapping_byte_add(2048));
            }
            for row in 0..ROWS {
                let a_value = s.splat(*a.add(row * self.a_row_stride));
                for v in 0..VECTORS {
                    sums[row][v] = a_value.mul_add(b_row[v], sums[row][v]);
                }
            }
        }
    }

    /// Sums the microtile over the depth, adds the addend and stores the result.
    ///
    /// # Safety
    /// Every operand must be valid for `ROWS` rows and `VECTORS` vectors, or `partial_cols` if `PARTIAL`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn microkernel<
        S: Simd<T = T>,
        const ROWS: usize,
        const VECTORS: usize,
        const PARTIAL: bool,
        const UNROLL: usize,
    >(
        self,
        s: S,
    ) {
        use std::slice::{from_raw_parts, from_raw_parts_mut};
        // The output's lines arrive while the sums are being made.
        for row in 0..ROWS {
            for col in (0..VECTORS * S::LANES).step_by(64 / size_of::<T>()) {
                s.prefetch(self.c.wrapping_add(row * self.c_row_stride + col));
            }
        }
        if !self.addend.is_null() && self.addend != self.c {
            for row in 0..ROWS {
                s.prefetch(self.addend.wrapping_add(row * self.addend_row_stride));
            }
        }
        let mut sums = [[s.zero(); VECTORS]; ROWS];
        let mut a = self.a;
        let mut b = self.b;
        // SAFETY: every access is within the rows, the columns and the depth that the caller promised.
        unsafe {
            for _ in 0..self.depth / UNROLL {
                for step in 0..UNROLL {
                    self.step::<S, ROWS, VECTORS, PARTIAL>(
                        s,
                        a.add(step * self.a_k_stride),
                        b.add(step * self.b_k_stride),
                        &mut sums,
                    );
                }
                a = a.wrapping_add(UNROLL * self.a_k_stride);
                b = b.wrapping_add(UNROLL * self.b_k_stride);
            }
            for step in 0..self.depth % UNROLL {
                self.step::<S, ROWS, VECTORS, PARTIAL>(
                    s,
                    a.add(step * self.a_k_stride),
                    b.add(step * self.b_k_stride),
                    &mut sums,
                );
            }
            if !self.addend.is_null() {
                for row in 0..ROWS {
                    for v in 0..VECTORS {
                        let from = self.addend.add(row * self.addend_row_stride + v * S::LANES);
                        let addend = if PARTIAL {
                            s.load_part(from_raw_parts(from, self.partial_cols), T::zeroed())
                        } else {
                            s.read(from)
                        };
                        sums[row][v] = sums[row][v] + addend;
                    }
                }
            }
            for row in 0..ROWS {
                for v in 0..VECTORS {
                    let to = self.c.add(row * self.c_row_stride + v * S::LANES);
                    if PARTIAL {
                        s.store_part(from_raw_parts_mut(to, self.partial_cols), sums[row][v]);
                    } else {
                        s.write(to, sums[row][v]);
                    }
                }
            }
        }
    }
}
