//! Random graphs of lazy tensors, each beside the same steps in `ndarray`. Handles are realized, assigned to and
//! dropped along the way, which must change no value.

mod axes;
mod edges;
mod elementwise;

pub use edges::{check_extremes, check_long};
use mila::lazy::{LazyTensor, realize_many};
use mila::{DType, Device, Random, Result, Shape, Tensor, bf16, f16};
use ndarray::{ArrayD, Axis, Dimension, Slice, Zip};

/// Generous for one rounding in f32, or for one of its functions.
const ROUNDING: f64 = 1e-6;

/// A lazy tensor, and the same values as `ndarray` computed them.
#[derive(Clone)]
struct Mirrored {
    lazy: LazyTensor,
    array: ArrayD<f64>,
    /// How far the two may be apart. Steps that jump or magnify are taken only where it is 0.
    error: f64,
}

impl Mirrored {
    fn new(lazy: LazyTensor, array: ArrayD<f64>, error: f64) -> Self {
        let round = |x: f64| match lazy.dtype() {
            DType::I32 => x.trunc(),
            DType::F32 => f64::from(x as f32),
            DType::BF16 => bf16::from_f32(x as f32).into(),
            DType::F16 => f16::from_f32(x as f32).into(),
            _ => x,
        };
        let value = Self { array: array.mapv(round), lazy, error };
        Self { error: if error > 0.0 { error + ROUNDING * value.largest() } else { 0.0 }, ..value }
    }

    fn largest(&self) -> f64 {
        self.array.fold(0.0, |largest, x| x.abs().max(largest))
    }

    fn check(&self, label: &str) -> Result<()> {
        let got = self.lazy.to_array::<f64>()?;
        assert_eq!(got.shape(), self.array.shape(), "{label}");
        let close = Zip::from(&got).and(&self.array).all(|got, want| (got - want).abs() <= self.error);
        assert!(close, "{label}: {:?} is {got}, not within {} of {}", self.lazy, self.error, self.array);
        Ok(())
    }
}

struct Maker<'a> {
    random: Random,
    draws: u64,
    device: &'a Device,
    dtypes: &'a [DType],
    pool: Vec<Mirrored>,
}

impl Maker<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.draws += 1;
        self.random.below(self.draws, bound as u64) as usize
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Quarters from -3 to 3, which every float type holds.
    fn leaf(&mut self, dims: &[usize]) -> Result<Mirrored> {
        let dtype = self.pick(self.dtypes);
        let array = ArrayD::from_shape_simple_fn(dims, || self.below(25) as f64 / 4.0 - 3.0);
        let tensor =
            Tensor::from_fn(Shape::try_from(dims)?, dtype, self.device, |i| array.as_slice().unwrap()[i])?;
        Ok(Mirrored::new(tensor.into(), array, 0.0))
    }

    /// One that broadcasts to `dims`: often from the pool, so that the graph is not a tree.
    fn partner(&mut self, dims: &[usize]) -> Result<Mirrored> {
        let fitting =
            Vec::from_iter(self.pool.iter().filter(|value| value.array.broadcast(dims).is_some()).cloned());
        if !fitting.is_empty() && self.below(3) > 0 {
            return Ok(self.pick(&fitting));
        }
        let own = Vec::from_iter(
            dims[self.below(dims.len() + 1) / 2..].iter().map(|&dim| self.pick(&[dim, dim, 1])),
        );
        self.leaf(&own)
    }

    fn selection(&mut self, a: &Mirrored) -> Result<Option<Mirrored>> {
        let mask = self.partner(a.array.shape())?;
        let spread = mask.array.broadcast(a.array.raw_dim()).unwrap();
        let size = self.pick(&[None, Some(1), Some(9)]);
        let chosen =
            Vec::from_iter(spread.indexed_iter().filter(|(_, mask)| **mask != 0.0).map(|(at, _)| at));
        let length = size.unwrap_or(chosen.len());
        let rank = a.array.ndim();
        Ok(Some(match self.below(2) {
            _ if mask.error > 0.0 => return Ok(None),
            0 => {
                let values = ArrayD::from_shape_fn(&[length][..], |at| {
                    chosen.get(at[0]).map_or(7.0, |at| a.array[at])
                });
                Mirrored::new(a.lazy.masked_select(&mask.lazy, size, 7.0)?, values, a.error)
            }
            _ => {
                let index = |at: &[usize]| chosen.get(at[0]).map_or(-2.0, |chosen| chosen[at[1]] as f64);
                let indices = ArrayD::from_shape_fn(&[length, rank][..], |at| index(at.slice()));
                Mirrored::new(mask.lazy.broadcast(a.lazy.shape())?.nonzero(size, -2)?, indices, 0.0)
            }
        }))
    }

    fn assignment(&mut self, mut a: Mirrored) -> Result<Mirrored> {
        let mut dims = a.array.shape().to_vec();
        let whole = self.below(2) == 0;
        let place = self.below(dims.len());
        let start = if whole { 0 } else { self.below(dims[place]) };
        dims[place] -= start;
        let b = self.partner(&dims)?;
        let b = if b.error > 0.0 && a.lazy.dtype() != b.lazy.dtype() { self.leaf(&dims)? } else { b };
        if whole {
            a.lazy.assign(&b.lazy)?
        } else {
            a.lazy.assign_slice(place as isize, start.., &b.lazy)?
        };
        a.array.slice_axis_mut(Axis(place), Slice::from(start..)).assign(&b.array);
        Ok(Mirrored::new(a.lazy, a.array, a.error + b.error))
    }

    fn step(&mut self, label: &str) -> Result<()> {
        let place = self.below(self.pool.len());
        let a = if self.pool.len() > 1 && self.below(2) == 0 {
            self.pool.remove(place)
        } else {
            self.pool[place].clone()
        };
        let made = match self.below(12) {
            0 => {
                a.check(label)?;
                Some(a)
            }
            1 => self.selection(&a)?,
            2 if a.array.ndim() > 0 => Some(self.assignment(a)?),
            3..7 if a.array.ndim() > 0 => self.along_an_axis(&a)?,
            _ => self.elementwise(&a)?,
        };
        // The extremes have a table of their own.
        let tame =
            |value: &Mirrored| value.array.iter().all(|x| x.abs() < 1e3 && (*x == 0.0 || x.abs() > 1e-20));
        match made.filter(|value| tame(value) && value.error < 1e-2 && value.array.len() < 2000) {
            Some(empty) if empty.array.is_empty() => empty.check(label)?,
            made => self.pool.extend(made),
        }
        Ok(())
    }
}

/// Checks one graph for each seed, with leaves of these types.
pub fn check(seeds: std::ops::Range<u64>, dtypes: &[DType], device: &Device) -> Result<()> {
    for seed in seeds {
        let mut maker = Maker { random: Random::new(seed), draws: 0, device, dtypes, pool: Vec::new() };
        let label = format!("seed {seed}");
        for _ in 0..2 {
            let dims = Vec::from_iter((0..1 + maker.below(4)).map(|_| maker.pick(&[1, 2, 3, 5, 7])));
            let leaf = maker.leaf(&dims)?;
            maker.pool.push(leaf);
        }
        for _ in 0..40 {
            maker.step(&label)?;
        }
        realize_many(maker.pool.iter().step_by(2).map(|value| &value.lazy))?;
        while let Some(value) = maker.pool.pop() {
            value.check(&label)?;
        }
    }
    Ok(())
}
