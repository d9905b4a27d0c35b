//! A GPU as a device.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use mila_core::backend::{Allocation, Backend, Link, ProcessGroup, Workspace};
use mila_core::custom::{CudaKernel, Grid, Word};
use mila_core::ops::{ArrayOp, MapOp, MapSpec};
use mila_core::quantize::{Codes, Format, Integers};
use mila_core::{DType, Device, Packed, Tensor};

use crate::compile::{AMPERE, DTYPES};
use crate::context::GpuContext;
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::nccl::NcclLink;
use crate::ops::{self, Elementwise, HeldCodes, Quantizer};
use crate::self_check::{self, Fast, Trust};

/// How to open a CUDA GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct CudaOptions {
    index: usize,
    stream: Option<*mut c_void>,
}

impl CudaOptions {
    /// Uses the GPU of this index rather than the first.
    pub fn card(self, index: usize) -> Self {
        Self { index, ..self }
    }

    /// Puts all work on the caller's `CUstream` rather than on a stream of the device's own.
    ///
    /// # Safety
    ///
    /// The stream must belong to the GPU's primary context, and outlive the device and its tensors.
    pub unsafe fn stream(self, stream: *mut c_void) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Loads NVIDIA's libraries and opens the GPU, or says what is missing.
    pub fn open(self) -> Result<Device> {
        Ok(Cuda::device(&Arc::new(GpuContext::open(self.index, self.stream)?), Trust::Checked))
    }
}

pub struct Cuda {
    context: Arc<GpuContext>,
    flavour: String,
    trust: Trust,
    /// For each of `DTYPES`, the kernels that work on whole tensors, loaded at its first use.
    elementwise: [OnceLock<Elementwise>; 3],
    quantizer: OnceLock<Quantizer>,
}

impl Cuda {
    pub fn device(context: &Arc<GpuContext>, trust: Trust) -> Device {
        let flavour = format!("sm_{}", context.properties.architecture);
        Device::from_backend(Self {
            context: context.clone(),
            flavour,
            trust,
            elementwise: Default::default(),
            quantizer: OnceLock::new(),
        })
    }

    fn quantizer(&self, device: &Device) -> Result<(Gpu, Quantizer)> {
        let gpu = self.gpu(device, DType::F32, true)?;
        let quantizer = match self.quantizer.get() {
            Some(&quantizer) => quantizer,
            None => Quantizer::new(&gpu)?,
        };
        Ok((gpu, *self.quantizer.get_or_init(|| quantizer)))
    }

    /// A handle for operations in `dtype`. Unless it only estimates, it first compiles all that estimates have asked for.
    pub fn gpu(&self, device: &Device, dtype: DType, runs: bool) -> Result<Gpu> {
        ensure!(DTYPES.contains(&dtype), "CUDA computes in f32, bf16 or f16; for {dtype} use the CPU");
        ensure!(
            self.arithmetic(dtype) == dtype,
            "{dtype} needs a GPU from sm_80, and this is {}; use f32",
            self.flavour
        );
        if runs && self.trust == Trust::Checked {
            self_check::compile_expected(&self.context)?;
        }
        Ok(Gpu { context: self.context.clone(), device: device.clone(), dtype, trust: self.trust, runs })
    }

    fn elementwise(&self, gpu: &Gpu) -> Result<Elementwise> {
        let loaded = &self.elementwise[DTYPES.iter().take_while(|&&dtype| dtype != gpu.dtype).count()];
        let kernels = match loaded.get() {
            Some(&kernels) => kernels,
            None => Elementwise::new(gpu)?,
        };
        Ok(*loaded.get_or_init(|| kernels))
    }
}

// SAFETY: `is_host` is false.
unsafe impl Backend for Cuda {
    fn name(&self) -> &str {
        &self.context.name
    }

    fn flavour(&self) -> &str {
        &self.flavour
    }

