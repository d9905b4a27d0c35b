//! Matmuls, which read transposed, sliced and broadcast operands in place.

use anyhow::{Context, Result, ensure};

use super::elementwise::widest;
use super::layout::broadcast_shapes;
use super::tape::{remember, shortcut};
use super::{Kind, LazyTensor};
use crate::{DType, Shape};

/// The gradient of a matrix that a whole batch shares is summed in at most this many parts, side by side.
const MOST_PARTS: usize = 16;
/// There are fewer parts where they would have more elements than this in all.
const MOST_PART_ELEMENTS: usize = 1 << 19;

impl LazyTensor {
    /// `[.., rows, depth]` times `[.., depth, cols]`, in floats, with the outer axes broadcast. As in NumPy, a vector is
    /// a row on the left and a column on the right, and the result lacks that axis.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.expect_beside(other)?;
        self.broadcast_matmul(other)
            .with_context(|| format!("can't multiply {} by {}", self.shape(), other.shape()))
    }

    fn broadcast_matmul(&self, other: &Self) -> Result<Self> {
        // The outer axes; the rows or the columns, unless it is a vector; and the depth.
        let left = self.shape();
        let right = other.shape();
        let (left_batch, rows, depth) = match &*left {
            [batch @ .., rows, depth] => (batch, Some(*rows), *depth),
            vector => (&[][..], None, *vector.first().context("a scalar is not a matrix; use `*`")?),
        };
        let (right_batch, cols, right_depth) = match &*right {
            [batch @ .., depth, cols] => (batch, Some(*cols), *depth),
            vector => (&[][..], None, *vector.first().context("a scalar is not a matrix; use `*`")?),
        };
        ensure!(depth == right_depth, "the left has {depth} columns, and the right {right_depth} rows");
        let batch = broadcast_shapes(&[left_batch.try_into()?, right_batch.try_into()?])?;
        let shape = Shape::joined(&[&batch, rows.as_slice(), cols.as_slice()])?;
        let dtype = widest(&[DType::F32, self.dtype(), other.dtype()]);
        let a = self.cast(dtype);
        let b = if cols.is_some() { other.cast(dtype) } else { other.cast(dtype).unsqueeze(1)? };
        let product = if right_batch.is_empty() {
            a.reshape([left.rows(), depth])?.times(&b, None)
        } else {
            let a = a.broadcast(Shape::joined(&[&batch, &[rows.unwrap_or(1), depth]])?)?;
            a.times(&b.broadcast(Shape::joined(&[&batch, &[depth, cols.unwrap_or(1)]])?)?, None)
        };
        product.reshape(shape)
    }

    /// Itself if a matmul can read it in place, and else a copy.
    fn as_matrices(&self) -> Self {
        if shortcut(self.source().1.matrix(0).is_some()) { self.clone() } else { self.copied(self.dtype()) }
    }

    /// The product of floats with the same outer axes. With `parts`, the first of those is summed down to that size.
    fn times(&self, other: &Self, parts: Option<usize>) -> Self {
        let shape = self.shape().with_width(other.shape().width());
        let shape = parts.map_or(shape, |parts| shape.with_size(0, parts));
        if shortcut(self.shape().elements() == 0) {
            return self.constant(0.0, shape, self.dtype());
        }
        self.derive(Kind::Matmul, shape, self.dtype(), &[&self.as_matrices(), &other.as_matrices()])
    }

    /// `left * right`, as the gradient of this operand of a matmul. If that repeats along its first axis, the products
    /// are to be summed, and the result has done most of that already.
    pub(super) fn gradient_from(&self, left: &Self, right: &Self) -> Result<Self> {
        let shape = self.shape();
        let is_broadcast = matches!(self.0.kind(), Some(Kind::View(view)) if view.strides()[0] == 0);
        let is_summed = remember(is_broadcast && shape.len() > 2 && shape[0] > 1) && is_broadcast;
        let room = MOST_PART_ELEMENTS / shape.with_size(0, 1).elements().max(1);
        let parts = is_summed.then(|| room.clamp(1, MOST_PARTS).min(shape[0]));
        // The gradient of a transposed matrix is computed as that lies in memory.
        if remember(self.source().1.matrix(0).is_some_and(|layout| layout.transposed)) {
            return right.transpose(-1, -2)?.times(&left.transpose(-1, -2)?, parts).transpose(-1, -2);
        }
        Ok(left.times(right, parts))
    }
}
