//! The output gate: a gated activation whose two halves lie in different tensors.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{GateOp, GateSpec};
use mila_core::{Shape, Tensor};

use super::activation::{self, Inputs};
use crate::engine::{Engine, RowBlocks, rows_per_task};
use crate::gemm;
use crate::matrix::{Matrix, MatrixMut, piece};
use crate::simd::Simd;

pub struct Gate<S> {
    engine: Engine<S>,
    spec: GateSpec,
}

impl<S: Simd> Gate<S> {
    pub fn new(engine: Engine<S>, spec: &GateSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { engine, spec: *spec })
    }

    fn inputs<'a>(
        &self,
        head: usize,
        projected: Matrix<'a, S::T>,
        heads: Matrix<'a, S::T>,
    ) -> Inputs<'a, S::T> {
        let own = piece(head, self.spec.head_size, self.spec.width());
        Inputs { x: projected.columns(self.spec.gates(head)), up: Some(heads.columns(own)) }
    }
}

impl<S: Simd> GateOp for Gate<S> {
    fn forward(&mut self, projected: &Tensor, heads: &Tensor, output: &mut Tensor) -> Result<()> {
        let spec = &self.spec;
        let projected = Matrix::of(projected)?;
        let heads = Matrix::sized(heads, projected.rows(), spec.width())?;
        let output = MatrixMut::sized(output, projected.rows(), spec.width())?;
        self.engine.split(&mut RowBlocks(output, rows_per_task(spec.width())), |(rows, mut output)| {
            for head in 0..spec.heads {
                let inputs =
                    self.inputs(head, projected.row_block(rows.clone()), heads.row_block(rows.clone()));
                let own = output.block(0..rows.len(), piece(head, spec.head_size, spec.width()));
                activation::activate(self.engine.simd, spec.function, inputs, own);
            }
        });
        Ok(())
    }

    fn backward(
        &mut self,
        projected: &Tensor,
        heads: &Tensor,
        output_grad: &Tensor,
        projected_grad: &mut Tensor,
        heads_grad: &mut Tensor,
    ) -> Result<()> {
        let s = self.engine.simd;
        let spec = &self.spec;
        let projected = Matrix::of(projected)?;
        let rows = projected.rows();
        let heads = Matrix::sized(heads, rows, spec.width())?;
        let output_grad = Matrix::sized(output_grad, rows, spec.width())?;
        let grain = rows_per_task(spec.width());
        let mut grads = (
            RowBlocks(MatrixMut::sized(projected_grad, rows, spec.stride)?, grain),
            RowBlocks(MatrixMut::sized(heads_grad, rows, spec.width())?, grain),
        );
        self.engine.split(&mut grads, |((rows, mut projected_grad), (_, mut heads_grad))| {
            for head in 0..spec.heads {
                let own = piece(head, spec.head_size, spec.width());
                let inputs =
                    self.inputs(head, projected.row_block(rows.clone()), heads.row_block(rows.clone()));
                let mut gates_grad = projected_grad.block(0..rows.len(), spec.gates(head));
                gemm::copy(s, output_grad.block(rows.clone(), own.clone()), gates_grad.reborrow());
                activation::backward(
                    s,
                    spec.function,
                    inputs,
                    gates_grad,
                    heads_grad.block(0..rows.len(), own),
                );
            }
        });
        Ok(())
    }

    fn strip(&mut self, projected: &Tensor, others: &mut Tensor) -> Result<()> {
        let spec = &self.spec;
        let projected = Matrix::<S::T>::of(projected)?;
        self.engine.rows(
            MatrixMut::sized(others, projected.rows(), spec.stride - spec.width())?,
            |row, others| {
                let mut at = 0;
                for columns in spec.others() {
                    others[at..][..columns.len()].copy_from_slice(&projected.row(row)[columns.clone()]);
                    at += columns.len();
                }
            },
        );
        Ok(())
    }

    fn strip_backward(&mut self, others_grad: &Tensor, projected_grad: &mut Tensor) -> Result<()> {
        let spec = &self.spec;
        let others = Matrix::<S::T>::of(others_grad)?;
        self.engine.rows(MatrixMut::sized(projected_grad, others.rows(), spec.stride)?, |row, projected| {
            let mut at = 0;
            for columns in spec.others() {
                projected[columns.clone()].copy_from_slice(&others.row(row)[at..][..columns.len()]);
                at += columns.len();
            }
        });
        Ok(())
    }
}
