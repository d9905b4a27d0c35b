//! Weights as an operand of a GEMM, which must have the activations' type.

use anyhow::Result;
use mila_core::backend::{Stamp, Workspace};
use mila_core::ops::Math;
use mila_core::{DType, Mode, Slot, Weights};

use super::{AnyWeights, Elementwise};
use crate::blas::Matrix;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{Grid, Out};

/// Casts or dequantizes one operation's weights, unless they have the right type already.
pub struct Operand {
    kernels: Elementwise,
    /// In mixed precision, room for a copy that lasts until the weights change: so they are cast once a step. Without
    /// it, they go to the GPU's one conversion buffer.
    own: Option<Slot>,
    /// The weights that `own` has a copy of, and its address.
    held: Option<(Stamp, Out)>,
}

fn is_mixed(gpu: &Gpu, workspace: &Workspace) -> bool {
    workspace.mode() == Mode::Training && gpu.dtype != DType::F32
}

impl Operand {
    /// For weights that go through the conversion buffer. That remembers its last, so a head is cast once a step too.
    pub fn shared(gpu: &Gpu, workspace: &Workspace, elements: usize) -> Result<Self> {
        if let Some(turn) = gpu.loading()?.filter(|_| is_mixed(gpu, workspace)) {
            turn.conversion_buffer(elements * gpu.dtype.bytes())?;
        }
        Ok(Self { kernels: Elementwise::new(gpu)?, own: None, held: None })
    }

    /// For a layer's weights. Those that are frozen and packed get no copy of their own, as it would undo the saving.
    pub fn new(gpu: &Gpu, workspace: &mut Workspace, math: Math, elements: usize) -> Result<Self> {
        if !is_mixed(gpu, workspace) || math.unpacks {
            return Self::shared(gpu, workspace, elements);
        }
        Ok(Self {
            kernels: Elementwise::new(gpu)?,
            own: Some(workspace.lasting(gpu.dtype, [elements])),
            held: None,
        })
    }

    /// The weights as a matrix. One in the conversion buffer lasts until other weights are converted.
    pub fn get(&mut self, gpu: &Gpu, weights: &Weights, rows: usize, cols: usize) -> Result<Matrix> {
        let dense = if let Weights::Dense(dense) = weights { Some(dense) } else { None };
        if let Some(dense) = dense.filter(|dense| dense.dtype() == gpu.dtype) {
            return Ok(gpu.matrix(gpu.read(dense, rows * cols)?, rows, cols));
        }
        let stamp = dense.map(|dense| dense.stamp());
        let source = AnyWeights::new(gpu, weights, rows, cols)?;
        let turn = gpu.turn()?;
        let grid = Grid::threads(rows * cols.div_ceil(self.kernels.lanes));
        let convert = |copy| self.kernels.convert_weights.launch(&turn, grid, (source, copy, rows));
        let copy = match (&self.own, self.held) {
            (Some(_), Some((held, copy))) if Some(held) == stamp => copy,
            (Some(own), _) => {
                self.held = None;
                let copy = fresh(own, rows * cols)?;
                convert(copy)?;
                self.held = stamp.map(|stamp| (stamp, copy));
                copy
            }
            (None, _) => {
                let copy = Out(turn.conversion_buffer(rows * cols * gpu.dtype.bytes())?);
                let wanted = stamp.map(|stamp| (stamp, gpu.dtype));
                if turn.buffers.borrow_mut().converted.take().is_none_or(|held| Some(held) != wanted) {
                    convert(copy)?;
                }
                turn.buffers.borrow_mut().converted = wanted;
                copy
            }
        };
        Ok(gpu.matrix(copy, rows, cols))
    }
}
