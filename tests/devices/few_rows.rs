//! The matmuls of decoding, with each kind of weights, on both sides of where cuBLAS takes over.

use mila::nn::*;
use mila::prelude::*;
use mila::{Mode, Result};
use mila_core::backend::Workspace;
use mila_core::ops::{Epilogue, LinearSpec, Math, Op};
use mila_core::quantize::Format;
use serde_json::json;

use crate::support::{Place, Results, disagreements, in_each_dtype, result};

/// The CPU gets the weights that the codes stand for, so that it rounds no activations.
fn linear(place: &Place, format: Option<Format>, [rows, inputs, outputs]: [usize; 3]) -> Result<Results> {
    let backend = place.device.backend();
    // Off the grid of the other values, and with groups of different sizes, so that codes and multipliers vary.
    let weight = |at: usize| mila::Random::new(3).normal(at as u64) * 0.6f64.powi((at / 16 % 4) as i32);
    let dense = Tensor::from_fn([outputs, inputs], place.dtype, &place.device, weight)?
        .to(&place.device, place.arithmetic)?;
    let weights = match format
        .and_then(Format::integers)
        .map(|integers| backend.quantize(&dense, integers))
        .transpose()?
    {
        Some(codes) if backend.is_host() => Weights::Dense(codes.to_tensor(&place.device)?),
        Some(codes) => Weights::Packed(backend.hold(&codes, &place.device)?),
        None => Weights::Dense(dense),
    };
    let input = place.values([rows, inputs], "input")?;
    let mut output = place.poison([rows, outputs])?;
    let mut op = Op::new(LinearSpec { inputs, outputs, math: Math::default() });
    let mut workspace = Workspace::new(&place.device, place.arithmetic, Mode::Evaluation, true);
    op.build(input.shape(), &mut workspace)?;
    workspace.finish(true)?;
    let bias = place.noise([outputs], DType::F32, "bias", 1.0)?;
    let residual = place.values([rows, outputs], "residual")?;
    op.get()?.forward(&input, &weights, Some(&bias), Epilogue::Residual(&residual), &mut output)?;
    Ok(vec![result(format!("{format:?} at {rows} x {inputs} x {outputs}"), &output)])
}

// The depths end within a chunk of a warp, take every warp more than once, and are no multiple of 32.
in_each_dtype!(linear_layers, |dtype| {
    let sizes =
        [[1, 32, 1], [3, 96, 17], [8, 2336, 16], [9, 288, 40], [32, 160, 9], [41, 64, 24], [2, 72, 5]];
    let with = |format| sizes.map(|size| disagreements(dtype, |place| linear(place, format, size))).concat();
    [None, Some(Format::INT8), Some(Format::INT4)].map(with).concat()
});

/// A block within one pass, so that each norm is fused into the matmul after it, and RoPE into attention.
fn block(place: &Place, config: &serde_json::Value, width: usize) -> Result<Results> {
    let mut config = config.clone();
    config["width"] = width.into();
    config["attention"] = json!({"heads": 2, "kv_heads": 1, "head_size": 16, "rope": true});
    let mut block = Block::declare(serde_json::from_value(config)?, &place.device)?;
    for (name, parameter) in block.named_parameters(Depth::All) {
        let shape = parameter.spec().shape;
        parameter.bind(place.noise(shape, DType::F32, &name, if shape.len() > 1 { 0.25 } else { 1.0 })?)?;
    }
    block.to(place.dtype)?;
    let plan = block.build(place.build(Build::evaluation([1, 6, width])))?;
    let mut cache = plan.new_cache()?;
    let mut results = Vec::new();
    let steps: [&[(usize, usize)]; 4] =
        [&[(0, 4), (1, 2)], &[(0, 1)], &[(1, 1), (0, 1), (2, 1)], &[(0, 3), (2, 1)]];
    for (index, step) in steps.into_iter().enumerate() {
        let rows = step.iter().map(|(_, tokens)| tokens).sum();
        let input = place.values([1, rows, width], &index.to_string())?;
        let mut output = place.poison(plan.output)?;
        let mut position = cache.advance(step)?;
        place.device.backend().as_one_pass(&mut || block.decode_at(&input, &mut output, &mut position))?;
        results.push(result(format!("step {index} at width {width}"), &output));
    }
    Ok(results)
}

in_each_dtype!(fused_blocks, |dtype| {
    let configs = [
        json!({"mlp": {"hidden": 96}}),
        json!({"norm": "rms_norm", "mlp": {"hidden": 32, "gated": true}}),
        json!({"mlp": {"hidden": 21, "gated": true}}),
        // Every token goes to every expert, so rounding can't change the choice.
        json!({"norm": "rms_norm", "mlp": {"type": "moe", "hidden": 32, "experts": 2, "top_k": 2}}),
    ];
    let with =
        |config| [64, 13].map(|width| disagreements(dtype, |place| block(place, config, width))).concat();
    configs.iter().flat_map(with).collect()
});
