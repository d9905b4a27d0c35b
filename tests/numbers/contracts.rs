//! What components promise beside their numbers: refusals, first values, reports and shapes.

use mila::nn::*;
use mila::prelude::*;
use mila::{Mode, OperationKind, Random};
use serde_json::json;

use crate::common::*;
use crate::subject::declare;

/// 3 ids and 4 positions of width 1: `wte[id]` is `10 * id`, and `wpe[position]` is `position`.
fn counting_lpe(device: &Device) -> Lpe {
    let lpe = Lpe::declare(LpeConfig::new(3, 4, 1), device).unwrap();
    lpe.set_weights::<f32>(&[&[0.0, 10.0, 20.0], &[0.0, 1.0, 2.0, 3.0]]).unwrap();
    lpe
}

#[test]
fn lpe_decodes_at_absolute_positions_and_adds_into_both_tables() {
    let device = cpu();
    let mut lpe = counting_lpe(&device);
    let mut output = lpe.build([2, 2]).unwrap().new_output().unwrap();
    let table: [(&[i32], _, _, &[f32]); 3] = [
        (&[2], [1, 1], 3, &[23.0]),
        (&[1, 0], [2, 1], 2, &[12.0, 2.0]),
        (&[2, 1, 2, 0], [2, 2], 1, &[21.0, 12.0, 21.0, 2.0]),
    ];
    for (ids, shape, position, expected) in table {
        lpe.decode(&Tensor::from_slice(ids, shape, &device).unwrap(), &mut output, position).unwrap();
        assert_eq!(output.to_vec::<f32>().unwrap(), expected);
    }
    let ids = Tensor::from_slice(&[2, 1, 2, 2], [2, 2], &device).unwrap();
    let grad = tensor(&[1.0, 2.0, 4.0, 8.0], [2, 2, 1], DType::F32, &device);
    for _ in 0..2 {
        lpe.backward(&ids, &grad).unwrap();
    }
    let expected = [("wte".into(), vec![0.0, 4.0, 26.0]), ("wpe".into(), vec![10.0, 20.0, 0.0, 0.0])];
    assert_eq!(gradients(&lpe), expected);
}

#[test]
fn lpe_refuses_misuse() {
    let device = cpu();
    let ids =
        |id: i32, shape: [usize; 2]| Tensor::from_fn(shape, DType::I32, &device, |_| id.into()).unwrap();
    let mut lpe = counting_lpe(&device);
    let mut output = Tensor::zeros([64], DType::F32, &device).unwrap();
    let grad = Tensor::zeros([1, 1, 1], DType::F32, &device).unwrap();
    assert_refused(Lpe::declare(LpeConfig::new(3, 4, 1), &device).unwrap().build([1, 1]), "`wte` is unbound");
    assert_refused(Lpe::new(LpeConfig::new(3, 0, 1), &device), "`context` must be from 1");
    assert_refused(lpe.build([1, 5]), "a sequence of 5 is longer than the 4 positions");
    assert_refused(lpe.forward(&ids(0, [1, 1]), &mut output), "not built");
    assert_refused(lpe.backward(&ids(0, [1, 1]), &grad), "not built");
    assert_refused(lpe.decode(&ids(0, [1, 1]), &mut output, 0), "not built");

    lpe.build([2, 3]).unwrap();
    for shape in [[3, 1], [1, 4], [3, 3]] {
        assert_refused(lpe.forward(&ids(0, shape), &mut output), "larger than the [2, 3]");
    }
    for id in [3, -1, i32::MAX, i32::MIN] {
        let cause = format!("token id {id} is out of range");
        assert_refused(lpe.forward(&ids(id, [1, 1]), &mut output), &cause);
        assert_refused(lpe.backward(&ids(id, [1, 1]), &grad), &cause);
        assert_refused(lpe.decode(&ids(id, [1, 1]), &mut output, 0), &cause);
    }
    for (tokens, position) in [(1, 4), (2, 3), (1, 1 << 32), (2, usize::MAX)] {
        assert_refused(lpe.decode(&ids(0, [1, tokens]), &mut output, position), "is out of range");
    }
    assert_refused(lpe.forward(&Tensor::zeros([1, 1], DType::F32, &device).unwrap(), &mut output), "i32");
    assert_refused(lpe.backward(&ids(0, [1, 2]), &grad), "an output gradient of shape [1, 2, 1]");
    lpe.build(Build::evaluation([1, 1])).unwrap();
    assert_refused(lpe.backward(&ids(0, [1, 1]), &grad), "built for evaluation");
}

