//! The microkernel, which sums one microtile of C, at most `[MR, NR]`, in registers.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use mila_core::Element;

use super::MR;
use super::prefetch::{CACHE_LINE, Stream, Upcoming};
use crate::simd::{Simd, Vector, prefetch};

/// The steps of depth in one iteration of the microkernel's loop, which prefetches once.
const UNROLL: usize = 4;

/// A rectangle of equal microtiles: where the first starts in every operand, and the strides in elements.
#[derive(Clone, Copy)]
pub struct Microtiles<T> {
    pub down: usize,
    pub across: usize,
    /// The columns of one microtile: NR, two vectors, one, or fewer.
    pub width: usize,
    pub depth: usize,
    pub a: *const T,
    pub a_row_stride: usize,
    pub a_k_stride: usize,
    pub a_panel_stride: usize,
    pub b: *const T,
    pub b_k_stride: usize,
    pub b_panel_stride: usize,
    pub c: *mut T,
    pub c_row_stride: usize,
    pub addend: Option<*const T>,
    pub addend_row_stride: usize,
}

/// The strides that a copy of the microkernel takes as constants, so that its loop is little but loads and FMAs.
mod known {
    pub const NONE: u8 = 0;
    pub const ROW_MAJOR_A: u8 = 1;
    pub const TRANSPOSED_A: u8 = 2;
    /// B is packed, and so is A if it is transposed.
    pub const PACKED: u8 = 4;
}

