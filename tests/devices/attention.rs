//! Flash attention at each head size, over whole sequences and on the paged cache.

use mila::prelude::*;
use mila::{KvCache, Result};
use mila_core::CacheLayout;
use mila_core::ops::AttentionSpec;

use crate::support::{Place, Results, built, disagreements, result};

fn spec(heads: usize, kv_heads: usize, head_size: usize, window: Option<usize>) -> AttentionSpec {
    AttentionSpec {
        heads,
        kv_heads,
        head_size,
        window,
        scale: 2.0 / (head_size as f64).sqrt(),
        follows_bias: true,
    }
}

/// A tensor in parts of 128 tokens. Late tokens are means of many values, so the first would hide any error in them.
fn in_parts(name: String, tensor: &Tensor) -> Results {
    let (_, values) = result("", tensor);
    let parts = values.chunks(128 * tensor.shape().width()).enumerate();
    parts.map(|(index, part)| (format!("{name}, part {index}"), part.to_vec())).collect()
}

/// Forward and backward, with a document that starts at each of `boundaries`.
fn whole_sequences(
    place: &Place,
    spec: AttentionSpec,
    [batch, sequence]: [usize; 2],
    boundaries: &[usize],
) -> Result<Results> {
    let qkv = place.values([batch, sequence, spec.qkv_width()], "qkv")?;
    let start = |token: usize| {
        boundaries.iter().copied().rfind(|&first| first <= token % sequence).unwrap_or(0) as f64
    };
    let starts = Tensor::from_fn([batch, sequence], DType::I32, &place.device, start)?;
    let starts = Some(&starts).filter(|_| !boundaries.is_empty());
    let mut output = place.poison([batch, sequence, spec.query_width()])?;
    let mut qkv_grad = place.poison(qkv.shape())?;
    let mut op = built(spec, &qkv, place)?;
    op.get()?.forward(&qkv, starts, &mut output)?;
    op.get()?.backward(&qkv, starts, &output, &place.values(output.shape(), "grad")?, &mut qkv_grad)?;
    Ok([
        in_parts(format!("output of {spec:?}"), &output),
        in_parts(format!("gradient of {spec:?}"), &qkv_grad),
    ]
    .concat())
}

/// Steps of `(sequence, tokens)` on one cache.
fn cached(place: &Place, spec: AttentionSpec, steps: &[&[(usize, usize)]]) -> Result<Results> {
    let rows = |step: &[(usize, usize)]| step.iter().map(|(_, tokens)| tokens).sum::<usize>();
    let most = steps.iter().map(|step| rows(step)).max().unwrap();
    let mut op = built(spec, &place.poison([1, most, spec.qkv_width()])?, place)?;
    let mut layout = CacheLayout::new(&place.device, place.arithmetic);
    let layer = layout.add_layer(2 * spec.key_width(), spec.window);
    let mut cache = KvCache::new(&layout)?;
    let mut results = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let qkv = place.values([1, rows(step), spec.qkv_width()], &index.to_string())?;
        let mut output = place.poison([1, rows(step), spec.query_width()])?;
        op.get()?.decode(
            &qkv,
            cache.advance(step)?.cache(layer, 2 * spec.key_width(), spec.window)?,
            &mut output,
        )?;
        results.extend(in_parts(format!("step {index} of {spec:?}"), &output));
    }
    Ok(results)
}

/// Prompts that end within a tile and within a page, that go on later, and that share a step with single tokens.
const RAGGED: [&[(usize, usize)]; 4] =
    [&[(2, 3), (0, 131), (1, 17)], &[(1, 1), (2, 70), (0, 1)], &[(0, 16), (1, 2)], &[(1, 1), (0, 1), (2, 1)]];

fn at_head_size(dtype: DType, head_size: usize) -> Vec<String> {
    // Sizes take turns with and without a window, so that each kernel meets both.
    let is_odd = head_size / 8 % 2 == 1;
    let spec = spec(2, 1, head_size, is_odd.then_some(45));
    let boundaries: &[usize] = if is_odd { &[] } else { &[1, 64, 100] };
    disagreements(dtype, |place| {
        Ok([whole_sequences(place, spec, [1, 137], boundaries)?, cached(place, spec, &RAGGED)?].concat())
    })
}

/// One size for each shape of tile. Some are padded.
#[test]
#[ignore = "needs CUDA"]
fn each_tile_matches_the_cpu() {
    let cases = [(DType::BF16, 24), (DType::F16, 64), (DType::BF16, 80), (DType::BF16, 136)];
    assert_eq!(cases.map(|(dtype, size)| at_head_size(dtype, size)).concat(), [""; 0]);
}

#[test]
#[ignore = "needs CUDA"]
fn large_table_of_every_head_size_in_bf16() {
    assert_eq!(
        Vec::from_iter((8..=256).step_by(8).flat_map(|size| at_head_size(DType::BF16, size))),
        [""; 0]
    );
}

#[test]
#[ignore = "needs CUDA"]
fn large_table_of_each_compiled_size_in_f16() {
    assert_eq!([8, 56, 96, 128, 168, 256].map(|size| at_head_size(DType::F16, size)).concat(), [""; 0]);
}

/// GPT-2's heads, and those of Llama 3.2 1B, Qwen3 and Gemma 3 on long sequences.
#[test]
#[ignore = "needs a real GPU's speed"]
fn huge_sequences_match_the_cpu() {
    let table = [
        (spec(12, 12, 64, None), [4, 1024], &[][..]),
        (spec(8, 2, 64, None), [1, 8192], &[]),
        (spec(4, 2, 128, None), [2, 4096], &[700, 701, 3000]),
        (spec(4, 1, 256, Some(512)), [1, 4099], &[]),
    ];
    for dtype in [DType::BF16, DType::F16] {
        for (spec, size, boundaries) in table {
            let steps: [&[(usize, usize)]; 3] =
                [&[(0, size[1] - 600), (1, 300)], &[(1, 1), (0, 599)], &[(0, 1), (1, 1)]];
            let run = |place: &Place| {
                Ok([whole_sequences(place, spec, size, boundaries)?, cached(place, spec, &steps)?].concat())
            };
            assert_eq!(disagreements(dtype, run), [""; 0], "{dtype}");
        }
    }
}
