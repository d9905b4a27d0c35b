//! Rearranging elements. All but `concatenate` only change how the next step reads them.

use std::ops::{Bound, Range, RangeBounds};

use anyhow::{Context, Result, ensure};

use super::node::Recipe;
use super::{Kind, LazyTensor};
use crate::Shape;
use crate::ops::Strided;

/// The shape that all broadcast to, by NumPy's rule.
pub(super) fn broadcast_shapes(shapes: &[Shape]) -> Result<Shape> {
    let mut common = shapes.iter().copied().max_by_key(|shape| shape.len()).unwrap_or_default();
    for shape in shapes {
        for (axis, &size) in (common.len() - shape.len()..).zip(&**shape).filter(|(_, size)| **size != 1) {
            ensure!(
                [1, size].contains(&common[axis]),
                "can't broadcast {shapes:?}: counting from the last axis, sizes must be equal or 1"
            );
            common = common.with_size(axis, size);
        }
    }
    Ok(common)
}

impl LazyTensor {
    /// The node whose memory this one reads, and with which strides. Through this, a view of a view becomes one view.
    fn source(&self) -> (Self, Strided) {
        match self.0.recipe() {
            Some(Recipe { kind: Kind::View(view), mut inputs }) => (Self(inputs.remove(0)), view),
            _ => (self.clone(), Strided::whole(self.shape())),
        }
    }

    fn viewed(&self, view: Strided) -> Self {
        if view.shape() == self.shape() && view.is_all_of(self.shape().elements()) {
            return self.clone();
        }
        self.derive(Kind::View(view), view.shape(), self.dtype(), &[self])
    }

    /// Whether an operation can read it without a copy being made.
    pub(super) fn is_contiguous(&self) -> bool {
        let (source, view) = self.source();
        view.is_all_of(source.shape().elements())
    }

    /// The same elements, in row-major order, under another shape.
    pub fn reshape(&self, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        let own = self.shape();
        ensure!(
            shape.elements() == own.elements(),
            "can't reshape {own} to {shape}: they differ in elements"
        );
        let (source, view) = self.source();
        Ok(match view.reshaped(shape) {
            _ if shape == own => self.clone(),
            Some(view) => source.viewed(view),
            None => self.copied(self.dtype()).viewed(Strided::whole(shape)),
        })
    }

    /// With a new axis of size 1, which is `axis` of the result. It undoes a reduction's loss of that axis.
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        let mut dims = self.shape().to_vec();
        let place = if axis < 0 { (dims.len() + 1).checked_add_signed(axis) } else { Some(axis as usize) };
        let place = place.filter(|&place| place <= dims.len());
        dims.insert(place.with_context(|| format!("can't give {} an axis {axis}", self.shape()))?, 1);
        self.reshape(Shape::try_from(&dims[..])?)
    }

    /// Repeated along new outer axes, and along those of size 1.
    pub fn broadcast(&self, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        if shape == self.shape() {
            return Ok(self.clone());
        }
        let (source, view) = self.source();
        Ok(source.viewed(view.broadcast(shape)?))
    }

    /// Axis `i` of the result is axis `order[i]` of this.
    pub fn permute(&self, order: &[isize]) -> Result<Self> {
        let places = order.iter().map(|&axis| self.axis(axis)).collect::<Result<Vec<_>>>()?;
        let shape = self.shape();
        let (source, view) = self.source();
        let each_once = places.len() == shape.len() && (0..shape.len()).all(|axis| places.contains(&axis));
        ensure!(each_once, "can't permute {shape} by {order:?}: name each axis once");
        Ok(source.viewed(view.permuted(&places)))
    }

    /// With two axes swapped.
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let mut order = Vec::from_iter(0..self.shape().len() as isize);
        order.swap(self.axis(first)?, self.axis(second)?);
        self.permute(&order)
    }

    /// The elements whose index along `axis` is in `range`.
    pub fn slice(&self, axis: isize, range: impl RangeBounds<usize>) -> Result<Self> {
        let (axis, range) = self.resolve_range(axis, range)?;
        let (source, view) = self.source();
        Ok(source.viewed(view.sliced(axis, range)))
    }

    /// The index of `axis`, and `range` with both its ends, checked against the shape.
    pub(super) fn resolve_range(
        &self,
        axis: isize,
        range: impl RangeBounds<usize>,
    ) -> Result<(usize, Range<usize>)> {
        let axis = self.axis(axis)?;
        let shape = self.shape();
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => shape[axis],
        };
        ensure!(start <= end && end <= shape[axis], "{start}..{end} is not within axis {axis} of {shape}");
        Ok((axis, start..end))
    }

    /// Joins tensors of one dtype that differ only along `axis`.
    pub fn concatenate<'a>(parts: impl IntoIterator<Item = &'a Self>, axis: isize) -> Result<Self> {
        let parts = Vec::from_iter(parts);
        let first = parts.first().context("there is nothing to concatenate; give at least one tensor")?;
        let axis = first.axis(axis)?;
        let mut ends = vec![0usize];
        let rest = |part: &Self| {
            (part.shape().len() > axis).then(|| (part.shape().with_size(axis, 0), part.dtype()))
        };
        for part in &parts {
            first.expect_beside(part)?;
            ensure!(
                rest(part) == rest(first),
                "can't concatenate {first:?} and {part:?}: they may differ only in the size of axis {axis}"
            );
            ends.push(ends[ends.len() - 1].saturating_add(part.shape()[axis]));
        }
        let shape = first.shape().with_size(axis, ends[parts.len()]);
        let places = ends.windows(2).map(|ends| Strided::whole(shape).sliced(axis, ends[0]..ends[1]));
        Ok(first.derive(Kind::Paste(places.collect()), shape, first.dtype(), &parts))
    }
}
