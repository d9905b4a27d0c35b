//! Tensors without storage.

use std::fmt;

use anyhow::{Context, Result, ensure};
use smallvec::SmallVec;

use super::Dim;
use crate::{DType, Shape, Tensor};

/// What a shape rule sees of a tensor: its dtype, and dimensions that need not be numbers.
#[derive(Clone, PartialEq, Eq)]
pub struct TensorSpec {
    dims: SmallVec<[Dim; 6]>,
    dtype: DType,
}

impl TensorSpec {
    /// From numbers or [`Dim`]s, outermost first. For a [`Shape`], pass `shape.iter()`.
    pub fn new(dims: impl IntoIterator<Item: Into<Dim>>, dtype: DType) -> Self {
        Self { dims: dims.into_iter().map(Into::into).collect(), dtype }
    }

    /// The dimensions.
    pub fn dims(&self) -> &[Dim] {
        &self.dims
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions of a tensor of that rank, as in `let [rows, width] = spec.unpack()?`.
    pub fn unpack<const RANK: usize>(&self) -> Result<&[Dim; RANK]> {
        self.dims().try_into().ok().with_context(|| format!("expected {RANK} dimensions, got {self}"))
    }

    /// The product of the dimensions.
    pub fn elements(&self) -> Dim {
        self.dims.iter().fold(1.into(), |product, dim| product * dim)
    }

    /// The shape, if every dimension is a number.
    pub fn shape(&self) -> Result<Shape> {
        self.sized(Dim::number)
    }

    /// The shape with each count that depends on data at its bound.
    #[doc(hidden)]
    pub fn largest(&self) -> Result<Shape> {
        self.sized(Dim::most)
    }

    fn sized(&self, size: fn(&Dim) -> Option<i128>) -> Result<Shape> {
        let size = |dim| {
            let size = size(dim).with_context(|| format!("`{dim}` in {self} is not known"))?;
            usize::try_from(size).ok().with_context(|| format!("{size} in {self} is not a size"))
        };
        Shape::try_from(&self.dims.iter().map(size).collect::<Result<SmallVec<[usize; 6]>>>()?[..])
    }

    pub(crate) fn has_symbol(&self) -> bool {
        self.dims.iter().any(|dim| dim.most().is_none())
    }

    /// Fails unless `tensor` has this dtype, and dimensions that this spec allows.
    pub(crate) fn admit(&self, tensor: &Tensor) -> Result<()> {
        let allows = |(dim, &size): (&Dim, &usize)| match dim.number() {
            Some(number) => size as i128 == number,
            None => dim.most().is_none_or(|most| size as i128 <= most),
        };
        let shape = tensor.shape();
        let fits = shape.len() == self.dims.len() && self.dims.iter().zip(&*shape).all(allows);
        ensure!(fits && tensor.dtype() == self.dtype, "the shape rule gives {self}, not {tensor:?}");
        Ok(())
    }
}

impl From<&Tensor> for TensorSpec {
    fn from(tensor: &Tensor) -> Self {
        Self::new(tensor.shape().iter(), tensor.dtype())
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} {:?}", self.dtype, self.dims()))
    }
}

impl fmt::Debug for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
