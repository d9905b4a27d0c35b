//! The all-reduce of gradients between ranks, through NCCL on a second stream.
//!
//! Events order that stream with the compute stream, so the host never waits. NCCL is loaded on first use.

use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};
use mila_core::backend::{Link, ProcessGroup};
use mila_core::{DType, Tensor};

use crate::context::{GpuContext, Turn};
use crate::libraries::{call, status};

/// Turns NCCL's status into an error that has its words for it.
fn check(what: &str, outcome: ncclResult_t) -> Result<()> {
    if outcome == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    // SAFETY: it gives a static string for any status.
    let reason = unsafe { CStr::from_ptr(status!(nccl::ncclGetErrorString(outcome))?) }.to_string_lossy();
    bail!("{what} failed: {reason}; NCCL_DEBUG=WARN has it say more")
}

/// Like `call!`, with `check`.
macro_rules! nccl {
    ($function:ident($($argument:expr),*)) => {
        status!(nccl::$function($($argument),*)).and_then(|outcome| check(stringify!($function), outcome))
    };
}

impl Turn<'_> {
    /// Fails if a communicator has lost a rank or its network. That one is aborted, which ends its kernels.
    fn poll_ranks(&self) -> Result<()> {
        let mut communicators = self.communicators.borrow_mut();
        for index in 0..communicators.len() {
            let mut outcome = ncclResult_t::ncclSuccess;
            // SAFETY: a communicator is live while it is listed.
            unsafe {
                nccl!(ncclCommGetAsyncError(communicators[index], &mut outcome))?;
                if outcome != ncclResult_t::ncclSuccess {
                    let _ = nccl!(ncclCommAbort(communicators.remove(index)));
                    return check("the all-reduce of gradients", outcome);
                }
            }
        }
        Ok(())
    }

    /// With several ranks, waits for the stream by polling. An all-reduce that has lost a rank never ends, and only
    /// its communicator says so.
    pub fn watch_ranks(&self) -> Result<()> {
        while !self.communicators.borrow().is_empty() {
            // SAFETY: the stream lives as long as the GPU.
            let is_busy = unsafe { status!(driver::cuStreamQuery(self.stream))? }
                == sys::CUresult::CUDA_ERROR_NOT_READY;
            self.poll_ranks()?;
            if !is_busy {
                break;
            }
            std::thread::yield_now();
        }
        Ok(())
    }
}

/// One rank's NCCL communicator.
pub struct NcclLink {
    context: Arc<GpuContext>,
    communicator: ncclComm_t,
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
        crate::libraries::nccl().get()?;
        let mut unique_id = ncclUniqueId { internal: [0; 128] };
        if rank == 0 {
            // SAFETY: the pointer is to a local.
            unsafe { nccl!(ncclGetUniqueId(&mut unique_id))? };
        }
        broadcast(bytemuck::cast_slice_mut(&mut unique_id.internal))?;

        // From here on, dropping it frees whatever has been made.
        let mut link = Self {
            context: context.clone(),
            communicator: null_mut(),
            stream: null_mut(),
            event: null_mut(),
            parts: Vec::new(),
        };
        let turn = context.turn()?;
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
            nccl!(ncclCommInitRank(&mut communicator, count as c_int, unique_id, rank as c_int))
                .with_context(|| {
                    format!("{} can't join the other ranks; each needs a GPU of its own", context.name)
                })?;
        }
        link.communicator = communicator;
        turn.communicators.borrow_mut().push(communicator);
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
        turn.poll_ranks()?;
        ensure!(
            turn.communicators.borrow().contains(&self.communicator),
            "the link to the other ranks has failed"
        );
        self.order(&turn, turn.stream, self.stream)?;
        // SAFETY: `add` has checked each part, and its tensor is kept until `finish`. A group is always ended.
        unsafe {
            nccl!(ncclGroupStart())?;
            let added = self.parts.drain(..).try_for_each(|(address, count)| {
                let values = address as *mut _;
                let kind = ncclDataType_t::ncclFloat32;
                nccl!(ncclAllReduce(
                    values,
                    values,
                    count,
                    kind,
                    ncclRedOp_t::ncclSum,
                    self.communicator,
                    self.stream.cast()
                ))
            });
            added.and(nccl!(ncclGroupEnd()))
        }
    }

    fn finish(&mut self) -> Result<()> {
        let turn = self.context.turn()?;
        self.order(&turn, self.stream, turn.stream)
    }
}

impl Drop for NcclLink {
    fn drop(&mut self) {
        let Ok(turn) = self.context.turn() else { return };
        let mut communicators = turn.communicators.borrow_mut();
        // SAFETY: nothing uses these handles again.
        unsafe {
            // `ncclCommDestroy` would wait for the other ranks, which after an error may never come.
            if let Some(index) = communicators.iter().position(|&live| live == self.communicator) {
                let _ = nccl!(ncclCommAbort(communicators.remove(index)));
            }
            if !self.event.is_null() {
                let _ = call!(driver::cuEventDestroy_v2(self.event));
            }
            if !self.stream.is_null() {
                let _ = call!(driver::cuStreamDestroy_v2(self.stream));
            }
        }
    }
}
