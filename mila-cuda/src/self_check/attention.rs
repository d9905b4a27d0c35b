//! The probes of attention and RoPE.

use anyhow::Result;
use mila_core::Mode::{Evaluation, Training};
use mila_core::ops::*;
use mila_core::{CacheLayout, DType, Gradient, KvCache, Tensor, Weights};

use super::Rig;
use super::others::ROWS;

pub fn rope(rig: &mut Rig) -> Result<()> {
    let mut qkv = rig.values([2, ROWS, 128])?;
    let frequencies = (0..16).map(|pair| 0.6f64.powi(pair)).collect();
    let mut op = rig.build(
        RopeSpec { frequencies, magnitude: 1.25, head_size: 40, heads: 3, stride: 128 },
        &qkv,
        Training,
    )?;
    op.get()?.forward(&mut qkv, Positions::From(250))?;
    rig.record(&[&qkv])
}

/// The scale is sharp, so that a later key often outweighs all before it, and the online softmax must rescale.
fn heads(head_size: usize, window: Option<usize>) -> AttentionSpec {
    let scale = 4.0 / (head_size as f64).sqrt();
    AttentionSpec { heads: 2, kv_heads: 1, head_size, window, scale, follows_bias: true }
}

/// Two documents, the first of which is longer than the window. The backward pass goes on to the projection's bias.
pub fn whole_sequences(rig: &mut Rig, head_size: usize, sequence: usize, with_backward: bool) -> Result<()> {
    let spec = heads(head_size, Some(sequence * 2 / 3));
    let input = rig.values([1, sequence, 8])?;
    let qkv = rig.values([1, sequence, spec.qkv_width()])?;
    let mut output = rig.values([1, sequence, spec.query_width()])?;
    let mut op = Op::new(spec);
    let mut projection = Op::new(LinearSpec { inputs: 8, outputs: spec.qkv_width(), math: Math::default() });
    rig.build_together(Training, |workspace| {
        projection.build(input.shape(), workspace)?;
        op.build(qkv.shape(), workspace)
    })?;
    let boundary = sequence * 5 / 6;
    let start = |token| if token < boundary { 0.0 } else { boundary as f64 };
    let starts = Tensor::from_fn([1, sequence], DType::I32, &rig.device, start)?;
    op.get()?.forward(&qkv, Some(&starts), &mut output)?;
    if !with_backward {
        return rig.record(&[&output]);
    }
    let mut qkv_grad = rig.values(qkv.shape())?;
    op.get()?.backward(&qkv, Some(&starts), &output, &rig.values(output.shape())?, &mut qkv_grad)?;
    let mut bias_grad = rig.master([spec.qkv_width()])?;
    let mut input_grad = input.clone();
    let target = Gradient::Overwrite(&mut input_grad);
    let grads = LinearGrads { weight: None, bias: Some(&mut bias_grad), input: target, through: None };
    projection.get()?.backward(
        &input,
        &Weights::Dense(rig.values([spec.qkv_width(), 8])?),
        &qkv_grad,
        grads,
    )?;
    rig.record(&[&output, &qkv_grad, &bias_grad])
}

/// RoPE and attention on the cache: two prompts of which one fills more than a page, more of them, and then a token each.
pub fn cached(rig: &mut Rig, head_size: usize) -> Result<()> {
    let spec = heads(head_size, Some(80));
    let frequencies = (0..head_size / 2).map(|pair| 0.6f64.powi(pair as i32)).collect();
    let mut layout = CacheLayout::new(&rig.device, rig.dtype);
    let layer = layout.add_layer(2 * spec.key_width(), spec.window);
    let mut cache = KvCache::new(&layout)?;
    let largest = rig.values([1, 75, spec.qkv_width()])?;
    let mut rope = rig.build(
        RopeSpec {
            frequencies,
            magnitude: 1.0,
            head_size: spec.head_size,
            heads: 3,
            stride: spec.qkv_width(),
        },
        &largest,
        Evaluation,
    )?;
    let mut op = rig.build(spec, &largest, Evaluation)?;
    for step in [[(0, 5), (1, 70)], [(1, 20), (0, 1)], [(0, 1), (1, 1)]] {
        let rows = step[0].1 + step[1].1;
        let mut qkv = rig.values([1, rows, spec.qkv_width()])?;
        let mut output = rig.values([1, rows, spec.query_width()])?;
        let mut position = cache.advance(&step)?;
        rig.device.backend().as_one_pass(&mut || {
            rope.get()?.forward(&mut qkv, position.positions())?;
            op.get()?.decode(&qkv, position.cache(layer, 2 * spec.key_width(), spec.window)?, &mut output)
        })?;
        rig.record(&[&output])?;
    }
    Ok(())
}
