//! LayerNorm and RMSNorm. Backward recomputes a row's statistics, as the row is in the cache by then.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{Affine, NormOp, NormSpec};
use mila_core::{Element, Gradient, Shape, Slot, Tensor};
use num_traits::{Float, Zero};

use super::Widened;
use crate::engine::{Engine, RowBlocks};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Floats, Simd, Vector, across};

/// The rows whose parameter gradients one task sums. It is fixed, so the order of the sums is too.
const TASK_ROWS: usize = 32;

pub struct Norm<S: Simd> {
    engine: Engine<S>,
    spec: NormSpec,
    gain: Widened<S::T>,
    bias: Widened<S::T>,
    /// `[tasks, 2 * width]`: each task's share of the gain's and the bias's gradient.
    partials: Slot,
}

impl<S: Simd> Norm<S> {
    pub fn new(engine: Engine<S>, spec: &NormSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let partials =
            workspace.backward_scratch(S::T::DTYPE, [input.rows().div_ceil(TASK_ROWS), 2 * spec.width]);
        let room = if workspace.has_storage() { spec.width } else { 0 };
        Ok(Self { engine, spec: *spec, gain: Widened::new(room), bias: Widened::new(room), partials })
    }
}

/// The mean, or zero for RMSNorm, and the reciprocal of the root mean square deviation from it.
#[inline(always)]
fn statistics<S: Simd>(s: S, spec: &NormSpec, x: &[S::T]) -> (S::T, S::T) {
    let share = S::T::from_f64(1.0 / spec.width as f64);
    let mut mean = S::T::zero();
    if spec.centred {
        across!(s, i in x.len(), sums sum; {
            sum = sum + s.load(x, i);
        });
        mean = sum * share;
    }
    across!(s, i in x.len(), sums squares; {
        let centred = s.load_or(x, i, mean) - s.splat(mean);
        squares = centred.mul_add(centred, squares);
    });
    (mean, (squares * share + S::T::from_f64(spec.epsilon)).sqrt().recip())
}

#[inline(always)]
fn gained<S: Floats>(s: S, value: S::V, gain: Option<&[S::T]>, at: usize) -> S::V {
    if let Some(gain) = gain { value * s.load(gain, at) } else { value }
}

/// The columns of each part of a row that is normalised on its own, such as a head in QK-norm.
#[inline(always)]
fn groups(spec: &NormSpec) -> impl Iterator<Item = std::ops::Range<usize>> {
    crate::matrix::pieces(spec.offset..spec.offset + spec.groups * spec.width, spec.width)
}

impl<S: Simd> NormOp for Norm<S> {
    fn forward(&mut self, input: &Tensor, affine: Affine<&Tensor>, output: &mut Tensor) -> Result<()> {
        let s = self.engine.simd;
        let spec = &self.spec;
        let input = Matrix::of(input)?;
        let gain = self.gain.of(affine.gain, spec.width)?;
        let bias = self.bias.of(affine.bias, spec.width)?;
        self.engine.rows(
            MatrixMut::sized(output, input.rows(), spec.stride)?,
            #[inline(always)]
            |row, output| {
                for cols in groups(spec) {
                    let x = &input.row(row)[cols.clone()];
                    let y = &mut output[cols];
                    let (mean, scale) = statistics(s, spec, x);
                    across!(s, i in x.len(), {
                        let value = gained(s, (s.load(x, i) - s.splat(mean)) * s.splat(scale), gain, i);
                        s.store(y, i, if let Some(bias) = bias { value + s.load(bias, i) } else { value });
                    });
                }
            },
        );
        Ok(())
    }

    fn backward(
        &mut self,
        input: &Tensor,
        gain: Option<&Tensor>,
        output_grad: &Tensor,
        grads: Affine<&mut Tensor>,
        input_grad: Gradient<'_>,
    ) -> Result<()> {
        let s = self.engine.simd;
        let spec = &self.spec;
        let width = self.spec.width;
        let (input_grad, add) = input_grad.open(input.shape())?;
        let input = Matrix::of(input)?;
        let output_grad = Matrix::<S::T>::of(output_grad)?;
        let gain = self.gain.of(gain, width)?;
        let share = S::T::from_f64(1.0 / width as f64);
        let mut partials = self.partials.fresh([input.rows().div_ceil(TASK_ROWS), 2 * width])?;
        self.engine.split(
            &mut (RowBlocks(MatrixMut::of(input_grad)?, TASK_ROWS), RowBlocks(MatrixMut::of(&mut partials)?, 1)),
            #[inline(always)]
            |((rows, mut input_grad), (_, mut partial))| {
                partial.clear();
                let (gain_grad, bias_grad) = partial.row(0).split_at_mut(width);
                for (within, row) in rows.enumerate() {
                    crate::gemm::prefetch_row_ahead(input, row);
                    for cols in groups(spec) {
                        let x = &input.row(row)[cols.clone()];
                        let dy = &output_grad.row(row)[cols.clone()];
                        let (mean, scale) = statistics(s, spec, x);
                        // With g = dy * gain: dx = scale * (g - mean(g) - normed * mean(g * normed)).
                        across!(s, i in width, sums sum, along; {
                            let normed = (s.load(x, i) - s.splat(mean)) * s.splat(scale);
                            let dy = s.load(dy, i);
                            s.put(gain_grad, i, dy * normed, true);
                            s.put(bias_grad, i, dy, true);
                            let g = gained(s, dy, gain, i);
                            sum = sum + g;
                            along = g.mul_add(normed, along);
                        });
                        let sum = if spec.centred { sum * share } else { S::T::zero() };
                        let along = along * share;
                        let dx = &mut input_grad.row(within)[cols];
                        across!(s, i in width, {
                            let normed = (s.load(x, i) - s.splat(mean)) * s.splat(scale);
                            let g = gained(s, s.load(dy, i), gain, i);
                            s.put(dx, i, (g - normed.mul_add(s.splat(along), s.splat(sum))) * s.splat(scale), add);
                        });
                    }
                }
            },
        );
        for (half, grad) in [grads.gain, grads.bias].into_iter().enumerate() {
            if let Some(grad) = grad {
                let partials = Matrix::of(&partials)?.columns(half * width..(half + 1) * width);
                self.engine.add_rows(partials, MatrixMut::sized(grad, 1, width)?.into_row(0));
            }
        }
        Ok(())
    }
}
