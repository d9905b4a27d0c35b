//! An activation function on its own.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{ActivationOp, ActivationSpec};
use mila_core::{Gradient, Shape, Tensor};

use super::epilogue::{Activate, ActivationBackward, EpilogueArguments, EpilogueKernels};
use crate::gpu::{Gpu, Stored};

pub struct Activation {
    gpu: Gpu,
    epilogue_kernels: EpilogueKernels,
    activate: Activate,
    /// The input's width over the output's: 2 with a gate, and otherwise 1.
    fan: usize,
}

impl Activation {
    pub fn new(gpu: Gpu, spec: &ActivationSpec, input: Shape, _: &mut Workspace) -> Result<Self> {
        // The width of 1 loads the plain kernels too, since the input may be narrower than at `build`.
        let epilogue_kernels = EpilogueKernels::new(&gpu, &[input.width() / spec.fan(), 1])?;
        Ok(Self { gpu, epilogue_kernels, activate: Activate::new(*spec)?, fan: spec.fan() })
    }
}

impl ActivationOp for Activation {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let shape = input.shape();
        let activated = gpu.write(output, shape.elements() / self.fan)?;
        let epilogue =
            EpilogueArguments { activated, activate: self.activate, ..EpilogueArguments::default() };
        self.epilogue_kernels.forward(
            &gpu.turn()?,
            gpu.read(input, shape.elements())?,
            epilogue,
            shape.rows(),
            shape.width(),
        )
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let gpu = &self.gpu;
        let shape = input.shape();
        let rows = shape.rows();
        let width = shape.width() / self.fan;
        let (input_grad, add) = gpu.deliver(input_grad, shape)?;
        let tensors = ActivationBackward {
            activate: self.activate,
            input: gpu.read(input, shape.elements())?,
            output_grad: gpu.read(output_grad, rows * width)?,
            stride: width,
            input_grad,
            add: add.into(),
            bias: Stored::default(),
        };
        self.epilogue_kernels.backward(&gpu.turn()?, tensors, None, rows, width)
    }
}
