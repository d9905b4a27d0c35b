//! The trait of losses for models other than [`Model`](crate::Model), which has its own fused with its head.

use anyhow::{Result, bail};
use mila_core::{Gradient, Tensor};

use crate::Module;

/// A module that scores predictions against targets. Build it for the largest predictions.
///
/// ```
/// use mila::nn::MseLoss;
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let mut loss = MseLoss::new(&device);
/// let mut mean = loss.build([2])?.new_output()?;
/// let predictions = Tensor::from_slice(&[1f32, 5.0], [2], &device)?;
/// loss.forward(&predictions, &Tensor::from_slice(&[1f32, 3.0], [2], &device)?, &mut mean)?;
/// assert_eq!(mean.to_vec::<f32>()?, [2.0]);
/// # Ok::<(), mila::Error>(())
/// ```
pub trait Loss: Module {
    /// Writes the loss to `output`.
    ///
    /// # Shapes
    ///
    /// `output` is `[1]`, unless the reduction is `none`. Each loss gives the shapes of its `input` and its `targets`.
    fn forward(&mut self, input: &Tensor, targets: &Tensor, output: &mut Tensor) -> Result<()>;

    /// Writes or adds the gradient of the output's sum to `input_grad`. It needs no `forward` before it.
    fn backward(&mut self, input: &Tensor, targets: &Tensor, input_grad: Gradient<'_>) -> Result<()>;

    /// Like `backward`, for the sum of the output times `weights`, which have its shape. Every loss that is made from a
    /// config has it.
    fn backward_weighted(
        &mut self,
        input: &Tensor,
        targets: &Tensor,
        weights: &Tensor,
        input_grad: Gradient<'_>,
    ) -> Result<()> {
        let _ = (input, targets, weights, input_grad);
        bail!(
            "this loss takes no weights; make it from a config with `declare`, or scale the gradient of `backward`"
        )
    }
}
