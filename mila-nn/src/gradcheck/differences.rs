//! Comparing a backward pass's gradients with central differences.

use anyhow::Result;
use mila_core::{DType, Random, Tensor};

use super::{Check, TOLERANCE};
use crate::Parameter;

/// A scalar function of some parameters.
pub(super) trait Subject {
    /// The function's value at the parameters' present values.
    fn value(&mut self) -> Result<f64>;
    /// Adds the function's gradient to each parameter's. `round` is 0 and then 1.
    fn add_gradients(&mut self, round: usize) -> Result<()>;
}

/// A subject whose passes all start from the same buffers, though each may update them.
struct Rewound<'a> {
    subject: &'a mut dyn Subject,
    buffers: Vec<(&'a Parameter, Tensor)>,
}

impl Rewound<'_> {
    fn rewind(&self) -> Result<()> {
        self.buffers.iter().try_for_each(|(buffer, first)| buffer.update(|value| value.copy_from(first)))
    }
}

impl Subject for Rewound<'_> {
    fn value(&mut self) -> Result<f64> {
        self.rewind()?;
        self.subject.value()
    }

    fn add_gradients(&mut self, round: usize) -> Result<()> {
        self.rewind()?;
        self.subject.add_gradients(round)
    }
}

/// A step that straddles ReLU's kink or a top-k tie gives nonsense, so a bad result is tried again with a much
/// smaller one. A wrong gradient is wrong at both.
const STEPS: [f64; 2] = [1e-5, 1e-7];

/// Normal values of the shape of `like`, with standard deviation `scale`.
pub(super) fn noise(like: &Parameter, random: Random, scale: f64, mean: f64) -> Result<Tensor> {
    let spec = like.spec();
    Tensor::from_fn(spec.shape, DType::F64, &spec.device, |i| mean + scale * random.normal(i as u64))
}

/// The gradient that each of the two rounds added to each parameter.
fn analytic(subject: &mut dyn Subject, parameters: &[(String, Parameter)]) -> Result<Vec<[Vec<f64>; 2]>> {
    for (name, parameter) in parameters {
        parameter.set_grad(Some(noise(parameter, Random::new(1).fork_named(name), 1.0, 0.0)?));
    }
    let read = || {
        parameters
            .iter()
            .map(|(_, parameter)| parameter.grad_mut()?.to_vec::<f64>())
            .collect::<Result<Vec<_>>>()
    };
    let mut totals = vec![read()?];
    for round in 0..2 {
        subject.add_gradients(round)?;
        totals.push(read()?);
    }
    let added = |parameter: usize, round: usize| {
        totals[round + 1][parameter]
            .iter()
            .zip(&totals[round][parameter])
            .map(|(after, before)| after - before)
            .collect()
    };
    Ok((0..parameters.len()).map(|parameter| [added(parameter, 0), added(parameter, 1)]).collect())
}

/// The central difference for the element at `index`. `values` are those of `parameter`, and are left as they were.
fn numeric(
    subject: &mut dyn Subject,
    parameter: &Parameter,
    values: &mut [f64],
    index: usize,
    step: f64,
) -> Result<f64> {
    let centre = values[index];
    let mut move_by = |offset: f64| {
        values[index] = centre + offset;
        parameter.update(|tensor| tensor.write(values))
    };
    move_by(step)?;
    let above = subject.value()?;
    move_by(-step)?;
    let below = subject.value()?;
    move_by(0.0)?;
    Ok((above - below) / (2.0 * step))
}

/// Checks every element of every one of `parameters`, at the present values of `buffers`.
pub(super) fn compare(
    name: &str,
    subject: &mut dyn Subject,
    parameters: &[(String, Parameter)],
    buffers: &[(String, Parameter)],
) -> Result<Check> {
    let updated = buffers.iter().filter(|(_, buffer)| buffer.is_statistic());
    let buffers = updated.map(|(_, buffer)| Ok((buffer, buffer.to_tensor()?))).collect::<Result<_>>()?;
    let subject = &mut Rewound { subject, buffers };
    let analytic = analytic(subject, parameters)?;
    let claimed =
        analytic.iter().flat_map(|rounds| &rounds[0]).fold(0.0, |largest: f64, grad| largest.max(grad.abs()));
    let mut largest = 0f64;
    let mut worst_error = -1.0;
    let mut worst_name = "";
    let mut elements = 0;
    for ((parameter_name, parameter), [first, second]) in parameters.iter().zip(&analytic) {
        let mut values = parameter.to_tensor()?.to_vec::<f64>()?;
        for (index, (first, second)) in first.iter().zip(second).enumerate() {
            let mut best_error = f64::INFINITY;
            let mut best_estimate = 0f64;
            for step in STEPS {
                let expected = numeric(subject, parameter, &mut values, index, step)?;
                let errors = [first, second].map(|grad| (grad - expected).abs());
                // `max` would drop a NaN.
                if errors.iter().all(|&error| error < best_error) {
                    best_error = errors[0].max(errors[1]);
                    best_estimate = expected;
                }
                if best_error <= TOLERANCE / 100.0 * claimed {
                    break;
                }
            }
            largest = largest.max(best_estimate.abs());
            elements += 1;
            if best_error > worst_error {
                worst_error = best_error;
                worst_name = parameter_name;
            }
        }
    }
    let max_error = if largest > 0.0 { worst_error / largest } else { f64::INFINITY };
    Ok(Check {
        name: name.into(),
        max_error,
        passed: max_error <= TOLERANCE,
        worst: worst_name.into(),
        elements,
    })
}
