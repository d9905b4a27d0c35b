//! The comparison itself.

use anyhow::Result;
use mila_core::{DType, Random, Tensor};

use super::{Check, TOLERANCE};
use crate::Parameter;

/// A scalar function of some slots.
pub(super) trait Subject {
    /// Its value now.
    fn value(&mut self) -> Result<f64>;
    /// Adds its gradient to each slot's. `round` is 0 and then 1.
    fn add_gradients(&mut self, round: usize) -> Result<()>;
}

/// A step that straddles ReLU's kink or a top-k tie gives nonsense, so a bad result is tried again with a much
/// smaller one. A wrong gradient is wrong at both.
const STEPS: [f64; 2] = [1e-5, 1e-7];

pub(super) fn noise(like: &Parameter, random: Random, scale: f64, mean: f64) -> Result<Tensor> {
    let spec = like.spec();
    Tensor::from_fn(spec.shape, DType::F64, &spec.device, |i| mean + scale * random.normal(i as u64))
}

/// The gradient that each of the two rounds added to each slot.
fn analytic(subject: &mut dyn Subject, slots: &[(String, Parameter)]) -> Result<Vec<[Vec<f64>; 2]>> {
    for (name, slot) in slots {
        slot.set_grad(Some(noise(slot, Random::new(1).fork_named(name), 1.0, 0.0)?));
    }
    let read = || slots.iter().map(|(_, slot)| slot.grad_mut()?.to_vec::<f64>()).collect::<Result<Vec<_>>>();
    let mut totals = vec![read()?];
    for round in 0..2 {
        subject.add_gradients(round)?;
        totals.push(read()?);
    }
    let added = |slot: usize, round: usize| {
        totals[round + 1][slot]
            .iter()
            .zip(&totals[round][slot])
            .map(|(after, before)| after - before)
            .collect()
    };
    Ok((0..slots.len()).map(|slot| [added(slot, 0), added(slot, 1)]).collect())
}

fn numeric(
    subject: &mut dyn Subject,
    slot: &Parameter,
    values: &mut [f64],
    index: usize,
    step: f64,
) -> Result<f64> {
    let centre = values[index];
    let mut at = |offset: f64| {
        values[index] = centre + offset;
        slot.update(|tensor| tensor.write(values))
    };
    let above = at(step).and_then(|()| subject.value())?;
    let below = at(-step).and_then(|()| subject.value())?;
    at(0.0).map(|()| (above - below) / (2.0 * step))
}

pub(super) fn compare(name: &str, subject: &mut dyn Subject, slots: &[(String, Parameter)]) -> Result<Check> {
    let analytic = analytic(subject, slots)?;
    let claimed =
        analytic.iter().flat_map(|rounds| &rounds[0]).fold(0.0, |largest: f64, grad| largest.max(grad.abs()));
    let mut largest = 0f64;
    let mut worst = (-1.0, "");
    let mut elements = 0;
    for ((slot_name, slot), [first, second]) in slots.iter().zip(&analytic) {
        let mut values = slot.to_tensor()?.to_vec::<f64>()?;
        for (index, (first, second)) in first.iter().zip(second).enumerate() {
            let mut best = (f64::INFINITY, 0.0);
            for step in STEPS {
                let expected = numeric(subject, slot, &mut values, index, step)?;
                let errors = [first, second].map(|grad| (grad - expected).abs());
                // `max` would drop a NaN.
                if errors.iter().all(|&error| error < best.0) {
                    best = (errors[0].max(errors[1]), expected);
                }
                if best.0 <= TOLERANCE / 100.0 * claimed {
                    break;
                }
            }
            largest = largest.max(best.1.abs());
            elements += 1;
            if best.0 > worst.0 {
                worst = (best.0, slot_name);
            }
        }
    }
    let max_error = if largest > 0.0 { worst.0 / largest } else { f64::INFINITY };
    Ok(Check {
        name: name.into(),
        max_error,
        passed: max_error <= TOLERANCE,
        worst: worst.1.into(),
        elements,
    })
}
