//! LayerNorm and RMSNorm, fused with the residual add before them and, in `backward`, with the one after.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{Affine, NormOp, NormSpec};
use mila_core::{DType, Gradient, Shape, Slot, Tensor};

use super::epilogue::{ColumnSums, EpilogueKernels};
use crate::gpu::{Gpu, Stored, fresh};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

kernels! {
    struct Kernels in "norm.cu" {
        norm_forward(In, Stored, In, Stored, Stored, Out, NormShape);
        norm_backward(In, Stored, In, Out, i32, Out, NormShape);
        norm_parameters(In, In, In, Out, Out, NormShape);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct NormShape {
    rows: usize,
    groups: usize,
    width: usize,
    offset: usize,
    stride: usize,
    epsilon: f32,
    centred: i32,
}

/// `output += bias + residual`, which a Linear has submitted and the GPU has not started.
#[derive(Clone, Copy, Default)]
pub struct ResidualAdd {
    /// The output of the Linear's GEMM.
    pub output: Out,
    pub bias: Stored,
    pub residual: In,
    /// The rows and the width of `output`.
    pub shape: [usize; 2],
}

pub struct Norm {
    gpu: Gpu,
    spec: NormSpec,
    kernels: Kernels,
    epilogue_kernels: EpilogueKernels,
    /// `[rows * groups, 2]`: each group's mean and scale, from one kernel of `backward` to the next.
    statistics: Slot,
    /// The partial sums of the gain's gradient, and of the bias's.
    sums: [ColumnSums; 2],
}

impl Norm {
    pub fn new(gpu: Gpu, spec: &NormSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let groups = input.rows().saturating_mul(spec.groups);
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Norm, &[spec.width, spec.offset, spec.stride]))?,
            epilogue_kernels: EpilogueKernels::new(&gpu, &[spec.width])?,
            statistics: workspace.backward_scratch(DType::F32, [groups, 2]),
            sums: [(); 2].map(|()| ColumnSums::new(groups, spec.width, workspace)),
            spec: *spec,
            gpu,
        })
    }

    fn shape(&self, rows: usize) -> NormShape {
        let NormSpec { centred, epsilon, width, groups, offset, stride } = self.spec;
        NormShape { rows, groups, width, offset, stride, epsilon: epsilon as f32, centred: centred.into() }
    }
}

impl NormOp for Norm {
    fn forward(&mut self, input: &Tensor, affine: Affine<&Tensor>, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let shape = self.shape(input.shape().rows());
        let turn = gpu.turn()?;
        let count = shape.rows * shape.stride;
        let input = gpu.read(input, count)?;
        let output = gpu.write(output, count)?;
        let gain = gpu.stored(affine.gain, shape.width)?;
        let bias = gpu.stored(affine.bias, shape.width)?;
        let add = turn.take_residual_add(|add| {
            // The residual's workspace buffer has been released, so the output may overlap it.
            let apart = add.residual.0.abs_diff(output.0) >= (count * gpu.dtype.bytes()) as u64;
            let same =
                (add.output.0, add.shape, shape.width) == (input.0, [shape.rows, shape.width], shape.stride);
            same && apart && gpu.trusted.has(Fast::NormWithResidual)
        });
        let add = add.unwrap_or_default();
        let arguments = (input, add.bias, add.residual, gain, bias, output, shape);
        self.kernels.norm_forward.launch(&turn, Grid::warps(shape.rows * shape.groups), arguments)
    }

    fn backward(
        &mut self,
        input: &Tensor,
        gain: Option<&Tensor>,
        output_grad: &Tensor,
        grads: Affine<&mut Tensor>,
        input_grad: Gradient<'_>,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let shape = self.shape(input.shape().rows());
        let turn = gpu.turn()?;
        let count = shape.rows * shape.stride;
        let groups = shape.rows * shape.groups;
        let (input_grad, add) = gpu.deliver(input_grad, input.shape())?;
        let input = gpu.read(input, count)?;
        let output_grad = gpu.read(output_grad, count)?;
        let gain = gpu.stored(gain, shape.width)?;
        let statistics = fresh(&self.statistics, 2 * groups)?;
        let arguments = (input, gain, output_grad, input_grad, add, statistics, shape);
        self.kernels.norm_backward.launch(&turn, Grid::warps(groups), arguments)?;

        let grads = [grads.gain, grads.bias];
        let mut partials = [Out::default(); 2];
        for index in (0..2).filter(|&index| grads[index].is_some()) {
            partials[index] = self.sums[index].partials(groups)?;
        }
        if partials != [Out::default(); 2] {
            let arguments = (input, output_grad, statistics.into(), partials[0], partials[1], shape);
            self.kernels.norm_parameters.launch(
                &turn,
                self.sums[0].grid(groups, self.kernels.lanes),
                arguments,
            )?;
        }
        for ((grad, partials), sums) in grads.into_iter().zip(partials).zip(&self.sums) {
            if let Some(grad) = grad {
                self.epilogue_kernels.add_partials(gpu, partials, groups, sums, grad)?;
            }
        }
        Ok(())
    }
}
