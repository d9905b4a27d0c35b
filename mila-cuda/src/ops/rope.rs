//! Rotary position embeddings (RoPE).

use std::f64::consts::TAU;

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{Positions, RopeOp, RopeSpec};
use mila_core::{DType, Shape, Tensor};

use super::RowPositions;
use super::fusion::{Fusable, Rotation};
use crate::gpu::Gpu;
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

kernels! {
    struct Kernels in "rope.cu" {
        rope(Out, RowPositions, In, f32, f32, usize, usize, usize, usize, usize);
    }
}

pub struct Rope {
    gpu: Gpu,
    spec: RopeSpec,
    kernels: Kernels,
    /// f64 `[pairs]`: each pair's frequency, in revolutions per position.
    revolutions: Tensor,
}

impl Rope {
    pub fn new(gpu: Gpu, spec: &RopeSpec, _: Shape, workspace: &mut Workspace) -> Result<Self> {
        let pairs = spec.frequencies.len();
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Rope, &[pairs, spec.head_size, spec.stride])?)?,
            revolutions: workspace.table(DType::F64, [pairs], |pair| spec.frequencies[pair] / TAU)?,
            spec: spec.clone(),
            gpu,
        })
    }

    /// Rotates queries and keys in place. A `direction` of -1 is the inverse rotation, for the backward pass.
    fn rotate(&self, qkv: &mut Tensor, positions: Positions<'_>, direction: f32) -> Result<()> {
        let gpu = &self.gpu;
        let &RopeSpec { heads, head_size, stride, magnitude, ref frequencies } = &self.spec;
        let rows = qkv.shape().rows();
        let pairs = frequencies.len();
        let (positions, _) = RowPositions::new(gpu, positions, qkv)?;
        let qkv = gpu.write(qkv, rows * stride)?;
        let revolutions = In(self.revolutions.address());
        let grid = Grid::threads(rows * heads * pairs / self.kernels.lanes);
        let turn = gpu.turn()?;
        let arguments =
            (qkv, positions, revolutions, direction, magnitude as f32, rows, heads, head_size, pairs, stride);
        let launch = || self.kernels.rope.launch(&turn, grid, arguments);
        if direction < 0.0 || magnitude != 1.0 || 2 * pairs != head_size {
            return launch();
        }
        turn.offer(
            Fusable::Rope(Rotation { qkv, positions: positions.rows, revolutions, heads, pairs }),
            launch,
        )
    }
}

impl RopeOp for Rope {
    fn forward(&mut self, qkv: &mut Tensor, positions: Positions<'_>) -> Result<()> {
        self.rotate(qkv, positions, 1.0)
    }

    fn backward(&mut self, qkv_grad: &mut Tensor) -> Result<()> {
        self.rotate(qkv_grad, Positions::From(0), -1.0)
    }
}
