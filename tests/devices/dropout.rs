//! Dropout under a trainer, on batches that are narrower than the build.

use std::sync::Arc;

use mila::nn::{Dropout, DropoutConfig};
use mila::prelude::*;

use crate::support::{Place, Results, disagreements, in_each_dtype, result};

fn run(place: &Place, length: usize) -> mila::Result<Results> {
    let mut dropout = Dropout::new(DropoutConfig::new(0.3), &place.device)?;
    let build = Build::training([3, 19, 5]).seed(1).dropout_position(Arc::new(7.into()));
    dropout.build(place.build(build))?;
    let shape = [3, length, 5];
    let input = place.values(shape, "input")?;
    let mut output = place.poison(shape)?;
    let mut input_grad = place.poison(shape)?;
    dropout.forward(&input, &mut output)?;
    dropout.backward(&input, &place.values(shape, "grad")?, Gradient::Overwrite(&mut input_grad))?;
    Ok(vec![result("output", &output), result("input_grad", &input_grad)])
}

in_each_dtype!(narrow_batches, |dtype| {
    [1, 11, 19].into_iter().flat_map(|length| disagreements(dtype, |place| run(place, length))).collect()
});
