//! Vectorised functions, and reductions over a row.
//!
//! The f32 polynomials are minimax fits. In f64 each lane goes to the scalar library instead, so that
//! gradient checks see the true function.

use std::ops::Range;

use mila_core::{DType, Element};
use num_traits::Float;

use super::{Floats, Four, MAX_LANES, Simd, Vector, across};
use crate::matrix::{Matrix, pieces};

#[inline(always)]
fn is_f64<S: Floats>() -> bool {
    S::T::DTYPE == DType::F64
}

/// `coefficients[0] + coefficients[1] * x + ...`
#[inline(always)]
pub fn polynomial<S: Floats, const N: usize>(s: S, x: S::V, coefficients: [f64; N]) -> S::V {
    let mut sum = s.constant(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, s.constant(coefficients[power]));
    }
    sum
}

/// `e^x` for `x <= 88`. Below -64 it is exactly 0, which keeps slow subnormal numbers out of later matmuls.
#[inline(always)]
pub fn exp<S: Floats>(s: S, x: S::V) -> S::V {
    if is_f64::<S>() {
        return s.each_lane(x, f64::exp);
    }
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to the whole n, and 127 more makes its low bits an exponent.
    let rounder = s.constant(12_582_912.0 + 127.0);
    let biased = x.mul_add(s.constant(std::f64::consts::LOG2_E), rounder);
    let n = biased - rounder;
    // The first part of ln 2 is short enough for its product with n to be exact.
    const LN_2_HIGH: f64 = 355.0 / 512.0;
    let r = n.mul_add(s.constant(LN_2_HIGH - std::f64::consts::LN_2), n.mul_add(s.constant(-LN_2_HIGH), x));
    let exp_r =
        polynomial(s, r, [1.0, 1.0, 0.499999934, 0.166665204, 0.0416683901, 0.0083687391, 0.00138145625]);
    x.if_below(s.constant(-64.0), s.zero(), exp_r * biased.low_bits_to_exponent())
}

/// `1 / (1 + e^-x)` and its derivative. Only `e^-|x|` is taken, so nothing overflows.
#[inline(always)]
pub fn sigmoid<S: Floats>(s: S, x: S::V) -> (S::V, S::V) {
    let decay = exp(s, s.zero() - x.abs());
    let upper = s.constant(1.0) / (s.constant(1.0) + decay);
    let lower = decay * upper;
    (x.if_below(s.zero(), lower, upper), lower * upper)
}

#[inline(always)]
pub fn tanh<S: Floats>(s: S, x: S::V) -> S::V {
    if is_f64::<S>() {
        return s.each_lane(x, f64::tanh);
    }
    let decay = exp(s, x.abs() * s.constant(-2.0));
    let far = (s.constant(1.0) - decay) / (s.constant(1.0) + decay);
    // Near zero that difference cancels, and the Taylor series does not.
    let near = x * polynomial(s, x * x, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0]);
    x.abs().if_below(s.constant(0.25), near, x.if_below(s.zero(), s.zero() - far, far))
}

/// The standard normal CDF, `(1 + erf(x / sqrt 2)) / 2`, and its density.
#[inline(always)]
pub fn normal<S: Floats>(s: S, x: S::V) -> (S::V, S::V) {
    let gaussian = exp(s, x * x * s.constant(-0.5));
    let density = gaussian * s.constant(std::f64::consts::FRAC_2_SQRT_PI / 8f64.sqrt());
    if is_f64::<S>() {
        return (s.each_lane(x, |x| libm::erfc(-x / std::f64::consts::SQRT_2) / 2.0), density);
    }
    // The ratio of the tail to `gaussian` is smooth in t, so the far tail keeps its relative accuracy.
    const RATIO: [f64; 8] = [
        0.11961233,
        0.121006522,
        0.0983754375,
        0.133536876,
        -0.0629381841,
        0.216280639,
        -0.162906246,
        0.0370325985,
    ];
    let t = s.constant(1.0) / x.abs().mul_add(s.constant(0.3), s.constant(1.0));
    let tail = gaussian * t * polynomial(s, t, RATIO);
    (x.if_below(s.zero(), tail, s.constant(1.0) - tail), density)
}

#[inline(always)]
pub fn largest<S: Simd>(s: S, row: &[S::T]) -> S::T {
    let four = Four(s);
    let mut fours = row.chunks_exact(4 * S::LANES);
    let mut bests = four.splat(S::T::neg_infinity());
    for values in &mut fours {
        bests = bests.at_least(four.load(values, 0));
    }
    for i in s.steps(fours.remainder().len()) {
        bests.0[0] = bests.0[0].at_least(s.load_or(fours.remainder(), i, S::T::neg_infinity()));
    }
    bests.largest()
}

#[inline(always)]
pub fn dot<S: Simd>(s: S, a: &[S::T], b: &[S::T]) -> S::T {
    across!(s, i in a.len(), sums sum; {
        sum = s.load(a, i).mul_add(s.load(b, i), sum);
    });
    sum
}

/// Sets everything outside `kept` to `fill`, a vector at a time, so that later loads need not wait.
#[inline(always)]
pub fn keep_only<S: Simd>(s: S, row: &mut [S::T], kept: Range<usize>, fill: S::T) {
    let lanes = s.widen(&std::array::from_fn::<i32, MAX_LANES, _>(|lane| lane as i32));
    for i in s.steps(kept.start) {
        let before = s.constant((kept.start - i) as i32 as f64);
        s.store(row, i, lanes.if_below(before, s.splat(fill), s.load(row, i)));
    }
    for i in (kept.end / S::LANES * S::LANES..row.len()).step_by(S::LANES) {
        let within = s.constant(kept.end.saturating_sub(i) as i32 as f64);
        s.store(row, i, lanes.if_below(within, s.load(row, i), s.splat(fill)));
    }
}

