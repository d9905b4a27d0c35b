//! Random steps along an axis, and matmuls.

use mila::lazy::LazyTensor;
use mila::{Result, Shape};
use ndarray::{ArrayD, Axis, Ix2};

use super::{Maker, Mirrored, ROUNDING};

impl Maker<'_> {
    pub fn along_an_axis(&mut self, a: &Mirrored) -> Result<Option<Mirrored>> {
        let dims = a.array.shape();
        let lazy = &a.lazy;
        let place = self.below(dims.len());
        let axis = Axis(place);
        let size = dims[place];
        let named = place as isize - self.pick(&[0, dims.len() as isize]);
        let start = self.below(size);
        let summed = a.error + ROUNDING * a.largest();
        let range = start..start + 1 + self.below(size - start);
        let extreme = |sign: f64| a.array.fold_axis(axis, f64::MIN, |best, x| best.max(sign * x)) * sign;
        let first = |sign: f64| {
            a.array.map_axis(axis, |lane| {
                lane.iter().position(|x| lane.iter().all(|y| sign * x >= sign * y)).unwrap() as f64
            })
        };
        let mut resized = dims.to_vec();
        resized[place] = 1 + self.below(4);
        Ok(Some(match self.below(13) {
            0 => Mirrored::new(lazy.sum(named)?, a.array.sum_axis(axis), size as f64 * summed),
            1 => Mirrored::new(lazy.mean(named)?, a.array.mean_axis(axis).unwrap(), summed),
            2 => Mirrored::new(lazy.max(named)?, extreme(1.0), a.error),
            3 => Mirrored::new(lazy.min(named)?.unsqueeze(named)?, extreme(-1.0).insert_axis(axis), a.error),
            4 if a.error == 0.0 => Mirrored::new(lazy.argmax(named)?, first(1.0), 0.0),
            5 if a.error == 0.0 => Mirrored::new(lazy.argmin(named)?, first(-1.0), 0.0),
            6 => {
                let powers = (&a.array - extreme(1.0).insert_axis(axis)).exp();
                let shares = &powers / powers.sum_axis(axis).insert_axis(axis);
                Mirrored::new(lazy.softmax(named)?, shares, 2.0 * summed + ROUNDING)
            }
            7 => Mirrored::new(
                lazy.slice(named, range.clone())?,
                a.array.slice_axis(axis, range.into()).to_owned(),
                a.error,
            ),
            8 => {
                let b = self.leaf(&resized)?;
                let b = Mirrored::new(b.lazy.cast(lazy.dtype()), b.array, 0.0);
                let joined = ndarray::concatenate(axis, &[a.array.view(), b.array.view(), a.array.view()])?;
                Mirrored::new(LazyTensor::concatenate([lazy, &b.lazy, lazy], named)?, joined, a.error)
            }
            9 => {
                let indices = ArrayD::from_shape_simple_fn(resized, || self.below(size) as i32);
                let picked = ArrayD::from_shape_fn(indices.raw_dim(), |mut at| {
                    at[place] = indices[&at] as usize;
                    a.array[at]
                });
                Mirrored::new(
                    lazy.gather(named, &LazyTensor::from_array(&indices, self.device)?)?,
                    picked,
                    a.error,
                )
            }
            10 => {
                let mut order = Vec::from_iter(0..dims.len());
                for axis in 0..dims.len() {
                    order.swap(axis, self.below(axis + 1));
                }
                let signed = Vec::from_iter(order.iter().map(|&axis| axis as isize));
                Mirrored::new(lazy.permute(&signed)?, a.array.clone().permuted_axes(order), a.error)
            }
            11 => {
                let shape = [dims[..place].iter().product(), size, dims[place + 1..].iter().product()];
                let shape = self.pick(&[
                    shape.to_vec(),
                    vec![shape[0] * size, shape[2]],
                    vec![size, shape[0] * shape[2]],
                ]);
                Mirrored::new(
                    lazy.reshape(Shape::try_from(&shape[..])?)?,
                    a.array.to_shape(shape)?.into_owned(),
                    a.error,
                )
            }
            12 if dims.len() > 1 => self.matmul(a)?,
            _ => return Ok(None),
        }))
    }

    /// Multiplies `a` by one matrix, or by one for each of its batch. They may be stored transposed.
    fn matmul(&mut self, a: &Mirrored) -> Result<Mirrored> {
        let (batch, &[rows, depth]) = a.array.shape().split_last_chunk().unwrap();
        let cols = 1 + self.below(5);
        let own = self.pick(&[batch, &[]]);
        let flip = self.below(2) == 0;
        let mut b = self.leaf(&[own, &if flip { [cols, depth] } else { [depth, cols] }].concat())?;
        if flip {
            b.lazy = b.lazy.transpose(-1, -2)?;
            b.array.swap_axes(own.len(), own.len() + 1);
        }
        let count = batch.iter().product();
        let right = b.array.broadcast([batch, &[depth, cols]].concat()).unwrap();
        let left = a.array.to_shape((count, rows, depth))?;
        let right = right.to_shape((count, depth, cols))?;
        let each = left.outer_iter().zip(right.outer_iter());
        let values = Vec::from_iter(each.flat_map(|(a, b)| {
            a.into_dimensionality::<Ix2>().unwrap().dot(&b).as_standard_layout().into_owned()
        }));
        let error = depth as f64 * b.largest() * (a.error + ROUNDING * a.largest());
        Ok(Mirrored::new(
            a.lazy.matmul(&b.lazy)?,
            ArrayD::from_shape_vec([batch, &[rows, cols]].concat(), values)?,
            error,
        ))
    }
}