fn values(module: &dyn Module, name: &str) -> ndarray::ArrayD<f64> {
    module.get_parameter(name).unwrap().to_tensor().unwrap().to_array().unwrap()
}

#[test]
fn a_linear_alone_starts_kaiming_uniform_with_zero_bias() {
    let linear = Linear::new(LinearConfig::new(400, 91), &cpu()).unwrap();
    let weight = values(&linear, "weight");
    let bound = 1.0 / 20.0;
    assert_eq!(weight.shape(), [91, 400]);
    assert!(weight.iter().all(|value| value.abs() <= bound) && weight.mean().unwrap().abs() < bound / 50.0);
    assert_close(&[weight.std(0.0)], &[bound / 3f64.sqrt()], 0.02, "deviation");
    assert_eq!(values(&linear, "bias").into_raw_vec_and_offset().0, [0.0; 91]);
}

#[test]
fn a_bias_is_on_off_or_the_models_choice() {
    let device = cpu();
    for own in [None, Some(true), Some(false)] {
        let config = json!({"type": "linear", "inputs": 4, "outputs": 4, "bias": own});
        assert_eq!(
            declare(&config, &Site::default(), &device).unwrap().get_parameter("bias").is_ok(),
            own.unwrap_or(true)
        );
        for bias in [true, false] {
            let whole = json!({"vocab": 3, "context": 3, "width": 4, "layers": 1, "bias": bias, "block": {"mlp": config}});
            let model = model(&whole, DType::F32, &device);
            assert_eq!(model.get_parameter("blocks.0.mlp.bias").is_ok(), own.unwrap_or(bias));
            assert_eq!(model.get_parameter("blocks.0.attention.qkv.bias").is_ok(), bias);
            assert_eq!(model.get_parameter("norm.bias").is_ok(), bias);
        }
    }
}

