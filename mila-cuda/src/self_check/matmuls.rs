//! The probes of matmuls, and of what is fused with them.

use anyhow::Result;
use mila_core::Mode::{Evaluation, Training};
use mila_core::ops::*;
use mila_core::quantize::Format;
use mila_core::{ActivationFunction, Gradient, Mode, Tensor, Weights};

use super::Rig;
use super::others::{NORM, ROWS, WIDTH};

/// A depth that tensor cores take.
const HIDDEN: usize = 32;
const GATED: ActivationSpec = ActivationSpec { function: ActivationFunction::Silu, gated: true };

fn linear_spec(inputs: usize, outputs: usize) -> LinearSpec {
    LinearSpec { inputs, outputs, math: Math::default() }
}

pub fn linear(rig: &mut Rig, rows: usize, mode: Mode) -> Result<()> {
    let input = rig.values([rows, HIDDEN])?;
    let weight = Weights::Dense(rig.values([2 * WIDTH, HIDDEN])?);
    let bias = rig.master([2 * WIDTH])?;
    let mut output = rig.values([rows, 2 * WIDTH])?;
    let mut activated = rig.values([rows, WIDTH])?;
    let mut op = rig.build(linear_spec(HIDDEN, 2 * WIDTH), &input, mode)?;
    let op = op.get()?;
    let residual = rig.values(output.shape())?;
    op.forward(&input, &weight, Some(&bias), Epilogue::Activate(GATED, &mut activated), &mut output)?;
    op.forward(&input, &weight, Some(&bias), Epilogue::Residual(&residual), &mut output)?;
    rig.record(&[&activated, &output])?;
    if mode == Training {
        let mut bias_grad = rig.master(bias.shape())?;
        let before = rig.values([rows, 2 * HIDDEN])?;
        let before_bias = rig.master([2 * HIDDEN])?;
        let mut before_grad = rig.values([rows, 2 * HIDDEN])?;
        let grads = LinearGrads {
            weight: None,
            bias: Some(&mut bias_grad),
            input: Gradient::Overwrite(&mut before_grad),
            through: Some(Through { activation: GATED, pre_activation: &before, bias: Some(&before_bias) }),
        };
        op.backward(&input, &weight, &residual, grads)?;
        rig.record(&[&bias_grad, &before_grad])?;
    }
    Ok(())
}

pub fn few_rows(rig: &mut Rig) -> Result<()> {
    linear(rig, 3, Evaluation)?;
    long_rows(rig)
}

/// Decoding's own case: a norm, and then weights in the activations' type or quantized. The rows take several warps,
/// and end within a warp's share.
fn long_rows(rig: &mut Rig) -> Result<()> {
    const DEPTH: usize = 1312;
    let dense = rig.values([19, DEPTH])?;
    let gain = rig.master([DEPTH])?;
    let input = rig.values([2, DEPTH])?;
    let mut normed = rig.values([2, DEPTH])?;
    let mut output = rig.values([2, 19])?;
    let mut norm = rig.build(NormSpec { width: DEPTH, stride: DEPTH, ..NORM }, &input, Evaluation)?;
    let mut op = rig.build(linear_spec(DEPTH, 19), &input, Evaluation)?;
    let mut forms = vec![Weights::Dense(dense.clone())];
    for integers in [Format::INT8, Format::INT4].into_iter().filter_map(Format::integers) {
        let backend = rig.device.backend();
        forms.push(Weights::Packed(backend.hold(&backend.quantize(&dense, integers)?, &rig.device)?));
    }
    for weights in &forms {
        rig.device.backend().as_one_pass(&mut || {
            norm.get()?.forward(&input, Affine { gain: Some(&gain), bias: Some(&gain) }, &mut normed)?;
            op.get()?.forward(&normed, weights, None, Epilogue::None, &mut output)
        })?;
        rig.record(&[&normed, &output])?;
    }
    Ok(())
}

