//! Device memory.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use anyhow::{Context, Result};
use memmap2::MmapMut;

use crate::Device;
use crate::memory::{Need, show_bytes};

/// Memory that a back end handed out, freed on drop.
///
/// # Safety
///
/// `address` must be aligned to 64 bytes, and stay valid for reads and writes of the requested size,
/// in the device's address space, until the value is dropped.
pub unsafe trait Allocation: Send + Sync {
    /// The first byte.
    fn address(&self) -> *mut u8;
}

/// A range of an allocation: what a tensor holds.
pub(crate) struct Buffer {
    pub device: Device,
    pub bytes: usize,
    allocation: Arc<dyn Allocation>,
    offset: usize,
    /// Whether it is a part of a larger buffer.
    pub is_window: bool,
    /// The number of [`Hold`]s on it. The workspace's own reference does not count.
    holders: AtomicUsize,
    /// How many of the first bytes have a value. The rest are what an earlier user of a workspace left.
    written: AtomicUsize,
    /// A number that no other buffer has had.
    id: u64,
    writes: AtomicU64,
}

/// Names what a tensor holds: it differs for any other tensor's memory, and after any write. A back end keeps it
/// beside something that it has derived from the tensor, such as a copy in another type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    buffer: u64,
    writes: u64,
}

fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Buffer {
    /// Zeroed memory.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            bytes,
            allocation: device.backend().allocate(bytes)?,
            offset: 0,
            is_window: false,
            holders: AtomicUsize::new(0),
            written: AtomicUsize::new(bytes),
            id: new_id(),
            writes: AtomicU64::new(0),
        })
    }

    /// A part of this buffer. The caller must see that tensors never use overlapping buffers at once.
    pub fn window(&self, offset: usize, bytes: usize) -> Self {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset);
        Self {
            device: self.device.clone(),
            bytes,
            allocation: self.allocation.clone(),
            offset: self.offset + offset,
            is_window: true,
            holders: AtomicUsize::new(0),
            written: AtomicUsize::new(bytes),
            id: new_id(),
            writes: AtomicU64::new(0),
        }
    }

    pub fn address(&self) -> *mut u8 {
        self.allocation.address().wrapping_add(self.offset)
    }

    /// How many tensors hold this buffer. The accesses of all former holders are over.
    pub fn holders(&self) -> usize {
        self.holders.load(Acquire)
    }

    pub fn written(&self) -> usize {
        self.written.load(Relaxed)
    }

    /// Records that the first `bytes` have a value. Only the sole holder calls it, just before it writes them.
    pub fn mark_written(&self, bytes: usize) {
        self.written.store(self.written().max(bytes), Relaxed);
    }

    pub fn stamp(&self) -> Stamp {
        Stamp { buffer: self.id, writes: self.writes.load(Relaxed) }
    }

    /// Changes the stamp. Only the sole holder calls it, just before it writes.
    pub fn count_write(&self) {
        self.writes.store(self.writes.load(Relaxed) + 1, Relaxed);
    }

    /// Marks all bytes as unwritten. No tensor may hold the buffer.
    pub fn forget_contents(&self) {
        self.written.store(0, Relaxed);
    }
}

/// A tensor's share in a buffer. Only a sole holder may write.
pub(crate) struct Hold(Arc<Buffer>);

impl Hold {
    pub fn new(buffer: Arc<Buffer>) -> Self {
        buffer.holders.fetch_add(1, Relaxed);
        Self(buffer)
    }
}

impl Clone for Hold {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Pairs with the load in `Buffer::holders`.
        self.0.holders.fetch_sub(1, Release);
    }
}

impl Deref for Hold {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.0
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

enum Host {
    Heap { _lines: Vec<CacheLine> },
    Mapped { _pages: MmapMut },
}

/// Zeroed host memory.
pub struct HostMemory {
    address: *mut u8,
    _owner: Host,
}

impl HostMemory {
    /// Large blocks come from the system: they cost nothing until touched, and go back when dropped.
    const MAP_FROM: usize = 128 << 10;
    /// From this size, asking what is free costs little beside touching the pages.
    const CHECK_FROM: usize = 64 << 20;

    /// Allocates `bytes`, or says that there is not that much.
    pub fn new(bytes: usize) -> Result<Self> {
        if bytes < Self::MAP_FROM {
            let mut lines = vec![CacheLine([0; 64]); bytes.div_ceil(64)];
            return Ok(Self { address: lines.as_mut_ptr().cast(), _owner: Host::Heap { _lines: lines } });
        }
        let fix = "reduce the batch, the sequence or the model";
        if bytes >= Self::CHECK_FROM {
            Need::new(bytes).expect_on_host("one buffer", fix)?;
        }
        let mut pages = MmapMut::map_anon(bytes)
            .with_context(|| format!("out of memory: can't get {}; {fix}", show_bytes(bytes)))?;
        // Only a hint: huge pages spare the matmuls most of their TLB misses.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Ok(Self { address: pages.as_mut_ptr(), _owner: Host::Mapped { _pages: pages } })
    }
}

// SAFETY: the pointer is into memory that the value owns, and the value itself never touches it.
unsafe impl Send for HostMemory {}
// SAFETY: a shared reference only gives out the address, and never touches the memory.
unsafe impl Sync for HostMemory {}

// SAFETY: cache lines and pages are aligned to 64 bytes, and moving their owner does not move them.
unsafe impl Allocation for HostMemory {
    fn address(&self) -> *mut u8 {
        self.address
    }
}
