//! The short causal convolution.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{ConvForm, Filters, ShortConvGrads, ShortConvOp, ShortConvSpec};
use mila_core::{DType, Shape, Slot, StateView, Tensor};

use super::epilogue::{EpilogueKernels, PartialSums, splits};
use super::{document_starts, step_rows};
use crate::gpu::{Gpu, Stored, fresh};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

kernels! {
    struct Kernels in "short_conv.cu" {
        conv_forward(Conv, Out);
        conv_sums_backward(Conv, In, Out, Out);
        conv_input_backward(Conv, In, Out);
        conv_filters_backward(Conv, In, Out);
        conv_decode(Conv, ConvStep, i32, Out);
        conv_remember(Conv, ConvStep);
    }
}

/// `Conv` of short_conv.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Conv {
    input: In,
    weight: Stored,
    bias: Stored,
    starts: In,
    rows: usize,
    sequence: usize,
    channels: usize,
    kernel: usize,
    stride: usize,
    gated: usize,
}

/// `ConvStep` of short_conv.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ConvStep {
    states: Out,
    positions: In,
    sequences: In,
}

pub struct ShortConv {
    gpu: Gpu,
    spec: ShortConvSpec,
    kernels: Kernels,
    epilogue_kernels: EpilogueKernels,
    /// `[rows, channels]`: the gradient of the convolution's sums.
    sums_grad: Slot,
    /// `[splits, kernel, channels]`: the partial sums of the weight's gradient, and then of the bias's.
    partials: Slot,
}

impl ShortConv {
    pub fn new(gpu: Gpu, spec: &ShortConvSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::ShortConv, &[spec.channels, spec.stride()])?)?,
            epilogue_kernels: EpilogueKernels::new(&gpu, &[spec.channels])?,
            sums_grad: workspace.backward_scratch(gpu.dtype, [input.rows(), spec.channels]),
            partials: workspace
                .backward_scratch(DType::F32, [splits(input.rows()), spec.kernel, spec.channels]),
            spec: *spec,
            gpu,
        })
    }

    /// The operands, and the grid that has a thread for each pack of the output.
    fn conv(&self, input: &Tensor, filters: Filters<'_>, starts: Option<&Tensor>) -> Result<(Conv, Grid)> {
        let gpu = &self.gpu;
        let ShortConvSpec { channels, kernel, form } = self.spec;
        let rows = input.shape().rows();
        let conv = Conv {
            input: gpu.read(input, rows * self.spec.stride())?,
            weight: gpu.stored(filters.weight, kernel * channels)?,
            bias: gpu.stored(filters.bias, channels)?,
            starts: document_starts(gpu, starts, rows)?,
            rows,
            sequence: input.shape()[1],
            channels,
            kernel,
            stride: self.spec.stride(),
            gated: (form == ConvForm::Gated).into(),
        };
        Ok((conv, Grid::threads(rows * channels / self.kernels.lanes)))
    }
}

impl ShortConvOp for ShortConv {
    fn forward(
        &mut self,
        input: &Tensor,
        filters: Filters<'_>,
        starts: Option<&Tensor>,
        output: &mut Tensor,
    ) -> Result<()> {
        let (conv, grid) = self.conv(input, filters, starts)?;
        let output = self.gpu.write(output, conv.rows * conv.channels)?;
        self.kernels.conv_forward.launch(&self.gpu.turn()?, grid, (conv, output))
    }

    fn backward(
        &mut self,
        input: &Tensor,
        filters: Filters<'_>,
        starts: Option<&Tensor>,
        output_grad: &Tensor,
        grads: ShortConvGrads<'_>,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let turn = gpu.turn()?;
        let (conv, grid) = self.conv(input, filters, starts)?;
        let Conv { rows, channels, kernel, .. } = conv;
        let output_grad = gpu.read(output_grad, rows * channels)?;
        let input_grad = gpu.write(grads.input, rows * conv.stride)?;
        let sums_grad = fresh(&self.sums_grad, rows * channels)?;
        self.kernels.conv_sums_backward.launch(&turn, grid, (conv, output_grad, sums_grad, input_grad))?;
        self.kernels.conv_input_backward.launch(&turn, grid, (conv, sums_grad.into(), input_grad))?;

        let splits = splits(rows);
        let weights = kernel * channels;
        if let Some(grad) = grads.weight {
            let partials = fresh(&self.partials, splits * weights)?;
            let grid = Grid::new([(weights / self.kernels.lanes).div_ceil(256), splits, 1], 256);
            self.kernels.conv_filters_backward.launch(&turn, grid, (conv, sums_grad.into(), partials))?;
            let sums =
                PartialSums { partials: partials.into(), grad: gpu.write_as(DType::F32, grad, weights)? };
            self.epilogue_kernels.add_partials(&turn, &[sums], splits, weights)?;
        }
        if let Some(grad) = grads.bias {
            let partials = fresh(&self.partials, splits * channels)?;
            self.epilogue_kernels.sum_columns(&turn, sums_grad.into(), partials, rows, channels)?;
            let sums =
                PartialSums { partials: partials.into(), grad: gpu.write_as(DType::F32, grad, channels)? };
            self.epilogue_kernels.add_partials(&turn, &[sums], splits, channels)?;
        }
        Ok(())
    }

    fn decode(
        &mut self,
        input: &Tensor,
        filters: Filters<'_>,
        step: StateView<'_>,
        output: &mut Tensor,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let turn = gpu.turn()?;
        let (conv, grid) = self.conv(input, filters, None)?;
        let output = gpu.write(output, conv.rows * conv.channels)?;
        let has_single_rows = step.longest == 1;
        let elements = step.state.shape().rows() * self.spec.state_width();
        let step = ConvStep {
            states: gpu.write_as(DType::F32, step.state, elements)?,
            positions: step_rows(gpu, step.positions, conv.rows)?,
            sequences: step_rows(gpu, step.sequences, conv.rows)?,
        };
        self.kernels.conv_decode.launch(&turn, grid, (conv, step, has_single_rows.into(), output))?;
        if !has_single_rows {
            self.kernels.conv_remember.launch(&turn, grid, (conv, step))?;
        }
        Ok(())
    }
}
