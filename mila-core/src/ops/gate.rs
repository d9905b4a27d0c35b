//! An output gate, whose values are some columns of the projection that also gave the heads their inputs.

use std::ops::Range;

use anyhow::Result;

use super::{Spec, map_width};
use crate::{ActivationFunction, Shape, Tensor};

/// `heads * f(gates)`. The operation is built for the projection, whose rows are `stride` wide.
#[derive(Clone, Copy, Debug)]
pub struct GateSpec {
    pub function: ActivationFunction,
    pub heads: usize,
    pub head_size: usize,
    /// The column of the first head's gates.
    pub offset: usize,
    /// The columns between one head's gates and the next's.
    pub gap: usize,
    pub stride: usize,
}

impl GateSpec {
    /// The columns of all heads, and of the output.
    pub fn width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The columns of a head's gates in the projection.
    pub fn gates(&self, head: usize) -> Range<usize> {
        let start = self.offset + head * (self.head_size + self.gap);
        start..start + self.head_size
    }

    /// The columns of the projection that are no gates, in order.
    pub fn others(&self) -> impl Iterator<Item = Range<usize>> {
        (0..=self.heads).map(|head| {
            let start = if head == 0 { 0 } else { self.gates(head - 1).end };
            start..if head == self.heads { self.stride } else { self.gates(head).start }
        })
    }
}

/// Nothing is saved. Each backward pass overwrites its own columns of `projected_grad`, and leaves the others alone.
pub trait GateOp: Send {
    fn forward(&mut self, projected: &Tensor, heads: &Tensor, output: &mut Tensor) -> Result<()>;

    /// Overwrites `heads_grad`.
    fn backward(
        &mut self,
        projected: &Tensor,
        heads: &Tensor,
        output_grad: &Tensor,
        projected_grad: &mut Tensor,
        heads_grad: &mut Tensor,
    ) -> Result<()>;

    /// Copies the projection without its gates to `others`, which is `stride - width` wide.
    fn strip(&mut self, projected: &Tensor, others: &mut Tensor) -> Result<()>;

    fn strip_backward(&mut self, others_grad: &Tensor, projected_grad: &mut Tensor) -> Result<()>;
}

impl Spec for GateSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.stride, self.width())
    }
}
