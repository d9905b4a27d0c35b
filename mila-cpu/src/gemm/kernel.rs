//! The register tile of a product, and one thread's walk over a block of tiles.

use half::{bf16, f16};
use mila_core::{DType, Element};

use super::ROW_ROOM;
use super::operands::{Addend, Panels, Tiles};
use crate::matrix::MatrixMut;
use crate::simd::{Simd, Vector};

/// The rows of a tile.
pub const TILE_ROWS: usize = 6;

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

/// A stride that is known only at run time.
const ANY: usize = 0;

/// Whole tiles in a line: down a panel, or across a band that is one tile high.
#[derive(Clone, Copy)]
struct Course<W> {
    tiles: usize,
    /// From one tile to the next, in `a`, `b`, `c` and the addend.
    steps: [usize; 4],
    /// The next panel, and the cache lines of it that each tile asks for.
    next: *const W,
    share: usize,
}

/// `c = addend + a * b` on this thread. Each element is summed from zero in order of depth, whatever
/// the tile that it falls in, and the addend comes last.
#[inline(always)]
pub fn multiply<'a, S: Simd, W: Element>(
    s: S,
    a: impl Into<Tiles<'a, S::T>>,
    b: Panels<'_, W>,
    c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    walk(s, a.into(), b, c, addend);
}

#[inline(never)]
fn walk<S: Simd, W: Element>(
    s: S,
    a: Tiles<'_, S::T>,
    b: Panels<'_, W>,
    mut c: MatrixMut<'_, S::T>,
    addend: Addend<'_, S::T>,
) {
    let rows = c.rows();
    let cols = c.cols();
    let depth = a.first.cols();
    assert!(a.rows == rows && b.first.rows() == depth && b.cols == cols);
    let (addend, addend_row) = addend.raw(&mut c);
    let (a_start, a_row, a_step) = a.first.raw();
    let (b_start, b_step, _) = b.first.raw();
    let (c, c_row) = c.raw();
    // The tiles of one panel fetch the next between them, if it lies apart.
    let panel_lines =
        if b.stride > S::PANEL && rows > TILE_ROWS { depth * S::PANEL * size_of::<W>() / 64 } else { 0 };
    let share = if panel_lines > 0 { panel_lines.div_ceil(rows.div_ceil(TILE_ROWS)).min(32) } else { 0 };
    s.run(
        #[inline(always)]
        || {
            let mut col = 0;
            while col < cols {
                let vectors = ((cols - col) / S::LANES).min(S::TILE_VECTORS);
                let panel = b_start.wrapping_add(b.skipped + col / S::PANEL * b.stride + col % S::PANEL);
                let mut tile = Tile {
                    depth,
                    a: a_start,
                    a_row,
                    a_step,
                    b: panel,
                    b_step,
                    c: c.wrapping_add(col),
                    c_row,
                    addend: addend.map_or(std::ptr::null(), |start| start.wrapping_add(col)),
                    addend_row,
                    part: cols - col,
                };
                let down = [a.stride, 0, TILE_ROWS * c_row, TILE_ROWS * addend_row];
                let across = [0, b.stride, S::PANEL, addend.map_or(0, |_| S::PANEL)];
                let whole = if vectors == S::TILE_VECTORS { rows / TILE_ROWS } else { 0 };
                let course = Course { tiles: whole, steps: down, next: panel.wrapping_add(b.stride), share };
                // SAFETY: the shapes were checked above, and each tile is cut to what is left of them.
                unsafe {
                    if whole > 0 && rows == TILE_ROWS {
                        tile.follow(s, Course { tiles: cols / S::PANEL, steps: across, ..course });
                        col = cols / S::PANEL * S::PANEL;
                        continue;
                    }
                    if whole > 0 {
                        tile.follow(s, course);
                        tile.advance(down.map(|step| whole * step));
                    }
                    for row in (whole * TILE_ROWS..rows).step_by(TILE_ROWS) {
                        match rows - row {
                            1 => tile.of_width::<S, 1>(s, vectors),
                            2 => tile.of_width::<S, 2>(s, vectors),
                            3 => tile.of_width::<S, 3>(s, vectors),
                            4 => tile.of_width::<S, 4>(s, vectors),
                            5 => tile.of_width::<S, 5>(s, vectors),
                            _ => tile.of_width::<S, TILE_ROWS>(s, vectors),
                        }
                        tile.advance(down);
                    }
                }
                col += vectors.max(1) * S::LANES;
            }
        },
    );
}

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

impl<T: Element, W: Element> Tile<T, W> {
    /// Without an addend its step is zero, so it stays null.
    #[inline(always)]
    fn advance(&mut self, [a, b, c, addend]: [usize; 4]) {
        self.a = self.a.wrapping_add(a);
        self.b = self.b.wrapping_add(b);
        self.c = self.c.wrapping_add(c);
        self.addend = self.addend.wrapping_add(addend);
    }

