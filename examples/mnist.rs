//! A small CNN on the stock trainer: `cargo run --release --example mnist -- digits.csv.gz [RUN_FOLDER]`.
//!
//! Each line of the file, which may be gzipped and have a header, has an image's 784 pixels from 0 to 255, with its digit
//! before or after them. Every fifth line is held out.

use std::io::Read;
use std::ops::ControlFlow;

use anyhow::{Context, bail, ensure};
use mila::nn::{CrossEntropyLoss, LayerConfig, OptimizerConfig, Sequential, Site};
use mila::prelude::*;
use mila::{
    MicroBatch, Objective, Result, TrainConfig, TrainOptions, Trainer, TrainingBuild, ValidationPass,
};

const PIXELS: usize = 28 * 28;
const CLASSES: usize = 10;
const BATCH: usize = 64;

const NETWORK: &str = r#"[
    {"type": "conv2d", "in_channels": 1, "out_channels": 16, "kernel_size": 3, "padding": 1},
    {"type": "batch_norm", "num_features": 16},
    {"type": "activation", "function": "relu"},
    {"type": "max_pool2d", "kernel_size": 2},
    {"type": "conv2d", "in_channels": 16, "out_channels": 32, "kernel_size": 3, "padding": 1},
    {"type": "batch_norm", "num_features": 32},
    {"type": "activation", "function": "relu"},
    {"type": "max_pool2d", "kernel_size": 2},
    {"type": "flatten"},
    {"type": "linear", "inputs": 1568, "outputs": 10}
]"#;

struct Digit {
    pixels: Vec<f32>,
    label: i32,
}

fn cells(line: &str) -> impl Iterator<Item = &str> {
    line.split([',', ';', '\t']).map(|cell| cell.trim().trim_matches('"'))
}

fn parse(line: &str) -> Result<Vec<f32>> {
    let number = |cell: &str| {
        let number = cell.parse().ok().filter(|number| (0.0..=255.0).contains(number));
        number.with_context(|| {
            format!("{:?} is not a number from 0 to 255", String::from_iter(cell.chars().take(20)))
        })
    };
    let numbers = cells(line).map(number).collect::<Result<Vec<f32>>>()?;
    ensure!(numbers.len() == PIXELS + 1, "it has {} numbers, not {PIXELS} pixels and a digit", numbers.len());
    Ok(numbers)
}

fn read(path: &str) -> Result<Vec<Digit>> {
    let file = std::fs::File::open(path)?;
    let mut text = String::new();
    if path.ends_with(".gz") {
        flate2::read::MultiGzDecoder::new(file).read_to_string(&mut text)?;
    } else {
        (&file).read_to_string(&mut text)?;
    }
    let mut lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty())
        .peekable();
    lines.next_if(|(header, _)| cells(header).all(|cell| cell.parse::<f32>().is_err()));
    let rows = lines.map(|(line, number)| parse(line).with_context(|| format!("line {number}")));
    let rows = rows.collect::<Result<Vec<_>>>()?;
    ensure!(rows.len() >= 5, "it has {} digits, and needs five to hold one out", rows.len());

    // The pixels in the corners are blank, so the digits are the end column that varies.
    let has_digits = |&column: &usize| {
        let is_digit = |row: &Vec<f32>| row[column].fract() == 0.0 && row[column] <= 9.0;
        rows.iter().all(is_digit) && rows.iter().any(|row| row[column] != rows[0][column])
    };
    let [column] = Vec::from_iter([0, PIXELS].into_iter().filter(has_digits))[..] else {
        bail!(
            "either its first or its last column must have the digits, which are 0 to 9 and not all the same"
        )
    };
    let digit = |mut row: Vec<f32>| {
        let label = row.remove(column) as i32;
        Digit { pixels: row.iter().map(|pixel| pixel / 255.0).collect(), label }
    };
    Ok(rows.into_iter().map(digit).collect())
}

struct Classifier {
    network: Sequential,
    loss: CrossEntropyLoss,
    training: Vec<Digit>,
    held_out: Vec<Digit>,
    /// The tensors of a batch.
    images: Tensor,
    labels: Tensor,
    logits: Tensor,
    mean_loss: Tensor,
    logits_grad: Tensor,
    images_grad: Tensor,
}

