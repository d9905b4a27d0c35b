//! Times traced layers beside their fused twins, for scripts/bench_traced.py:
//! `traced_speed TOKENS WIDTH HIDDEN TURNS THREADS`.

use std::time::Instant;

use anyhow::bail;
use mila::lazy::LazyTensor;
use mila::nn::{
    ActivationFunction, Depth, Init, Linear, LinearConfig, Mlp, MlpConfig, Parameter, RmsNorm, RmsNormConfig,
    Trace, Traced,
};
use mila::{CpuOptions, Result, prelude::*};

/// The passes of one layer's turn.
const REPEATS: usize = 6;

#[config(new(width, hidden))]
struct Sizes {
    width: usize,
    hidden: usize,
}

#[derive(Clone, Module)]
struct Norm {
    weight: Parameter,
}

impl Formula for Norm {
    type Config = Sizes;

    fn declare(sizes: Sizes, device: &Device) -> Result<Self> {
        Ok(Self { weight: Parameter::new([sizes.width], Init::ONES, device) })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let scale = (x.square().mean_over(&[-1])? + 1e-5)?.rsqrt()?;
        (x * scale)? * trace.parameter(&self.weight)?
    }
}

/// A SwiGLU MLP whose matmuls are traced too.
#[derive(Clone, Module)]
struct SwiGlu {
    up: Parameter,
    down: Parameter,
}

impl Formula for SwiGlu {
    type Config = Sizes;

    fn declare(Sizes { width, hidden }: Sizes, device: &Device) -> Result<Self> {
        let matrix = |shape: [usize; 2]| Parameter::new(shape, Init::KaimingUniform, device);
        Ok(Self { up: matrix([2 * hidden, width]), down: matrix([width, hidden]) })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let [gate, up] = x.matmul(&trace.parameter(&self.up)?.transpose(0, 1)?)?.chunk(-1)?;
        (gate.silu()? * up)?.matmul(&trace.parameter(&self.down)?.transpose(0, 1)?)
    }
}

/// The same MLP around two children.
#[derive(Clone, Module)]
struct SwiGluOfLinears {
    up: Linear,
    down: Linear,
}

impl Formula for SwiGluOfLinears {
    type Config = Sizes;

    fn declare(Sizes { width, hidden }: Sizes, device: &Device) -> Result<Self> {
        let linear =
            |inputs, outputs| Linear::declare(LinearConfig::new(inputs, outputs).with_bias(false), device);
        Ok(Self { up: linear(width, 2 * hidden)?, down: linear(hidden, width)? })
    }

    fn forward(&self, x: &LazyTensor, trace: &Trace) -> Result<LazyTensor> {
        let [gate, up] = trace.call(&self.up, x)?.chunk(-1)?;
        trace.call(&self.down, &(gate.silu()? * up)?)
    }
}

/// The layers, by the names that the script knows.
fn layers(sizes: &Sizes, device: &Device) -> Result<Vec<(&'static str, Box<dyn Layer>)>> {
    let gated = MlpConfig::new(sizes.width, sizes.hidden).with_gated(true).with_bias(false);
    Ok(vec![
        ("norm/fused", Box::new(RmsNorm::new(RmsNormConfig::new(sizes.width).with_epsilon(1e-5), device)?)),
        ("norm/traced", Box::new(Traced::<Norm>::new(sizes.clone(), device)?)),
        ("mlp/fused", Box::new(Mlp::new(gated.with_activation(ActivationFunction::Silu), device)?)),
        ("mlp/traced", Box::new(Traced::<SwiGlu>::new(sizes.clone(), device)?)),
        ("mlp/traced around Linears", Box::new(Traced::<SwiGluOfLinears>::new(sizes.clone(), device)?)),
    ])
}

/// The same values as the script gives PyTorch.
fn pattern(shape: Shape, scale: f64, device: &Device) -> Result<Tensor> {
    Tensor::from_fn(shape, DType::F32, device, |i| ((i * 37 % 1009) as f64 / 504.0 - 1.0) * scale)
}

fn main() -> Result<()> {
    let numbers = std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<usize>, _>>();
    let Ok(&[tokens, width, hidden, turns, threads]) = numbers.as_deref() else {
        bail!("give five numbers: the tokens, the width, the hidden width, the turns and the threads")
    };
    let device = CpuOptions::default().threads(threads).open()?;
    let x = pattern([1, tokens, width].into(), 1.0, &device)?;
    let y_grad = pattern(x.shape(), 0.5, &device)?;
    let mut layers = layers(&Sizes::new(width, hidden), &device)?;
    for (_, layer) in &mut layers {
        for (_, parameter) in layer.named_parameters(Depth::All) {
            parameter.bind(pattern(parameter.spec().shape, 0.1, &device)?)?;
        }
        layer.build(x.shape())?;
    }
    let mut y = pattern(x.shape(), 0.0, &device)?;
    let mut x_grad = pattern(x.shape(), 0.0, &device)?;
    let mut results = Vec::new();
    // The layers take turns, so that a change in the machine's speed reaches all alike.
    for _ in 0..turns {
        for (name, layer) in &mut layers {
            let mut seconds = Vec::new();
            for _ in 0..REPEATS {
                let start = Instant::now();
                layer.forward(&x, &mut y)?;
                let middle = Instant::now();
                layer.backward(&x, &y_grad, Gradient::Overwrite(&mut x_grad))?;
                seconds.push([middle - start, middle.elapsed()].map(|time| time.as_secs_f64()));
            }
            let size = |tensor: &Tensor| LazyTensor::from(tensor.clone()).abs().mean(None)?.item::<f64>();
            results.push(
                serde_json::json!({"name": name, "seconds": seconds, "sizes": [size(&y)?, size(&x_grad)?]}),
            );
        }
    }
    println!("{}", serde_json::Value::from(results));
    Ok(())
}
