//! Mean squared error and cross-entropy, on predictions that are all in memory. `head.rs` has the fused loss.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{LossOp, LossSpec, check_targets};
use mila_core::{DType, Element, Gradient, Shape, Slot, Tensor};
use num_traits::Zero;

use super::softmax::Distribution;
use crate::engine::{Engine, RowBlocks, rows_per_task};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, Vector};

/// One class for each of `rows`, none of them beyond `classes`.
pub(super) fn class_targets(targets: &Tensor, rows: usize, classes: usize) -> Result<&[i32]> {
    let targets = Matrix::<i32>::sized(targets, 1, rows)?.row(0);
    check_targets(targets.iter().copied(), classes)?;
    Ok(targets)
}

enum Targets<'a, T> {
    Values(Matrix<'a, T>),
    Classes(&'a [i32]),
}

pub struct Loss<S> {
    engine: Engine<S>,
    spec: LossSpec,
    /// `[rows]`: each row's sum, so that the total does not depend on the threads.
    losses: Slot,
}

impl<S: Simd> Loss<S> {
    pub fn new(engine: Engine<S>, spec: &LossSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        Ok(Self { engine, spec: *spec, losses: workspace.scratch(DType::F64, [input.rows()]) })
    }

    /// The targets, and one over the number of terms in the mean.
    fn targets<'a>(&self, input: Matrix<'_, S::T>, targets: &'a Tensor) -> Result<(Targets<'a, S::T>, f64)> {
        let rows = input.rows();
        let width = input.cols();
        let (targets, terms) = match self.spec {
            LossSpec::SquaredError => (Targets::Values(Matrix::sized(targets, rows, width)?), rows * width),
            LossSpec::CrossEntropy => {
                let classes = class_targets(targets, rows, width)?;
                (Targets::Classes(classes), classes.iter().filter(|&&class| class >= 0).count())
            }
        };
        Ok((targets, 1.0 / terms.max(1) as f64))
    }
}

#[inline(always)]
fn row_loss<S: Simd>(s: S, input: &[S::T], targets: &Targets<'_, S::T>, row: usize) -> f64 {
    match targets {
        Targets::Values(values) => {
            let mut sum = s.zero();
            for i in s.steps(input.len()) {
                let error = s.load(input, i) - s.load(values.row(row), i);
                sum = error.mul_add(error, sum);
            }
            sum.sum().into_f64()
        }
        Targets::Classes(classes) => {
            let Ok(class) = usize::try_from(classes[row]) else { return 0.0 };
            let p = Distribution::of(s, input);
            p.shift.into_f64() - input[class].into_f64() + p.sum.into_f64().ln()
        }
    }
}

impl<S: Simd> LossOp for Loss<S> {
    fn forward(&mut self, input: &Tensor, targets: &Tensor, output: &mut Tensor) -> Result<()> {
        let s = self.engine.simd;
        let input = Matrix::of(input)?;
        let (targets, share) = self.targets(input, targets)?;
        let mut losses = self.losses.fresh([input.rows(), 1])?;
        self.engine.split(
            &mut RowBlocks(MatrixMut::<f64>::of(&mut losses)?, rows_per_task(input.cols())),
            #[inline(always)]
            |(rows, mut losses)| {
                for (within, row) in rows.enumerate() {
                    losses.row(within)[0] = row_loss(s, input.row(row), &targets, row);
                }
            },
        );
        output.write(&[S::T::from_f64(share * losses.as_slice::<f64>()?.iter().sum::<f64>())])
    }

    fn backward(&mut self, input: &Tensor, targets: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let (input_grad, add) = input_grad.open(input.shape())?;
        let s = self.engine.simd;
        let input = Matrix::of(input)?;
        let (targets, share) = self.targets(input, targets)?;
        self.engine.rows(
            MatrixMut::of(input_grad)?,
            #[inline(always)]
            |row, to| match targets {
                Targets::Values(values) => {
                    for i in s.steps(to.len()) {
                        let error = s.load(input.row(row), i) - s.load(values.row(row), i);
                        s.put(to, i, error * s.constant(2.0 * share), add);
                    }
                }
                Targets::Classes(classes) if classes[row] >= 0 => {
                    let p = Distribution::of(s, input.row(row));
                    for i in s.steps(to.len()) {
                        s.put(to, i, p.at(i) * s.constant(share), add);
                    }
                    to[classes[row] as usize] += S::T::from_f64(-share);
                }
                Targets::Classes(_) if add => {}
                Targets::Classes(_) => to.fill(S::T::zero()),
            },
        );
        Ok(())
    }
}
