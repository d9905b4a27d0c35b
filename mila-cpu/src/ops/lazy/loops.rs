//! SIMD loops over a tile. A lane holds a float or an i32: as its bits in an f32, and as its value in an f64.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::simd::{MAX_LANES, Real, Simd, Vector};

/// The vectors that one turn of a loop takes.
const UNROLL: usize = 4;

/// A float type whose lanes can stand for integers too.
pub trait Lane: Real {
    fn int(self) -> i32;
    fn of_int(value: i32) -> Self;
}

impl Lane for f32 {
    #[inline(always)]
    fn int(self) -> i32 {
        self.to_bits() as i32
    }

    #[inline(always)]
    fn of_int(value: i32) -> Self {
        Self::from_bits(value as u32)
    }
}

impl Lane for f64 {
    #[inline(always)]
    fn int(self) -> i32 {
        self as i32
    }

    #[inline(always)]
    fn of_int(value: i32) -> Self {
        value.into()
    }
}

#[derive(Clone, Copy)]
pub struct Tile {
    pub rows: usize,
    pub cols: usize,
}

/// A tile's values. Those of a row are adjacent, or are all the same one.
#[derive(Clone, Copy)]
pub struct Operand<T> {
    pub start: *mut T,
    pub row_stride: usize,
    pub is_scalar: bool,
    /// Whether each row has room up to a whole vector. A load need not then wait for a masked store.
    pub is_padded: bool,
}

impl<T> Operand<T> {
    pub fn dense(start: *mut T, row_stride: usize) -> Self {
        Self { start, row_stride, is_scalar: false, is_padded: false }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> *mut T {
        self.start.wrapping_add(row * self.row_stride)
    }

    /// The same from `row` on.
    pub fn below(self, row: usize) -> Self {
        Self { start: self.row(row), ..self }
    }
}

/// One row of `N` operands.
struct Row<S: Simd, const N: usize> {
    s: S,
    starts: [*const S::T; N],
    /// The value of each that is a scalar.
    splats: [Option<S::V>; N],
}

impl<S: Simd, const N: usize> Row<S, N> {
    /// # Safety
    /// The operands must have this row.
    #[inline(always)]
    unsafe fn new(s: S, from: &[Operand<S::T>; N], row: usize) -> Self {
        let mut own = Self { s, starts: [std::ptr::null(); N], splats: [None; N] };
        for (index, operand) in from.iter().enumerate() {
            own.starts[index] = operand.row(row);
            if operand.is_scalar {
                // SAFETY: the caller's promise.
                own.splats[index] = Some(s.splat(unsafe { *operand.row(row) }));
            }
        }
        own
    }

    /// `PARTS` vectors of each operand, from column `at` on. There is one branch for all vectors of an operand.
    ///
    /// # Safety
    /// The row must have them.
    #[inline(always)]
    unsafe fn read<const PARTS: usize>(&self, at: usize) -> [[S::V; N]; PARTS] {
        let mut parts = [[self.s.zero(); N]; PARTS];
        for index in 0..N {
            if let Some(splat) = self.splats[index] {
                parts.iter_mut().for_each(|part| part[index] = splat);
                continue;
            }
            for (part, vectors) in parts.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                vectors[index] = unsafe { self.s.read(self.starts[index].add(at + part * S::LANES)) };
            }
        }
        parts
    }

    /// The `columns`, which are fewer than a vector, followed by `fill`.
    ///
    /// # Safety
    /// The row must have them.
    #[inline(always)]
    unsafe fn read_rest(&self, columns: Range<usize>, fill: S::T) -> [S::V; N] {
        let s = self.s;
        let mut vectors = [s.zero(); N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = match self.splats[index] {
                Some(splat) => {
                    s.lane_numbers().if_below(s.constant(columns.len() as f64), splat, s.splat(fill))
                }
                // SAFETY: the caller's promise.
                None => s.load_part(
                    unsafe { from_raw_parts(self.starts[index].add(columns.start), columns.len()) },
                    fill,
                ),
            };
        }
        vectors
    }
}

/// `to = function(from)`, `PARTS` vectors at a time. Mark `function` `#[inline(always)]`.
///
/// # Safety
/// All operands must cover `tile`. `to` may be one of `from`, but may overlap them in no other way.
#[inline(always)]
pub unsafe fn each<S: Simd, const N: usize, const PARTS: usize>(
    s: S,
    tile: Tile,
    from: [Operand<S::T>; N],
    to: Operand<S::T>,
    function: impl Fn([S::V; N]) -> S::V,
) {
    s.run(
        #[inline(always)]
        move || {
            for row in 0..tile.rows {
                // SAFETY: the caller's promise, and each step checks what is left of the row.
                unsafe {
                    let operands = Row::new(s, &from, row);
                    let results = to.row(row);
                    let mut at = 0;
                    while PARTS > 1 && at + PARTS * S::LANES <= tile.cols {
                        for (part, vectors) in operands.read::<PARTS>(at).into_iter().enumerate() {
                            s.write(results.add(at + part * S::LANES), function(vectors));
                        }
                        at += PARTS * S::LANES;
                    }
                    while at + S::LANES <= tile.cols {
                        s.write(results.add(at), function(operands.read::<1>(at)[0]));
                        at += S::LANES;
                    }
                    if at < tile.cols {
                        let result = function(operands.read_rest(at..tile.cols, num_traits::one()));
                        if to.is_padded {
                            s.write(results.add(at), result);
                        } else {
                            s.store_part(from_raw_parts_mut(results.add(at), tile.cols - at), result);
                        }
                    }
                }
            }
        },
    );
}

