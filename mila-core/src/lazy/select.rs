//! Picking elements by index or by mask.

use anyhow::{Context, Result, ensure};

use super::layout::broadcast_shapes;
use super::{Kind, LazyTensor, realize_many};
use crate::ops::{ArraySpec, Picks};
use crate::{DType, Shape};

/// Taking `picks` elements along `axis` of `shape`.
fn picking(shape: Shape, axis: usize, picks: usize, is_shared: bool) -> Result<Picks> {
    let length = shape[axis];
    ensure!(length <= i32::MAX as usize, "axis {axis} of {shape} is too long; split it with `reshape`");
    let outer = Shape::try_from(&shape[..axis])?.elements();
    let inner = Shape::try_from(&shape[axis + 1..])?.elements();
    ensure!(length > 0 || [outer, picks, inner].contains(&0), "axis {axis} of {shape} has nothing to gather");
    Ok(Picks { outer, length, inner, picks, is_shared })
}

impl LazyTensor {
    /// Along `axis`, the element at each of the i32 `indices`, which have this rank. The other axes broadcast.
    /// An index out of range is an error when the value is asked for.
    ///
    /// ```
    /// let logits = mila::lazy::from_slice(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
    /// let targets = mila::lazy::from_slice(&[2, 0], [2, 1])?;
    /// assert_eq!(logits.gather(-1, &targets)?.to_vec::<f32>()?, [3.0, 4.0]);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn gather(&self, axis: isize, indices: &Self) -> Result<Self> {
        let axis = self.axis(axis)?;
        let own = self.shape();
        let picks = indices.shape();
        self.expect_beside(indices)?;
        ensure!(
            indices.dtype() == DType::I32 && picks.len() == own.len(),
            "the indices into {own} must be i32 with as many axes, got {indices:?}; see `cast` and `unsqueeze`"
        );
        let others = broadcast_shapes(&[own, picks].map(|shape| shape.with_size(axis, 1)))
            .with_context(|| format!("can't gather {picks} from {own}"))?;
        let [own, picks] = [own, picks].map(|shape| others.with_size(axis, shape[axis]));
        let spec = ArraySpec::Gather(picking(own, axis, picks[axis], false)?);
        let inputs = [&self.broadcast(own)?, &indices.broadcast(picks)?];
        Ok(self.derive(Kind::Array(spec), picks, self.dtype(), &inputs))
    }

    /// The slices along `axis` at the i32 `indices`, whose axes take the place of that one.
    ///
    /// ```
    /// let table = mila::lazy::from_slice(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0], [3, 2])?;
    /// let rows = table.index_select(0, &mila::lazy::from_slice(&[2, 0], [2])?)?;
    /// assert_eq!(rows.to_vec::<f32>()?, [5.0, 6.0, 1.0, 2.0]);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn index_select(&self, axis: isize, indices: &Self) -> Result<Self> {
        let axis = self.axis(axis)?;
        let own = self.shape();
        self.expect_beside(indices)?;
        ensure!(indices.dtype() == DType::I32, "the indices into {own} must be i32, got {indices:?}");
        let picks = indices.reshape([indices.shape().elements()])?;
        let count = picks.shape()[0];
        let spec = ArraySpec::Gather(picking(own, axis, count, true)?);
        let picked =
            self.derive(Kind::Array(spec), own.with_size(axis, count), self.dtype(), &[self, &picks]);
        picked.unflatten(axis as isize, &indices.shape())
    }

    /// The row-major places of the first `size` elements that are not zero, followed by -1.
    fn places(&self, size: Option<usize>) -> Result<Self> {
        let mask = self.ne(0)?.reshape([self.shape().elements()])?;
        let length = picking(mask.shape(), 0, 0, true)?.length;
        let size = match size {
            Some(size) => size,
            None => {
                let count = mask.sum(0)?;
                realize_many([&mask, &count])?;
                count.item::<i32>()? as usize
            }
        };
        Ok(match length {
            0 => self.constant(-1.0, [size].into(), DType::I32),
            _ => self.derive(Kind::Array(ArraySpec::Nonzero), [size].into(), DType::I32, &[&mask]),
        })
    }

    /// The elements at which `mask` is not zero, as a vector. The two broadcast.
    ///
    /// With a `size` it stays lazy, and is cut to that or padded with `fill`. With `None` it computes the mask
    /// now, and is as long as what was selected.
    ///
    /// ```
    /// let x = mila::lazy::from_slice(&[3, -1, 4, -1], [4])?;
    /// assert_eq!(x.masked_select(&x.gt(0)?, None, 0.0)?.to_vec::<i32>()?, [3, 4]);
    /// assert_eq!(x.masked_select(&x.gt(0)?, 3, 9.0)?.to_vec::<i32>()?, [3, 4, 9]);
    /// # Ok::<(), mila::Error>(())
    /// ```
    pub fn masked_select(&self, mask: &Self, size: impl Into<Option<usize>>, fill: f64) -> Result<Self> {
        self.expect_beside(mask)?;
        let shape = broadcast_shapes(&[self.shape(), mask.shape()])?;
        let places = mask.broadcast(shape)?.places(size.into())?;
        if shape.elements() == 0 {
            return Ok(self.constant(fill, places.shape(), self.dtype()));
        }
        let picked = self.broadcast(shape)?.reshape([shape.elements()])?.gather(0, &places.maximum(0)?)?;
        let padding = self.constant(fill, places.shape(), self.dtype());
        Ok(places.lt(0)?.where_(padding, picked)?.cast(self.dtype()))
    }

    /// The i32 indices of the elements that are not zero, as `[count, rank]` in row-major order. `size` and
    /// `fill` are as in [`masked_select`](Self::masked_select).
    pub fn nonzero(&self, size: impl Into<Option<usize>>, fill: i32) -> Result<Self> {
        let shape = self.shape();
        let places = self.places(size.into())?.unsqueeze(1)?;
        let sizes = Vec::from_iter(shape.iter().map(|&size| size as i32));
        let strides = (1..=sizes.len()).map(|axis| sizes[axis..].iter().copied().fold(1, i32::wrapping_mul));
        let row = |values: &[i32]| Self::from_slice(values, [values.len()], self.device());
        let indices = ((&places / row(&Vec::from_iter(strides))?)? % row(&sizes)?)?;
        places.lt(0)?.where_(fill, indices)
    }
}