    /// # Safety
    /// As `run`, for every tile of the course.
    #[inline(always)]
    unsafe fn follow<S: Simd<T = T>>(self, s: S, course: Course<W>) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.a_row, self.a_step, self.b_step == S::PANEL) {
                (ROW_ROOM, 1, true) => self.with_strides::<S, ROW_ROOM, 1, true>(s, course),
                (1, TILE_ROWS, true) => self.with_strides::<S, 1, TILE_ROWS, true>(s, course),
                (_, 1, true) => self.with_strides::<S, ANY, 1, true>(s, course),
                (_, 1, _) => self.with_strides::<S, ANY, 1, false>(s, course),
                (1, ..) => self.with_strides::<S, 1, ANY, false>(s, course),
                _ => unreachable!("a matrix is contiguous one way or the other"),
            }
        }
    }

    /// The hot loop. With its strides as constants, it is little but loads and multiplications.
    ///
    /// # Safety
    /// As `follow`; and the constants must be the tile's strides.
    #[inline(never)]
    unsafe fn with_strides<S: Simd<T = T>, const A_ROW: usize, const A_STEP: usize, const PACKED: bool>(
        self,
        s: S,
        course: Course<W>,
    ) {
        s.run(
            #[inline(always)]
            move || {
                let known = |constant, stride| if constant == ANY { stride } else { constant };
                let a_row = known(A_ROW, self.a_row);
                let a_step = known(A_STEP, self.a_step);
                let mut tile =
                    Self { a_row, a_step, b_step: if PACKED { S::PANEL } else { self.b_step }, ..self };
                for index in 0..course.tiles {
                    for line in index * course.share..(index + 1) * course.share {
                        s.prefetch_far(course.next.wrapping_byte_add(64 * line));
                    }
                    // SAFETY: the caller's promise.
                    unsafe {
                        match S::TILE_VECTORS {
                            2 => tile.run::<S, TILE_ROWS, 2, false, 4>(s),
                            _ => tile.run::<S, TILE_ROWS, 4, false, 2>(s),
                        }
                    }
                    tile.advance(course.steps);
                }
            },
        );
    }

    /// # Safety
    /// As `run`.
    #[inline(always)]
    unsafe fn of_width<S: Simd<T = T>, const ROWS: usize>(self, s: S, vectors: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match vectors {
                0 => self.run::<S, ROWS, 1, true, 1>(s),
                1 => self.run::<S, ROWS, 1, false, 1>(s),
                3 if S::TILE_VECTORS > 2 => self.run::<S, ROWS, 3, false, 1>(s),
                4 if S::TILE_VECTORS > 2 => self.run::<S, ROWS, 4, false, 1>(s),
                _ => self.run::<S, ROWS, 2, false, 1>(s),
            }
        }
    }

    /// # Safety
    /// As `run`, for one step of depth.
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
        let mut right = [s.zero(); VECTORS];
        // SAFETY: the caller's promise.
        unsafe {
            for v in 0..VECTORS {
                right[v] = match (PARTIAL, W::DTYPE == T::DTYPE) {
                    (false, _) => read_stored(s, b.add(v * S::LANES)),
                    (true, true) => s.load_part(from_raw_parts(b.cast(), self.part), T::zeroed()),
                    (true, false) => s.widen(from_raw_parts(b, self.part)),
                };
            }
            // With so few rows the weights come from memory as fast as they are asked for.
            if ROWS <= 2 {
                s.prefetch(b.wrapping_byte_add(2048));
            }
            for row in 0..ROWS {
                let left = s.splat(*a.add(row * self.a_row));
                for v in 0..VECTORS {
                    sums[row][v] = left.mul_add(right[v], sums[row][v]);
                }
            }
        }
    }

    /// # Safety
    /// Every operand must be valid for `ROWS` rows and `VECTORS` vectors, or `part` columns if `PARTIAL`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn run<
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
                s.prefetch(self.c.wrapping_add(row * self.c_row + col));
            }
        }
        if !self.addend.is_null() && self.addend != self.c {
            (0..ROWS).for_each(|row| s.prefetch(self.addend.wrapping_add(row * self.addend_row)));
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
                        a.add(step * self.a_step),
                        b.add(step * self.b_step),
                        &mut sums,
                    );
                }
                a = a.wrapping_add(UNROLL * self.a_step);
                b = b.wrapping_add(UNROLL * self.b_step);
            }
            for step in 0..self.depth % UNROLL {
                self.step::<S, ROWS, VECTORS, PARTIAL>(
                    s,
                    a.add(step * self.a_step),
                    b.add(step * self.b_step),
                    &mut sums,
                );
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
