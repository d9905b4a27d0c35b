//! An activation function on its own.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{ActivationOp, ActivationSpec};
use mila_core::{Gradient, Shape, Tensor};

use super::epilogue::{Activate, Finish, Finishers};
use crate::gpu::Gpu;

pub struct Activation {
    gpu: Gpu,
    finishers: Finishers,
    activate: Activate,
    fan: usize,
}

impl Activation {
    pub fn new(gpu: Gpu, spec: &ActivationSpec, input: Shape, _: &mut Workspace) -> Result<Self> {
        // It takes any width, not only the one that it is built for.
        let finishers = Finishers::new(&gpu, &[input.width() / spec.fan(), 1])?;
        Ok(Self { gpu, finishers, activate: Activate::new(*spec)?, fan: spec.fan() })
    }
}

impl ActivationOp for Activation {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let shape = input.shape();
        let activated = gpu.write(output, shape.elements() / self.fan)?;
        let finish = Finish { activated, activate: self.activate, ..Finish::default() };
        self.finishers.finish(
            &gpu.turn()?,
            gpu.read(input, shape.elements())?,
            finish,
            shape.rows(),
            shape.width(),
        )
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let gpu = &self.gpu;
        let shape = input.shape();
        let rows = shape.rows();
        let width = shape.width() / self.fan;
        self.finishers.backward(
            &gpu.turn()?,
            (self.activate, gpu.read(input, shape.elements())?),
            (gpu.read(output_grad, rows * width)?, width),
            gpu.deliver(input_grad, shape)?,
            [rows, width],
        )
    }
}
