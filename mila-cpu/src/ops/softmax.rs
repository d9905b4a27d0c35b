//! Softmax and its logarithm, a row at a time.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{SoftmaxOp, SoftmaxSpec};
use mila_core::{Gradient, Shape, Tensor};
use num_traits::Float;

use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, Vector, math};

/// The softmax of a row that must stay as it is.
pub(super) struct Distribution<'a, S: Simd> {
    s: S,
    row: &'a [S::T],
    /// The largest value, and the sum of `exp(x - shift)`.
    pub shift: S::T,
    pub sum: S::T,
}

impl<'a, S: Simd> Distribution<'a, S> {
    #[inline(always)]
    pub fn of(s: S, row: &'a [S::T]) -> Self {
        let shift = math::largest(s, row);
        let mut this = Self { s, row, shift, sum: shift };
        let mut sum = s.zero();
        for i in s.steps(row.len()) {
            sum = sum + math::exp(s, this.shifted(i));
        }
        this.sum = sum.sum();
        this
    }

    #[inline(always)]
    fn shifted(&self, at: usize) -> S::V {
        self.s.load_or(self.row, at, S::T::neg_infinity()) - self.s.splat(self.shift)
    }

    /// The probabilities from `at`, with zeros past the row's end.
    #[inline(always)]
    pub fn at(&self, at: usize) -> S::V {
        math::exp(self.s, self.shifted(at)) * self.s.splat(self.sum.recip())
    }
}

pub struct Softmax<S> {
    engine: Engine<S>,
    log: bool,
}

impl<S: Simd> Softmax<S> {
    pub fn new(engine: Engine<S>, spec: &SoftmaxSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { engine, log: spec.log })
    }
}

impl<S: Simd> SoftmaxOp for Softmax<S> {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let s = self.engine.simd;
        let log = self.log;
        let input = Matrix::of(input)?;
        self.engine.rows(
            MatrixMut::sized(output, input.rows(), input.cols())?,
            #[inline(always)]
            |row, to| {
                let p = Distribution::of(s, input.row(row));
                let log_sum = s.splat(p.sum.ln());
                for i in s.steps(to.len()) {
                    s.store(to, i, if log { p.shifted(i) - log_sum } else { p.at(i) });
                }
            },
        );
        Ok(())
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let (input_grad, add) = input_grad.open(input.shape())?;
        let s = self.engine.simd;
        let log = self.log;
        let input = Matrix::of(input)?;
        let output_grad = Matrix::sized(output_grad, input.rows(), input.cols())?;
        self.engine.rows(
            MatrixMut::of(input_grad)?,
            #[inline(always)]
            |row, to| {
                let p = Distribution::of(s, input.row(row));
                let grad = output_grad.row(row);
                let mut total = s.zero();
                for i in s.steps(to.len()) {
                    total =
                        if log { total + s.load(grad, i) } else { p.at(i).mul_add(s.load(grad, i), total) };
                }
                let total = s.splat(total.sum());
                for i in s.steps(to.len()) {
                    let p = p.at(i);
                    let grad = s.load(grad, i);
                    s.put(to, i, if log { grad - p * total } else { p * (grad - total) }, add);
                }
            },
        );
        Ok(())
    }
}
