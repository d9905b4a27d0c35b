//! A user's own kernel with its state, captures, and lazy tensors.

#[path = "../custom/graphs/mod.rs"]
mod graphs;

use std::sync::Once;

use mila::custom::*;
use mila::lazy::LazyTensor;
use mila::nn::{Model, NoSettings, Planner, SequenceState, Visitor};
use mila::prelude::*;
use mila::{Position, Result};
use serde_json::json;

use crate::support::{CPU, CUDA, Place, Results, disagreements, result};

const SOURCE: &str = include_str!("running_sum.cu");
const GAIN: f32 = 0.5;

#[derive(Clone, Default)]
struct RunningSum(SequenceState);

impl Operation<2, 2> for RunningSum {
    fn output_shapes(&self, [x, _]: [TensorSpec; 2]) -> Result<[TensorSpec; 2]> {
        let totals = TensorSpec::new([&Dim::symbol("sequences"), &x.unpack::<3>()?[2]], DType::F32);
        Ok([x, totals])
    }

    fn compute<T: Real>(
        &self,
        [x, sequences]: [&Tensor; 2],
        [y, totals]: [&mut Tensor; 2],
        context: Context,
    ) -> Result<()> {
        let rows = x.shape().rows();
        let width = x.shape().width();
        if context.on_cuda() {
            let arguments = [
                x.into(),
                sequences.into(),
                y.into(),
                totals.into(),
                GAIN.into(),
                rows.into(),
                (width as i32).into(),
            ];
            // SAFETY: the shape rule and the cache keep every index within its tensor.
            return unsafe { CudaKernel::new(SOURCE, "running_sum").launch(Grid::threads(width), arguments) };
        }
        let x = x.as_slice::<f32>()?;
        let sequences = sequences.as_slice::<i32>()?;
        let totals = totals.as_mut_slice::<f32>()?;
        for (at, y) in y.as_mut_slice::<f32>()?.iter_mut().enumerate() {
            let total = &mut totals[sequences[at / width] as usize * width + at % width];
            *total += x[at];
            *y = GAIN * *total;
        }
        Ok(())
    }
}

impl Component for RunningSum {
    type Config = NoSettings;

    fn declare(_: NoSettings, _: &Device) -> Result<Self> {
        Ok(Self::default())
    }
}

impl Module for RunningSum {
    fn kind(&self) -> &'static str {
        "running_sum"
    }

    fn visit<'a>(&'a self, _: &mut Visitor<'a>) {}

    fn plan(&mut self, input: Shape, planner: &mut Planner) -> Result<Shape> {
        self.0 = planner.sequence_state(input.width(), DType::F32);
        Ok(input)
    }
}

/// Only decoding works on a GPU.
impl Layer for RunningSum {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        output.write(input.as_slice::<f32>()?)
    }

    fn backward(&mut self, _: &Tensor, _: &Tensor, _: Gradient) -> Result<()> {
        anyhow::bail!("it is not trained")
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, position: &mut Position) -> Result<()> {
        let step = position.state(&self.0)?;
        dispatch_into(self, [input, step.sequences], [output, step.state], None)
    }
}

fn model(device: &Device) -> Result<Model> {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| mila::nn::register::<RunningSum>("running_sum").unwrap());
    let config = json!({"vocab": 19, "context": 16, "width": 16, "layers": 2, "init": {"std": 0.3},
                        "overrides": [{"layers": [0], "attention": "running_sum"}]});
    let model = Model::declare(serde_json::from_value(config)?, device)?;
    model.init_weights(&mila::nn::InitSpec::new(1))?;
    Ok(model)
}

