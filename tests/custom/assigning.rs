//! Layers that replace, swap or keep the tensors that they are lent, against one that writes them in place.

use std::mem::{replace, swap};
use std::sync::Once;

use anyhow::Context;
use mila::lazy::LazyTensor;
use mila::nn::{Batch, Linear, LinearConfig, Named, Planner, Sequential, Slot, Visitor};
use mila::prelude::*;
use mila::{Position, Result, gradcheck};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::common::{assert_refused, cpu, gradients, model, noise, random_ids, randomise, tensor};

/// How a layer hands a result over.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Way {
    InPlace,
    Assigns,
    /// It leaves a wrong value in the tensor that it was lent.
    WritesThenAssigns,
    /// It keeps the tensor that it was lent, and gives it back in its next call.
    Swaps,
    /// It keeps that tensor, and writes to it afterwards.
    TakesAndScribbles,
    /// It keeps a clone of the result, and writes to that afterwards.
    ClonesAndScribbles,
    /// It writes while a clone of the destination is alive.
    WritesBesideAClone,
    /// It assigns a tensor of its own scratch.
    GivesItsScratch,
    /// A fault: it writes nothing.
    Forgets,
}

const RIGHT_WAYS: [Way; 7] = [
    Way::Assigns,
    Way::WritesThenAssigns,
    Way::Swaps,
    Way::TakesAndScribbles,
    Way::ClonesAndScribbles,
    Way::WritesBesideAClone,
    Way::GivesItsScratch,
];

/// `y = x * x / 4 + x`
#[derive(Clone, Serialize, Deserialize)]
struct Bend {
    way: Way,
    /// What it keeps from a forward pass, and from a backward one.
    #[serde(skip)]
    stashes: [Option<Tensor>; 2],
    #[serde(skip)]
    scratch: Slot,
}

impl Bend {
    fn new(way: Way) -> Self {
        Self { way, stashes: [None, None], scratch: Slot::default() }
    }

    fn deliver(&mut self, pass: usize, mut result: Tensor, to: &mut Tensor) -> Result<()> {
        let stash = &mut self.stashes[pass];
        if let Some(earlier) = stash {
            earlier.clear()?;
        }
        match self.way {
            Way::InPlace => to.copy_from(&result)?,
            Way::Assigns => *to = result,
            Way::WritesThenAssigns => {
                to.clear()?;
                *to = result;
            }
            Way::Swaps => {
                let own = stash.get_or_insert_with(|| result.clone());
                own.copy_from(&result).unwrap_or_else(|_| swap(own, &mut result));
                swap(own, to);
            }
            Way::TakesAndScribbles => stash.insert(replace(to, result)).clear()?,
            Way::ClonesAndScribbles => {
                to.copy_from(&result)?;
                *stash = Some(to.clone());
            }
            Way::WritesBesideAClone => {
                *stash = Some(to.clone());
                to.copy_from(&result)?;
            }
            Way::GivesItsScratch => {
                *to = self.scratch.fresh(result.shape())?;
                to.copy_from(&result)?;
            }
            Way::Forgets => to.fit(result.shape())?,
        }
        Ok(())
    }
}

impl Component for Bend {
    type Config = Self;

    fn declare(config: Self, _: &Device) -> Result<Self> {
        Ok(config)
    }
}

impl Module for Bend {
    fn kind(&self) -> &'static str {
        "bend"
    }

    fn visit<'a>(&'a self, _: &mut Visitor<'a>) {}

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.scratch = planner.scratch(input);
        Ok(input)
    }
}

impl Layer for Bend {
    fn forward(&mut self, x: &Tensor, y: &mut Tensor) -> Result<()> {
        let x = LazyTensor::from(x.clone());
        self.deliver(0, (((&x * &x)? / 4.0)? + &x)?.realize()?, y)
    }

    fn backward(&mut self, x: &Tensor, y_grad: &Tensor, x_grad: Gradient) -> Result<()> {
        let derivative = ((LazyTensor::from(x.clone()) / 2.0)? + 1.0)?;
        let mut grad = (derivative * LazyTensor::from(y_grad.clone()))?;
        let (x_grad, add) = x_grad.open(x.shape())?;
        if add {
            grad = (grad + LazyTensor::from(x_grad.clone()))?;
        }
        self.deliver(1, grad.realize()?, x_grad)
    }

    fn decode_at(&mut self, x: &Tensor, y: &mut Tensor, _: &mut Position) -> Result<()> {
        self.forward(x, y)
    }
}

/// The gradients of three steps of unequal size, and then the logits of a prompt and of two more tokens.
fn through_a_model(way: Way, place: &str, extras: &str) -> Result<Vec<Vec<f64>>> {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| mila::nn::register::<Bend>("bend").unwrap());
    let device = cpu();
    let mut config = json!({"vocab": 7, "context": 6, "width": 8, "layers": 3, "block": {}});
    config["block"][place] = json!({"type": "bend", "way": way});
    if extras.contains("dropout") {
        config["dropout"] = json!(0.25);
    }
    let mut model = model(&config, DType::F64, &device);
    let mut build = Build::training([3, 5]).seed(1).recompute(extras.contains("recompute"));
    if extras.contains("capture") {
        build = build.capture(["blocks.*"]);
    }
    model.build(build)?;
    let mut results = Vec::new();
    for tokens in [10, 15, 5] {
        let batch = Batch::new(&random_ids("ids", tokens, 7), &random_ids("targets", tokens, 7), 5, &device)?;
        model.backpropagate(&[batch])?;
        results.extend(gradients(&model).into_iter().map(|(_, values)| values));
    }
    let plan = model.build(Build::evaluation([1, 3]))?;
    let mut cache = plan.new_cache()?;
    let mut logits = plan.new_output()?;
    for ids in [&[1, 2, 3][..], &[4], &[5]] {
        let position = cache.advance(&[(0, ids.len())])?;
        model.decode(&Tensor::from_slice(ids, [1, ids.len()], &device)?, &mut logits, position)?;
        results.push(logits.to_vec()?);
    }
    Ok(results)
}

