//! The all-reduce of gradients between ranks, through NCCL on a second stream.
//!
//! Events order that stream with the compute stream, so the host never waits. NCCL is loaded on first use.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::driver::sys;
use libloading::Library;
use mila_core::backend::{Link, ProcessGroup};
use mila_core::{DType, Tensor};

use crate::context::{GpuContext, Turn};
use crate::libraries::call;

/// `ncclFloat32` and `ncclSum`.
const FLOAT: c_int = 7;
const SUM: c_int = 0;

/// `ncclUniqueId`: rank 0 makes it, and every rank joins the communicator with it.
#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

type Communicator = *mut c_void;

/// The functions of NCCL 2 that are used. All but the last return 0 for success.
struct Nccl {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    comm_init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> c_int,
    comm_abort: unsafe extern "C" fn(Communicator) -> c_int,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    all_reduce:
        unsafe extern "C" fn(*const f32, *mut f32, usize, c_int, c_int, Communicator, sys::CUstream) -> c_int,
    get_error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

impl Nccl {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: loading NVIDIA's library runs only its initialisers, and each type is the one in nccl.h.
        unsafe {
            let library = Library::new("libnccl.so").or_else(|_| Library::new("libnccl.so.2"))?;
            Ok(Self {
                get_unique_id: *library.get("ncclGetUniqueId")?,
                comm_init_rank: *library.get("ncclCommInitRank")?,
                comm_abort: *library.get("ncclCommAbort")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                all_reduce: *library.get("ncclAllReduce")?,
                get_error_string: *library.get("ncclGetErrorString")?,
                _library: library,
            })
        }
    }

    /// Loads NCCL once. It stays loaded until the process ends.
    fn get() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Nccl, libloading::Error>> = LazyLock::new(Nccl::load);
        LOADED.as_ref().map_err(|error| {
            anyhow!(
                "NCCL (libnccl), which sums gradients between GPUs, can't be loaded ({error}); install NCCL 2, \
                 and put it on the library search path"
            )
        })
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy();
        bail!("{function} failed: {reason}; NCCL_DEBUG=WARN has it say more")
    }
}

/// One rank's NCCL communicator.
pub struct NcclLink {
    context: Arc<GpuContext>,
    nccl: &'static Nccl,
    communicator: Communicator,
    stream: sys::CUstream,
    /// A wait is for the event's latest record, so one serves every hand-over between the two streams.
    event: sys::CUevent,
    /// The address and the length of each buffer in the next all-reduce.
    parts: Vec<(u64, usize)>,
}

// SAFETY: the handles belong to no thread, and are used only within a turn.
unsafe impl Send for NcclLink {}

impl NcclLink {
    /// Joins the communicator. It blocks until every rank has called it.
    pub fn new(context: &Arc<GpuContext>, group: ProcessGroup<'_>) -> Result<Self> {
        let ProcessGroup { rank, count, broadcast } = group;
        let nccl = Nccl::get()?;
        let mut unique_id = UniqueId([0; 128]);
        if rank == 0 {
            // SAFETY: the pointer is to a local.
            nccl.check("ncclGetUniqueId", unsafe { (nccl.get_unique_id)(&mut unique_id) })?;
        }
        broadcast(&mut unique_id.0)?;

        // From here on, dropping it frees whatever has been made.
        let mut link = Self {
            context: context.clone(),
            nccl,
            communicator: null_mut(),
            stream: null_mut(),
            event: null_mut(),
            parts: Vec::new(),
        };
        let _turn = context.turn()?;
        let mut communicator = null_mut();
        // SAFETY: the GPU's context is current, and each pointer is to a handle that the call fills in.
        unsafe {
            call!(driver::cuStreamCreate(
                &mut link.stream,
                sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32
            ))?;
            call!(driver::cuEventCreate(
                &mut link.event,
                sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            ))?;
            let status = (nccl.comm_init_rank)(&mut communicator, count as c_int, unique_id, rank as c_int);
            nccl.check("ncclCommInitRank", status).with_context(|| {
                format!("{} can't join the other ranks; each needs a GPU of its own", context.name)
            })?;
        }
        link.communicator = communicator;
        Ok(link)
    }

    /// Makes later work on the stream `then` wait for all the work queued on `first` so far.
    fn order(&self, turn: &Turn<'_>, first: sys::CUstream, then: sys::CUstream) -> Result<()> {
        turn.flush()?;
        // SAFETY: the event and both streams are of the context that the turn has made current.
        unsafe {
            call!(driver::cuEventRecord(self.event, first))?;
            call!(driver::cuStreamWaitEvent(then, self.event, 0))
        }
    }
}

impl Link for NcclLink {
    fn add(&mut self, tensor: &mut Tensor, elements: Range<usize>) -> Result<()> {
        let here = tensor.dtype() == DType::F32 && tensor.device().name() == self.context.name;
        ensure!(
            here && elements.end <= tensor.shape().elements(),
            "expected elements {elements:?} of f32 on {}, got {tensor:?}",
            self.context.name
        );
        self.parts
            .push((tensor.output_address()? + (elements.start * size_of::<f32>()) as u64, elements.len()));
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        let turn = self.context.turn()?;
        let nccl = self.nccl;
        self.order(&turn, turn.stream, self.stream)?;
        // SAFETY: `add` has checked each part, and its tensor is kept until `finish`. A group is always ended.
        unsafe {
            nccl.check("ncclGroupStart", (nccl.group_start)())?;
            let added = self.parts.drain(..).try_for_each(|(address, count)| {
                let values = address as *mut f32;
                let status =
                    (nccl.all_reduce)(values, values, count, FLOAT, SUM, self.communicator, self.stream);
                nccl.check("ncclAllReduce", status)
            });
            added.and(nccl.check("ncclGroupEnd", (nccl.group_end)()))
        }
    }

    fn finish(&mut self) -> Result<()> {
        let turn = self.context.turn()?;
        self.order(&turn, self.stream, turn.stream)
    }
}

impl Drop for NcclLink {
    fn drop(&mut self) {
        let Ok(_turn) = self.context.turn() else { return };
        // SAFETY: nothing uses these handles again.
        unsafe {
            // `ncclCommDestroy` would wait for the other ranks, which after an error may never come.
            if !self.communicator.is_null() {
                (self.nccl.comm_abort)(self.communicator);
            }
            if !self.event.is_null() {
                sys::cuEventDestroy_v2(self.event);
            }
            if !self.stream.is_null() {
                sys::cuStreamDestroy_v2(self.stream);
            }
        }
    }
}
