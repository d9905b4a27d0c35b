//! SIMD loops over a tile. A lane holds a float or an i32: as its bits in an f32, and as its value in an f64.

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
}

impl<T> Operand<T> {
    pub fn dense(start: *mut T, row_stride: usize) -> Self {
        Self { start, row_stride, is_scalar: false }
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

/// One row of `N` operands, from left to right. A scalar is read from a splat of it, so that the loop does not branch.
struct Cursors<T, const N: usize> {
    at: [*const T; N],
    /// 1, or 0 for a scalar.
    step: [usize; N],
}

type Splats<T, const N: usize> = [[T; UNROLL * MAX_LANES]; N];

impl<T: Real, const N: usize> Cursors<T, N> {
    /// # Safety
    /// The operands must have this row.
    #[inline(always)]
    unsafe fn new<S: Simd<T = T>>(
        s: S,
        from: &[Operand<T>; N],
        row: usize,
        splats: *mut Splats<T, N>,
        parts: usize,
    ) -> Self {
        let mut cursors = Self { at: [std::ptr::null(); N], step: [1; N] };
        for (index, operand) in from.iter().enumerate() {
            cursors.at[index] = operand.row(row);
            if operand.is_scalar {
                let splat = splats.cast::<T>().wrapping_add(index * UNROLL * MAX_LANES);
                for part in 0..parts {
                    // SAFETY: the caller's promise, and a splat has room for `UNROLL` vectors.
                    unsafe { s.write(splat.add(part * S::LANES), s.splat(*operand.row(row))) };
                }
                cursors.at[index] = splat;
                cursors.step[index] = 0;
            }
        }
        cursors
    }

    /// # Safety
    /// The row must have `part + 1` more vectors.
    #[inline(always)]
    unsafe fn read<S: Simd<T = T>>(&self, s: S, part: usize) -> [S::V; N] {
        let mut vectors = [s.zero(); N];
        for (vector, at) in vectors.iter_mut().zip(self.at) {
            // SAFETY: the caller's promise.
            *vector = unsafe { s.read(at.add(part * S::LANES)) };
        }
        vectors
    }

    /// # Safety
    /// The row must have `count` more values, which are fewer than a vector.
    #[inline(always)]
    unsafe fn read_rest<S: Simd<T = T>>(&self, s: S, count: usize, fill: T) -> [S::V; N] {
        let mut vectors = [s.zero(); N];
        for (vector, at) in vectors.iter_mut().zip(self.at) {
            // SAFETY: the caller's promise.
            *vector = s.load_part(unsafe { std::slice::from_raw_parts(at, count) }, fill);
        }
        vectors
    }

    #[inline(always)]
    fn advance(&mut self, count: usize) {
        for (at, step) in self.at.iter_mut().zip(self.step) {
            *at = at.wrapping_add(step * count);
        }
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
            let mut splats = std::mem::MaybeUninit::<Splats<S::T, N>>::uninit();
            for row in 0..tile.rows {
                // SAFETY: the caller's promise, and each step checks what is left of the row.
                unsafe {
                    let mut cursors = Cursors::new(s, &from, row, splats.as_mut_ptr(), PARTS);
                    let to = to.row(row);
                    let mut at = 0;
                    while PARTS > 1 && at + PARTS * S::LANES <= tile.cols {
                        let mut results = [s.zero(); PARTS];
                        for (part, result) in results.iter_mut().enumerate() {
                            *result = function(cursors.read(s, part));
                        }
                        for (part, result) in results.into_iter().enumerate() {
                            s.write(to.add(at + part * S::LANES), result);
                        }
                        cursors.advance(PARTS * S::LANES);
                        at += PARTS * S::LANES;
                    }
                    while at + S::LANES <= tile.cols {
                        s.write(to.add(at), function(cursors.read(s, 0)));
                        cursors.advance(S::LANES);
                        at += S::LANES;
                    }
                    if at < tile.cols {
                        let result = function(cursors.read_rest(s, tile.cols - at, num_traits::one()));
                        s.store_part(std::slice::from_raw_parts_mut(to.add(at), tile.cols - at), result);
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

/// Multiplies the first `FACTORS` operands, and adds the next if there is one.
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
            |values| if N > FACTORS { product(&values[..FACTORS]) + values[N - 1] } else { product(&values) },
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
            let mut splats = std::mem::MaybeUninit::<Splats<S::T, N>>::uninit();
            for (row, total) in totals[..tile.rows].iter_mut().enumerate() {
                let mut sums = [s.zero(); UNROLL];
                let mut left = tile.cols;
                // SAFETY: the caller's promise, and each step checks what is left of the row.
                unsafe {
                    let mut cursors = Cursors::new(s, &from, row, splats.as_mut_ptr(), UNROLL);
                    while left >= UNROLL * S::LANES {
                        for (part, sum) in sums.iter_mut().enumerate() {
                            *sum = *sum + product(&cursors.read(s, part));
                        }
                        cursors.advance(UNROLL * S::LANES);
                        left -= UNROLL * S::LANES;
                    }
                    while left >= S::LANES {
                        sums[0] = sums[0] + product(&cursors.read(s, 0));
                        cursors.advance(S::LANES);
                        left -= S::LANES;
                    }
                    if left > 0 {
                        sums[1] = sums[1] + product(&cursors.read_rest(s, left, num_traits::zero()));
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
            let mut splats = std::mem::MaybeUninit::<Splats<S::T, 1>>::uninit();
            for (row, total) in totals[..tile.rows].iter_mut().enumerate() {
                let mut folded = s.splat(identity);
                // SAFETY: the caller's promise, and each step stays within the row.
                unsafe {
                    let mut cursors = Cursors::new(s, &[from], row, splats.as_mut_ptr(), 1);
                    for _ in 0..tile.cols / S::LANES {
                        folded = lanewise(s, [folded, cursors.read(s, 0)[0]], function);
                        cursors.advance(S::LANES);
                    }
                    let [rest] = cursors.read_rest(s, tile.cols % S::LANES, identity);
                    folded = lanewise(s, [folded, rest], function);
                }
                *total =
                    s.lanes(folded)[..S::LANES].iter().fold(identity, |total, &lane| function([total, lane]));
            }
        },
    );
}
