//! The buffers that forward passes change, such as a batch norm's running mean.
//!
//! A step that fails must leave them as they were, and after one that does not, all ranks must have the same values. Only
//! then does a checkpoint resume to the same bits.

use anyhow::Result;
use mila_core::{Element, Tensor, with_element};
use mila_nn::{Depth, Module, ModuleExt, Parameter};

use super::ranks::{Ranks, Totals};

#[derive(Default)]
pub(super) struct Statistics {
    /// Each buffer, with its value before the current step.
    buffers: Vec<(Parameter, Tensor)>,
    totals: Totals,
}

impl Statistics {
    /// Those of a module that is built for training.
    pub fn of(module: &dyn Module) -> Result<Self> {
        let mut statistics = Self::default();
        for (_, buffer) in
            module.named_buffers(Depth::All).into_iter().filter(|(_, buffer)| buffer.is_statistic())
        {
            let spec = buffer.spec();
            statistics.buffers.push((buffer, Tensor::zeros(spec.shape, spec.dtype, &spec.device)?));
        }
        Ok(statistics)
    }

    pub fn remember(&mut self) -> Result<()> {
        self.buffers.iter_mut().try_for_each(|(buffer, before)| before.copy_from(&buffer.dense()?))
    }

    pub fn restore(&self) -> Result<()> {
        self.buffers.iter().try_for_each(|(buffer, before)| buffer.update(|value| value.copy_from(before)))
    }

    /// Gives every rank the mean of all ranks' values. Integers are rounded towards zero.
    pub fn average(&mut self, ranks: &Ranks) -> Result<()> {
        for (buffer, before) in self.buffers.iter().filter(|_| ranks.count() > 1) {
            with_element!(before.dtype(), T => average::<T>(buffer, ranks, &mut self.totals))?;
        }
        Ok(())
    }
}

fn average<T: Element>(buffer: &Parameter, ranks: &Ranks, totals: &mut Totals) -> Result<()> {
    let sums =
        buffer.dense()?.read_with(|own: &[T]| totals.sum(ranks, own.iter().map(|value| value.into_f64())))?;
    buffer.update(|tensor| {
        tensor.write_with(|values: &mut [T]| {
            for (value, sum) in values.iter_mut().zip(sums) {
                *value = T::from_f64(sum / ranks.count() as f64);
            }
            Ok(())
        })
    })
}
