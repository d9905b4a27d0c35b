//! One step of a map, on one block of elements.

use mila_core::ops::{Binary, Comparison, Unary};

use crate::simd::{Real, Simd, Vector, math};

#[inline(always)]
pub fn each<A: Copy, R>(from: &[A], to: &mut [R], function: impl Fn(A) -> R) {
    to.iter_mut().zip(from).for_each(|(to, &a)| *to = function(a));
}

#[inline(always)]
fn pairs<A: Copy, R>([a, b]: [&[A]; 2], to: &mut [R], function: impl Fn(A, A) -> R) {
    to.iter_mut().zip(a.iter().zip(b)).for_each(|(to, (&a, &b))| *to = function(a, b));
}

pub fn unary<T: Real>(function: Unary, from: &[T], to: &mut [T]) {
    match function {
        Unary::Neg => each(from, to, T::neg),
        Unary::Abs => each(from, to, T::abs),
        Unary::Sqrt => each(from, to, T::sqrt),
        Unary::Exp => each(from, to, T::exp),
        Unary::Ln => each(from, to, T::ln),
        Unary::Sin => each(from, to, T::sin),
        Unary::Cos => each(from, to, T::cos),
        Unary::Tanh => each(from, to, T::tanh),
        Unary::Sigmoid => each(from, to, |x| (T::one() + (-x).exp()).recip()),
    }
}

/// `e^x` over all of f32. Where the plain kernel would flush or overflow, it squares `e^(x / 2)`.
#[inline(always)]
fn full_exp<S: Simd>(s: S, x: S::V) -> S::V {
    let near = s.constant(64.0);
    let most = s.constant(88.0);
    let half = x * s.constant(0.5);
    let power = math::exp(s, x.abs().if_below(near, x, most.if_below(half, most, half)));
    x.abs().if_below(near, power, power * power)
}

/// Like [`unary`], with the functions that the compiler can't vectorise by itself.
pub fn vectorised<S: Simd<T = f32>>(s: S, function: Unary, from: &[f32], to: &mut [f32]) {
    if !matches!(function, Unary::Exp | Unary::Tanh | Unary::Sigmoid) {
        return unary(function, from, to);
    }
    s.run(
        #[inline(always)]
        || {
            for i in s.steps(to.len()) {
                let x = s.load(from, i);
                let one = s.constant(1.0);
                let y = match function {
                    Unary::Exp => full_exp(s, x),
                    Unary::Tanh => math::tanh(s, x),
                    _ => one / (one + full_exp(s, s.zero() - x)),
                };
                s.store(to, i, y);
            }
        },
    );
}

pub fn binary<T: Real>(function: Binary, from: [&[T]; 2], to: &mut [T]) {
    match function {
        Binary::Add => pairs(from, to, T::add),
        Binary::Sub => pairs(from, to, T::sub),
        Binary::Mul => pairs(from, to, T::mul),
        Binary::Div => pairs(from, to, T::div),
        Binary::Rem => pairs(from, to, T::rem),
        Binary::Max => pairs(from, to, |a, b| if (a > b) | a.is_nan() { a } else { b }),
        Binary::Min => pairs(from, to, |a, b| if (a < b) | a.is_nan() { a } else { b }),
        Binary::Pow => pairs(from, to, T::powf),
    }
}

pub fn integer_unary(function: Unary, from: &[i32], to: &mut [i32]) {
    if function == Unary::Neg { each(from, to, i32::wrapping_neg) } else { each(from, to, i32::wrapping_abs) }
}

pub fn integer_binary(function: Binary, from: [&[i32]; 2], to: &mut [i32]) {
    match function {
        Binary::Add => pairs(from, to, i32::wrapping_add),
        Binary::Sub => pairs(from, to, i32::wrapping_sub),
        Binary::Mul => pairs(from, to, i32::wrapping_mul),
        Binary::Div => pairs(from, to, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
        Binary::Rem => pairs(from, to, |a, b| a.checked_rem(b).unwrap_or(0)),
        Binary::Max => pairs(from, to, i32::max),
        Binary::Min => pairs(from, to, i32::min),
        Binary::Pow => unreachable!("powers are taken in floats"),
    }
}

pub fn compare<T: Copy + PartialOrd>(test: Comparison, from: [&[T]; 2], to: &mut [i32]) {
    match test {
        Comparison::Equal => pairs(from, to, |a, b| (a == b).into()),
        Comparison::Unequal => pairs(from, to, |a, b| (a != b).into()),
        Comparison::Below => pairs(from, to, |a, b| (a < b).into()),
        Comparison::AtMost => pairs(from, to, |a, b| (a <= b).into()),
    }
}

pub fn choose<T: Copy>(mask: &[i32], [then, otherwise]: [&[T]; 2], to: &mut [T]) {
    for ((to, &mask), (&then, &otherwise)) in to.iter_mut().zip(mask).zip(then.iter().zip(otherwise)) {
        *to = if mask != 0 { then } else { otherwise };
    }
}
