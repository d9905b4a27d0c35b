//! The Hessian of one matrix's rounding: a weighted sum of its inputs' outer products.

use anyhow::Result;
use mila_core::lazy::LazyTensor;
use mila_core::{DType, Device, Tensor};

/// How far the correlations are shrunk: always, and for each column that a token has to speak for.
const LEAST_SHRINKAGE: f64 = 0.01;
const SHRINKAGE_PER_COLUMN: f64 = 0.1;
/// The share of a usual column's weight that every column gets. One that this text never uses may matter in another.
const FLOOR: f64 = 0.01;

pub(super) struct Hessian {
    /// `[cols, cols]`, on the model's device.
    sum: Tensor,
    /// The sum of the tokens' weights, and of their squares.
    weights: f64,
    squares: f64,
}

impl Hessian {
    pub fn new(cols: usize, device: &Device) -> Result<Self> {
        Ok(Self { sum: Tensor::zeros([cols, cols], DType::F32, device)?, weights: 0.0, squares: 0.0 })
    }

    /// Adds `inputs` of `[.., cols]`, with a weight for each.
    pub fn add(&mut self, inputs: Tensor, weights: &[f32]) -> Result<()> {
        let cols = inputs.shape().width();
        let roots = Vec::from_iter(weights.iter().map(|weight| weight.sqrt()));
        let roots = LazyTensor::from_slice(&roots, [weights.len(), 1], inputs.device())?;
        let scaled =
            LazyTensor::from((LazyTensor::from(inputs).reshape([weights.len(), cols])? * roots)?.realize()?);
        self.sum.add_scaled(&scaled.transpose(0, 1)?.matmul(&scaled)?.realize()?, 1.0)?;
        for &weight in weights {
            self.weights += f64::from(weight);
            self.squares += f64::from(weight).powi(2);
        }
        Ok(())
    }

    /// The sum on `host`, made positive definite and scaled to a mean diagonal of 1, and the factor that undoes the scaling.
    ///
    /// It is shrunk towards its diagonal, the more the fewer tokens it has for each column, so that the rounding does
    /// not rely on correlations that only this text has.
    pub fn finish(self, host: &Device) -> Result<(Tensor, f64)> {
        let cols = self.sum.shape().width();
        let mut values = self.sum.to_vec::<f32>()?;
        let mut diagonal = Vec::from_iter(values.iter().copied().step_by(cols + 1).map(f64::from));
        let mean = diagonal.iter().sum::<f64>() / cols as f64;
        if !mean.is_normal() {
            let identity =
                Tensor::from_fn([cols, cols], DType::F32, host, |at| f64::from(at / cols == at % cols));
            return Ok((identity?, 0.0));
        }
        let tokens = self.weights.powi(2) / self.squares;
        let shrinkage = LEAST_SHRINKAGE + SHRINKAGE_PER_COLUMN * cols as f64 / tokens;
        diagonal.sort_by(f64::total_cmp);
        // A few huge columns can make the mean far from usual.
        let floor = FLOOR * diagonal[cols / 2].max(1e-4 * mean);
        for (at, value) in values.iter_mut().enumerate() {
            let own = f64::from(*value);
            *value =
                (if at / cols == at % cols { own + floor } else { own / (1.0 + shrinkage) } / mean) as f32;
        }
        Ok((Tensor::from_slice(&values, [cols, cols], host)?, mean))
    }
}
