//! A stack of matmuls for inference, as one job.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{GroupedLinearOp, GroupedLinearSpec};
use mila_core::{Shape, Tensor, Weights};

use crate::engine::Engine;
use crate::gemm::Stack;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

pub struct GroupedLinear<S> {
    engine: Engine<S>,
    spec: GroupedLinearSpec,
}

impl<S: Simd> GroupedLinear<S> {
    pub fn new(engine: Engine<S>, spec: &GroupedLinearSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { engine, spec: *spec })
    }
}

impl<S: Simd> GroupedLinearOp for GroupedLinear<S> {
    fn forward(&mut self, input: &Tensor, weight: &Weights, output: &mut Tensor) -> Result<()> {
        let GroupedLinearSpec { groups, inputs, outputs, math } = self.spec;
        let rows = input.shape()[1];
        let stack = Stack::new::<S>(weight, groups, outputs, inputs)?;
        let input = Matrix::sized(input, groups * rows, inputs)?;
        let gemm =
            |group: usize| stack.forward(group, input.row_block(group * rows..(group + 1) * rows), math);
        let output = MatrixMut::sized(output, groups * rows, outputs)?;
        self.engine.grouped_gemm(groups, &|group| group * rows, &gemm, output, None);
        Ok(())
    }
}
