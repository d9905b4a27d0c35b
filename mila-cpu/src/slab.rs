//! A bump allocator that keeps packed weights side by side on huge pages.
//!
//! Most matrices of a small model are smaller than a huge page, and decoding reads them all at every step. Mapped
//! one by one, they would cost it a TLB miss for every 4 KB.

use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

/// The bytes of a slab. Only on Linux can a part of one be freed, so elsewhere each piece is mapped alone.
const SLAB: usize = if cfg!(target_os = "linux") { 64 << 20 } else { 0 };

/// The slab that is being filled. No byte of it is given out twice.
struct Current {
    slab: Weak<MmapRaw>,
    taken: usize,
}

static CURRENT: Mutex<Current> = Mutex::new(Current { slab: Weak::new(), taken: 0 });

/// One allocation from a slab: zeroed bytes, aligned to a cache line.
pub struct Piece {
    slab: Arc<MmapRaw>,
    start: usize,
    bytes: usize,
}

impl Piece {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut current = CURRENT.lock();
        let (slab, start) = match current.slab.upgrade().filter(|slab| current.taken + bytes <= slab.len()) {
            Some(slab) => (slab, current.taken),
            None => (Arc::new(map(bytes.max(SLAB))?), 0),
        };
        *current = Current { slab: Arc::downgrade(&slab), taken: (start + bytes).next_multiple_of(64) };
        Ok(Self { slab, start, bytes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the bytes are mapped while `slab` lives, and are this piece's alone.
        bytemuck::cast_slice(unsafe {
            std::slice::from_raw_parts(self.slab.as_ptr().add(self.start), self.bytes)
        })
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as above.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.slab.as_mut_ptr().add(self.start), self.bytes)
        })
    }
}

fn map(bytes: usize) -> Result<MmapRaw> {
    let pages = MmapOptions::new().len(bytes).map_anon();
    let pages = pages.with_context(|| {
        format!(
            "out of memory: can't get {} MB for weights; use a smaller model or format",
            bytes / 1_000_000
        )
    })?;
    // Only a hint.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Ok(pages.into())
}

/// Frees the pages that lie wholly within the piece. The rest go with the slab's last piece.
#[cfg(target_os = "linux")]
impl Drop for Piece {
    fn drop(&mut self) {
        const LARGEST_PAGE: usize = 64 << 10;
        let base = self.slab.as_ptr().addr();
        let end = self.start + self.bytes;
        let from = (base + self.start).next_multiple_of(LARGEST_PAGE);
        let to = (base + end) / LARGEST_PAGE * LARGEST_PAGE;
        if from < to {
            // SAFETY: nothing reads these bytes again.
            let _ = unsafe {
                self.slab.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, from - base, to - from)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_start_zeroed_and_outlive_their_neighbours() {
        let filled = |(tag, bytes): (u8, usize)| {
            let mut piece = Piece::new(bytes).unwrap();
            assert!(piece.as_slice::<u8>().as_ptr().addr().is_multiple_of(64));
            assert_eq!(piece.as_slice::<u8>(), vec![0; bytes]);
            piece.as_mut_slice().fill(tag);
            (tag, piece)
        };
        let mut pieces =
            Vec::from_iter((1..).zip([3, 300_001, 70_000, 65 << 20, 129, 500_000, 1]).map(filled));
        pieces.retain(|(tag, _)| tag % 2 == 1);
        pieces.push(filled((9, 400_000)));
        for (tag, piece) in &pieces {
            assert!(piece.as_slice::<u8>().iter().all(|byte| byte == tag), "piece {tag}");
        }
    }
}
