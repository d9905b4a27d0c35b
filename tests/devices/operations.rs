//! The operations that are not layers, and the values at which kernels have gone wrong elsewhere.

use mila::nn::*;
use mila::prelude::*;
use mila::{Random, Result};
use mila_core::ops::{
    Adjustments, Bias, Draw, EmbeddingSpec, HeadGrads, HeadOutput, HeadScalar, HeadSpec, Math, Pick,
    Positions, RopeSpec, SamplerSpec, SoftCapSpec,
};
use serde_json::json;

use crate::support::{CPU, CUDA, Place, Results, built, differences, disagreements, in_each_dtype, result};

/// Ids below `bound`, with every fourth not scored.
fn targets(place: &Place, rows: usize, bound: usize) -> Result<Tensor> {
    let id = |row: usize| if row % 4 == 1 { -1.0 } else { ((row + 1) * (bound - 1) % bound) as f64 };
    Tensor::from_fn([rows], DType::I32, &place.device, id)
}

fn head(place: &Place, [rows, width, vocab]: [usize; 3], soft_cap: Option<f64>) -> Result<Results> {
    let input = place.values([rows, width], "input")?;
    let weight = place.noise([vocab, width], DType::F32, "weight", 0.5)?;
    let mut input_grad = place.poison(input.shape())?;
    let mut weight_grad = weight.clone();
    let mut total = Tensor::from_slice(&[3f64], [1], &place.device)?;
    let mut op =
        built(HeadSpec { width, vocab, soft_cap, math: Math::default(), teacher: None }, &input, place)?;
    let weight = Weights::Dense(weight);
    let targets = targets(place, rows, vocab)?;
    let grads =
        HeadGrads { of: HeadScalar::ScaledLoss(0.5), weight: Some(&mut weight_grad), input: &mut input_grad };
    op.get()?.run(&input, &weight, &targets, HeadOutput::TotalLoss(&mut total), Some(grads), None)?;
    if rows < 1000 {
        op.get()?.run(&input, &weight, &targets, HeadOutput::TotalLoss(&mut total), None, None)?;
    }
    Ok(vec![
        result("loss", &total),
        result("input gradient", &input_grad),
        result("weight gradient", &weight_grad),
    ])
}

in_each_dtype!(fused_cross_entropy, |dtype| {
    let sizes = [[7, 13, 5], [9, 8, 128], [11, 24, 1301]];
    let each =
        |size| [None, Some(1.5)].map(|cap| disagreements(dtype, |place| head(place, size, cap))).concat();
    sizes.into_iter().flat_map(each).collect()
});

// The backward pass takes two chunks of rows.
in_each_dtype!(soft_cap, |dtype| {
    disagreements(dtype, |place| {
        let rows = 521;
        let width = 9;
        let vocab = 13;
        let input = place.values([rows, width], "input")?;
        let weight = place.noise([vocab, width], DType::F32, "weight", 0.5)?;
        let mut logits = place.values([rows, vocab], "logits")?;
        let mut input_grad = place.poison(input.shape())?;
        let mut weight_grad = weight.clone();
        let mut op = built(SoftCapSpec { width, vocab, cap: 0.7, unpacks: false }, &input, place)?;
        op.get()?.backward(
            &input,
            &Weights::Dense(weight),
            &logits,
            Some(&mut weight_grad),
            &mut input_grad,
        )?;
        op.get()?.forward(&mut logits)?;
        Ok(vec![
            result("logits", &logits),
            result("input gradient", &input_grad),
            result("weight gradient", &weight_grad),
        ])
    })
});

#[test]
#[ignore = "needs CUDA"]
fn large_head_in_two_chunks() {
    assert_eq!(disagreements(DType::BF16, |place| head(place, [3901, 8, 70_001], None)), [""; 0]);
}

/// 43,008 x 50,264 elements are past 32-bit offsets, in a GEMM and in the kernel that adds its bias.
#[test]
#[ignore = "needs CUDA, and 9 GB"]
fn huge_logits_have_their_last_row() -> Result<()> {
    let rows = 43_008;
    let outputs = 50_264;
    let device = &*CUDA;
    let mut linear = Linear::declare(LinearConfig::new(1, outputs), device)?;
    linear.set_weights(&[&vec![2f32; outputs], &vec![1f32; outputs]])?;
    linear.to(DType::BF16)?;
    let mut logits = linear.build(Build::evaluation([rows, 1]))?.new_output()?;
    linear.forward(&Tensor::from_fn([rows, 1], DType::BF16, device, |row| (row % 5) as f64)?, &mut logits)?;

    let mut select = Embedding::declare(EmbeddingConfig::new(rows, outputs), device)?;
    select.to(DType::BF16)?;
    select.get_parameter("weight")?.bind(logits)?;
    let mut last = select.build(Build::evaluation([1, 1]))?.new_output()?;
    select.forward(&Tensor::from_slice(&[rows as i32 - 1], [1, 1], device)?, &mut last)?;
    assert!(last.to_vec::<f32>()?.iter().all(|&logit| logit == 5.0));
    Ok(())
}

