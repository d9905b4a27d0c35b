//! A layer as its formula. This program is the `mila` command, and trains conv.json unless it has arguments.

use mila::nn::{Init, Parameter, Trace, Traced};
use mila::{Result, lazy::LazyTensor, prelude::*};

/// The settings beside `"type": "conv"`. In a model, the width is the model's.
#[config(new(taps, width))]
pub struct ConvConfig {
    taps: usize,
    #[config(inherit)]
    width: usize,
}

/// A causal depthwise convolution: `y[t] = sum over k of weight[k] * x[t - k]`.
#[derive(Clone, Module)]
pub struct Conv {
    weight: Parameter,
}

impl Formula for Conv {
    type Config = ConvConfig;
    fn declare(config: ConvConfig, device: &Device) -> Result<Self> {
        Ok(Self { weight: Parameter::new([config.taps, config.width], Init::Normal { std: 0.2 }, device) })
    }
    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let weight = trace.parameter(&self.weight)?;
        (trace.window(x, weight.size(0)?)? * weight)?.sum(2)
    }
}

fn main() -> Result<std::process::ExitCode> {
    mila::nn::register::<Traced<Conv>>("conv")?;
    Ok(mila::cli::main_or(&["train", concat!(env!("CARGO_MANIFEST_DIR"), "/examples/conv.json")]))
}