/// The product of `factors`, in order.
#[inline(always)]
fn product<T, V: Vector<T>>(factors: &[V]) -> V {
    let mut product = factors[0];
    for &factor in &factors[1..] {
        product = product * factor;
    }
    product
}

/// Multiplies the first `FACTORS` operands, and adds the product of any others.
///
/// # Safety
/// As [`each`].
pub unsafe fn multiply_add<S: Simd, const FACTORS: usize, const N: usize>(
    s: S,
    tile: Tile,
    from: [Operand<S::T>; N],
    to: Operand<S::T>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        each::<S, N, UNROLL>(
            s,
            tile,
            from,
            to,
            #[inline(always)]
            |values| {
                if N > FACTORS {
                    product(&values[..FACTORS]) + product(&values[FACTORS..])
                } else {
                    product(&values)
                }
            },
        );
    }
}

/// Writes each row's sum of the products of `from` to `totals`.
///
/// # Safety
/// The operands must cover `tile`.
pub unsafe fn sum_rows<S: Simd, const N: usize>(
    s: S,
    tile: Tile,
    from: [Operand<S::T>; N],
    totals: &mut [S::T],
) {
    s.run(
        #[inline(always)]
        move || {
            for (row, total) in totals[..tile.rows].iter_mut().enumerate() {
                let mut sums = [s.zero(); UNROLL];
                let mut at = 0;
                // SAFETY: the caller's promise, and each step checks what is left of the row.
                unsafe {
                    let operands = Row::new(s, &from, row);
                    while at + UNROLL * S::LANES <= tile.cols {
                        for (sum, factors) in sums.iter_mut().zip(operands.read::<UNROLL>(at)) {
                            *sum = *sum + product(&factors);
                        }
                        at += UNROLL * S::LANES;
                    }
                    while at + S::LANES <= tile.cols {
                        sums[0] = sums[0] + product(&operands.read::<1>(at)[0]);
                        at += S::LANES;
                    }
                    if at < tile.cols {
                        sums[1] = sums[1] + product(&operands.read_rest(at..tile.cols, num_traits::zero()));
                    }
                }
                *total = ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum();
            }
        },
    );
}

/// Applies `function` to each lane. Where it has no branch or call, the compiler vectorises that.
#[inline(always)]
pub fn lanewise<S: Simd, const N: usize>(
    s: S,
    vectors: [S::V; N],
    function: impl Fn([S::T; N]) -> S::T,
) -> S::V {
    let mut lanes = [[num_traits::zero(); MAX_LANES]; N];
    for (lanes, vector) in lanes.iter_mut().zip(vectors) {
        *lanes = s.lanes(vector);
    }
    let mut results = [num_traits::zero(); MAX_LANES];
    for (lane, result) in results[..S::LANES].iter_mut().enumerate() {
        let mut operands = [num_traits::zero(); N];
        for (operand, lanes) in operands.iter_mut().zip(&lanes) {
            *operand = lanes[lane];
        }
        *result = function(operands);
    }
    s.load(&results, 0)
}

/// Writes each row, combined by `function`, to `totals`.
///
/// # Safety
/// `from` must cover `tile`.
#[inline(always)]
pub unsafe fn fold_rows<S: Simd>(
    s: S,
    tile: Tile,
    from: Operand<S::T>,
    identity: S::T,
    totals: &mut [S::T],
    function: impl Fn([S::T; 2]) -> S::T + Copy,
) {
    s.run(
        #[inline(always)]
        move || {
            let whole = tile.cols / S::LANES * S::LANES;
            for (row, total) in totals[..tile.rows].iter_mut().enumerate() {
                let mut folded = s.splat(identity);
                // SAFETY: the caller's promise, and each step stays within the row.
                unsafe {
                    let operands = Row::new(s, &[from], row);
                    for at in s.steps(whole) {
                        folded = lanewise(s, [folded, operands.read::<1>(at)[0][0]], function);
                    }
                    let [rest] = operands.read_rest(whole..tile.cols, identity);
                    folded = lanewise(s, [folded, rest], function);
                }
                *total =
                    s.lanes(folded)[..S::LANES].iter().fold(identity, |total, &lane| function([total, lane]));
            }
        },
    );
}
