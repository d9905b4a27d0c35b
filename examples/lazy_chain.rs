//! Times five fused elementwise steps, for scripts/bench_lazy.py: `lazy_chain ELEMENTS REPEATS THREADS`.

use std::time::Instant;

use anyhow::bail;
use mila::lazy::LazyTensor;
use mila::{CpuOptions, DType, Result, Tensor};

fn main() -> Result<()> {
    let numbers = std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<usize>, _>>();
    let Ok(&[elements, repeats, threads]) = numbers.as_deref() else {
        bail!("give three numbers: the elements, the repeats and the threads")
    };
    let device = CpuOptions::default().threads(threads).open()?;
    let x = LazyTensor::from(Tensor::from_fn([elements], DType::F32, &device, |i| {
        (i % 1024) as f64 / 256.0 - 2.0
    })?);
    let chain = || ((&x * 1.5)? + 0.25)?.maximum(0.0)?.tanh() * &x;
    // Each repeat builds the graph, allocates its result and frees it.
    let time = |_| {
        let start = Instant::now();
        chain()?.realize().map(drop).map(|()| start.elapsed().as_secs_f64())
    };
    let seconds = (0..repeats).map(time).collect::<Result<Vec<_>>>()?;
    println!("{}", serde_json::json!({"seconds": seconds, "mean": chain()?.mean(None)?.item::<f64>()?}));
    Ok(())
}
