//! The register tile of a product, and one thread's walk over a block of tiles.

use half::{bf16, f16};
use mila_core::{DType, Element};

use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, Vector};

/// The rows of a tile.
pub const TILE_ROWS: usize = 6;

/// A right-hand side as the tile reads it: panels of `S::PANEL` columns, whose rows are contiguous.
#[derive(Clone, Copy)]
pub struct Panels<'a, W> {
    /// The first panel.
    first: Matrix<'a, W>,
    /// From one panel to the next.
    stride: usize,
    cols: usize,
}

impl<'a, W: Element> Panels<'a, W> {
    /// A row-major matrix, read where it is.
    #[inline(always)]
    pub fn in_place<S: Simd>(matrix: Matrix<'a, W>) -> Self {
        assert!(matrix.is_row_major());
        Self { first: matrix, stride: S::PANEL, cols: matrix.cols() }
    }

    /// Panels of `depth` rows that start `stride` apart in `values`.
    #[inline(always)]
    pub fn packed<S: Simd>(values: &'a [W], depth: usize, cols: usize, stride: usize) -> Self {
        assert!(cols.saturating_sub(1) / S::PANEL * stride + depth * S::PANEL <= values.len());
        Self { first: Matrix::new(values, depth, S::PANEL), stride, cols }
    }
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub enum Addend<'a, T> {
    Zero,
    /// What the output holds.
    Output,
    /// A row-major matrix of the output's shape: a residual, or a repeated bias.
    Matrix(Matrix<'a, T>),
}

impl<T: Element> Addend<'_, T> {
    pub fn output_if(add: bool) -> Self {
        if add { Self::Output } else { Self::Zero }
    }

    #[inline(always)]
    pub fn block(self, rows: std::ops::Range<usize>, cols: std::ops::Range<usize>) -> Self {
        match self {
            Self::Matrix(matrix) => Self::Matrix(matrix.block(rows, cols)),
            other => other,
        }
    }
}

/// The top left corner of one tile, in every operand.
#[derive(Clone, Copy)]
struct Tile<T, W> {
    depth: usize,
    a: *const T,
    a_row: usize,
    a_step: usize,
    b: *const W,
    b_step: usize,
    c: *mut T,
    c_row: usize,
    /// Null for none.
    addend: *const T,
    addend_row: usize,
    /// The columns of a tile that is narrower than one vector.
    part: usize,
}

/// `c = addend + a * b` on this thread. Each element is summed from zero in order of depth, whatever
/// the tile that it falls in, and the addend comes last.
#[inline(never)]
pub fn multiply<S: Simd, W: Element>(
    s: S,
    a: Matrix<'_, S::T>,
    b: Panels<'_, W>,
    mut c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    let (rows, cols, depth) = (c.rows(), c.cols(), a.cols());
    assert!(a.rows() == rows && b.first.rows() == depth && b.cols == cols);
    let ((a, a_row, a_step), (b_start, b_step, _), (c, c_row)) = (a.raw(), b.first.raw(), c.raw());
    let (addend, addend_row) = match addend {
        Addend::Zero => (std::ptr::null(), 0),
        Addend::Output => (c.cast_const(), c_row),
        Addend::Matrix(matrix) => {
            assert!(matrix.rows() == rows && matrix.cols() == cols && matrix.is_row_major());
            (matrix.raw().0, matrix.raw().1)
        }
    };
    s.run(
        #[inline(always)]
        || {
            for row in (0..rows).step_by(TILE_ROWS) {
                let mut col = 0;
                while col < cols {
                    let vectors = ((cols - col) / S::LANES).min(S::TILE_VECTORS);
                    let tile = Tile {
                        depth,
                        a: a.wrapping_add(row * a_row),
                        a_row,
                        a_step,
                        b: b_start.wrapping_add(col / S::PANEL * b.stride + col % S::PANEL),
                        b_step,
                        c: c.wrapping_add(row * c_row + col),
                        c_row,
                        addend: if addend.is_null() {
                            addend
                        } else {
                            addend.wrapping_add(row * addend_row + col)
                        },
                        addend_row,
                        part: cols - col,
                    };
                    // SAFETY: the shapes were checked above, and the tile is cut to what is left of them.
                    unsafe {
                        match rows - row {
                            1 => tile.of_width::<S, 1>(s, vectors),
                            2 => tile.of_width::<S, 2>(s, vectors),
                            3 => tile.of_width::<S, 3>(s, vectors),
                            4 => tile.of_width::<S, 4>(s, vectors),
                            5 => tile.of_width::<S, 5>(s, vectors),
                            _ => tile.of_width::<S, TILE_ROWS>(s, vectors),
                        }
                    }
                    col += vectors.max(1) * S::LANES;
                }
            }
        },
    );
}