#[test]
fn every_way_gives_a_model_the_bits_that_writing_in_place_does() -> Result<()> {
    for place in ["norm", "attention", "mlp"] {
        for extras in ["", "recompute", "dropout", "dropout, recompute, capture"] {
            let expected = through_a_model(Way::InPlace, place, extras)?;
            assert!(expected.iter().flatten().all(|value| value.is_finite()));
            for way in RIGHT_WAYS {
                let label = format!("{way:?} as `{place}`, with {extras}");
                assert!(through_a_model(way, place, extras).context(label.clone())? == expected, "{label}");
            }
        }
    }
    Ok(())
}

/// A user's own container: `outer(inner(x))`.
#[derive(Clone)]
struct Pair<L> {
    inner: L,
    outer: Bend,
    middle: Slot,
    middle_grad: Slot,
    /// A fault: `middle` does not last until `backward`.
    saves_in_scratch: bool,
}

fn pair<L>(inner: L) -> Pair<L> {
    Pair {
        inner,
        outer: Bend::new(Way::InPlace),
        middle: Slot::default(),
        middle_grad: Slot::default(),
        saves_in_scratch: false,
    }
}

impl<L: Layer> Module for Pair<L> {
    fn kind(&self) -> &'static str {
        "pair"
    }

    fn visit<'a>(&'a self, _: &mut Visitor<'a>) {}

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.middle = if self.saves_in_scratch { planner.scratch(input) } else { planner.saved(input) };
        self.middle_grad = planner.backward_scratch(input);
        planner.child("inner", &mut self.inner, input)?;
        planner.child("outer", &mut self.outer, input)
    }
}

impl<L: Layer + Clone> Layer for Pair<L> {
    fn forward(&mut self, x: &Tensor, y: &mut Tensor) -> Result<()> {
        let mut middle = self.middle.fresh(x.shape())?;
        self.inner.forward(x, &mut middle)?;
        self.outer.forward(&middle, y)
    }

    fn backward(&mut self, x: &Tensor, y_grad: &Tensor, x_grad: Gradient) -> Result<()> {
        let mut grad = self.middle_grad.fresh(x.shape())?;
        self.outer.backward(&self.middle.kept()?, y_grad, Gradient::Overwrite(&mut grad))?;
        self.inner.backward(x, &grad, x_grad)
    }

    fn decode_at(&mut self, x: &Tensor, y: &mut Tensor, _: &mut Position) -> Result<()> {
        self.forward(x, y)
    }
}

/// `layer` twice, between Linears.
fn sandwich(layer: impl Layer + Clone + 'static) -> Result<Sequential> {
    let linear = || Linear::declare(LinearConfig::new(3, 3), &cpu());
    Ok(Sequential::new().then(linear()?).then(layer.clone()).then(layer).then(linear()?))
}

#[test]
fn every_way_agrees_with_central_differences_in_each_container() -> Result<()> {
    let device = cpu();
    for way in RIGHT_WAYS.into_iter().chain([Way::InPlace]) {
        let checks = [
            gradcheck::layer(Bend::new(way), [2, 3], &device)?,
            gradcheck::layer(sandwich(Bend::new(way))?, [2, 3], &device)?,
            gradcheck::layer(pair(Named::new(Bend::new(way))), [2, 3], &device)?,
        ];
        assert!(checks.iter().all(|check| check.passed), "{way:?}: {checks:?}");
    }
    Ok(())
}

#[test]
fn a_buffer_that_was_not_written_is_an_error_in_a_model_and_fails_the_check() -> Result<()> {
    fn expect_to_fail(layer: impl Layer + Clone + 'static, cause: &str) -> Result<()> {
        let device = cpu();
        let mut network = sandwich(layer.clone())?;
        randomise(&network, DType::F64);
        let mut y = network.build([2, 3])?.new_output()?;
        let x = tensor(&noise("x", 6, 1.0), [2, 3], DType::F64, &device);
        let forward = network.forward(&x, &mut y);
        assert_refused(forward.and_then(|()| network.backward(&x, &x, Gradient::Overwrite(&mut y))), cause);
        assert!(!gradcheck::layer(layer, [2, 3], &device).is_ok_and(|check| check.passed), "{cause}");
        Ok(())
    }
    expect_to_fail(
        Bend::new(Way::Forgets),
        "in `1` (bend): Tensor(f64 [2, 3] on cpu) is read before it was written",
    )?;
    expect_to_fail(pair(Bend::new(Way::Assigns)), "wrap a child that assigns to it in `Named`")?;
    expect_to_fail(Pair { saves_in_scratch: true, ..pair(Bend::new(Way::InPlace)) }, "`Planner::saved`")
}
