//! Losses.

use anyhow::Result;

use super::{Factories, Made, OperationKind, Spec, Workspace, map_width};
use crate::{Shape, Tensor, Weights};

/// The head's product and cross-entropy in one, over chunks of rows, so that all logits never exist.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct HeadSpec {
    pub width: usize,
    pub vocab: usize,
}

/// The gradients of `scale` times the summed loss, made in the pass that makes the loss.
pub struct HeadGrads<'a> {
    /// One over the targets of the whole step.
    pub scale: f64,
    /// `[vocab, width]`, added to.
    pub weight: &'a mut Tensor,
    /// `[rows, width]`, overwritten.
    pub input: &'a mut Tensor,
}

#[allow(missing_docs)]
pub trait HeadOp: Send {
    /// Adds each row's loss to the f64 scalar `total`. A row whose target is negative counts for nothing.
    fn loss(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        targets: &Tensor,
        total: &mut Tensor,
        grads: Option<HeadGrads<'_>>,
    ) -> Result<()>;
}

impl Spec for HeadSpec {
    type Op = dyn HeadOp;

    fn kind(&self) -> OperationKind {
        OperationKind::HeadLoss
    }

    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.width, 1)
    }

    fn make(&self, device: &dyn Factories, input: Shape, workspace: &mut Workspace) -> Made<Self::Op> {
        device.head(self, input, workspace)
    }
}
