//! The dimensions of a tensor.

use std::fmt;
use std::ops::Deref;

use anyhow::{Context, Error, Result, ensure};
use smallvec::SmallVec;

const MAX_RANK: usize = 6;

/// Up to six dimensions, outermost first. It dereferences to `[usize]` and never allocates.
///
/// ```
/// let shape = mila::Shape::from([2, 5, 8]);
/// assert_eq!((shape.len(), shape[1]), (3, 5));
/// assert_eq!((shape.rows(), shape.width(), shape.elements()), (10, 8, 80));
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    dims: [usize; MAX_RANK],
    rank: u8,
}

/// The product of `dims`. It saturates, so that an absurd shape fails at allocation rather than wrapping round.
fn product(dims: &[usize]) -> usize {
    dims.iter().fold(1, |product, &dim| dim.saturating_mul(product))
}

impl Shape {
    /// The number of elements.
    pub fn elements(&self) -> usize {
        product(self)
    }

    /// The last dimension, or 1 for a scalar.
    pub fn width(&self) -> usize {
        self.last().copied().unwrap_or(1)
    }

    /// The product of every dimension but the last.
    pub fn rows(&self) -> usize {
        product(&self[..self.len().saturating_sub(1)])
    }

    /// The dimensions of all of `parts`, one after another. It fails if they are more than six.
    pub fn joined(parts: &[&[usize]]) -> Result<Self> {
        let dims: SmallVec<[usize; MAX_RANK]> = parts.iter().flat_map(|part| part.iter().copied()).collect();
        Self::try_from(&dims[..])
    }

    /// The dimensions of a shape of that rank, as in `let [batch, time, width] = shape.unpack()?`.
    pub fn unpack<const RANK: usize>(&self) -> Result<[usize; RANK]> {
        (**self).try_into().ok().with_context(|| format!("expected {RANK} dimensions, got {self}"))
    }

    /// The same rows with another last dimension.
    pub fn with_width(mut self, width: usize) -> Self {
        self.rank = self.rank.max(1);
        self.dims[usize::from(self.rank) - 1] = width;
        self
    }

    /// The same shape with another size along `axis`, which it must have.
    pub fn with_size(mut self, axis: usize, size: usize) -> Self {
        self.dims[..self.rank.into()][axis] = size;
        self
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.dims[..self.rank.into()]
    }
}

impl<const RANK: usize> From<[usize; RANK]> for Shape {
    fn from(given: [usize; RANK]) -> Self {
        const { assert!(RANK <= MAX_RANK, "a shape has at most six dimensions") };
        let mut dims = [0; MAX_RANK];
        dims[..RANK].copy_from_slice(&given);
        Self { dims, rank: RANK as u8 }
    }
}

impl TryFrom<&[usize]> for Shape {
    type Error = Error;

    fn try_from(given: &[usize]) -> Result<Self> {
        ensure!(given.len() <= MAX_RANK, "a shape has at most {MAX_RANK} dimensions, got {given:?}");
        let mut dims = [0; MAX_RANK];
        dims[..given.len()].copy_from_slice(given);
        Ok(Self { dims, rank: given.len() as u8 })
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:?}", &**self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;

    #[test]
    fn rows_times_width_is_the_element_count() {
        for case in 0..500 {
            let random = Random::new(case);
            let dims: Vec<usize> = (0..random.below(9, 7)).map(|i| random.below(i, 5) as usize).collect();
            let shape = Shape::try_from(&dims[..]).unwrap();
            assert_eq!(*shape, dims);
            assert_eq!(shape.elements(), dims.iter().product::<usize>());
            assert_eq!(shape.rows() * shape.width(), shape.elements());
            assert_eq!(shape.with_width(7).elements(), shape.rows() * 7);
        }
    }

    #[test]
    fn extremes_do_not_wrap() {
        assert_eq!(Shape::from([1 << 40, 1 << 40]).elements(), usize::MAX);
        assert!(Shape::try_from(&[1; 7][..]).is_err());
    }
}