/// A matmul with a residual, and then a norm: as one pass, often enough to be replayed, on changing input.
pub fn passes(rig: &mut Rig) -> Result<()> {
    let mut input = rig.values([ROWS, HIDDEN])?;
    let residual = rig.values([ROWS, WIDTH])?;
    let weight = Weights::Dense(rig.master([WIDTH, HIDDEN])?);
    let bias = rig.master([WIDTH])?;
    let mut stream = rig.values([ROWS, WIDTH])?;
    let mut normed = rig.values([ROWS, WIDTH])?;
    let mut linear = rig.build(linear_spec(HIDDEN, WIDTH), &input, Training)?;
    let mut norm = rig.build(NORM, &stream, Training)?;
    for _ in 0..4 {
        input.copy_from(&rig.values(input.shape())?)?;
        rig.device.backend().as_one_pass(&mut || {
            linear.get()?.forward(
                &input,
                &weight,
                Some(&bias),
                Epilogue::Residual(&residual),
                &mut stream,
            )?;
            norm.get()?.forward(&stream, Affine { gain: None, bias: None }, &mut normed)
        })?;
        rig.record(&[&stream, &normed])?;
    }
    Ok(())
}

/// The backward pass of a gated MLP and the norm after it. Each matmul's bias gets its sums from the kernel before.
pub fn bias_sums(rig: &mut Rig) -> Result<()> {
    let stream = rig.values([ROWS, WIDTH])?;
    let activated = rig.values([ROWS, HIDDEN])?;
    let before = rig.values([ROWS, 2 * HIDDEN])?;
    let mut norm = Op::new(NORM);
    let mut down = Op::new(linear_spec(HIDDEN, WIDTH));
    let mut up = Op::new(linear_spec(WIDTH, 2 * HIDDEN));
    rig.build_together(Training, |workspace| {
        norm.build(stream.shape(), workspace)?;
        down.build(activated.shape(), workspace)?;
        up.build(stream.shape(), workspace)
    })?;
    let [mut stream_grad, mut before_grad] = [&stream, &before].map(Tensor::clone);
    let [mut norm_bias, mut down_bias] = [rig.master([WIDTH])?, rig.master([WIDTH])?];
    let mut up_bias = rig.master([2 * HIDDEN])?;
    let given_bias = rig.master([2 * HIDDEN])?;

    let grads = Affine { gain: None, bias: Some(&mut norm_bias) };
    norm.get()?.backward(
        &stream,
        None,
        &rig.values(stream.shape())?,
        grads,
        Gradient::Add(&mut stream_grad),
    )?;
    let grads = LinearGrads {
        weight: None,
        bias: Some(&mut down_bias),
        input: Gradient::Overwrite(&mut before_grad),
        through: Some(Through { activation: GATED, pre_activation: &before, bias: Some(&given_bias) }),
    };
    down.get()?.backward(&activated, &Weights::Dense(rig.master([WIDTH, HIDDEN])?), &stream_grad, grads)?;
    let input = Gradient::Overwrite(&mut stream_grad);
    let grads = LinearGrads { weight: None, bias: Some(&mut up_bias), input, through: None };
    up.get()?.backward(&stream, &Weights::Dense(rig.master([2 * HIDDEN, WIDTH])?), &before_grad, grads)?;
    rig.record(&[&down_bias, &up_bias])
}

pub fn experts(rig: &mut Rig, tokens: usize, width: usize, mode: Mode) -> Result<()> {
    let input = rig.values([tokens, width])?;
    let mut output = rig.values([tokens, width])?;
    let choices = rig.ids([tokens, 2], 3)?;
    let gates = rig.values([tokens, 2])?;
    let up = rig.weights([3, 2 * HIDDEN, width])?;
    let down = rig.weights([3, width, HIDDEN])?;
    let mut op = rig.build(
        ExpertsSpec { experts: 3, top_k: 2, width, hidden: HIDDEN, activation: GATED, math: Math::default() },
        &input,
        mode,
    )?;
    let dense = [&up, &down].map(|stack| Weights::Dense(stack.clone()));
    let routing = Routing { choices: &choices, gates: &gates };
    op.get()?.forward(&input, routing, dense.each_ref(), Some(&input), &mut output)?;
    rig.record(&[&output])?;
    if mode == Evaluation {
        return Ok(());
    }
    let [mut up_grad, mut down_grad, mut gates_grad] =
        [rig.master(up.shape())?, rig.master(down.shape())?, gates.clone()];
    let input_grad = Gradient::Overwrite(&mut output);
    let grads = ExpertGrads {
        up: Some(&mut up_grad),
        down: Some(&mut down_grad),
        gates: &mut gates_grad,
        input: input_grad,
    };
    op.get()?.backward(&gates, dense.each_ref(), &input, grads)?;
    rig.record(&[&up_grad, &down_grad, &gates_grad, &output])
}
