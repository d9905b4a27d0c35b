//! One instruction of a map, on one tile.

use half::{bf16, f16};
use mila_core::ops::{Binary, Comparison, Reduction, Unary};
use mila_core::{DType, Element};
use num_traits::Float;

use super::loops::{Lane, Operand, Tile, each, fold_rows, lanewise, multiply_add, sum_rows};
use super::lower::Function;
use crate::simd::{Simd, Vector, math};

/// `e^x` over all of f32. Where the plain kernel would flush or overflow, it squares `e^(x / 2)`.
#[inline(always)]
fn exp<S: Simd>(s: S, x: S::V) -> S::V {
    if S::T::DTYPE == DType::F64 {
        return math::exp(s, x);
    }
    let near = s.constant(64.0);
    let most = s.constant(88.0);
    let half = x * s.constant(0.5);
    let power = math::exp(s, x.abs().if_below(near, x, most.if_below(half, most, half)));
    x.abs().if_below(near, power, power * power)
}

#[inline(always)]
fn exp_m1<S: Simd>(s: S, x: S::V) -> S::V {
    if S::T::DTYPE == DType::F64 {
        return s.each_lane(x, f64::exp_m1);
    }
    // Near zero the difference cancels, and the Taylor series does not.
    let series =
        [1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0, 1.0 / 40320.0];
    x.abs().if_below(s.constant(0.5), x * math::polynomial(s, x, series), exp(s, x) - s.constant(1.0))
}

/// `ln x`, without a branch in f32.
#[inline(always)]
fn ln<T: Lane>(x: T) -> T {
    if T::DTYPE == DType::F64 {
        return x.ln();
    }
    let x = x.into_f64() as f32;
    let is_subnormal = x < f32::MIN_POSITIVE;
    let scaled = if is_subnormal { x * (1 << 24) as f32 } else { x };
    // x = m 2^e, with m from sqrt(1/2) to sqrt 2.
    let shifted = (scaled.to_bits() as i32).wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32);
    let m = f32::from_bits(scaled.to_bits().wrapping_sub(shifted as u32 & 0xff80_0000));
    let e = ((shifted >> 23) - if is_subnormal { 24 } else { 0 }) as f32;
    // ln m = 2 atanh t.
    let t = (m - 1.0) / (m + 1.0);
    let square = t * t;
    let tail = square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0 + square * (2.0 / 9.0))));
    let finite = e * std::f32::consts::LN_2 + (2.0 * t + t * tail);
    let positive = if x < f32::INFINITY { finite } else { x };
    let special = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    T::from_f64(if x > 0.0 { positive } else { special }.into())
}

#[inline(always)]
fn ln_1p<T: Lane>(x: T) -> T {
    if T::DTYPE == DType::F64 {
        return x.ln_1p();
    }
    // The quotient undoes the rounding of the sum.
    let sum = T::one() + x;
    let corrected = ln(sum) * (x / (sum - T::one()));
    if (sum == T::one()) | (x == T::infinity()) { x } else { corrected }
}

#[inline(always)]
pub fn larger<T: Lane>([a, b]: [T; 2]) -> T {
    if (a > b) | a.is_nan() { a } else { b }
}

#[inline(always)]
pub fn smaller<T: Lane>([a, b]: [T; 2]) -> T {
    if (a < b) | a.is_nan() { a } else { b }
}

/// The function by which `reduction` combines two lanes.
pub fn combiner<T: Lane>(reduction: Reduction, is_on_integers: bool) -> fn([T; 2]) -> T {
    match (reduction, is_on_integers) {
        (Reduction::Sum, false) => |[a, b]| a + b,
        (Reduction::Max, false) => larger,
        (Reduction::Min, false) => smaller,
        (Reduction::Sum, true) => |[a, b]| T::of_int(a.int().wrapping_add(b.int())),
        (Reduction::Max, true) => |[a, b]| T::of_int(a.int().max(b.int())),
        (Reduction::Min, true) => |[a, b]| T::of_int(a.int().min(b.int())),
    }
}

