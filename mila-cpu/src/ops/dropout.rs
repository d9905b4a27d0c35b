//! Dropout with counter-based random draws, so that no mask is stored.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{DropoutOp, DropoutSpec};
use mila_core::{Element, Gradient, Random, Shape, Tensor};

use crate::engine::{Engine, Runs};
use crate::simd::Simd;

pub struct Dropout<S> {
    engine: Engine<S>,
    rate: f64,
}

impl<S: Simd> Dropout<S> {
    pub fn new(engine: Engine<S>, spec: &DropoutSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { engine, rate: spec.rate })
    }
}

impl<S: Simd> DropoutOp for Dropout<S> {
    fn apply(&mut self, input: &Tensor, random: Random, first: u64, output: Gradient<'_>) -> Result<()> {
        let (output, add) = output.open(input.shape())?;
        let input = input.as_slice::<S::T>()?;
        let rate = self.rate;
        let dropped = S::T::from_f64(0.0);
        let kept = S::T::from_f64(1.0 / (1.0 - rate));
        self.engine.split(
            &mut Runs::new(output.as_output_slice::<S::T>()?),
            #[inline(always)]
            |(range, run)| {
                for ((to, &from), at) in run.iter_mut().zip(&input[range.clone()]).zip(range) {
                    let factor =
                        if random.uniform(first.wrapping_add(at as u64)) < rate { dropped } else { kept };
                    *to = if add { *to + from * factor } else { from * factor };
                }
            },
        );
        Ok(())
    }
}