in_each_dtype!(losses, |dtype| {
    let run = |place: &Place, loss: &mut dyn Loss, width: usize| -> Result<Results> {
        let input = place.values([7, width], "input")?;
        let mut mean = place.poison([1])?;
        let targets = if loss.kind() == "mse_loss" {
            place.values([7, width], "targets")?
        } else {
            targets(place, 7, width)?
        };
        let mut grad = place.poison(input.shape())?;
        loss.build(place.build(Build::training(input.shape())))?;
        loss.forward(&input, &targets, &mut mean)?;
        loss.backward(&input, &targets, Gradient::Overwrite(&mut grad))?;
        loss.backward(&input, &targets, Gradient::Add(&mut grad))?;
        Ok(vec![result(loss.kind(), &mean), result("gradient", &grad)])
    };
    let both = |place: &Place, width| -> Result<Results> {
        let squared = run(place, &mut MseLoss::new(&place.device), width)?;
        Ok([squared, run(place, &mut CrossEntropyLoss::new(&place.device), width)?].concat())
    };
    [13, 264].into_iter().flat_map(|width| disagreements(dtype, |place| both(place, width))).collect()
});

// bf16 can't tell 256 from 257, so the angle must never pass through it.
in_each_dtype!(rope_far_from_the_start, |dtype| {
    let run = |place: &Place, start| -> Result<Results> {
        let mut qkv = place.values([1, 2, 48], "qkv")?;
        let frequencies = (0..8).map(|pair| 0.3f64.powi(pair)).collect();
        built(RopeSpec { frequencies, magnitude: 1.0, head_size: 16, heads: 2, stride: 48 }, &qkv, place)?
            .get()?
            .forward(&mut qkv, Positions::From(start))?;
        Ok(vec![result(format!("from {start}"), &qkv)])
    };
    [256, 131_070].into_iter().flat_map(|start| disagreements(dtype, |place| run(place, start))).collect()
});

in_each_dtype!(gelu_does_not_overflow, |dtype| {
    let run = |function| -> Result<Results> {
        let mut gelu = Activation::new(ActivationConfig::new(function), &CUDA)?;
        let input = [20.0, -20.0].repeat(4);
        let [input, ones] =
            [input, vec![1.0; 8]].map(|values| Tensor::from_fn([8], dtype, &CUDA, |i| values[i]).unwrap());
        let mut output = gelu.build(Build::training([8]).dtype(dtype))?.new_output()?;
        let mut slopes = ones.clone();
        gelu.forward(&input, &mut output)?;
        gelu.backward(&input, &ones, Gradient::Overwrite(&mut slopes))?;
        Ok(vec![result("values", &output), result("slopes", &slopes)])
    };
    let expected = vec![(String::new(), [20.0, 0.0].repeat(4)), (String::new(), [1.0, 0.0].repeat(4))];
    [ActivationFunction::Gelu, ActivationFunction::GeluTanh]
        .into_iter()
        .flat_map(|function| differences(&run(function).unwrap(), &expected, 1e-7))
        .collect()
});