impl<T: Element> Microtiles<T> {
    /// Computes the microtiles, each of `ROWS` rows, with the copy of the microkernel that suits them.
    ///
    /// # Safety
    /// Every operand must be valid for all of them.
    #[inline(always)]
    pub unsafe fn run<S: Simd<T = T>, const ROWS: usize>(&self, s: S, upcoming: &mut Upcoming) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.width < S::LANES {
                self.each::<S, ROWS, 1, true, { known::NONE }>(s, upcoming)
            } else if self.width == S::LANES {
                self.each::<S, ROWS, 1, false, { known::NONE }>(s, upcoming)
            } else if const { S::NR_VECTORS == 2 } {
                self.run_whole::<S, ROWS, 2>(s, upcoming)
            } else if self.width == S::NR {
                self.run_whole::<S, ROWS, 4>(s, upcoming)
            } else {
                self.each::<S, ROWS, 2, false, { known::NONE }>(s, upcoming)
            }
        }
    }

    /// # Safety
    /// As `run`, and the microtiles must be NR wide.
    #[inline(always)]
    unsafe fn run_whole<S: Simd<T = T>, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        upcoming: &mut Upcoming,
    ) {
        // SAFETY: the caller's promise, and the constants are the strides.
        unsafe {
            if const { ROWS == MR && S::IS_TUNED } {
                use known::{PACKED, ROW_MAJOR_A, TRANSPOSED_A};
                return match (self.a_row_stride, self.a_k_stride, self.b_k_stride == S::NR) {
                    (_, 1, true) => self.each::<S, MR, VECTORS, false, { ROW_MAJOR_A | PACKED }>(s, upcoming),
                    (_, 1, false) => self.each::<S, MR, VECTORS, false, ROW_MAJOR_A>(s, upcoming),
                    (1, MR, true) => {
                        self.each::<S, MR, VECTORS, false, { TRANSPOSED_A | PACKED }>(s, upcoming)
                    }
                    (1, ..) => self.each::<S, MR, VECTORS, false, TRANSPOSED_A>(s, upcoming),
                    _ => unreachable!("a matrix is contiguous one way or the other"),
                };
            }
            self.each::<S, ROWS, VECTORS, false, { known::NONE }>(s, upcoming)
        }
    }

    /// Goes down each panel of B, which stays in L1 meanwhile.
    ///
    /// # Safety
    /// As `run`; and the constants must describe the microtiles.
    #[inline(never)]
    unsafe fn each<
        S: Simd<T = T>,
        const ROWS: usize,
        const VECTORS: usize,
        const PARTIAL: bool,
        const KNOWN: u8,
    >(
        &self,
        s: S,
        upcoming: &mut Upcoming,
    ) {
        s.run(
            #[inline(always)]
            move || {
                let mut all = *self;
                if KNOWN & known::PACKED != 0 {
                    all.a_k_stride = MR;
                    all.b_k_stride = S::NR;
                }
                if KNOWN & known::ROW_MAJOR_A != 0 {
                    all.a_k_stride = 1;
                }
                if KNOWN & known::TRANSPOSED_A != 0 {
                    all.a_row_stride = 1;
                }
                let mut stream = upcoming.stream(all.down * all.across * (all.depth / UNROLL));
                for panel in 0..all.across {
                    let col = panel * VECTORS * S::LANES;
                    for index in 0..all.down {
                        let row = index * ROWS;
                        let microtile = Self {
                            a: all.a.wrapping_add(index * all.a_panel_stride),
                            b: all.b.wrapping_add(panel * all.b_panel_stride),
                            c: all.c.wrapping_add(row * all.c_row_stride + col),
                            addend: all
                                .addend
                                .map(|start| start.wrapping_add(row * all.addend_row_stride + col)),
                            ..all
                        };
                        upcoming.source.advance();
                        // SAFETY: the caller's promise.
                        unsafe { microtile.microkernel::<S, ROWS, VECTORS, PARTIAL>(s, &mut stream) };
                    }
                }
                // Narrower microtiles that follow have nothing more to fetch.
                upcoming.packed_bytes = 0;
            },
        );
    }

    /// A vector of a row of the microtile.
    ///
    /// # Safety
    /// `from` must be valid for a vector, or for `width` values if `PARTIAL`.
    #[inline(always)]
    unsafe fn read<S: Simd<T = T>, const PARTIAL: bool>(&self, s: S, from: *const T) -> S::V {
        // SAFETY: the caller's promise.
        unsafe {
            if PARTIAL { s.load_part(from_raw_parts(from, self.width), T::zeroed()) } else { s.read(from) }
        }
    }

    /// One rank-1 update: adds a column of A times a row of B to the accumulators, and moves on to the next.
    ///
    /// # Safety
    /// As `microkernel`, for one step of depth.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn step<S: Simd<T = T>, const ROWS: usize, const VECTORS: usize, const PARTIAL: bool>(
        &mut self,
        s: S,
        sums: &mut [[S::V; VECTORS]; ROWS],
    ) {
        let mut b_row = [s.zero(); VECTORS];
        // SAFETY: the caller's promise.
        unsafe {
            for v in 0..VECTORS {
                b_row[v] = self.read::<S, PARTIAL>(s, self.b.add(v * S::LANES));
            }
            for row in 0..ROWS {
                let a_value = s.splat(*self.a.add(row * self.a_row_stride));
                for v in 0..VECTORS {
                    sums[row][v] = a_value.mul_add(b_row[v], sums[row][v]);
                }
            }
        }
        self.a = self.a.wrapping_add(self.a_k_stride);
        self.b = self.b.wrapping_add(self.b_k_stride);
    }

    /// Sums the first microtile over the depth, adds the addend and stores the result.
    ///
    /// # Safety
    /// Every operand must be valid for `ROWS` rows and `VECTORS` vectors, or `width` columns if `PARTIAL`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn microkernel<S: Simd<T = T>, const ROWS: usize, const VECTORS: usize, const PARTIAL: bool>(
        mut self,
        s: S,
        stream: &mut Stream,
    ) {
        // The output's lines arrive while the sums are being made.
        let other_addend = self.addend.filter(|&addend| addend != self.c);
        for row in 0..ROWS {
            for col in (0..VECTORS * S::LANES).step_by(CACHE_LINE / size_of::<T>()) {
                prefetch(self.c.wrapping_add(row * self.c_row_stride + col));
                if let Some(addend) = other_addend {
                    prefetch(addend.wrapping_add(row * self.addend_row_stride + col));
                }
            }
        }
        let mut sums = [[s.zero(); VECTORS]; ROWS];
        // SAFETY: every access is within the rows, the columns and the depth that the caller promised.
        unsafe {
            let mut left = self.depth;
            // Only whole microtiles are hot enough to be worth unrolling.
            if const { ROWS == MR && VECTORS == S::NR_VECTORS } {
                for _ in 0..self.depth / UNROLL {
                    stream.advance();
                    for _ in 0..UNROLL {
                        self.step::<S, ROWS, VECTORS, PARTIAL>(s, &mut sums);
                    }
                }
                left %= UNROLL;
            }
            for _ in 0..left {
                self.step::<S, ROWS, VECTORS, PARTIAL>(s, &mut sums);
            }
            if let Some(addend) = self.addend {
                for row in 0..ROWS {
                    for v in 0..VECTORS {
                        let from = addend.add(row * self.addend_row_stride + v * S::LANES);
                        sums[row][v] = sums[row][v] + self.read::<S, PARTIAL>(s, from);
                    }
                }
            }
            for row in 0..ROWS {
                for v in 0..VECTORS {
                    let to = self.c.add(row * self.c_row_stride + v * S::LANES);
                    if PARTIAL {
                        s.store_part(from_raw_parts_mut(to, self.width), sums[row][v]);
                    } else {
                        s.write(to, sums[row][v]);
                    }
                }
            }
        }
    }
}
