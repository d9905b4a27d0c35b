//! Updating every parameter at once.

use anyhow::Result;

use super::Spec;
use crate::{DType, Shape, Tensor};

/// How gradients become updates.
#[derive(Clone, Copy, Debug)]
pub enum Rule {
    /// Two moments, and decoupled weight decay.
    AdamW { betas: [f64; 2], epsilon: f64 },
    /// One moment unless `momentum` is zero, and decay that is added to the gradient.
    Sgd { momentum: f64 },
}

/// Muon, for one matrix at a time: Nesterov's momentum, made nearly orthogonal. It has one moment.
///
/// `X` starts at a Frobenius norm of 1, and each iteration is `X = (a + b A + c A^2) X` with `A = X X^T`. A tall
/// matrix takes the transposed form, so that `A` is the smaller of its two Gram matrices.
#[derive(Clone, Debug)]
pub struct MuonRule {
    /// The share of the moment that is kept.
    pub momentum: f64,
    /// The number of Newton-Schulz iterations.
    pub iterations: usize,
    /// The type that a GPU iterates in: bf16 in mixed precision. The CPU iterates in the weights' type.
    pub dtype: DType,
    /// For each tensor, its matrices, or `None` if it follows the common rule.
    pub tensors: Vec<Option<Matrices>>,
}

impl MuonRule {
    /// Keller Jordan's `[a, b, c]`: they give up exact convergence to raise small singular values fast.
    pub const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
    /// The least norm that a matrix is divided by.
    pub const LEAST_NORM: f64 = 1e-7;

    /// The most that `measure` gives for any of its tensors.
    pub fn most(&self, measure: impl Fn(Matrices) -> usize) -> usize {
        self.tensors.iter().flatten().map(|&matrices| measure(matrices)).max().unwrap_or(0)
    }
}

/// A tensor as `[count, rows, cols]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrices {
    pub count: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Matrices {
    /// The elements of the whole tensor.
    pub fn elements(self) -> usize {
        self.count * self.rows * self.cols
    }

    /// The side of each matrix's smaller Gram matrix.
    pub fn side(self) -> usize {
        self.rows.min(self.cols)
    }

    /// The elements of the smaller Gram matrices, all together.
    pub fn squares(self) -> usize {
        self.count * self.side() * self.side()
    }

    /// What the learning rate is multiplied by, so that each output of a tall matrix moves as far as a square one's.
    pub fn rate_factor(self) -> f64 {
        (self.rows as f64 / self.cols as f64).max(1.0).sqrt()
    }
}

/// Built for the shape `[elements of all tensors]`.
#[derive(Clone, Debug)]
pub struct OptimizerSpec {
    /// The rule for every tensor that is not Muon's.
    pub rule: Rule,
    /// Muon, for some of the tensors. The rule is then AdamW.
    pub muon: Option<MuonRule>,
    /// The elements of each tensor.
    pub sizes: Vec<usize>,
}

impl OptimizerSpec {
    /// The matrices of a tensor that is Muon's.
    pub fn matrices(&self, index: usize) -> Option<Matrices> {
        self.muon.as_ref()?.tensors[index]
    }
}

/// One parameter, lent for a step.
pub struct Trainable<'a> {
    pub value: &'a mut Tensor,
    pub grad: &'a mut Tensor,
    pub moments: &'a mut [Tensor],
    pub lr: f64,
    pub weight_decay: f64,
}

/// All parameters, in the order of [`OptimizerSpec::sizes`].
pub trait Trainables {
    /// Lends the parameter at `index`.
    fn get(&mut self, index: usize) -> Result<Trainable<'_>>;
}

/// What is common to a step.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The step's number, from 1.
    pub number: u64,
    /// The largest gradient norm, or 0 for no limit.
    pub clip: f64,
}

/// The update of all parameters, which it borrows one at a time.
pub trait OptimizerOp: Send {
    /// Writes the norm of all gradients to the f64 scalar `norm`; then clips, updates and clears in one
    /// pass. If the norm is not finite, nothing else changes.
    fn step(&mut self, tensors: &mut dyn Trainables, step: Step, norm: &mut Tensor) -> Result<()>;
}

impl Spec for OptimizerSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        Ok(input)
    }
}
