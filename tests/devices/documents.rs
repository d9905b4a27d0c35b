//! Attention that is masked at document boundaries, on a GPU.

use mila::nn::*;
use mila::prelude::*;
use serde_json::json;

use crate::support::{Place, Results, disagreements, in_each_dtype, result};

/// Two sequences, whose document boundaries fall within the kernels' tiles and on their edges.
const LENGTH: usize = 139;
const BOUNDARIES: [usize; 7] = [1, 20, 32, 131, LENGTH + 64, LENGTH + 65, LENGTH + 138];

fn run(place: &Place, head_size: usize, window: Option<usize>, restarts: bool) -> mila::Result<Results> {
    let attention = json!({"heads": 2, "kv_heads": 1, "head_size": head_size, "window": window});
    let config = json!({"vocab": 23, "context": LENGTH, "width": 8, "layers": 1, "bias": false,
        "init": {"std": 0.3}, "block": {"attention": attention, "mlp": null}});
    let mut model = Model::declare(serde_json::from_value(config)?, &place.device)?;
    model.init_weights(&InitSpec::new(1))?;
    model.build(place.build(Build::training([2, LENGTH])))?;
    let ids = place.ids([2 * LENGTH + 1], "ids", 23)?.to_vec::<i32>()?;
    let mut batch = Batch::new(&ids[..2 * LENGTH], &ids[1..], LENGTH, &place.device)?;
    let separate = if restarts { Batch::separate_examples } else { Batch::mask_documents };
    separate(&mut batch, &Vec::from_iter((0..2 * LENGTH).map(|token| BOUNDARIES.contains(&token))))?;
    model.backpropagate(&[batch])?;
    // The gradient of each position's embedding shows a mistake at any one token.
    let parameters =
        model.named_parameters(Depth::All).into_iter().filter(|(name, _)| !name.contains("norm"));
    Ok(parameters.map(|(name, parameter)| result(name, &parameter.grad().unwrap())).collect())
}

in_each_dtype!(gradients, |dtype| {
    // In 16 bits, heads of 64 and 128 take the flash kernels.
    let cases = [(5, Some(40), false), (5, None, true), (64, None, true), (128, Some(70), false)];
    let cases = cases.into_iter().take(if dtype == DType::F32 { 2 } else { 4 });
    cases
        .flat_map(|(size, window, restarts)| disagreements(dtype, |place| run(place, size, window, restarts)))
        .collect()
});
