//! Distillation, DPO, scores and calibrated quantization, on a GPU.

use mila::nn::*;
use mila::prelude::*;
use mila::{DataSource, LanguageModel, Mode, QuantizeOptions, Result, ScoreOptions};
use mila_core::backend::Workspace;
use mila_core::ops::{HeadGrads, HeadOutput, HeadScalar, HeadSpec, HeadTeacher, Math, Op, TeacherSpec};
use serde_json::{Value, json};

use crate::common::runs::Scratch;
use crate::common::{assert_close, ranks};
use crate::support::{CPU, CUDA, Place, Results, disagreements, in_each_dtype, result};

const SHAPE: [usize; 2] = [2, 19];

fn model(place: &Place, mut config: Value, seed: u64) -> Result<Model> {
    config["context"] = SHAPE[1].into();
    config["layers"] = 1.into();
    config["init"] = json!({"std": 0.25});
    let model = Model::declare(serde_json::from_value(config)?, &place.device)?;
    let mut init = InitSpec::new(seed);
    if model.config().lora.is_some() {
        init = init.with("*.lora_b", Init::Normal { std: 0.1 });
    }
    model.init_weights(&init)?;
    Ok(model)
}

/// The vocabularies are no multiples of 64, so each head takes two GEMMs.
fn distil(place: &Place, student: &Value, teacher: &Value, settings: [f64; 2]) -> Result<Results> {
    let mut student = model(place, student.clone(), 1)?;
    let mut teacher = model(place, teacher.clone(), 2)?;
    student.build(place.build(Build::training(SHAPE)).against(&teacher))?;
    teacher.build(place.build(Build::evaluation(SHAPE)))?;
    let ids = place.ids([39], "ids", 69)?.to_vec::<i32>()?;
    let targets = Vec::from_iter((1..39).map(|at| if at % 7 == 1 { Batch::IGNORE } else { ids[at] }));
    let batch = Batch::new(&ids[..38], &targets, SHAPE[1], &place.device)?;
    let mut hidden = place.poison([SHAPE[0], SHAPE[1], teacher.config().width])?;
    teacher.hidden_states(&batch, &mut hidden)?;
    let teaching = Teaching::new(&teacher, &hidden).temperature(settings[0]).label_weight(settings[1]);
    student.backpropagate_against(&batch, &teaching, &mut |_| Ok(()))?;
    let metrics = student.take_metrics()?.clone();
    let grads = student.named_parameters(Depth::All).into_iter().filter_map(|(_, own)| own.grad());
    let mut results = vec![("gradients".into(), grads.flat_map(|grad| result("", &grad).1).collect())];
    results.extend(
        [("loss", metrics.loss), ("kl", metrics.kl)].map(|(name, own)| (name.into(), vec![own as f32])),
    );

    student.build(place.build(Build::evaluation(SHAPE)).against(&teacher))?;
    student.evaluate_against(&batch, &teaching)?;
    results.push(("kl in evaluation".into(), vec![student.take_metrics()?.kl as f32]));
    Ok(results)
}

in_each_dtype!(distillation_follows_the_cpu, |dtype| {
    let lora = json!({"rank": 3, "alpha": 2, "targets": ["head", "q_proj"]});
    let cases = [
        (json!({"vocab": 71, "width": 24}), json!({"vocab": 71, "width": 16}), [1.0, 0.0]),
        (
            json!({"vocab": 71, "width": 24, "head": {"soft_cap": 2.5}, "lora": lora}),
            json!({"vocab": 69, "width": 32, "head": {"scale": 0.75, "soft_cap": 3}}),
            [1.5, 0.25],
        ),
        (json!({"vocab": 69, "width": 16}), json!({"vocab": 133, "width": 16}), [0.75, 0.0]),
    ];
    let compare = |(student, teacher, settings)| {
        disagreements(dtype, |place| distil(place, &student, &teacher, settings))
    };
    cases.map(compare).concat()
});

