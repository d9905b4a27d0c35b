//! The probes of all that is neither a matmul nor attention.

use anyhow::{Result, ensure};
use mila_core::Mode::{Evaluation, Training};
use mila_core::ops::*;
use mila_core::{ActivationFunction, CacheLayout, DType, Gradient, KvCache, Random, Tensor, Weights};

use super::Rig;

pub const ROWS: usize = 37;
pub const WIDTH: usize = 264;
pub const HIDDEN: usize = 24;
pub const NORM: NormSpec =
    NormSpec { centred: true, epsilon: 1e-5, width: WIDTH, groups: 1, offset: 0, stride: WIDTH };

pub fn elementwise(rig: &mut Rig) -> Result<()> {
    let input = rig.values([ROWS, 31])?;
    let mut output = rig.values([ROWS, 31])?;
    output.add_scaled(&input, 0.5)?;
    let mut dropout = rig.build(DropoutSpec { rate: 0.3 }, &input, Training)?;
    let draws = MaskDraws { random: Random::new(1), first: 5, sequence_len: 7, gap: 3 };
    dropout.get()?.apply(&input, draws, Gradient::Add(&mut output))?;
    rig.record(&[&output])
}

pub fn norm(rig: &mut Rig) -> Result<()> {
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

pub fn gate(rig: &mut Rig) -> Result<()> {
    let function = ActivationFunction::Sigmoid;
    let spec = GateSpec { function, heads: 3, head_size: HIDDEN, offset: HIDDEN, gap: HIDDEN, stride: WIDTH };
    let projected = rig.values([ROWS, WIDTH])?;
    let heads = rig.values([ROWS, spec.width()])?;
    let mut output = rig.values(heads.shape())?;
    let mut heads_grad = rig.values(heads.shape())?;
    let mut others = rig.values([ROWS, WIDTH - spec.width()])?;
    let mut projected_grad = rig.values(projected.shape())?;
    let mut op = rig.build(spec, &projected, Training)?;
    op.get()?.forward(&projected, &heads, &mut output)?;
    op.get()?.backward(&projected, &heads, &output, &mut projected_grad, &mut heads_grad)?;
    op.get()?.strip(&projected, &mut others)?;
    op.get()?.strip_backward(&others, &mut projected_grad)?;
    rig.record(&[&output, &heads_grad, &projected_grad])
}

pub fn short_conv(rig: &mut Rig) -> Result<()> {
    for form in [ConvForm::Gated, ConvForm::Silu { stride: WIDTH }] {
        let spec = ShortConvSpec { channels: WIDTH / 3, kernel: 4, form };
        let input = rig.values([2, ROWS, WIDTH])?;
        let mut weight_grad = rig.master([spec.kernel, spec.channels])?;
        let filters =
            Filters { weight: &rig.master(weight_grad.shape())?, bias: Some(&rig.master([spec.channels])?) };
        let mut output = rig.values([2, ROWS, spec.channels])?;
        let mut input_grad = rig.values(input.shape())?;
        let mut op = rig.build(spec, &input, Training)?;
        op.get()?.forward(&input, filters, None, &mut output)?;
        let grads = ShortConvGrads { weight: Some(&mut weight_grad), bias: None, input: &mut input_grad };
        op.get()?.backward(&input, filters, None, &output, grads)?;
        rig.record(&[&output, &input_grad, &weight_grad])?;

        let mut layout = CacheLayout::new(&rig.device, rig.dtype);
        let state = layout.add_state(spec.state_width(), DType::F32);
        let mut cache = KvCache::new(&layout)?;
        for _ in 0..2 {
            let mut position = cache.advance(&[(1, ROWS), (0, ROWS)])?;
            op.get()?.decode(&input, filters, position.state(&state)?, &mut output)?;
        }
        rig.record(&[&output])?;
    }
    Ok(())
}

pub fn embedding(rig: &mut Rig) -> Result<()> {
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

pub fn head(rig: &mut Rig) -> Result<()> {
    const VOCAB: usize = 1301;
    let input = rig.values([5, HIDDEN])?;
    let weight = rig.master([VOCAB, HIDDEN])?;
    let targets = rig.ids([5], VOCAB as u64)?;
    let mut input_grad = rig.values(input.shape())?;
    let mut weight_grad = rig.master(weight.shape())?;
    let mut total = Tensor::zeros([1], DType::F64, &rig.device)?;
    let mut op = rig.build(
        HeadSpec { width: HIDDEN, vocab: VOCAB, soft_cap: None, math: Math::default(), teacher: None },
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

pub fn softmax(rig: &mut Rig) -> Result<()> {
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

struct Parameters {
    /// Each parameter's value, gradient and two moments.
    tensors: Vec<[Tensor; 4]>,
    /// How many of the moments are used.
    moments: usize,
}

impl Trainables for Parameters {
    fn get(&mut self, index: usize) -> Result<Trainable<'_>> {
        let [value, grad, moments @ ..] = &mut self.tensors[index];
        Ok(Trainable { value, grad, moments: &mut moments[..self.moments], lr: 0.1, weight_decay: 0.1 })
    }
}

pub fn optimizer(rig: &mut Rig) -> Result<()> {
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
        let mut parameters =
            Parameters { tensors: sizes.iter().map(make).collect::<Result<_>>()?, moments: 2 };
        let mut op = rig.build(OptimizerSpec { rule, muon: None, sizes: sizes.clone() }, &norm, Training)?;
        op.get()?.step(&mut parameters, Step { number: 1, clip: 0.0 }, &mut norm)?;
        rig.record(&[&norm])?;
        for tensors in &parameters.tensors {
            rig.record(&tensors.each_ref())?;
        }
    }
    Ok(())
}

/// Two tall matrices as one batch. They start at zero, so that they end as the update alone.
pub fn muon(rig: &mut Rig) -> Result<()> {
    let shape = Matrices { count: 1, rows: 40, cols: 16 };
    let zeros = || Tensor::zeros([shape.elements()], DType::F32, &rig.device);
    let make = |_| Ok([zeros()?, rig.master([shape.elements()])?, zeros()?, zeros()?]);
    let mut parameters = Parameters { tensors: (0..2).map(make).collect::<Result<_>>()?, moments: 1 };
    let muon = MuonRule { momentum: 0.9, iterations: 2, dtype: rig.dtype, tensors: vec![Some(shape); 2] };
    let rule = Rule::AdamW { betas: [0.9, 0.99], epsilon: 1e-8 };
    let mut norm = Tensor::zeros([1], DType::F64, &rig.device)?;
    // The optimizer itself is built for f32, the type of its weights.
    rig.dtype = DType::F32;
    let mut op = rig.build(
        OptimizerSpec { rule, muon: Some(muon), sizes: vec![shape.elements(); 2] },
        &norm,
        Training,
    )?;
    op.get()?.step(&mut parameters, Step { number: 1, clip: 0.0 }, &mut norm)?;
    rig.record(&[&parameters.tensors[0][0], &parameters.tensors[1][0]])
}

pub fn sampling(rig: &mut Rig) -> Result<()> {
    const VOCAB: usize = 2500;
    let filters =
        [(0.0, 0, 1.0), (1.0, 0, 1.0), (0.8, 40, 1.0), (1.2, 300, 0.7), (9.0, 1, 1.0), (9.0, 0, 1e-9)];
    let draws = filters.map(|(temperature, top_k, top_p)| Draw {
        penalty: 1.0,
        temperature,
        top_k,
        top_p,
        min_p: 0.0,
        uniform: 0.6,
    });
    let logits = rig.values([1, VOCAB])?;
    let mut op = rig.build(SamplerSpec { vocab: VOCAB, real: VOCAB - 3 }, &logits, Evaluation)?;
    for draw in draws {
        let mut picks = [Pick::default(); 3];
        op.get()?.choose(&logits, &[draw], Adjustments::default(), &mut picks)?;
        // Both runs have the same kernels, so they might agree on a filter that does nothing.
        let keeps_one = draw.top_k == 1 || draw.top_p < 1e-6;
        ensure!(
            !keeps_one || picks[0].id == picks[1].id,
            "a filter that keeps one token gave another than the likeliest"
        );
        // The ids' bits, so that no tolerance takes a neighbouring id for the right one.
        rig.results
            .push(picks.iter().flat_map(|pick| (0..12).map(|bit| (pick.id >> bit & 1) as f32)).collect());
        rig.results.push(picks.map(|pick| pick.logprob).into());
    }
    Ok(())
}
