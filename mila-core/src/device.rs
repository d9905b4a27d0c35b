//! Where tensors live and operations run.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail};

use crate::buffer::Allocation;
use crate::custom::{CudaKernel, Grid, Word};
use crate::link::{Link, ProcessGroup};
use crate::ops::{ArrayOp, Factories, MapOp, MapSpec};
use crate::quantize::{Calibrated, Codes, Format, Integers, Layout};
use crate::workspace::Workspace;
use crate::{DType, Packed, Tensor};

/// A place to keep tensors and run operations, such as the CPU. Clones are handles to the same device.
///
/// Opening one twice gives two devices, which are not equal. Two CPUs can use each other's tensors; two GPUs can't.
///
/// ```
/// use mila::{CpuOptions, DType, Tensor};
///
/// let device = mila::default_device()?; // the one in `DEV`, else a CUDA GPU, else the CPU
/// let cpu = CpuOptions::default().threads(2).open()?;
/// assert_eq!(cpu.name(), "cpu");
///
/// let here = Tensor::zeros([2, 3], DType::F32, &cpu)?;
/// let there = here.to(&device, DType::F32)?;
/// assert_eq!(*there.device(), device);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<dyn Backend>);

/// What a device implements: its operations, its memory and whole-tensor basics. [`Tensor`] checks dtypes and sizes
/// before it calls these methods.
///
/// # Safety
///
/// `is_host` may be true only if the host can dereference what `allocate` returns.
pub unsafe trait Backend: Factories + Send + Sync {
    /// The device's name, as `--device` spells it.
    fn name(&self) -> &str;
    /// The instruction set or GPU architecture that the kernels are for, such as `avx2` or `sm_90`.
    fn flavour(&self) -> &str;
    /// Creates the matmuls, gathers and the like of lazy tensors, for floats of the workspace's type. Unless it
    /// `may_wait`, a GPU gives NaN for a bad index that the host has not seen.
    fn array(&self, may_wait: bool, workspace: &mut Workspace) -> Result<Box<dyn ArrayOp>>;
    /// Creates the fused kernels of lazy tensors.
    fn map(&self, maps: &[MapSpec], workspace: &mut Workspace) -> Result<Box<dyn MapOp>>;
    /// Whether tensors are in host memory.
    fn is_host(&self) -> bool;
    /// The type of activations beside weights stored as `weights`.
    fn arithmetic(&self, weights: DType) -> DType;
    /// Zeroed memory.
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Allocation>>;
    /// Copies `bytes` to the start of `target`.
    fn upload(&self, bytes: &[u8], target: &mut Tensor) -> Result<()>;
    /// Fills `bytes` from the start of `source`, waiting for the device.
    fn download(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()>;
    /// Copies `source` to the start of `target`.
    fn copy(&self, source: &Tensor, target: &mut Tensor) -> Result<()>;
    /// Sets every byte of `target`.
    fn fill(&self, target: &mut Tensor, byte: u8) -> Result<()>;
    /// `target = keep * target + scale * source`. With `keep` zero, `target` is not read.
    fn blend(&self, target: &mut Tensor, keep: f64, source: Option<(&Tensor, f64)>) -> Result<()>;
    /// The fastest form of `[.., outputs, inputs]` matrices for inference, if it is not the dense one.
    fn pack(&self, matrices: &Tensor) -> Result<Option<Arc<dyn Packed>>>;
    /// Quantizes a tensor's rows, to the same bits on every device.
    fn quantize(&self, dense: &Tensor, integers: Integers) -> Result<Codes>;
    /// Rounds f32 `[rows, cols]` weights to `layout` so that their products with some inputs change the least.
    /// `hessian` is the f32 `[cols, cols]` sum of those inputs' outer products, and must be positive definite.
    fn quantize_calibrated(&self, _weights: &Tensor, _hessian: &Tensor, _: Layout) -> Result<Calibrated> {
        bail!("calibrated rounding runs on the CPU, not on {}", self.name())
    }
    /// Packs quantized `[.., outputs, inputs]` weights for this back end's matmuls. `device` is this back end's handle.
    fn hold(&self, codes: &Codes, device: &Device) -> Result<Arc<dyn Packed>>;
    /// Fake quantization, for QAT: writes `dense`, rounded to `format`, to a tensor of the same shape and dtype. It
    /// neither allocates nor waits.
    fn round(&self, dense: &Tensor, format: Format, rounded: &mut Tensor) -> Result<()>;
    /// Whether matmuls can round both operands to integers.
    fn has_integer_math(&self) -> bool {
        false
    }
    /// The integers that training's matmuls are fastest in while they train as well as in f32, if there are any. This
    /// follows from the kind of processor, and never from a timing.
    fn fastest_training_math(&self) -> Option<Integers> {
        None
    }
    /// Measures the device's peak f32 FLOP/s, if it knows how to.
    fn measure_flops(&self) -> Option<f64> {
        None
    }
    /// Waits for all work that has been started.
    fn synchronize(&self) -> Result<()>;
    /// The bytes that can still be allocated, if that is known.
    fn free_memory(&self) -> Option<usize>;
    /// Streams an f32 tensor through the device as fast as memory allows, and gives the bytes that moved.
    fn probe_bandwidth(&self, tensor: &mut Tensor) -> Result<usize> {
        self.blend(tensor, -1.0, None)?;
        Ok(2 * tensor.bytes())
    }
    /// Connects to the other ranks' devices, if this one has an all-reduce of its own, such as NCCL.
    fn link(&self, _: ProcessGroup<'_>) -> Result<Option<Box<dyn Link>>> {
        Ok(None)
    }
    /// Runs `pass`. The device may hold its work back until the end, to fuse it or to replay it as a CUDA graph.
    fn as_one_pass(&self, pass: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        pass()
    }
    /// Calls `task` this many times on the host, on any threads that the device has there. It must not use the device.
    fn run_on_host(&self, times: usize, task: &(dyn Fn() + Sync)) {
        (0..times).for_each(|_| task());
    }
    /// Starts any work that is held back, and gives the CUDA stream that it is on.
    fn stream(&self) -> Result<Option<*mut c_void>> {
        Ok(None)
    }
    /// Starts a user's kernel, compiled for elements of the dtype.
    ///
    /// # Safety
    ///
    /// The kernel must touch only what its arguments allow it to.
    unsafe fn launch(&self, _: &CudaKernel, _: DType, _: Grid, _: &[Word]) -> Result<()> {
        bail!("its tensors are on {}, not on a GPU; ask `Context::on_cuda` first", self.name())
    }
}

impl Device {
    #[doc(hidden)]
    pub fn from_backend(backend: impl Backend + 'static) -> Self {
        Self(Arc::new(backend))
    }

    #[doc(hidden)]
    pub fn backend(&self) -> &dyn Backend {
        &*self.0
    }

    /// `cpu`, or `cuda:N`.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Waits until the device has done all that it was asked to. Reading a tensor does so by itself.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// Whether a tensor of `other` can be used here as it is. All CPU devices share the host's memory.
    pub fn shares_memory_with(&self, other: &Device) -> bool {
        self == other || (self.0.is_host() && other.0.is_host())
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
