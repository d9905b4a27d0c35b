//! The table of fast kernels, each with its probe: a small workload that reaches it.
//!
//! Widths are multiples of 16 bytes, so that the vectorized variants run, and row counts end within a thread block.

use anyhow::Result;
use mila_core::Mode::{Evaluation, Training};
use mila_core::ops::*;
use mila_core::quantize::Format;
use mila_core::{ActivationFunction, CacheLayout, DType, Gradient, KvCache, Mode, Random, Tensor, Weights};

use super::{Rig, fast_kernels};
use crate::compile::FLASH_HEADS;

// A row is `Name => probe`, or `Name in DTYPE => probe` for a kernel of one dtype. Unless the row says otherwise, the
// fast kernel moves 16 bytes at a time, and its reference kernel is the same source compiled for one element at a time.
fast_kernels! {
    Elementwise => elementwise,
    Epilogue => |rig| linear(rig, ROWS, Training),
    /// The GEMV kernel for decoding. Its reference is cuBLAS.
    FewRows => few_rows,
    Norm => norm,
    /// Its reference is the residual add, and then the norm.
    NormWithResidual => passes,
    /// CUDA graphs. Their reference launches the kernels one by one.
    Graphs => passes,
    Embedding => embedding,
    Rope => rope,
    Attention => plain_attention,
    /// Its reference is the attention without tensor cores.
    FlashAttention in BF16 => flash_attention,
    /// Split-KV decoding. Its reference has one warp for all of a query's keys.
    SplitDecode => decode,
    Experts => |rig| experts(rig, Training),
    CrossEntropy => head,
    Softmax => softmax,
    Optimizer in F32 => optimizer,
}

const ROWS: usize = 37;
const WIDTH: usize = 264;
const HIDDEN: usize = 24;
const GATED: ActivationSpec = ActivationSpec { function: ActivationFunction::Silu, gated: true };
const NORM: NormSpec =
    NormSpec { centred: true, epsilon: 1e-5, width: WIDTH, groups: 1, offset: 0, stride: WIDTH };

fn elementwise(rig: &mut Rig) -> Result<()> {
    let input = rig.values([ROWS, 31])?;
    let mut output = rig.values([ROWS, 31])?;
    output.add_scaled(&input, 0.5)?;
    let mut dropout = rig.build(DropoutSpec { rate: 0.3 }, &input, Training)?;
    let draws = MaskDraws { random: Random::new(1), first: 5, sequence_len: 7, gap: 3 };
    dropout.get()?.apply(&input, draws, Gradient::Add(&mut output))?;
    rig.record(&[&output])
}

fn linear(rig: &mut Rig, rows: usize, mode: Mode) -> Result<()> {
    let input = rig.values([rows, HIDDEN])?;
    let weight = rig.master([2 * WIDTH, HIDDEN])?;
    let bias = rig.master([2 * WIDTH])?;
    let mut output = rig.values([rows, 2 * WIDTH])?;
    let mut activated = rig.values([rows, WIDTH])?;
    let mut op =
        rig.build(LinearSpec { inputs: HIDDEN, outputs: 2 * WIDTH, math: Math::default() }, &input, mode)?;
    let op = op.get()?;
    let dense = Weights::Dense(weight.clone());
    let residual = rig.values(output.shape())?;
    for epilogue in [Epilogue::Residual(&residual), Epilogue::Activate(GATED, &mut activated)] {
        op.forward(&input, &dense, Some(&bias), epilogue, &mut output)?;
        rig.record(&[&output])?;
    }
    rig.record(&[&activated])?;
    if mode == Training {
        let mut weight_grad = rig.master(weight.shape())?;
        let mut bias_grad = rig.master(bias.shape())?;
        let before = rig.values([rows, 2 * HIDDEN])?;
        let mut before_grad = rig.values([rows, 2 * HIDDEN])?;
        let input_grad = Gradient::Overwrite(&mut before_grad);
        let through = Some((GATED, &before));
        let grads = LinearGrads {
            weight: Some(&mut weight_grad),
            bias: Some(&mut bias_grad),
            input: input_grad,
            through,
        };
        op.backward(&input, &dense, &residual, grads)?;
        rig.record(&[&weight_grad, &bias_grad, &before_grad])?;
    }
    Ok(())
}

