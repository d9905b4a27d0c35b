//! The two losses that have a fused operation for their plain form, and a formula for all others.

use anyhow::{Context, Result, ensure};
use mila_core::ops::{Dispatch, LossSpec, Op};
use mila_core::{DType, Device, Gradient, Shape, Tensor};

use super::{CrossEntropyLossConfig, LossConfig, formulas};
use crate::{Component, Loss, Module, Planner, TracedLoss, Visitor};

#[derive(Clone, Module)]
#[module(chain(op))]
struct Fused {
    device: Device,
    op: Op<LossSpec>,
}

impl Fused {
    fn expect_targets(&self, input: &Tensor, targets: &Tensor) -> Result<()> {
        let (shape, dtype) = match self.op.spec {
            LossSpec::SquaredError => (input.shape(), input.dtype()),
            LossSpec::CrossEntropy => {
                (Shape::try_from(input.shape().split_last().context("the input is a scalar")?.1)?, DType::I32)
            }
        };
        let fitting = targets.shape() == shape && targets.dtype() == dtype;
        ensure!(
            fitting && targets.device().shares_memory_with(input.device()),
            "{:?}: {input:?} needs targets of {dtype} {shape} beside it, got {targets:?}",
            self.op.spec.kind()
        );
        Ok(())
    }
}

impl Loss for Fused {
    fn forward(&mut self, input: &Tensor, targets: &Tensor, output: &mut Tensor) -> Result<()> {
        self.expect_targets(input, targets)?;
        self.op.forward(input, output)?.forward(input, targets, output)
    }

    fn backward(&mut self, input: &Tensor, targets: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        self.expect_targets(input, targets)?;
        self.op.ready(input)?.0.backward(input, targets, input_grad)
    }
}

#[derive(Clone)]
enum Form<T> {
    Fused(Fused),
    Traced(T),
}

impl<T: Loss> Form<T> {
    fn get(&self) -> &dyn Loss {
        match self {
            Self::Fused(loss) => loss,
            Self::Traced(loss) => loss,
        }
    }

    fn get_mut(&mut self) -> &mut dyn Loss {
        match self {
            Self::Fused(loss) => loss,
            Self::Traced(loss) => loss,
        }
    }
}

macro_rules! fused_losses {
    ($($(#[$doc:meta])* $name:ident($config:ident) as $kind:literal = $spec:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $name(Form<TracedLoss<formulas::$name>>);

        impl $name {
            /// The plain mean, fused. It runs on `device`, unless the tree around it has tensors elsewhere.
            pub fn new(device: &Device) -> Self {
                Self(Form::Fused(Fused { device: device.clone(), op: Op::new($spec) }))
            }
        }

        impl Component for $name {
            type Config = $config;

            fn declare(config: $config, device: &Device) -> Result<Self> {
                Ok(Self(Form::Traced(TracedLoss::declare(config, device)?)))
            }
        }

        impl Module for $name {
            fn kind(&self) -> &'static str {
                $kind
            }

            fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
                self.0.get().visit(visitor);
            }

            fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
                self.0.get_mut().plan(input, planner)
            }
        }

        impl Loss for $name {
            fn forward(&mut self, input: &Tensor, targets: &Tensor, output: &mut Tensor) -> Result<()> {
                self.0.get_mut().forward(input, targets, output)
            }

            fn backward(&mut self, input: &Tensor, targets: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
                self.0.get_mut().backward(input, targets, input_grad)
            }

            fn backward_weighted(
                &mut self,
                input: &Tensor,
                targets: &Tensor,
                weights: &Tensor,
                input_grad: Gradient<'_>,
            ) -> Result<()> {
                self.0.get_mut().backward_weighted(input, targets, weights, input_grad)
            }
        }

        crate::tree::debug_as_tree!($name);
    )*};
}

fused_losses! {
    /// The mean of `(input - target)^2` over all elements. For another reduction, `declare` one from a config.
    ///
    /// # Shapes
    ///
    /// - input: any
    /// - targets: the input's shape and dtype
    /// - output: `[1]`
    MseLoss(LossConfig) as "mse_loss" = LossSpec::SquaredError;
    /// The mean of `-ln softmax(logits)[target]`. A negative target is not scored, and with none scored the loss is 0.
    ///
    /// `declare` gives PyTorch's instead, from a config: [`formulas::CrossEntropyLoss`], with the classes along axis 1.
    ///
    /// # Shapes
    ///
    /// - input: logits of `[.., classes]`
    /// - targets: i32 classes of `[..]`
    /// - output: `[1]`
    CrossEntropyLoss(CrossEntropyLossConfig) as "cross_entropy_loss" = LossSpec::CrossEntropy;
}
