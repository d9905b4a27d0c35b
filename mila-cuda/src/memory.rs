//! A GPU's memory, and copies to and from the host.

use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use mila_core::DType;
use mila_core::backend::{Allocation, Stamp};

use crate::context::{GpuContext, Turn};
use crate::libraries::call;
use crate::queue::Command;

const STAGING_BYTES: usize = 8 << 20;
/// The size of cuBLAS's workspace that NVIDIA recommends for Hopper. Given one, cuBLAS never allocates within a step or a graph.
const BLAS_BYTES: usize = 32 << 20;

/// A failed allocation. It has its own type so that the self-check does not blame it on a kernel.
#[derive(Debug)]
pub struct OutOfMemory(String);

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OutOfMemory {}

/// The buffers that the back end itself needs on each GPU.
#[derive(Default)]
pub struct Buffers {
    /// Pinned host memory for uploads and downloads, so that they are asynchronous. Any wait frees all of it.
    staging: Option<*mut u8>,
    /// The bytes of `staging` that are in use.
    staged: usize,
    /// The address of cuBLAS's workspace.
    blas: u64,
    /// The address and size of the buffer where weights are cast or dequantized for one GEMM.
    conversion: (u64, usize),
    /// The dense weights that it holds, and their type there.
    pub converted: Option<(Stamp, DType)>,
}

/// Zeroed memory on a GPU.
pub struct Memory {
    context: Arc<GpuContext>,
    address: u64,
    bytes: usize,
}

impl Memory {
    pub fn new(context: &Arc<GpuContext>, bytes: usize) -> Result<Self> {
        let turn = context.turn()?;
        let memory = Self { context: context.clone(), address: turn.allocate(bytes)?, bytes };
        turn.fill(memory.address, 0, bytes)?;
        Ok(memory)
    }
}

// SAFETY: the driver aligns to 256 bytes, and the memory stays until the drop below.
unsafe impl Allocation for Memory {
    fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Ok(turn) = self.context.turn() {
            turn.free(self.address, self.bytes);
        }
    }
}

impl Turn<'_> {
    pub fn make_buffers(&self) -> Result<()> {
        let mut staging = null_mut();
        let blas = self.allocate(BLAS_BYTES)?;
        self.buffers.borrow_mut().blas = blas;
        // SAFETY: both are freed only after the stream's last work.
        unsafe {
            call!(cublas::cublasSetWorkspace_v2(self.blas, blas as *mut _, BLAS_BYTES))?;
            call!(driver::cuMemAllocHost_v2(&mut staging, STAGING_BYTES))?;
        }
        self.buffers.borrow_mut().staging = Some(staging.cast());
        Ok(())
    }

    pub fn free_buffers(&self) {
        let Buffers { staging, blas, conversion, .. } = self.buffers.take();
        self.free(blas, BLAS_BYTES);
        self.free(conversion.0, conversion.1);
        if let Some(staging) = staging {
            // SAFETY: `free` has waited for the stream, so no copy still reads it.
            let _ = unsafe { call!(driver::cuMemFreeHost(staging.cast())) };
        }
    }

    pub fn free_memory(&self) -> Result<usize> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: both pointers are to locals.
        unsafe { call!(driver::cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }

    /// Allocates device memory. A request for no bytes gives the address 0.
    fn allocate(&self, bytes: usize) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        if let Err(error) = unsafe { call!(driver::cuMemAlloc_v2(&mut address, bytes)) } {
            let free = self.free_memory().map_err(|_| error)?;
            let total = self.context.properties.memory_bytes;
            let [needed, free, total] = [bytes, free, total].map(|bytes| bytes.div_ceil(1_000_000));
            bail!(OutOfMemory(format!(
                "out of memory on {}: {needed} MB more is needed, and {free} of {total} MB is free; reduce the batch \
                 (and raise `train.accumulate`), the sequence or the model, or use 16-bit weights or precision",
                self.context.name
            )));
        }
        Ok(address)
    }

    fn free(&self, address: u64, bytes: usize) {
        if address != 0 {
            // Work that is held back or under way may still use it.
            let _ = self.wait();
            self.forget_graphs(address..address + bytes as u64);
            // SAFETY: its owner is gone, and the stream is idle.
            let _ = unsafe { call!(driver::cuMemFree_v2(address)) };
        }
    }

    /// The address of at least `bytes` for converted weights, valid within this turn. The buffer grows on demand.
    pub fn conversion_buffer(&self, bytes: usize) -> Result<u64> {
        if self.buffers.borrow().conversion.1 < bytes {
            let (old, old_bytes) = std::mem::take(&mut self.buffers.borrow_mut().conversion);
            self.buffers.borrow_mut().converted = None;
            self.free(old, old_bytes);
            self.buffers.borrow_mut().conversion = (self.allocate(bytes)?, bytes);
        }
        Ok(self.buffers.borrow().conversion.0)
    }

    /// Waits until all work is done.
    pub fn wait(&self) -> Result<()> {
        self.flush()?;
        self.watch_ranks()?;
        // SAFETY: the stream lives as long as the GPU.
        unsafe { call!(driver::cuStreamSynchronize(self.stream))? };
        self.buffers.borrow_mut().staged = 0;
        Ok(())
    }

    pub fn fill(&self, to: u64, byte: u8, bytes: usize) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.submit(Command::Fill { to, byte, bytes }) }
    }

    pub fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.submit(Command::Copy { from, to, bytes }) }
    }

    /// A part of the staging buffer that no copy under way uses. It waits only if there is none.
    fn stage(&self, bytes: usize) -> Result<*mut u8> {
        if self.buffers.borrow().staged + bytes > STAGING_BYTES {
            self.wait()?;
        }
        let mut buffers = self.buffers.borrow_mut();
        let part = buffers.staging.context("the GPU is not open")?.wrapping_add(buffers.staged);
        buffers.staged += bytes.next_multiple_of(256);
        Ok(part)
    }

    pub fn upload(&self, bytes: &[u8], to: u64) -> Result<()> {
        self.flush()?;
        for (piece, to) in bytes.chunks(STAGING_BYTES).zip((to..).step_by(STAGING_BYTES)) {
            let staged = self.stage(piece.len())?;
            // SAFETY: the staged part has that room, and is this copy's until the next wait.
            unsafe {
                staged.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                call!(driver::cuMemcpyHtoDAsync_v2(to, staged.cast(), piece.len(), self.stream))?;
            }
        }
        Ok(())
    }

    pub fn download(&self, from: u64, bytes: &mut [u8]) -> Result<()> {
        self.flush()?;
        for (piece, from) in bytes.chunks_mut(STAGING_BYTES).zip((from..).step_by(STAGING_BYTES)) {
            let staged = self.stage(piece.len())?;
            // SAFETY: as in `upload`; the part is read after the wait, within the same turn.
            unsafe {
                call!(driver::cuMemcpyDtoHAsync_v2(staged.cast(), from, piece.len(), self.stream))?;
                self.wait()?;
                staged.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len());
            }
        }
        Ok(())
    }
}
