//! The two devices, test data, and the comparison.

use std::sync::LazyLock;

use mila::prelude::*;
use mila::{CpuOptions, CudaOptions, Mode, Random};
use mila_core::backend::Workspace;
use mila_core::ops::{Op, Spec};

pub static CPU: LazyLock<Device> = LazyLock::new(|| CpuOptions::default().threads(1).open().unwrap());
pub static CUDA: LazyLock<Device> = LazyLock::new(open_gpu);

/// A device of its own, with its own stream.
pub fn open_gpu() -> Device {
    CudaOptions::default().open().unwrap()
}

/// Relative to the largest value of a tensor: some tens of f32's units, and a few of the 16-bit types'.
pub fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => 2.5e-2,
        DType::F16 => 3e-3,
        _ => 2e-5,
    }
}

pub type Named = (String, Vec<f32>);
pub type Results = Vec<Named>;

pub fn result(name: impl Into<String>, tensor: &Tensor) -> Named {
    (name.into(), tensor.to_vec().unwrap())
}

/// What differs by more than `tolerance` of its largest expected value.
pub fn differences(got: &Results, expected: &Results, tolerance: f32) -> Vec<String> {
    assert_eq!(got.len(), expected.len());
    let compare = |((name, got), (_, expected)): (&Named, &Named)| {
        let largest = expected.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        assert!(largest > 0.0 && got.len() == expected.len(), "`{name}` has nothing to compare");
        let close = |at: &usize| (got[*at] - expected[*at]).abs() <= tolerance * largest;
        let at = (0..got.len()).find(|at| !close(at))?;
        Some(format!("{name}[{at}] is {}, not {} (the largest is {largest})", got[at], expected[at]))
    };
    got.iter().zip(expected).filter_map(compare).collect()
}

/// Runs `scenario` on both devices. The CPU computes in f32 whatever `dtype` is.
pub fn disagreements(dtype: DType, scenario: impl Fn(&Place) -> mila::Result<Results>) -> Vec<String> {
    let expected = scenario(&Place { device: CPU.clone(), arithmetic: DType::F32, dtype }).unwrap();
    match scenario(&Place { device: CUDA.clone(), arithmetic: dtype, dtype }) {
        Ok(got) => differences(&got, &expected, tolerance(dtype)),
        Err(error) => vec![format!("{error:#}")],
    }
}

/// Where a scenario runs.
pub struct Place {
    pub device: Device,
    /// The type of activations here.
    pub arithmetic: DType,
    /// The type under test.
    pub dtype: DType,
}

impl Place {
    /// Uniform within `bound`. For 16 bits they lie on a coarse grid, on which the first matmul is exact, so that
    /// both devices see the same side of ReLU's kink and choose the same experts.
    pub fn noise(
        &self,
        shape: impl Into<Shape>,
        dtype: DType,
        seed: &str,
        bound: f64,
    ) -> mila::Result<Tensor> {
        let random = Random::new(1).fork_named(seed);
        Tensor::from_fn(shape, dtype, &self.device, |i| match self.dtype {
            DType::F32 => bound * (2.0 * random.uniform(i as u64) - 1.0),
            _ => bound * (random.below(i as u64, 9) as f64 / 4.0 - 1.0),
        })
    }

    pub fn values(&self, shape: impl Into<Shape>, seed: &str) -> mila::Result<Tensor> {
        self.noise(shape, self.arithmetic, seed, 1.0)
    }

    pub fn ids(&self, shape: impl Into<Shape>, seed: &str, bound: usize) -> mila::Result<Tensor> {
        let random = Random::new(2).fork_named(seed);
        Tensor::from_fn(shape, DType::I32, &self.device, |i| random.below(i as u64, bound as u64) as f64)
    }

    /// An output that shows any element that is left unwritten.
    pub fn poison(&self, shape: impl Into<Shape>) -> mila::Result<Tensor> {
        Tensor::from_fn(shape, self.arithmetic, &self.device, |_| f64::NAN)
    }

    pub fn build(&self, build: Build) -> Build {
        build.on(&self.device).dtype(self.arithmetic).seed(3).poisoned()
    }
}

/// An operation on its own, built for training.
pub fn built<S: Spec>(spec: S, input: &Tensor, place: &Place) -> mila::Result<Op<S>> {
    let mut op = Op::new(spec);
    let mut workspace = Workspace::new(&place.device, place.arithmetic, Mode::Training, true);
    op.build(input.shape(), &mut workspace)?;
    workspace.finish(true)?;
    Ok(op)
}

/// One test for each type that a GPU computes in.
macro_rules! in_each_dtype {
    ($name:ident, $check:expr) => {
        mod $name {
            use super::*;

            crate::support::in_each_dtype!(@ $check, f32 F32, bf16 BF16, f16 F16);
        }
    };
    (@ $check:expr, $($test:ident $dtype:ident),*) => {$(
        #[test]
        #[ignore = "needs CUDA"]
        fn $test() {
            let faults: Vec<String> = $check(DType::$dtype);
            assert!(faults.is_empty(), "{}", faults.join("\n"));
        }
    )*};
}
pub(crate) use in_each_dtype;
