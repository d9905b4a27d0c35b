//! Updating every parameter at once.

use anyhow::Result;

use super::{Factories, Made, OperationKind, Spec, Workspace};
use crate::{Shape, Tensor};

/// How gradients become updates.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Rule {
    /// Two moments, and decay that is apart from the gradient.
    AdamW { betas: [f64; 2], epsilon: f64 },
    /// One moment unless `momentum` is zero, and decay that is added to the gradient.
    Sgd { momentum: f64 },
}

/// Built for the shape `[elements of all tensors]`.
#[derive(Clone, Debug)]
pub struct OptimizerSpec {
    /// The rule for every tensor.
    pub rule: Rule,
    /// The elements of each tensor.
    pub sizes: Vec<usize>,
}

/// One parameter, lent for a step.
#[allow(missing_docs)]
pub struct Trainable<'a> {
    pub value: &'a mut Tensor,
    pub grad: &'a mut Tensor,
    pub moments: &'a mut [Tensor],
    pub lr: f64,
    pub weight_decay: f64,
}

/// All parameters, in the order of [`OptimizerSpec::sizes`].
pub trait Trainables {
    /// Lends one.
    fn get(&mut self, index: usize) -> Result<Trainable<'_>>;
}

/// What is common to a step.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// From 1.
    pub number: u64,
    /// The largest gradient norm, or 0 for no limit.
    pub clip: f64,
}

#[allow(missing_docs)]
pub trait OptimizerOp: Send {
    /// Writes the norm of all gradients to the f64 scalar `norm`; then clips, updates and clears in one
    /// pass. If the norm is not finite, nothing else changes.
    fn step(&mut self, tensors: &mut dyn Trainables, step: Step, norm: &mut Tensor) -> Result<()>;
}

impl Spec for OptimizerSpec {
    type Op = dyn OptimizerOp;

    fn kind(&self) -> OperationKind {
        OperationKind::Optimizer
    }

    fn output(&self, input: Shape) -> Result<Shape> {
        Ok(input)
    }

    fn make(&self, device: &dyn Factories, input: Shape, workspace: &mut Workspace) -> Made<Self::Op> {
        device.optimizer(self, input, workspace)
    }
}
