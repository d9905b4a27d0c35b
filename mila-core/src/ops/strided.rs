//! Where each element of a slice, a permutation or a broadcast lies in its tensor.

use std::ops::Range;

use anyhow::Result;
use smallvec::SmallVec;

use crate::Shape;

/// Element `[i, j, ..]` of `shape` is element `offset + i * strides[0] + j * strides[1] + ..` of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    shape: Shape,
    strides: [usize; 6],
    offset: usize,
}

/// One matrix of a [`Strided`], as BLAS takes it: row-major with gaps between the rows, or the transpose of that.
#[derive(Clone, Copy, Debug)]
pub struct MatrixLayout {
    pub offset: usize,
    /// The stored rows and columns, before any transposition.
    pub rows: usize,
    pub cols: usize,
    /// The elements from one stored row to the next.
    pub stride: usize,
    pub transposed: bool,
}

impl Strided {
    /// All of a tensor, in order.
    pub(crate) fn whole(shape: Shape) -> Self {
        let mut strides = [0; 6];
        let mut stride = 1usize;
        for (axis, &size) in shape.iter().enumerate().rev() {
            strides[axis] = stride;
            stride = stride.saturating_mul(size);
        }
        Self { shape, strides, offset: 0 }
    }

    /// The dimensions that it shows.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The index of its first element in the tensor.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The stride of each axis.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.shape.len()]
    }

    /// The `[size, stride]` of as few axes as give the same order, innermost first. There is at least one.
    pub fn axes(&self) -> SmallVec<[[usize; 2]; 6]> {
        let mut axes = SmallVec::<[[usize; 2]; 6]>::new();
        for (&size, stride) in self.shape.iter().zip(self.strides).rev().filter(|(size, _)| **size != 1) {
            match axes.last_mut() {
                Some([inner, step]) if inner.saturating_mul(*step) == stride => {
                    *inner = inner.saturating_mul(size)
                }
                _ => axes.push([size, stride]),
            }
        }
        axes.extend(axes.is_empty().then_some([1, 1]));
        axes
    }

    /// Whether all its elements lie within a tensor of this many.
    pub fn is_within(&self, elements: usize) -> bool {
        let span = |[size, stride]: [usize; 2]| size.saturating_sub(1).saturating_mul(stride);
        self.axes().into_iter().map(span).fold(self.offset, usize::saturating_add) < elements
    }

    /// Whether it is all of a tensor of this many elements, in order.
    pub fn is_all_of(&self, elements: usize) -> bool {
        self.offset == 0 && self.axes()[..] == [[elements, 1]]
    }

    /// Whether it shows an element more than once.
    pub fn repeats(&self) -> bool {
        self.axes().iter().any(|[_, stride]| *stride == 0)
    }

    /// The same elements, each once: an axis along which they repeat has size 1.
    pub fn without_repeats(mut self) -> Self {
        for axis in (0..self.shape.len()).filter(|&axis| self.strides[axis] == 0) {
            self.shape = self.shape.with_size(axis, self.shape[axis].min(1));
        }
        self
    }

    /// The matrix in the last two axes at a row-major `index` into the others, unless BLAS can't read it in place.
    pub fn matrix(&self, mut index: usize) -> Option<MatrixLayout> {
        let outer = self.shape.len().checked_sub(2)?;
        let mut offset = self.offset;
        for axis in (0..outer).rev() {
            let size = self.shape[axis].max(1);
            offset += index % size * self.strides[axis];
            index /= size;
        }
        [(outer, outer + 1), (outer + 1, outer)].into_iter().find_map(|(down, across)| {
            let rows = self.shape[down];
            let cols = self.shape[across];
            let stride = if rows > 1 { self.strides[down] } else { cols };
            let is_dense = cols <= 1 || self.strides[across] == 1;
            (is_dense && stride >= cols).then_some(MatrixLayout {
                offset,
                rows,
                cols,
                stride,
                transposed: down > across,
            })
        })
    }

    pub(crate) fn sliced(mut self, axis: usize, range: Range<usize>) -> Self {
        self.offset = self.offset.saturating_add(range.start.saturating_mul(self.strides[axis]));
        Self { shape: self.shape.with_size(axis, range.len()), ..self }
    }

    /// Axis `i` is the former axis `order[i]`.
    pub fn permuted(self, order: &[usize]) -> Self {
        let mut moved = self;
        for (axis, &former) in order.iter().enumerate() {
            moved.shape = moved.shape.with_size(axis, self.shape[former]);
            moved.strides[axis] = self.strides[former];
        }
        moved
    }

    /// Repeated along new outer axes, and along those of size 1.
    pub(crate) fn broadcast(self, shape: Shape) -> Result<Self> {
        let added = shape.len().checked_sub(self.shape.len());
        let fits = |added: &usize| self.shape.iter().zip(&shape[*added..]).all(|(a, b)| a == b || *a == 1);
        let Some(added) = added.filter(fits) else {
            anyhow::bail!("can't broadcast {} to {shape}", self.shape)
        };
        let mut strides = [0; 6];
        for (axis, _) in self.shape.iter().enumerate().filter(|(_, size)| **size != 1) {
            strides[added + axis] = self.strides[axis];
        }
        Ok(Self { shape, strides, ..self })
    }

    /// The same elements under a shape with as many, if strides can say that.
    pub(crate) fn reshaped(self, shape: Shape) -> Option<Self> {
        let mut axes = self.axes().into_iter();
        let mut strides = [0; 6];
        let mut left = 1;
        let mut stride = 1;
        for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            if left == 1 {
                let [size, step] = axes.next()?;
                left = size;
                stride = step;
            }
            if size == 0 || !left.is_multiple_of(size) {
                return None;
            }
            strides[axis] = stride;
            left /= size;
            stride = stride.saturating_mul(size);
        }
        Some(Self { shape, strides, ..self })
    }
}
