//! What each layer of a model would predict if it were the last: `cargo run --release --example logit_lens`.
//! It trains a small model first, unless it is given one, as in `-- MODEL "A prompt"`.

use anyhow::Context;
use mila::lazy::{LazyTensor, realize_many};
use mila::nn::Model;
use mila::{Config, LanguageModel, Result, TrainOptions, prelude::*};

fn small_model(device: &Device) -> Result<LanguageModel> {
    let recipe = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/quickstart.json");
    let folder = tempfile::tempdir()?;
    let mut options = TrainOptions::default();
    options.out = Some(folder.path().into());
    eprintln!("training on mila's own sources");
    Ok(mila::train(&Config::load(recipe, &["train.steps=250"])?, &options, device, |_| {})?.model)
}

/// The model's last norm and its head, on any `[tokens, width]`.
fn unembed(model: &Model, stream: &LazyTensor) -> Result<LazyTensor> {
    let weight = |name| model.get_parameter(name).and_then(|weight| weight.to_tensor()).map(LazyTensor::from);
    let norm = &model.config().block.norm;
    let head = &model.config().head;
    let mut x = stream.clone();
    if norm.kind() == "layer_norm" {
        x = (&x - x.mean(-1)?.unsqueeze(-1)?)?;
    }
    let epsilon = norm.settings::<serde_json::Value>()?["epsilon"].as_f64().context("an unknown norm")?;
    x = (&x / ((&x * &x)?.mean(-1)? + epsilon)?.sqrt().unsqueeze(-1)?)?;
    if let Ok(gain) = weight("norm.weight") {
        x = (x * gain)?;
    }
    if let Ok(bias) = weight("norm.bias") {
        x = (x + bias)?;
    }
    let logits = (x * head.scale)?.matmul(&weight("head.weight")?.transpose(0, 1)?)?;
    head.soft_cap.map_or(Ok(logits.clone()), |cap| (logits / cap)?.tanh() * cap)
}

fn main() -> Result<()> {
    let device = mila::default_device()?;
    let mut arguments = std::env::args().skip(1);
    let mut language =
        arguments.next().map_or_else(|| small_model(&device), |name| LanguageModel::open(name, &device))?;
    let prompt = arguments.next().unwrap_or("    fn build(&mut self, input: Shape) -> Result<()> {".into());
    let tokens = Vec::from_iter(language.encode(&prompt)?.into_iter().map(|id| id as i32));
    let ids = Tensor::from_slice(&tokens, [1, tokens.len()], &device)?;

    let model = language.model_mut();
    let blocks = (0..model.config().layers).map(|layer| format!("blocks.{layer}"));
    let plan = model.build(Build::evaluation(ids.shape()).capture(["blocks.input"]).capture(blocks))?;
    let mut logits = plan.new_output()?;
    model.forward(&ids, &mut logits)?;

    let tokenizer = language.tokenizer().context("the model has no tokenizer")?;
    let show = |id: i32| format!("{:?}", tokenizer.decode(&[id as u32]));
    let mut lines = Vec::from_iter(tokens.iter().map(|&id| format!("{:14}", show(id))));
    let mut header = format!("{:14}", "after");
    let mut last = LazyTensor::from(logits.clone());
    for name in plan.captured() {
        let stream = LazyTensor::from(plan.activation(name)?);
        last = unembed(language.model(), &stream.reshape([tokens.len(), stream.shape().width()])?)?;
        let best = last.argmax(-1)?;
        let chance = last.softmax(-1)?.max(-1)?;
        realize_many([&best, &chance])?; // the logits are computed once
        header += &format!("{name:20}");
        for ((line, id), chance) in lines.iter_mut().zip(best.to_vec()?).zip(chance.to_vec::<f32>()?) {
            *line += &format!("{:3.0}% {:15}", 100.0 * chance, show(id));
        }
    }
    [header].iter().chain(&lines).for_each(|line| println!("{}", line.trim_end()));
    let gap = (last - LazyTensor::from(logits))?.abs().max(None)?.item::<f32>()?;
    println!("\nThe last column's logits are within {gap:.1e} of the model's own.");
    Ok(())
}
