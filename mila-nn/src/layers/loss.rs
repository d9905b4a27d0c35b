//! Losses for models other than [`Model`](crate::Model), which has its own fused with its head.

use anyhow::{Context, Result, ensure};
use mila_core::ops::{Dispatch, LossSpec, Op};
use mila_core::{DType, Device, Gradient, Shape, Tensor};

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
    /// Writes the mean loss to `output`.
    ///
    /// # Shapes
    ///
    /// `output` is `[1]`. Each loss gives the shapes of its `input` and its `targets`.
    fn forward(&mut self, input: &Tensor, targets: &Tensor, output: &mut Tensor) -> Result<()>;

    /// Writes or adds the mean loss's gradient to `input_grad`. It needs no `forward` before it.
    fn backward(&mut self, input: &Tensor, targets: &Tensor, input_grad: Gradient<'_>) -> Result<()>;
}

fn expect_targets(spec: LossSpec, input: &Tensor, targets: &Tensor) -> Result<()> {
    let (shape, dtype) = match spec {
        LossSpec::SquaredError => (input.shape(), input.dtype()),
        LossSpec::CrossEntropy => {
            (Shape::try_from(input.shape().split_last().context("the input is a scalar")?.1)?, DType::I32)
        }
    };
    let fitting = targets.shape() == shape && targets.dtype() == dtype;
    ensure!(
        fitting && targets.device().shares_memory_with(input.device()),
        "{:?}: {input:?} needs targets of {dtype} {shape} beside it, got {targets:?}",
        spec.kind()
    );
    Ok(())
}

macro_rules! losses {
    ($($(#[$doc:meta])* $name:ident = $spec:expr;)*) => {$(
        super::functions::one_operation!($(#[$doc])* $name: LossSpec = $spec);

        impl Loss for $name {
            fn forward(&mut self, input: &Tensor, targets: &Tensor, output: &mut Tensor) -> Result<()> {
                expect_targets(self.op.spec, input, targets)?;
                self.op.forward(input, output)?.forward(input, targets, output)
            }

            fn backward(&mut self, input: &Tensor, targets: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
                expect_targets(self.op.spec, input, targets)?;
                self.op.ready(input)?.0.backward(input, targets, input_grad)
            }
        }
    )*};
}

losses! {
    /// The mean of `(input - target)^2` over all elements.
    ///
    /// # Shapes
    ///
    /// - input: any
    /// - targets: the input's shape and dtype
    /// - output: `[1]`
    MseLoss = LossSpec::SquaredError;
    /// The mean of `-ln softmax(logits)[target]`. A negative target is not scored, and with none scored the loss is 0.
    ///
    /// # Shapes
    ///
    /// - input: logits of `[.., classes]`
    /// - targets: i32 classes of `[..]`
    /// - output: `[1]`
    CrossEntropyLoss = LossSpec::CrossEntropy;
}
