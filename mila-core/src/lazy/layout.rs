//! Rearranging elements. All but `concatenate` and `pad` only change how the next step reads them.

use std::ops::{Bound, Range, RangeBounds};

use anyhow::{Context, Result, ensure};
use smallvec::SmallVec;

use super::node::Paste;
use super::tape::{is_recording, remember, shortcut};
use super::{Blueprint, Kind, LazyTensor};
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
    pub(super) fn source(&self) -> (Self, Strided) {
        let whole = Strided::whole(self.shape());
        let seen_through = self.0.pending(|kind, inputs, _| match kind {
            Kind::View(view) => Some((Self(inputs[0].clone()), *view)),
            Kind::Reshape => Some((Self(inputs[0].clone()), whole)),
            _ => None,
        });
        seen_through.flatten().unwrap_or_else(|| (self.clone(), whole))
    }

    /// `view` of this node, which is no view itself.
    fn viewed(&self, view: Strided) -> Self {
        if !shortcut(view.is_all_of(self.shape().elements())) {
            return self.derive(Kind::View(view), view.shape(), self.dtype(), &[self]);
        }
        // In a trace, sizes may be equal only by chance.
        if view.shape() == self.shape() && !is_recording() {
            return self.clone();
        }
        self.derive(Kind::Reshape, view.shape(), self.dtype(), &[self])
    }

    /// The elements at `place` among this one's, which count in row-major order.
    pub(super) fn at(&self, place: Strided) -> Self {
        let (source, view) = self.source();
        let is_in_order = shortcut(view.is_all_of(source.shape().elements()));
        let source = if is_in_order { source } else { self.copied(self.dtype()) };
        source.part(place)
    }

    /// `view` of this node, where the view may leave elements out.
    fn part(&self, view: Strided) -> Self {
        let is_all = view.without_repeats().shape().elements() == self.shape().elements();
        if !(is_recording() && remember(is_all)) {
            return self.viewed(view);
        }
        // For another input it may be only a part, so no later step may count on its being all.
        self.derive(Kind::Part(view), view.shape(), self.dtype(), &[self]).copied(self.dtype())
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
        let reshaped = view.reshaped(shape);
        let is_view = shortcut(reshaped.is_some());
        Ok(match reshaped {
            _ if shape == own && !is_recording() => self.clone(),
            Some(view) if is_view => source.viewed(view),
            _ => self.copied(self.dtype()).viewed(Strided::whole(shape)),
        })
    }

    /// With a new axis of size 1, which is `axis` of the result. It undoes a reduction's loss of that axis.
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        let dims = self.shape();
        let place = if axis < 0 { (dims.len() + 1).checked_add_signed(axis) } else { Some(axis as usize) };
        let place = place.filter(|&place| place <= dims.len());
        let place = place.with_context(|| format!("can't give {dims} an axis {axis}"))?;
        self.reshape(Shape::joined(&[&dims[..place], &[1], &dims[place..]])?)
    }

    /// Without `axis`, whose size must be 1.
    pub fn squeeze(&self, axis: isize) -> Result<Self> {
        self.unflatten(axis, &[])
    }

    /// With the axes from `first` to `last`, both included, joined into one.
    pub fn flatten(&self, first: isize, last: isize) -> Result<Self> {
        let dims = self.shape();
        let first = self.axis(first)?;
        let last = self.axis(last)?;
        ensure!(first <= last, "can't flatten {dims} from axis {first} to the earlier axis {last}");
        let joined = Shape::try_from(&dims[first..=last])?.elements();
        self.reshape(Shape::joined(&[&dims[..first], &[joined], &dims[last + 1..]])?)
    }

    /// With `axis` split into axes of these sizes.
    pub fn unflatten(&self, axis: isize, sizes: &[usize]) -> Result<Self> {
        let dims = self.shape();
        let axis = self.axis(axis)?;
        let fits = Shape::try_from(sizes)?.elements() == dims[axis];
        ensure!(fits, "can't split axis {axis} of {dims} into {sizes:?}: they differ in elements");
        self.reshape(Shape::joined(&[&dims[..axis], sizes, &dims[axis + 1..]])?)
    }

    /// Repeated along new outer axes, and along those of size 1.
    pub fn broadcast(&self, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        if shortcut(shape == self.shape()) {
            return Ok(self.clone());
        }
        let (source, view) = self.source();
        Ok(source.viewed(view.broadcast(shape)?))
    }

    /// Axis `i` of the result is axis `order[i]` of this.
    pub fn permute(&self, order: &[isize]) -> Result<Self> {
        let places = order.iter().map(|&axis| self.axis(axis)).collect::<Result<SmallVec<[_; 6]>>>()?;
        let shape = self.shape();
        let (source, view) = self.source();
        let each_once = places.len() == shape.len() && (0..shape.len()).all(|axis| places.contains(&axis));
        ensure!(each_once, "can't permute {shape} by {order:?}: name each axis once");
        Ok(source.viewed(view.permuted(&places)))
    }

    /// With two axes swapped.
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let mut order = SmallVec::<[_; 6]>::from_iter(0..self.shape().len() as isize);
        order.swap(self.axis(first)?, self.axis(second)?);
        self.permute(&order)
    }

    /// The elements whose index along `axis` is in `range`.
    pub fn slice(&self, axis: isize, range: impl RangeBounds<usize>) -> Result<Self> {
        let (axis, range) = self.resolve_range(axis, range)?;
        let (source, view) = self.source();
        Ok(source.part(view.sliced(axis, range)))
    }

    /// `N` equal slices along `axis`, as in `let [gate, up] = x.chunk(-1)?`.
    pub fn chunk<const N: usize>(&self, axis: isize) -> Result<[Self; N]> {
        let size = self.size(axis)?;
        ensure!(
            N > 0 && size.is_multiple_of(N),
            "can't cut axis {axis} of {} into {N} equal parts",
            self.shape()
        );
        let axis = self.axis(axis)?;
        let (source, view) = self.source();
        Ok(std::array::from_fn(|part| source.part(view.sliced(axis, part * size / N..(part + 1) * size / N))))
    }

    /// With `value` before and after the elements along `axis`, that many times each. A negative count cuts some off.
    pub fn pad(&self, axis: isize, before: isize, after: isize, value: f64) -> Result<Self> {
        let place = self.axis(axis)?;
        let own = self.shape();
        let [start, cut] = [before, after].map(|count| count.min(0).unsigned_abs());
        ensure!(
            start.saturating_add(cut) <= own[place],
            "can't cut {start} and {cut} off axis {place} of {own}"
        );
        let kept = if shortcut(start + cut == 0) {
            self.clone()
        } else {
            self.slice(axis, start..own[place] - cut)?
        };
        let filler =
            |count: isize| self.constant(value, own.with_size(place, count.max(0) as usize), self.dtype());
        Self::concatenate([&filler(before), &kept, &filler(after)], axis)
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
        let parts = SmallVec::<[_; 32]>::from_iter(parts);
        let first = parts.first().context("there is nothing to concatenate; give at least one tensor")?;
        let axis = first.axis(axis)?;
        let mut ends = SmallVec::<[usize; 36]>::from_slice(&[0]);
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
        let blueprint = Blueprint::new(Kind::Paste(Paste::Join), shape, first.dtype(), first.device());
        Ok(blueprint.make_placed(parts.iter().copied(), places))
    }
}
