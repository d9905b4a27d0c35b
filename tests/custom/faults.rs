//! A user's layer that fails, in each of its methods.

use anyhow::bail;
use mila::custom::dispatch_into;
use mila::nn::{Batch, Model, ModelConfig, Planner, Slot, Visitor};
use mila::prelude::*;
use mila::{Position, Result, gradcheck};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::common::{assert_refused, cpu};
use crate::operations::Positives;

/// It copies its input, and uses an operation's scratch on the way.
#[derive(Clone, Serialize, Deserialize)]
struct Faulty {
    place: String,
    panics: bool,
    #[serde(skip)]
    scratch: Slot,
}

impl Faulty {
    fn reach(&self, place: &str) -> Result<()> {
        if self.place != place {
            return Ok(());
        }
        if self.panics {
            panic!("a fault");
        }
        bail!("a fault")
    }
}

impl Component for Faulty {
    type Config = Self;

    fn declare(config: Self, _: &Device) -> Result<Self> {
        config.reach("declare")?;
        Ok(config)
    }
}

impl Module for Faulty {
    fn kind(&self) -> &'static str {
        "faulty"
    }

    fn visit<'a>(&'a self, _: &mut Visitor<'a>) {
        self.reach("visit").unwrap();
    }

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.scratch = planner.scratch_for(&Positives, [planner.spec(input)])?;
        self.reach("plan")?;
        Ok(input)
    }
}

impl Layer for Faulty {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        dispatch_into(&Positives, [input], [output], Some(&self.scratch))?;
        self.reach("forward").and(output.copy_from(input))
    }

    fn backward(&mut self, _: &Tensor, output_grad: &Tensor, input_grad: Gradient) -> Result<()> {
        self.reach("backward").and(input_grad.put_scaled(output_grad, 1.0))
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, _: &mut Position) -> Result<()> {
        self.reach("decode").and(output.copy_from(input))
    }
}

#[test]
fn an_error_or_a_panic_names_the_module_and_the_model_goes_on() -> Result<()> {
    mila::nn::register::<Faulty>("faulty")?;
    let device = cpu();
    let running = "in `blocks.1.mlp` (faulty)";
    let ids = Tensor::from_slice(&[1, 2], [1, 2], &device)?;
    let batch = [Batch::new(&[1, 2], &[2, 3], 2, &device)?];
    let table = [
        ("declare", "`model.block` of layer 1: `mlp`"),
        ("visit", "`model.block` of layer 1: `mlp`: `faulty`"),
        ("plan", "can't build `blocks.1.mlp`"),
        ("forward", running),
        ("backward", running),
        ("decode", running),
    ];
    for ((place, named), panics) in table.into_iter().flat_map(|row| [(row, false), (row, true)]) {
        let part = json!({"type": "faulty", "place": place, "panics": panics});
        let config = json!({"vocab": 5, "context": 4, "width": 8, "layers": 2, "overrides": [{"layers": [1], "mlp": part}]});
        let run = || {
            let mut model = Model::new(ModelConfig::from_json(&config.to_string())?, &device)?;
            let plan = model.build([1, 2])?;
            let mut cache = plan.new_cache()?;
            let mut logits = plan.new_output()?;
            // Whichever of the two does not fail must work after the other has.
            let trained = model.backpropagate(&batch);
            let decoded = model.decode(&ids, &mut logits, cache.advance(&[(0, 2)])?);
            assert_eq!([trained.is_ok(), decoded.is_ok()], [place == "decode", place != "decode"], "{place}");
            trained.and(decoded)
        };
        let error = format!("{:#}", run().unwrap_err());
        assert!(error.starts_with(named) && error.contains("a fault"), "{place}: {error}");
        assert_eq!(error.contains("panicked"), panics || place == "visit", "{error}");
    }
    let alone = Faulty { place: "backward".into(), panics: true, scratch: Slot::default() };
    assert_refused(gradcheck::layer(alone, [2, 3], &device), "in `faulty`: it panicked: a fault");
    Ok(())
}
