//! A device's own all-reduce across processes, such as NCCL.

use std::ops::Range;

use anyhow::Result;

use crate::Tensor;

/// The processes that make a [`Link`] together, as one of them sees it.
pub struct ProcessGroup<'a> {
    /// This process's rank, from 0.
    pub rank: usize,
    /// The number of ranks: the world size.
    pub count: usize,
    /// Replaces every rank's bytes with those of rank 0.
    pub broadcast: &'a dyn Fn(&mut [u8]) -> Result<()>,
}

/// All-reduces (sums) f32 tensors in place, overlapped with the device's other work.
/// Every rank must make the same calls.
pub trait Link: Send {
    /// Adds some elements to the next all-reduce. The tensor must be kept, and left alone, until `finish`.
    fn add(&mut self, tensor: &mut Tensor, elements: Range<usize>) -> Result<()>;
    /// Queues the all-reduce of what was added, after the device's work so far. The host does not wait.
    fn start(&mut self) -> Result<()>;
    /// Makes the device's later work wait for the all-reduces. The host does not wait.
    fn finish(&mut self) -> Result<()>;
}