fn few_rows(rig: &mut Rig) -> Result<()> {
    linear(rig, 3, Evaluation)?;
    experts(rig, Evaluation)?;
    long_rows(rig)
}

/// Decoding's own case: weights in the activations' type or quantized, and rows that take a warp several iterations.
fn long_rows(rig: &mut Rig) -> Result<()> {
    const DEPTH: usize = 1320;
    let input = rig.values([2, DEPTH])?;
    let dense = rig.values([9, DEPTH])?;
    let mut output = rig.values([2, 9])?;
    let mut op =
        rig.build(LinearSpec { inputs: DEPTH, outputs: 9, math: Math::default() }, &input, Evaluation)?;
    let mut forms = vec![Weights::Dense(dense.clone())];
    for integers in [Format::INT8, Format::INT4].into_iter().filter_map(Format::integers) {
        let backend = rig.device.backend();
        forms.push(Weights::Packed(backend.hold(&backend.quantize(&dense, integers)?, &rig.device)?));
    }
    for weights in &forms {
        op.get()?.forward(&input, weights, None, Epilogue::None, &mut output)?;
        rig.record(&[&output])?;
    }
    Ok(())
}

fn norm(rig: &mut Rig) -> Result<()> {
    let input = rig.values([ROWS, WIDTH])?;
    let gain = rig.master([WIDTH])?;
    let bias = rig.master([WIDTH])?;
    let mut output = rig.values(input.shape())?;
    let mut input_grad = rig.values(input.shape())?;
    let mut op = rig.build(NORM, &input, Training)?;
    let mut gain_grad = rig.master([WIDTH])?;
    let mut bias_grad = rig.master([WIDTH])?;
    op.get()?.forward(&input, Affine { gain: Some(&gain), bias: Some(&bias) }, &mut output)?;
    let grads = Affine { gain: Some(&mut gain_grad), bias: Some(&mut bias_grad) };
    op.get()?.backward(
        &input,
        Some(&gain),
        &rig.values(input.shape())?,
        grads,
        Gradient::Add(&mut input_grad),
    )?;
    rig.record(&[&output, &input_grad, &gain_grad, &bias_grad])
}

