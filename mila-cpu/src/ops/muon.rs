//! Muon's update of one tensor: Nesterov momentum, and then Newton-Schulz iterations that orthogonalize it. All the
//! matrices of a stack go through each matmul as one grouped GEMM.

use anyhow::{Result, bail};
use mila_core::backend::Workspace;
use mila_core::ops::{Matrices, MuonRule, Trainable};
use mila_core::{Element, Slot};
use num_traits::Zero;

use super::optimizer::{flushed, runs};
use crate::engine::{Engine, RowBlocks, Runs, rows_per_task};
use crate::gemm::Gemm;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, Vector, math};

pub struct Muon<S> {
    engine: Engine<S>,
    momentum: f64,
    iterations: usize,
    /// `[count * rows, cols]`: `X` goes back and forth between this and the gradient.
    spare: Slot,
    /// `[count * side, side]` each: the Gram matrix `A`, `b + c A`, and `a + b A + c A^2`.
    squares: [Slot; 3],
}

/// One of the matrices of `height` rows in a stack.
fn nth<T: Element>(stack: Matrix<'_, T>, height: usize, index: usize) -> Matrix<'_, T> {
    stack.row_block(index * height..(index + 1) * height)
}

impl<S: Simd> Muon<S> {
    pub fn new(engine: Engine<S>, rule: &MuonRule, workspace: &mut Workspace) -> Self {
        Self {
            engine,
            momentum: rule.momentum,
            iterations: rule.iterations,
            spare: workspace.scratch(S::T::DTYPE, [rule.most(Matrices::elements)]),
            squares: [(); 3].map(|()| workspace.scratch(S::T::DTYPE, [rule.most(Matrices::squares)])),
        }
    }

    /// `clip` is what the gradient is multiplied by.
    pub fn update(&self, tensor: Trainable<'_>, shape: Matrices, clip: f64) -> Result<()> {
        let s = self.engine.simd;
        let len = shape.elements();
        let Trainable { value, grad, moments, lr, weight_decay } = tensor;
        let [moment] = moments else { bail!("Muon needs one moment") };
        self.engine.split(
            &mut (runs(grad, len)?, runs(moment, len)?),
            #[inline(always)]
            |((_, grad), (_, moment))| {
                let keep = s.constant(self.momentum);
                let rest = s.constant((1.0 - self.momentum) * clip);
                for i in s.steps(grad.len()) {
                    let fresh = s.load(grad, i) * rest;
                    let m = flushed(s, s.load(moment, i).mul_add(keep, fresh));
                    s.store(moment, i, m);
                    s.store(grad, i, m.mul_add(keep, fresh));
                }
            },
        );
        self.engine.rows(
            MatrixMut::sized(grad, shape.count, shape.rows * shape.cols)?,
            #[inline(always)]
            |_, matrix: &mut [S::T]| {
                // By rows, as one f32 sum over a large matrix would drop its small terms.
                let mut squares = 0.0;
                for row in matrix.chunks(shape.cols) {
                    squares += math::dot(s, row, row).into_f64();
                }
                math::scale(s, matrix, S::T::from_f64(squares.sqrt().max(MuonRule::LEAST_NORM).recip()));
            },
        );

        let mut spare = self.spare.fresh([len])?;
        let mut from = grad.as_mut_slice()?;
        let mut to = spare.as_output_slice()?;
        for _ in 0..self.iterations {
            self.newton_schulz(shape, from, to)?;
            std::mem::swap(&mut from, &mut to);
        }
        // Either of the two may be the gradient, so both are cleared.
        self.engine.split(
            &mut (runs(value, len)?, (Runs::new(from), Runs::new(to))),
            #[inline(always)]
            |((_, value), ((_, update), (_, other)))| {
                let keep = s.constant(1.0 - lr * weight_decay);
                let rate = s.constant(-lr * shape.rate_factor());
                for i in s.steps(value.len()) {
                    s.store(value, i, s.load(update, i).mul_add(rate, s.load(value, i) * keep));
                    s.store(update, i, s.zero());
                    s.store(other, i, s.zero());
                }
            },
        );
        Ok(())
    }

    /// One Newton-Schulz iteration, `X = (a + b A + c A^2) X` with `A = X X^T`. A tall matrix takes the transposed
    /// form.
    fn newton_schulz(&self, shape: Matrices, from: &[S::T], to: &mut [S::T]) -> Result<()> {
        let engine = &self.engine;
        let Matrices { count, rows, cols } = shape;
        let side = shape.side();
        let s = engine.simd;
        let [a, b, c] = MuonRule::COEFFICIENTS.map(S::T::from_f64);
        let mut gram = self.squares[0].fresh([count * side, side])?;
        let mut inner = self.squares[1].fresh([count * side, side])?;
        let mut polynomial = self.squares[2].fresh([count * side, side])?;
        let x = |index| nth(Matrix::new(from, count * rows, cols), rows, index);
        let square_start = |index| index * side;

        let wide = |index| if rows > cols { x(index).transposed() } else { x(index) };
        let gemm = |index| Gemm::dense(wide(index), wide(index).transposed(), false);
        engine.grouped_gemm(count, &square_start, &gemm, MatrixMut::of(&mut gram)?, None);

        let gram = Matrix::of(&gram)?;
        engine.split(
            &mut (
                RowBlocks(MatrixMut::of(&mut inner)?, rows_per_task(side)),
                RowBlocks(MatrixMut::of(&mut polynomial)?, rows_per_task(side)),
            ),
            #[inline(always)]
            |((block_rows, mut inner), (_, mut polynomial))| {
                for (within, row) in block_rows.enumerate() {
                    let inner = inner.row(within);
                    let polynomial = polynomial.row(within);
                    math::put_scaled(s, inner, gram.row(row), c, false);
                    polynomial.fill(S::T::zero());
                    inner[row % side] += b;
                    polynomial[row % side] = a;
                }
            },
        );
        let inner = Matrix::of(&inner)?;
        let gemm = |index| Gemm::dense(nth(gram, side, index), nth(inner, side, index), true);
        engine.grouped_gemm(count, &square_start, &gemm, MatrixMut::of(&mut polynomial)?, None);

        let polynomial = Matrix::of(&polynomial)?;
        let gemm = |index| {
            let polynomial = nth(polynomial, side, index);
            if rows > cols {
                Gemm::dense(x(index), polynomial, false)
            } else {
                Gemm::dense(polynomial, x(index), false)
            }
        };
        engine.grouped_gemm(
            count,
            &|index| index * rows,
            &gemm,
            MatrixMut::new(to, count * rows, cols),
            None,
        );
        Ok(())
    }
}
