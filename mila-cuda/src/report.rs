//! What is known of NVIDIA's libraries and cards.

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use crate::compile::dtypes_of;
use crate::context::{DeviceProperties, GpuContext};
use crate::libraries::{Version, count_gpus, cublas_version, driver_version, nvrtc_version};
use crate::self_check::{KernelCheck, checks};

/// The libraries and the cards that were found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CudaReport {
    /// The newest CUDA that the driver runs.
    pub driver: Option<String>,
    /// The version of the kernels' compiler.
    pub nvrtc: Option<String>,
    /// The version of cuBLAS.
    pub cublas: Option<String>,
    /// Why there are no cards.
    pub problem: Option<String>,
    /// In the driver's order.
    pub cards: Vec<CardReport>,
}

/// One card.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CardReport {
    /// As `--device` spells it.
    pub device: String,
    /// Its product name.
    pub name: String,
    /// 90 for sm_90.
    pub architecture: u32,
    /// All its memory.
    pub memory_bytes: usize,
    /// Each fast kernel in each type.
    pub checks: Vec<KernelCheck>,
    /// Why it can't be used.
    pub problem: Option<String>,
}

impl CudaReport {
    #[doc(hidden)]
    pub fn make() -> Self {
        let found = |version: Result<Version>| version.ok().map(|version| version.to_string());
        let cards =
            count_gpus().and_then(|count| (0..count).map(CardReport::make).collect::<Result<Vec<_>>>());
        Self {
            driver: found(driver_version()),
            nvrtc: found(nvrtc_version()),
            cublas: found(cublas_version()),
            problem: cards.as_ref().err().map(|error| format!("{error:#}")),
            cards: cards.unwrap_or_default(),
        }
    }
}

impl CardReport {
    fn make(index: usize) -> Result<Self> {
        let DeviceProperties { name, architecture, memory_bytes, .. } = DeviceProperties::of(index)?;
        let mut all = Vec::new();
        let checked = GpuContext::open(index, None).map(Arc::new).and_then(|context| {
            dtypes_of(architecture)
                .iter()
                .try_for_each(|&dtype| checks(&context, dtype).map(|new| all.extend(new.0)))
        });
        let problem = checked.err().map(|error| format!("{error:#}"));
        Ok(Self { device: format!("cuda:{index}"), name, architecture, memory_bytes, checks: all, problem })
    }
}
