//! The second matmul of a low-rank adapter (LoRA), from the rank to the output's columns.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{AdapterGrads, AdapterOp, AdapterSpec};
use mila_core::{Shape, Tensor};

use crate::engine::Engine;
use crate::gemm::Gemm;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

pub struct Adapter<S> {
    engine: Engine<S>,
    spec: AdapterSpec,
}

impl<S: Simd> Adapter<S> {
    pub fn new(engine: Engine<S>, spec: &AdapterSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { engine, spec: spec.clone() })
    }
}

impl<S: Simd> Engine<S> {
    /// `output += input * weight^T`
    pub fn add_adapter(
        &self,
        input: Matrix<'_, S::T>,
        weight: &Tensor,
        output: MatrixMut<'_, S::T>,
    ) -> Result<()> {
        let weight = Matrix::sized(weight, output.cols(), input.cols())?;
        self.thin_gemm(Gemm::dense(input, weight.transposed(), true), output);
        Ok(())
    }

    /// The backward pass of `add_adapter`, for the rows of the input from `first`. It overwrites those rows of the
    /// input's gradient, and adds to the weight's.
    pub fn adapter_gradients(
        &self,
        input: Matrix<'_, S::T>,
        first: usize,
        weight: &Tensor,
        output_grad: Matrix<'_, S::T>,
        grads: &mut AdapterGrads<'_>,
    ) -> Result<()> {
        let rows = first..first + output_grad.rows();
        let columns = output_grad.cols();
        let rank = input.cols();
        let weight = Matrix::sized(weight, columns, rank)?;
        let mut input_grad = MatrixMut::sized(grads.input, input.rows(), rank)?;
        self.thin_gemm(Gemm::dense(output_grad, weight, false), input_grad.row_block(rows.clone()));
        if let Some(grad) = &mut grads.weight {
            let gemm = Gemm::dense(output_grad.transposed(), input.row_block(rows), true);
            self.thin_gemm(gemm, MatrixMut::sized(grad, columns, rank)?);
        }
        Ok(())
    }
}

impl<S: Simd> AdapterOp for Adapter<S> {
    fn forward(&mut self, input: &Tensor, weight: &Tensor, output: &mut Tensor) -> Result<()> {
        let AdapterSpec { rank, outputs, columns } = self.spec.clone();
        let rows = input.shape().rows();
        let input = Matrix::sized(input, rows, rank)?;
        let mut output = MatrixMut::sized(output, rows, outputs)?;
        self.engine.add_adapter(input, weight, output.block(0..rows, columns))
    }

    fn backward(
        &mut self,
        input: &Tensor,
        weight: &Tensor,
        output_grad: &Tensor,
        mut grads: AdapterGrads<'_>,
    ) -> Result<()> {
        let AdapterSpec { rank, outputs, columns } = self.spec.clone();
        let rows = input.shape().rows();
        let input = Matrix::sized(input, rows, rank)?;
        let grad = Matrix::sized(output_grad, rows, outputs)?;
        self.engine.adapter_gradients(input, 0, weight, grad.columns(columns), &mut grads)
    }
}
