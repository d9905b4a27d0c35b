//! A component of any type with a fixed input, to run on any device.

use mila::gradcheck::{Input, Sample};
use mila::nn::*;
use mila::prelude::*;
use mila::{Mode, Result};
use serde_json::Value;

use crate::common::{Values, gradients, noise, random_ids, randomise, tensor};
use crate::reference::{Reference, Rows};

pub struct Subject {
    /// The JSON config, with its `"type"`. Sizes that it leaves out are the site's.
    config: Value,
    site: Site,
    batch: usize,
    sequence: usize,
    /// The input's width, unless the input is token ids.
    width: usize,
    /// The number of token ids, if the input is ids.
    vocab: Option<usize>,
}

/// A whole `"model"`, or a layer of any registered type.
pub fn declare(config: &Value, site: &Site, device: &Device) -> Result<Box<dyn Layer>> {
    if config["type"] != "model" {
        // Declaring reads only the config and the site.
        let sample =
            Sample { name: String::new(), config: config.clone(), site: site.clone(), input: [0].into() };
        return sample.declare(device);
    }
    let mut config = config.clone();
    config.as_object_mut().unwrap().remove("type");
    Ok(Box::new(Model::declare(serde_json::from_value(config)?, device)?))
}

impl Subject {
    /// For a config that gives every size. One with a `vocab` is fed ids, and `width` is not used.
    pub fn new(config: Value, batch: usize, sequence: usize, width: usize) -> Self {
        let vocab = config["vocab"].as_u64().map(|vocab| vocab as usize);
        Self { config, site: Site::default(), batch, sequence, width, vocab }
    }

    /// A built-in layer's sample config, at `times` its width.
    pub fn from_sample(sample: &Sample, times: usize) -> Self {
        let mut site = sample.site.clone();
        site.width *= times;
        let (shape, vocab) = match sample.input {
            Input::Values(shape) => (shape, None),
            Input::Ids(shape, vocab) => (shape, Some(vocab)),
            other => panic!("no test input for {other:?}"),
        };
        Self {
            config: sample.config.clone(),
            batch: shape[0],
            sequence: shape[1],
            width: site.width,
            site,
            vocab,
        }
    }

    /// Whether it draws random numbers in training, and so has no reference formula.
    pub fn is_random(&self) -> bool {
        self.config["type"] == "dropout"
    }

    pub fn label(&self) -> String {
        format!("{} on {}", self.config, self.shape(self.batch))
    }

    fn shape(&self, batch: usize) -> Shape {
        if self.vocab.is_some() {
            [batch, self.sequence].into()
        } else {
            [batch, self.sequence, self.width].into()
        }
    }

    fn input(&self) -> Vec<f64> {
        let count = self.shape(self.batch).elements();
        match self.vocab {
            Some(vocab) => random_ids("input", count, vocab).into_iter().map(f64::from).collect(),
            None => noise("input", count, 1.5),
        }
    }

    fn layer(&self, dtype: DType, device: &Device) -> Box<dyn Layer> {
        let layer = declare(&self.config, &self.site, device).unwrap();
        randomise(&*layer, dtype);
        layer
    }

    /// The output by the plain reference.
    pub fn expected(&self, device: &Device) -> Vec<f64> {
        let reference = Reference::of(&*self.layer(DType::F64, device));
        let input = self.input();
        let run = |values: &[f64]| {
            let rows = Rows::from_shape_vec((self.sequence, values.len() / self.sequence), values.to_vec());
            reference.layer("", &self.config, &rows.unwrap())
        };
        input.chunks(input.len() / self.batch).flat_map(run).collect()
    }

    /// The output, and in training each gradient. The build has room to spare and a poisoned workspace,
    /// outputs start as NaN, and gradients start filled.
    pub fn run(&self, mode: Mode, dtype: DType, device: &Device) -> Values {
        let mut layer = self.layer(dtype, device);
        let room = self.shape(self.batch + 1);
        let build = if mode == Mode::Training { Build::training(room) } else { Build::evaluation(room) };
        let plan = layer.build(build.dtype(dtype).seed(1).poisoned()).unwrap();
        let filled = |label, shape: Shape| tensor(&noise(label, shape.elements(), 1.0), shape, dtype, device);

        let input_type = if self.vocab.is_some() { DType::I32 } else { dtype };
        let input = tensor(&self.input(), self.shape(self.batch), input_type, device);
        let mut output = Tensor::from_fn(plan.output, dtype, device, |_| f64::NAN).unwrap();
        layer.forward(&input, &mut output).unwrap();
        let mut values = vec![("output".into(), output.to_vec().unwrap())];
        if mode != Mode::Training {
            return values;
        }

        for (_, parameter) in layer.named_parameters(Depth::All) {
            *parameter.grad_mut().unwrap() = filled("earlier", parameter.spec().shape);
        }
        let output_grad = filled("output", output.shape());
        let mut added = filled("added", input.shape());
        let mut replaced = Tensor::from_fn(input.shape(), dtype, device, |_| f64::NAN).unwrap();
        layer.backward(&input, &output_grad, Gradient::Add(&mut added)).unwrap();
        layer.forward(&input, &mut output).unwrap();
        layer.backward(&input, &output_grad, Gradient::Overwrite(&mut replaced)).unwrap();
        if self.vocab.is_none() {
            values.push(("added input gradient".into(), added.to_vec().unwrap()));
            values.push(("replaced input gradient".into(), replaced.to_vec().unwrap()));
        }
        values.extend(gradients(&*layer));
        values
    }
}
