//! A traced layer in all that a built-in one does.

use mila::lazy::LazyTensor;
use mila::nn::{ActivationFunction, Flatten, FlattenConfig, GluConfig, Linear, Model, ModelConfig};
use mila::nn::{
    Batch, Conv2d, ConvConfig, Depth, InitSpec, LinearConfig, LoraConfig, MaxPool2d, MaxPoolConfig, Mlp,
    MlpConfig, NoSettings, Sequential, Trace, Traced, formulas,
};
use mila::{LanguageModel, OperationKind, Result, Sampling, gradcheck, prelude::*};

use crate::common::runs::Scratch;
use crate::common::{
    VOCAB, assert_all_close, assert_close, assert_refused, cpu, gradients, model, random_ids, randomise,
};
use crate::formulas::{Mixer, MixerConfig, hybrid};
use crate::{both_passes, values};

fn mixer(dtype: DType) -> Result<Traced<Mixer>> {
    let mixer = Traced::declare(MixerConfig::new(4).with_dropout(0.2), &cpu())?;
    randomise(&mixer, dtype);
    Ok(mixer)
}

#[test]
fn it_trains_from_json_resumes_and_loads() -> Result<()> {
    let scratch = Scratch::new();
    let block = format!("model.block={}", hybrid(VOCAB)["block"]);
    let changes = [&*block, "model.block.attention.dropout=0.1", "train.steps=90"];
    scratch.train("whole", &changes)?;
    let recomputed = [&changes[..], &["train.recompute=true"]].concat();
    scratch.resume("parts", &recomputed, Some(7))?;
    let mut trained = scratch.resume("parts", &recomputed, None)?.model;
    assert_eq!(scratch.read("whole/model.safetensors"), scratch.read("parts/model.safetensors"));
    let losses = Vec::from_iter(scratch.metrics("whole").iter().map(|line| line["loss"].as_f64().unwrap()));
    assert!(losses[89] < 0.7 * losses[0], "{losses:?}");
    let greedy = Sampling::greedy(5);
    assert_eq!(
        LanguageModel::open(scratch.path("whole"), &cpu())?.complete("the", &greedy)?,
        trained.complete("the", &greedy)?
    );
    Ok(())
}

#[test]
fn freezing_leaves_the_other_gradients_as_they_are() -> Result<()> {
    let run = |frozen: &[&str]| {
        let mut mixer = mixer(DType::F64)?;
        frozen.iter().try_for_each(|pattern| mixer.freeze(pattern))?;
        let plan = mixer.build(Build::training([2, 5, 4]).seed(1).poisoned())?;
        both_passes(&mut mixer, &plan, [2, 5, 4])
    };
    let all = run(&[])?;
    for frozen in [&["taps"][..], &["inner"], &["taps", "inner", "attention"]] {
        let mut expected = all.clone();
        expected.retain(|(name, _)| !frozen.iter().any(|pattern| name.starts_with(pattern)));
        assert!(expected.len() < all.len());
        assert_all_close(&run(frozen)?, &expected, 1e-12, frozen[0]);
    }
    Ok(())
}

#[test]
fn its_children_take_adapters() -> Result<()> {
    let mixer = Traced::<Mixer>::declare(MixerConfig::new(4), &cpu())?;
    mixer.add_adapters(&LoraConfig::new(2).with_targets(&["inner", "q_proj"]))?;
    assert_eq!(mixer.trainable_count(), 2 * 2 * (4 + 4));
    let check = gradcheck::layer(mixer, [2, 5, 4], &cpu())?;
    assert!(check.passed && check.elements == 32 + 40, "{check:?}");
    Ok(())
}

#[test]
fn its_parameters_can_be_bf16() -> Result<()> {
    let x = values("x", [2, 5, 4], DType::F32, &cpu());
    let mut mixer = mixer(DType::BF16)?;
    let mut run = |dtype| {
        mixer.to(dtype)?;
        let mut y = mixer.build(Build::evaluation(x.shape()))?.new_output()?;
        mixer.forward(&x, &mut y)?;
        y.to_vec::<f64>()
    };
    assert_close(&run(DType::BF16)?, &run(DType::F32)?, 2e-5, "bf16");
    Ok(())
}

#[test]
fn its_steps_and_children_can_be_captured() -> Result<()> {
    let device = cpu();
    let batch = [Batch::new(&random_ids("ids", 10, VOCAB), &random_ids("next", 10, VOCAB), 5, &device)?];
    let run = |patterns: &[&str]| {
        let mut model = model(&hybrid(VOCAB), DType::F64, &device);
        let plan = model.build(Build::training([2, 5]).capture(patterns.iter().copied()))?;
        model.backpropagate(&batch)?;
        anyhow::Ok((plan, gradients(&model)))
    };
    let (plan, captured_gradients) = run(&["blocks.0.attention*"])?;
    assert_all_close(&captured_gradients, &run(&[])?.1, 1e-12, "captures change nothing");

    let name = |part: &str| format!("blocks.0.attention{part}");
    let value = |part: &str| plan.activation(&name(part)).map(LazyTensor::from);
    let gradient = |part: &str| plan.gradient(&name(part)).map(LazyTensor::from);
    let decay = value(".decay")?;
    assert_close(&decay.to_vec()?, &value(".inner")?.sigmoid().to_vec()?, 1e-12, "decay");
    let chained = ((gradient(".decay")? * &decay)? * (1 - &decay)?)?;
    assert_close(&gradient(".inner")?.to_vec()?, &chained.to_vec()?, 1e-12, "its gradient");
    assert_eq!(value(".inner#2")?.to_vec::<f64>()?, value("")?.to_vec::<f64>()?);
    Ok(())
}