    fn array(&self, may_wait: bool, workspace: &mut Workspace) -> Result<Box<dyn ArrayOp>> {
        let gpu = self.gpu(workspace.device(), DType::F32, workspace.has_storage())?;
        Ok(Box::new(ops::Arrays::new(gpu, may_wait, workspace)?))
    }

    fn map(&self, maps: &[MapSpec], workspace: &mut Workspace) -> Result<Box<dyn MapOp>> {
        let gpu = self.gpu(workspace.device(), DType::F32, workspace.has_storage())?;
        Ok(Box::new(ops::Maps::new(gpu, maps, workspace)?))
    }

    fn is_host(&self) -> bool {
        false
    }

    fn arithmetic(&self, weights: DType) -> DType {
        let narrow = matches!(weights, DType::BF16 | DType::F16);
        if narrow && self.context.properties.architecture < AMPERE { DType::F32 } else { weights }
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Allocation>> {
        Ok(Arc::new(Memory::new(&self.context, bytes)?))
    }

    fn upload(&self, bytes: &[u8], target: &mut Tensor) -> Result<()> {
        self.context.turn()?.upload(bytes, target.output_address()?)
    }

    fn download(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()> {
        self.context.turn()?.download(source.address(), bytes)
    }

    fn copy(&self, source: &Tensor, target: &mut Tensor) -> Result<()> {
        self.context.turn()?.copy(source.address(), target.output_address()?, source.bytes())
    }

    fn fill(&self, target: &mut Tensor, byte: u8) -> Result<()> {
        self.context.turn()?.fill(target.output_address()?, byte, target.bytes())
    }

    fn blend(&self, target: &mut Tensor, keep: f64, source: Option<(&Tensor, f64)>) -> Result<()> {
        let gpu = self.gpu(target.device(), target.dtype(), true)?;
        let elementwise = self.elementwise(&gpu)?;
        let count = target.shape().elements();
        let scale = source.map_or(0.0, |source| source.1);
        let source = gpu.stored(source.map(|source| source.0), count)?;
        elementwise.blend(&gpu.turn()?, gpu.write(target, count)?, keep, source, scale, count)
    }

    fn pack(&self, _: &Tensor) -> Result<Option<Arc<dyn Packed>>> {
        Ok(None)
    }

    fn quantize(&self, dense: &Tensor, integers: Integers) -> Result<Codes> {
        let (gpu, quantizer) = self.quantizer(dense.device())?;
        quantizer.codes(&gpu, dense, integers)
    }

    fn hold(&self, codes: &Codes, device: &Device) -> Result<Arc<dyn Packed>> {
        Ok(Arc::new(HeldCodes::new(&self.context, device, codes)?))
    }

    fn round(&self, dense: &Tensor, format: Format, rounded: &mut Tensor) -> Result<()> {
        let (gpu, quantizer) = self.quantizer(dense.device())?;
        quantizer.round(&gpu, dense, format, rounded)
    }

    fn synchronize(&self) -> Result<()> {
        self.context.turn()?.wait()
    }

    fn free_memory(&self) -> Option<usize> {
        self.context.turn().and_then(|turn| turn.free_memory()).ok()
    }

    fn link(&self, group: ProcessGroup<'_>) -> Result<Option<Box<dyn Link>>> {
        Ok(Some(Box::new(NcclLink::new(&self.context, group)?)))
    }

    fn as_one_pass(&self, pass: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let graphs = match self.trust {
            Trust::Only(only) => only == Some(Fast::Graphs),
            Trust::Checked => self.context.turn()?.verdicts.borrow().allow_graphs(),
        };
        self.context.as_one_pass(graphs, pass)
    }

    fn stream(&self) -> Result<Option<*mut c_void>> {
        let turn = self.context.turn()?;
        turn.flush()?;
        Ok(Some(turn.stream.cast()))
    }

    unsafe fn launch(&self, kernel: &CudaKernel, dtype: DType, grid: Grid, words: &[Word]) -> Result<()> {
        self.context.turn()?.launch_custom(kernel, dtype, grid, words)
    }
}
