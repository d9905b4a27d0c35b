//! An open GPU: its CUDA context, its stream, its cuBLAS handle and its loaded kernels.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::ops::Deref;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use cudarc::cublas::sys::{cublasHandle_t, cublasMath_t};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::nccl::sys::ncclComm_t;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::custom::Loaded;
use crate::libraries::{Libraries, call, count_gpus};
use crate::memory::Buffers;
use crate::modules::Modules;
use crate::profile::Profile;
use crate::queue::{CAPTURING, Queue};
use crate::self_check::Verdicts;

/// What the driver says of a GPU without opening it, like `cudaDeviceProp`.
#[derive(Clone, Debug)]
pub struct DeviceProperties {
    pub device: sys::CUdevice,
    pub name: String,
    pub uuid: String,
    /// 90 for sm_90.
    pub architecture: u32,
    pub multiprocessors: usize,
    pub memory_bytes: usize,
}

impl DeviceProperties {
    pub fn of(index: usize) -> Result<Self> {
        let count = count_gpus()?;
        ensure!(index < count, "the driver sees {count} GPUs, numbered from 0");
        let mut device = 0;
        let mut name = [0u8; 256];
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        let mut memory_bytes = 0;
        // SAFETY: the driver has started, and every pointer is to a local of the size that the call is told.
        unsafe {
            call!(driver::cuDeviceGet(&mut device, index as i32))?;
            call!(driver::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            call!(driver::cuDeviceGetUuid_v2(&mut uuid, device))?;
            call!(driver::cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
            let ask = |attribute| {
                let mut value = 0;
                call!(driver::cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
            };
            Ok(Self {
                device,
                name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into(),
                uuid: format!("{:?}", uuid.bytes),
                architecture: 10 * ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                    + ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                multiprocessors: ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                memory_bytes,
            })
        }
    }
}

/// An open GPU, shared by its tensors and operations.
///
/// All work goes to one stream, in the order in which threads take the lock that [`Self::turn`] gives.
pub struct GpuContext {
    /// `cuda:N`
    pub name: String,
    pub properties: DeviceProperties,
    pub libraries: Libraries,
    primary: sys::CUcontext,
    state: ReentrantMutex<State>,
}

/// The parts of a [`GpuContext`] that are used only under its lock.
pub struct State {
    pub stream: sys::CUstream,
    owns_stream: bool,
    pub blas: cublasHandle_t,
    pub buffers: RefCell<Buffers>,
    pub queue: RefCell<Queue>,
    pub profile: Option<RefCell<Profile>>,
    pub modules: RefCell<Modules>,
    pub custom: RefCell<Loaded>,
    pub verdicts: RefCell<Verdicts>,
    /// Whether work is only listed: its kernels are noted as wanted, and nothing is compiled or launched.
    pub is_listing: Cell<bool>,
    /// The NCCL communicators whose work the stream may be waiting for.
    pub communicators: RefCell<Vec<ncclComm_t>>,
}

// SAFETY: CUDA's handles belong to no thread, and are used only under the lock.
unsafe impl Send for GpuContext {}
// SAFETY: shared references reach the handles only through the lock.
unsafe impl Sync for GpuContext {}

/// A lock guard: while it lives, this thread alone uses the GPU, and has its CUDA context current.
///
/// The lock is reentrant, so a thread that holds a turn may take another.
pub struct Turn<'a> {
    pub context: &'a GpuContext,
    state: ReentrantMutexGuard<'a, State>,
    _current: Current,
}

/// Makes a CUDA context current, and when dropped restores the one that the thread had before.
struct Current(sys::CUcontext);

impl Current {
    fn new(context: sys::CUcontext) -> Result<Self> {
        let mut before = null_mut();
        // SAFETY: the driver has started, and the context is retained.
        unsafe {
            call!(driver::cuCtxGetCurrent(&mut before))?;
            if before == context {
                return Ok(Self(null_mut()));
            }
            call!(driver::cuCtxSetCurrent(context))?;
        }
        Ok(Self(before))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: it was current on this thread a moment ago.
            let _ = unsafe { call!(driver::cuCtxSetCurrent(self.0)) };
        }
    }
}

impl Deref for Turn<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl GpuContext {
    /// Opens a GPU, to work on `stream` or else on one of its own.
    pub fn open(index: usize, stream: Option<*mut c_void>) -> Result<Self> {
        let properties = DeviceProperties::of(index)?;
        let libraries = Libraries::find(properties.architecture)?;
        let mut primary = null_mut();
        // SAFETY: the driver has started. The primary context is the one that other libraries use too.
        unsafe { call!(driver::cuDevicePrimaryCtxRetain(&mut primary, properties.device))? };
        let state = State {
            stream: stream.unwrap_or(null_mut()).cast(),
            owns_stream: stream.is_none(),
            blas: null_mut(),
            buffers: RefCell::default(),
            queue: RefCell::default(),
            profile: Profile::if_asked_for().map(RefCell::new),
            modules: RefCell::default(),
            custom: RefCell::default(),
            verdicts: RefCell::default(),
            is_listing: Cell::new(false),
            communicators: RefCell::default(),
        };
        // From here on, dropping it frees whatever has been made.
        let mut context =
            Self { name: format!("cuda:{index}"), properties, libraries, primary, state: state.into() };
        let state = context.state.get_mut();
        let _current = Current::new(primary)?;
        // SAFETY: the libraries are there, and each handle is made before it is used.
        unsafe {
            if state.owns_stream {
                call!(driver::cuStreamCreate(
                    &mut state.stream,
                    sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32
                ))?;
            }
            call!(cublas::cublasCreate_v2(&mut state.blas))?;
            call!(cublas::cublasSetStream_v2(state.blas, state.stream.cast()))?;
            // Sums stay in f32 even where cuBLAS splits them. f32 GEMMs are not rounded to TF32 either.
            call!(cublas::cublasSetMathMode(
                state.blas,
                cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
            ))?;
        }
        context.turn()?.make_buffers()?;
        Ok(context)
    }

    /// Locks the GPU for this thread.
    pub fn turn(&self) -> Result<Turn<'_>> {
        Ok(Turn { context: self, state: self.state.lock(), _current: Current::new(self.primary)? })
    }
}

impl Drop for GpuContext {
    fn drop(&mut self) {
        // Nothing can be done about a failure here, and a context that has faulted fails every call.
        if let Ok(turn) = self.turn() {
            let _ = turn.wait();
            turn.queue.take();
            turn.free_buffers();
            if let Some(profile) = &turn.profile {
                profile.borrow().print();
            }
            let _no_capture = CAPTURING.lock();
            // SAFETY: the stream is idle, and no operation or tensor is left to use these.
            unsafe {
                let custom = turn.custom.take().into_values().map(|function| function.module);
                for module in turn.modules.take().loaded.into_values().chain(custom) {
                    let _ = call!(driver::cuModuleUnload(module));
                }
                if !turn.blas.is_null() {
                    let _ = call!(cublas::cublasDestroy_v2(turn.blas));
                }
                if turn.owns_stream && !turn.stream.is_null() {
                    let _ = call!(driver::cuStreamDestroy_v2(turn.stream));
                }
            }
        }
        // SAFETY: this pairs with the retain in `open`.
        let _ = unsafe { call!(driver::cuDevicePrimaryCtxRelease_v2(self.properties.device)) };
    }
}
