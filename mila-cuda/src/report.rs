//! What is known of NVIDIA's libraries and GPUs.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use mila_core::DType;
use serde::Serialize;

use crate::compile::{AMPERE, Unit, Variant};
use crate::context::{DeviceProperties, GpuContext};
use crate::libraries::{self, Search, count_gpus};
use crate::self_check::{KernelCheck, check_all};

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
    /// Where each of the driver, NVRTC, cuBLAS and NCCL was found, or what to install.
    pub libraries: Vec<LibraryReport>,
    /// The architecture that NVRTC has just compiled a kernel for: the first GPU's, or with none 80.
    pub compiled_for: Option<u32>,
    /// Why NVRTC, which was found, could not compile that kernel.
    pub compile_problem: Option<String>,
    /// Why there are no GPUs.
    pub problem: Option<String>,
    /// The GPUs, in the driver's order.
    pub cards: Vec<CardReport>,
}

/// The search for one of NVIDIA's libraries.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LibraryReport {
    /// `CUDA driver`, `NVRTC`, `cuBLAS` or `NCCL`.
    pub name: &'static str,
    /// The version of the file that is used.
    pub version: Option<String>,
    /// That file.
    #[serde(serialize_with = "lossy")]
    pub path: Option<PathBuf>,
    /// The files that were found first and don't suit, each with the reason.
    pub passed_over: Vec<String>,
    /// What to install, if no file suits.
    pub advice: Option<String>,
}

fn lossy<S: serde::Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_ref().map(|path| path.to_string_lossy()).serialize(serializer)
}

impl LibraryReport {
    fn of(search: &Search) -> Self {
        let chosen = search.chosen.as_ref();
        Self {
            name: search.name,
            version: chosen.map(|library| library.version.to_string()),
            path: chosen.map(|library| library.path.clone()),
            passed_over: search.passed_over.clone(),
            advice: chosen.is_none().then(|| search.advice.clone()),
        }
    }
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
        let [driver, nvrtc, cublas, nccl] =
            [libraries::driver(), libraries::nvrtc(), libraries::cublas(), libraries::nccl()]
                .map(LibraryReport::of);
        let gpus =
            count_gpus().and_then(|count| (0..count).map(CardReport::make).collect::<Result<Vec<_>>>());
        let architecture = gpus.iter().flatten().next().map_or(AMPERE, |gpu| gpu.architecture);
        let unit = Unit { file: "rope.cu", dtype: DType::F32, variant: Variant::Wide };
        let compiled = nvrtc.version.as_ref().map(|_| unit.compile(architecture, &[]));
        Self {
            driver: driver.version.clone(),
            nvrtc: nvrtc.version.clone(),
            cublas: cublas.version.clone(),
            libraries: vec![driver, nvrtc, cublas, nccl],
            compiled_for: matches!(compiled, Some(Ok(_))).then_some(architecture),
            compile_problem: compiled.and_then(Result::err).map(|error| format!("{error:#}")),
            problem: gpus.as_ref().err().map(|error| format!("{error:#}")),
            cards: gpus.unwrap_or_default(),
        }
    }
}

impl CardReport {
    fn make(index: usize) -> Result<Self> {
        let DeviceProperties { name, architecture, memory_bytes, .. } = DeviceProperties::of(index)?;
        let mut all = Vec::new();
        let checked = GpuContext::open(index, None)
            .and_then(|context| check_all(&Arc::new(context), |check| all.push(check)));
        let problem = checked.err().map(|error| format!("{error:#}"));
        Ok(Self { device: format!("cuda:{index}"), name, architecture, memory_bytes, checks: all, problem })
    }
}
