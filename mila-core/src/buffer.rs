//! Device memory.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use anyhow::{Context, Result};
use memmap2::MmapMut;

use crate::Device;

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
    /// The references that are not tensors: a workspace keeps one to each of its windows.
    keepers: usize,
}

impl Buffer {
    /// Zeroed memory.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let allocation = device.backend().allocate(bytes)?;
        Ok(Self { device: device.clone(), bytes, allocation, offset: 0, keepers: 0 })
    }

    /// A part of this buffer for a workspace, which must see that overlapping ones are not in use at once.
    pub fn window(&self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes);
        Self { device: self.device.clone(), bytes, allocation: self.allocation.clone(), offset, keepers: 1 }
    }

    pub fn address(&self) -> *mut u8 {
        self.allocation.address().wrapping_add(self.offset)
    }

    pub fn is_window(&self) -> bool {
        self.keepers > 0
    }

    /// How many tensors hold this buffer.
    pub fn holders(self: &Arc<Self>) -> usize {
        let holders = Arc::strong_count(self) - self.keepers;
        // Pairs with the release in `Arc::drop`: a former holder's accesses are over.
        fence(Ordering::Acquire);
        holders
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

    /// Allocates `bytes`, or says that there is not that much.
    pub fn new(bytes: usize) -> Result<Self> {
        if bytes < Self::MAP_FROM {
            let mut lines = vec![CacheLine([0; 64]); bytes.div_ceil(64)];
            return Ok(Self { address: lines.as_mut_ptr().cast(), _owner: Host::Heap { _lines: lines } });
        }
        let mut pages = MmapMut::map_anon(bytes).with_context(|| {
            format!(
                "out of memory: can't get {} MB; reduce the batch, the sequence or the model",
                bytes / 1_000_000
            )
        })?;
        // Only a hint: huge pages spare the products most of their TLB misses.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Ok(Self { address: pages.as_mut_ptr(), _owner: Host::Mapped { _pages: pages } })
    }
}

// SAFETY: the pointer is into memory that the value owns, and the value itself never touches it.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

// SAFETY: cache lines and pages are aligned to 64 bytes, and moving their owner does not move them.
unsafe impl Allocation for HostMemory {
    fn address(&self) -> *mut u8 {
        self.address
    }
}
