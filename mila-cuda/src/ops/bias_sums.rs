//! A bias's gradient from the kernel that wrote its layer's output gradient, which had the data in registers anyway.
//!
//! That kernel leaves partial column sums here, under the stamp of the tensor that it wrote. A Linear that is then
//! given the same tensor, unchanged, adds them up; any other makes a pass of its own.

use std::sync::Arc;

use anyhow::Result;
use mila_core::backend::{Stamp, Workspace};
use mila_core::{DType, Mode, Shape, Slot, Tensor};
use parking_lot::Mutex;

use crate::gpu::fresh;
use crate::kernel::{In, Out};

/// One for all the operations of a build, as each use ends before the next starts.
pub struct BiasSums {
    buffer: Slot,
    left: Mutex<Option<(Stamp, Shape, Partials)>>,
}

/// f32 `[splits, width]`
#[derive(Clone, Copy)]
pub struct Partials {
    pub address: In,
    pub splits: usize,
}

impl BiasSums {
    /// The build's, with room in training for this many partial sums.
    pub fn of(workspace: &mut Workspace, elements: usize) -> Arc<Self> {
        let shared = workspace
            .shared(|workspace| Self { buffer: workspace.lasting(DType::F32, [0]), left: Mutex::new(None) });
        if workspace.mode() == Mode::Training {
            workspace.enlarge(&shared.buffer, [elements]);
        }
        shared
    }

    /// Where the kernel that is about to write `gradient` must leave `splits` rows of its column sums. The tensor's
    /// address for writing must have been taken already, as that changes its stamp.
    pub fn for_kernel(&self, gradient: &Tensor, splits: usize) -> Result<Out> {
        let address = fresh(&self.buffer, splits * gradient.shape().width())?;
        *self.left.lock() =
            Some((gradient.stamp(), gradient.shape(), Partials { address: address.into(), splits }));
        Ok(address)
    }

    pub fn find(&self, gradient: &Tensor) -> Option<Partials> {
        let (stamp, shape, partials) = (*self.left.lock())?;
        (stamp == gradient.stamp() && shape == gradient.shape()).then_some(partials)
    }
}