#[test]
fn a_model_starts_as_gpt2_does() {
    let config = ModelConfig::from_json(r#"{"vocab": 99, "context": 99, "layers": 2}"#).unwrap();
    let model = Model::new(config, &cpu()).unwrap();
    let table = [
        ("embedding.wte", 0.02),
        ("blocks.0.attention.qkv.weight", 0.02),
        ("blocks.0.attention.out.weight", 0.01),
        ("blocks.1.mlp.up.weight", 0.02),
        ("blocks.1.mlp.down.weight", 0.01),
    ];
    for (name, deviation) in table {
        assert_close(&[values(&model, name).std(0.0)], &[deviation], 0.03, name);
    }
    assert!(values(&model, "norm.weight").iter().all(|&gain| gain == 1.0));
}

#[test]
fn a_built_operation_describes_itself() {
    for (isa, device) in every_isa() {
        let mut norm = LayerNorm::new(LayerNormConfig::new(5), &device).unwrap();
        assert!(norm.operations().is_empty());
        let mut report = |build: Build| norm.build(build).map(|_| norm.operations().remove(0).1).unwrap();
        let few = report(Build::training([2, 5]));
        let many = report(Build::training([200, 5]));
        assert_eq!(few.name, format!("cpu/{isa}/LayerNorm"));
        assert_eq!((few.kind, few.dtype, few.mode), (OperationKind::LayerNorm, DType::F32, Mode::Training));
        assert_eq!(few.device, device);
        assert!(0 < few.state_bytes && few.state_bytes < many.state_bytes);
        let other = report(Build::evaluation([2, 5]).dtype(DType::F64));
        assert_eq!((other.dtype, other.mode), (DType::F64, Mode::Evaluation));
    }
}

#[test]
fn an_estimate_is_what_a_build_takes() {
    let device = cpu();
    for (path, recipe) in recipes() {
        let mut model = model(&small(&recipe, 16), DType::F32, &device);
        let bytes = [Build::training([3, 16]), Build::evaluation([3, 16])].map(|build| {
            let estimate = model.estimate(build.clone()).unwrap().workspace_bytes;
            assert_eq!(estimate, model.build(build).unwrap().workspace_bytes, "{path:?}");
            estimate
        });
        assert!(bytes[1] < bytes[0], "{path:?}");
    }
}

#[test]
fn any_shape_gives_its_rule_or_an_error() {
    type Rule = fn(&[usize]) -> Option<Vec<usize>>;
    fn rows(shape: &[usize], from: usize, to: usize) -> Option<Vec<usize>> {
        shape.split_last().filter(|(width, _)| **width == from).map(|(_, rows)| [rows, &[to]].concat())
    }
    let sequences: Rule = |shape| rows(shape, 2, 2).filter(|_| shape.len() == 3);
    let table: [(_, Rule); 9] = [
        (json!({"type": "linear", "inputs": 2, "outputs": 5}), |shape| rows(shape, 2, 5)),
        (json!({"type": "layer_norm", "width": 2}), |shape| rows(shape, 2, 2)),
        (json!({"type": "mlp", "width": 2, "hidden": 3, "gated": true}), |shape| rows(shape, 2, 2)),
        (json!({"type": "activation", "gated": true}), |shape| rows(shape, 2, 1)),
        (json!({"type": "dropout", "rate": 0.5}), |shape| Some(shape.to_vec())),
        (json!({"type": "attention", "width": 2, "heads": 1, "rope": true}), sequences),
        (json!({"type": "moe", "width": 2, "hidden": 3, "experts": 3}), sequences),
        (json!({"type": "lpe", "vocab": 2, "context": 2, "width": 3}), |shape| {
            matches!(shape, [_, ..=2]).then(|| [shape, &[3]].concat())
        }),
        (json!({"type": "model", "vocab": 5, "context": 2, "width": 4, "layers": 1}), |shape| {
            matches!(shape, [_, ..=2]).then(|| [shape, &[5]].concat())
        }),
    ];
    let device = cpu();
    let draw = |random: Random| -> Vec<usize> {
        (0..random.below(9, 5)).map(|i| [0, 1, 1, 2, 2, 2, 3, 3][random.below(i, 8) as usize]).collect()
    };
    for (config, rule) in table {
        let mut layer = declare(&config, &Site::default(), &device).unwrap();
        let mut ran = 0;
        randomise(&*layer, DType::F32);
        let rule = |dims: &[usize]| rule(dims).filter(|_| !dims.contains(&0));
        let dtype = if config["vocab"].is_null() { DType::F32 } else { DType::I32 };
        for random in (0..400).map(Random::new) {
            let built = draw(random);
            let plan = layer.build(Build::training(Shape::try_from(&built[..]).unwrap()).poisoned());
            assert_eq!(
                plan.as_ref().ok().map(|plan| plan.output.to_vec()),
                rule(&built),
                "{config}: {built:?}"
            );
            for given in (0..20).map(|i| draw(random.fork(i))).chain([built.clone()]).filter(|_| plan.is_ok())
            {
                let input = Tensor::zeros(Shape::try_from(&given[..]).unwrap(), dtype, &device).unwrap();
                let [mut output, mut grad] =
                    [(); 2].map(|()| Tensor::zeros([512], DType::F32, &device).unwrap());
                let passes = layer.forward(&input, &mut output);
                let passes =
                    passes.and_then(|()| layer.backward(&input, &output, Gradient::Overwrite(&mut grad)));
                let label = format!("{config} built for {built:?}, given {given:?}: {passes:?}");
                let within = given.len() == built.len()
                    && given.iter().zip(&built).all(|(given, built)| given <= built);
                if passes.is_ok() {
                    assert_eq!(Some(output.shape().to_vec()), rule(&given), "{label}");
                    assert!(given.iter().product::<usize>() <= built.iter().product(), "{label}");
                    assert!(output.to_vec::<f32>().unwrap().iter().all(|value| value.is_finite()), "{label}");
                    ran += 1;
                } else {
                    assert!(!within || rule(&given).is_none(), "{label}");
                }
            }
        }
        assert!(ran > 10, "{config} ran {ran} times");
    }
}

#[test]
fn a_refused_copy_leaves_its_target_as_it_was() -> mila::Result<()> {
    let mut target = Tensor::from_slice(&[1f32, 2.0, 3.0], [3], &cpu())?;
    assert_refused(target.copy_from(&Tensor::from_slice(&[7, 8], [2], &cpu())?), "does not match");
    assert_eq!(target.to_vec::<f32>()?, [1.0, 2.0, 3.0]);
    Ok(())
}
