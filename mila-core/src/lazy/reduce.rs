//! Steps in which an element depends on a whole axis: reductions, softmax and matmul.

use anyhow::{Context, Result, ensure};

use super::elementwise::widest;
use super::layout::broadcast_shapes;
use super::{Kind, LazyTensor};
use crate::ops::{ArraySpec, Axis, Matmul, Reduction, SoftmaxSpec};
use crate::{DType, Shape};

fn shape_of(parts: &[&[usize]]) -> Result<Shape> {
    Shape::try_from(&parts.concat()[..])
}

/// `shape` around `axis`, whose indices must fit an i32.
pub(super) fn around(shape: Shape, axis: usize) -> Result<Axis> {
    ensure!(shape[axis] <= i32::MAX as usize, "axis {axis} of {shape} is too long; split it with `reshape`");
    let outer = shape_of(&[&shape[..axis]])?;
    let inner = shape_of(&[&shape[axis + 1..]])?;
    Ok(Axis { outer: outer.elements(), length: shape[axis], inner: inner.elements() })
}

/// Reductions. The result lacks `axis`. With `None` they take all elements, in row-major order.
impl LazyTensor {
    fn reduce(&self, reduction: Reduction, axis: Option<isize>) -> Result<Self> {
        let Some(axis) = axis else {
            return self.reshape([self.shape().elements()])?.reduce(reduction, Some(0));
        };
        let axis = self.axis(axis)?;
        let own = self.shape();
        let input = self.cast(widest(&[self.dtype()]));
        let shape = shape_of(&[&own[..axis], &own[axis + 1..]])?;
        let spec = around(own, axis)?;
        let dtype = if matches!(reduction, Reduction::ArgMax | Reduction::ArgMin) {
            DType::I32
        } else {
            input.dtype()
        };
        if spec.length == 0 {
            ensure!(reduction == Reduction::Sum, "axis {axis} of {own} is empty, so it has no extreme");
            return Ok(self.constant(0.0, shape, dtype));
        }
        Ok(self.derive(Kind::Array(ArraySpec::Reduce(reduction, spec)), shape, dtype, &[&input]))
    }

    /// The sum. Integers wrap.
    pub fn sum(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.reduce(Reduction::Sum, axis.into())
    }

    /// The mean, in floats.
    pub fn mean(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        let axis = axis.into();
        let count = match axis {
            Some(axis) => self.shape()[self.axis(axis)?],
            None => self.shape().elements(),
        };
        self.in_floats().sum(axis)? / count as f64
    }

    /// The largest value; NaN if any is.
    pub fn max(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.reduce(Reduction::Max, axis.into())
    }

    /// The smallest value; NaN if any is.
    pub fn min(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.reduce(Reduction::Min, axis.into())
    }

    /// The first i32 index of what [`max`](Self::max) gives.
    pub fn argmax(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.reduce(Reduction::ArgMax, axis.into())
    }

    /// The first i32 index of what [`min`](Self::min) gives.
    pub fn argmin(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.reduce(Reduction::ArgMin, axis.into())
    }
}

/// Softmax and matmul, in floats.
impl LazyTensor {
    fn in_floats(&self) -> Self {
        self.cast(widest(&[DType::F32, self.dtype()]))
    }

    fn normalized(&self, spec: SoftmaxSpec, axis: isize) -> Result<Self> {
        let rows = self.transpose(axis, -1)?.in_floats();
        self.derive(Kind::Softmax(spec), rows.shape(), rows.dtype(), &[&rows]).transpose(axis, -1)
    }

    /// `exp(x) / sum(exp(x))` along `axis`.
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        self.normalized(SoftmaxSpec { log: false }, axis)
    }

    /// The logarithm of [`softmax`](Self::softmax).
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.normalized(SoftmaxSpec { log: true }, axis)
    }

    /// `[.., rows, depth]` times `[.., depth, cols]`, with the outer axes broadcast. As in NumPy, a vector is a
    /// row on the left and a column on the right, and the result lacks that axis.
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
        let batch = broadcast_shapes(&[shape_of(&[left_batch])?, shape_of(&[right_batch])?])?;
        let shape = shape_of(&[&batch, rows.as_slice(), cols.as_slice()])?;
        let dtype = widest(&[DType::F32, self.dtype(), other.dtype()]);
        if depth == 0 {
            return Ok(self.constant(0.0, shape, dtype));
        }

        // A transposed weight, stored as `[cols, depth]`, is read in place rather than copied.
        let flipped = cols.map(|_| other.transpose(-1, -2)).transpose()?;
        let flipped = flipped.filter(|flipped| flipped.is_contiguous() && !other.is_contiguous());
        let transposed = flipped.is_some();
        let right = flipped.as_ref().unwrap_or(other).cast(dtype);
        let left = self.cast(dtype);
        let rows = rows.unwrap_or(1);
        let cols = cols.unwrap_or(1);
        let (spec, left, right) = if right_batch.is_empty() {
            (Matmul { batch: 1, rows: left.shape().rows(), depth, cols, transposed }, left, right)
        } else {
            let matrix = if transposed { [cols, depth] } else { [depth, cols] };
            (
                Matmul { batch: batch.elements(), rows, depth, cols, transposed },
                left.broadcast(shape_of(&[&batch, &[rows, depth]])?)?,
                right.broadcast(shape_of(&[&batch, &matrix])?)?,
            )
        };
        Ok(self.derive(Kind::Array(ArraySpec::Matmul(spec)), shape, dtype, &[&left, &right]))
    }
}