/// Replaces each `x` with `exp((x - shift) * scale)`, for a positive scale, and gives their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(s: S, row: &mut [S::T], shift: S::T, scale: S::T) -> S::T {
    let four = Four(s);
    let mut sum = s.zero();
    let mut fours = row.chunks_exact_mut(4 * S::LANES);
    for values in &mut fours {
        let powers = exp(four, (four.load(values, 0) - four.splat(shift)) * four.splat(scale));
        four.store(values, 0, powers);
        // One after another, so that the sum does not depend on how many masked values follow.
        sum = sum + powers.0[0] + powers.0[1] + powers.0[2] + powers.0[3];
    }
    let row = fours.into_remainder();
    for i in s.steps(row.len()) {
        let power = exp(s, (s.load_or(row, i, S::T::neg_infinity()) - s.splat(shift)) * s.splat(scale));
        s.store(row, i, power);
        sum = sum + power;
    }
    sum.sum()
}

/// Replaces the row with `factor` times its softmax, and gives its log-sum-exp.
#[inline(always)]
pub fn softmax<S: Simd>(s: S, row: &mut [S::T], factor: S::T) -> f64 {
    let shift = largest(s, row);
    let sum = exponentiate(s, row, shift, S::T::from_f64(1.0));
    scale(s, row, factor / sum);
    shift.into_f64() + sum.into_f64().ln()
}

#[inline(always)]
pub fn scale<S: Simd>(s: S, row: &mut [S::T], factor: S::T) {
    across!(s, i in row.len(), {
        s.store(row, i, s.load(row, i) * s.splat(factor));
    });
}

/// `to = factor * from`, or with `add`, `to += factor * from`.
#[inline(always)]
pub fn put_scaled<S: Simd>(s: S, to: &mut [S::T], from: &[S::T], factor: S::T, add: bool) {
    across!(s, i in to.len(), {
        s.put(to, i, s.load(from, i) * s.splat(factor), add);
    });
}

/// `to = from`, or with `add`, `to += from`. For short rows it beats a call to `memcpy`.
#[inline(always)]
pub fn put<S: Simd>(s: S, to: &mut [S::T], from: &[S::T], add: bool) {
    across!(s, i in to.len(), {
        s.put(to, i, s.load(from, i), add);
    });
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
            DType::BF16 => s.read_bf16(from.cast()),
            DType::F16 => s.read_f16(from.cast()),
            same if same == S::T::DTYPE => s.read(from.cast()),
            _ => s.widen(std::slice::from_raw_parts(from, S::LANES)),
        }
    }
}

/// Fills `to`, which is whole vectors, with the first values of `from`.
#[inline(never)]
pub fn widen<S: Simd, W: Element>(s: S, from: &[W], to: &mut [S::T]) {
    assert!(to.len() <= from.len() && to.len().is_multiple_of(S::LANES));
    s.run(
        #[inline(always)]
        || {
            for (to, from) in to.chunks_exact_mut(S::LANES).zip(from.chunks_exact(S::LANES)) {
                // SAFETY: the chunk is a vector long.
                s.store(to, 0, unsafe { read_stored(s, from.as_ptr()) });
            }
        },
    );
}

/// Adds the rows of `matrix`, in order, to `total`.
#[inline(always)]
pub fn add_rows<S: Simd>(s: S, matrix: Matrix<'_, S::T>, total: &mut [S::T]) {
    for rows in pieces(0..matrix.rows(), 16) {
        across!(s, i in total.len(), {
            let mut sum = s.load(total, i);
            for row in rows.clone() {
                sum = sum + s.load(matrix.row(row), i);
            }
            s.store(total, i, sum);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::simd::{Token, with_simd};

    fn check<S: Simd<T = f32>>(s: S, isa: Isa) {
        type Row<S> = (&'static str, fn(S, <S as Floats>::V) -> <S as Floats>::V, fn(f64) -> f64, f64, f64);
        // The name, ours, the reference, the reach on either side of 0, and the relative error allowed.
        let table: [Row<S>; 4] = [
            ("exp", exp, f64::exp, 60.0, 3e-7),
            ("tanh", tanh, f64::tanh, 30.0, 5e-7),
            ("sigmoid", |s, x| sigmoid(s, x).0, |x| 1.0 / (1.0 + (-x).exp()), 60.0, 5e-7),
            ("erf", |s, x| normal(s, x).0, |x| (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0, 4.0, 1.5e-6),
        ];
        for (name, ours, reference, reach, tolerance) in table {
            for step in -5000..=5000 {
                let x = (f64::from(step) / 5000.0 * reach) as f32;
                let got = f64::from(s.lanes(ours(s, s.splat(x)))[0]);
                let want = reference(x.into());
                assert!(
                    (got - want).abs() <= tolerance * want.abs(),
                    "{isa} {name}({x}) = {got}, not {want}"
                );
            }
            assert!(s.lanes(ours(s, s.splat(f32::NAN)))[0].is_nan(), "{isa} {name} hides a NaN");
        }
        assert_eq!(s.lanes(exp(s, s.splat(f32::NEG_INFINITY)))[0], 0.0);
    }

    #[test]
    fn functions_match_the_scalar_library_on_every_instruction_set() {
        for isa in Isa::available() {
            with_simd!(Token::detect(isa).unwrap(), s => check(s, isa));
        }
    }
}