// On the grid of the 16-bit types nearly every logit has equals, so ties are cut in the middle.
in_each_dtype!(sampling, |dtype| {
    // The temperature, top-k, top-p, min-p and the penalty.
    let settings = [
        (0.0, 0, 1.0, 0.0, 1.0),
        (0.0, 0, 1.0, 0.0, 2.0),
        (1e-300, 0, 0.5, 0.0, 1.0),
        (1.0, 0, 1.0, 0.0, 1.0),
        (0.7, 5, 1.0, 0.0, 1.0),
        (1.3, 0, 0.6, 0.0, 1.0),
        (0.9, 40, 0.85, 0.0, 1.0),
        (1.0, 0, 1e-9, 0.0, 1.0),
        (2.0, 0, 1.0, 0.3, 1.0),
        (1.1, 90, 0.95, 0.1, 1.3),
    ];
    let draw = |index: usize| {
        let (temperature, top_k, top_p, min_p, penalty) = settings[index % settings.len()];
        let uniform = Random::new(5).uniform(index as u64);
        // A temperature that f32 can't hold splits ties by id on a GPU, and at random on the CPU.
        let uniform = if temperature < 1e-100 { 0.0 } else { uniform };
        Draw { penalty, temperature, top_k, top_p, min_p, uniform }
    };
    let draws: Vec<Draw> = (0..50).map(draw).collect();
    let run = |place: &Place, vocab, real, is_constrained: bool| -> Result<Results> {
        let logits = place.noise([draws.len(), vocab], place.arithmetic, "logits", 4.0)?;
        let spec = SamplerSpec { vocab, real };
        let seen =
            Vec::from_iter((0..50 * spec.set_words() as u64).map(|word| Random::new(6).bits(word) as u32));
        // Each row may draw a quarter of the ids, and always the first. The biases outgrow their first buffer.
        let word = |word: u64| (Random::new(7).bits(word) & Random::new(8).bits(word)) as u32 | 1;
        let allowed = Vec::from_iter((0..seen.len() as u64).map(word));
        let logits_of = |row: u32| (row % 4..real as u32).step_by(4 + row as usize).map(move |id| (row, id));
        let bias = |(row, id)| Bias { row, id, value: (id % 9) as f32 - 4.0 };
        let biases = Vec::from_iter((0..50).filter(|row| row % 3 > 0).flat_map(logits_of).map(bias));
        let adjustments = match is_constrained {
            true => Adjustments { seen: &seen, biases: &biases, allowed: &allowed },
            false => Adjustments { seen: &seen, ..Adjustments::default() },
        };
        // Each row has its choice and three alternatives.
        let mut picks = [Pick::default(); 4 * 50];
        built(spec, &logits, place)?.get()?.choose(&logits, &draws, adjustments, &mut picks)?;
        // One-hot, so that no tolerance takes a neighbouring id for the right one.
        let chosen = picks.iter().flat_map(|pick| (0..vocab as u32).map(|id| f32::from(id == pick.id)));
        Ok(vec![("ids".into(), chosen.collect()), ("logprobs".into(), picks.map(|pick| pick.logprob).into())])
    };
    [(8, 5, false), (601, 601, false), (8, 5, true), (601, 598, true)]
        .into_iter()
        .flat_map(|(vocab, real, is_constrained)| {
            disagreements(dtype, |place| run(place, vocab, real, is_constrained))
        })
        .collect()
});

// Few rows, so that each is cut into slices. Its last slice is all padding, and its first all -inf.
in_each_dtype!(sampling_from_slices, |dtype| {
    const VOCAB: usize = 4100;
    let settings = [
        (0.0, 0, 1.0),
        (1.0, 0, 1.0),
        (0.7, 1, 1.0),
        (0.7, 700, 1.0),
        (1.3, 0, 0.6),
        (0.9, 900, 0.85),
        (5.0, 0, 0.999),
    ];
    disagreements(dtype, |place| {
        let noise = place.noise([VOCAB], DType::F32, "logits", 4.0)?.to_vec::<f32>()?;
        let logit = |id: usize| if id < 600 { f64::NEG_INFINITY } else { noise[id].into() };
        let logits = Tensor::from_fn([1, VOCAB], place.arithmetic, &place.device, logit)?;
        let mut op = built(SamplerSpec { vocab: VOCAB, real: 3500 }, &logits, place)?;
        let mut results = Results::new();
        for (temperature, top_k, top_p) in settings {
            for uniform in [0.0, 0.37, 0.81] {
                let draw = Draw { penalty: 1.0, temperature, top_k, top_p, min_p: 0.0, uniform };
                let mut picks = [Pick::default(); 4];
                op.get()?.choose(&logits, &[draw], Adjustments::default(), &mut picks)?;
                let bits = picks.iter().flat_map(|pick| (0..13).map(|bit| (pick.id >> bit & 1) as f32));
                results.push((format!("the bits of the ids of {draw:?}"), bits.collect()));
                results.push((format!("the logprobs of {draw:?}"), picks.map(|pick| pick.logprob).into()));
            }
        }
        Ok(results)
    })
});

/// The gradient of a table of 50 ids, one of which is most of the text and one of which is padding.
fn skewed_embedding(place: &Place, rows: usize, width: usize) -> Result<Results> {
    let id = |row: usize| Random::new(8).below(row as u64, 150).saturating_sub(100) as f64;
    let ids = Tensor::from_fn([1, rows], DType::I32, &place.device, id)?;
    let mut grad = place.noise([50, width], DType::F32, "grad", 1.0)?;
    let mut op = built(EmbeddingSpec { context: None, width, padding: Some(7) }, &ids, place)?;
    op.get()?.backward(&ids, None, &place.values([1, rows, width], "output")?, Some(&mut grad), None)?;
    // Apart, since the common id's sums would hide an error in the others.
    let grad = grad.to_vec::<f32>()?;
    Ok(vec![("the common id".into(), grad[..width].into()), ("the other ids".into(), grad[width..].into())])
}

