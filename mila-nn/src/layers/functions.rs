//! Layers that are one fixed function, with neither settings nor tensors.

use anyhow::Result;
use mila_core::ops::{ActivationSpec, Op, SoftmaxSpec};
use mila_core::{ActivationFunction, Device, Gradient, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::derive_support::DerivedConfig;
use crate::{Component, Layer, Module, Site};

/// The config of a component that has no settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoSettings {}

impl DerivedConfig for NoSettings {
    fn inherit(&mut self, _: &Site) {}

    fn shrink(&mut self) {}
}

/// Declares a module that holds one operation and nothing else.
macro_rules! one_operation {
    ($(#[$doc:meta])* $name:ident: $spec:ty = $value:expr) => {
        $(#[$doc])*
        #[derive(Clone, Module)]
        #[module(chain(op))]
        pub struct $name {
            device: Device,
            op: Op<$spec>,
        }

        impl $name {
            /// It runs on `device`, unless the tree around it has tensors elsewhere.
            pub fn new(device: &Device) -> Self {
                Self { device: device.clone(), op: Op::new($value) }
            }
        }
    };
}

/// Declares layers that are one operation, from the input to the output.
macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident = $spec:ident $settings:tt;)*) => {$(
        one_operation! {
            $(#[$doc])*
            ///
            /// # Shapes
            ///
            /// - input: `[.., width]`
            /// - output: the same
            $name: $spec = $spec $settings
        }

        impl Component for $name {
            type Config = NoSettings;

            fn declare(_: NoSettings, device: &Device) -> Result<Self> {
                Ok(Self::new(device))
            }
        }

        impl Layer for $name {
            fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
                self.op.forward(input, output)?.forward(input, output)
            }

            fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
                self.op.backward(input, output_grad)?.backward(input, output_grad, input_grad)
            }

            super::positionless!();
        }
    )*};
}

functions! {
    /// `exp(x) / sum(exp(x))`, over the last dimension.
    Softmax = SoftmaxSpec { log: false };
    /// `x - ln sum(exp(x))`, over the last dimension.
    LogSoftmax = SoftmaxSpec { log: true };
    /// `1 / (1 + exp(-x))`, of each element.
    Sigmoid = ActivationSpec { function: ActivationFunction::Sigmoid, gated: false };
    /// The hyperbolic tangent of each element.
    Tanh = ActivationSpec { function: ActivationFunction::Tanh, gated: false };
}
