//! What a probe makes its inputs with, and leaves its results in.

use std::cell::Cell;

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{Op, Spec};
use mila_core::{DType, Device, Mode, Random, Shape, Tensor};

pub struct Rig {
    pub device: Device,
    pub dtype: DType,
    pub results: Vec<Vec<f32>>,
    /// How many tensors were made. It seeds the next one, so that both runs of a probe get the same values.
    made: Cell<u64>,
}

impl Rig {
    pub fn new(device: Device, dtype: DType) -> Self {
        Self { device, dtype, results: Vec::new(), made: Cell::new(0) }
    }

    fn random(&self) -> Random {
        Random::new(self.made.replace(self.made.get() + 1))
    }

    fn noise(&self, shape: impl Into<Shape>, dtype: DType, scale: f64) -> Result<Tensor> {
        let random = self.random();
        Tensor::from_fn(shape, dtype, &self.device, |i| scale * random.normal(i as u64))
    }

    /// Activations, or an output that starts out wrong.
    pub fn values(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.noise(shape, self.dtype, 1.0)
    }

    /// Weights in the activations' type.
    pub fn weights(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.noise(shape, self.dtype, 0.25)
    }

    /// A parameter or its gradient, in f32.
    pub fn master(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.noise(shape, DType::F32, 0.25)
    }

    pub fn ids(&self, shape: impl Into<Shape>, bound: u64) -> Result<Tensor> {
        let random = self.random();
        Tensor::from_fn(shape, DType::I32, &self.device, |i| random.below(i as u64, bound) as f64)
    }

    pub fn build<S: Spec>(&self, spec: S, input: &Tensor, mode: Mode) -> Result<Op<S>> {
        let mut op = Op::new(spec);
        self.build_together(mode, |workspace| op.build(input.shape(), workspace))?;
        Ok(op)
    }

    /// Lets `build` put operations on one workspace.
    pub fn build_together(
        &self,
        mode: Mode,
        build: impl FnOnce(&mut Workspace) -> Result<Shape>,
    ) -> Result<()> {
        let mut workspace = Workspace::new(&self.device, self.dtype, mode, true);
        build(&mut workspace)?;
        workspace.finish(true).map(drop)
    }

    pub fn record(&mut self, tensors: &[&Tensor]) -> Result<()> {
        for tensor in tensors {
            self.results.push(tensor.to_vec()?);
        }
        Ok(())
    }
}
