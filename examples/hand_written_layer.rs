//! A layer with both its passes written by hand: `cargo run --release --example hand_written_layer`.
//! With arguments it is the whole `mila` command, which then knows the layer. See docs/custom-layers.md.

use mila::custom::{Context, Operation, Real, TensorSpec, dispatch_into};
use mila::nn::{Init, Parameter, Planner, SequenceState, Site, Visitor};
use mila::{Config, Position, Result, Sampling, prelude::*};

/// Pairs the indices of `y[b, t, c] = sum over k of w[k, c] * x[b, t - k, c]`, as `[y, w, x]`.
fn terms(x: Shape, w: Shape) -> impl Iterator<Item = [usize; 3]> {
    let time = x[1];
    let taps = w[0];
    let width = w[1];
    let reach = move |y: usize| 0..taps.min(y / width % time + 1);
    (0..x.elements()).flat_map(move |y| reach(y).map(move |k| [y, k * width + y % width, y - k * width]))
}

struct Convolve;
impl Operation<2, 1> for Convolve {
    fn output_shapes(&self, [x, w]: [TensorSpec; 2]) -> Result<[TensorSpec; 1]> {
        anyhow::ensure!(x.unpack::<3>()?[2] == w.unpack::<2>()?[1], "{x} and {w} differ in width");
        Ok([x])
    }
    fn compute<T: Real>(&self, [x, w]: [&Tensor; 2], [y]: [&mut Tensor; 1], _: Context) -> Result<()> {
        y.clear()?;
        let xs = x.as_slice::<T>()?;
        let ws = w.as_slice::<T>()?;
        let ys = y.as_mut_slice::<T>()?;
        terms(x.shape(), w.shape()).for_each(|[y, w, x]| ys[y] += ws[w] * xs[x]);
        Ok(())
    }
}

/// Adds to the gradients of `x` and `w`.
struct Backward;
impl Operation<3, 2> for Backward {
    fn output_shapes(&self, [x, w, _]: [TensorSpec; 3]) -> Result<[TensorSpec; 2]> {
        Ok([x, w])
    }
    fn compute<T: Real>(&self, given: [&Tensor; 3], [dx, dw]: [&mut Tensor; 2], _: Context) -> Result<()> {
        let terms = terms(dx.shape(), dw.shape());
        let [xs, ws, dy] = given.map(Tensor::as_slice::<T>);
        let xs = xs?;
        let ws = ws?;
        let dy = dy?;
        let dx = dx.as_mut_slice::<T>()?;
        let dw = dw.as_mut_slice::<T>()?;
        terms.for_each(|[y, w, x]| (dx[x], dw[w]) = (dx[x] + ws[w] * dy[y], dw[w] + xs[x] * dy[y]));
        Ok(())
    }
}

/// The settings beside `"type": "conv"`. In a model, the width is the model's.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConvConfig {
    taps: std::num::NonZeroUsize,
    #[serde(default)]
    width: usize,
}

/// A causal depthwise convolution. In decoding, `recent` holds each sequence's last inputs, newest first.
#[derive(Clone)]
pub struct Conv {
    weight: Parameter,
    recent: SequenceState,
}

impl Component for Conv {
    type Config = ConvConfig;
    fn declare(ConvConfig { taps, width }: ConvConfig, device: &Device) -> Result<Self> {
        let weight = Parameter::new([taps.get(), width], Init::Normal { std: 0.2 }, device);
        Ok(Self { weight, recent: SequenceState::default() })
    }
    fn inherit(config: &mut ConvConfig, site: &Site) {
        config.width = site.width;
    }
}

impl Module for Conv {
    fn kind(&self) -> &'static str {
        "conv"
    }
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.parameter("weight", &self.weight);
    }
    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        let weight = self.weight.spec().shape;
        self.recent = planner.sequence_state(weight.elements(), planner.dtype());
        Ok(planner.call(&Convolve, [planner.spec(input), planner.spec(weight)])?[0])
    }
}

impl Layer for Conv {
    fn forward(&mut self, x: &Tensor, y: &mut Tensor) -> Result<()> {
        dispatch_into(&Convolve, [x, &self.weight.dense()?], [y], None)
    }
    fn backward(&mut self, x: &Tensor, dy: &Tensor, dx: Gradient) -> Result<()> {
        let w = self.weight.dense()?;
        let mut dw = self.weight.grad_mut()?;
        dispatch_into(&Backward, [x, &w, dy], [dx.accumulator(x.shape())?, &mut dw], None)
    }
    fn decode_at(&mut self, x: &Tensor, y: &mut Tensor, position: &mut Position) -> Result<()> {
        let w = self.weight.dense()?;
        let width = x.shape().width();
        let step = position.state(&self.recent)?;
        let ws = w.as_slice::<f32>()?;
        let states = step.state.as_mut_slice::<f32>()?;
        let ys = Gradient::Overwrite(y).accumulator(x.shape())?.as_mut_slice::<f32>()?;
        let rows = x.as_slice::<f32>()?.chunks(width).zip(ys.chunks_mut(width));
        for ((x, y), &sequence) in rows.zip(step.sequences.as_slice::<i32>()?) {
            let recent = &mut states[sequence as usize * ws.len()..][..ws.len()];
            recent.rotate_right(width);
            recent[..width].copy_from_slice(x);
            (0..ws.len()).for_each(|i| y[i % width] += ws[i] * recent[i]);
        }
        Ok(())
    }
}

fn main() -> Result<std::process::ExitCode> {
    mila::nn::register::<Conv>("conv")?;
    if std::env::args_os().len() > 1 {
        return Ok(mila::cli::main());
    }
    let config = Config::load(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/conv.json"), &[])?;
    let device = mila::CpuOptions::default().open()?;
    let folder = tempfile::tempdir()?;
    for check in mila::gradcheck::model(&config.model, &device)? {
        println!("the gradients of {} are off by {:.1e}", check.name, check.max_error);
        anyhow::ensure!(check.passed, "they are wrong in `{}`", check.worst);
    }
    let mut options = mila::TrainOptions::default();
    options.out = Some(folder.path().into());
    let trained = mila::train(&config, &options, &device, |_| {})?;
    println!("the validation loss is {:.3}", trained.val_loss.unwrap_or(f64::NAN));
    let mut model = mila::LanguageModel::open(folder.path(), &device)?;
    println!("The model{}", model.complete("The model", &Sampling::greedy(120))?);
    Ok(std::process::ExitCode::SUCCESS)
}
