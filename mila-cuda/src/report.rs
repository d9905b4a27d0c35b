//! What is known of NVIDIA's libraries and GPUs.

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use crate::compile::dtypes_of;
use crate::context::{DeviceProperties, GpuContext};
use crate::libraries::{Version, count_gpus, cublas_version, driver_version, nvrtc_version};
use crate::self_check::{KernelCheck, checks};

/// The libraries and the GPUs that were found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CudaReport {
    /// The newest CUDA that the driver runs.
    pub driver: Option<String>,
    /// The version of the kernels' compiler.
    pub nvrtc: Option<String>,
    /// The version of cuBLAS.
    pub cublas: Option<String>,
    /// Why there are no GPUs.
    pub problem: Option<String>,
    /// The GPUs, in the driver's order.
    pub cards: Vec<CardReport>,
}

/// One GPU.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CardReport {
    /// Its name for `--device`, such as `cuda:0`.
    pub device: String,
    /// Its product name.
    pub name: String,
    /// Its compute capability: 90 for sm_90.
    pub architecture: u32,
    /// Its total memory, used or free.
    pub memory_bytes: usize,
    /// The self-check's verdict on each fast kernel in each type.
    pub checks: Vec<KernelCheck>,
    /// Why it can't be used.
    pub problem: Option<String>,
}

impl CudaReport {
    #[doc(hidden)]
    pub fn make() -> Self {
        let found = |version: Result<Version>| version.ok().map(|version| version.to_string());
        let gpus =
            count_gpus().and_then(|count| (0..count).map(CardReport::make).collect::<Result<Vec<_>>>());
        Self {
            driver: found(driver_version()),
            nvrtc: found(nvrtc_version()),
            cublas: found(cublas_version()),
            problem: gpus.as_ref().err().map(|error| format!("{error:#}")),
            cards: gpus.unwrap_or_default(),
        }
    }
}

impl CardReport {
    fn make(index: usize) -> Result<Self> {
        let DeviceProperties { name, architecture, memory_bytes, .. } = DeviceProperties::of(index)?;
        let mut all = Vec::new();
        let checked = GpuContext::open(index, None).map(Arc::new).and_then(|context| {
            for &dtype in dtypes_of(architecture) {
                let (verdicts, _) = checks(&context, dtype)?;
                all.extend(verdicts);
            }
            Ok(())
        });
        let problem = checked.err().map(|error| format!("{error:#}"));
        Ok(Self { device: format!("cuda:{index}"), name, architecture, memory_bytes, checks: all, problem })
    }
}
