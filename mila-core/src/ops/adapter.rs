//! The second matmul of a low-rank adapter (LoRA), which adds to some columns of its layer's output.

use std::ops::Range;

use anyhow::Result;

use super::{Spec, map_width};
use crate::{Shape, Tensor};

/// `output[.., columns] += input * weight^T`: `[.., rank]` and `[columns, rank]` add to `[.., outputs]`.
#[derive(Clone, Debug)]
pub struct AdapterSpec {
    pub rank: usize,
    pub outputs: usize,
    pub columns: Range<usize>,
}

/// Where a backward pass writes.
pub struct AdapterGrads<'a> {
    /// `[columns, rank]`, added to, unless the weight is frozen.
    pub weight: Option<&'a mut Tensor>,
    /// `[rows, rank]`, overwritten.
    pub input: &'a mut Tensor,
}

/// `forward` adds to the output, which the layer has written already.
pub trait AdapterOp: Send {
    fn forward(&mut self, input: &Tensor, weight: &Tensor, output: &mut Tensor) -> Result<()>;

    fn backward(
        &mut self,
        input: &Tensor,
        weight: &Tensor,
        output_grad: &Tensor,
        grads: AdapterGrads<'_>,
    ) -> Result<()>;
}

impl Spec for AdapterSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.rank, self.outputs)
    }

    fn flops(&self, input: Shape) -> f64 {
        2.0 * input.elements() as f64 * self.columns.len() as f64
    }
}