/// The single steps repeat, so they are replayed as a graph.
fn decode(place: &Place) -> Result<Results> {
    let mut model = model(&place.device)?;
    let plan = model
        .build(place.build(Build::evaluation([8, 1]).capture(["blocks.0.attention", "blocks.1.mlp.up"])))?;
    let mut cache = plan.new_cache()?;
    let mut logits = plan.new_output()?;
    let mut results = Vec::new();
    let mut ids = place.ids([8, 1], "ids", 19)?;
    for (number, step) in
        [[(0, 5), (2, 3)], [(2, 1), (0, 1)], [(2, 1), (0, 1)], [(2, 1), (0, 1)], [(1, 1), (2, 1)]]
            .iter()
            .enumerate()
    {
        if number == 4 {
            cache.fork(0, 1, 8)?;
            cache.rewind(2, 0);
        }
        ids.fit([step[0].1 + step[1].1, 1])?;
        model.decode(&ids, &mut logits, cache.advance(step)?)?;
        results.push(result(format!("logits {number}"), &logits));
        for name in plan.captured() {
            results.push(result(format!("{name} {number}"), &plan.activation(name)?));
        }
    }
    Ok(results)
}

#[test]
#[ignore = "needs CUDA"]
fn a_users_kernel_decodes_with_its_state_and_is_captured() {
    for dtype in [DType::F32, DType::BF16] {
        assert_eq!(disagreements(dtype, decode), [""; 0]);
    }
}

struct Probe(fn(&mut Tensor, Context) -> Result<()>);

impl Operation<1, 1> for Probe {
    fn output_shapes(&self, inputs: [TensorSpec; 1]) -> Result<[TensorSpec; 1]> {
        Ok(inputs)
    }

    fn compute<T: Real>(&self, _: [&Tensor; 1], [y]: [&mut Tensor; 1], context: Context) -> Result<()> {
        self.0(y, context)
    }
}

fn launch(source: &'static str, name: &'static str, threads: usize, y: &mut Tensor) -> Result<()> {
    // SAFETY: each of these launches is refused.
    unsafe { CudaKernel::new(source, name).launch(Grid::blocks(1, threads), [y.into()]) }
}

#[test]
#[ignore = "needs CUDA"]
fn a_users_mistakes_on_a_gpu_are_errors() -> Result<()> {
    let x = Tensor::zeros([1, 2], DType::F32, &CUDA)?;
    let mut model = model(&CUDA)?;
    let ids = x.to(&CUDA, DType::I32)?;
    let mut logits = model.build([1, 2])?.new_output()?;
    let here = LazyTensor::from(x.clone());
    let there = LazyTensor::from(x.to(&CPU, DType::F32)?);
    let probe = |work| dispatch(&Probe(work), [&x]).map(drop);
    let table = [
        (
            model.forward(&ids, &mut logits),
            "`blocks.0.attention` (running_sum): a tensor on cuda:0 has no host slice",
        ),
        (probe(|y, _| launch("int broken = missing_name;", "broken", 1, y)), "missing_name"),
        (probe(|y, _| launch(SOURCE, "absent", 1, y)), "the source has no such function"),
        (
            probe(|y, _| launch(SOURCE, "running_sum", 1, y)),
            "have [8, 8, 8, 8, 4, 8, 4] bytes, but the arguments [8]",
        ),
        (probe(|y, _| launch(SOURCE, "running_sum", 1025, y)), "1 to 1024 threads"),
        ((&here + &there).map(drop), "are on different devices"),
        (here.cast(DType::F64).realize().map(drop), "for f64 use the CPU"),
    ];
    for (outcome, cause) in table {
        let error = format!("{:#}", outcome.unwrap_err());
        assert!(error.contains(cause), "expected `{cause}` in: {error}");
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn work_on_the_stream_is_in_order_with_milas() -> Result<()> {
    let fill = Probe(|y, context| {
        y.write(&[1, 2])?;
        let stream = context.stream()?.unwrap().cast();
        // SAFETY: the tensor has eight bytes, and is this call's own.
        unsafe { cudarc::driver::sys::cuMemsetD8Async(y.address_mut()?, 0xff, 4, stream).result()? };
        Ok(())
    });
    let [y] = LazyTensor::apply(fill, [&LazyTensor::from_slice(&[0, 0], [2], &CUDA)?])?;
    assert_eq!((y * 3)?.to_vec::<i32>()?, [-3, 6]);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn lazy_tensors_match_ndarray() -> Result<()> {
    graphs::check(0..60, &[DType::F32, DType::F32, DType::I32, DType::BF16, DType::F16], &CUDA)?;
    graphs::check_extremes(&CUDA)?;
    graphs::check_long(37, &CUDA)
}
