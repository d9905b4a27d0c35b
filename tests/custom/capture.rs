//! Captured activations and gradients, against the identities that tie them to each other and to the weights.

use mila::Result;
use mila::nn::{Batch, Model, Plan};
use mila::prelude::*;
use ndarray::Array2;
use serde_json::json;

use crate::common::{
    VOCAB, assert_all_close, assert_close, assert_refused, cpu, gradients, model, noise, random_ids, tensor,
};

fn varied() -> Model {
    let config = json!({"vocab": VOCAB, "context": 9, "width": 10, "layers": 2, "dropout": 0.1, "head": {"tied": false},
        "block": {"dropout": 0, "attention": {"heads": 2, "head_size": 4, "rope": true, "qk_norm": true}, "mlp": {"gated": true}},
        "overrides": [{"layers": [1], "mlp": {"type": "moe", "experts": 3, "hidden": 5, "shared_hidden": 7}}]});
    model(&config, DType::F64, &cpu())
}

/// One pass each way, and the logits.
fn passes(model: &mut Model, build: Build) -> Result<(Plan, Vec<f64>)> {
    let plan = model.build(build.seed(1).poisoned())?;
    let ids = Tensor::from_slice(&random_ids("ids", 10, VOCAB), [2, 5], &cpu())?;
    let mut logits = plan.new_output()?;
    model.forward(&ids, &mut logits)?;
    model.backward(&ids, &tensor(&noise("grad", 10 * VOCAB, 1.0), logits.shape(), DType::F64, &cpu()))?;
    Ok((plan, logits.to_vec()?))
}

fn matrix(tensor: Result<Tensor>) -> Array2<f64> {
    let tensor = tensor.unwrap();
    Array2::from_shape_vec((tensor.shape().rows(), tensor.shape().width()), tensor.to_vec().unwrap()).unwrap()
}

#[track_caller]
fn assert_same(got: Array2<f64>, expected: Array2<f64>, label: &str) {
    assert!(expected.iter().any(|&value| value != 0.0), "{label}");
    assert_close(
        &Vec::from_iter(got.iter().copied()),
        &Vec::from_iter(expected.iter().copied()),
        1e-12,
        label,
    );
}

#[test]
fn every_activation_and_gradient_is_the_one_that_the_passes_used() -> Result<()> {
    let mut plain = varied();
    let (_, logits) = passes(&mut plain, Build::training([3, 7]))?;
    for recompute in [false, true] {
        let mut model = varied();
        let (plan, own) = passes(&mut model, Build::training([3, 7]).recompute(recompute).capture(["*"]))?;
        assert_close(&own, &logits, 1e-12, "logits");
        assert_all_close(&gradients(&model), &gradients(&plain), 1e-10, "gradients");
        let value = |name: &str| matrix(plan.activation(name));
        let grad_of = |name: &str| matrix(plan.gradient(name));
        for name in plan.captured() {
            let value = plan.activation(name)?;
            let is_ids = name == "embedding.input" || name.ends_with("choices");
            assert_eq!(
                plan.gradient(name).ok().map(|grad| grad.shape()),
                (!is_ids).then_some(value.shape()),
                "{name}"
            );
        }

        let children = model.named_children(mila::nn::Depth::All);
        let linears = Vec::from_iter(children.iter().filter(|(_, child)| child.kind() == "linear"));
        assert_eq!(linears.len(), 10);
        for (name, linear) in linears {
            let weight = linear.get_parameter("weight")?;
            let input = format!("{name}.input");
            let mut expected = value(&input).dot(&matrix(weight.to_tensor()).t());
            if let Ok(bias) = linear.get_parameter("bias") {
                expected += &matrix(bias.to_tensor());
            }
            assert_same(value(name), expected, name);
            assert_same(grad_of(name).t().dot(&value(&input)), matrix(Ok(weight.grad().unwrap())), name);
            assert_same(grad_of(&input), grad_of(name).dot(&matrix(weight.to_tensor())), &input);
        }

        for block in ["blocks.0", "blocks.1"] {
            let value = |part| value(&format!("{block}{part}"));
            let grad_of = |part| grad_of(&format!("{block}{part}"));
            assert_same(value(""), value(".input") + value(".attention") + value(".mlp"), block);
            assert_same(
                grad_of(".input"),
                grad_of("") + grad_of(".mlp_norm.input") + grad_of(".attention_norm.input"),
                block,
            );
            // A rotation keeps inner products.
            let inner = |part| (value(part) * grad_of(part)).sum();
            assert_close(&[inner(".attention.rope")], &[inner(".attention.qk_norm")], 1e-10, block);
            assert!(
                value(".attention.rope") != value(".attention.qk_norm")
                    && value(".attention.qk_norm") != value(".attention.qkv")
            );
        }
        assert_same(
            value("blocks.1.mlp"),
            value("blocks.1.mlp.experts") + value("blocks.1.mlp.shared"),
            "moe",
        );
        // The experts' output is linear in the gates.
        let [gates, experts] = ["gates", "experts"]
            .map(|part| format!("blocks.1.mlp.{part}"))
            .map(|name| (value(&name) * grad_of(&name)).sum());
        assert_close(&[gates], &[experts], 1e-10, "gates");
        assert_same(value("blocks.input"), value("dropout"), "dropout");
        assert_same(value("blocks"), value("norm.input"), "blocks");
    }
    Ok(())
}

