//! Softmax, and the unfused losses: mean squared error, and cross-entropy on materialized logits.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{LossOp, LossSpec, SoftmaxOp, SoftmaxSpec};
use mila_core::{DType, Gradient, Shape, Slot, Tensor};

use super::class_targets;
use crate::compile::Variant;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

kernels! {
    struct Kernels in "softmax.cu" {
        softmax_forward(In, Out, i32, usize, usize);
        softmax_backward(In, In, Out, i32, i32, usize, usize);
        loss_scale([In; 2], Out, usize, usize);
        row_losses(In, [In; 2], Out, usize, usize);
        mean_loss(In, In, Out, usize);
        loss_backward(In, [In; 2], In, Out, i32, usize, usize);
    }
}

/// These operations take any width, so they hold the plain kernels beside those for the width of the build.
struct Rows {
    gpu: Gpu,
    kernels: [Kernels; 2],
}

impl Rows {
    fn new(gpu: Gpu, input: Shape) -> Result<Self> {
        let best = Kernels::load(&gpu, gpu.variant(Fast::Softmax, &[input.width()])?)?;
        Ok(Self { kernels: [best, Kernels::load(&gpu, Variant::Plain)?], gpu })
    }

    /// The kernels for `input`, its address, its rows and its width.
    fn open(&self, input: &Tensor) -> Result<(&Kernels, In, usize, usize)> {
        let rows = input.shape().rows();
        let width = input.shape().width();
        let kernels = &self.kernels[usize::from(!width.is_multiple_of(self.kernels[0].lanes))];
        Ok((kernels, self.gpu.read(input, rows * width)?, rows, width))
    }
}

pub struct Softmax {
    rows: Rows,
    log: i32,
}

impl Softmax {
    pub fn new(gpu: Gpu, spec: &SoftmaxSpec, input: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { rows: Rows::new(gpu, input)?, log: spec.log.into() })
    }
}

impl SoftmaxOp for Softmax {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let gpu = &self.rows.gpu;
        let (kernels, input, rows, width) = self.rows.open(input)?;
        let arguments = (input, gpu.write(output, rows * width)?, self.log, rows, width);
        kernels.softmax_forward.launch(&gpu.turn()?, Grid::warps(rows), arguments)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let (input_grad, add) = self.rows.gpu.deliver(input_grad, input.shape())?;
        let gpu = &self.rows.gpu;
        let (kernels, input, rows, width) = self.rows.open(input)?;
        let arguments = (input, gpu.read(output_grad, rows * width)?, input_grad, add, self.log, rows, width);
        kernels.softmax_backward.launch(&gpu.turn()?, Grid::warps(rows), arguments)
    }
}

pub struct Loss {
    rows: Rows,
    spec: LossSpec,
    /// `[rows]`
    losses: Slot,
    /// `[1]`: one over the number of terms in the mean.
    scale: Slot,
}

impl Loss {
    pub fn new(gpu: Gpu, spec: &LossSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let losses = workspace.scratch(DType::F32, [input.rows()]);
        let scale = workspace.scratch(DType::F32, [1]);
        Ok(Self { rows: Rows::new(gpu, input)?, spec: *spec, losses, scale })
    }

    /// The targets as the kernels take them, and the address of one over the number of terms in the mean.
    fn count(&self, input: &Tensor, targets: &Tensor) -> Result<([In; 2], In)> {
        let gpu = &self.rows.gpu;
        let (kernels, _, rows, width) = self.rows.open(input)?;
        let scale = fresh(&self.scale, 1)?;
        let targets = match self.spec {
            LossSpec::SquaredError => [gpu.read(targets, rows * width)?, In::default()],
            LossSpec::CrossEntropy => [In::default(), class_targets(gpu, targets, rows, width)?],
        };
        kernels.loss_scale.launch(&gpu.turn()?, Grid::blocks(1, 256), (targets, scale, rows, width))?;
        Ok((targets, scale.into()))
    }
}

impl LossOp for Loss {
    fn forward(&mut self, input: &Tensor, targets: &Tensor, output: &mut Tensor) -> Result<()> {
        let (targets, scale) = self.count(input, targets)?;
        let (kernels, input, rows, width) = self.rows.open(input)?;
        let turn = self.rows.gpu.turn()?;
        let losses = fresh(&self.losses, rows)?;
        let output = self.rows.gpu.write(output, 1)?;
        kernels.row_losses.launch(&turn, Grid::warps(rows), (input, targets, losses, rows, width))?;
        kernels.mean_loss.launch(&turn, Grid::blocks(1, 256), (losses.into(), scale, output, rows))
    }

    fn backward(&mut self, input: &Tensor, targets: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let (input_grad, add) = self.rows.gpu.deliver(input_grad, input.shape())?;
        let (targets, scale) = self.count(input, targets)?;
        let (kernels, input, rows, width) = self.rows.open(input)?;
        let arguments = (input, targets, scale, input_grad, add, rows, width);
        kernels.loss_backward.launch(&self.rows.gpu.turn()?, Grid::warps(rows), arguments)
    }
}
