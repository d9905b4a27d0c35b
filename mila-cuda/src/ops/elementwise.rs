//! Work on whole tensors: blending, converting weights, and dropout.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{DropoutOp, DropoutSpec, MaskDraws};
use mila_core::{Gradient, Shape, Tensor};

use super::AnyWeights;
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
        Self::load(gpu, gpu.variant(Fast::Elementwise, &[])?)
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
