//! Matmuls in which each group's rows have their own weights. Only the GPU knows how many rows each has, so the host
//! never waits for it, as it would have to for cuBLAS.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::Runs;
use crate::compile::{Unit, Variant};
use crate::context::Turn;
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, Kernel, Out};
use crate::self_check::Fast;

/// `Grouped` of grouped.cuh: the weights are `[groups, outputs, inputs]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Grouped {
    runs: Runs,
    inputs: i32,
    outputs: i32,
}

impl Grouped {
    pub(super) fn new(runs: Runs, inputs: usize, outputs: usize) -> Self {
        Self { runs, inputs: inputs as i32, outputs: outputs as i32 }
    }
}

/// The kernels of grouped.cu, or those of grouped_mma.cu, which have the same names.
pub struct GroupedMatmul {
    forward: Kernel<(In, In, Out, usize, Grouped)>,
    input_backward: Kernel<(In, In, Out, usize, Grouped)>,
    weights_backward: Kernel<(In, In, Out, Grouped)>,
    /// The side of a block's share of the result.
    tile: usize,
    shared_bytes: usize,
}

impl GroupedMatmul {
    /// Loads the kernels for weights whose sides are among these.
    pub fn new(gpu: &Gpu, sides: &[usize]) -> Result<Self> {
        let on_tensor_cores =
            gpu.has_tensor_cores() && gpu.is_aligned(sides) && gpu.trusts(Fast::GroupedMatmul)?;
        let (file, variant, tile, shared_bytes) = if on_tensor_cores {
            ("grouped_mma.cu", Variant::Wide, 128, 80 << 10)
        } else {
            ("grouped.cu", Variant::Plain, 64, 0)
        };
        let unit = Unit { file, dtype: gpu.dtype, variant };
        let turn = gpu.loading_unit(unit)?;
        let turn = turn.as_ref();
        let kernels = Self {
            forward: Kernel::load(turn, unit, "grouped_forward")?,
            input_backward: Kernel::load(turn, unit, "grouped_input_backward")?,
            weights_backward: Kernel::load(turn, unit, "grouped_weights_backward")?,
            tile,
            shared_bytes,
        };
        if on_tensor_cores {
            kernels.forward.allow_shared(turn, shared_bytes)?;
            kernels.input_backward.allow_shared(turn, shared_bytes)?;
            kernels.weights_backward.allow_shared(turn, shared_bytes)?;
        }
        Ok(kernels)
    }

    /// `down` blocks for each tile of `width` columns.
    fn grid(&self, down: usize, width: i32) -> Grid {
        Grid::blocks(down * (width as usize).div_ceil(self.tile), 256).with_shared_bytes(self.shared_bytes)
    }

    /// `output = input * weights^T`, for `rows` in all.
    pub fn forward(
        &self,
        turn: &Turn<'_>,
        shape: Grouped,
        rows: usize,
        input: In,
        weights: In,
        output: Out,
    ) -> Result<()> {
        let grid = self.grid(shape.runs.tiles(rows, self.tile), shape.outputs);
        self.forward.launch(turn, grid, (input, weights, output, shape.outputs as usize, shape))
    }

    /// `input_grad = output_grad * weights`. It comes with the elements from one of its rows to the next.
    pub fn input_backward(
        &self,
        turn: &Turn<'_>,
        shape: Grouped,
        rows: usize,
        output_grad: In,
        weights: In,
        (input_grad, stride): (Out, usize),
    ) -> Result<()> {
        let grid = self.grid(shape.runs.tiles(rows, self.tile), shape.inputs);
        self.input_backward.launch(turn, grid, (output_grad, weights, input_grad, stride, shape))
    }

    /// `weights_grad += output_grad^T * input`, in f32.
    pub fn weights_backward(
        &self,
        turn: &Turn<'_>,
        shape: Grouped,
        output_grad: In,
        input: In,
        weights_grad: Out,
    ) -> Result<()> {
        let grid = self.grid(shape.runs.count * (shape.outputs as usize).div_ceil(self.tile), shape.inputs);
        self.weights_backward.launch(turn, grid, (output_grad, input, weights_grad, shape))
    }
}
