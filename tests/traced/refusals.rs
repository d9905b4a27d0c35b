//! What a formula or a config gets wrong is an error that says so.

use mila::lazy::LazyTensor;
use mila::nn::{
    Init, InitSpec, LayerConfig, Linear, LinearConfig, Parameter, Sequential, Site, Trace, Traced,
};
use mila::{Result, prelude::*};
use serde_json::json;

use crate::common::{assert_refused, cpu};
use crate::values;

#[config(new(fault))]
struct FaultyConfig {
    fault: usize,
}

#[derive(Clone, Module)]
struct Faulty {
    weight: Parameter,
    children: [Linear; 2],
    #[module(skip)]
    unlisted: (Parameter, Linear),
    #[module(skip)]
    elsewhere: LazyTensor,
    fault: usize,
}

type Fault = fn(&Faulty, &LazyTensor, &Trace) -> Result<LazyTensor>;

/// Each is built for `[2, 3, 4]`, and then run on `[1, 3, 4]`.
const FAULTS: &[(Fault, &str)] = &[
    (
        |own, x, trace| x * trace.parameter(&own.weight)?,
        "can't build `0`: `faulty` can't take [2, 3, 4]: can't broadcast [[2, 3, 4], [5]]",
    ),
    (|own, x, trace| x * trace.parameter(&own.unlisted.0)?, "none of its fields"),
    (|own, x, trace| trace.call(&own.unlisted.1, x), "calls a `linear` that is none of its fields"),
    (|own, x, trace| trace.call(&own.children[0], &x.slice(2, 1..)?), "can't build `0.children.0`"),
    (|own, x, _| x * LazyTensor::from(own.weight.to_tensor()?).sum(0)?, "use `trace.parameter`"),
    (|own, x, _| x * LazyTensor::from(own.weight.dense()?).sum(0)?, "use `trace.parameter`"),
    (|own, x, _| x * &own.elsewhere, "a lazy tensor that was made elsewhere"),
    (|_, x, _| x * x.sum(None)?.item::<f64>()?, "`faulty` can't take [2, 3, 4]"),
    (|_, x, _| x.slice(2, ..0), "its output [2, 3, 0] is empty"),
    (|_, x, trace| trace.window(&x.flatten(0, -1)?, 2), "[24] has no time"),
    (|_, x, trace| trace.window(x, 0), "`taps` must be from 1"),
    (|own, x, trace| trace.update(&own.weight, x).map(|()| x.clone()), "mark it `#[module(buffer)]`"),
    (
        |_, x, _| Ok(if x.size(0)? > 1 { x.sin() } else { x.cos() }),
        "in `0` (faulty): `faulty` can't take [1, 3, 4]: it takes other steps",
    ),
    (|own, x, trace| trace.call(&own.children[x.size(0)? - 1], x), "it takes other steps"),
    (|_, x, _| Ok([x.clone()][x.size(0)? - 1].clone()), "it panicked"),
];

impl Formula for Faulty {
    type Config = FaultyConfig;

    fn declare(FaultyConfig { fault }: FaultyConfig, device: &Device) -> Result<Self> {
        let linear = || Linear::new(LinearConfig::new(4, 4), device);
        Ok(Self {
            weight: Parameter::new([5], Init::ONES, device),
            children: [linear()?, linear()?],
            unlisted: (Parameter::new([4], Init::ONES, device), linear()?),
            elsewhere: LazyTensor::from_slice(&[2f32], [1], device)?,
            fault,
        })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        FAULTS[self.fault].0(self, x, trace)
    }
}

#[test]
fn a_faulty_formula_is_refused() -> Result<()> {
    for (fault, (_, cause)) in FAULTS.iter().enumerate() {
        let mut network = Sequential::new().then(Traced::<Faulty>::new(FaultyConfig::new(fault), &cpu())?);
        let x = values("x", [1, 3, 4], DType::F32, &cpu());
        assert_refused(
            network.build([2, 3, 4]).and_then(|plan| network.forward(&x, &mut plan.new_output()?)),
            cause,
        );
    }
    Ok(())
}

#[test]
fn a_wrong_call_is_refused_and_the_layer_goes_on() -> Result<()> {
    let device = cpu();
    let mut layer = mila::nn::Mish::new(mila::nn::NoSettings {}, &device)?;
    let input = |shape: &[usize], dtype| values("x", Shape::try_from(shape).unwrap(), dtype, &device);
    let x = input(&[2, 3], DType::F32);
    let mut y = x.clone();
    assert_refused(layer.forward(&x, &mut y), "not built");
    layer.build(Build::evaluation([2, 3]))?;
    assert_refused(layer.forward(&input(&[3, 3], DType::F32), &mut y), "[3, 3] is larger than the [2, 3]");
    assert_refused(layer.forward(&input(&[6], DType::F32), &mut y), "another rank");
    assert_refused(layer.forward(&input(&[0, 3], DType::F32), &mut y), "is empty");
    assert_refused(layer.forward(&input(&[2, 3], DType::F64), &mut y), "built for f32");
    assert_refused(layer.forward(&x, &mut input(&[2, 3], DType::F64)), "can't go into");
    assert_refused(layer.backward(&x, &x, Gradient::Overwrite(&mut y)), "built for evaluation");
    layer.forward(&x, &mut y)?;
    let first = x.to_vec::<f64>()?[0];
    assert!((y.to_vec::<f64>()?[0] - first * first.exp().ln_1p().tanh()).abs() < 1e-6);
    Ok(())
}

