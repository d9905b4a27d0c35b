//! A device's own way to sum tensors with the devices of other processes.

use std::ops::Range;

use anyhow::Result;

use crate::Tensor;

/// One of several processes that make a [`Link`] together.
pub struct ProcessGroup<'a> {
    /// From 0.
    pub rank: usize,
    /// How many there are.
    pub count: usize,
    /// Replaces every rank's bytes with those of rank 0.
    pub broadcast: &'a dyn Fn(&mut [u8]) -> Result<()>,
}

/// Sums f32 tensors in place, beside the device's other work. Every rank must make the same calls.
pub trait Link: Send {
    /// Adds some elements to the next sum. The tensor must be kept, and left alone, until `finish`.
    fn add(&mut self, tensor: &mut Tensor, elements: Range<usize>) -> Result<()>;
    /// Sums what was added, once the device has done all that it was given so far. It does not wait.
    fn start(&mut self) -> Result<()>;
    /// Makes the device's later work follow the sums. It does not wait either.
    fn finish(&mut self) -> Result<()>;
}
