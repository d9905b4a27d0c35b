//! The output gate.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{ActivationSpec, GateOp, GateSpec};
use mila_core::{Shape, Tensor};

use super::epilogue::Activate;
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

kernels! {
    struct Kernels in "gate.cu" {
        gate_forward(In, In, Out, GateShape);
        gate_backward(In, In, In, Out, Out, GateShape);
        gate_strip(In, Out, i32, GateShape);
    }
}

/// `GateShape` of gate.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GateShape {
    rows: usize,
    heads: usize,
    head_size: usize,
    offset: usize,
    gap: usize,
    stride: usize,
    activate: Activate,
}

pub struct Gate {
    gpu: Gpu,
    kernels: Kernels,
    /// Each call has its own `rows`.
    shape: GateShape,
}

impl Gate {
    pub fn new(gpu: Gpu, spec: &GateSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        let &GateSpec { function, heads, head_size, offset, gap, stride } = spec;
        let activate = Activate::new(ActivationSpec { function, gated: true })?;
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Gate, &[head_size, offset, gap, stride])?)?,
            shape: GateShape { rows: 0, heads, head_size, offset, gap, stride, activate },
            gpu,
        })
    }

    /// The shape of a call with the rows of `tensor`, the elements of its projection, and those of its heads.
    fn sizes(&self, tensor: &Tensor) -> (GateShape, usize, usize) {
        let shape = GateShape { rows: tensor.shape().rows(), ..self.shape };
        (shape, shape.rows * shape.stride, shape.rows * shape.heads * shape.head_size)
    }

    fn grid(&self, elements: usize) -> Grid {
        Grid::threads(elements / self.kernels.lanes)
    }
}

impl GateOp for Gate {
    fn forward(&mut self, projected: &Tensor, heads: &Tensor, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let (shape, whole, gated) = self.sizes(projected);
        let arguments =
            (gpu.read(projected, whole)?, gpu.read(heads, gated)?, gpu.write(output, gated)?, shape);
        self.kernels.gate_forward.launch(&gpu.turn()?, self.grid(gated), arguments)
    }

    fn backward(
        &mut self,
        projected: &Tensor,
        heads: &Tensor,
        output_grad: &Tensor,
        projected_grad: &mut Tensor,
        heads_grad: &mut Tensor,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let (shape, whole, gated) = self.sizes(projected);
        let arguments = (
            gpu.read(projected, whole)?,
            gpu.read(heads, gated)?,
            gpu.read(output_grad, gated)?,
            gpu.write(projected_grad, whole)?,
            gpu.write(heads_grad, gated)?,
            shape,
        );
        self.kernels.gate_backward.launch(&gpu.turn()?, self.grid(gated), arguments)
    }

    fn strip(&mut self, projected: &Tensor, others: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let (shape, whole, gated) = self.sizes(projected);
        let arguments = (gpu.read(projected, whole)?, gpu.write(others, whole - gated)?, 0, shape);
        self.kernels.gate_strip.launch(&gpu.turn()?, self.grid(whole - gated), arguments)
    }

    fn strip_backward(&mut self, others_grad: &Tensor, projected_grad: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let (shape, whole, gated) = self.sizes(others_grad);
        let arguments = (gpu.read(others_grad, whole - gated)?, gpu.write(projected_grad, whole)?, 1, shape);
        self.kernels.gate_strip.launch(&gpu.turn()?, self.grid(whole - gated), arguments)
    }
}