impl Classifier {
    fn new(digits: Vec<Digit>, device: &Device) -> Result<Self> {
        let mut network = Sequential::new();
        for layer in serde_json::from_str::<Vec<LayerConfig>>(NETWORK)? {
            network.push(layer.declare(&Site::default(), device)?);
        }
        let (held_out, training): (Vec<_>, Vec<_>) =
            digits.into_iter().zip(1..).partition(|(_, row)| row % 5 == 0);
        let floats = |elements: usize| Tensor::zeros([elements], DType::F32, device);
        Ok(Self {
            network,
            loss: CrossEntropyLoss::new(device),
            training: training.into_iter().map(|(digit, _)| digit).collect(),
            held_out: held_out.into_iter().map(|(digit, _)| digit).collect(),
            images: floats(BATCH * PIXELS)?,
            labels: Tensor::zeros([BATCH], DType::I32, device)?,
            logits: floats(BATCH * CLASSES)?,
            mean_loss: floats(1)?,
            logits_grad: floats(BATCH * CLASSES)?,
            images_grad: floats(BATCH * PIXELS)?,
        })
    }

    /// Runs some digits forward, and gives their mean loss and the share that is right.
    fn score(&mut self, is_held_out: bool, indices: &[usize]) -> Result<[f64; 2]> {
        let digits = if is_held_out { &self.held_out } else { &self.training };
        let labels = Vec::from_iter(indices.iter().map(|&index| digits[index].label));
        self.images.fit([indices.len(), 1, 28, 28])?;
        self.images
            .write(&Vec::from_iter(indices.iter().map(|&index| &digits[index].pixels[..])).concat())?;
        self.labels.fit([indices.len()])?;
        self.labels.write(&labels)?;

        self.network.forward(&self.images, &mut self.logits)?;
        self.loss.forward(&self.logits, &self.labels, &mut self.mean_loss)?;
        let is_right = |(row, label): &(&[f32], i32)| row.iter().all(|&logit| logit <= row[*label as usize]);
        let right = self.logits.to_vec()?.chunks(CLASSES).zip(labels).filter(is_right).count();
        Ok([self.mean_loss.to_vec()?[0], right as f64 / indices.len() as f64])
    }
}

impl Objective for Classifier {
    type Module = Sequential;

    fn module(&mut self) -> &mut Sequential {
        &mut self.network
    }

    fn dataset_size(&self) -> Option<u64> {
        Some(self.training.len() as u64)
    }

    fn build(&mut self, build: &TrainingBuild) -> Result<()> {
        let plan = self.network.build(build.for_input([BATCH, 1, 28, 28]))?;
        self.loss.build(plan.output)?;
        Ok(())
    }

    fn backpropagate(&mut self, micro: &mut MicroBatch) -> Result<()> {
        let indices = Vec::from_iter(micro.shuffled(self.training.len()));
        let [loss, _] = self.score(false, &indices)?;
        micro.log("loss", loss, indices.len())?;
        self.loss.backward(&self.logits, &self.labels, Gradient::Overwrite(&mut self.logits_grad))?;
        self.logits_grad.scale(micro.share())?;
        self.network.backward(&self.images, &self.logits_grad, Gradient::Overwrite(&mut self.images_grad))
    }

    fn validate(&mut self, pass: &mut ValidationPass) -> Result<()> {
        for indices in Vec::from_iter(pass.examples(self.held_out.len())).chunks(BATCH) {
            let [loss, accuracy] = self.score(true, indices)?;
            pass.log("loss", loss, indices.len())?;
            pass.log("accuracy", accuracy, indices.len())?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().context("give a CSV file in which each line has 784 pixels and a digit")?;
    let digits = read(&path).with_context(|| format!("can't read {path}"))?;
    let mut classifier = Classifier::new(digits, &mila::default_device()?)?;

    let mut train = TrainConfig::default();
    train.epochs = Some(8.0);
    train.batch = BATCH;
    train.eval_every = 100;
    train.optimizer = OptimizerConfig::adamw(0.003);
    let mut options = TrainOptions::default();
    options.out = arguments.next().map(Into::into);
    ensure!(options.out.iter().all(|folder| !folder.exists()), "the run's folder exists; name a new one");

    let held_out = classifier.held_out.len();
    let outcome = Trainer::new(&mut classifier, &train, &options)
        .on_step(|report, _| {
            if let Some(accuracy) = report.metrics.get("val_accuracy") {
                println!(
                    "step {}: {:.1}% of {held_out} held-out digits are right",
                    report.step,
                    100.0 * accuracy
                );
            }
            ControlFlow::Continue(())
        })
        .run()?;
    println!(
        "{} steps took {:.1} s; the run is in {}",
        outcome.steps,
        outcome.elapsed_s,
        outcome.folder.display()
    );
    Ok(())
}
