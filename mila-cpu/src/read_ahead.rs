//! Prefetching the next weights while a thread waits.
//!
//! Decoding is bound by memory, yet between two matmuls one thread runs the small operations and the others wait. Each
//! token reads the same matrices in the same order, so what followed a matrix last time is what a waiting thread
//! prefetches. Nothing here is dereferenced, and a wrong guess changes no result.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::gemm::CACHE_LINE;
use crate::processor::PROCESSOR;
use crate::simd::prefetch_l2;

/// Matrices whose addresses hash alike share a slot, so there are many more slots than a model has matrices.
const SLOT_BITS: u32 = 12;
/// The cache lines that a thread prefetches before it looks for work again. More would make it late for a job.
const BURST_LINES: usize = 4;

/// Memory that is read as equal streams, of each of which every thread has an equal share.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Streams {
    pub address: usize,
    pub count: usize,
    pub stream_bytes: usize,
}

#[derive(Default)]
struct Slot([AtomicUsize; 3]);

impl Slot {
    fn get(&self) -> Streams {
        let [address, count, stream_bytes] = self.0.each_ref().map(|field| field.load(Relaxed));
        Streams { address, count, stream_bytes }
    }

    fn set(&self, Streams { address, count, stream_bytes }: Streams) {
        for (field, value) in self.0.iter().zip([address, count, stream_bytes]) {
            field.store(value, Relaxed);
        }
    }
}

pub struct ReadAhead {
    /// What was read after each matrix, by the hash of its address.
    successors: Vec<Slot>,
    /// The slot of the matrix that was read last.
    last: AtomicUsize,
    next: Slot,
}

/// How far one thread has come with its share of the next matrix.
#[derive(Default)]
pub struct Cursor {
    address: AtomicUsize,
    done: AtomicUsize,
}

impl ReadAhead {
    pub fn new() -> Self {
        let successors = (0..1 << SLOT_BITS).map(|_| Slot::default()).collect();
        Self { successors, last: AtomicUsize::new(0), next: Slot::default() }
    }

    /// Notes that the next job reads these `weights`.
    pub fn announce(&self, weights: Streams) {
        let slot =
            ((weights.address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize;
        self.successors[self.last.load(Relaxed)].set(weights);
        self.last.store(slot, Relaxed);
        self.next.set(self.successors[slot].get());
    }

    /// Prefetches a little of the share of thread `own`, and says whether there was any left.
    pub fn advance(&self, cursor: &Cursor, own: usize, threads: usize) -> bool {
        let Streams { address, count, stream_bytes } = self.next.get();
        let done = if cursor.address.load(Relaxed) == address { cursor.done.load(Relaxed) } else { 0 };
        if count == 0 || done * threads >= stream_bytes || done * count >= PROCESSOR.l2_bytes / 2 {
            return false;
        }
        let burst = (BURST_LINES / count).max(1) * CACHE_LINE;
        for stream in 0..count {
            let first = address + stream * stream_bytes + own * stream_bytes / threads + done;
            for line in (first..first + burst).step_by(CACHE_LINE) {
                prefetch_l2(std::ptr::without_provenance::<u8>(line));
            }
        }
        cursor.address.store(address, Relaxed);
        cursor.done.store(done + burst, Relaxed);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_reads_its_share_of_what_followed_last_time() {
        let matrices = [(1 << 20, 4096), (2 << 20, 8192), (3 << 20, 1 << 30)]
            .map(|(address, stream_bytes)| Streams { address, count: 1, stream_bytes });
        let read_ahead = ReadAhead::new();
        let cursor = Cursor::default();
        let bytes_after = |matrix: Streams| {
            read_ahead.announce(matrix);
            (0..).take_while(|_| read_ahead.advance(&cursor, 1, 2)).count() * BURST_LINES * CACHE_LINE
        };
        assert_eq!(matrices.map(bytes_after), [0; 3]);
        assert_eq!(matrices.map(bytes_after), [4096, PROCESSOR.l2_bytes / 2, 2048]);
    }
}
