//! Attention that is masked at document boundaries, and states that restart there, on a GPU.

use mila::nn::*;
use mila::prelude::*;
use serde_json::{Value, json};

use crate::support::{Place, Results, disagreements, in_each_dtype, result};

/// Two sequences, whose document boundaries fall within the kernels' tiles and on their edges.
const LENGTH: usize = 139;
const BOUNDARIES: [usize; 7] = [1, 20, 32, 131, LENGTH + 64, LENGTH + 65, LENGTH + 138];

fn run(place: &Place, attention: &Value, restarts: bool) -> mila::Result<Results> {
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
    let attention = |size: usize, window: Option<usize>| json!({"heads": 2, "kv_heads": 1, "head_size": size, "window": window});
    let cases = [
        (json!({"type": "short_conv", "kernel": 4}), false),
        // A document's first token recalls its value times q·k, which may be near 0. A small `epsilon` would scale
        // that, and its rounding, up to 1.
        (
            json!({"type": "gated_delta_net", "heads": 2, "key_heads": 1, "head_size": 16, "epsilon": 0.01}),
            true,
        ),
        (attention(5, Some(40)), false),
        (attention(5, None), true),
        // In 16 bits, heads of 64 and 128 take the flash kernels.
        (attention(64, None), true),
        (attention(128, Some(70)), false),
    ];
    let cases = cases.into_iter().take(if dtype == DType::F32 { 4 } else { 6 });
    cases.flat_map(|(mixer, restarts)| disagreements(dtype, |place| run(place, &mixer, restarts))).collect()
});