/// The logits are too many for one chunk. Both weights are f32, so they take turns in the one conversion buffer.
#[test]
#[ignore = "needs CUDA"]
fn a_teacher_is_compared_chunk_by_chunk() {
    let faults = disagreements(DType::BF16, |place| {
        let rows = 3901;
        let math = Math::default();
        let teacher = TeacherSpec { width: 8, vocab: 70, scale: 1.0, soft_cap: None, math };
        let spec = HeadSpec { width: 8, vocab: 70_001, soft_cap: None, math, teacher: Some(teacher) };
        let input = place.values([rows, 8], "input")?;
        let hidden = place.values([rows, 8], "hidden")?;
        let table = |vocab, name| place.noise([vocab, 8], DType::F32, name, 0.5).map(Weights::Dense);
        let [own, theirs] = [table(spec.vocab, "own")?, table(teacher.vocab, "theirs")?];
        // Few rows are scored, to keep the emulator's time down.
        let target = |row: usize| if row.is_multiple_of(390) { row as f64 } else { -1.0 };
        let targets = Tensor::from_fn([rows], DType::I32, &place.device, target)?;
        let mut totals = Tensor::zeros([3], DType::F64, &place.device)?;
        let mut input_grad = place.poison(input.shape())?;

        let mut op = Op::new(spec);
        let mut workspace = Workspace::new(&place.device, place.arithmetic, Mode::Training, true);
        op.build(input.shape(), &mut workspace)?;
        workspace.finish(false)?;
        let teacher = HeadTeacher { input: &hidden, weight: &theirs, temperature: 1.0, label_weight: 0.0 };
        let grads = HeadGrads { of: HeadScalar::ScaledLoss(1.0), weight: None, input: &mut input_grad };
        op.get()?.run(
            &input,
            &own,
            &targets,
            HeadOutput::TotalsAgainst(teacher, &mut totals),
            Some(grads),
            None,
        )?;
        Ok(vec![result("totals", &totals), result("input gradient", &input_grad)])
    });
    assert_eq!(faults, [""; 0]);
}

#[test]
#[ignore = "needs CUDA"]
fn runs_of_both_objectives_follow_the_cpu() -> Result<()> {
    let scratch = Scratch::new();
    let pair = |index: usize| json!({"prompt": "the ".repeat(1 + index % 3), "chosen": &"cat sat"[..2 + index % 5], "rejected": "dog"});
    scratch.write("pairs.jsonl", String::from_iter((0..10).map(|index| format!("{}\n", pair(index)))));
    scratch.train("teacher", &[])?;
    let pairs = format!("data.train={}", json!(scratch.path("pairs.jsonl")));
    let distill =
        format!("train.objective={}", json!({"type": "distill", "teacher": scratch.path("teacher")}));
    let dpo =
        [&*pairs, "train.objective=dpo", "train.sequence=auto", "model.context=64", "train.score=generate"];
    for (name, changes) in [("dpo", &dpo[..]), ("distill", &[&*distill])] {
        let config = scratch
            .config(&[changes, &["train.steps=3", "train.optimizer=sgd", "report.sample_tokens=0"]].concat());
        for device in [&*CPU, &*CUDA] {
            mila::train(
                &config,
                &scratch.options(&format!("{name}-{}", device.backend().is_host())),
                device,
                |_| {},
            )?;
        }
        ranks::assert_follows(&scratch, &format!("{name}-false"), &format!("{name}-true"));
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn choices_and_calibrated_rounding_follow_the_cpu() -> Result<()> {
    let scratch = Scratch::new();
    scratch.train("run", &["model.width=16", "model.layers=1", "train.sequence=32"])?;
    let question = |index: usize| json!({"prompt": &"the cat sat on"[..3 + index], "choices": [" a", "t d", "o"], "answer": index % 3});
    scratch.write("quiz.jsonl", String::from_iter((0..11).map(|index| format!("{}\n", question(index)))));
    let mut found = Vec::new();
    for device in [&*CPU, &*CUDA] {
        let mut model = LanguageModel::open(scratch.path("run"), device)?;
        let mut data = model.data_config();
        data.train = vec![DataSource::Path(scratch.path("quiz.jsonl"))];
        let scores = model.score(&data, &ScoreOptions::default(), |_| {})?;

        let mut options = QuantizeOptions::default();
        scratch.write("long.txt", crate::common::runs::TEXT.repeat(14));
        options.data.train = vec![DataSource::Path(scratch.path("long.txt"))];
        options.tokens = 512;
        options.distill_epochs = 1;
        let quantized = model.quantize(scratch.path(&format!("small-{}", found.len())), &options, |_| {})?;
        assert!(quantized.kl < quantized.plain_kl, "{device}: {quantized:?}");
        found.push((scores, quantized.plain_kl));
    }
    assert_eq!(found[0].0, found[1].0);
    // The CPU also rounds the activations.
    assert_close(&[found[1].1], &[found[0].1], 0.1, "the KL of plain rounding");
    Ok(())
}