/// A matmul with a residual, and then a norm: as one pass, often enough to be replayed, on changing input.
fn passes(rig: &mut Rig) -> Result<()> {
    let mut input = rig.values([ROWS, HIDDEN])?;
    let residual = rig.values([ROWS, WIDTH])?;
    let weight = Weights::Dense(rig.master([WIDTH, HIDDEN])?);
    let bias = rig.master([WIDTH])?;
    let mut stream = rig.values([ROWS, WIDTH])?;
    let mut normed = rig.values([ROWS, WIDTH])?;
    let mut linear =
        rig.build(LinearSpec { inputs: HIDDEN, outputs: WIDTH, math: Math::default() }, &input, Training)?;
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

fn embedding(rig: &mut Rig) -> Result<()> {
    let ids = rig.ids([3, ROWS], 11)?;
    let mut output = rig.values([3, ROWS, WIDTH])?;
    let mut tokens = rig.master([11, WIDTH])?;
    let mut positions = rig.master([ROWS, WIDTH])?;
    let mut op =
        rig.build(EmbeddingSpec { context: Some(ROWS), width: WIDTH, padding: None }, &ids, Training)?;
    let tables = [&tokens, &positions].map(|table| Weights::Dense(table.clone()));
    op.get()?.forward(&ids, &tables[0], Some((&tables[1], Positions::From(0))), &mut output)?;
    op.get()?.backward(&ids, None, &output, Some(&mut tokens), Some(&mut positions))?;
    rig.record(&[&output, &tokens, &positions])
}

fn rope(rig: &mut Rig) -> Result<()> {
    let mut qkv = rig.values([2, ROWS, 128])?;
    let frequencies = (0..16).map(|pair| 0.6f64.powi(pair)).collect();
    let mut op = rig.build(RopeSpec { frequencies, heads: 3, stride: 128 }, &qkv, Training)?;
    op.get()?.forward(&mut qkv, Positions::From(250))?;
    rig.record(&[&qkv])
}

/// The scale is sharp, so that a later key often outweighs all before it, and the online softmax must rescale.
fn heads(head_size: usize, window: Option<usize>) -> AttentionSpec {
    AttentionSpec { heads: 2, kv_heads: 1, head_size, window, scale: 4.0 / (head_size as f64).sqrt() }
}

fn attention(rig: &mut Rig, head_size: usize, sequence: usize, window: Option<usize>) -> Result<()> {
    let spec = heads(head_size, window);
    let qkv = rig.values([1, sequence, spec.qkv_width()])?;
    let mut output = rig.values([1, sequence, spec.query_width()])?;
    let mut op = rig.build(spec, &qkv, Training)?;
    let mut qkv_grad = rig.values(qkv.shape())?;
    // With a window there are two documents too.
    let boundary = sequence * 2 / 3;
    let start = |token| if token < boundary { 0.0 } else { boundary as f64 };
    let starts =
        window.map(|_| Tensor::from_fn([1, sequence], DType::I32, &rig.device, start)).transpose()?;
    op.get()?.forward(&qkv, starts.as_ref(), &mut output)?;
    op.get()?.backward(&qkv, starts.as_ref(), &output, &rig.values(output.shape())?, &mut qkv_grad)?;
    rig.record(&[&output, &qkv_grad])
}

fn plain_attention(rig: &mut Rig) -> Result<()> {
    attention(rig, 16, 41, Some(35))?;
    decode(rig)
}

fn flash_attention(rig: &mut Rig) -> Result<()> {
    attention(rig, FLASH_HEADS[0], 150, None)?;
    attention(rig, FLASH_HEADS[1], 150, Some(70))
}

/// A prompt that fills more than a page, and then one token.
fn decode(rig: &mut Rig) -> Result<()> {
    let spec = heads(16, None);
    let mut layout = CacheLayout::new(&rig.device, rig.dtype);
    let layer = layout.add_layer(2 * spec.key_width());
    let mut cache = KvCache::new(&layout)?;
    for tokens in [70, 1] {
        let qkv = rig.values([1, tokens, spec.qkv_width()])?;
        let mut output = rig.values([1, tokens, spec.query_width()])?;
        let mut op = rig.build(spec, &qkv, Evaluation)?;
        let mut position = cache.advance(&[(0, tokens)])?;
        op.get()?.decode(&qkv, position.cache(layer, 2 * spec.key_width())?, &mut output)?;
        rig.record(&[&output])?;
    }
    Ok(())
}

fn experts(rig: &mut Rig, mode: Mode) -> Result<()> {
    const TOKENS: usize = 5;
    let input = rig.values([TOKENS, 40])?;
    let mut output = rig.values([TOKENS, 40])?;
    let choices = rig.ids([TOKENS, 2], 3)?;
    let gates = rig.values([TOKENS, 2])?;
    let up = rig.master([3, 2 * HIDDEN, 40])?;
    let down = rig.master([3, 40, HIDDEN])?;
    let mut op = rig.build(
        ExpertsSpec {
            experts: 3,
            top_k: 2,
            width: 40,
            hidden: HIDDEN,
            activation: GATED,
            math: Math::default(),
        },
        &input,
        mode,
    )?;
    let dense = [&up, &down].map(|stack| Weights::Dense(stack.clone()));
    let routing = Routing { choices: &choices, gates: &gates };
    op.get()?.forward(&input, routing, dense.each_ref(), Some(&input), &mut output)?;
    rig.record(&[&output])?;
    if mode == Training {
        let [mut up_grad, mut down_grad, mut gates_grad] = [&up, &down, &gates].map(Tensor::clone);
        let input_grad = Gradient::Overwrite(&mut output);
        let grads = ExpertGrads {
            up: Some(&mut up_grad),
            down: Some(&mut down_grad),
            gates: &mut gates_grad,
            input: input_grad,
        };
        op.get()?.backward(&gates, dense.each_ref(), &input, grads)?;
        rig.record(&[&up_grad, &down_grad, &gates_grad, &output])?;
    }
    Ok(())
}

fn head(rig: &mut Rig) -> Result<()> {
    const VOCAB: usize = 1301;
    let input = rig.values([5, HIDDEN])?;
    let weight = rig.master([VOCAB, HIDDEN])?;
    let targets = rig.ids([5], VOCAB as u64)?;
    let mut input_grad = rig.values(input.shape())?;
    let mut weight_grad = rig.master(weight.shape())?;
    let mut total = Tensor::zeros([1], DType::F64, &rig.device)?;
    let mut op = rig.build(
        HeadSpec { width: HIDDEN, vocab: VOCAB, soft_cap: None, math: Math::default() },
        &input,
        Training,
    )?;
    let grads =
        HeadGrads { of: HeadScalar::ScaledLoss(1.0), weight: Some(&mut weight_grad), input: &mut input_grad };
    op.get()?.run(
        &input,
        &Weights::Dense(weight),
        &targets,
        HeadOutput::TotalLoss(&mut total),
        Some(grads),
        None,
    )?;
    rig.record(&[&total, &input_grad, &weight_grad])
}

fn softmax(rig: &mut Rig) -> Result<()> {
    let input = rig.values([5, WIDTH])?;
    let mut output = rig.values([5, WIDTH])?;
    let mut mean = rig.values([1])?;
    let mut op = rig.build(SoftmaxSpec { log: false }, &input, Training)?;
    op.get()?.forward(&input, &mut output)?;
    op.get()?.backward(&input, &rig.values(input.shape())?, Gradient::Add(&mut output))?;
    rig.record(&[&output])?;
    for (spec, targets) in
        [(LossSpec::SquaredError, rig.values(input.shape())?), (LossSpec::CrossEntropy, rig.ids([5], 99)?)]
    {
        let mut op = rig.build(spec, &input, Training)?;
        op.get()?.forward(&input, &targets, &mut mean)?;
        op.get()?.backward(&input, &targets, Gradient::Overwrite(&mut output))?;
        rig.record(&[&mean, &output])?;
    }
    Ok(())
}

/// Each parameter's value, gradient and two moments.
struct Parameters(Vec<[Tensor; 4]>);

impl Trainables for Parameters {
    fn get(&mut self, index: usize) -> Result<Trainable<'_>> {
        let [value, grad, moments @ ..] = &mut self.0[index];
        Ok(Trainable { value, grad, moments, lr: 0.1, weight_decay: 0.1 })
    }
}

fn optimizer(rig: &mut Rig) -> Result<()> {
    let sizes = vec![7, 17_001];
    let mut norm = Tensor::zeros([1], DType::F64, &rig.device)?;
    for rule in [Rule::AdamW { betas: [0.9, 0.99], epsilon: 1e-8 }, Rule::Sgd { momentum: 0.9 }] {
        let make = |&size: &usize| {
            Ok([
                rig.master([size])?,
                rig.master([size])?,
                rig.master([size])?,
                Tensor::zeros([size], DType::F32, &rig.device)?,
            ])
        };
        let mut parameters = Parameters(sizes.iter().map(make).collect::<Result<_>>()?);
        let mut op = rig.build(OptimizerSpec { rule, muon: None, sizes: sizes.clone() }, &norm, Training)?;
        op.get()?.step(&mut parameters, Step { number: 1, clip: 0.0 }, &mut norm)?;
        rig.record(&[&norm])?;
        for tensors in &parameters.0 {
            rig.record(&tensors.each_ref())?;
        }
    }
    Ok(())
}