/// # Safety
/// `from` must be valid for `S::LANES` reads.
#[inline(always)]
unsafe fn read_stored<S: Simd, W: Element>(s: S, from: *const W) -> S::V {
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

impl<T: Element, W: Element> Tile<T, W> {
    /// # Safety
    /// As `run`.
    #[inline(always)]
    unsafe fn of_width<S: Simd<T = T>, const ROWS: usize>(self, s: S, vectors: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match vectors {
                0 => self.run::<S, ROWS, 1, true>(s),
                1 => self.run::<S, ROWS, 1, false>(s),
                3 if S::TILE_VECTORS > 2 => self.run::<S, ROWS, 3, false>(s),
                4 if S::TILE_VECTORS > 2 => self.run::<S, ROWS, 4, false>(s),
                _ => self.run::<S, ROWS, 2, false>(s),
            }
        }
    }

    /// # Safety
    /// Every operand must be valid for `ROWS` rows and `VECTORS` vectors, or `part` columns if `PARTIAL`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn run<S: Simd<T = T>, const ROWS: usize, const VECTORS: usize, const PARTIAL: bool>(self, s: S) {
        use std::slice::{from_raw_parts, from_raw_parts_mut};
        // The output's lines arrive while the sums are being made.
        for row in 0..ROWS {
            for col in (0..VECTORS * S::LANES).step_by(64 / size_of::<T>()) {
                s.prefetch(self.c.wrapping_add(row * self.c_row + col));
            }
        }
        let mut sums = [[s.zero(); VECTORS]; ROWS];
        let (mut a, mut b) = (self.a, self.b);
        // SAFETY: every access is within the rows, the columns and the depth that the caller promised.
        unsafe {
            for _ in 0..self.depth {
                let mut right = [s.zero(); VECTORS];
                for v in 0..VECTORS {
                    right[v] = match (PARTIAL, W::DTYPE == T::DTYPE) {
                        (false, _) => read_stored(s, b.add(v * S::LANES)),
                        (true, true) => s.load_part(from_raw_parts(b.cast(), self.part), T::zeroed()),
                        (true, false) => s.widen(from_raw_parts(b, self.part)),
                    };
                }
                for row in 0..ROWS {
                    let left = s.splat(*a.add(row * self.a_row));
                    for v in 0..VECTORS {
                        sums[row][v] = left.mul_add(right[v], sums[row][v]);
                    }
                }
                (a, b) = (a.wrapping_add(self.a_step), b.wrapping_add(self.b_step));
            }
            if !self.addend.is_null() {
                for row in 0..ROWS {
                    for v in 0..VECTORS {
                        let from = self.addend.add(row * self.addend_row + v * S::LANES);
                        let addend = if PARTIAL {
                            s.load_part(from_raw_parts(from, self.part), T::zeroed())
                        } else {
                            s.read(from)
                        };
                        sums[row][v] = sums[row][v] + addend;
                    }
                }
            }
            for row in 0..ROWS {
                for v in 0..VECTORS {
                    let to = self.c.add(row * self.c_row + v * S::LANES);
                    if PARTIAL {
                        s.store_part(from_raw_parts_mut(to, self.part), sums[row][v]);
                    } else {
                        s.write(to, sums[row][v]);
                    }
                }
            }
        }
    }
}
