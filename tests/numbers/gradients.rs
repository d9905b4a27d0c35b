//! The gradient checks pass, and can fail.

use mila::nn::{Init, Parameter, Planner, Visitor};
use mila::prelude::*;
use mila::{Position, Result, gradcheck};

use crate::common::*;

fn assert_passed(checks: &[gradcheck::Check]) {
    for check in checks {
        assert!(check.passed && check.max_error <= 1e-6 && check.elements > 0, "{check:?}");
    }
}

#[test]
fn every_built_in_component_passes() {
    let checks = gradcheck::suite(&cpu()).unwrap();
    assert_passed(&checks);
    let kinds = "lpe embedding linear layer_norm rms_norm dropout activation mlp attention short_conv gated_delta_net moe lora block model";
    for kind in kinds.split(' ') {
        assert!(checks.iter().any(|check| check.name.starts_with(kind)), "{kind} is not checked");
    }
    let plain = ["sigmoid", "tanh", "softmax", "log_softmax", "identity", "flatten", "mse_loss"];
    for name in plain.into_iter().chain(["cross_entropy_loss", "module_list, module_dict"]) {
        assert!(checks.iter().any(|check| check.name == name), "{name} is not checked");
    }
    for output in ["weighted log-probs", "hidden states", "weighted log-probs and hidden states"] {
        assert!(
            checks.iter().any(|check| check.name == format!("model ({output})")),
            "{output} is not checked"
        );
    }
}

#[test]
fn every_recipe_passes() {
    for (path, recipe) in recipes() {
        let checks = gradcheck::model(&recipe.model, &cpu()).unwrap();
        assert_passed(&checks);
        let names: Vec<_> = checks.iter().map(|check| check.name.as_str()).collect();
        let block = &recipe.model.block;
        let parts = [
            recipe.model.embedding.kind(),
            block.norm.kind(),
            block.attention.as_ref().unwrap().kind(),
            block.mlp.as_ref().unwrap().kind(),
        ];
        // The recipes' overrides each give a layer another attention.
        let blocks = recipe.model.blocks().unwrap();
        let mixers = blocks.iter().map(|block| block.attention.as_ref().unwrap().kind());
        assert!(parts.into_iter().chain(mixers).all(|part| names.contains(&part)), "{path:?}: {names:?}");
        assert_eq!(
            (names.len(), names.last()),
            (5 + recipe.model.overrides.len(), Some(&"model")),
            "{path:?}"
        );
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    SlightlyWrong,
    NotANumber,
    Missing,
    Overwrites,
    InputMissing,
    InputAlwaysOverwritten,
    InputAlwaysAddedTo,
}

/// `input * gain`, with a flaw in its backward pass.
#[derive(Clone)]
struct Scale {
    gain: Parameter,
    flaw: Flaw,
}

impl Scale {
    fn times_gain(&self, values: &Tensor) -> Result<Tensor> {
        let product = values.to_array::<f64>()? * self.gain.dense()?.to_array::<f64>()?;
        Tensor::from_array(&product, values.device())
    }
}

impl Module for Scale {
    fn kind(&self) -> &'static str {
        "scale"
    }

    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.parameter("gain", &self.gain);
    }

    fn plan(&mut self, input: Shape, _: &mut Planner) -> Result<Shape> {
        Ok(input)
    }
}

impl Layer for Scale {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        output.copy_from(&self.times_gain(input)?)
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, _: &mut Position<'_>) -> Result<()> {
        self.forward(input, output)
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        let mut sums = (input.to_array::<f64>()? * output_grad.to_array::<f64>()?).sum_axis(ndarray::Axis(0));
        match self.flaw {
            Flaw::SlightlyWrong => sums[[3]] += 1e-4,
            Flaw::NotANumber => sums[[3]] = f64::NAN,
            Flaw::Missing => sums.fill(0.0),
            Flaw::Overwrites => self.gain.grad_mut()?.clear()?,
            _ => {}
        }
        self.gain.grad_mut()?.add_scaled(&Tensor::from_array(&sums, input.device())?, 1.0)?;
        let input_grad = match self.flaw {
            Flaw::InputMissing => return Ok(()),
            Flaw::InputAlwaysOverwritten => Gradient::Overwrite(input_grad.into_tensor()),
            Flaw::InputAlwaysAddedTo => Gradient::Add(input_grad.into_tensor()),
            _ => input_grad,
        };
        input_grad.put_scaled(&self.times_gain(output_grad)?, 1.0)
    }
}

#[test]
fn planted_flaws_are_caught_and_named() {
    let device = cpu();
    let check = |flaw| {
        let layer = Scale { gain: Parameter::new([5], Init::ONES, &device), flaw };
        gradcheck::layer(layer, [3, 5], &device).unwrap()
    };
    assert_passed(&[check(Flaw::None)]);
    assert_eq!(check(Flaw::None).elements, 5 + 3 * 5);
    let table = [
        (Flaw::SlightlyWrong, "gain"),
        (Flaw::NotANumber, "gain"),
        (Flaw::Missing, "gain"),
        (Flaw::Overwrites, "gain"),
        (Flaw::InputMissing, "input"),
        (Flaw::InputAlwaysOverwritten, "input"),
        (Flaw::InputAlwaysAddedTo, "input"),
    ];
    for (flaw, tensor) in table {
        let check = check(flaw);
        assert!(!check.passed && check.worst == tensor, "{flaw:?}: {check:?}");
    }
}