#[test]
fn a_gradient_is_captured_below_all_that_learns() -> Result<()> {
    let build = Build::training([2, 5]).capture(["embedding", "blocks.0.input"]);
    let mut frozen = varied();
    frozen.freeze("*")?;
    let plans = [passes(&mut frozen, build.clone())?.0, passes(&mut varied(), build)?.0];
    assert_eq!(Vec::from_iter(plans[0].captured()), ["embedding", "blocks.0.input"]);
    for name in plans[0].captured() {
        assert_same(matrix(plans[0].gradient(name)), matrix(plans[1].gradient(name)), name);
    }
    Ok(())
}

#[test]
fn an_adapter_offers_what_it_narrows_to() -> Result<()> {
    let config = json!({"vocab": VOCAB, "context": 9, "width": 8, "layers": 1, "lora": {"rank": 3, "targets": ["down_proj"]}});
    let mut model = model(&config, DType::F64, &cpu());
    let (plan, _) = passes(&mut model, Build::training([2, 5]).capture(["*.down*"]))?;
    let name = "blocks.0.mlp.down.down_proj.narrowed";
    let factor = model.get_parameter("blocks.0.mlp.down.down_proj.lora_b")?;
    let output_grad = matrix(plan.gradient("blocks.0.mlp.down"));
    assert_same(
        output_grad.t().dot(&matrix(plan.activation(name))),
        matrix(Ok(factor.grad().unwrap())),
        name,
    );
    assert_same(matrix(plan.gradient(name)), output_grad.dot(&matrix(factor.to_tensor())), name);
    Ok(())
}

#[test]
fn a_capture_is_a_snapshot_and_a_missing_one_is_explained() -> Result<()> {
    let mut model = varied();
    assert_refused(
        model.build(Build::training([2, 5]).capture(["blocks.0.atention"])),
        "did you mean `blocks.0.attention`?",
    );
    let plan = model.build(Build::training([2, 5]).capture(["norm", "head"]))?;
    assert_refused(plan.activation("norm"), "no pass has computed `norm` yet");
    model.backpropagate(&[Batch::new(&[1, 2], &[2, 3], 2, &cpu())?])?;
    let first = plan.gradient("norm")?;
    let values = first.to_vec::<f64>()?;
    model.backpropagate(&[Batch::new(&[4; 10], &[5; 10], 5, &cpu())?])?;
    assert_eq!((first.to_vec()?, &*plan.gradient("norm")?.shape()), (values, &[2, 5, 10][..]));
    assert_refused(plan.activation("head"), "not the fused loss");
    assert_refused(plan.gradient("blocks.0"), "`blocks.0` is not captured");
    Ok(())
}