// The rows are one piece, whole pieces, and more than one sorted chunk.
in_each_dtype!(embedding_of_skewed_text, |dtype| {
    let sizes = [(31, 8), (64, 5), (2100, 264)];
    sizes
        .into_iter()
        .flat_map(|(rows, width)| disagreements(dtype, |place| skewed_embedding(place, rows, width)))
        .collect()
});

#[test]
#[ignore = "needs CUDA"]
fn large_embedding_in_two_merges() {
    assert_eq!(disagreements(DType::F32, |place| skewed_embedding(place, 34_000, 4)), [""; 0]);
}

fn optimize(place: &Place, config: serde_json::Value, clip: f64) -> Result<Results> {
    // The first weight spans two chunks, and is not whole packs. The experts are stacks of tall and of wide matrices,
    // and Muon takes those of both layers as one batch.
    let experts: MoeConfig = serde_json::from_value(json!({"width": 29, "hidden": 17, "experts": 3}))?;
    let mut layer = Sequential::new()
        .then(Linear::declare(LinearConfig::new(571, 29), &place.device)?)
        .then(Moe::declare(experts.clone(), &place.device)?)
        .then(Moe::declare(experts, &place.device)?)
        .then(Linear::declare(LinearConfig::new(29, 11), &place.device)?);
    layer.init_weights(&InitSpec::new(1))?;
    layer.build([1, 1, 571])?;
    let mut optimizer = Optimizer::new(&serde_json::from_value(config)?, &layer)?.with_clip(clip)?;
    let mut results = Vec::new();
    for step in 0..4 {
        for (name, parameter) in layer.named_parameters(Depth::All) {
            let noise = place.values(parameter.spec().shape, &format!("{name} {step}"))?;
            parameter.grad_mut()?.add_scaled(&noise, if step == 2 { f64::NAN } else { 1.0 })?;
        }
        optimizer.step_scaled(1.0 / f64::from(step + 1))?;
        // A step with a non-finite gradient changes nothing, and leaves the gradient for the caller to see.
        assert_eq!(optimizer.grad_norm()?.is_finite(), step != 2);
        if step == 2 {
            let grads = layer
                .named_parameters(Depth::All)
                .into_iter()
                .map(|(_, parameter)| parameter.grad().unwrap());
            assert!(grads.flat_map(|grad| grad.to_vec::<f32>().unwrap()).all(f32::is_nan));
            layer.clear_gradients()?;
        } else {
            results.push(("norm".into(), vec![optimizer.grad_norm()? as f32]));
        }
    }
    for dict in [layer.state_dict()?, optimizer.state_dict()?] {
        results.extend(dict.names().map(|name| result(name, &dict.get(name).unwrap())));
    }
    Ok(results)
}

#[test]
#[ignore = "needs CUDA"]
fn optimizers() {
    let table = [
        (json!({"type": "adamw", "lr": 0.01, "groups": [{"match": "*bias", "lr": 0.1}]}), 1.0),
        (json!({"type": "adamw", "lr": 0.01, "weight_decay": 3.0}), 0.0),
        (json!({"type": "sgd", "lr": 0.1}), 1e6),
        (json!({"type": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.5}), 20.0),
        (json!({"type": "muon", "lr": 0.1, "momentum": 0.8, "weight_decay": 0.5}), 20.0),
        (json!({"type": "muon", "iterations": 2, "groups": [{"match": "*.up", "lr": 0.3}]}), 0.0),
    ];
    for (config, clip) in table {
        assert_eq!(
            disagreements(DType::F32, |place| optimize(place, config.clone(), clip)),
            [""; 0],
            "{config}"
        );
    }
}

#[test]
#[ignore = "needs CUDA"]
fn tensors_travel_whole_and_clones_are_snapshots() -> Result<()> {
    // More than the staging buffer holds.
    let on_host = Tensor::from_fn([3_000_001], DType::F32, &CPU, |i| i as f64)?;
    let mut on_gpu = on_host.to(&CUDA, DType::F32)?;
    let snapshot = on_gpu.clone();
    on_gpu.clear()?;
    assert!(snapshot.to_vec::<f32>()? == on_host.to_vec::<f32>()?);
    assert!(on_gpu.to_vec::<f32>()?.iter().all(|&value| value == 0.0));
    assert!(on_gpu.as_slice::<f32>().is_err());
    Ok(())
}
