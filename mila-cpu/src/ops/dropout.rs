//! Dropout with counter-based random draws, so that no mask is stored.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{DropoutOp, DropoutSpec, MaskDraws};
use mila_core::{Element, Gradient, Shape, Tensor};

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
    fn apply(&mut self, input: &Tensor, draws: MaskDraws, output: Gradient<'_>) -> Result<()> {
        let (output, add) = output.open(input.shape())?;
        let input = input.as_slice::<S::T>()?;
        let rate = self.rate;
        let dropped = S::T::from_f64(0.0);
        let kept = S::T::from_f64(1.0 / (1.0 - rate));
        self.engine.split(
            &mut Runs::new(output.as_output_slice::<S::T>()?),
            #[inline(always)]
            |(range, run)| {
                // Counters are consecutive within a sequence.
                let mut start = range.start;
                while start < range.end {
                    let end = range.end.min((start + 1).next_multiple_of(draws.sequence_len));
                    let first = draws.counter(start);
                    let outputs = &mut run[start - range.start..end - range.start];
                    for ((to, &from), at) in outputs.iter_mut().zip(&input[start..end]).zip(0..) {
                        let factor =
                            if draws.random.uniform(first.wrapping_add(at)) < rate { dropped } else { kept };
                        *to = if add { *to + from * factor } else { from * factor };
                    }
                    start = end;
                }
            },
        );
        Ok(())
    }
}
