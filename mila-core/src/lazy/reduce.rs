//! Steps in which an element depends on whole axes: reductions and softmax.

use anyhow::{Result, ensure};

use super::elementwise::widest;
use super::tape::shortcut;
use super::{Kind, LazyTensor};
use crate::Shape;
use crate::ops::Reduction;

impl LazyTensor {
    /// Reduced along the axes at which `shape`, of the same rank, has size 1.
    pub(super) fn reduced_to(&self, reduction: Reduction, shape: Shape) -> Result<Self> {
        let input = self.cast(widest(&[self.dtype()]));
        let own = self.shape();
        if shortcut(own.elements() == 0) {
            let has_extreme =
                shape.elements() == 0 && own.iter().zip(&*shape).all(|(a, b)| *a > 0 || *b == 0);
            ensure!(
                reduction == Reduction::Sum || has_extreme,
                "an axis of {own} is empty, so it has no extreme"
            );
            return Ok(self.constant(0.0, shape, input.dtype()));
        }
        Ok(self.derive(Kind::Reduce(reduction), shape, input.dtype(), &[&input]))
    }

    /// Its shape with size 1 along `axes`.
    fn collapsed(&self, axes: &[isize]) -> Result<Shape> {
        axes.iter().try_fold(self.shape(), |shape, &axis| Ok(shape.with_size(self.axis(axis)?, 1)))
    }

    /// What `reduce` gives for the shape with size 1 along `axis`, or along all, without those axes.
    fn along(&self, axis: Option<isize>, reduce: impl FnOnce(Shape) -> Result<Self>) -> Result<Self> {
        match axis {
            Some(axis) => reduce(self.collapsed(&[axis])?)?.squeeze(axis),
            None => reduce(Shape::try_from(&[1; 6][..self.shape().len()])?)?.reshape([]),
        }
    }

    /// The shape of the elements that are reduced to one of `shape`.
    fn span(&self, shape: Shape) -> Shape {
        let kept = shape.iter().enumerate().filter(|(_, size)| **size != 1);
        kept.fold(self.shape(), |span, (axis, _)| span.with_size(axis, 1))
    }

    /// Each element's row-major index among those that are reduced with it to one of `shape`. It broadcasts.
    pub(super) fn indices_within(&self, shape: Shape) -> Result<Self> {
        let span = self.span(shape);
        Self::arange(span.elements(), self.device())?.reshape(span)
    }

    /// The first of the [`indices_within`](Self::indices_within) at which this has its `extreme`.
    pub(super) fn index_of(&self, extreme: &Self) -> Result<Self> {
        let shape = extreme.shape();
        // An element that is not equal to itself is NaN, and so the extreme.
        let is_extreme = self.eq(extreme)?.maximum(self.ne(self)?)?;
        is_extreme.where_(self.indices_within(shape)?, i32::MAX)?.reduced_to(Reduction::Min, shape)
    }

    fn mean_to(&self, shape: Shape) -> Result<Self> {
        self.in_floats().reduced_to(Reduction::Sum, shape)? / self.span(shape).elements() as f64
    }
}

/// Reductions. The result lacks `axis`. With `None` they take all elements, in row-major order.
impl LazyTensor {
    /// The sum. Integers wrap.
    pub fn sum(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.along(axis.into(), |shape| self.reduced_to(Reduction::Sum, shape))
    }

    /// The mean, in floats.
    pub fn mean(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.along(axis.into(), |shape| self.mean_to(shape))
    }

    /// The largest value; NaN if any is. Its gradient goes to the first element that has it.
    pub fn max(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.along(axis.into(), |shape| self.reduced_to(Reduction::Max, shape))
    }

    /// The smallest value; NaN if any is. Its gradient goes to the first element that has it.
    pub fn min(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.along(axis.into(), |shape| self.reduced_to(Reduction::Min, shape))
    }

    /// The first i32 index of what [`max`](Self::max) gives.
    pub fn argmax(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.along(axis.into(), |shape| self.index_of(&self.reduced_to(Reduction::Max, shape)?))
    }

    /// The first i32 index of what [`min`](Self::min) gives.
    pub fn argmin(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        self.along(axis.into(), |shape| self.index_of(&self.reduced_to(Reduction::Min, shape)?))
    }
}

/// Reductions that keep their axes, with size 1, so that the result broadcasts against the tensor.
impl LazyTensor {
    /// The sum over all of `axes`.
    pub fn sum_over(&self, axes: &[isize]) -> Result<Self> {
        self.reduced_to(Reduction::Sum, self.collapsed(axes)?)
    }

    /// The mean over all of `axes`, in floats.
    pub fn mean_over(&self, axes: &[isize]) -> Result<Self> {
        self.mean_to(self.collapsed(axes)?)
    }
}

/// Softmax, in floats.
impl LazyTensor {
    /// Less its largest value along `axis`, so that no exponential overflows.
    fn shifted(&self, axis: isize) -> Result<Self> {
        let x = self.in_floats();
        let shape = self.collapsed(&[axis])?;
        if shortcut(self.shape().elements() == 0) {
            return Ok(x);
        }
        // Softmax does not depend on the shift, so no gradient need flow through it.
        &x - x.detach().reduced_to(Reduction::Max, shape)?
    }

    /// `exp(x) / sum(exp(x))` along `axis`.
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        let powers = self.shifted(axis)?.exp();
        &powers / powers.sum_over(&[axis])?
    }

    /// The logarithm of [`softmax`](Self::softmax).
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        let shifted = self.shifted(axis)?;
        &shifted - shifted.exp().sum_over(&[axis])?.ln()
    }
}