/// Runs `function`, which is neither a load nor a constant.
///
/// # Safety
/// As [`each`].
pub unsafe fn apply<S: Simd<T: Lane>>(
    s: S,
    function: Function,
    is_on_integers: bool,
    tile: Tile,
    from: &[Operand<S::T>],
    to: Operand<S::T>,
) {
    macro_rules! vectors {
        ($parts:literal at a time, |$($value:ident),+| $body:expr) => {{
            let from = std::array::from_fn(|index| from[index]);
            // SAFETY: the caller's promise.
            unsafe { each::<S, _, $parts>(s, tile, from, to, #[inline(always)] |[$($value),+]| $body) }
        }};
    }
    macro_rules! products {
        ($factors:literal of $operands:literal) => {
            // SAFETY: the caller's promise.
            unsafe {
                multiply_add::<S, $factors, $operands>(s, tile, std::array::from_fn(|index| from[index]), to)
            }
        };
    }
    macro_rules! floats {
        (|$($value:ident),+| $body:expr) => {
            floats!(1 at a time, |$($value),+| $body)
        };
        ($parts:literal at a time, |$($value:ident),+| $body:expr) => {
            vectors!($parts at a time, |$($value),+| lanewise(s, [$($value),+], #[inline(always)] |[$($value),+]| $body))
        };
    }
    macro_rules! integers {
        (|$($value:ident),+| $body:expr) => {
            floats!(|$($value),+| {
                $(let $value = $value.int();)+
                S::T::of_int($body.into())
            })
        };
    }
    let through_f32 = |round: fn(f32) -> f32| {
        floats!(|x| S::T::from_f64(
            round(if is_on_integers { x.int() as f32 } else { x.into_f64() as f32 }).into()
        ))
    };
    match (function, is_on_integers) {
        (Function::Product(factors), _) => match (factors, from.len()) {
            (1, 1) => products!(1 of 1),
            (1, _) => products!(1 of 2),
            (2, 2) => products!(2 of 2),
            (2, 3) => products!(2 of 3),
            (2, _) => products!(2 of 4),
            (_, 3) => products!(3 of 3),
            (_, 4) => products!(3 of 4),
            (_, 5) => products!(3 of 5),
            _ => products!(3 of 6),
        },

        (Function::Unary(Unary::Neg), true) => integers!(|x| x.wrapping_neg()),
        (Function::Unary(_), true) => integers!(|x| x.wrapping_abs()),
        (Function::Unary(Unary::Neg), _) => floats!(|x| -x),
        (Function::Unary(Unary::Abs), _) => vectors!(1 at a time, |x| x.abs()),
        (Function::Unary(Unary::Sqrt), _) => vectors!(1 at a time, |x| x.sqrt()),
        (Function::Unary(Unary::Exp), _) => vectors!(2 at a time, |x| exp(s, x)),
        (Function::Unary(Unary::ExpM1), _) => vectors!(1 at a time, |x| exp_m1(s, x)),
        (Function::Unary(Unary::Ln), _) => floats!(|x| ln(x)),
        (Function::Unary(Unary::Ln1p), _) => floats!(|x| ln_1p(x)),
        (Function::Unary(Unary::Sin), _) => vectors!(1 at a time, |x| s.each_lane(x, f64::sin)),
        (Function::Unary(Unary::Cos), _) => vectors!(1 at a time, |x| s.each_lane(x, f64::cos)),
        (Function::Unary(Unary::Tanh), _) => vectors!(2 at a time, |x| math::tanh(s, x)),
        (Function::Unary(Unary::NormalCdf), _) => vectors!(1 at a time, |x| math::normal(s, x).0),
        (Function::Unary(Unary::Sigmoid), _) => {
            vectors!(2 at a time, |x| s.constant(1.0) / (s.constant(1.0) + exp(s, s.zero() - x)))
        }

        (Function::Binary(Binary::Add), true) => integers!(|a, b| a.wrapping_add(b)),
        (Function::Binary(Binary::Sub), true) => integers!(|a, b| a.wrapping_sub(b)),
        (Function::Binary(Binary::Mul), true) => integers!(|a, b| a.wrapping_mul(b)),
        (Function::Binary(Binary::Div), true) => integers!(|a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
        (Function::Binary(Binary::Rem), true) => integers!(|a, b| a.checked_rem(b).unwrap_or(0)),
        (Function::Binary(Binary::Max), true) => integers!(|a, b| a.max(b)),
        (Function::Binary(Binary::Min), true) => integers!(|a, b| a.min(b)),
        (Function::Binary(Binary::Sub), _) => vectors!(4 at a time, |a, b| a - b),
        (Function::Binary(Binary::Div), _) => vectors!(1 at a time, |a, b| a / b),
        (Function::Binary(Binary::Rem), _) => floats!(|a, b| a % b),
        (Function::Binary(Binary::Max), _) => floats!(4 at a time, |a, b| larger([a, b])),
        (Function::Binary(Binary::Min), _) => floats!(|a, b| smaller([a, b])),
        (Function::Binary(Binary::Pow), _) => floats!(|a, b| a.powf(b)),

        (Function::Compare(Comparison::Equal), true) => integers!(|a, b| a == b),
        (Function::Compare(Comparison::Unequal), true) => integers!(|a, b| a != b),
        (Function::Compare(Comparison::Below), true) => integers!(|a, b| a < b),
        (Function::Compare(Comparison::AtMost), true) => integers!(|a, b| a <= b),
        (Function::Compare(Comparison::Equal), _) => floats!(|a, b| S::T::of_int((a == b).into())),
        (Function::Compare(Comparison::Unequal), _) => floats!(|a, b| S::T::of_int((a != b).into())),
        (Function::Compare(Comparison::Below), _) => {
            floats!(4 at a time, |a, b| S::T::of_int((a < b).into()))
        }
        (Function::Compare(Comparison::AtMost), _) => {
            floats!(4 at a time, |a, b| S::T::of_int((a <= b).into()))
        }
        (Function::Choose, _) => {
            floats!(4 at a time, |mask, then, otherwise| if mask.int() != 0 { then } else { otherwise })
        }

        (Function::Cast(DType::BF16), _) => through_f32(|x| bf16::from_f32(x).to_f32()),
        (Function::Cast(DType::F16), _) => through_f32(|x| f16::from_f32(x).to_f32()),
        (Function::Cast(DType::I32), _) => floats!(|x| S::T::of_int(x.into_f64() as i32)),
        (Function::Cast(DType::F32), true) => floats!(|x| S::T::from_f64((x.int() as f32).into())),
        (Function::Cast(DType::F32), _) => floats!(|x| S::T::from_f64((x.into_f64() as f32).into())),
        // In lanes of f64, every type is held as its value.
        (Function::Cast(_), _) => products!(1 of 1),

        (Function::Binary(Binary::Add | Binary::Mul) | Function::Load(_) | Function::Constant(_), _) => {
            unreachable!("these are products, or only point to their values")
        }
    }
}

/// Writes the reduction of each row of the product of `factors` to `totals`. Only a sum of floats has several factors.
///
/// # Safety
/// The operands must cover `tile`.
pub unsafe fn reduce_rows<S: Simd<T: Lane>>(
    s: S,
    reduction: Reduction,
    is_on_integers: bool,
    tile: Tile,
    factors: &[Operand<S::T>],
    totals: &mut [S::T],
) {
    let identity = reduction.identity();
    let identity = if is_on_integers { S::T::of_int(identity as i32) } else { S::T::from_f64(identity) };
    // SAFETY: the caller's promise.
    unsafe {
        match (reduction, is_on_integers, factors) {
            (_, true, _) => fold_rows(s, tile, factors[0], identity, totals, combiner(reduction, true)),
            (Reduction::Max, ..) => fold_rows(s, tile, factors[0], identity, totals, larger),
            (Reduction::Min, ..) => fold_rows(s, tile, factors[0], identity, totals, smaller),
            (.., &[a]) => sum_rows(s, tile, [a], totals),
            (.., &[a, b]) => sum_rows(s, tile, [a, b], totals),
            _ => sum_rows(s, tile, [factors[0], factors[1], factors[2]], totals),
        }
    }
}
