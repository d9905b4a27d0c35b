//! The operations of lazy tensors that are not elementwise. No size is zero.

use anyhow::Result;

use crate::Tensor;

/// What is made of the values along an axis. Among equals the first wins, and a NaN beats any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Max,
    Min,
    ArgMax,
    ArgMin,
}

/// A tensor as `[outer, length, inner]`, around one of its axes.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
}

/// `[batch, rows, depth]` times `[batch, depth, cols]`, or if `transposed` times `[batch, cols, depth]`.
#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    pub batch: usize,
    pub rows: usize,
    pub depth: usize,
    pub cols: usize,
    pub transposed: bool,
}

/// Which operation, with its sizes.
#[derive(Clone, Copy, Debug)]
pub enum ArraySpec {
    /// f64, f32 or i32 values give `[outer, inner]` of their type, or of i32 indices.
    Reduce(Reduction, Axis),
    /// A batched matmul of floats in the workspace's type.
    Matmul(Matmul),
    /// Values of any type and i32 `[outer, picks, inner]` give `values[o, indices[o, p, i], i]`. An index out
    /// of range is [`out_of_range`], so on a GPU this operation waits for its result.
    Gather(Axis),
    /// The first places at which i32 values are not zero, as many as the output holds, followed by -1.
    Nonzero,
}

/// Fills the output, which is fitted already.
pub trait ArrayOp: Send {
    fn run(&mut self, inputs: &[Tensor], output: &mut Tensor) -> Result<()>;
}

/// The error of a gather.
pub fn out_of_range(index: i32, length: usize) -> anyhow::Error {
    anyhow::anyhow!("gather: index {index} is out of range: the axis has {length} elements, from 0")
}
