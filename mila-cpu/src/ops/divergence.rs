//! The loss of distillation and its gradient, for one row of a student's logits and a teacher's.

use mila_core::Element;
use mila_core::ops::TeacherSpec;
use num_traits::Float;

use super::soft_cap;
use crate::simd::{Simd, Vector, math};

/// The terms of a row: its cross-entropy, its KL, and 1 if both models have the same likeliest token.
pub const ROW_TOTALS: usize = 3;

/// An f32 sum over a whole vocabulary would lose more than a small KL is, so sums go to f64 after this many logits.
const RUN: usize = 1024;

pub struct Divergence {
    /// The student's.
    pub soft_cap: Option<f64>,
    pub teacher: TeacherSpec,
    pub temperature: f64,
    pub label_weight: f64,
    /// The factor on the loss, if its gradient is wanted.
    pub scale: Option<f64>,
}

/// The largest value of `row`, and the first index that has it.
#[inline(always)]
fn top<S: Simd>(s: S, row: &[S::T]) -> (S::T, Option<usize>) {
    let largest = math::largest(s, row);
    for (run, values) in row.chunks(RUN).enumerate() {
        if math::largest(s, values) == largest {
            return (largest, values.iter().position(|&value| value == largest).map(|at| run * RUN + at));
        }
    }
    (largest, None)
}

/// `exp((row - shift) * factor)` from `at`, with zeros past the row's end.
#[inline(always)]
fn powers<S: Simd>(s: S, row: &[S::T], at: usize, shift: S::T, factor: f64) -> S::V {
    math::exp(s, (s.load_or(row, at, S::T::neg_infinity()) - s.splat(shift)) * s.constant(factor))
}

#[inline(always)]
fn sum_of_powers<S: Simd>(s: S, row: &[S::T], shift: S::T, factor: f64) -> f64 {
    let mut total = 0.0;
    for run in row.chunks(RUN) {
        let mut sum = s.zero();
        for i in s.steps(run.len()) {
            sum = sum + powers(s, run, i, shift, factor);
        }
        total += sum.sum().into_f64();
    }
    total
}

impl Divergence {
    /// Gives the terms of a row of raw logits. With a `scale`, `student` becomes the gradient. `teacher` is overwritten.
    #[inline(always)]
    pub fn of_row<S: Simd>(
        &self,
        s: S,
        student: &mut [S::T],
        teacher: &mut [S::T],
        target: usize,
    ) -> [f64; ROW_TOTALS] {
        let shared = student.len().min(teacher.len());
        let teacher = &mut teacher[..shared];
        if self.teacher.scale != 1.0 {
            math::scale(s, teacher, S::T::from_f64(self.teacher.scale));
        }
        if let Some(cap) = self.teacher.soft_cap {
            soft_cap::apply(s, teacher, cap);
        }
        if let Some(cap) = self.soft_cap {
            soft_cap::apply(s, student, cap);
        }
        let (own_shift, own_top) = top(s, student);
        let (taught_shift, taught_top) = top(s, teacher);
        let coolness = self.temperature.recip();
        let own_sum = sum_of_powers(s, student, own_shift, coolness);
        let plain_sum = if coolness == 1.0 { own_sum } else { sum_of_powers(s, student, own_shift, 1.0) };

        // The teacher's row becomes its unnormalized probabilities.
        let mut taught_sum = 0.0;
        let mut gap = 0.0;
        for (theirs, own) in teacher.chunks_mut(RUN).zip(student[..shared].chunks(RUN)) {
            let mut weights = s.zero();
            let mut gaps = s.zero();
            for i in s.steps(theirs.len()) {
                let weight = powers(s, theirs, i, taught_shift, coolness);
                let ahead =
                    (s.load(theirs, i) - s.splat(taught_shift)) - (s.load(own, i) - s.splat(own_shift));
                weights = weights + weight;
                gaps = weight.mul_add(ahead, gaps);
                s.store(theirs, i, weight);
            }
            taught_sum += weights.sum().into_f64();
            gap += gaps.sum().into_f64();
        }
        let chosen = student[target].into_f64();
        let terms = [
            plain_sum.ln() + own_shift.into_f64() - chosen,
            gap * coolness / taught_sum + (own_sum / taught_sum).ln(),
            f64::from(own_top == taught_top),
        ];

        let Some(scale) = self.scale else { return terms };
        let soft = scale * (1.0 - self.label_weight) * self.temperature;
        let hard = scale * self.label_weight;
        for i in s.steps(student.len()) {
            let wanted = if i < shared { s.load(teacher, i) } else { s.zero() };
            let mut grad = powers(s, student, i, own_shift, coolness) * s.constant(soft / own_sum)
                - wanted * s.constant(soft / taught_sum);
            if hard != 0.0 {
                grad = powers(s, student, i, own_shift, 1.0).mul_add(s.constant(hard / plain_sum), grad);
            }
            if let Some(cap) = self.soft_cap {
                grad = grad * soft_cap::slope(s, s.load(student, i), cap);
            }
            s.store(student, i, grad);
        }
        let slope = self.soft_cap.map_or(1.0, |cap| 1.0 - (chosen / cap).powi(2));
        student[target] += S::T::from_f64(-hard * slope);
        terms
    }
}