#[test]
fn a_wrong_config_or_shape_of_the_catalogue_is_refused() {
    let conv = |key: &str, value| json!({"type": "conv2d", "in_channels": 2, "out_channels": 4, "kernel_size": 3, key: value});
    for (config, cause) in [
        (
            conv("in_channels", json!(3)),
            "`conv2d` can't take [1, 2, 4, 4]: that has 2 channels, and `in_channels` is 3",
        ),
        (conv("kernel_size", json!(5)), "a window that spans 5 does not fit in an axis of 4"),
        (
            conv("kernel_size", json!([3, 3, 3])),
            "`kernel_size` takes one number or a list of 2, got a list of 3",
        ),
        (conv("kernel_size", json!("3")), "`kernel_size`: expected a number, or a list"),
        (conv("stride", json!(0)), "`stride` must be from 1"),
        (conv("groups", json!(4)), "`groups` must divide"),
        (conv("padding", json!("full")), "`padding`: expected \"same\", \"valid\""),
        (conv("padding", json!(1u64 << 62)), "`padding` must be from"),
        (conv("strides", json!(1)), "did you mean `stride`"),
        (json!({"type": "conv1d"}), "`in_channels` must be from 1"),
        (
            json!({"type": "conv1d", "in_channels": 2, "out_channels": 1, "kernel_size": 1}),
            "and then 1 spatial axes",
        ),
        (
            json!({"type": "conv_transpose2d", "in_channels": 2, "out_channels": 1, "kernel_size": 1, "padding": 2}),
            "leaves nothing",
        ),
        (json!({"type": "max_pool2d", "kernel_size": 2, "padding": 2}), "at most half"),
        (json!({"type": "adaptive_avg_pool2d"}), "`output_size` must be from 1"),
        (json!({"type": "upsample"}), "give one of `size` and `scale_factor`"),
        (json!({"type": "upsample", "scale_factor": 2, "mode": "linear"}), "this `mode` is for 1"),
        (json!({"type": "pixel_shuffle", "upscale_factor": 2}), "a multiple of 4"),
        (json!({"type": "unflatten", "dim": 2, "unflattened_size": [3, -1]}), "can't split axis 2"),
        (json!({"type": "batch_norm", "num_features": 3}), "expected [batch, 3, ..]"),
        (json!({"type": "group_norm", "num_groups": 4, "num_channels": 2}), "must divide"),
        (json!({"type": "reflection_pad", "padding": [4, 0]}), "can't be reflected by 4"),
        (json!({"type": "zero_pad", "padding": [1]}), "two numbers for each axis"),
        (json!({"type": "celu", "alpha": 0}), "`alpha` must be above 0"),
        (json!({"type": "glu", "dim": 0}), "into 2 equal parts"),
        (json!({"type": "softmin"}), "give the `dim`"),
        (json!({"type": "max_pool2d", "kernel_size": 2, "dilation": 5, "padding": 1}), "has only padding"),
        (json!({"type": "relu"}), r#"write {"type": "activation", "function": "relu"}"#),
        (json!({"type": "mine"}), "`mila::nn::register`"),
        (json!({"type": "clamp"}), "give `min`, `max` or both"),
        (json!({"type": "add"}), "`add` is an operator, and not a layer"),
        (json!({"type": "l1_loss"}), "`LayerConfig::declare_loss`"),
    ] {
        let build = || {
            let mut layer =
                serde_json::from_value::<LayerConfig>(config)?.declare(&Site::default(), &cpu())?;
            layer.init_weights(&InitSpec::new(0))?;
            layer.build([1, 2, 4, 4])
        };
        assert_refused(build(), cause);
    }
}

#[test]
fn a_loss_refuses_targets_that_do_not_fit() -> Result<()> {
    let device = cpu();
    let x = values("x", [3, 2], DType::F32, &device);
    for (kind, targets, cause) in [
        ("l1_loss", values("t", [3, 1], DType::F32, &device), "the targets must be [3, 2]"),
        ("nll_loss", values("t", [3], DType::F32, &device), "must be i32 classes of [3]"),
        ("huber_loss", values("t", [3], DType::F32, &device), "the targets must be [3, 2], got [3]"),
        (
            "cross_entropy_loss",
            Tensor::from_slice(&[0, 2, 1], [3], &device)?,
            "the target 2 is not one of 2 classes",
        ),
    ] {
        let mut loss = LayerConfig::new(kind, &json!({}))?.declare_loss(&device)?;
        let mut output = loss.build(x.shape())?.new_output()?;
        assert_refused(loss.forward(&x, &targets, &mut output), cause);
    }
    Ok(())
}

#[test]
fn an_operator_says_how_to_build_it_for_inputs_that_broadcast() -> Result<()> {
    let mut mul = LayerConfig::new("mul", &json!({}))?.declare_operator(&cpu())?;
    let mut output = mul.build([2, 3])?.new_output()?;
    let inputs = [&values("a", [2, 3], DType::F32, &cpu()), &values("b", [3], DType::F32, &cpu())];
    assert_refused(mul.apply(&inputs, &mut output), "`set_other_shapes`");
    Ok(())
}
