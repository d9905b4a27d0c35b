//! Work on whole tensors: blending, converting weights, and dropout.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{DropoutOp, DropoutSpec, MaskDraws};
use mila_core::{DType, Gradient, Mode, Shape, Tensor, Weights};

use super::AnyWeights;
use crate::blas::Matrix;
use crate::context::Turn;
use crate::gpu::{Gpu, Stored};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

kernels! {
    pub struct Elementwise in "elementwise.cu" {
        blend(Out, f32, Stored, f32, usize);
        convert_weights(AnyWeights, Out, usize);
        dropout(In, Out, i32, u64, u64, usize, u64, u64, f32, usize);
    }
}

impl Elementwise {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Self::load(gpu, gpu.variant(Fast::Elementwise, &[]))
    }

    /// Loads the kernels for an operation with this many weights, and reserves the buffer that mixed precision
    /// casts them into.
    pub fn for_weights(gpu: &Gpu, workspace: &Workspace, elements: usize) -> Result<Self> {
        if let Some(turn) =
            gpu.loading()?.filter(|_| workspace.mode() == Mode::Training && gpu.dtype != DType::F32)
        {
            turn.conversion_buffer(elements * gpu.dtype.bytes())?;
        }
        Self::new(gpu)
    }

    fn grid(&self, count: usize) -> Grid {
        Grid::threads(count.div_ceil(self.lanes))
    }

    pub fn blend(
        &self,
        turn: &Turn<'_>,
        target: Out,
        keep: f64,
        source: Stored,
        scale: f64,
        count: usize,
    ) -> Result<()> {
        self.blend.launch(turn, self.grid(count), (target, keep as f32, source, scale as f32, count))
    }

    /// Weights as a GEMM operand, in the activations' type. If they need converting, the copy lasts until the
    /// next call.
    pub fn operand(&self, gpu: &Gpu, weights: &Weights, rows: usize, cols: usize) -> Result<Matrix> {
        if let Weights::Dense(dense) = weights
            && dense.dtype() == gpu.dtype
        {
            return Ok(gpu.matrix(gpu.read(dense, rows * cols)?, rows, cols));
        }
        let turn = gpu.turn()?;
        let weights = AnyWeights::new(gpu, weights, rows, cols)?;
        let copy = Out(turn.conversion_buffer(rows * cols * gpu.dtype.bytes())?);
        let grid = Grid::threads(rows * cols.div_ceil(self.lanes));
        self.convert_weights.launch(&turn, grid, (weights, copy, rows))?;
        Ok(gpu.matrix(copy, rows, cols))
    }
}

pub struct Dropout {
    gpu: Gpu,
    kernels: Elementwise,
    rate: f64,
}

impl Dropout {
    pub fn new(gpu: Gpu, spec: &DropoutSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { kernels: Elementwise::new(&gpu)?, gpu, rate: spec.rate })
    }
}

impl DropoutOp for Dropout {
    fn apply(&mut self, input: &Tensor, draws: MaskDraws, output: Gradient<'_>) -> Result<()> {
        let Self { gpu, kernels, rate } = &*self;
        let count = input.shape().elements();
        let (output, add) = gpu.deliver(output, input.shape())?;
        let input = gpu.read(input, count)?;
        // A uniform number is 53 bits over 2^53, so this drops exactly the elements that the CPU does.
        let threshold = (rate * (1u64 << 53) as f64).ceil() as u64;
        let kept = (1.0 / (1.0 - rate)) as f32;
        let MaskDraws { random, first, sequence_len, gap } = draws;
        let arguments = (input, output, add, random.key(), first, sequence_len, gap, threshold, kept, count);
        kernels.dropout.launch(&gpu.turn()?, kernels.grid(count), arguments)
    }
}