/// A fused `Mlp`'s twin, with a formula of the catalogue inside.
#[derive(Clone, Module)]
struct Gated {
    up: Linear,
    gate: formulas::SwiGlu,
    down: Linear,
}

impl Formula for Gated {
    type Config = NoSettings;

    fn declare(_: NoSettings, device: &Device) -> Result<Self> {
        let linear = |inputs, outputs| Linear::declare(LinearConfig::new(inputs, outputs), device);
        Ok(Self {
            up: linear(5, 14)?,
            gate: Formula::declare(GluConfig::default(), device)?,
            down: linear(7, 5)?,
        })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let [gate, up] = trace.call(&self.up, x)?.chunk(-1)?;
        trace.call(&self.down, &self.gate.forward(&LazyTensor::concatenate([&up, &gate], -1)?, trace)?)
    }
}

#[test]
fn it_equals_its_fused_twin() -> Result<()> {
    let config = MlpConfig::new(5, 7).with_gated(true).with_activation(ActivationFunction::Silu);
    let run = |layer: &mut dyn Layer| {
        randomise(layer, DType::F64);
        let plan = layer.build([3, 4, 5])?;
        both_passes(layer, &plan, [2, 3, 5])
    };
    let mut traced = Traced::<Gated>::declare(NoSettings {}, &cpu())?;
    assert_all_close(&run(&mut traced)?, &run(&mut Mlp::declare(config, &cpu())?)?, 1e-12, "twin");
    let kinds = Vec::from_iter(traced.operations().into_iter().map(|(_, info)| info.kind));
    assert_eq!(kinds, [OperationKind::Traced, OperationKind::Linear, OperationKind::Linear]);
    Ok(())
}

/// A residual branch whose child changes the sizes of images.
#[derive(Clone, Module)]
struct Pooled {
    body: Sequential,
}

impl Formula for Pooled {
    type Config = NoSettings;

    fn declare(_: NoSettings, device: &Device) -> Result<Self> {
        let body = Sequential::new()
            .then(Conv2d::declare(ConvConfig::new(2, 3, 3), device)?)
            .then(MaxPool2d::declare(MaxPoolConfig::new(2), device)?)
            .then(Flatten::declare(FlattenConfig::default(), device)?);
        Ok(Self { body })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        trace.call(&self.body, x)?.mean_over(&[1])? * x.flatten(1, -1)?
    }
}

#[test]
fn its_children_follow_a_smaller_image() -> Result<()> {
    let mut layer = Traced::<Pooled>::declare(NoSettings {}, &cpu())?;
    randomise(&layer, DType::F64);
    let mut run = |largest: [usize; 4]| {
        let plan = layer.build(Build::training(largest).poisoned())?;
        both_passes(&mut layer, &plan, [2, 2, 6, 7])
    };
    assert_all_close(&run([3, 2, 9, 8])?, &run([2, 2, 6, 7])?, 1e-12, "smaller");
    Ok(())
}

/// An embedding that scales its rows.
#[derive(Clone, Module)]
struct Scaled {
    table: mila::nn::Parameter,
}

impl Formula for Scaled {
    type Config = NoSettings;

    const TAKES_IDS: bool = true;

    fn declare(_: NoSettings, device: &Device) -> Result<Self> {
        Ok(Self { table: mila::nn::Parameter::new([7, 4], mila::nn::Init::Normal { std: 1.0 }, device) })
    }

    fn forward(&self, ids: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        trace.parameter(&self.table)?.index_select(0, ids)? * 2
    }
}

#[test]
fn it_can_be_the_embedding() -> Result<()> {
    let device = cpu();
    let check = gradcheck::layer(
        Traced::<Scaled>::declare(NoSettings {}, &device)?,
        gradcheck::Input::Ids([2, 5].into(), 7),
        &device,
    )?;
    assert!(check.passed, "{check:?}");

    mila::nn::register::<Traced<Scaled>>("scaled")?;
    let config = r#"{"vocab": 7, "context": 8, "width": 4, "layers": 1, "embedding": "scaled"}"#;
    let mut model = Model::declare(ModelConfig::from_json(config)?, &device)?;
    model.init_weights(&InitSpec::new(0))?;
    assert_eq!(model.named_parameters(Depth::All)[0].0, "embedding.table");
    let mut logits = model.build(Build::evaluation([1, 2]))?.new_output()?;
    assert_refused(
        model.forward(&Tensor::from_slice(&[1, 7], [1, 2], &device)?, &mut logits),
        "index 7 is out of range",
    );
    Ok(())
}
